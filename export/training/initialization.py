"""Initialization of a head: each prototype starts at one pattern that recurs in its class and is rare in the others.

Cells are whitened, so that what all images have in common does not dominate. A cell of one image is matched to the most
similar cell of every other image of the class, and moves to their mean, several times. Of these candidates, those are
selected that are coherent, specific to the class, and in different places. A watermark therefore becomes one prototype,
which can be seen and switched off, and not a trace in all of its class's prototypes.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from export.data.sampling import group_by_class, subsample_indices
from export.models.heads.base import SideHead
from export.models.heads.l2 import L2Head
from export.models.heads.loading import HEAD_TYPES
from export.models.heads.mxpool import MxpoolHead
from export.models.recipe import Recipe
from export.training.devices import select_matmul_dtype
from export.training.feature_cache import FeatureCache

_MAX_IMAGES_PER_CLASS = 32
_SAMPLE_CELL_COUNT = 20_000
_MIN_SAMPLE_IMAGE_COUNT = 16
_CANDIDATE_COUNT = 256
_MATCHING_ITERATION_COUNT = 3
_MAX_NEIGHBOR_DISTANCE = 0.35  # as a fraction of the cells, counted row by row
_MIN_SPECIFICITY = 0.02
_PROTOTYPE_NORM = 12.0
_L2_CELL_NORM = 3.2  # With 10% of the cells active, this makes activations about as large as peak responses at norm 1.
_INITIAL_ACTIVE_FRACTION = 0.1
_TOTAL_FOREIGN_WEIGHT = 0.05
_EPSILON = 1e-12


def initialize_head(cache: FeatureCache, train_indices: NDArray[np.intp], recipe: Recipe) -> SideHead:
    """Create a head on the CPU from the cache entries `train_indices`, which include every class."""
    class_groups = [
        subsample_indices(group, _MAX_IMAGES_PER_CLASS) for group in group_by_class(cache.classes, train_indices)
    ]
    class_count = len(class_groups)
    prototypes_per_class = recipe.count_prototypes_per_class(class_count)
    head = HEAD_TYPES[recipe.pooling](cache.channel_count, prototypes_per_class * class_count, class_count)

    sample_image_count = max(_SAMPLE_CELL_COUNT // cache.cell_count, _MIN_SAMPLE_IMAGE_COUNT)
    sample = cache.read_cells(subsample_indices(train_indices, sample_image_count)).float()
    generator = torch.Generator().manual_seed(recipe.seed)
    directions = _find_class_patterns(cache, class_groups, sample, prototypes_per_class, generator)
    head.expansion.data = _PROTOTYPE_NORM * directions
    # Every weight starts above zero, as in the paper, so that any class can adopt another's prototype.
    own_weights = torch.eye(class_count).repeat_interleave(prototypes_per_class, 1)
    head.sheet.data = own_weights.clamp(min=_TOTAL_FOREIGN_WEIGHT / class_count)
    head.bias.fill_(recipe.bias)
    if isinstance(head, MxpoolHead):
        _calibrate_mxpool_head(head, sample, recipe)
    else:
        assert isinstance(head, L2Head)
        _calibrate_l2_head(head, sample)
    return head


def _find_class_patterns(
    cache: FeatureCache, class_groups: list[NDArray], sample: Tensor, pattern_count: int, generator: torch.Generator
) -> Tensor:
    """Return unit vectors [classes × pattern_count, channels] whose products with a cell measure each pattern."""
    dtype = select_matmul_dtype(sample.device)
    # Padding gives each position features of its own. Without this centering, image corners would form clusters.
    position_means = sample.mean(0)
    whitening = _compute_whitening((sample - position_means).flatten(0, 1).to(dtype))
    class_means = torch.stack([cache.read_cells(group).mean((0, 1), dtype=torch.float32) for group in class_groups])
    class_directions = (class_means - class_means.mean(0)) @ whitening @ whitening.T
    patterns = []
    for group, direction in zip(class_groups, class_directions, strict=True):
        cells = cache.read_cells(group)
        whitened = (cells - position_means).to(dtype) @ whitening.to(dtype)
        candidates, cell_indices = _find_recurring_patterns(functional.normalize(whitened, dim=2), generator)
        specificities = ((cells - class_means.mean(0)) @ direction).gather(1, cell_indices).mean(0).relu()
        specificities = specificities / specificities.max().clamp(min=_EPSILON) + _MIN_SPECIFICITY
        scores = candidates.norm(dim=1) * specificities.sqrt()
        patterns.append(_select_distinct_patterns(candidates, cell_indices, scores, pattern_count, cache.cell_count))
    return functional.normalize(torch.cat(patterns) @ whitening.T)


def _compute_whitening(centered_cells: Tensor) -> Tensor:
    """Return the whitening matrix [channels, channels] of a covariance that is shrunk halfway to a sphere."""
    covariance = (centered_cells.T @ centered_cells).float() / len(centered_cells)
    identity = torch.eye(len(covariance))
    factor = torch.linalg.cholesky(covariance / covariance.diag().mean().clamp(min=_EPSILON) + identity)
    return torch.linalg.solve_triangular(factor, identity, upper=False).T


def _find_recurring_patterns(cells: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Match unit vectors `cells` [images, cells, channels] across the images.

    Returns:
        The means [candidates, channels] of the matched cells, which are long if they agree, and the index
        [images, candidates] of each match within its image.
    """
    image_count, cell_count, _ = cells.shape
    flat_cells = cells.flatten(0, 1)
    first_indices = cell_count * torch.arange(image_count)
    similarities_within_image = (cells @ cells.mT).float()
    seeds = flat_cells[torch.randperm(len(flat_cells), generator=generator)[:_CANDIDATE_COUNT]]
    indices = (cells @ seeds.T).float().argmax(1)
    sums = functional.embedding_bag(indices.T + first_indices, flat_cells, mode="sum")
    for _ in range(_MATCHING_ITERATION_COUNT):
        # An image's own previous match is left out, or it would mostly select that cell again.
        indices = ((cells @ sums.T).float() - similarities_within_image.take_along_dim(indices[:, None], 2)).argmax(1)
        sums = functional.embedding_bag(indices.T + first_indices, flat_cells, mode="sum")
    return sums.float() / image_count, indices


