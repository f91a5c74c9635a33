"""Holding out validation images so that related images are never on both sides of the split."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from export.data.labeled_images import LabeledImages
from export.data.sampling import group_by_class, merge_groups, subsample_indices

logger = logging.getLogger("sidelight")

_MIN_VALIDATION_FRACTION = 0.1
_MAX_VALIDATION_FRACTION = 0.2
_TARGET_VALIDATION_COUNT = 100  # thresholds are calibrated on the validation images too
_MAX_VALIDATION_COUNT = 5000
_MAX_LISTED_CLASS_COUNT = 10
# As a fraction of the median distance within the class. With MobileNetV3 and DINOv2 features, a linear probe that was
# cross-validated over these clusters scored 3 to 5 points above true groups on traffic signs (a random split: 22),
# 3 to 12 below on magnetic tiles (a random split: 42 above), and 2 to 4 below on birds, which have no duplicates.
_MAX_RELATIVE_DISTANCE = 0.6
_MAX_BLOCK_SIZE = 2000  # clustering is quadratic in the size of a block
_POWER_ITERATION_COUNT = 4
_EPSILON = 1e-6


def split_validation(images: LabeledImages, embeddings: NDArray[np.float32], seed: int) -> LabeledImages:
    """Replace the validation split with one that keeps groups or, if there are none, near-duplicates together.

    Args:
        images: The data set. Its current split is ignored.
        embeddings: float32 [readable images, channels], the mean-pooled features in index order.
        seed: The seed of the selection.

    Returns:
        `images` with a new `is_validation`, selected as in `split_groups`.
    """
    images = split_groups(group_near_duplicates(images, embeddings), seed)
    counts = images.count_images_per_class(images.validation_indices)
    if labels := [repr(images.labels[index]) for index in np.flatnonzero(counts == 0)]:
        logger.warning(
            "%d class(es) have no validation image, because their images form too few groups: %s.",
            len(labels),
            ", ".join(labels[:_MAX_LISTED_CLASS_COUNT]),
        )
    return images


def group_near_duplicates(images: LabeledImages, embeddings: NDArray[np.float32]) -> LabeledImages:
    """Group each class's near-duplicates, unless the user gave groups. `embeddings` is as in `split_validation`."""
    if images.has_explicit_groups:
        return images
    indices = np.flatnonzero(images.is_readable)
    clusters = np.arange(len(images.classes))
    clusters[indices] = indices[_cluster_near_duplicates(embeddings, images.classes[indices])]
    return replace(images, groups=merge_groups(images.get_groups(), clusters))


def split_groups(images: LabeledImages, seed: int) -> LabeledImages:
    """Hold out whole groups: 10% of each class, or up to 20% to reach 100 images, and about 5,000 images at most.

    Every class retains a training image, and has a validation image if its groups allow both.
    """
    indices = np.flatnonzero(images.is_readable)
    classes = images.classes[indices]
    rng = np.random.default_rng(seed)
    label_matrix = None if images.label_matrix is None else images.label_matrix[indices]
    is_selected = _select_groups(classes, label_matrix, images.get_groups()[indices], rng)
    if not is_selected.any():
        logger.warning("No group can be held out, so related images are split, and validation accuracy is too high.")
        is_selected = _select_groups(classes, label_matrix, indices, rng)
    is_validation = np.zeros_like(images.is_readable)
    is_validation[indices] = is_selected
    return replace(images, is_validation=is_validation)


def _select_groups(
    classes: NDArray[np.int64],
    label_matrix: NDArray[np.bool_] | None,
    groups: NDArray[np.intp],
    rng: np.random.Generator,
) -> NDArray[np.bool_]:
    """Return a mask of the images to hold out. A group may contain several classes."""
    image_count = len(classes)
    fraction = np.clip(_TARGET_VALIDATION_COUNT / image_count, _MIN_VALIDATION_FRACTION, _MAX_VALIDATION_FRACTION)
    class_sizes = np.bincount(classes)
    target_counts = np.maximum(1, min(fraction, _MAX_VALIDATION_COUNT / image_count) * class_sizes)
    selected_counts = np.zeros_like(class_sizes)
    train_counts = np.zeros(0, int) if label_matrix is None else label_matrix.sum(0)  # each must stay positive
    is_selected = np.zeros(image_count, bool)
    members = group_by_class(np.unique(groups, return_inverse=True)[1], np.arange(image_count))
    members = [members[index] for index in rng.permutation(len(members))]

    for fills_empty_classes in (False, True):
        for group in sorted(members, key=len) if fills_empty_classes else members:
            group_classes, counts = np.unique(classes[group], return_counts=True)
            current_counts = selected_counts[group_classes]
            if fills_empty_classes:
                is_needed = (current_counts == 0).any()
            else:
                is_needed = (current_counts + counts / 2 < target_counts[group_classes]).all()  # closer to the target
            if is_needed and label_matrix is not None:
                is_needed = not is_selected[group].any() and (label_matrix[group].sum(0) < train_counts).all()
            if is_needed and (current_counts + counts < class_sizes[group_classes]).all():
                is_selected[group] = True
                selected_counts[group_classes] += counts
                if label_matrix is not None:
                    train_counts -= label_matrix[group].sum(0)
    return is_selected


def _cluster_near_duplicates(embeddings: NDArray[np.float32], classes: NDArray[np.int64]) -> NDArray[np.intp]:
    """Cluster each class by average linkage of cosine distances, and return one member's index for each image."""
    mean = embeddings.mean(0)
    scale = embeddings.std(0) + _EPSILON
    representatives = np.arange(len(classes))
    for indices in group_by_class(classes, np.arange(len(classes))):
        if len(indices) < 2:
            continue
        vectors = (embeddings[indices] - mean) / scale
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + _EPSILON
        sample = vectors[subsample_indices(np.arange(len(vectors)), _MAX_BLOCK_SIZE)]
        max_distance = _MAX_RELATIVE_DISTANCE * np.median(_compute_distances(sample))
        for block in _partition_vectors(vectors, np.arange(len(vectors))):
            clusters = fcluster(linkage(_compute_distances(vectors[block]), "average"), max_distance, "distance")
            _, first_members, inverse = np.unique(clusters, return_index=True, return_inverse=True)
            representatives[indices[block]] = indices[block[first_members[inverse]]]
    return representatives


def _compute_distances(unit_vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the cosine distances of all pairs, in SciPy's condensed form."""
    return squareform(np.maximum(0, 1 - unit_vectors @ unit_vectors.T), checks=False)


def _partition_vectors(vectors: NDArray[np.float32], indices: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    """Bisect `indices` along the principal axis, which separates few close pairs, until each block is small enough."""
    if len(indices) <= _MAX_BLOCK_SIZE:
        yield indices
        return
    centered = vectors[indices] - vectors[indices].mean(0)
    axis = centered[0]
    for _ in range(_POWER_ITERATION_COUNT):
        axis = centered @ axis @ centered
        axis /= np.linalg.norm(axis) + _EPSILON
    order = np.argsort(centered @ axis, kind="stable")
    del centered
    for half in np.array_split(indices[order], 2):
        yield from _partition_vectors(vectors, half)
