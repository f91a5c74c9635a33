"""The images of a conversion. Their classes are the original classifier's predictions, so labels are optional."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from export.data.labeled_images import LabeledImages
from export.data.sources import index_labeled_files
from export.data.splitting import split_groups
from sdk.core.hashing import compute_digest
from sdk.errors import DatasetError
from sdk.imaging.directories import get_relative_name
from sdk.imaging.labeled_files import LabeledFiles, match_labels, read_calibration_files
from sdk.imaging.manifests import LabeledFile
from sdk.imaging.splits import find_splits
from sdk.models.card import Card

logger = logging.getLogger("sidelight")

_MIN_IMAGES_PER_CLASS = 2
_RECOMMENDED_IMAGES_PER_CLASS = 20
_MAX_LISTED_CLASS_COUNT = 10


def index_images(source: Path, labels: Sequence[str]) -> tuple[LabeledImages, list[str | None]]:
    """List the images of a directory or a manifest, except those of a test split.

    Returns:
        The images, all in class 0, and each one's true label if its directory or its row names one of `labels`.

    Raises:
        DatasetError: `source` is invalid, or has no image.
    """
    files = _list_files(source)
    if any(file.split == "test" for file in files):
        logger.info("The test split is reserved for evaluation, and is not used here.")
    files = [file for file in files if file.split != "test"]
    if not files:
        raise DatasetError(f"{source} has no images outside a test split. Pass a directory of images, or a manifest.")
    matches = match_labels({label for file in files for label in file.labels}, labels)
    true_labels = [matches.get(file.labels[0]) if len(file.labels) == 1 else None for file in files]
    placeholder_files = [replace(file, labels=(labels[0],)) for file in files]
    return index_labeled_files(LabeledFiles(placeholder_files, tuple(labels))), true_labels


def assign_predicted_classes(
    images: LabeledImages, card: Card, logits: NDArray[np.float32], drop_missing_classes: bool, seed: int
) -> LabeledImages:
    """Give each image the class that the classifier of `card` predicts, and hold out some if the user has not.

    Args:
        images: The checked images.
        card: The classifier's card.
        logits: [images, labels], the classifier's.
        drop_missing_classes: Whether a class with too few images is removed. Its images then get their best
            remaining class.
        seed: The seed of the split.

    Raises:
        DatasetError: A class has too few images and may not be removed, or fewer than two classes remain.
    """
    counts = np.bincount(logits[images.train_indices].argmax(1), minlength=len(card.labels))
    is_retained = counts >= _MIN_IMAGES_PER_CLASS
    if is_retained.sum() < 2 or not (drop_missing_classes or is_retained.all()):
        alternative = ", or pass `drop_missing_classes=True` to remove them" if is_retained.sum() >= 2 else ""
        raise DatasetError(
            f"A class is learned from the images for which the classifier predicts it, and needs "
            f"{_MIN_IMAGES_PER_CLASS}. Too few images: {_describe_classes(card, counts, ~is_retained)}. "
            f"Add images of those classes{alternative}."
        )
    if not is_retained.all():
        logger.warning("The converted model cannot predict %s.", _describe_classes(card, counts, ~is_retained))
    if (is_rare := is_retained & (counts < _RECOMMENDED_IMAGES_PER_CLASS)).any():
        description = _describe_classes(card, counts, is_rare)
        logger.warning("Agreement may be low with under %d images: %s.", _RECOMMENDED_IMAGES_PER_CLASS, description)

    retained_logits = logits[:, is_retained]
    images = replace(
        images,
        labels=tuple(card.labels[index] for index in np.flatnonzero(is_retained)),
        classes=retained_logits.argmax(1).astype(np.int64),
        teacher_logits=retained_logits,
        digest=compute_digest(images.digest, card.fingerprint, card.preprocessing, is_retained.tobytes()),
    )
    return replace(images, has_explicit_split=True) if len(images.validation_indices) else split_groups(images, seed)


def _list_files(source: Path) -> list[LabeledFile]:
    splits = {} if source.is_file() else find_splits(source)
    if not splits:
        return read_calibration_files(source)
    return [
        replace(file, name=get_relative_name(source, file.path), split=split)
        for split, directory in splits.items()
        for file in read_calibration_files(directory)
    ]


def _describe_classes(card: Card, counts: NDArray[np.intp], is_selected: NDArray[np.bool_]) -> str:
    indices = np.flatnonzero(is_selected)
    parts = [f"{card.labels[index]!r} ({counts[index]})" for index in indices[:_MAX_LISTED_CLASS_COUNT]]
    if len(indices) > len(parts):
        parts.append(f"and {len(indices) - len(parts):,} more classes")
    return ", ".join(parts)
