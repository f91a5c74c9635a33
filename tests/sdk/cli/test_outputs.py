"""What the commands replace, and what they print."""

import logging
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import onnx
import pytest

import export
import sdk
from export.cli.model_directory import open_model_directory
from sdk.cli import main

CONTROL_TEXT = "a\x1b[2J\x9b\u202e\r\n\udc9b"
ESCAPED_TEXT = r"a\x1b[2J\x9b\u202e\r\n\udc9b"


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_requires_overwrite(capsys, directory, *arguments):
    expected = read_files(directory)
    assert run_command(*arguments) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert read_files(directory) == expected


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".html", ".json"])
def test_explain_replaces_only_a_rendering(side_file, toy_images, tmp_path, capsys, suffix):
    path = shutil.copy(toy_images[2], tmp_path / f"why{suffix}")
    options = ["-o", path, "--device", "cpu"]
    assert_requires_overwrite(capsys, tmp_path, "explain", side_file, toy_images[0], *options)
    assert run_command("explain", side_file, toy_images[0], *options, "--overwrite") == 0
    assert run_command("explain", side_file, toy_images[1], *options) == 0


def test_explain_never_replaces_its_input(side_file, toy_images, tmp_path):
    path = shutil.copy(toy_images[0], tmp_path)
    assert run_command("explain", side_file, path, "-o", path, "--overwrite") == 1


def test_train_replaces_only_the_same_job(side_model, side_file, toy_data, tmp_path, capsys, monkeypatch):
    def fit(*_, work, **__):
        work.mkdir()
        return export.load(tmp_path / "source.safetensors")

    side_model.save(tmp_path / "source.safetensors")
    monkeypatch.setattr("export.training.fitting.fit", fit)
    output = tmp_path / "out"
    options = ["-o", output, "--precision", "fp32", "--for", "cpu"]
    assert run_command("train", toy_data, *options) == 0
    assert run_command("export", output / "side.safetensors", "-o", output / "side.onnx", "--for", "cpu") == 0
    assert run_command("train", toy_data, *options) == 0
    onnx.checker.check_model(output / "side.onnx")
    assert [entry.key for entry in onnx.load(output / "side.onnx").metadata_props].count("sidelight_job") == 1
    for arguments in [
        ("train", toy_data / "test", *options),
        ("train", toy_data, *options, "--seed", "1"),
        ("repair", tmp_path / "source.safetensors", "-o", output, "--name", "0=cab"),
        ("thresholds", tmp_path / "source.safetensors", "-o", output),
        ("export", tmp_path / "source.safetensors", "-o", output / "side.onnx"),
    ]:
        assert_requires_overwrite(capsys, output, *arguments)
    assert run_command("train", toy_data, *options, "--seed", "1", "--overwrite") == 0
    for name in ("0=cab", "0=wheel"):
        assert run_command("repair", output, "-o", tmp_path / "fixed", "--name", name) == 0


def test_train_rejects_directory_that_another_run_holds(toy_data, tmp_path, capsys):
    with open_model_directory(tmp_path, "train", toy_data, overwrite=False):
        assert run_command("train", toy_data, "-o", tmp_path, "--overwrite") == 1
    assert "Another run" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_build_rejects_files_of_another_model(side_file, classifier_file, tmp_path, capsys):
    shutil.copy(classifier_file.with_suffix(".companion"), tmp_path / "a.companion")
    (tmp_path / "b.engine").write_bytes(b"another engine")
    for name in ("a.engine", "b.engine"):
        assert_requires_overwrite(capsys, tmp_path, "build", side_file, "-o", tmp_path / name)


def test_export_sam_replaces_only_the_same_segmenter(segmenter, side_file, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("export.exporters.sam.export_sam", lambda *_: tmp_path)
    assert run_command("export-sam", "-o", segmenter) == 0
    assert run_command("export-sam", "other.pth", "-o", segmenter) == 1
    shutil.copy(side_file, tmp_path / "encoder.onnx")
    assert_requires_overwrite(capsys, tmp_path, "export-sam", "-o", tmp_path)


def test_explain_fails_if_every_image_failed(side_file, tmp_path, capsys):
    (tmp_path / "empty.png").touch()
    for options in ([], ["-o", tmp_path / "day.jsonl"], ["-o", tmp_path / "day.jsonl"]):
        assert run_command("explain", side_file, tmp_path, "--device", "cpu", *options) == 1
        assert "every image failed" in capsys.readouterr().err


def test_library_escapes_control_characters(explainer, toy_images, caplog):
    assert ESCAPED_TEXT in str(replace(explainer.explain(toy_images[0]), label=CONTROL_TEXT))
    assert str(sdk.ImageError(CONTROL_TEXT)) == ESCAPED_TEXT
    logging.getLogger("sidelight").warning("%s", CONTROL_TEXT)
    assert caplog.messages[-1] == ESCAPED_TEXT


def test_command_escapes_control_characters(side_file, tmp_path, capsys):
    assert run_command("report", side_file, "-o", tmp_path / "\x1b[2J\udc9b.html") == 0
    assert r"\x1b[2J\udc9b.html" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        run_command("report", side_file, "-o", "page.html", CONTROL_TEXT)
    assert ESCAPED_TEXT in capsys.readouterr().err


@pytest.mark.parametrize(
    ("redirection", "expected_status"), [(">&-", 1), (">/dev/full", 1), ("-o day.jsonl >&- 2>&-", 0)]
)
def test_command_survives_unusable_stdout(side_file, toy_images, tmp_path, redirection, expected_status):
    command = [sys.executable, "-c", "import sys; from sdk.cli import main; sys.exit(main())"]
    command += ["explain", side_file, toy_images[0], "--device", "cpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    process = subprocess.run(
        ["sh", "-c", f'"$@" {redirection}', "sh", *command], cwd=tmp_path, env=environment, capture_output=True
    )
    assert process.returncode == expected_status
    assert process.stderr.count(b"\n") <= 1
