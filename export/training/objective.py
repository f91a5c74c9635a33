"""The loss of one training step: SIDE's classification losses, and the terms that depend on the head's pooling."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from export.models.heads.base import SideHead
from export.models.recipe import Recipe
from export.training.activations import gather_class_maps, read_device_cells
from export.training.feature_cache import FeatureCache
from export.training.locality_losses import compute_area_loss, compute_occlusion_loss, compute_overlap_loss
from export.training.losses import compute_asymmetric_loss, compute_ocla_loss, mask_true_classes
from export.training.occlusion import OccludedCopies

_OCCLUDED_CLASSIFICATION_WEIGHT = 0.25  # relative to the occlusion loss
_DISTILLATION_TEMPERATURE = 2.0


@dataclass(frozen=True)
class Stage:
    """The settings of one stage that has optimizer steps.

    Attributes:
        name: The title of its progress bar.
        step_fraction: Its fraction of all steps.
        rate_factor: Its learning rate, as a multiple of the recipe's.
        gamma_negative: The asymmetric loss's γ₋.
        margin: The asymmetric loss's margin.
    """

    name: str
    step_fraction: float
    rate_factor: float
    gamma_negative: float
    margin: float


PRETRAINING = Stage("Pre-training", 0.35, 1.0, 1, 0.0)
FINE_TUNING = Stage("Fine-tuning", 0.53, 0.5, 2, 0.05)
CALIBRATION = Stage("Calibration", 0.12, 0.15, 2, 0.05)


def compute_sheet_loss(
    logits: Tensor, classes: Tensor, stage: Stage, recipe: Recipe, teacher_logits: Tensor | None = None
) -> Tensor:
    """Compute the classification loss of `logits` [batch, classes] for the true `classes` [batch].

    With `teacher_logits` [batch, classes], its cross-entropy term has their soft scores as targets. If `classes` is a
    mask [batch, classes] of labels, which do not exclude each other, there is no such term.
    """
    loss = compute_asymmetric_loss(logits, classes, stage.gamma_negative, stage.margin)
    if teacher_logits is not None:
        loss = loss + recipe.softmax_weight * compute_distillation_loss(logits, teacher_logits)
    elif classes.ndim == 1:
        loss = loss + recipe.softmax_weight * functional.cross_entropy(logits, classes)
    return loss + recipe.ocla_weight * compute_ocla_loss(logits, classes) if stage is CALIBRATION else loss


def compute_distillation_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Compute T² times the cross-entropy between the softmax of `teacher_logits` / T and that of `logits` / T."""
    soft_scores = (teacher_logits / _DISTILLATION_TEMPERATURE).softmax(1)
    return _DISTILLATION_TEMPERATURE**2 * functional.cross_entropy(logits / _DISTILLATION_TEMPERATURE, soft_scores)


def compute_batch_loss(
    head: SideHead,
    cache: FeatureCache,
    indices: NDArray[np.intp],
    stage: Stage,
    recipe: Recipe,
    rng: np.random.Generator,
) -> Tensor:
    """Compute the loss on the entries `indices` of `cache`, with dropout of cells and channels."""
    device = head.sheet.device
    classes = torch.from_numpy(cache.classes[indices]).to(device)
    keep_fraction = 1 - recipe.dropout
    kept_count = max(1, int(keep_fraction * cache.cell_count))
    kept_cells = rng.random((len(indices), cache.cell_count)).argsort(1)[:, :kept_count]
    flat_indices = torch.from_numpy(kept_cells + cache.cell_count * np.arange(len(indices))[:, None]).flatten()
    cells = read_device_cells(head, cache, indices).flatten(0, 1).index_select(0, flat_indices.to(device))
    is_channel_kept = rng.random((len(indices), 1, cache.channel_count), np.float32) < keep_fraction
    channel_scales = torch.from_numpy(is_channel_kept).to(device) / keep_fraction

    maps = head.compute_maps(cells.unflatten(0, kept_cells.shape), channel_scales)
    activations = head.pool_maps(maps)
    teacher_logits = (
        None if cache.teacher_logits is None else torch.from_numpy(cache.teacher_logits[indices]).to(device)
    )
    targets = classes if cache.label_matrix is None else torch.from_numpy(cache.label_matrix[indices]).to(device)
    loss = compute_sheet_loss(head.compute_logits(activations), targets, stage, recipe, teacher_logits)
    if head.pooling == "mxpool":
        true_class_weights = mask_true_classes(targets, len(head.sheet)).float() @ head.sheet.relu()
        return loss + recipe.negative_weight * ((-activations).relu() * true_class_weights).sum(1).mean()
    class_maps, weights = gather_class_maps(head, maps, classes, recipe.budget)
    if cache.label_matrix is not None:
        weights = torch.where(targets.any(1, keepdim=True), weights, 0)
    loss = loss + recipe.area_weight * compute_area_loss(head, class_maps, weights)
    return loss + recipe.overlap_weight * compute_overlap_loss(class_maps, weights)


def compute_occluded_batch_loss(
    head: SideHead, cache: FeatureCache, copies: OccludedCopies, copy_indices: NDArray[np.intp], recipe: Recipe
) -> Tensor:
    """Compute the occlusion loss on some copies, and their cross-entropy as far as their evidence is still visible."""
    device = head.sheet.device
    classes = torch.from_numpy(copies.cache.classes[copy_indices]).to(device)
    all_original_maps = head.compute_maps(read_device_cells(head, cache, copies.source_indices[copy_indices]))
    all_occluded_maps = head.compute_maps(read_device_cells(head, copies.cache, copy_indices))
    original_maps, weights = gather_class_maps(head, all_original_maps, classes, recipe.budget + 1)
    occluded_maps, _ = gather_class_maps(head, all_occluded_maps, classes, recipe.budget + 1)
    is_visible = torch.from_numpy(copies.is_visible[copy_indices]).to(device)
    loss, visible_fractions = compute_occlusion_loss(head, original_maps, occluded_maps, is_visible, weights)
    if cache.label_matrix is not None:  # labels do not exclude each other, so cross-entropy does not apply
        return recipe.occlusion_weight * loss
    logits = head.compute_logits(head.pool_maps(all_occluded_maps))
    cross_entropy = (visible_fractions * functional.cross_entropy(logits, classes, reduction="none")).mean()
    return recipe.occlusion_weight * (loss + _OCCLUDED_CLASSIFICATION_WEIGHT * cross_entropy)
