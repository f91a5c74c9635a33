"""What both SIDE heads share: the expansion E, the orthogonal map U and the non-negative scores sheet W.

    response = U · E · cell, for each cell and prototype
    logits = ReLU(W) · activations + bias, and a class's score is the sigmoid of its logit

A subclass defines how the responses become maps, and how a map is pooled into an activation.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn

from export.models.recipe import Pooling

MIN_FEATURE_NORM = 1e-6
"""Prevents division by zero in a cell that has no features."""


def scale_by_sqrt_norm(features: Tensor) -> Tensor:
    """Convert features [batch, cells, channels] to the head's cells, by dividing each by the root of its norm."""
    return features * features.norm(dim=2, keepdim=True).clamp(min=MIN_FEATURE_NORM).rsqrt()


class SideHead(nn.Module, ABC):
    """A sparse prototype head. Its attribute names are keys of stored checkpoints, and are hashed into fingerprints.

    Attributes:
        expansion: E, [prototypes, channels].
        generator: A in U = (I + A − Aᵀ)⁻¹ (I − A + Aᵀ), [prototypes, prototypes]. Empty once U is folded into E.
        sheet: W, [classes, prototypes].
        scale: A scalar that multiplies every cell.
        centre: [channels], subtracted from every scaled cell.
        bias: A scalar that all logits share.
    """

    pooling: ClassVar[Pooling]
    scale: Tensor
    centre: Tensor
    bias: Tensor

    def __init__(self, channel_count: int, prototype_count: int, class_count: int) -> None:
        super().__init__()
        self.expansion = nn.Parameter(torch.zeros(prototype_count, channel_count))
        self.generator = nn.Parameter(torch.zeros(prototype_count, prototype_count))
        self.sheet = nn.Parameter(torch.zeros(class_count, prototype_count))
        self.register_buffer("centre", torch.zeros(channel_count))
        self.register_buffer("scale", torch.zeros(()))
        self.register_buffer("bias", torch.zeros(()))

    @abstractmethod
    def compute_maps(self, cells: Tensor, channel_scales: Tensor | None = None) -> Tensor:
        """Compute each prototype's map, float32 [batch, cells, prototypes].

        Args:
            cells: [batch, cells, channels], from `scale_by_sqrt_norm`. The matrix product runs in their dtype.
            channel_scales: [batch, 1, channels], the factors of channel dropout.
        """

    @abstractmethod
    def pool_maps(self, maps: Tensor) -> Tensor:
        """Pool maps [batch, cells, prototypes] into activations [batch, prototypes]."""

    @abstractmethod
    def attribute_to_cells(self, maps: Tensor) -> Tensor:
        """Return each cell's part of each activation, [batch, cells, prototypes]. The parts sum to the activation."""

    def compute_projection(self) -> Tensor:
        """Return U · E, [prototypes, channels]."""
        if not self.generator.numel():
            return self.expansion
        skew = self.generator - self.generator.T
        identity = torch.eye(len(skew), device=skew.device)
        return torch.linalg.solve(identity + skew, (identity - skew) @ self.expansion)

    def compute_logits(self, activations: Tensor) -> Tensor:
        """Convert activations [batch, prototypes] to logits [batch, classes]."""
        return activations @ self.sheet.relu().T + self.bias

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """Compute the outputs `logits`, `prototypes` and `maps` of features [batch, channels, height, width]."""
        maps = self.compute_maps(scale_by_sqrt_norm(features.flatten(2).mT))
        activations = self.pool_maps(maps)
        return {
            "logits": self.compute_logits(activations),
            "prototypes": activations,
            "maps": self.attribute_to_cells(maps).mT.unflatten(2, features.shape[2:]),
        }

    @torch.no_grad()
    def replace_sheet(self, sheet: Tensor) -> None:
        """Set the scores sheet, fold U into E, and remove the prototypes that no class uses."""
        self._select_prototypes(sheet.any(0))
        self.sheet = nn.Parameter(sheet[:, sheet.any(0)])

    def _select_prototypes(self, is_selected: Tensor) -> None:
        self.expansion = nn.Parameter(self.compute_projection()[is_selected])
        self.generator = nn.Parameter(self.expansion.new_zeros(0, 0))

    def _project_cells(self, cells: Tensor, channel_scales: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the scaled cells' responses and the center's. Centering after the product is cheaper than before."""
        projection = self.compute_projection()
        center = self.centre
        if channel_scales is not None:
            cells = cells * channel_scales.to(cells.dtype)
            center = center * channel_scales
        return (cells @ (self.scale * projection).to(cells.dtype).T).float(), center @ projection.T
