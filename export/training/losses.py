"""SIDE's two losses, for a class score p = sigmoid(logit).

Asymmetric loss = −log p for the true class, plus Σ −q^γ · log(1 − q) over the others, with q = max(p − margin, 0).
OCLA loss = strength · ReLU(threshold − p) for the true class, plus Σ ReLU(p − threshold) over the others.
"""

import torch
from torch import Tensor
from torch.nn import functional


def compute_asymmetric_loss(logits: Tensor, classes: Tensor, gamma_negative: float, margin: float) -> Tensor:
    """Compute the asymmetric loss, averaged over the batch.

    Args:
        logits: [batch, classes].
        classes: int64 [batch], the true class indices, or a bool mask [batch, classes] of the true labels.
        gamma_negative: The paper's γ₋, which reduces the weight of easy negatives. Its γ₊ is 0.
        margin: The score below which a negative has no loss.
    """
    is_true_class = mask_true_classes(classes, logits.shape[1])
    shifted_scores = (logits.sigmoid() - margin).clamp(min=0)
    # With no margin, 1 − q underflows for a confident error, which is where the gradient matters most.
    log_complement = torch.log1p(-shifted_scores) if margin else functional.logsigmoid(-logits)
    terms = torch.where(is_true_class, functional.logsigmoid(logits), shifted_scores**gamma_negative * log_complement)
    return -terms.sum(1).mean()


def compute_ocla_loss(logits: Tensor, classes: Tensor, threshold: float = 0.5, strength: float = 1.0) -> Tensor:
    """Compute the OCLA loss, averaged over the batch. It is zero if only the true class is activated.

    Args:
        logits: [batch, classes].
        classes: int64 [batch], the true class indices, or a bool mask [batch, classes] of the true labels.
        threshold: The score above which a class is activated.
        strength: The weight of the true class's term.
    """
    is_true_class = mask_true_classes(classes, logits.shape[1])
    excess = logits.sigmoid() - threshold
    return torch.where(is_true_class, strength * (-excess).relu(), excess.relu()).sum(1).mean()


def mask_true_classes(classes: Tensor, class_count: int) -> Tensor:
    """Return the bool mask [batch, classes] for class indices [batch]. A mask is returned unchanged."""
    return classes if classes.ndim == 2 else functional.one_hot(classes, class_count).bool()
