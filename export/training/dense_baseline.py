"""The accuracy baseline: a dense softmax layer on pooled features of the same backbone, with tuned weight decay."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from export.training.devices import select_training_device
from export.training.feature_cache import FeatureCache, Pooling

_WEIGHT_DECAYS = (1e-3, 1e-4, 1e-5, 1e-6)
_TIE_BREAK_ORDER = (1e-4, 1e-5, 1e-3, 1e-6)  # prefers the middle of the range
_CHUNK_SIZE = 8192
_MAX_ITERATIONS = 25
_HISTORY_SIZE = 10


class _DenseHead(nn.Module):
    """A zero-initialized linear layer on features that are centered and scaled to a mean norm of 1."""

    def __init__(self, train_features: Tensor, class_count: int) -> None:
        super().__init__()
        self.mean = train_features.mean(0, dtype=torch.float32)
        sample = train_features[:: 1 + len(train_features) // _CHUNK_SIZE]
        self.mean_norm = (sample - self.mean).norm(dim=1).mean().clamp(min=1e-12)
        self.linear = nn.utils.skip_init(nn.Linear, len(self.mean), class_count, device=train_features.device)
        for parameter in self.linear.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear((features - self.mean) / self.mean_norm)


def compute_dense_accuracy(
    cache: FeatureCache, train_indices: NDArray, validation_indices: NDArray, test_indices: NDArray, pooling: Pooling
) -> float:
    """Return the accuracy on `test_indices` of the head that `compute_dense_logits` fits."""
    logits = compute_dense_logits(cache, train_indices, validation_indices, test_indices, pooling)
    return _compute_accuracy(logits, cache.classes[test_indices])


def compute_dense_logits(
    cache: FeatureCache, train_indices: NDArray, validation_indices: NDArray, test_indices: NDArray, pooling: Pooling
) -> Tensor:
    """Fit a dense head and run it on the test images.

    Args:
        cache: The features and classes of all images.
        train_indices: The cache entries on which the weights are fitted.
        validation_indices: The cache entries on which the weight decay is selected.
        test_indices: The cache entries for which logits are returned.
        pooling: The spatial pooling of the feature map.

    Returns:
        float32 [len(test_indices), classes], on the CPU.
    """
    device = select_training_device()
    train_features = cache.read_pooled(train_indices, pooling).to(device)
    train_classes = torch.from_numpy(cache.classes[train_indices]).to(device)
    head = _DenseHead(train_features, class_count=int(cache.classes.max()) + 1)

    @torch.no_grad()
    def compute_logits(indices: NDArray) -> Tensor:
        return head(cache.read_pooled(indices, pooling).to(device)).cpu()

    accuracies = {}
    test_logits = {}
    for weight_decay in _WEIGHT_DECAYS:  # each fit starts from the previous solution
        _fit_head(head, train_features, train_classes, weight_decay)
        validation_logits = compute_logits(validation_indices)
        accuracies[weight_decay] = _compute_accuracy(validation_logits, cache.classes[validation_indices])
        test_logits[weight_decay] = compute_logits(test_indices)
    return test_logits[max(_TIE_BREAK_ORDER, key=accuracies.__getitem__)]


def _fit_head(head: _DenseHead, features: Tensor, classes: Tensor, weight_decay: float) -> None:
    """Minimize the regularized cross-entropy with full-batch L-BFGS. Gradients are accumulated to bound memory."""

    def compute_loss_and_gradients() -> Tensor:
        head.zero_grad()
        loss = weight_decay / 2 * head.linear.weight.square().sum()
        loss.backward()
        for chunk, chunk_classes in zip(features.split(_CHUNK_SIZE), classes.split(_CHUNK_SIZE), strict=True):
            chunk_loss = functional.cross_entropy(head(chunk), chunk_classes, reduction="sum") / len(classes)
            chunk_loss.backward()
            loss = loss + chunk_loss
        return loss.detach()

    optimizer = torch.optim.LBFGS(
        head.parameters(), max_iter=_MAX_ITERATIONS, history_size=_HISTORY_SIZE, line_search_fn="strong_wolfe"
    )
    optimizer.step(compute_loss_and_gradients)


def _compute_accuracy(logits: Tensor, classes: NDArray[np.int64]) -> float:
    return float((logits.argmax(1).numpy() == classes).mean())
