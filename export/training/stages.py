"""SIDE's four stages: pre-training, hard pruning, fine-tuning and calibration.

All randomness is a function of the seed and the step, so a resumed run gives the same head as an uninterrupted one.
"""

import time
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from export.data.sampling import group_by_class
from export.models.heads.base import SideHead
from export.models.heads.l2 import L2Head
from export.models.heads.loading import load_head
from export.models.recipe import Recipe
from export.training.devices import select_training_device
from export.training.feature_cache import FeatureCache
from export.training.initialization import initialize_head
from export.training.objective import (
    CALIBRATION,
    FINE_TUNING,
    PRETRAINING,
    Stage,
    compute_batch_loss,
    compute_occluded_batch_loss,
)
from export.training.occlusion import Occluder
from export.training.pruning import prune_head
from sdk.core.files import replace_atomically
from sdk.core.progress import track_progress

_STAGES = (PRETRAINING, FINE_TUNING, CALIBRATION)
_SECONDS_BETWEEN_SAVES = 20
_MIN_DEFAULT_STEP_COUNT = 1000
_MIN_DEFAULT_EPOCH_COUNT = 4
_WARMUP_STEP_COUNT = 10
_MIN_BATCH_SIZE = 32
_MAX_BATCH_SIZE = 256
_CLASSES_PER_BATCH_IMAGE = 4
_OCCLUDED_BATCH_SIZE = 16
_MIN_STRONGEST_WEIGHT = 0.05
_EXPANSION_WEIGHT_DECAY = 0.1
_CUTOFF_RATE_FACTOR = 3.0
# Each entry of U's generator rotates a whole pair of prototypes, so its steps must be small.
_GENERATOR_RATE_FACTOR = 0.1


def train_head(
    cache: FeatureCache,
    train_indices: NDArray[np.intp],
    recipe: Recipe,
    state_path: Path | None = None,
    occluder: Occluder | None = None,
) -> SideHead:
    """Train a head.

    Args:
        cache: The features and the classes.
        train_indices: The entries of `cache` to train on. They include every class.
        recipe: The settings.
        state_path: Where the state is saved periodically. Training resumes from it if it exists.
        occluder: Creates the copies for the occlusion loss. Without it, that loss is omitted.

    Returns:
        The frozen head, on the training device.
    """
    device = select_training_device()
    labeled_indices = cache.select_labeled(train_indices)
    state = torch.load(state_path, device, weights_only=True) if state_path and state_path.exists() else {}
    head = load_head(recipe.pooling, state["head"]) if state else initialize_head(cache, labeled_indices, recipe)
    head.to(device)
    batch_size = min(max(len(head.sheet) // _CLASSES_PER_BATCH_IMAGE, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    default_step_count = max(_MIN_DEFAULT_STEP_COUNT, _MIN_DEFAULT_EPOCH_COUNT * len(train_indices) // batch_size)
    copies = None
    last_save_time = time.monotonic()
    for stage_index in range(state.get("stage", 0), len(_STAGES)):
        stage = _STAGES[stage_index]
        if occluder and stage is not PRETRAINING and copies is None:
            copies = occluder.create_copies(head, labeled_indices, recipe.seed)
        optimizer = _create_optimizer(head, recipe)
        if state:
            optimizer.load_state_dict(state["optimizer"])
        step_count = max(1, round(stage.step_fraction * (recipe.steps or default_step_count)))
        batches = _sample_batches(cache, train_indices, (step_count, batch_size), [recipe.seed, stage_index])
        for step in track_progress(range(state.get("step", 0), step_count), stage.name, unit="step"):
            if state_path and time.monotonic() - last_save_time >= _SECONDS_BETWEEN_SAVES:
                _save_state(state_path, head, optimizer, stage_index, step)
                last_save_time = time.monotonic()
            for group in optimizer.param_groups:
                group["lr"] = recipe.rate * group["rate_factor"] * _compute_rate_factor(stage, step, step_count)
            rng = np.random.default_rng([recipe.seed, stage_index, step, 1])
            optimizer.zero_grad()
            compute_batch_loss(head, cache, batches[step], stage, recipe, rng).backward()
            if copies:
                copy_indices = rng.integers(len(copies.source_indices), size=_OCCLUDED_BATCH_SIZE)
                compute_occluded_batch_loss(head, cache, copies, copy_indices, recipe).backward()
            optimizer.step()
            clamp_strongest_weights(head.sheet)
        state = {}
        prune_head(head, cache, labeled_indices, recipe.budget)
    return head.requires_grad_(False)


@torch.no_grad()
def clamp_strongest_weights(sheet: Tensor) -> None:
    """Keep each class's largest weight above zero, in place. A weight at zero gets no gradient."""
    strongest = sheet.max(1, keepdim=True)
    sheet.scatter_(1, strongest.indices, strongest.values.clamp(min=_MIN_STRONGEST_WEIGHT))


def _sample_batches(
    cache: FeatureCache, train_indices: NDArray[np.intp], shape: tuple[int, int], seed: list[int]
) -> NDArray[np.intp]:
    """Return entries [steps, batch size] in which all classes occur equally often, however rare they are."""
    rng = np.random.default_rng(seed)
    labeled_indices = cache.select_labeled(train_indices)
    groups = group_by_class(cache.classes, labeled_indices)
    if len(labeled_indices) < len(train_indices):
        groups.append(np.setdiff1d(train_indices, labeled_indices))  # images with no label are sampled like a class
    round_count = -(-shape[0] * shape[1] // len(groups))
    columns = []
    for group in groups:
        epochs = rng.permuted(np.tile(group, (-(-round_count // len(group)), 1)), axis=1)
        columns.append(epochs.ravel()[:round_count])
    return np.resize(rng.permuted(np.stack(columns, 1), axis=1), shape)


def _create_optimizer(head: SideHead, recipe: Recipe) -> torch.optim.Optimizer:
    groups = [
        {"params": [head.expansion], "rate_factor": 1.0, "weight_decay": _EXPANSION_WEIGHT_DECAY},
        {"params": [head.sheet], "rate_factor": recipe.sheet_rate},
        {"params": [head.generator], "rate_factor": _GENERATOR_RATE_FACTOR / len(head.expansion) ** 0.5},
    ]
    if isinstance(head, L2Head):
        groups.append({"params": [head.cutoff], "rate_factor": _CUTOFF_RATE_FACTOR})
    return torch.optim.AdamW(groups, weight_decay=0, fused=True)


def _compute_rate_factor(stage: Stage, step: int, step_count: int) -> float:
    warmup = min((step + 1) / _WARMUP_STEP_COUNT, 1)
    decay = 1 if stage is PRETRAINING else 1 - step / step_count
    return stage.rate_factor * warmup * decay


def _save_state(path: Path, head: SideHead, optimizer: torch.optim.Optimizer, stage_index: int, step: int) -> None:
    state = {"head": head.state_dict(), "optimizer": optimizer.state_dict(), "stage": stage_index, "step": step}
    with replace_atomically(path) as (temporary_path,):
        torch.save(state, temporary_path)
