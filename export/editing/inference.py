"""Computes a trained model's features and activations on images, with the backbone graph from its checkpoint."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from export.data.labeled_images import LabeledImages
from export.models.activations import Activations
from export.models.side_model import SideModel
from export.training.extraction import FeatureExtractor
from export.training.features import TrainingFeatures, extract_features
from export.training.novelty import compute_labeled_activations
from sdk.core.files import get_cache_directory
from sdk.errors import DatasetError


@contextmanager
def open_features(model: SideModel, images: LabeledImages, indices: NDArray[np.intp]) -> Iterator[TrainingFeatures]:
    """Yield the features of the images `indices` in a temporary file. Their classes are mapped to the model's."""
    if images.label_matrix is not None:
        label_counts = images.label_matrix.sum(1)
        index = int(np.argmax(label_counts != 1))
        raise DatasetError(
            f"This model predicts exactly one label for each image, and {images.get_name(index)!r} has "
            f"{label_counts[index]}. Give each image exactly one label."
        )
    metadata = model.metadata
    card = model.build_card()
    model_class_indices = np.array([card.get_class_index(label) for label in images.labels])
    images = replace(images, labels=metadata.labels, classes=model_class_indices[images.classes])
    extractor = FeatureExtractor.from_graphs(model.graphs, card.preprocessing, metadata.report.features)
    cache_directory = get_cache_directory()
    cache_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_directory) as directory:
        yield extract_features(images, indices, extractor, metadata.offset, Path(directory, "features"))


def compute_image_activations(model: SideModel, images: LabeledImages, indices: NDArray[np.intp]) -> Activations:
    """Compute the activations of the images `indices`."""
    with open_features(model, images, indices) as features:
        return compute_labeled_activations(model.head, model.detector, features.cache, np.arange(len(indices)))
