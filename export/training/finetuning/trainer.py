"""The fine-tuning loop. Each step's random values depend only on the seed and the step, so resuming changes nothing."""

import functools
import math
import pickle
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch import nn

from export.data.labeled_images import LabeledImages
from export.data.sampling import group_by_class
from export.models.backbones import Backbone
from export.training.devices import select_training_device
from export.training.finetuning.augmentation import augment_batch
from export.training.finetuning.cell_classifier import CellClassifier, compute_loss, pool_cell_logits
from export.training.finetuning.evaluation import extract_features, measure_accuracy, select_autocast_dtype
from sdk.core.files import replace_atomically
from sdk.core.progress import track_progress
from sdk.errors import ModelError, OutputError, summarize_error
from sdk.imaging.geometry import Preprocessing

BATCH_SIZE = 16

# Batch normalization cancels the scale of the weights, so the rate is relative to it. For ResNet-18 this gives 4e-3,
# which reached a mean recall of 92% on validation traffic signs in 350 steps, where 1e-3 reached 82%.
_RELATIVE_LEARNING_RATE = 0.016
_MAX_LEARNING_RATE = 4e-3
_LAYER_NORM_LEARNING_RATE = 1e-4  # the customary rate for fine-tuning transformers
_HEAD_LEARNING_RATE = 2e-3
_FIRST_LAYER_RATE_FRACTION = 0.3
_WEIGHT_DECAY = 0.05
_WARMUP_FRACTION = 0.08
_MAX_GRADIENT_NORM = 2.0
_SAVE_INTERVAL_SECONDS = 30
_MAX_PIXEL_CACHE_BYTES = 1 << 27


@dataclass(frozen=True)
class FinetuningSettings:
    """Everything that determines the result, other than the backbone and the images.

    Attributes:
        step_count: The number of batches.
        seed: The seed of sampling, augmentation and dropout.
        mirror: Whether augmentation flips images horizontally.
    """

    step_count: int
    seed: int
    mirror: bool = False


