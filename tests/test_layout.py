"""What the packages import, and what they do without. import-linter checks the layers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUN_MAIN = "from sdk.cli import main; sys.exit(main())"


def run_without_modules(modules, code, *arguments):
    """Run `code` in a process where `modules` cannot be imported."""
    preamble = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n"
    command = [sys.executable, "-c", preamble + code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_kernels_directory_is_not_a_python_package():
    """An importable `kernels` package breaks `transformers`."""
    assert not (ROOT / "kernels/__init__.py").exists()


def test_sdk_explains_and_renders_without_pytorch(side_file, explainer, toy_images, tmp_path):
    code = (
        "import sdk; explanation = sdk.Explainer(sys.argv[1], 'cpu').explain(sys.argv[2]); "
        "explanation.save(sys.argv[3]); print(explanation)"
    )
    output_path = tmp_path / "explanation.png"
    process = run_without_modules(["torch", "onnx", "export"], code, side_file, toy_images[0], output_path)
    assert process.stdout.strip() == str(explainer.explain(toy_images[0])), process.stderr
    assert output_path.stat().st_size > 10_000


def test_evaluate_with_side_needs_no_scipy(side_file, toy_data):
    process = run_without_modules(["scipy"], RUN_MAIN, "evaluate", side_file, toy_data, "--device", "cpu")
    assert "accuracy" in process.stdout, process.stderr


@pytest.mark.parametrize(
    ("arguments", "module", "extra"),
    [
        (["train", "data"], "torch", "train"),
        (["repair", "model", "--off", "1"], "torch", "train"),
        (["thresholds", "model"], "torch", "train"),
        (["export-sam"], "torch", "train"),
        (["export", "classifier.onnx"], "onnx", "onnx"),
    ],
)
def test_command_names_a_missing_extra(arguments, module, extra, tmp_path):
    process = run_without_modules([module], RUN_MAIN, *arguments, "-o", tmp_path / "output")
    assert process.returncode == 1
    assert f"[{extra}]" in process.stderr
    assert "Traceback" not in process.stderr


def test_help_loads_no_heavy_library():
    process = run_without_modules(["numpy", "PIL", "torch", "onnx", "sdk.explainer"], RUN_MAIN, "--help")
    assert process.returncode == 0
    assert all(name in process.stdout for name in ("train", "export", "explain", "evaluate", "bench"))


@pytest.mark.parametrize("package", ["sdk", "export"])
def test_import_disables_telemetry(package):
    names = ["ORT_DISABLE_TELEMETRY", "RAY_USAGE_STATS_ENABLED", "HF_HUB_DISABLE_TELEMETRY"]
    environment = {name: value for name, value in os.environ.items() if name not in names}
    code = f"import os, {package}; print(*(os.environ[name] for name in {names}))"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split() == ["1", "0", "1"]
