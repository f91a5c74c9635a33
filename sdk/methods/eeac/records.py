"""The stored form of an EEAC explanation. `sdk.methods.records` describes the conventions."""

from typing import Annotated

import msgspec

from sdk.methods.records import BoundedFloat, BoxList, ExplanationRecord, Fraction

_Int32 = Annotated[int, msgspec.Meta(extra={"column_type": "int32"})]


class RunLengths(msgspec.Struct):
    """A mask in COCO's uncompressed run-length encoding."""

    size: list[_Int32]
    """The image's height and width."""
    counts: list[_Int32]
    """The lengths of alternating runs in column-major order, starting with a run of zeros."""


class ConceptRecord(msgspec.Struct):
    """The stored form of `Concept`."""

    index: int
    value: BoundedFloat
    error: BoundedFloat | None
    area: Fraction
    box: BoxList
    mask: RunLengths


class EeacRecord(ExplanationRecord, kw_only=True):
    """The stored form of `ConceptExplanation`."""

    max_row_group_size = 32  # each record contains masks

    baseline: Fraction
    calls: int
    note: str | None
    concepts: list[ConceptRecord]
