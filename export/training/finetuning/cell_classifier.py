"""The dense head and the loss of fine-tuning, which keep the evidence for a class in the cells that show it.

Each cell has its own logits, and an image's logit is log Σ exp over its cells, so a few cells can decide. A cell whose
pixels are hidden must give all classes the same logit, which penalizes copying evidence from other cells.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_LABEL_SMOOTHING = 0.05
_LOCALITY_WEIGHT = 0.3
_MIN_HIDDEN_FRACTION = 0.9  # of a cell's pixels


class CellClassifier(nn.Module):
    """A linear layer on each normalized cell. It starts at zero, so the first steps do not disturb the backbone."""

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(class_count, channel_count))
        self.bias = nn.Parameter(torch.zeros(class_count))

    def forward(self, features: Tensor) -> Tensor:
        """Map [batch, channels, grid_height, grid_width] to logits [batch, grid_height, grid_width, classes]."""
        cells = features.permute(0, 2, 3, 1).float()
        return functional.linear(functional.layer_norm(cells, cells.shape[3:]), self.weight, self.bias)


def pool_cell_logits(cell_logits: Tensor) -> Tensor:
    """Map [batch, grid_height, grid_width, classes] to [batch, classes]."""
    return cell_logits.logsumexp((1, 2))


def compute_loss(cell_logits: Tensor, classes: Tensor, is_hidden: Tensor) -> Tensor:
    """Return the cross-entropy plus the locality penalty.

    Args:
        cell_logits: float32 [batch, grid_height, grid_width, classes].
        classes: int64 [batch].
        is_hidden: bool [batch, 1, height, width], true for the pixels that augmentation painted over.
    """
    logits = pool_cell_logits(cell_logits)
    losses = functional.cross_entropy(logits, classes, reduction="none", label_smoothing=_LABEL_SMOOTHING)
    # Occlusion may have removed the only evidence, such as a small defect, so a miss on such an image counts less.
    probabilities = logits.detach().softmax(1).gather(1, classes[:, None])[:, 0]
    weights = torch.where(is_hidden.flatten(1).any(1), probabilities.sqrt(), 1)

    hidden_fractions = functional.adaptive_avg_pool2d(is_hidden.float(), (cell_logits.shape[1], cell_logits.shape[2]))
    is_cell_hidden = hidden_fractions[:, 0] >= _MIN_HIDDEN_FRACTION
    divergences = -cell_logits.log_softmax(3).mean(3) - math.log(cell_logits.shape[3])  # from the uniform distribution
    locality_loss = torch.where(is_cell_hidden, divergences, 0).sum() / is_cell_hidden.sum().clamp(min=1)
    return (weights * losses).mean() + _LOCALITY_WEIGHT * locality_loss
