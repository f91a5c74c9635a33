"""The fields that the records of all methods share.

A record is the stored form of an explanation. These structs and each method's subclass are the only statement of its
schema: `to_dict()`, `sdk.load` and the Parquet columns are derived from them. Field names and their order are the
stored JSON keys. A field that has a default is omitted while it has that value; any other None is stored as null.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, cast

import msgspec
import numpy as np

from sdk.imaging.decoding import MAX_PIXELS
from sdk.imaging.geometry import MAX_BIT_DEPTH, MIN_BIT_DEPTH, Box

RECORD_VERSION = 2
"""To increase it, add a migration to `sdk.results.migrations`."""
MAX_MAGNITUDE = 1e6
"""No model produces a larger logit or contribution, so a record that contains one is corrupt."""
_BOX_TOLERANCE = 1e-3  # pixels; covers the rounding error of coordinate transforms
_MIN_BOX_EDGE_LENGTH = 1e-6

BoundedFloat = Annotated[float, msgspec.Meta(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1.001)]  # allows for rounding error
BoxList = Annotated[list[float], msgspec.Meta(min_length=4, max_length=4)]
_EdgeLength = Annotated[int, msgspec.Meta(ge=1, le=MAX_PIXELS)]
_BitDepth = Annotated[int, msgspec.Meta(ge=MIN_BIT_DEPTH, le=MAX_BIT_DEPTH)]
_SizeList = Annotated[list[_EdgeLength], msgspec.Meta(min_length=2, max_length=2)]


class Provenance(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Everything that is needed to reproduce an explanation, except for the image."""

    version: int
    method: str
    fingerprint: str
    precision: str
    settings: dict[str, Any]


class ExplanationRecord(Provenance, kw_only=True):
    """The stored form of `Explanation`. Each method subclasses it to append its own fields."""

    max_row_group_size: ClassVar[int] = 2048
    """The number of records that are held in memory while a Parquet file is written."""

    label: str
    score: Fraction
    predicted: str
    size: _SizeList
    region: BoxList
    window: BoxList | None = None
    """Omitted when the window is the whole image."""
    bit_depth: _BitDepth | None = None
    """The bit depth at which a 16-bit image was read. Omitted when the image states its own."""


def convert_to_dict(record: msgspec.Struct) -> dict[str, Any]:
    """Convert a struct to JSON-compatible built-in types."""
    return msgspec.to_builtins(record, enc_hook=_convert_numpy_scalar)


def convert_to_box(coordinates: Sequence[float]) -> Box:
    """Convert a validated `BoxList` to the tuple that explanations use."""
    return cast(Box, tuple(coordinates))


def check_boxes_inside(boxes: Iterable[Sequence[float]], outer: Box) -> None:
    """Raise ValueError if any of `boxes` is empty or extends beyond `outer`."""
    for box in boxes:
        for axis in (0, 1):
            start = box[axis]
            end = box[axis + 2] - _MIN_BOX_EDGE_LENGTH
            if not outer[axis] - _BOX_TOLERANCE <= start < end <= outer[axis + 2] + _BOX_TOLERANCE:
                raise ValueError(f"the box {tuple(box)} is empty or lies outside {outer}")


def _convert_numpy_scalar(value: np.generic) -> object:
    return value.item()
