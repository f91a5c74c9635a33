"""The card: the metadata that a model file carries.

It is stored as the constant int32 output `card`, of shape [batch, n], because ONNX metadata does not reach a TensorRT
engine. Its bytes are a magic number, the payload's length, and zlib-compressed JSON, whose keys `card_schema` defines.
"""

import difflib
import operator
import struct
import zlib
from dataclasses import dataclass, field
from typing import TypeVar, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from sdk.core.versions import check_format_version, read_format_version
from sdk.errors import InvalidArgumentError, ModelError, summarize_error
from sdk.imaging.geometry import Preprocessing
from sdk.models.card_schema import (
    CARD_VERSION,
    Hardware,
    OutputType,
    Precision,
    ScoresSheet,
    StoredCard,
    StoredSideCard,
    parse_stored_card,
)
from sdk.models.held_out import HeldOutStatistics

MAX_CARD_BYTES = 32 << 20
CLASS_MAP_OUTPUT_NAMES = ("class_map", "class_bias")
"""The outputs of a classifier that has a class activation map: the top class's map [batch, grid_height, grid_width]
and its bias [batch, 1]."""
FEATURES_NAME = "features"
"""Such a classifier's last feature map [batch, channels, cells], from which any class's map is computed."""

_HEADER = struct.Struct("<4sI")
_MAGIC = b"SLCD"
_WORD_DTYPE = np.dtype("<i4")
_MAX_SUGGESTION_COUNT = 4
_MIN_SUGGESTION_SIMILARITY = 0.5

_CardT = TypeVar("_CardT")


@dataclass(frozen=True)
class SideCard:
    """The description of a SIDE head. A prototype's index is its column in the outputs, and never changes.

    Attributes:
        prototypes: The number of prototypes.
        grid: The height and width of the feature map, in cells.
        sheet: The scores sheet: for each class, its (prototype index, weight) pairs.
        bias: The bias that all logits share.
        threshold: A class is activated only if its score exceeds this value, in (0, 1).
        margin: If not None, a class is activated only if its logit is also within this distance of the top logit.
        names: User-assigned names by prototype index.
        offset: The (x, y) distance from a cell's center to the center of its receptive field, in cells, each in
            [-0.5, 0.5].
        held_out: The reference of `DriftMonitor`, or None for a model that has no novelty. It changes no result, so it
            is not part of the fingerprint.
        label_thresholds: For a multi-label model, each label's threshold, which replaces `threshold` and `margin`.
            None if the classes are mutually exclusive.
    """

    prototypes: int
    grid: tuple[int, int]
    sheet: ScoresSheet
    bias: float
    threshold: float = 0.5
    margin: float | None = None
    names: dict[int, str] = field(default_factory=dict)
    offset: tuple[float, float] = (0.0, 0.0)
    held_out: HeldOutStatistics | None = field(default=None, repr=False)
    label_thresholds: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if self.label_thresholds is not None and len(self.label_thresholds) != len(self.sheet):
            raise ModelError(f"The card has {len(self.label_thresholds)} thresholds for {len(self.sheet)} labels.")
        if self.held_out and not self.held_out.matches_sheet([len(weights) for weights in self.sheet]):
            raise ModelError("The card's held-out statistics are incomplete, or do not match its scores sheet.")
        for class_index, weights in enumerate(self.sheet):
            if not weights:
                raise ModelError(f"The scores sheet leaves class {class_index} with no prototype.")
            for prototype, _ in weights:
                if not 0 <= prototype < self.prototypes:
                    raise ModelError(
                        f"The scores sheet refers to prototype {prototype}, but the model has {self.prototypes}."
                    )


