"""The standard streams and the signals of the process, while a command runs."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import NoReturn, TextIO, cast

from sdk.escaping import escape_control_characters

_EXIT_TERMINATED = 143  # 128 + SIGTERM


class _EscapingStream:
    """Wraps a text stream, and escapes control characters other than newlines and characters that it cannot encode."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        escaped_text = "\n".join(map(escape_control_characters, text.split("\n")))
        encoding = self._stream.encoding or "utf-8"
        self._stream.write(escaped_text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


@contextmanager
def guard_standard_streams() -> Iterator[None]:
    """Escape all that is printed to stdout, discard what is printed to a closed stream, and flush stdout at the end.

    Raises:
        OSError: stdout cannot be written. Its buffer is discarded, so that the flush at exit does not fail again.
    """
    with ExitStack() as stack:
        null_stream = stack.enter_context(open(os.devnull, "w"))  # noqa: PTH123
        stdout = sys.stdout or null_stream
        stack.enter_context(redirect_stdout(cast(TextIO, _EscapingStream(stdout))))
        if sys.stderr is None:
            stack.enter_context(redirect_stderr(null_stream))
        try:
            yield
        finally:
            try:
                stdout.flush()
            except OSError:
                os.dup2(null_stream.fileno(), stdout.fileno())
                raise


@contextmanager
def unwind_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise SystemExit, so that a terminated command removes its temporary files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, _raise_system_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _raise_system_exit(signal_number: int, frame: object) -> NoReturn:
    signal.signal(signal_number, signal.SIG_DFL)  # a second signal ends the process at once
    raise SystemExit(_EXIT_TERMINATED)
