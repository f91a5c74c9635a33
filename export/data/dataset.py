"""Loading, validating and splitting a labeled data set."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from export.data.checking import check_images
from export.data.labeled_images import LabeledImages
from export.data.sampling import group_by_class, subsample_indices
from export.data.sources import DatasetSource, index_dataset, index_labeled_files
from export.data.splitting import split_groups
from sdk.errors import DatasetError
from sdk.imaging.labeled_files import read_evaluation_files, read_training_files

logger = logging.getLogger("sidelight")

_MAX_REFIT_IMAGE_COUNT = 5000
_MIN_IMAGES_PER_CLASS = 2
_MAX_LISTED_CLASS_COUNT = 10
_MAX_LOGGED_CLASS_COUNT = 200


def load_dataset(
    source: DatasetSource, seed: int, labels: Sequence[str] | None = None, bit_depth: int | None = None
) -> LabeledImages:
    """Load a training set. Unreadable images are logged and skipped.

    The validation split is the user's, without the images that also occur in training. If there is none, whole
    groups are held out at random, and `split_validation` can refine that split once features are available.

    Args:
        source: A directory of class directories, a manifest, or a Dataset of (image, class).
        seed: The seed of the random split.
        labels: The class names of a Dataset. A directory or a manifest ignores this.
        bit_depth: The significant bits of 16-bit images that do not state them. By default, they are inferred.

    Raises:
        DatasetError: `source` is invalid, there are fewer than two classes, or a class has fewer than two readable
            training images.
    """
    if isinstance(source, str | os.PathLike):
        images = index_labeled_files(read_training_files(Path(source)))
    else:
        images = index_dataset(source, labels)
    if len(images.labels) < 2:
        raise DatasetError(
            f"Training needs two classes or more, and found {list(images.labels) or 'none'}. "
            "Put the images of each class in their own directory, and pass the parent of those directories."
        )
    _check_class_sizes(images)  # fails early, before every image is decoded
    images = check_images(images, bit_depth)
    _check_class_sizes(images)
    _log_class_counts(images)
    if len(images.validation_indices):
        return replace(images, has_explicit_split=True)
    if images.is_validation.any():
        logger.warning("No image of the validation split is usable, so training images are held out instead.")
    return split_groups(images, seed)


def load_evaluation_dataset(
    source: DatasetSource, labels: Sequence[str], bit_depth: int | None = None
) -> LabeledImages:
    """Load images for evaluation, with any number per class. Unreadable images are logged and skipped.

    Args:
        source: A directory of class directories, a manifest, or a Dataset of (image, class). If it has splits, the
            first of `test`, `val` and `train` is used.
        labels: The model's labels.
        bit_depth: As in `load_dataset`.

    Raises:
        DatasetError: `source` is invalid, has a class that is not in `labels`, or has no readable image.
    """
    if isinstance(source, str | os.PathLike):
        images = index_labeled_files(read_evaluation_files(Path(source), labels))
        description = os.fspath(source)
    else:
        images = index_dataset(source, labels)
        description = "The Dataset"
    images = check_images(images, bit_depth)
    if not images.is_readable.any():
        raise DatasetError(
            f"{description} has no readable labeled images. Put the images of each class in a directory named after it."
        )
    return images


def select_refit_indices(images: LabeledImages) -> NDArray[np.intp]:
    """Return the sorted indices of the training images whose activations a checkpoint stores, from every class."""
    max_count_per_class = max(_MIN_IMAGES_PER_CLASS, _MAX_REFIT_IMAGE_COUNT // len(images.labels))
    groups = group_by_class(images.classes, images.train_indices)
    return np.sort(np.concatenate([subsample_indices(group, max_count_per_class) for group in groups]))


def _log_class_counts(images: LabeledImages) -> None:
    counts = images.count_images_per_class(np.flatnonzero(images.is_readable))
    parts = [f"{label!r} {count:,}" for label, count in zip(images.labels, counts, strict=True)]
    if len(parts) > _MAX_LOGGED_CLASS_COUNT:
        parts[_MAX_LOGGED_CLASS_COUNT:] = [f"and {len(parts) - _MAX_LOGGED_CLASS_COUNT:,} more classes"]
    logger.info("Images per class: %s.", ", ".join(parts))


def _check_class_sizes(images: LabeledImages) -> None:
    counts = images.count_images_per_class(images.train_indices)
    violations = [
        f"{label!r} has {count}"
        for label, count in zip(images.labels, counts, strict=True)
        if count < _MIN_IMAGES_PER_CLASS
    ]
    if violations:
        raise DatasetError(
            f"Each class needs at least {_MIN_IMAGES_PER_CLASS} readable images, and 20 are recommended: "
            f"{', '.join(violations[:_MAX_LISTED_CLASS_COUNT])}. Add images, or remove the class."
        )
