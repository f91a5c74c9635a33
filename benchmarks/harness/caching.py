"""Cached results, so that an interrupted benchmark resumes. Delete a file to recompute it."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def compute_key(*values: object) -> str:
    """Return a short digest of the values' `repr`."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:10]


@contextmanager
def create_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which is renamed to `path` on success."""
    temporary_path = path.with_name(f"partial-{path.name}")
    shutil.rmtree(temporary_path, ignore_errors=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    yield temporary_path
    temporary_path.replace(path)


def load_or_compute(path: Path, function: Callable[..., Any], *arguments: object) -> Any:
    """Return the JSON value at `path`, after writing `function(*arguments)` there if the file is missing."""
    if not path.exists():
        text = json.dumps(function(*arguments), default=lambda array: array.tolist())
        with create_atomically(path) as temporary_path:
            temporary_path.write_text(text)
    return json.loads(path.read_text())
