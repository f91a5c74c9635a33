"""File locks that keep two processes from writing to one output."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from sdk.errors import OutputError


def open_locked(path: Path, *, blocking: bool = False) -> IO[bytes]:
    """Open a file for reading and appending, and take its exclusive advisory lock.

    The file is created if it does not exist. The lock is released when the file is closed or the process ends.

    Returns:
        The binary file, positioned at its start.

    Raises:
        OutputError: The lock is already held, and `blocking` is false.
    """
    while True:
        with ExitStack() as cleanup:
            file = cleanup.enter_context(path.open("a+b"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = f"Another run is writing {path}. Wait for it, or choose another output path."
                raise OutputError(message) from None
            if _is_current_file(file, path):  # the previous holder may have replaced or removed it
                file.seek(0)
                cleanup.pop_all()
                return file


@contextmanager
def hold_lock(path: Path, *, blocking: bool = False) -> Iterator[None]:
    """Hold the lock of a file that exists only for that purpose, and remove the file afterwards.

    Raises:
        OutputError: The lock is already held, and `blocking` is false.
    """
    with open_locked(path, blocking=blocking) as file:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_UN)  # closing does not release it if a forked child shares the descriptor


def _is_current_file(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
