"""The cache directory, and atomic writes: after a crash, a file has its old contents or its new contents."""

import os
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from sdk.core.hashing import compute_digest
from sdk.core.locks import hold_lock

PathLike = str | os.PathLike[str]
COMPANION_SUFFIX = ".companion"

_NAME_HASH_LENGTH = 12


def get_cache_directory() -> Path:
    """Return the directory of the segmenter and built engines: `SIDELIGHT_CACHE`, or the platform's user cache."""
    return Path(os.environ.get("SIDELIGHT_CACHE") or platformdirs.user_cache_path("sidelight"))


@contextmanager
def replace_atomically(*paths: Path, dependent_paths: Collection[Path] = ()) -> Iterator[list[Path]]:
    """Write files through temporary paths.

    If the block succeeds, all temporary files are flushed to disk and then renamed, in reverse order, so the first
    path appears last. Otherwise they are removed, and `paths` are unchanged. Writers of the same first path take
    turns, and each removes the temporary files of a predecessor that was killed.

    Args:
        paths: The files to create or replace. Missing parent directories are created.
        dependent_paths: Those of `paths` that are only valid together with the others, such as a companion. They are
            removed before the first rename and renamed after all others, so a kill leaves them missing, never stale.

    Yields:
        For each path, a hidden temporary path in the same directory with the same suffix.
    """
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    with _reserve_temporary_prefix(paths[0]) as prefix:
        temporary_paths = {path: path.with_name(f"{prefix}-{_hash_name(path)}{path.suffix}") for path in paths}
        try:
            _remove_files(temporary_paths.values())
            yield list(temporary_paths.values())
            for temporary_path in temporary_paths.values():
                with temporary_path.open("rb") as file:
                    os.fsync(file.fileno())
            for path in dependent_paths:
                path.unlink(missing_ok=True)
            independent_paths = [path for path in reversed(paths) if path not in dependent_paths]
            for path in (*independent_paths, *dependent_paths):
                temporary_paths[path].replace(path)
        finally:
            _remove_files(temporary_paths.values())


def write_files(contents: dict[Path, bytes], dependent_paths: Collection[Path] = ()) -> None:
    """Write related files with `replace_atomically`. List the main file first. A companion is always dependent."""
    dependent_paths = [path for path in contents if path in dependent_paths or path.suffix == COMPANION_SUFFIX]
    with replace_atomically(*contents, dependent_paths=dependent_paths) as temporary_paths:
        for temporary_path, data in zip(temporary_paths, contents.values(), strict=True):
            temporary_path.write_bytes(data)


@contextmanager
def _reserve_temporary_prefix(path: Path) -> Iterator[str]:
    """Yield a prefix for temporary names that no other writer uses. It is the same each time, if locks work."""
    prefix = f".sidelight-{_hash_name(path)}"
    lock_path = path.with_name(f"{prefix}.lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(lock_path, blocking=True))
        except OSError:  # some network file systems have no locks; any other cause recurs when the file is written
            _remove_files([lock_path])
            prefix = f".sidelight-{uuid.uuid4().hex}"
        yield prefix


def _hash_name(path: Path) -> str:
    return compute_digest(path.name)[:_NAME_HASH_LENGTH]


def _remove_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
