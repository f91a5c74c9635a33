"""A frozen backbone as the graphs that a checkpoint stores, with the features that it computes for a data set."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from export.data.labeled_images import LabeledImages
from export.models.backbones import Backbone, BackboneSpec
from export.training.cell_offset import measure_cell_offset
from export.training.extraction import FeatureExtractor, prepare_extractor, select_calibration_samples
from export.training.features import TrainingFeatures, extract_features
from sdk.core.hashing import compute_digest
from sdk.imaging.geometry import Preprocessing
from sdk.models.card import Hardware
from sdk.runtimes.pytorch.modules import hash_state_dict


@dataclass(frozen=True)
class ExportedBackbone:
    """A backbone that is ready for feature extraction and for deployment.

    Attributes:
        spec: Its name, input size and normalization.
        weights_hash: The hash of its `state_dict`.
        graphs: Its serialized ONNX graphs, by variant.
        extractor: Runs it in the precision that the head learns from.
        offset: The (x, y) shift of the lines between cells.
    """

    spec: BackboneSpec
    weights_hash: str
    graphs: dict[str, bytes]
    extractor: FeatureExtractor
    offset: tuple[float, float]

    def extract_features(self, images: LabeledImages, work_directory: Path) -> TrainingFeatures:
        """Return the features of all readable images, and resume from those that are in `work_directory`."""
        # int8 features depend on the calibration images, and so on the split.
        calibration_key = images.is_validation.tobytes() if self.extractor.precision == "int8" else None
        key = compute_digest(images.digest, self.spec, self.weights_hash, calibration_key)
        indices = np.flatnonzero(images.is_readable)
        return extract_features(images, indices, self.extractor, self.offset, work_directory / f"{key}.features")


def export_backbone(
    backbone: Backbone, preprocessing: Preprocessing, images: LabeledImages, hardware: Hardware | None, int8: bool
) -> ExportedBackbone:
    """Export `backbone`, and calibrate it on the training images. `hardware` and `int8` are those of `fit`."""
    weights_hash = hash_state_dict(backbone)
    samples = select_calibration_samples(images, preprocessing)
    graphs, extractor = prepare_extractor(backbone, preprocessing, samples, hardware, int8)
    offset = measure_cell_offset(extractor, samples.calibration)
    return ExportedBackbone(backbone.spec, weights_hash, graphs, extractor, offset)
