"""The paper's head, which pools each map by its two extremes. Releases up to 0.2.0 trained only this one.

    K = U · E · (scale · (cell + context · mean cell) − centre)
    activation = max ReLU(K) − max ReLU(−K)

Each of the two terms that is not zero is a peak's own response, plus `context` times the mean response of all cells,
less the center's. The exact map therefore has a part in every cell, and the center's is divided evenly among them.
"""

import torch
from torch import Tensor

from export.models.heads.base import SideHead, scale_by_sqrt_norm


class MxpoolHead(SideHead):
    """A SIDE head with mxpool.

    Attributes:
        context: A scalar, the multiple of the image's mean cell that is added to every cell.
    """

    pooling = "mxpool"
    context: Tensor

    def __init__(self, channel_count: int, prototype_count: int, class_count: int) -> None:
        super().__init__(channel_count, prototype_count, class_count)
        self.register_buffer("context", torch.zeros(()))

    def compute_maps(self, cells: Tensor, channel_scales: Tensor | None = None) -> Tensor:
        responses, center_response = self._project_cells(cells, channel_scales)
        return responses + (self.context * responses.mean(1, keepdim=True) - center_response)

    def pool_maps(self, maps: Tensor) -> Tensor:
        return maps.max(1).values.relu() - (-maps.min(1).values).relu()

    def attribute_to_cells(self, maps: Tensor) -> Tensor:
        center_response = self.compute_projection() @ self.centre
        mean_response = (maps.mean(1, keepdim=True) + center_response) / (1 + self.context)
        responses = maps + center_response - self.context * mean_response
        shared_parts = (self.context * responses - center_response) / maps.shape[1]
        parts = torch.zeros_like(maps)
        for sign in (1, -1):
            peak = (sign * maps).max(1, keepdim=True)
            term_parts = shared_parts.scatter_add(1, peak.indices, responses.gather(1, peak.indices))
            parts = parts + torch.where(peak.values > 0, term_parts, 0)
        return parts

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """Add the outputs `peaks` and `places`: each map's maximum and minimum, and their cells."""
        maps = self.compute_maps(scale_by_sqrt_norm(features.flatten(2).mT))
        maxima = maps.max(1)
        minima = maps.min(1)
        return super().forward(features) | {
            "peaks": torch.stack([maxima.values, minima.values], 1),
            "places": torch.stack([maxima.indices, minima.indices], 1).int(),
        }
