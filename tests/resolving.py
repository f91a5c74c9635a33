"""Resolve each install in the table of docs/deployment.md, for its architectures and Python versions.

    python -m tests.resolving

Only wheels count, so a pass means that no dependency needs a compiler. Nothing is installed.
"""

import itertools
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tomli

ROOT = Path(__file__).resolve().parents[1]
TABLE_ROW = re.compile(
    r"^\| ([^|]+) \| ((?:x86_64|aarch64)[^|]*) \| ([^|]+) \| `pip install ([^`]+)` \|$", re.MULTILINE
)
GLIBC = "manylinux_2_35"  # Ubuntu 22.04 and JetPack 6
# Each pattern must match one resolved package, so that an extra whose markers exclude a platform fails.
EXPECTED_PACKAGES = {
    "cpu": ["onnxruntime=="],
    "gpu": ["onnxruntime-gpu==", "cupy-", "nvidia-cuda-runtime"],
    "tensorrt": ["tensorrt-cu13-bindings==", "cupy-cuda13x=="],
    "jetpack6": ["cupy-cuda12x==", r"numpy==1\."],
    "jetpack7": ["cupy-cuda13x==", r"numpy==1\."],
    "server": ["uvicorn=="],
}


def list_installs():
    """Return (machine, architecture, Python version, pip's arguments) for each combination in the table."""
    installs = []
    for machine, architectures, versions, arguments in TABLE_ROW.findall((ROOT / "docs/deployment.md").read_text()):
        first, *last = map(int, re.findall(r"3\.(\d+)", versions))
        pythons = [f"3.{minor}" for minor in range(first, max([first, *last]) + 1)]
        installs += itertools.product([machine], architectures.split(", "), pythons, [arguments])
    return installs


def check_install(machine, architecture, python, arguments):
    """Return what is wrong with an install, or None."""
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    own_argument, *requirements = shlex.split(arguments)
    extras = re.findall(r"\w+", own_argument)
    requirements += project["dependencies"]
    for extra in extras:
        requirements += project["optional-dependencies"][extra]
    # TensorRT's own package is a source archive whose build downloads from NVIDIA. Its bindings are real wheels.
    text = re.sub(r"^(tensorrt-cu\d+)", r"\1-bindings", "\n".join(requirements), flags=re.MULTILINE)
    command = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "compile",
        "-",
        "-q",
        "--no-header",
        "--no-annotate",
        "--system-certs",
    ]
    command += ["--only-binary", ":all:", "--no-python-downloads", "--python-version", python]
    command += ["--python-platform", f"{architecture}-{GLIBC}"]
    process = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    description = f"{machine} ({architecture}, Python {python})"
    if process.returncode:
        return f"{description}: {process.stderr}"
    for pattern in itertools.chain.from_iterable(EXPECTED_PACKAGES.get(extra, []) for extra in extras):
        if len(matches := re.findall(f"^{pattern}.*", process.stdout, re.MULTILINE)) != 1:
            return f"{description}: expected one package that matches {pattern}, got {matches}"
    return None


def main():
    installs = list_installs()
    assert all(any(extra in arguments for *_, arguments in installs) for extra in EXPECTED_PACKAGES)
    with ThreadPoolExecutor(4) as executor:
        failures = [failure for failure in executor.map(lambda install: check_install(*install), installs) if failure]
    print(*failures, f"{len(installs) - len(failures)} of {len(installs)} installs resolve", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
