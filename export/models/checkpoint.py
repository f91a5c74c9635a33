"""The checkpoint file format.

A checkpoint is a safetensors file. It stores the backbone as ONNX graphs, so that export needs no model code and does
not depend on the version of timm or of the user's module.

    head.<key>                       the head's `state_dict`
    novelty.<key>                    the novelty detector's `state_dict` (optional)
    graph.<variant>                  a serialized ONNX graph of the backbone, as uint8
    backbone.<key>                   the backbone's `state_dict`, if its name does not give these weights (optional)
    gallery.*                        the gallery patches
    training_set.{values,classes}    activations of a sample of the training images (optional)
    held_out.{values,classes}        activations of the validation images (optional)
    held_out.is_unknown              which of them novelty rejects (optional)

The header's `sidelight` entry is the metadata as JSON. The `_Stored*` structs map its keys to Python attribute names.
To rename an attribute, rename the struct's field too and leave its `name=` unchanged. `Recipe`, `Normalisation`,
`Preprocessing` and `TrainingReport` are stored directly, because their field names are public.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from msgspec import Struct, field
from numpy.typing import NDArray

from export.models.activations import Activations
from export.models.metadata import CheckpointMetadata
from export.models.recipe import Recipe
from export.models.report import TrainingReport
from sdk.core.files import PathLike
from sdk.core.versions import check_format_version, read_format_version
from sdk.errors import ModelError, summarize_error
from sdk.imaging.geometry import Preprocessing
from sdk.models.card import Hardware, Precision
from sdk.models.classifier import Normalisation
from sdk.models.gallery import Patch, decode_patches, encode_patches
from sdk.models.weight_files import CHECKPOINT_METADATA_KEY, reject_weight_file

CHECKPOINT_VERSION = 3
_SHARED_HEAD_KEYS = frozenset({"bias", "centre", "expansion", "generator", "scale", "sheet"})
HEAD_STATE_KEYS = {"l2": _SHARED_HEAD_KEYS | {"cutoff"}, "mxpool": _SHARED_HEAD_KEYS | {"context"}}
"""The keys of each head's `state_dict`. They are stored, and are hashed into the model's fingerprint."""
DETECTOR_STATE_KEYS = frozenset({"basis", "blank_means", "center", "class_means", "limit", "quantiles", "shrinkage"})
"""The same for the novelty detector."""

_HEAD_PREFIX = "head."
_DETECTOR_PREFIX = "novelty."
_BACKBONE_PREFIX = "backbone."
_GRAPH_PREFIX = "graph."
_TRAIN_PREFIX = "training_set."
_VALIDATION_PREFIX = "held_out."


class _StoredBackbone(Struct):
    name: str | None = field(name="name")
    size: tuple[int, int] = field(name="size")
    normalisation: Normalisation = field(name="normalisation")


class _StoredThresholds(Struct):
    threshold: float = field(name="threshold")
    margin: float | None = field(name="margin")
    precision: float | None = field(name="precision")
    label_thresholds: tuple[float, ...] | None = field(name="label_thresholds", default=None)


class _StoredPrecisionChoice(Struct):
    precision: Precision = field(name="precision")
    accuracy: float | None = field(name="accuracy")
    reason: str = field(name="reason")


class _StoredMetadata(Struct):
    # A missing key is an error, unless its field has a default.
    backbone: _StoredBackbone = field(name="backbone")
    backbone_fingerprint: str = field(name="backbone_fingerprint")
    labels: tuple[str, ...] = field(name="labels")
    grid: tuple[int, int] = field(name="grid")
    recipe: Recipe = field(name="recipe")
    report: TrainingReport = field(name="report")
    offset: tuple[float, float] = field(name="offset")
    thresholds: _StoredThresholds = field(name="thresholds")
    names: dict[int, str] = field(name="names")
    switched_off: tuple[int, ...] = field(name="switched_off")
    checked: dict[Hardware, _StoredPrecisionChoice] = field(name="checked")
    asked: tuple[Precision | None, Hardware | None] = field(name="asked", default=(None, None))
    preprocessing: Preprocessing | None = field(name="preprocessing", default=None)
    has_true_labels: bool = field(name="has_true_labels", default=True)
    version: int = field(name="version", default=CHECKPOINT_VERSION)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The contents of a checkpoint file.

    Attributes:
        metadata: Everything that is not an array.
        head_arrays: The head's `state_dict`.
        detector_arrays: The novelty detector's `state_dict`. It is empty for versions 1 and 2.
        graphs: Serialized ONNX graphs of the backbone, by variant: "fp32" or "<precision>-<hardware>".
        patches: The gallery.
        train_activations: Activations of a sample of the training images. Version 1 has none.
        validation_activations: Activations of the validation images. Version 1 has none.
        backbone_arrays: The backbone's `state_dict`. It is empty if the backbone has its source's weights.
    """

    metadata: CheckpointMetadata
    head_arrays: dict[str, NDArray]
    detector_arrays: dict[str, NDArray]
    graphs: dict[str, bytes]
    patches: list[Patch]
    train_activations: Activations | None
    validation_activations: Activations | None
    backbone_arrays: dict[str, NDArray]


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    """Serialize `checkpoint` in the current format version."""
    arrays = {_HEAD_PREFIX + key: array for key, array in checkpoint.head_arrays.items()}
    arrays |= {_DETECTOR_PREFIX + key: array for key, array in checkpoint.detector_arrays.items()}
    arrays |= {_BACKBONE_PREFIX + key: array for key, array in checkpoint.backbone_arrays.items()}
    arrays |= {_GRAPH_PREFIX + variant: np.frombuffer(graph, np.uint8) for variant, graph in checkpoint.graphs.items()}
    arrays |= _encode_activations(checkpoint.train_activations, _TRAIN_PREFIX)
    arrays |= _encode_activations(checkpoint.validation_activations, _VALIDATION_PREFIX)
    arrays |= encode_patches(checkpoint.patches)
    stored_metadata = msgspec.convert(checkpoint.metadata, _StoredMetadata, from_attributes=True)
    return safetensors.numpy.save(arrays, {CHECKPOINT_METADATA_KEY: msgspec.json.encode(stored_metadata).decode()})


