"""The reader of labeled images, from class directories or a manifest. It decodes no image."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sdk.errors import DatasetError
from sdk.imaging.directories import (
    describe_skipped_files,
    get_relative_name,
    has_image_suffix,
    list_direct_files,
    list_images,
    list_subdirectories,
)
from sdk.imaging.manifests import LabeledFile, read_manifest
from sdk.imaging.splits import Split, check_class_layout, find_splits

logger = logging.getLogger("sidelight")

_EVALUATION_SPLITS: tuple[Split, ...] = ("test", "val", "train")  # in order of priority
_MAX_LISTED_LABEL_COUNT = 5


@dataclass(frozen=True)
class LabeledFiles:
    """The labeled images of a data set.

    Attributes:
        files: The images, in a deterministic order.
        labels: The class names. An empty class directory is included.
    """

    files: Sequence[LabeledFile]
    labels: tuple[str, ...]

    @property
    def is_multi_label(self) -> bool:
        """Whether any image has no label or several."""
        return any(len(file.labels) != 1 for file in self.files)


def read_training_files(source: Path) -> LabeledFiles:
    """Read the training images of a data set, followed by its validation images. A test split is not read.

    Args:
        source: A manifest, a directory of class directories, or a directory of splits that contain them.

    Raises:
        DatasetError: `source` is invalid or ambiguous, has splits but none for training, or has a label that occurs
            only in validation.
    """
    if source.is_file():
        files_by_split = _read_manifest_splits(source)
        _check_training_split(source, files_by_split)
        files = files_by_split["train"] + files_by_split.get("val", [])
        labels = _collect_labels(files_by_split["train"])
        has_test_split = "test" in files_by_split
    else:
        splits = find_splits(source)
        if not splits:
            check_class_layout(source)
            splits = {"train": source}
        _check_training_split(source, splits)
        training = _read_class_directories(source, splits["train"], "train")
        files = list(training.files)
        labels = training.labels
        if "val" in splits:
            files += _read_class_directories(source, splits["val"], "val").files
        has_test_split = "test" in splits
    if unknown := _find_unknown_label(files, set(labels)):
        file, label = unknown
        raise DatasetError(
            f"{_describe_location(source, file)}: the label {label!r} occurs in validation but not in training. "
            "Correct it, or add training images."
        )
    if has_test_split:
        logger.info("The test split is reserved for evaluation, and is not used here.")
    return LabeledFiles(files, labels)


def read_evaluation_files(source: Path, model_labels: Sequence[str]) -> LabeledFiles:
    """Read the images on which to evaluate a model: those of the first of the splits `test`, `val` and `train`.

    Args:
        source: As in `read_training_files`.
        model_labels: The model's labels. Numbered classes are converted to these, as in `match_labels`.

    Raises:
        DatasetError: `source` is invalid, has no labeled image, or has a label that the model lacks.
    """
    if source.is_file():
        files: Sequence[LabeledFile] = _read_manifest_evaluation_split(source)
    else:
        # The test split of a competition has no class directories.
        splits = {split: path for split, path in find_splits(source).items() if list_subdirectories(path)}
        split = _select_evaluation_split(splits)
        files = _read_class_directories(source, splits[split] if split else source, split).files
    if not files:
        raise DatasetError(
            f"{source} has no class directories with images. Put each class's images in a subdirectory named after "
            "its label, or pass a manifest."
        )
    matches = match_labels(_collect_labels(files), model_labels)
    if unknown := _find_unknown_label(files, matches):
        file, label = unknown
        raise DatasetError(
            f"{_describe_location(source, file)}: the model has no class {label!r}. Its {len(model_labels)} labels "
            f"start with {', '.join(map(repr, model_labels[:_MAX_LISTED_LABEL_COUNT]))}."
        )
    files = [replace(file, labels=tuple(matches[label] for label in file.labels)) for file in files]
    return LabeledFiles(files, tuple(model_labels))


def list_evaluation_images(source: Path) -> list[Path]:
    """List the images of the split that `read_evaluation_files` prefers. They need not be in class directories."""
    if source.is_file():
        return [file.path for file in _read_manifest_evaluation_split(source)]
    splits = find_splits(source)
    split = _select_evaluation_split(splits)
    skipped_counts: Counter[str] = Counter()
    paths = list(list_images(splits[split] if split else source, skipped_counts))
    _log_skipped_files(skipped_counts)
    return paths


def read_calibration_files(source: Path) -> list[LabeledFile]:
    """Read every image of a manifest, or of any directory, in which an image's label is its parent's name."""
    if source.is_file():
        return read_manifest(source)
    skipped_counts: Counter[str] = Counter()
    files = [
        LabeledFile(path, get_relative_name(source, path), (_normalize_label(path.parent.name),))
        for path in list_images(source, skipped_counts)
    ]
    _log_skipped_files(skipped_counts)
    return files


def match_labels(labels: Collection[str], model_labels: Sequence[str]) -> dict[str, str]:
    """Map a data set's labels to a model's, and omit those that have no match.

    If the labels are all numbers, and not all labels of the model, they are class indices. For a model whose labels
    are numbers too, they are matched by value instead, so that "7" is "007".
    """
    labels_by_name = {_normalize_label(label): label for label in model_labels}
    if all(label in labels_by_name for label in labels) or not all(label.isdecimal() for label in labels):
        return {label: labels_by_name[label] for label in labels if label in labels_by_name}
    if all(label.isdecimal() for label in model_labels):
        labels_by_number = {int(label): label for label in model_labels}
    else:
        labels_by_number = dict(enumerate(model_labels))
    return {label: labels_by_number[int(label)] for label in labels if int(label) in labels_by_number}


def _read_manifest_splits(manifest: Path) -> dict[Split, list[LabeledFile]]:
    files_by_split: dict[Split, list[LabeledFile]] = {}
    for file in read_manifest(manifest):
        files_by_split.setdefault(file.split or "train", []).append(file)
    return files_by_split


def _read_manifest_evaluation_split(manifest: Path) -> list[LabeledFile]:
    files_by_split = _read_manifest_splits(manifest)
    return files_by_split[_select_evaluation_split(files_by_split) or "train"]


def _select_evaluation_split(splits: Collection[Split]) -> Split | None:
    split = next((split for split in _EVALUATION_SPLITS if split in splits), None)
    if len(splits) > 1:
        logger.info("Using the %s split.", split)
    return split


def _check_training_split(source: Path, splits: Mapping[Split, object]) -> None:
    if "train" not in splits:
        raise DatasetError(f"{source} has no train split, only {' and '.join(splits)}. Add one, or pass one split.")


def _read_class_directories(root: Path, directory: Path, split: Split | None) -> LabeledFiles:
    """Read the class directories in `directory`, with names relative to `root`, and log what is not read."""
    directories_by_label: dict[str, Path] = {}
    files = []
    skipped_counts: Counter[str] = Counter()
    for class_directory in list_subdirectories(directory):
        label = _get_class_label(class_directory)
        if (other := directories_by_label.setdefault(label, class_directory)) != class_directory:
            raise DatasetError(
                f"{directory} has two directories for the label {label!r}, whose names differ only in Unicode "
                f"normalization: {other.name!a} and {class_directory.name!a}. Merge them, or rename one."
            )
        files += [
            LabeledFile(path, get_relative_name(root, path), (label,), split)
            for path in list_images(class_directory, skipped_counts)
        ]
    direct_files = list_direct_files(directory)
    skipped_counts.update(path.suffix.lower() for path in direct_files if not has_image_suffix(path))
    _log_skipped_files(skipped_counts)
    if unlabeled_count := sum(map(has_image_suffix, direct_files)):
        logger.warning("Skipped %d image(s) in %s that are in no class directory.", unlabeled_count, directory)
    return LabeledFiles(files, tuple(directories_by_label))


def _get_class_label(directory: Path) -> str:
    name = os.fsencode(directory.name)
    if not os.access(directory, os.R_OK | os.X_OK):
        raise DatasetError(f"The class directory {directory} cannot be listed. Check its permissions.")
    try:
        return _normalize_label(name.decode())
    except UnicodeDecodeError:
        raise DatasetError(
            f"The name of the class directory {name!r} is not UTF-8, so its label is unknown. Rename it."
        ) from None


def _normalize_label(label: str) -> str:
    # macOS stores "é" as two code points, and a label must equal the one that a user types.
    return unicodedata.normalize("NFC", label)


def _collect_labels(files: Sequence[LabeledFile]) -> tuple[str, ...]:
    return tuple(sorted({label for file in files for label in file.labels}))


def _find_unknown_label(files: Sequence[LabeledFile], labels: Collection[str]) -> tuple[LabeledFile, str] | None:
    return next(((file, label) for file in files for label in file.labels if label not in labels), None)


def _describe_location(source: Path, file: LabeledFile) -> str:
    return str(file.path.parent) if file.row is None else f"{source}, row {file.row}"


def _log_skipped_files(skipped_counts: Counter[str]) -> None:
    if skipped_counts:
        logger.warning("%s", describe_skipped_files(skipped_counts))
