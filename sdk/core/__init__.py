"""Infrastructure with no domain logic: files, locks, hashing, format versions, concurrency and the CUDA device."""

import logging
from pathlib import PurePath

from sdk.escaping import escape_control_characters


def _escape_log_arguments(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(
            escape_control_characters(str(value)) if isinstance(value, str | PurePath | Exception) else value
            for value in record.args
        )
    return True


# Installed here because every module that logs depends on this package, and `sidelight --help` does not.
logging.getLogger("sidelight").addFilter(_escape_log_arguments)