def read_checkpoint(path: PathLike) -> Checkpoint:
    """Read a checkpoint of the current format version or an earlier one.

    Raises:
        ModelError: The file is corrupt, is not a checkpoint, or was written by a later release.
    """
    reject_weight_file(Path(path))
    try:
        with safetensors.safe_open(path, "numpy") as file:
            document = (file.metadata() or {})[CHECKPOINT_METADATA_KEY]
        metadata = _decode_metadata(document, path)
        arrays = safetensors.numpy.load_file(path)
        detector_keys = DETECTOR_STATE_KEYS if any(key.startswith(_DETECTOR_PREFIX) for key in arrays) else ()
        return Checkpoint(
            metadata=metadata,
            head_arrays={key: arrays[_HEAD_PREFIX + key] for key in HEAD_STATE_KEYS[metadata.recipe.pooling]},
            detector_arrays={key: arrays[_DETECTOR_PREFIX + key] for key in detector_keys},
            graphs=_decode_graphs(arrays),
            patches=decode_patches(arrays),
            train_activations=_decode_activations(arrays, _TRAIN_PREFIX),
            validation_activations=_decode_activations(arrays, _VALIDATION_PREFIX),
            backbone_arrays=_select_arrays(arrays, _BACKBONE_PREFIX),
        )
    except (safetensors.SafetensorError, KeyError, msgspec.DecodeError) as error:
        raise ModelError(
            f"{path} is corrupt, or is not a checkpoint that `sidelight train` wrote ({summarize_error(error)})."
        ) from error


def migrate_metadata_from_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Convert version 1 metadata to version 2. The added keys get the values that reproduce version 1's behavior."""
    recipe = msgspec.convert(document["recipe"], dict[str, Any])
    return document | {
        "recipe": recipe | {"sheet_rate": 0.5},
        "offset": [0.0, 0.0],
        "thresholds": {"threshold": 0.5, "margin": None, "precision": None},
        "names": {},
        "switched_off": [],
        "asked": [None, None],
        "version": 2,
    }


def migrate_metadata_from_version_2(document: dict[str, Any]) -> dict[str, Any]:
    """Convert version 2 metadata to version 3. Every earlier head has mxpool, and none of the locality losses."""
    recipe = msgspec.convert(document["recipe"], dict[str, Any])
    added_settings: dict[str, Any] = {
        "pooling": "mxpool",
        "area_weight": 0.0,
        "overlap_weight": 0.0,
        "occlusion_weight": 0.0,
    }
    added_settings |= {"finetune": False, "mirror": False, "finetune_steps": None}
    report = msgspec.convert(document["report"], dict[str, Any])
    report |= {"backbone_choice": "", "accuracy_interval": None, "recalls": {}, "conversion": None}
    report |= {"mean_average_precision": None, "average_precisions": {}}
    added_keys: dict[str, Any] = {"preprocessing": None, "has_true_labels": True, "version": 3}
    if isinstance(thresholds := document.get("thresholds"), dict):  # otherwise decoding reports it
        added_keys["thresholds"] = thresholds | {"label_thresholds": None}
    return document | {"recipe": recipe | added_settings, "report": report} | added_keys


def _decode_metadata(text: str, path: PathLike) -> CheckpointMetadata:
    version = read_format_version(text)
    check_format_version(version, CHECKPOINT_VERSION, path)
    document = msgspec.json.decode(text)
    if version == 1:
        document = migrate_metadata_from_version_1(document)
    if version <= 2:
        document = migrate_metadata_from_version_2(document)
    stored_metadata = msgspec.convert(document, _StoredMetadata, str_keys=True)
    return msgspec.convert(stored_metadata, CheckpointMetadata, from_attributes=True)


def _decode_graphs(arrays: dict[str, NDArray]) -> dict[str, bytes]:
    return {variant: array.tobytes() for variant, array in _select_arrays(arrays, _GRAPH_PREFIX).items()}


def _select_arrays(arrays: dict[str, NDArray], prefix: str) -> dict[str, NDArray]:
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def _encode_activations(activations: Activations | None, prefix: str) -> dict[str, NDArray]:
    if activations is None:
        return {}
    arrays: dict[str, NDArray | None] = {
        "values": activations.values,
        "classes": activations.classes,
        "is_unknown": activations.is_unknown,
    }
    return {prefix + key: array for key, array in arrays.items() if array is not None}


def _decode_activations(arrays: dict[str, NDArray], prefix: str) -> Activations | None:
    if f"{prefix}values" not in arrays:
        return None
    return Activations(arrays[f"{prefix}values"], arrays[f"{prefix}classes"], arrays.get(f"{prefix}is_unknown"))
