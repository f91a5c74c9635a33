"""The stored form of a SIDE explanation. `sdk.methods.records` describes the conventions."""

from collections.abc import Sized
from typing import Annotated, ClassVar, Literal, get_args

import msgspec

from sdk.methods.records import BoundedFloat, BoxList, ExplanationRecord, Fraction

Status = Literal["decided", "none", "several", "unknown"]
STATUSES: tuple[Status, ...] = get_args(Status)
"""By the code in a graph's `status` output. The order is part of the model file's format."""

_GridList = Annotated[list[Annotated[int, msgspec.Meta(ge=1)]], msgspec.Meta(min_length=2, max_length=2)]
_OffsetList = Annotated[list[Annotated[float, msgspec.Meta(ge=-0.5, le=0.5)]], msgspec.Meta(min_length=2, max_length=2)]


class EvidenceRecord(msgspec.Struct, omit_defaults=True):
    """The stored form of `Evidence`."""

    leading_columns: ClassVar[tuple[str, ...]] = (
        "prototype",
        "label",
        "name",
        "activation",
        "weight",
        "contribution",
        "counter_activation",
    )
    """The fields that come first in a Parquet file, whose released order differs from that of the JSON keys."""

    prototype: int
    label: str
    activation: float
    weight: float
    contribution: BoundedFloat
    box: BoxList
    counter_box: BoxList | None
    counter_activation: float
    name: str | None = None
    map: str | None = None
    """The contribution by cell, as `encode_cells` writes it."""


class SideRecord(ExplanationRecord, kw_only=True):
    """The stored form of `SideExplanation`."""

    status: Status | None = None
    """Always written. If it is absent, loading derives it from `activated`."""
    novelty: Fraction | None = None
    grid: _GridList | None = None
    """The height and width of the maps, in cells."""
    offset: _OffsetList | None = None
    """The (x, y) shift of the lines between cells."""
    activated: list[str]
    logit: BoundedFloat
    bias: BoundedFloat
    evidence: list[EvidenceRecord]


def get_status_for_count(activated: Sized) -> Status:
    """Return the status of a familiar image on which these classes are activated."""
    if not len(activated):
        return "none"
    return "decided" if len(activated) == 1 else "several"
