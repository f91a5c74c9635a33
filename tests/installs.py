"""Build a wheel from an sdist, and run the main job from it and from a git URL, outside the checkout.

    python -m tests.installs PYTHON [PYTHON ...]

Each install gets an environment of its own, with the `cpu` extra alone; the wheel's then gets `video`, `parquet` and
`server`.
"""

import http.client
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import videos

ROOT = Path(__file__).resolve().parents[1]
CHECK_LIBRARY = """
import importlib.resources, importlib.util, sdk
assert "site-packages" in sdk.__file__ and not any(map(importlib.util.find_spec, ["torch", "kernels"]))
assert all(importlib.resources.files(name).joinpath("py.typed").is_file() for name in ("sdk", "export"))
explanation = sdk.Explainer("side.onnx").explain("photos/0.png", masks=[[[x < 24 for x in range(48)]] * 48])
assert abs(explanation.concepts[0].value - (explanation.score - explanation.baseline)) < 1e-6
explanation.save("eeac.png")
"""
CHECK_VIDEO = """
import sdk
frames = list(sdk.Video("drive.mp4"))
records = list(sdk.read_rows("drive.parquet"))
assert [frame.time for frame in frames] == [record["time"] for record in records] == [0, 0.02, 0.3]
assert frames[0].pixels().shape == (160, 96, 3)
"""


def run_command(*command, cwd=None):
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL, cwd=cwd)


def read_logits(path):
    return [json.loads(line)["logit"] for line in path.read_text().splitlines()]


def check_server(directory, expected_logit):
    command = [directory / "env/bin/sidelight", "serve", "side.onnx", "--port", "0"]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as process:
        try:
            connection = http.client.HTTPConnection("127.0.0.1", int(process.stdout.readline().rpartition(":")[2]))
            connection.request("POST", "/explain", (directory / "photos/0.png").read_bytes())
            assert abs(json.load(connection.getresponse())["logit"] - expected_logit) < 1e-4
        finally:
            process.terminate()
    assert process.returncode == 0


def check_install(python, source_url, directory, video_path):
    """Install `source_url` into a new environment in `directory`, and explain the released images with it."""
    shutil.copytree(ROOT / "tests/released/1", directory)
    run_command(python, "-m", "venv", "--without-pip", directory / "env")
    installed_python = directory / "env/bin/python"
    install_command = [sys.executable, "-m", "pip", "--python", installed_python, "install", "-q", "--no-compile"]
    run_command(*install_command, f"sidelight[cpu] @ {source_url}")

    explain_command = [directory / "env/bin/sidelight", "explain", "side.onnx"]
    run_command(*explain_command, "photos/0.png", "-o", "explanation.png", cwd=directory)
    run_command(*explain_command, "photos", "-o", "actual.html", cwd=directory)
    run_command(installed_python, "-c", CHECK_LIBRARY, cwd=directory)
    actual_logits = read_logits(directory / "actual.jsonl")
    expected_logits = read_logits(directory / "day.jsonl")
    assert len(actual_logits) == len(expected_logits)
    assert all(abs(actual - expected) < 1e-4 for actual, expected in zip(actual_logits, expected_logits, strict=True))

    if source_url.endswith(".whl"):
        run_command(*install_command, f"sidelight[cpu,video,parquet,server] @ {source_url}")
        for output_name in ("drive.mp4", "drive.parquet"):
            run_command(*explain_command, video_path, "-o", output_name, cwd=directory)
        run_command(installed_python, "-c", CHECK_VIDEO, cwd=directory)
        check_server(directory, expected_logits[0])
    shutil.rmtree(directory)


def main(pythons):
    with tempfile.TemporaryDirectory() as directory_name:
        work_directory = Path(directory_name)
        run_command(sys.executable, "-m", "build", "--outdir", work_directory, ROOT)  # builds the wheel from the sdist
        source_urls = {path.name: path.as_uri() for path in sorted(work_directory.glob("sidelight-*.whl"))}
        source_urls["a git URL"] = f"git+{ROOT.as_uri()}"
        assert len(source_urls) == 2
        video_path = videos.write_video(
            work_directory / "clip.mp4", videos.generate_frames(3), [0, 20, 300], rotation=(90, False)
        )
        for python in pythons:
            for source_name, source_url in source_urls.items():
                check_install(python, source_url, work_directory / "install", video_path)
                print(f"{python}: {source_name} works")


if __name__ == "__main__":
    main(sys.argv[1:])
