"""Adapters from each supported data source to `LabeledImages`. They do not check that images are readable."""

import reprlib
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from export.data.labeled_images import LabeledImages
from sdk.core.files import PathLike
from sdk.errors import DatasetError
from sdk.imaging.decoding import ImageLike
from sdk.imaging.labeled_files import LabeledFiles


@runtime_checkable
class IndexedDataset(Protocol):
    """A map-style PyTorch `Dataset`, or any sequence, of (image, class). A class is an index or a label."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sequence[Any]: ...


DatasetSource = PathLike | IndexedDataset


def index_labeled_files(dataset: LabeledFiles) -> LabeledImages:
    """Convert the files of class directories or of a manifest. Those of the `val` split are the validation images."""
    files = dataset.files
    index_by_label = {label: index for index, label in enumerate(dataset.labels)}
    classes = np.array([index_by_label[file.labels[0]] if file.labels else 0 for file in files], np.int64)
    label_matrix = None
    if dataset.is_multi_label and dataset.labels:
        label_matrix = np.zeros((len(files), len(dataset.labels)), bool)
        for row, file in zip(label_matrix, files, strict=True):
            row[[index_by_label[label] for label in file.labels]] = True
        # The split is stratified by class, which matters most for a rare label.
        classes = np.where(label_matrix, label_matrix.sum(0), np.inf).argmin(1)
    first_indices: dict[str, int] = {}
    groups = [first_indices.setdefault(file.group, index) if file.group else index for index, file in enumerate(files)]
    return LabeledImages(
        dataset.labels,
        classes,
        get_image=[file.path for file in files].__getitem__,
        is_validation=np.array([file.split == "val" for file in files], bool),
        is_readable=np.ones(len(files), bool),
        label_matrix=label_matrix,
        names=tuple(file.name for file in files),
        groups=np.array(groups, np.intp),
        has_explicit_groups=all(file.group for file in files),
    )


def index_dataset(dataset: IndexedDataset, labels: Sequence[str] | None) -> LabeledImages:
    """Read the class of every item of `dataset`.

    Args:
        dataset: Pairs of (image, class).
        labels: The class names. The default is the `class_to_idx` or `classes` of `dataset` or of the data sets
            that it wraps, or else the classes themselves as text.

    Raises:
        DatasetError: `dataset` is not a sequence of pairs, or has a class that is not in `labels`.
    """
    if not isinstance(dataset, IndexedDataset) or (len(dataset) and not isinstance(dataset[0], tuple | list)):
        raise DatasetError(
            "The data must be class directories, a manifest, or a Dataset of (image, class) with a length, "
            f"got a {type(dataset).__name__} that is neither."
        )
    targets = [dataset[index][1] for index in range(len(dataset))]
    labels = _find_class_names(dataset) if labels is None else list(labels)
    if targets and isinstance(targets[0], str):
        labels = labels or sorted(set(targets))
        index_by_label = {label: index for index, label in enumerate(labels)}
        classes = np.array([index_by_label.get(target, -1) for target in targets], np.int64)
    else:
        classes = np.array([int(target) for target in targets], np.int64)
    labels = tuple(map(str, labels or range(classes.max(initial=-1) + 1)))
    invalid_indices = np.flatnonzero((classes < 0) | (classes >= len(labels)))
    if len(invalid_indices):
        index = invalid_indices[0]
        raise DatasetError(
            f"Item {index} of the Dataset has class {targets[index]!r}, which is outside its {len(labels)} labels. "
            "Class indices start at 0."
        )
    return LabeledImages(
        labels,
        classes,
        get_image=lambda index: _convert_dataset_image(dataset[index][0]),
        is_validation=np.zeros(len(classes), bool),
        is_readable=np.ones(len(classes), bool),
    )


def _find_class_names(dataset: object) -> list[str] | None:
    """Return the class names of a data set, or of those inside a `Subset` or a `ConcatDataset`."""
    if index_by_name := getattr(dataset, "class_to_idx", None):
        # Several names may share an index, where classes were merged, so the indices can differ from `classes`.
        names_by_index: dict[int, list[str]] = {}
        for name, index in index_by_name.items():
            names_by_index.setdefault(int(index), []).append(str(name))
        return [", ".join(names_by_index.get(index, [str(index)])) for index in range(max(names_by_index) + 1)]
    if (names := getattr(dataset, "classes", None)) is not None:
        return list(names)
    if hasattr(dataset, "dataset"):
        return _find_class_names(dataset.dataset)
    part_names = [names for part in getattr(dataset, "datasets", ()) if (names := _find_class_names(part))]
    for names in part_names:
        if names != part_names[0]:
            raise DatasetError(
                f"The parts of the ConcatDataset number their classes differently: {reprlib.repr(part_names[0])} and "
                f"{reprlib.repr(names)}. Give every part the same classes, or pass `labels=` if the indices agree."
            )
    return part_names[0] if part_names else None


def _convert_dataset_image(image: Any) -> ImageLike:
    """Convert a torchvision-style tensor (channels first, uint8 or floats in [0, 1]). Other images pass through."""
    if not hasattr(image, "permute"):
        return image
    if image.is_floating_point():
        if not 0 <= image.min() <= image.max() <= 1:
            raise DatasetError(
                f"The Dataset's images are normalized: values range from {image.min():.3g} to {image.max():.3g}, "
                "outside [0, 1]. Remove that transform, because the model normalizes its input."
            )
        image = (image * 255).round().byte()
    if image.ndim == 3 and len(image) in (1, 3, 4):
        image = image.permute(1, 2, 0)
    return image.cpu().numpy()
