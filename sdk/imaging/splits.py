"""Recognizing the training, validation and test directories of a data set by their structure and names."""

import logging
import os
import re
from collections import Counter
from pathlib import Path
from typing import Literal

from sdk.errors import DatasetError
from sdk.imaging.directories import list_images, list_subdirectories

logger = logging.getLogger("sidelight")

Split = Literal["train", "val", "test"]

_SPLITS_BY_WORD: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "dev": "val",
    "eval": "val",
    "evaluation": "val",
    "holdout": "val",
    "test": "test",
    "testing": "test",
}
_SPLIT_NAME_PATTERN = re.compile(rf"({'|'.join(_SPLITS_BY_WORD)})[-_ ]?(set|data|dataset|images|split)?[-_ ]?\d*")
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MIN_SHARED_NAME_COUNT = 2  # one shared name, as in `cat/images` and `dog/images`, cannot be a list of classes


def parse_split_name(name: str) -> Split | None:
    """Return the split that a name such as "Training", "val2017" or "test_set" denotes, or None."""
    match = _SPLIT_NAME_PATTERN.fullmatch(name.lower())
    return _SPLITS_BY_WORD[match[1]] if match else None


def find_splits(root: Path) -> dict[Split, Path]:
    """Find the split directories of a data set, and log a warning for each other directory of images beside them.

    Returns:
        The directory of each split that exists. The result is empty if the subdirectories of `root` are not splits.

    Raises:
        DatasetError: `root` is not a directory, or several directories could be the training split.
    """
    child_names = _list_child_names(root)
    name_counts = Counter(name for names in child_names.values() for name in names)
    shared_counts = {path: sum(name_counts[name] > 1 for name in names) for path, names in child_names.items()}
    candidates: dict[Path, Split] = {}
    for path in child_names:
        split = parse_split_name(path.name)
        # "seg_train" is a split and "freight_train" is a class. Only a split repeats its siblings' subdirectories.
        if split is None and shared_counts[path] >= _MIN_SHARED_NAME_COUNT:
            split = _find_split_word(path.name)
        if split is not None:
            candidates[path] = split
    if not candidates:
        return {}

    directories_with_images = [path for path in child_names if any(list_images(path))]
    has_other_images = any(path not in candidates for path in directories_with_images)
    has_classes = any(child_names[path] for path in candidates)
    is_corroborated = len(candidates) > 1 or any(shared_counts[path] for path in candidates)
    if has_other_images and not (has_classes and is_corroborated):
        return {}  # a class named "train"
    if not has_classes and len(candidates) == 1 and len(child_names) > 1:
        return {}

    splits = _select_split_directories(root, candidates)
    for path in directories_with_images:
        if path not in splits.values():
            split_names = ", ".join(directory.name for directory in splits.values())
            logger.warning("The directory %r is not used: the splits are %s.", path.name, split_names)
    return splits


def check_class_layout(root: Path) -> None:
    """Check that the subdirectories of `root`, which have no split names, are not structured like splits.

    Raises:
        DatasetError: The subdirectories all contain the same subdirectories, so either level may be the classes.
    """
    child_names = {path: names for path, names in _list_child_names(root).items() if names}
    if len(child_names) < 2:
        return
    shared_names = sorted(set.intersection(*child_names.values()))
    if len(shared_names) >= _MIN_SHARED_NAME_COUNT:
        first, second = (path.name for path in list(child_names)[:2])
        raise DatasetError(
            f"The classes of {root} are ambiguous: {first!r} and {second!r} both contain {shared_names[0]!r} and "
            f"{shared_names[1]!r}. If the outer directories are splits, name them train, val and test. If they are "
            "classes, move them into a directory named train, or list the images in a manifest."
        )


def _list_child_names(root: Path) -> dict[Path, set[str]]:
    """Map each accessible subdirectory of `root` to the names of its own subdirectories."""
    return {
        path: {child.name for child in list_subdirectories(path)}
        for path in list_subdirectories(root)
        if os.access(path, os.R_OK | os.X_OK)
    }


def _find_split_word(name: str) -> Split | None:
    splits = {split for word in _WORD_PATTERN.findall(name) if (split := parse_split_name(word))}
    return splits.pop() if len(splits) == 1 else None


def _select_split_directories(root: Path, candidates: dict[Path, Split]) -> dict[Split, Path]:
    """Select one directory for each split. "train" has priority over "train_masks", and "val" over "eval"."""

    def get_priority(path: Path) -> tuple[bool, bool]:
        return parse_split_name(path.name) is None, not path.name.lower().startswith(candidates[path])

    splits: dict[Split, Path] = {}
    for path in sorted(candidates, key=get_priority):
        selected = splits.setdefault(candidates[path], path)
        if candidates[path] == "train" and selected != path and get_priority(selected) == get_priority(path):
            raise DatasetError(
                f"{root} has two training directories, {selected.name!r} and {path.name!r}. Merge them, or pass one."
            )
    return splits
