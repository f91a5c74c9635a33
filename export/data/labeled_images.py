"""The in-memory index of a labeled data set."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sdk.core.concurrency import count_available_cores, map_in_threads
from sdk.core.progress import track_progress
from sdk.imaging.decoding import ImageLike
from sdk.imaging.geometry import Preprocessing
from sdk.preprocessing.inputs import preprocess_image


@dataclass(frozen=True)
class LabeledImages:
    """Images with classes and a train/validation split. Images are decoded on demand.

    Attributes:
        labels: The class names.
        classes: int64 [images], indices into `labels`.
        get_image: Returns the image, or its path, for an index.
        is_validation: bool [images], true for the images that are excluded from training.
        is_readable: bool [images], false for the images that failed to decode, and for those of `duplicate_names`.
        digest: A hash of all labels, classes and pixels. It is empty until the images have been checked.
        error_messages: One message for each unreadable image. It contains no absolute path.
        label_matrix: bool [images, classes] for multi-label data, or else None. `classes` then holds each image's
            rarest label, or 0 if it has none.
        names: Each image's path relative to the data set. It is empty for a Dataset.
        groups: intp [images], equal for images that must be in the same split. None if no images are related.
        has_explicit_groups: Whether the user assigned every image to a group.
        has_explicit_split: Whether `is_validation` is the user's split, instead of an automatic one.
        is_split_final: Whether a model may have learned from the training images already, so that the split must stay.
        duplicate_names: The images that were removed from the user's validation split because they occur in training.
        bit_depth: The depth inferred for the 16-bit images that do not state their own, or None if there are none.
        teacher_logits: float32 [images, classes] of a classifier to distill, or None. `classes` is their argmax.
    """

    labels: tuple[str, ...]
    classes: NDArray[np.int64]
    get_image: Callable[[int], ImageLike]
    is_validation: NDArray[np.bool_]
    is_readable: NDArray[np.bool_]
    digest: str = ""
    error_messages: tuple[str, ...] = ()
    label_matrix: NDArray[np.bool_] | None = None
    names: tuple[str, ...] = ()
    groups: NDArray[np.intp] | None = None
    has_explicit_groups: bool = False
    has_explicit_split: bool = False
    is_split_final: bool = False
    duplicate_names: tuple[str, ...] = ()
    bit_depth: int | None = None
    teacher_logits: NDArray[np.float32] | None = None

    @property
    def train_indices(self) -> NDArray[np.intp]:
        """The indices of the readable training images, in ascending order."""
        return np.flatnonzero(self.is_readable & ~self.is_validation)

    @property
    def validation_indices(self) -> NDArray[np.intp]:
        """The indices of the readable validation images, in ascending order."""
        return np.flatnonzero(self.is_readable & self.is_validation)

    def get_name(self, index: int) -> str:
        """Return the name of an image in messages and reports."""
        return self.names[index] if self.names else f"Item {index}"

    def get_groups(self) -> NDArray[np.intp]:
        """Return `groups`, or one group for each image if it is None."""
        return np.arange(len(self.classes)) if self.groups is None else self.groups

    def count_images_per_class(self, indices: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return how many of the images `indices` have each label."""
        if self.label_matrix is not None:
            return self.label_matrix[indices].sum(0)
        return np.bincount(self.classes[indices], minlength=len(self.labels))

    def load_pixels(self, indices: NDArray[np.intp], preprocessing: Preprocessing) -> NDArray[np.uint8]:
        """Decode and preprocess images exactly as inference does, to uint8 RGB [len(indices), height, width, 3]."""
        if preprocessing.bit_depth is None:
            preprocessing = replace(preprocessing, bit_depth=self.bit_depth)
        return np.stack([preprocess_image(self.get_image(index), preprocessing) for index in indices.tolist()])

    def iterate_pixels(
        self, preprocessing: Preprocessing, batch_size: int, title: str
    ) -> Iterator[tuple[NDArray[np.intp], NDArray[np.uint8]]]:
        """Yield the indices and the pixels of all readable images in batches, with a progress bar called `title`."""
        indices = np.flatnonzero(self.is_readable)
        batches = [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
        pixels = map_in_threads(lambda batch: self.load_pixels(batch, preprocessing), batches, count_available_cores())
        yield from zip(batches, track_progress(pixels, title, len(batches), "batch"), strict=True)
