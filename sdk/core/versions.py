"""The format-version check that all stored files share."""

from dataclasses import dataclass

import msgspec

from sdk.errors import ModelError, SidelightError


@dataclass
class _VersionedDocument:
    version: int


def check_format_version(
    version: int, max_version: int, source: object, error_type: type[SidelightError] = ModelError
) -> None:
    """Reject data that a later release wrote.

    Args:
        version: The format version that the data states.
        max_version: The newest format version that this release reads.
        source: The path or a description of the data. The error message starts with it.
        error_type: The exception class to raise.

    Raises:
        SidelightError: An `error_type`, if `version` is greater than `max_version`.
    """
    if version > max_version:
        raise error_type(f"{source} has format version {version}; this release reads {max_version}. Upgrade Sidelight.")


def read_format_version(document: bytes | str) -> int:
    """Return the `version` key of a JSON object. Other keys are ignored, since a later format may change them.

    Raises:
        msgspec.DecodeError: `document` is not a JSON object with an integer `version`.
    """
    return msgspec.json.decode(document, type=_VersionedDocument).version
