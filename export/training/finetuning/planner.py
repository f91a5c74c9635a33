"""Selects the input size and the backbone, and decides on validation images whether to fine-tune."""

import copy
import logging
import math
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from export.data.labeled_images import LabeledImages
from export.models.backbones import DEFAULT_BACKBONE, Backbone, create_backbone
from export.training.finetuning.cost import TRAINING_COST_FACTOR, estimate_forward_seconds
from export.training.finetuning.evaluation import measure_frozen_accuracy
from export.training.finetuning.input_size import select_input_size
from export.training.finetuning.trainer import BATCH_SIZE, FinetuningSettings, Trainer
from sdk.core.files import PathLike
from sdk.core.hashing import compute_digest
from sdk.errors import InvalidArgumentError, SidelightError
from sdk.models.classifier import Normalisation
from sdk.runtimes.pytorch.modules import hash_state_dict

logger = logging.getLogger("sidelight")

DEFAULT_TIME_BUDGET_SECONDS = 420.0
"""The time for fine-tuning. It leaves 8 of 15 minutes for validation, feature extraction, the head and export."""

# On a CPU, a training step of MobileNetV3 is no faster, because its depthwise convolutions are limited by memory.
_CHEAP_BACKBONE = "resnet18.a1_in1k"
_MAX_EPOCH_COUNT = 40
_MIN_EPOCH_COUNT = 3
_MIN_STEP_COUNT = 150
_MIN_DEFAULT_BACKBONE_STEP_COUNT = 1000  # with fewer, the cheap backbone's additional steps are preferred
_FROZEN_PROBE_SECONDS = 30
_FROZEN_PROBE_IMAGE_RANGE = (200, 2000)
_SUFFICIENT_FROZEN_ACCURACY = 0.95
_TRIAL_FRACTION = 0.4
_MAX_TRIAL_ERROR_RATIO = 2.0
# The SIDE head scores up to 3 points over a linear classifier on frozen features, so a smaller gain is no gain.
_MIN_ACCURACY_GAIN = 0.03


@dataclass(frozen=True)
class AdaptedBackbone:
    """The backbone on which to train a SIDE head.

    Attributes:
        backbone: The frozen backbone, in float32 on the CPU.
        reason: A sentence that states what was selected and why.
        validation_accuracy: The mean recall of a dense head on this backbone, or None if it was not measured.
        is_finetuned: Whether the weights differ from those of the source, so that a checkpoint must store them.
    """

    backbone: Backbone
    reason: str
    validation_accuracy: float | None
    is_finetuned: bool


@dataclass(frozen=True)
class _Plan:
    """A backbone to fine-tune, the estimated time of a step, and the number of steps that fit the time budget."""

    backbone: Backbone
    step_seconds: float
    affordable_step_count: int


def adapt_backbone(
    source: str | nn.Module | None,
    images: LabeledImages,
    *,
    size: tuple[int, int] | None = None,
    normalisation: Normalisation | None = None,
    finetune: bool | None = None,
    seed: int = 0,
    work_directory: PathLike | None = None,
    mirror: bool = False,
    time_budget_seconds: float = DEFAULT_TIME_BUDGET_SECONDS,
    step_count: int | None = None,
) -> AdaptedBackbone:
    """Create a backbone that suits a data set, fine-tune it if that pays, and log the choice.

    Args:
        source: As for `create_backbone`. None selects the default, or a cheaper backbone if the default cannot be
            fine-tuned within the time budget.
        images: The data set. Its validation images decide, and are never trained on.
        size: The height and width of the input. For a backbone given by name, the default depends on the images.
        normalisation: As for `create_backbone`.
        finetune: Whether to fine-tune. None fine-tunes a backbone given by name if the estimate fits the time budget,
            and retains the result if it is more accurate. It never changes the weights of a module.
        seed: The seed of fine-tuning.
        work_directory: A directory in which progress is saved, so that an interrupted call resumes.
        mirror: Whether augmentation may flip images horizontally.
        time_budget_seconds: The time for fine-tuning, as estimated for two CPU cores or an entry-level CUDA device.
            With `finetune=True`, a minimum number of steps is run even if they exceed it.
        step_count: The number of fine-tuning steps. The default follows from the time budget and the image count.

    Raises:
        InvalidArgumentError: An argument is out of range, the backbone does not accept the size, or `finetune` is
            true for multi-label data.
        ModelError: The backbone cannot be loaded, or fine-tuning diverges.
    """
    if not 0 < time_budget_seconds < math.inf:
        raise InvalidArgumentError(f"`time_budget_seconds=` must be positive and finite, got {time_budget_seconds}.")
    if step_count is not None and step_count < 1:
        raise InvalidArgumentError(f"`step_count=` must be at least 1, got {step_count}.")
    is_multi_label = images.label_matrix is not None
    if finetune and is_multi_label:
        raise InvalidArgumentError("`finetune=True` requires one label for each image, but the data set has several.")
    backbone = _create_sized_backbone(DEFAULT_BACKBONE if source is None else source, images, size, normalisation)
    if finetune is False or (finetune is None and isinstance(source, nn.Module)):
        return _report_choice(backbone, "frozen, because fine-tuning was not requested")
    if is_multi_label:
        return _report_choice(backbone, "frozen, because fine-tuning requires one label for each image")

    plan = _create_plan(backbone, time_budget_seconds)
    min_step_count = max(_MIN_STEP_COUNT, _count_steps(images, _MIN_EPOCH_COUNT))
    max_step_count = max(_MIN_STEP_COUNT, _count_steps(images, _MAX_EPOCH_COUNT))
    frozen_accuracy = None
    if finetune is None:
        image_count = int(_FROZEN_PROBE_SECONDS * TRAINING_COST_FACTOR * BATCH_SIZE / plan.step_seconds)
        image_count = min(max(image_count, _FROZEN_PROBE_IMAGE_RANGE[0]), _FROZEN_PROBE_IMAGE_RANGE[1])
        frozen_accuracy = measure_frozen_accuracy(backbone, images, image_count)
        if frozen_accuracy >= _SUFFICIENT_FROZEN_ACCURACY:
            return _report_choice(backbone, "frozen, because fine-tuning has little to gain", frozen_accuracy)

    preferred_step_count = min(max_step_count, max(min_step_count, _MIN_DEFAULT_BACKBONE_STEP_COUNT))
    if source is None and plan.affordable_step_count < (step_count or preferred_step_count):
        plan = _create_plan(_create_sized_backbone(_CHEAP_BACKBONE, images, size, normalisation), time_budget_seconds)
    step_count = step_count or min(max(plan.affordable_step_count, min_step_count), max_step_count)
    minutes = step_count * plan.step_seconds / 60
    if finetune is None and step_count > plan.affordable_step_count:
        reason = (
            f"frozen, because fine-tuning would take about {minutes:.1f} minutes, over the budget of "
            f"{time_budget_seconds / 60:.1f} (`finetune=True` runs it anyway)"
        )
        return _report_choice(backbone, reason, frozen_accuracy)

    logger.info(
        "Fine-tuning %s for %d steps, about %.1f minutes.", _describe_backbone(plan.backbone), step_count, minutes
    )
    settings = FinetuningSettings(step_count, seed, mirror)
    # The trainer modifies its backbone, and the frozen one may still be selected.
    candidate = plan.backbone if finetune else copy.deepcopy(plan.backbone)
    accuracy = _run_finetuning(candidate, images, settings, work_directory, frozen_accuracy)
    if frozen_accuracy is not None and accuracy < frozen_accuracy + _MIN_ACCURACY_GAIN:
        reason = f"frozen, because fine-tuning {_describe_backbone(candidate)} reached only {accuracy:.1%}"
        return _report_choice(backbone, reason, frozen_accuracy)
    reason = f"fine-tuned for {step_count} steps"
    if frozen_accuracy is not None:
        reason += f", because frozen {_describe_backbone(backbone)} reached only {frozen_accuracy:.1%}"
    return _report_choice(candidate, reason, accuracy, is_finetuned=True)


