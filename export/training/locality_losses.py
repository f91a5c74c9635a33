"""The losses that make the evidence of an L2 head local. Each applies to the true class's prototypes.

With maps K, and ‖K‖ = √mean(K²):

    area loss = Σ_k fraction of the logit from k · ReLU(mean(K)² / mean(K²) − maximum area)
    overlap loss = the mean over k of Σ_{j ≠ k} cos(K_j, K_k)
    occlusion loss = Σ_k w_k · (‖K' − V · K‖ + |‖K'‖ − ‖V · K‖|) / Σ_k w_k · ‖K‖

where K' is the map of an occluded copy, and V is 1 in its visible cells and 0 in the others.
"""

import torch
from torch import Tensor
from torch.nn import functional

from export.models.heads.base import SideHead

_MAX_EFFECTIVE_AREA = 0.1
_MIN_TOTAL_CONTRIBUTION = 1.0  # An image with less evidence than this counts for less.
_EPSILON = 1e-6
_MIN_MAP_NORM = 1e-3


def compute_area_loss(head: SideHead, maps: Tensor, weights: Tensor) -> Tensor:
    """Compute the area loss of `maps` [batch, cells, prototypes], whose weights are [batch, prototypes]."""
    fractions = functional.normalize(head.pool_maps(maps.detach()) * weights, p=1, eps=_EPSILON)
    effective_areas = maps.mean(1).square() / (maps.square().mean(1) + _EPSILON)
    return (fractions * (effective_areas - _MAX_EFFECTIVE_AREA).relu()).sum(1).mean()


def compute_overlap_loss(maps: Tensor, weights: Tensor) -> Tensor:
    """Compute the overlap loss of `maps` [batch, cells, prototypes]. Prototypes with a weight of 0 are ignored."""
    unit_maps = functional.normalize(maps, dim=1, eps=_MIN_MAP_NORM) * (weights > 0)[:, None]
    return 2 * (unit_maps.mT @ unit_maps).triu(1).sum((1, 2)).mean() / maps.shape[2]


def compute_occlusion_loss(
    head: SideHead, maps: Tensor, occluded_maps: Tensor, is_visible: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the occlusion loss.

    Args:
        head: The head, for its pooling.
        maps: [batch, cells, prototypes], of the original images.
        occluded_maps: The same prototypes' maps of the copies.
        is_visible: bool [batch, cells].
        weights: [batch, prototypes].

    Returns:
        The loss, and the fraction [batch] of each image's evidence that is still visible, which carries no gradient.
    """
    expected_maps = torch.where(is_visible[..., None], maps, 0)
    expected = head.pool_maps(expected_maps)
    errors = head.pool_maps(occluded_maps - expected_maps) + (head.pool_maps(occluded_maps) - expected).abs()
    totals = (head.pool_maps(maps) * weights).sum(1).clamp(min=_MIN_TOTAL_CONTRIBUTION)
    visible_fractions = (expected * weights).sum(1) / totals
    return ((errors * weights).sum(1) / totals).mean(), visible_fractions.detach()
