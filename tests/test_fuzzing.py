"""Runs `tests/fuzzing.py` against kernels that are compiled with AddressSanitizer and UndefinedBehaviorSanitizer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ROUND_COUNT = int(os.environ.get("FUZZ_ROUNDS", 2000))


@pytest.fixture(scope="module")
def run_fuzzer(tmp_path_factory):
    library_path = tmp_path_factory.mktemp("asan") / "kernels.so"
    flags = ["-O1", "-g", "-shared", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(["gcc", *flags, *ROOT.glob("kernels/*.c"), "-o", library_path, "-lm"], check=True)
    preloaded_libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(preloaded_libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
    }

    def run_fuzzer(argument):
        command = [sys.executable, "-m", "tests.fuzzing", library_path, str(argument)]
        return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)

    return run_fuzzer


def test_sanitizer_detects_a_buffer_overflow(run_fuzzer):
    assert "heap-buffer-overflow" in run_fuzzer("overflow").stderr


def test_card_reader_and_kernels_never_crash_or_hang(run_fuzzer):
    process = run_fuzzer(ROUND_COUNT)
    assert process.returncode == 0, process.stderr[:3000]
    outcome_counts = json.loads(process.stdout)
    assert len(outcome_counts) == 8  # each of the four targets both accepted and rejected inputs
    assert min(outcome_counts.values()) > ROUND_COUNT / 20
