"""The JSON document of a card, and the migrations from its earlier versions.

These keys are a file format: released model files contain them. Every key but "label_thresholds" is required, so a key
that is renamed here fails on an existing file instead of silently taking a default. A new key needs a new
`CARD_VERSION` and a migration.
"""

from typing import Annotated, Literal, TypedDict

import msgspec

from sdk.imaging.geometry import Interpolation, ResizeMode, Rounding
from sdk.models.held_out import HeldOutStatistics

CARD_VERSION = 3

Precision = Literal["fp32", "fp16", "int8"]
Hardware = Literal["cpu", "gpu"]
OutputType = Literal["softmax", "sigmoid", "binary"]
"""How logits become scores. A `binary` model has one logit, for the second of its two labels."""
ScoresSheet = tuple[tuple[tuple[int, float], ...], ...]
"""For each class, its (prototype index, weight) pairs."""

_Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
_CellOffset = Annotated[float, msgspec.Meta(ge=-0.5, le=0.5)]


class _StoredPreprocessingV1(TypedDict):
    size: tuple[int, int]
    resize: int | tuple[int, int] | None
    interpolation: Interpolation


class StoredPreprocessing(_StoredPreprocessingV1):
    """The value of "preprocessing"."""

    bit_depth: int | None
    resize_mode: ResizeMode
    pad_color: tuple[int, int, int] | None
    rounding: Rounding


class _StoredSideCardV1(TypedDict):
    prototypes: _Count
    grid: tuple[_Count, _Count]
    sheet: ScoresSheet
    bias: float
    threshold: Annotated[float, msgspec.Meta(gt=0, lt=1)]


class _StoredSideCardV2(_StoredSideCardV1):
    margin: Annotated[float, msgspec.Meta(ge=0)] | None
    names: dict[int, str]
    offset: tuple[_CellOffset, _CellOffset]


class _MultiLabelKeys(TypedDict, total=False):
    label_thresholds: tuple[Annotated[float, msgspec.Meta(gt=0, lt=1)], ...]


class StoredSideCard(_StoredSideCardV2, _MultiLabelKeys):
    """The value of "side", for a model with a SIDE head."""

    held_out: HeldOutStatistics | None


class _CommonKeys(TypedDict):
    labels: tuple[str, ...]
    output: OutputType
    fingerprint: str
    precision: Precision
    hardware: Hardware
    accuracy: float | None
    version: int


class _StoredCardV1(_CommonKeys):
    preprocessing: _StoredPreprocessingV1
    side: _StoredSideCardV1 | None


class _StoredCardV2(_CommonKeys):
    preprocessing: _StoredPreprocessingV1
    side: _StoredSideCardV2 | None


class StoredCard(_CommonKeys):
    """The whole document, in the current version."""

    preprocessing: StoredPreprocessing
    side: StoredSideCard | None


def parse_stored_card(document: bytes, version: int) -> StoredCard:
    """Validate a card's JSON document, and migrate it to the current keys if its `version` is earlier.

    Raises:
        msgspec.DecodeError: A key is missing or has an invalid value.
    """
    if version == 1:
        return migrate_card_v2_to_v3(migrate_card_v1_to_v2(msgspec.json.decode(document, type=_StoredCardV1)))
    if version == 2:
        return migrate_card_v2_to_v3(msgspec.json.decode(document, type=_StoredCardV2))
    return msgspec.json.decode(document, type=StoredCard)


def migrate_card_v1_to_v2(card: _StoredCardV1) -> _StoredCardV2:
    """Add the SIDE keys of version 2, with values that change no result. "version" still describes the file."""
    if card["side"] is None:
        return {**card, "side": None}
    return {**card, "side": {**card["side"], "margin": None, "names": {}, "offset": (0.0, 0.0)}}


def migrate_card_v2_to_v3(card: _StoredCardV2) -> StoredCard:
    """Add the keys of version 3, with values that change no result. "version" still describes the file."""
    preprocessing: StoredPreprocessing = {
        **card["preprocessing"],
        "bit_depth": None,
        "resize_mode": "exact",
        "pad_color": None,
        "rounding": "nearest",
    }
    if card["side"] is None:
        return {**card, "preprocessing": preprocessing, "side": None}
    side: StoredSideCard = {**card["side"], "held_out": None}
    return {**card, "preprocessing": preprocessing, "side": side}
