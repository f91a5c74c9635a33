"""Errors that the caller can correct. Each message names the cause and the fix.

The hierarchy separates faults of the request (arguments, images, data sets) from faults of the deployment (models,
devices, dependencies), so that a server can map each class onto an HTTP status code.
"""

from sdk.escaping import escape_control_characters

_MAX_SUMMARY_LENGTH = 300


class SidelightError(ValueError):
    """Base class of all Sidelight errors. The command line prints these without a traceback."""

    def __str__(self) -> str:
        """Return the message as one line, with control characters escaped. `args[0]` is the unescaped message."""
        return escape_control_characters(super().__str__())


class InvalidArgumentError(SidelightError):
    """An argument has an invalid value, or conflicts with another argument."""


class ImageError(SidelightError):
    """One image cannot be read. Other images of the same call may be valid."""


class ImageTooLargeError(ImageError):
    """An image has more pixels than the limit."""


class VideoError(SidelightError):
    """A video cannot be read, completely or in part."""


class DatasetError(SidelightError):
    """A directory or data set of images does not have the required structure or content."""


class ModelError(SidelightError):
    """A model, checkpoint or companion file cannot be used."""


class RecordError(SidelightError):
    """A saved explanation or a file of records is corrupt, or was written by a later release."""


class OutputError(SidelightError):
    """Writing to the output path would overwrite or mix unrelated data, or another process is writing to it."""


class DeviceError(SidelightError):
    """The device or its runtime is missing, cannot start, or is out of memory."""


class MissingDependencyError(SidelightError):
    """An optional dependency is not installed."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's error message, short enough to quote inside another message."""
    lines = str(error).strip().splitlines()
    return lines[0][:_MAX_SUMMARY_LENGTH].rstrip(".") if lines else type(error).__name__
