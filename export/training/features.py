"""A data set's cached features, together with the images and the backbone that they came from."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from export.data.labeled_images import LabeledImages
from export.training.extraction import FeatureExtractor
from export.training.feature_cache import FeatureCache


@dataclass(frozen=True)
class TrainingFeatures:
    """The features of some images of a data set. An *entry* is a position in `cache`.

    Attributes:
        images: The data set.
        image_indices: [entries], the index in `images` of each entry, in ascending order.
        extractor: The backbone.
        cache: The features.
        grid: The height and width of the feature grid.
        offset: The (x, y) shift of the lines between cells.
    """

    images: LabeledImages
    image_indices: NDArray[np.intp]
    extractor: FeatureExtractor
    cache: FeatureCache
    grid: tuple[int, int]
    offset: tuple[float, float]

    def load_pixels(self, entries: NDArray[np.intp]) -> NDArray[np.uint8]:
        """Return the backbone's input for `entries`, as uint8 [len(entries), height, width, 3]."""
        return self.images.load_pixels(self.image_indices[entries], self.extractor.preprocessing)

    def find_entries(self, image_indices: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the entry of each of these images, or its first if it has several."""
        return np.searchsorted(self.image_indices, image_indices)

    def expand_labels(self) -> "TrainingFeatures":
        """Return features with one entry for each label of each image. Single-label features are returned unchanged."""
        if self.images.label_matrix is None:
            return self
        cache, entries = self.cache.expand_labels(self.images.label_matrix[self.image_indices])
        return replace(self, cache=cache, image_indices=self.image_indices[entries])


def extract_features(
    images: LabeledImages,
    image_indices: NDArray[np.intp],
    extractor: FeatureExtractor,
    offset: tuple[float, float],
    path: Path,
) -> TrainingFeatures:
    """Run the backbone on those of `image_indices` whose features are not yet in the file `path`."""
    grid_height, grid_width, channel_count = extractor.infer_output_shape()
    cache = FeatureCache(path, grid_height * grid_width, channel_count, images.classes[image_indices])
    if images.teacher_logits is not None:
        cache.teacher_logits = images.teacher_logits[image_indices]
    features = TrainingFeatures(images, image_indices, extractor, cache, (grid_height, grid_width), offset)
    cache.fill(features.load_pixels, len(image_indices), extractor)
    return features