@dataclass(frozen=True)
class Card:
    """The metadata of a classifier.

    Attributes:
        labels: The class names, by class index.
        preprocessing: How an image becomes the model's input.
        output: How logits become scores: "softmax", "sigmoid" or "binary".
        fingerprint: Identifies the fp32 weights and their interpretation. All precisions of a model share it.
        precision: "fp32", "fp16" or "int8".
        hardware: The hardware that the graph was exported for, "cpu" or "gpu".
        accuracy: The accuracy on held-out images, in [0, 1], or None if export had no labels for them.
        side: The SIDE head, or None for a plain classifier.
        version: The format version of the stored card.
    """

    labels: tuple[str, ...]
    preprocessing: Preprocessing
    output: OutputType
    fingerprint: str
    precision: Precision = "fp32"
    hardware: Hardware = "cpu"
    accuracy: float | None = None
    side: SideCard | None = None
    version: int = CARD_VERSION

    def __post_init__(self) -> None:
        if not self.labels:
            raise ModelError("The card has no labels.")
        if self.side and len(self.side.sheet) != len(self.labels):
            raise ModelError(
                f"The scores sheet has {len(self.side.sheet)} classes, but there are {len(self.labels)} labels."
            )

    @property
    def logit_count(self) -> int:
        """The number of logits that the model returns."""
        return 1 if self.output == "binary" else len(self.labels)

    def get_class_index(self, target: str | int) -> int:
        """Return the index of a class.

        Args:
            target: A label, one of the comma-separated synonyms in a label, or a class index, which may be a 0-d
                tensor. A decimal string that is not a label is an index, as on a command line.

        Raises:
            InvalidArgumentError: There is no such class. The message suggests similar labels.
        """
        if isinstance(target, str) and target.isdecimal() and target not in self.labels:
            target = int(target)
        if isinstance(target, str):
            return self.labels.index(target) if target in self.labels else self._find_synonym(target)
        try:
            index = operator.index(target)
        except TypeError:
            raise InvalidArgumentError(f"`target=` must be a label or one integer, got {target!r:.80}.") from None
        if not 0 <= index < len(self.labels):
            raise InvalidArgumentError(f"No class {index}: indices run from 0 to {len(self.labels) - 1}.")
        return index

    def _find_synonym(self, target: str) -> int:
        indices = [index for index, label in enumerate(self.labels) if target in map(str.strip, label.split(","))]
        if len(indices) > 1:
            labels = ", ".join(repr(self.labels[index]) for index in indices[:_MAX_SUGGESTION_COUNT])
            raise InvalidArgumentError(f"{target!r} names several classes: {labels}. Pass one label or its index.")
        if not indices:
            raise InvalidArgumentError(f"The model has no class {target!r}. {self._suggest_labels(target)}")
        return indices[0]

    def _suggest_labels(self, target: str) -> str:
        labels_by_key = {label.casefold(): label for label in self.labels}
        query = target.casefold()
        matches = [key for key in labels_by_key if query.replace(" ", "_") in key.replace(" ", "_")]
        matches += difflib.get_close_matches(query, labels_by_key, cutoff=_MIN_SUGGESTION_SIMILARITY)
        keys = list(dict.fromkeys(matches or labels_by_key))[:_MAX_SUGGESTION_COUNT]
        suggestions = ", ".join(repr(labels_by_key[key]) for key in keys)
        return f"Did you mean {suggestions}?" if matches else f"The labels start with {suggestions}."

    def compute_scores(self, logits: NDArray) -> NDArray[np.float64]:
        """Convert logits to scores.

        Args:
            logits: [..., logit_count].

        Returns:
            float64 [..., len(labels)], in [0, 1].
        """
        logits = np.asarray(logits, np.float64)
        if self.output == "softmax":
            exponentials = np.exp(logits - logits.max(-1, keepdims=True))
            return exponentials / exponentials.sum(-1, keepdims=True)
        if self.output == "binary":
            logits = np.concatenate([-logits, logits], -1)
        return np.exp(-np.logaddexp(0, -logits))  # a sigmoid that cannot overflow


def encode_card(card: object) -> NDArray[np.int32]:
    """Serialize a card.

    Args:
        card: A `Card`, or the card of another type of model: any value that msgspec encodes with a "version" key.

    Returns:
        int32 [1, n], the value of the model's `card` output.
    """
    stored = _convert_to_stored_card(card) if isinstance(card, Card) else card
    payload = zlib.compress(msgspec.json.encode(stored), zlib.Z_BEST_COMPRESSION)
    padding = bytes(-len(payload) % _WORD_DTYPE.itemsize)
    return np.frombuffer(_HEADER.pack(_MAGIC, len(payload)) + payload + padding, _WORD_DTYPE)[None]