class Trainer:
    """Fine-tunes a backbone in place, on class-balanced batches.

    Args:
        backbone: The backbone. It is moved to the training device, and is frozen between calls.
        images: The data set.
        settings: The settings.
        state_path: A file to save progress to, and to resume from if it exists.

    Raises:
        OutputError: The file at `state_path` is corrupt.
    """

    def __init__(
        self, backbone: Backbone, images: LabeledImages, settings: FinetuningSettings, state_path: Path | None
    ) -> None:
        self.backbone = backbone
        self.completed_step_count = 0
        self._images = images
        self._settings = settings
        self._state_path = state_path
        self._device = select_training_device()
        self._class_groups = [group for group in group_by_class(images.classes, images.train_indices) if len(group)]
        preprocessing = Preprocessing(backbone.spec.size)
        self._load_pixels = functools.lru_cache(_MAX_PIXEL_CACHE_BYTES // (3 * math.prod(preprocessing.size)))(
            lambda index: images.load_pixels(np.array([index]), preprocessing)
        )
        channel_count = backbone.cpu()(torch.zeros(1, 3, *backbone.spec.size)).shape[1]
        self._head = CellClassifier(channel_count, len(images.labels))
        self._modules = nn.ModuleList([backbone, self._head]).to(self._device)
        self._optimizer = _create_optimizer(backbone, self._head)
        warmup_step_count = math.ceil(_WARMUP_FRACTION * settings.step_count)
        self._scheduler = CosineLRScheduler(
            self._optimizer, settings.step_count + 1, warmup_t=warmup_step_count, t_in_epochs=False
        )
        self._scaler = torch.GradScaler(self._device.type, enabled=select_autocast_dtype(self._device) == torch.float16)
        if state_path and state_path.exists():
            self._load_state(state_path)

    def train_until(self, step_count: int) -> None:
        """Train until `step_count` steps are complete.

        Raises:
            ModelError: The loss is not finite.
        """
        steps = range(self.completed_step_count, step_count)
        save_time = time.monotonic()
        cuda_devices = [self._device] if self._device.type == "cuda" else []
        self.backbone.network.train()
        self.backbone.requires_grad_(True)
        try:
            with (
                torch.enable_grad(),
                torch.random.fork_rng(cuda_devices),
                torch.backends.cudnn.flags(enabled=True, deterministic=True),
            ):
                for step in track_progress(steps, "Fine-tuning", unit="step"):
                    self._run_step(step)
                    self.completed_step_count = step + 1
                    if step == steps[-1] or time.monotonic() - save_time > _SAVE_INTERVAL_SECONDS:
                        self._save_state()
                        save_time = time.monotonic()
        finally:
            self.backbone.eval().requires_grad_(False).zero_grad()

    def measure_accuracy(self) -> float:
        """Return the mean recall of the dense head on the validation images."""
        return measure_accuracy(self.backbone, self._images, lambda features: pool_cell_logits(self._head(features)))

    def _run_step(self, step: int) -> None:
        rng = np.random.default_rng([self._settings.seed, step])
        groups = [self._class_groups[index] for index in rng.integers(len(self._class_groups), size=BATCH_SIZE)]
        indices = [int(rng.choice(group)) for group in groups]
        pixels = torch.from_numpy(np.concatenate([self._load_pixels(index) for index in indices])).to(self._device)
        classes = torch.from_numpy(self._images.classes[indices]).to(self._device)
        torch_rng = torch.manual_seed(int(rng.integers(1 << 62)))  # dropout draws from the global generator
        pixels, is_hidden = augment_batch(pixels, torch_rng, self._settings.mirror)
        loss = compute_loss(self._head(extract_features(self.backbone, pixels)), classes, is_hidden)
        if not loss.isfinite():
            raise ModelError(
                f"Fine-tuning diverged at step {step}: the loss is {loss.item()}. Pass `finetune=False`, "
                "or use another backbone."
            )
        self._scheduler.step_update(step + 1)
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(self._modules.parameters(), _MAX_GRADIENT_NORM)
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def _save_state(self) -> None:
        if self._state_path is None:
            return
        state = {
            "completed_step_count": self.completed_step_count,
            "modules": self._modules.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }
        with replace_atomically(self._state_path) as (temporary_path,):
            torch.save(state, temporary_path)

    def _load_state(self, path: Path) -> None:
        try:
            state = torch.load(path, "cpu", weights_only=True)
        except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise OutputError(f"{path} is corrupt ({summarize_error(error)}). Delete it to start again.") from error
        self.completed_step_count = state["completed_step_count"]
        self._modules.load_state_dict(state["modules"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._scaler.load_state_dict(state["scaler"])


def _create_optimizer(backbone: Backbone, head: CellClassifier) -> torch.optim.Optimizer:
    """Create AdamW with layer decay. timm's schedulers multiply each group's rate by its `lr_scale`."""
    # timm's own grouping needs its model classes, so the depth of a layer is taken from the order of the parameters.
    parameters = list(backbone.parameters())
    groups = [
        {
            "params": [parameter],
            "lr_scale": _FIRST_LAYER_RATE_FRACTION ** (1 - (index + 1) / len(parameters)),
            "weight_decay": _WEIGHT_DECAY if parameter.ndim > 1 else 0.0,
        }
        for index, parameter in enumerate(parameters)
    ]
    groups.append({"params": list(head.parameters()), "lr": _HEAD_LEARNING_RATE, "weight_decay": 0.0})
    return create_optimizer_v2(groups, "adamw", _select_learning_rate(backbone), fused=True)


def _select_learning_rate(backbone: Backbone) -> float:
    weight_scales = [float(parameter.std()) for parameter in backbone.parameters() if parameter.ndim == 4]
    if not weight_scales or not any(isinstance(module, nn.BatchNorm2d) for module in backbone.modules()):
        return _LAYER_NORM_LEARNING_RATE
    return min(_RELATIVE_LEARNING_RATE * float(np.median(weight_scales)), _MAX_LEARNING_RATE)
