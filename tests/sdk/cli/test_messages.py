import logging

import pytest

import sdk
from sdk.cli import build_parser, main
from sdk.cli.messages import FlagRewriter

EXPLAIN = "explain model image"
EXPORT = "export source -o model.onnx"


@pytest.mark.parametrize(
    ("command_line", "message", "expected"),
    [
        (EXPLAIN, 'Pass `device="cpu"`.', "Pass --device cpu."),
        (EXPLAIN, "Choose another `output=`.", "Choose another -o."),
        (EXPLAIN, "`target='fire engine'` with `budget=9`", "--target 'fire engine' with --budget 9"),
        (EXPLAIN, "`address=`", "--ray"),
        (EXPLAIN, '`errors="yield"` and `sidelight train`', '`errors="yield"` and `sidelight train`'),
        (EXPORT, '`output="softmax"`', "--scores softmax"),
        (EXPORT, '`hardware="gpu"` needs `calibration=`', "--for gpu needs --calibration"),
        (EXPORT, "`calibration=DIRECTORY`", "--calibration DIRECTORY"),
        (EXPORT, "`size=(224, 256)` `mean=(0.4, 0.5, 0.6)`", "--size 224x256 --mean 0.4 0.5 0.6"),
        (EXPORT, "`probabilities=True` or `probabilities=False`", "--probabilities or --no-probabilities"),
        ("export-sam", "`folder=`", "-o"),
        ("build model", "`max_batch_size=8`", "--max-batch 8"),
        ("repair model -o out", "`names=` `off=[1, 2]`", "--name --off 1 2"),
        ("thresholds model -o out", "`held_out=` with `precision=None`", "--held-out with no --precision"),
        ("verify model images --against other", "`images=` `reference=`", "IMAGES --against"),
    ],
)
def test_rewriter_uses_the_flags_of_the_command(command_line, message, expected):
    options = build_parser().parse_args(command_line.split())
    assert FlagRewriter(options.parser, options.flag_aliases).rewrite_message(message) == expected


def test_main_rewrites_log_lines_and_errors(monkeypatch, capsys):
    def fail_to_write_report(*_, **__):
        logging.getLogger("sidelight").warning("Add %s.", "`images=`")
        raise sdk.OutputError("Choose another `output=`.")

    monkeypatch.setattr(sdk, "write_report", fail_to_write_report)
    assert main(["report", "run.jsonl", "-o", "run.html"]) == 1
    assert capsys.readouterr().err == "Add --images.\nsidelight: Choose another -o.\n"