def decode_card(words: NDArray, card_type: type[_CardT]) -> _CardT:
    """Deserialize the value of a model's `card` output.

    Args:
        words: The output of `encode_card`, from this release or an earlier one.
        card_type: `Card`, or the dataclass of another type of model's card.

    Raises:
        ModelError: The card is corrupt, exceeds `MAX_CARD_BYTES`, or was written by a later release.
    """
    try:
        document = _decompress_document(words.tobytes())
        version = read_format_version(document)
        check_format_version(version, CARD_VERSION, "The model's card")
        if card_type is Card:
            return cast(_CardT, _convert_from_stored_card(parse_stored_card(document, version)))
        return msgspec.json.decode(document, type=card_type)
    except ModelError:
        raise
    except (struct.error, zlib.error, msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ModelError(f"The model's card is corrupt ({summarize_error(error)}). Export the model again.") from error


def _decompress_document(data: bytes) -> bytes:
    magic, payload_length = _HEADER.unpack_from(data)
    if magic != _MAGIC:
        raise ValueError(f"its signature is {magic!r}, expected {_MAGIC!r}")
    decompressor = zlib.decompressobj()
    document = decompressor.decompress(data[_HEADER.size : _HEADER.size + payload_length], MAX_CARD_BYTES)
    if not decompressor.eof:
        raise ValueError(f"it is truncated or larger than {MAX_CARD_BYTES >> 20} MB")
    return document


def _convert_to_stored_card(card: Card) -> StoredCard:
    return {
        "labels": card.labels,
        "preprocessing": {
            "size": card.preprocessing.size,
            "resize": card.preprocessing.resize,
            "interpolation": card.preprocessing.interpolation,
            "bit_depth": card.preprocessing.bit_depth,
            "resize_mode": card.preprocessing.resize_mode,
            "pad_color": card.preprocessing.pad_color,
            "rounding": card.preprocessing.rounding,
        },
        "output": card.output,
        "fingerprint": card.fingerprint,
        "precision": card.precision,
        "hardware": card.hardware,
        "accuracy": card.accuracy,
        "side": None if card.side is None else _convert_to_stored_side_card(card.side),
        "version": card.version,
    }


def _convert_to_stored_side_card(side: SideCard) -> StoredSideCard:
    stored: StoredSideCard = {
        "prototypes": side.prototypes,
        "grid": side.grid,
        "sheet": side.sheet,
        "bias": side.bias,
        "threshold": side.threshold,
        "margin": side.margin,
        "names": side.names,
        "offset": side.offset,
        "held_out": side.held_out,
    }
    if side.label_thresholds is not None:
        stored["label_thresholds"] = side.label_thresholds
    return stored


def _convert_from_stored_card(stored: StoredCard) -> Card:
    preprocessing = stored["preprocessing"]
    return Card(
        labels=stored["labels"],
        preprocessing=Preprocessing(
            size=preprocessing["size"],
            resize=preprocessing["resize"],
            interpolation=preprocessing["interpolation"],
            bit_depth=preprocessing["bit_depth"],
            resize_mode=preprocessing["resize_mode"],
            pad_color=preprocessing["pad_color"],
            rounding=preprocessing["rounding"],
        ),
        output=stored["output"],
        fingerprint=stored["fingerprint"],
        precision=stored["precision"],
        hardware=stored["hardware"],
        accuracy=stored["accuracy"],
        side=None if stored["side"] is None else _convert_from_stored_side_card(stored["side"]),
        version=stored["version"],
    )


def _convert_from_stored_side_card(stored: StoredSideCard) -> SideCard:
    return SideCard(
        prototypes=stored["prototypes"],
        grid=stored["grid"],
        sheet=stored["sheet"],
        bias=stored["bias"],
        threshold=stored["threshold"],
        margin=stored["margin"],
        names=stored["names"],
        offset=stored["offset"],
        held_out=stored["held_out"],
        label_thresholds=stored.get("label_thresholds"),
    )
