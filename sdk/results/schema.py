"""The fields that a run adds to each record. `sdk.methods.records` defines the fields of the explanation."""

from typing import Any

import msgspec

Record = dict[str, Any]
"""A row of a run: `RowFields`, and either an explanation's record or the run's `Provenance` with an `error`."""
RecordKey = str | tuple[str, int] | tuple[str, int | None, int]
"""Identifies a row within its run: the path; the path and the frame index; or the path, any frame index and the box
index."""


class RowFields(msgspec.Struct, omit_defaults=True):
    """The source of a row. Only `path` is always present."""

    path: str
    """The image's path relative to the input directory, or the video's name."""
    frame: int | None = None
    """The index of a video's frame."""
    time: float | None = None
    """The frame's timestamp in seconds."""
    crc32: int | None = None
    """The checksum of the source file."""
    every: int | None = None
    """The interval between a video's explained frames."""
    boxes: str | None = None
    """The source of a run's boxes: a file's checksum, or a function's name."""
    box_index: int | None = None
    """The position of the row's box among those of its image or frame."""
    track: int | None = None
    """The identifier of the box's track."""
    error: str | None = None
    """Why the row has no explanation."""
