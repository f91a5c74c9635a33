import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdk.core.files import write_files

KILL_BEFORE_RENAME = """
import os, pathlib, signal, sys
from sdk.core.files import write_files
directory, remaining = pathlib.Path(sys.argv[1]), iter(range(int(sys.argv[2]), -1, -1))
rename = pathlib.Path.replace
pathlib.Path.replace = lambda *paths: rename(*paths) if next(remaining) else os.kill(os.getpid(), signal.SIGKILL)
write_files({directory / "side.onnx": b"new", directory / "side.companion": b"new"})
"""


@pytest.mark.parametrize("rename_count", [0, 1])
def test_write_files_leaves_no_stale_companion_after_kill(tmp_path, rename_count):
    model, companion = tmp_path / "side.onnx", tmp_path / "side.companion"
    write_files({model: b"old", companion: b"old"})
    process = subprocess.run([sys.executable, "-c", KILL_BEFORE_RENAME, tmp_path, str(rename_count)])
    assert process.returncode == -signal.SIGKILL
    assert model.read_bytes() == (b"new" if rename_count else b"old")
    assert not companion.exists()
    write_files({model: b"next", companion: b"next"})
    assert set(tmp_path.iterdir()) == {model, companion}


def test_write_files_does_not_mix_concurrent_writers(tmp_path):
    paths = [tmp_path / "side.onnx", tmp_path / "side.companion"]
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda _: write_files(dict.fromkeys(paths, os.urandom(1000))), range(40)))
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert set(tmp_path.iterdir()) == set(paths)
