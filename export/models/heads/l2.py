"""The default head, whose evidence is local: rectified maps with L2 pooling.

    K = ReLU(U · E · (scale · cell − centre) − cutoff)
    activation = √mean(K²)

A cell's part of the activation is K² / ΣK², so a cell whose response is under the cutoff has none.
"""

import torch
from torch import Tensor, nn

from export.models.heads.base import SideHead

MIN_MEAN_SQUARE = 1e-12
"""Keeps the quotient and the gradient finite for a map of zeros."""


class L2Head(SideHead):
    """A SIDE head with L2 pooling.

    Attributes:
        cutoff: [prototypes], the response below which a cell contributes nothing.
    """

    pooling = "l2"

    def __init__(self, channel_count: int, prototype_count: int, class_count: int) -> None:
        super().__init__(channel_count, prototype_count, class_count)
        self.cutoff = nn.Parameter(torch.zeros(prototype_count))

    def compute_maps(self, cells: Tensor, channel_scales: Tensor | None = None) -> Tensor:
        responses, center_response = self._project_cells(cells, channel_scales)
        return (responses - (center_response + self.cutoff)).relu_()

    def pool_maps(self, maps: Tensor) -> Tensor:
        mean_squares = maps.square().mean(1)
        return mean_squares * mean_squares.clamp(min=MIN_MEAN_SQUARE).rsqrt()

    def attribute_to_cells(self, maps: Tensor) -> Tensor:
        squares = maps.square()
        return squares * squares.mean(1, keepdim=True).clamp(min=MIN_MEAN_SQUARE).rsqrt() / maps.shape[1]

    def _select_prototypes(self, is_selected: Tensor) -> None:
        super()._select_prototypes(is_selected)
        self.cutoff = nn.Parameter(self.cutoff[is_selected])
