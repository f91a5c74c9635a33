"""Deterministic selection and grouping of image indices."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def subsample_indices(indices: NDArray[np.intp], max_count: int) -> NDArray[np.intp]:
    """Return at most `max_count` evenly spaced elements of `indices`.

    If `indices` is ordered by class, the classes keep their proportions.
    """
    positions = np.linspace(0, len(indices) - 1, min(max_count, len(indices)))
    return indices[positions.round().astype(int)]


def group_by_class(classes: NDArray[np.int64], indices: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    """Split `indices` into one array per class, from class 0 to the largest class that occurs.

    Args:
        classes: The class index of every image.
        indices: Indices into `classes`. Each group preserves their order.
    """
    sorted_indices = indices[np.argsort(classes[indices], kind="stable")]
    group_ends = np.cumsum(np.bincount(classes[indices]))
    return np.split(sorted_indices, group_ends[:-1])


def merge_groups(first: NDArray[np.intp], second: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return groups in which two images are together if either argument has them together.

    Args:
        first: A group index for every image, in [0, image count).
        second: Another such array.
    """
    count = len(first)
    graph = coo_array((np.ones(count, bool), (first, second + count)), shape=(2 * count, 2 * count))
    _, components = connected_components(graph, directed=False)
    return np.unique(components[first], return_inverse=True)[1]