def _select_distinct_patterns(
    candidates: Tensor, cell_indices: Tensor, scores: Tensor, count: int, cell_count: int
) -> Tensor:
    """Select greedily by score, which is reduced for a candidate that resembles or accompanies a selected one."""
    directions = functional.normalize(candidates)
    remaining_scores = scores
    selected = []
    for _ in range(count):
        best = int(remaining_scores.argmax())
        selected.append(best)
        # A pattern that is mostly at one short distance from this one is part of the same object.
        distances = cell_indices - cell_indices[:, best, None]
        typical_distances = distances.mode(0).values
        neighbor_distances = torch.where(
            typical_distances.abs() <= _MAX_NEIGHBOR_DISTANCE * cell_count, typical_distances, 0
        )
        separate_fractions = (distances != neighbor_distances).float().mean(0)
        dissimilarities = 1 - (directions @ directions[best]).clamp(0, 1).square()
        remaining_scores = torch.minimum(remaining_scores, scores * separate_fractions * dissimilarities)
    return candidates[selected]


def _calibrate_l2_head(head: L2Head, sample: Tensor) -> None:
    """Center and scale the cells, and set each cutoff so that a fixed fraction of the cells is active."""
    cells = sample.flatten(0, 1)
    mean_cell = cells.mean(0)
    head.scale.copy_(_L2_CELL_NORM / (cells - mean_cell).norm(dim=1).mean().clamp(min=_EPSILON))
    head.centre.copy_(head.scale * mean_cell)
    responses = (head.scale * cells - head.centre) @ head.expansion.data.T
    rank = max(1, round((1 - _INITIAL_ACTIVE_FRACTION) * len(responses)))
    head.cutoff.data = responses.kthvalue(rank, dim=0).values


def _calibrate_mxpool_head(head: MxpoolHead, sample: Tensor, recipe: Recipe) -> None:
    """Scale the cells so that an image's longest has norm 1 on average."""
    longest_norm = (sample + recipe.context * sample.mean(1, keepdim=True)).norm(dim=2).amax(1).mean()
    head.scale.copy_(1 / longest_norm.clamp(min=_EPSILON))
    head.centre.copy_(recipe.centring * head.scale * (1 + recipe.context) * sample.mean((0, 1)))
    head.context.fill_(recipe.context)