def _create_sized_backbone(
    source: str | nn.Module, images: LabeledImages, size: tuple[int, int] | None, normalization: Normalisation | None
) -> Backbone:
    backbone = create_backbone(source, size, normalization)
    if size or isinstance(source, nn.Module):
        return backbone
    size = select_input_size(images, backbone)
    if size == backbone.spec.size:
        return backbone
    try:
        return create_backbone(source, size, normalization)
    except SidelightError:  # some architectures accept only their own size
        return backbone


def _create_plan(backbone: Backbone, time_budget_seconds: float) -> _Plan:
    step_seconds = TRAINING_COST_FACTOR * BATCH_SIZE * estimate_forward_seconds(backbone)
    if step_seconds == 0:
        raise InvalidArgumentError("The backbone has no parameters, so `finetune=True` does not apply to it.")
    return _Plan(backbone, step_seconds, int(time_budget_seconds / step_seconds))


def _count_steps(images: LabeledImages, epoch_count: int) -> int:
    return math.ceil(epoch_count * len(images.train_indices) / BATCH_SIZE)


def _run_finetuning(
    backbone: Backbone,
    images: LabeledImages,
    settings: FinetuningSettings,
    work_directory: PathLike | None,
    frozen_accuracy: float | None,
) -> float:
    """Fine-tune in place and return the accuracy. Stop early if it is far below `frozen_accuracy`."""
    key = compute_digest(
        images.digest, images.is_validation.tobytes(), backbone.spec, hash_state_dict(backbone), settings
    )
    state_path = Path(work_directory) / f"{key}.finetuning" if work_directory else None
    trainer = Trainer(backbone, images, settings, state_path)
    trial_step_count = math.ceil(_TRIAL_FRACTION * settings.step_count)
    if frozen_accuracy is not None and trainer.completed_step_count <= trial_step_count:
        trainer.train_until(trial_step_count)
        accuracy = trainer.measure_accuracy()
        if 1 - accuracy > _MAX_TRIAL_ERROR_RATIO * (1 - frozen_accuracy):
            return accuracy
    trainer.train_until(settings.step_count)
    return trainer.measure_accuracy()


def _describe_backbone(backbone: Backbone) -> str:
    height, width = backbone.spec.size
    return f"{backbone.spec.name or 'your module'} at {height}×{width}"


def _report_choice(
    backbone: Backbone, decision: str, accuracy: float | None = None, is_finetuned: bool = False
) -> AdaptedBackbone:
    reason = f"The backbone is {_describe_backbone(backbone)}, {decision}."
    if accuracy is not None:
        reason += f" A dense head on it has a mean recall of {accuracy:.1%} on validation images."
    logger.info("%s", reason)
    return AdaptedBackbone(backbone.cpu(), reason, accuracy, is_finetuned)
