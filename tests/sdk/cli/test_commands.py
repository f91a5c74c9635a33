import json
import shutil

import numpy as np
import pytest
from PIL import Image

import export
import sdk
from export.models import backbones
from sdk.cli import build_parser, main
from sdk.cli.arguments import get_method_spec
from tests.fakes import tensorrt
from tests.networks import build_small_backbone

COMMANDS_WITH_DEVICE = ("explain", "evaluate", "verify", "bench")


@pytest.fixture
def run_command(capsys):
    """Run a command on the CPU and check its exit status. Return stdout, after stderr if a failure is expected."""

    def run_command(*arguments, expected_status=0):
        device_options = ["--device", "cpu"] if arguments[0] in COMMANDS_WITH_DEVICE else []
        assert main([*map(str, arguments), *device_options]) == expected_status, capsys.readouterr()
        captured = capsys.readouterr()
        return captured.out if expected_status == 0 else captured.err + captured.out

    return run_command


def test_train_explain_and_export_agree_with_the_library(run_command, toy_data, toy_images, tmp_path, monkeypatch):
    monkeypatch.setattr(backbones, "create_timm_model", lambda *_, **__: build_small_backbone())
    output = run_command("train", toy_data, "-o", tmp_path, "--size", "48x64", "--for", "cpu", "--no-finetune")
    assert "Dense head" in output and "48×64, frozen" in output
    expected_names = {"side.onnx", "side.companion", "side.safetensors", "report.html", "report.json"}
    assert {path.name for path in tmp_path.iterdir()} == expected_names

    image_path = toy_images[0]
    output_path = tmp_path / "explanation.json"
    trained = sdk.Explainer(tmp_path / "side.onnx", "cpu")
    run_command("explain", tmp_path / "side.onnx", image_path, "-o", output_path, "--target", "2")
    assert json.loads(output_path.read_text()) == trained.explain(image_path, target=2).to_dict()

    run_command("export", tmp_path / "side.safetensors", "-o", tmp_path / "exported.onnx", "--for", "cpu")
    exported = sdk.Explainer(tmp_path / "exported.onnx", "cpu")
    assert exported.explain(image_path).to_dict() == trained.explain(image_path).to_dict()


def test_explain_renders_into_the_current_directory(run_command, side_file, toy_images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_command("explain", side_file, toy_images[0].parent, "-o", ".") == "Wrote .: 6 explained.\n"


def test_eeac_options_select_and_configure_eeac():
    options = build_parser().parse_args(["explain", "model", "image", "--surrogate", "tanh", "--permutations", "64"])
    assert get_method_spec(options) == sdk.EEAC(surrogate="tanh", permutations=64)


def test_export_sam_defaults_to_sam_2(run_command, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("export.exporters.sam.export_sam", lambda *arguments: calls.append(arguments) or tmp_path)
    assert run_command("export-sam", "--for", "cpu") == f"Wrote the segmenter to {tmp_path}.\n"
    assert calls == [("facebook/sam2.1-hiera-tiny", None, "cpu")]


def test_evaluate_accuracy_matches_explain(run_command, side_file, explainer, toy_data, toy_images):
    metrics = json.loads(run_command("evaluate", side_file, toy_data, "--json"))
    assert metrics["accuracy"] == np.mean([explainer.explain(path).label == path.parent.name for path in toy_images])
    assert metrics.keys() >= {"global_size", "local_size", "ocla"}


def test_evaluate_eeac_beats_a_random_order(run_command, classifier_file, segmenter, toy_images, tmp_path):
    for path in toy_images[::24]:
        shutil.copy(path, tmp_path)
    options = ["--method", "eeac", "--segmenter", segmenter, "--json"]
    metrics = json.loads(run_command("evaluate", classifier_file, tmp_path, *options))
    assert metrics["images"] == 2
    assert metrics["insertion"] - metrics["deletion"] > metrics["random_insertion"] - metrics["random_deletion"]


def test_bench_reports_each_stage(run_command, side_file, toy_images):
    report = json.loads(run_command("bench", side_file, "--calls", "4", "--image", toy_images[0], "--json"))
    assert list(report["latency_ms"]) == ["decode", "preprocess", "model", "explain"]
    assert all(0 < stage["p50"] <= stage["p99"] <= stage["worst"] for stage in report["latency_ms"].values())
    assert "images a second" in run_command("bench", side_file, "--calls", "1")


def test_bench_on_a_gpu_times_host_and_device_frames(fake_gpu, side_file, toy_images, tmp_path, capsys):
    engine_path = tmp_path / "side.engine"
    engine_path.write_bytes(tensorrt.serialize_plan(side_file, [(1, 2)]))
    assert main(["bench", str(engine_path), "--calls", "1", "--image", str(toy_images[0]), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "explain, frame on the host" in report["latency_ms"]
    assert list(report["throughput"]) == ["1", "2"]


def test_verify_passes_only_a_matching_model(run_command, side_model, side_file, toy_data, tmp_path):
    image_directory = toy_data / "test"
    int8_path = tmp_path / "int8.onnx"
    records_path = tmp_path / "reference.jsonl"
    export.to_onnx(side_model, int8_path, precision="int8", hardware="cpu")
    run_command("explain", side_file, image_directory, "-o", records_path)
    for reference in (side_file, records_path):
        arguments = ["verify", int8_path, "--against", reference, image_directory]
        assert "match, by the int8" in run_command(*arguments)
        assert "differ" in run_command(*arguments, "--tolerance", "fp32", expected_status=1)

    # The same file names with red and blue swapped, as a misconfigured camera would give.
    for path in image_directory.glob("*/*.png"):
        swapped_path = tmp_path / "bgr" / path.relative_to(image_directory)
        swapped_path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(Image.open(path))[..., ::-1]).save(swapped_path)
    assert "labels" in run_command("verify", side_file, "--against", records_path, tmp_path / "bgr", expected_status=1)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["explain", "MODEL", "missing.jpg"], "no file or directory"),
        (["explain", "missing.onnx", "IMAGE"], "no model file"),
        (["explain", "MODEL", "IMAGE", "-o", "IMAGE"], "overwrite"),
        (["explain", "MODEL", "IMAGE", "-o", "explanation.gif"], ".png"),
        (["explain", "MODEL", "IMAGE", "--target", "tankr"], "Did you mean"),
        (["explain", "MODEL", "IMAGE", "--method", "side", "--budget", "9"], "option of EEAC"),
        (["explain", "MODEL", "IMAGE", "--runtime", "unknown"], "--runtime"),
        (["explain", "MODEL", "MODEL"], "not an image"),
        (["build", "MODEL", "-o", "side.bin"], "-o must end in .engine"),
        (["train", "missing", "-o", "out"], "missing is not a"),
        (["export", "weights.pth", "-o", "out.onnx"], "sdk.Classifier"),
        (["export", "missing.onnx", "-o", "out.onnx"], "No such file"),
        (["export", "side.safetensors", "-o", "out.onnx", "--scores", "softmax"], "Remove --scores"),
    ],
)
def test_user_error_is_at_most_two_lines(
    run_command, side_file, toy_images, tmp_path, monkeypatch, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    paths = {"MODEL": side_file, "IMAGE": toy_images[0]}
    output = run_command(*(paths.get(argument, argument) for argument in arguments), expected_status=1)
    assert expected_message in output
    assert output.count("\n") <= 2
    assert not list(tmp_path.iterdir())
