"""Pruning of the scores sheet: the paper's hard pruning, and the removal of prototypes that explain nothing."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from export.data.sampling import group_by_class, subsample_indices
from export.models.heads.base import SideHead
from export.training.activations import iterate_maps
from export.training.feature_cache import FeatureCache

_MAX_SAMPLE_IMAGE_COUNT = 1500
_MIN_SAMPLE_IMAGES_PER_CLASS = 4
_MAX_MAP_SIMILARITY = 0.8
_MIN_SPECIFIC_FRACTION = 0.04
# On DINOv2's 16 × 16 cells, adjacent cells of an object part correlate at about 0.6, and scattered ones at 0.1 to 0.3.
_MAX_SCATTERED_CORRELATION = 0.3
_MIN_SCATTERED_CELL_COUNT = 4  # A small mark has no adjacent cells either.
_EPSILON = 1e-12


@dataclass(frozen=True)
class _Statistics:
    class_means: Tensor  # [classes, prototypes], the mean activations on each class's images
    gram: Tensor  # [prototypes, prototypes], the products of the maps, summed over all cells
    is_scattered: Tensor  # bool [classes, prototypes], whether the maps of a class's images are many isolated cells


@torch.no_grad()
def prune_head(head: SideHead, cache: FeatureCache, train_indices: NDArray[np.intp], budget: int) -> None:
    """Make the scores sheet sparse, and remove the unused prototypes, in place. Every class keeps one or more.

    A prototype whose map duplicates another's passes its weights to that one. Weights are then ranked by their
    *specific contribution*: how much more they add on the class's own images than on those of the other classes.
    A prototype that lies on a common background has none. A transformer also stores information about the whole image
    in isolated background cells, so a weight is removed too if its prototype's maps are scattered.

    Args:
        head: The head.
        cache: The features.
        train_indices: The training entries of `cache`.
        budget: The maximum mean number of weights per class. No class keeps more than one above it.
    """
    statistics = _measure_prototypes(head, cache, train_indices)
    sheet = _merge_duplicates(head.sheet.relu(), statistics)
    class_count = len(sheet)
    other_means = (statistics.class_means.sum(0) - statistics.class_means) / (class_count - 1)
    contributions = sheet * (statistics.class_means - other_means)
    fractions = contributions / contributions.relu().sum(1, keepdim=True).clamp(min=_EPSILON)
    fractions = torch.where(sheet > 0, fractions, -torch.inf)

    is_strongest = _mask_largest(fractions, 1)
    is_informative = (fractions >= _MIN_SPECIFIC_FRACTION) & ~statistics.is_scattered
    is_eligible = _mask_largest(fractions, budget + 1) & is_informative
    priorities = torch.where(is_eligible, fractions, 0).masked_fill(is_strongest, torch.inf)
    is_within_budget = _mask_largest(priorities.flatten(), budget * class_count).view_as(sheet)
    head.replace_sheet(torch.where(is_within_budget & (priorities > 0), sheet, 0))


def _measure_prototypes(head: SideHead, cache: FeatureCache, train_indices: NDArray[np.intp]) -> _Statistics:
    groups = group_by_class(cache.classes, train_indices)
    images_per_class = max(_MAX_SAMPLE_IMAGE_COUNT // len(groups), _MIN_SAMPLE_IMAGES_PER_CLASS)
    samples = [subsample_indices(group, images_per_class) for group in groups]
    gram = head.sheet.new_zeros(len(head.expansion), len(head.expansion))
    moments = []
    for cells, maps in iterate_maps(head, cache, np.concatenate(samples)):
        moments.append(_compute_moments(head, maps))
        flat_maps = maps.flatten(0, 1).to(cells.dtype)
        gram += flat_maps.T @ flat_maps
    by_class = torch.cat(moments).split([len(sample) for sample in samples])
    activations, squares, adjacent_products, squared_sums = torch.stack([values.mean(0) for values in by_class], 1)
    is_uncorrelated = adjacent_products < _MAX_SCATTERED_CORRELATION * squares
    has_many_cells = squared_sums > _MIN_SCATTERED_CELL_COUNT * squares
    return _Statistics(activations, gram, is_uncorrelated & has_many_cells)


def _compute_moments(head: SideHead, maps: Tensor) -> Tensor:
    """Return [batch, 4, prototypes]: each map's activation, ΣK², Σ K · K of the next cell, and (ΣK)²."""
    adjacent_products = (maps[:, 1:] * maps[:, :-1]).sum(1)
    return torch.stack([head.pool_maps(maps), maps.square().sum(1), adjacent_products, maps.sum(1).square()], 1)


def _merge_duplicates(sheet: Tensor, statistics: _Statistics) -> Tensor:
    """Move each duplicate's weights to the similar prototype that contributes more, scaled to keep the logits."""
    norms = statistics.gram.diag().sqrt().clamp(min=_EPSILON)
    is_similar = (statistics.gram / norms / norms[:, None] > _MAX_MAP_SIMILARITY).cpu()
    is_unvisited = sheet.any(0).cpu()
    merged = sheet.clone()
    for prototype in (sheet * statistics.class_means).sum(0).argsort(descending=True, stable=True).tolist():
        if is_unvisited[prototype]:
            is_unvisited[prototype] = False
            duplicates = (is_similar[prototype] & is_unvisited).nonzero()[:, 0].tolist()
            merged[:, prototype] += merged[:, duplicates] @ (norms[duplicates] / norms[prototype])
            merged[:, duplicates] = 0
            is_unvisited[duplicates] = False
    return merged


def _mask_largest(values: Tensor, count: int) -> Tensor:
    indices = values.topk(min(count, values.shape[-1])).indices
    return torch.zeros_like(values, dtype=torch.bool).scatter(-1, indices, True)
