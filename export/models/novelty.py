"""The novelty of an image: how far its embedding lies from the training images of the predicted class.

The embedding is the mean of the cells, weighted by their total squared response, at unit length. With d the squared
Mahalanobis distance under one covariance that all classes share,

    distance ratio = d(predicted class's mean)² / d(mean of all classes)

The numerator is large for an unrelated image. The denominator is small for an unseen class that lies among the known
ones. Novelty is the fraction of held-out images whose ratio is smaller. It is 1 for an image that is nearer to a
constant or noise image than to its class.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_CELL_WEIGHT = 1e-6
"""Makes the embedding the plain mean for an image to which no prototype responds."""
MIN_DISTANCE = 1e-6


def compute_embeddings(cells: Tensor, maps: Tensor) -> Tensor:
    """Return float32 unit vectors [batch, channels] for `cells` [batch, cells, channels] and their `maps`."""
    weights = maps.square().sum(2, keepdim=True) + MIN_CELL_WEIGHT
    return functional.normalize((weights.mT @ cells.float())[:, 0])


class NoveltyDetector(nn.Module):
    """Computes novelty from embeddings. Its attribute names are keys of stored checkpoints.

    Args:
        state: The value of each attribute, by name.

    Attributes:
        center: [channels], the mean training embedding.
        basis: [channels, rank], orthonormal principal directions of the covariance.
        shrinkage: [rank], the fraction by which whitening shortens each, relative to all other directions.
        class_means: [classes, channels], whitened.
        blank_means: [anchors, channels], the whitened embeddings of constant and noise images.
        quantiles: [count], evenly spaced order statistics of the held-out images' distance ratios.
        limit: A scalar. An image whose novelty exceeds it is unknown.
    """

    center: Tensor
    basis: Tensor
    shrinkage: Tensor
    class_means: Tensor
    blank_means: Tensor
    quantiles: Tensor
    limit: Tensor

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in state.items():
            self.register_buffer(name, tensor)

    def whiten(self, embeddings: Tensor) -> Tensor:
        """Map embeddings [batch, channels] to a space in which Euclidean distance is the Mahalanobis distance."""
        centered = embeddings - self.center
        return centered - (centered @ self.basis * self.shrinkage) @ self.basis.T

    def compute_distance_ratios(self, embeddings: Tensor, predicted_classes: Tensor) -> Tensor:
        """Return each image's distance ratio [batch], which is infinite if the image is constant or noise."""
        whitened = self.whiten(embeddings)
        class_distances = (whitened - self.class_means[predicted_classes]).square().sum(1)
        ratios = class_distances.square() / whitened.square().sum(1).clamp(min=MIN_DISTANCE)
        is_blank = torch.cdist(whitened, self.blank_means).amin(1).square() < class_distances
        return ratios.masked_fill(is_blank, torch.inf)

    def forward(self, embeddings: Tensor, predicted_classes: Tensor) -> Tensor:
        """Return the novelty [batch], in [0, 1]."""
        ratios = self.compute_distance_ratios(embeddings, predicted_classes)
        return (ratios[:, None] > self.quantiles).float().mean(1)
