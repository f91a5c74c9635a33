"""Validation of frozen and of fine-tuned backbones. Accuracy is the mean recall over classes."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from export.data.labeled_images import LabeledImages
from export.data.sampling import group_by_class, subsample_indices
from export.models.backbones import Backbone
from export.training.devices import select_matmul_dtype, select_training_device
from sdk.core.progress import track_progress
from sdk.imaging.geometry import Preprocessing
from sdk.runtimes.pytorch.modules import normalize_pixels

_MAX_VALIDATION_IMAGE_COUNT = 500

_BATCH_SIZE = 16
_MIN_IMAGES_PER_CLASS = 2
_RIDGE_PENALTIES = (1e-3, 1e-2, 1e-1, 1.0)  # relative to the mean squared norm of the features


def select_autocast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 where it is native, or else float16 on CUDA and float32 on a CPU."""
    dtype = select_matmul_dtype(device)
    return torch.float16 if device.type == "cuda" and dtype == torch.float32 else dtype


def extract_features(backbone: Backbone, pixels: Tensor) -> Tensor:
    """Run the backbone in mixed precision on RGB [batch, height, width, 3] in [0, 255], on the device of `pixels`."""
    dtype = select_autocast_dtype(pixels.device)
    images = normalize_pixels(pixels, backbone.spec.normalisation)
    if backbone.spec.name is None:
        images = images.contiguous()  # a user's module may call `view`, which fails on channels-last tensors
    with torch.autocast(pixels.device.type, dtype, enabled=dtype != torch.float32):
        return backbone(images).float()


def subsample_classes(images: LabeledImages, indices: NDArray[np.intp], max_count: int) -> NDArray[np.intp]:
    """Return `indices` if there are at most `max_count`, or else an equal quota of each class."""
    if len(indices) <= max_count:
        return indices
    quota = max(_MIN_IMAGES_PER_CLASS, max_count // len(images.labels))
    return np.concatenate([subsample_indices(group, quota) for group in group_by_class(images.classes, indices)])


def measure_accuracy(backbone: Backbone, images: LabeledImages, classify: Callable[[Tensor], Tensor]) -> float:
    """Return the validation accuracy of `classify`, which maps feature maps to logits."""
    indices = subsample_classes(images, images.validation_indices, _MAX_VALIDATION_IMAGE_COUNT)
    return compute_mean_recall(_map_features(backbone, images, indices, classify), images.classes[indices])


def measure_frozen_accuracy(backbone: Backbone, images: LabeledImages, max_train_count: int) -> float:
    """Return the validation accuracy of a class-balanced ridge classifier on the backbone's pooled features."""
    train_indices = subsample_classes(images, images.train_indices, max_train_count)
    validation_indices = subsample_classes(images, images.validation_indices, _MAX_VALIDATION_IMAGE_COUNT)
    train_features = _map_features(backbone, images, train_indices, _pool_features).double()
    validation_features = _map_features(backbone, images, validation_indices, _pool_features).double()
    targets = functional.one_hot(torch.from_numpy(images.classes[train_indices]), len(images.labels)).double()
    weights = targets @ (1 / targets.sum(0).clamp(min=1))
    mean = weights @ train_features / weights.sum()
    row_scales = (weights / weights.mean()).sqrt()[:, None]
    centered = row_scales * (train_features - mean)
    kernel = centered @ centered.T
    validation_kernel = (validation_features - mean) @ centered.T
    ridge = torch.eye(len(kernel)) * kernel.diagonal().mean().clamp(min=1e-12)
    return max(
        compute_mean_recall(
            validation_kernel @ torch.linalg.solve(kernel + penalty * ridge, row_scales * targets),
            images.classes[validation_indices],
        )
        for penalty in _RIDGE_PENALTIES
    )


def compute_mean_recall(logits: Tensor, classes: NDArray[np.int64]) -> float:
    """Return the mean recall over the classes that occur in `classes`."""
    counts = np.bincount(classes)
    correct_counts = np.bincount(classes, logits.argmax(1).numpy() == classes)
    return float((correct_counts[counts > 0] / counts[counts > 0]).mean())


def _pool_features(features: Tensor) -> Tensor:
    return torch.cat([functional.normalize(features.mean((2, 3))), functional.normalize(features.amax((2, 3)))], 1)


@torch.no_grad()
def _map_features(
    backbone: Backbone, images: LabeledImages, indices: NDArray[np.intp], function: Callable[[Tensor], Tensor]
) -> Tensor:
    device = select_training_device()
    backbone.to(device).eval()
    preprocessing = Preprocessing(backbone.spec.size)
    results = []
    for start in track_progress(range(0, len(indices), _BATCH_SIZE), "Evaluating the backbone", unit="batch"):
        pixels = torch.from_numpy(images.load_pixels(indices[start : start + _BATCH_SIZE], preprocessing))
        results.append(function(extract_features(backbone, pixels.to(device))).cpu())
    return torch.cat(results)
