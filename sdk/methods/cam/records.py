"""The stored form of a class activation map. `sdk.methods.records` describes the conventions."""

from typing import Annotated

import msgspec

from sdk.methods.records import BoundedFloat, ExplanationRecord

_GridRow = Annotated[list[BoundedFloat], msgspec.Meta(min_length=1)]


class CamRecord(ExplanationRecord, kw_only=True):
    """The stored form of `CamExplanation`."""

    logit: BoundedFloat
    bias: BoundedFloat
    cells: Annotated[list[_GridRow], msgspec.Meta(min_length=1)]
