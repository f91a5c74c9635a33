"""Edits a trained model without retraining: names or disables prototypes, and sets thresholds.

Every prototype keeps its index and its gallery patches.
"""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from export.data.dataset import load_dataset, load_evaluation_dataset, select_refit_indices
from export.data.sources import DatasetSource
from export.editing.erasing import erase_prototypes
from export.editing.inference import compute_image_activations
from export.models.activations import Activations
from export.models.side_model import SideModel
from export.models.thresholds import compute_default_thresholds, compute_precision_thresholds
from export.training.objective import FINE_TUNING, compute_sheet_loss
from export.training.stages import clamp_strongest_weights
from sdk.errors import DatasetError, InvalidArgumentError, ModelError

MAX_NAME_LENGTH = 200

_REFIT_STEP_COUNT = 150
_REFIT_LEARNING_RATE = 0.03
_MAX_LISTED_LABEL_COUNT = 5
_MAX_RELATIVE_DUPLICATE_DISTANCE = 0.01  # between activation vectors
_MAX_DUPLICATE_FRACTION = 0.02
_MIN_DISTINCTIVE_PROTOTYPE_COUNT = 4


def repair(
    model: SideModel,
    off: Collection[int] = (),
    names: Mapping[int, str] | None = None,
    *,
    data: DatasetSource | None = None,
    erase: DatasetSource | None = None,
) -> SideModel:
    """Disable or name prototypes, and refit the classes that used the disabled ones.

    Args:
        model: The trained model. It is not modified.
        off: The indices of the prototypes to disable.
        names: Names by prototype index. An empty name removes the existing one.
        data: Labeled images of every class to refit on. The default is the activations that training stored.
            If `off` is empty, all classes are refitted.
        erase: The training images. If given, the patterns of `off` are also removed from all other prototypes.

    Returns:
        The repaired model, with recomputed thresholds if it was refitted.

    Raises:
        InvalidArgumentError: An index or a name is invalid, or a class would have no prototype left.
        DatasetError: `data` lacks a class, `erase` differs from the training images, or the repaired model does not
            reach the precision that `set_thresholds` set.
        ModelError: The checkpoint stores no activations, and they are needed; or a multi-label model would be refitted.
    """
    off = list(off)
    names = dict(names or {})
    _check_repair_arguments(off, names, prototype_count=len(model.head.expansion))
    if erase is not None and not off:
        raise InvalidArgumentError("`erase=` needs the prototypes to erase. Pass their indices as `off=`.")
    model = _copy_model(model)
    metadata = model.metadata
    metadata.names = _merge_names(metadata.names, names)
    if not off and data is None:
        return model

    _reject_multi_label_model(model, "`off=` and `data=` refit")
    prototypes = sorted(set(map(int, off)))
    class_indices = _disable_prototypes(model, prototypes) if prototypes else torch.arange(len(metadata.labels))
    if erase is not None:
        erase_prototypes(model, prototypes, erase)
    activations = model.training_set if data is None else _compute_refit_activations(model, data)
    if activations is None:
        raise ModelError("This checkpoint stores no activations to refit on. Pass its training images as `data=`.")
    model.training_set = model.training_set or activations
    _refit_classes(model, class_indices, activations)

    precision = metadata.thresholds.precision
    try:
        _update_validation_results(model, precision)
    except DatasetError as error:
        raise DatasetError(
            f"The repaired model cannot show the precision of {precision} that was set. Run `set_thresholds` "
            "(`sidelight thresholds`) with no precision, repair that model, and then request the precision again."
        ) from error
    return model


def set_thresholds(
    model: SideModel, precision: float | None = None, held_out: DatasetSource | None = None
) -> SideModel:
    """Set the thresholds that give a prediction the status "decided".

    Args:
        model: The trained model. It is not modified.
        precision: The fraction in (0, 1) of decided predictions that must be correct, with 95% confidence.
            None restores the default thresholds.
        held_out: Labeled images that were not used in training. The default is training's validation split.

    Returns:
        A model with the same weights and the new thresholds.

    Raises:
        InvalidArgumentError: `precision` is out of range.
        DatasetError: The images cannot establish `precision`, or were used in training.
        ModelError: `held_out` is None and the checkpoint stores no validation activations, or the model is multi-label.
    """
    _reject_multi_label_model(model, "`set_thresholds` (`sidelight thresholds`) calibrates")
    model = _copy_model(model)
    if held_out is not None:
        images = load_evaluation_dataset(held_out, model.metadata.labels, model.metadata.get_preprocessing().bit_depth)
        model.held_out = compute_image_activations(model, images, np.flatnonzero(images.is_readable))
        model.metadata.has_true_labels = True
        if model.training_set is not None:
            _check_no_training_overlap(model.held_out, model.training_set)
    if model.held_out is None:
        raise ModelError("This checkpoint stores no held-out activations. Pass labeled images as `held_out=`.")
    if precision is not None and not model.metadata.has_true_labels:
        raise DatasetError(
            "A converted model stores its original's predictions, which cannot show a precision. Pass labeled images "
            "that neither model was trained on as `held_out=`."
        )
    _update_validation_results(model, precision)
    return model


def _reject_multi_label_model(model: SideModel, operation: str) -> None:
    if model.metadata.thresholds.label_thresholds is not None:
        raise ModelError(
            f"{operation} only a model with mutually exclusive classes, and this one is multi-label. Its prototypes "
            "can be named. To change its predictions, correct the data and train again."
        )


def _check_repair_arguments(off: list[int], names: dict[int, str], prototype_count: int) -> None:
    for index in (*off, *names):
        if not isinstance(index, Integral) or not 0 <= index < prototype_count:
            raise InvalidArgumentError(f"There is no prototype {index!r}: indices are 0 to {prototype_count - 1}.")
    for index, name in names.items():
        if not isinstance(name, str):
            raise InvalidArgumentError(f"The name of prototype {index} must be a string, got {type(name).__name__}.")
        if len(name) > MAX_NAME_LENGTH:
            raise InvalidArgumentError(
                f"The name of prototype {index} must have at most {MAX_NAME_LENGTH} characters, got {len(name)}."
            )


def _copy_model(model: SideModel) -> SideModel:
    """Copy the head and the metadata, which edits modify. The other attributes are shared."""
    result = SideModel(
        copy.deepcopy(model.head).cpu(), copy.deepcopy(model.metadata), model.graphs, model.patches, model.detector
    )
    result.backbone = model.backbone
    result.backbone_arrays = model.backbone_arrays
    result.samples = model.samples
    result.training_set = model.training_set
    result.held_out = model.held_out
    return result.eval()


def _merge_names(existing_names: dict[int, str], new_names: dict[int, str]) -> dict[int, str]:
    """Collapse whitespace, drop empty names, and sort by index, because the order is part of the fingerprint."""
    merged = existing_names | {int(index): " ".join(name.split()) for index, name in new_names.items()}
    return {index: name for index, name in sorted(merged.items()) if name}


def _disable_prototypes(model: SideModel, prototypes: list[int]) -> Tensor:
    """Zero these columns of the scores sheet, and return the indices of the classes that used them."""
    metadata = model.metadata
    sheet = model.head.sheet.data
    affected_classes = sheet[:, prototypes].any(1).nonzero()[:, 0]
    sheet[:, prototypes] = 0
    empty_labels = [label for label, weights in zip(metadata.labels, sheet, strict=True) if not weights.any()]
    if empty_labels:
        raise InvalidArgumentError(
            f"`off=` leaves {', '.join(map(repr, empty_labels[:_MAX_LISTED_LABEL_COUNT]))} with no prototype, and "
            "therefore with a constant score. Keep one prototype; or, if all are faulty, correct the images and train "
            "again."
        )
    metadata.switched_off = tuple(sorted({*metadata.switched_off, *prototypes}))
    return affected_classes


def _compute_refit_activations(model: SideModel, dataset: DatasetSource) -> Activations:
    labels = model.metadata.labels
    images = load_dataset(dataset, model.metadata.recipe.seed, labels, model.metadata.get_preprocessing().bit_depth)
    if missing_labels := [label for label in labels if label not in images.labels]:
        raise DatasetError(
            "`data=` must have images of every class, and has none of "
            f"{', '.join(missing_labels[:_MAX_LISTED_LABEL_COUNT])}."
        )
    # The validation split of `dataset` is not used as held-out data: training may have split these images differently.
    return compute_image_activations(model, images, select_refit_indices(images))


def _refit_classes(model: SideModel, class_indices: Tensor, activations: Activations) -> None:
    """Refit the nonzero weights of these classes with the fine-tuning loss. Other classes are unchanged."""
    if not len(class_indices):
        return
    head = model.head
    targets = torch.from_numpy(activations.classes)
    values = torch.from_numpy(activations.values).float()
    fixed_logits = head.compute_logits(values)
    weights = head.sheet[class_indices].clone().requires_grad_()
    is_used = weights > 0
    optimizer = torch.optim.Adam([weights], _REFIT_LEARNING_RATE)
    for _ in range(_REFIT_STEP_COUNT):
        optimizer.zero_grad()
        with torch.enable_grad():
            refitted_logits = values @ torch.where(is_used, weights.relu(), 0).T + head.bias
            logits = fixed_logits.index_copy(1, class_indices, refitted_logits)
            compute_sheet_loss(logits, targets, FINE_TUNING, model.metadata.recipe).backward()
        optimizer.step()
        clamp_strongest_weights(weights)
    head.sheet.data[class_indices] = weights.detach().relu()


def _update_validation_results(model: SideModel, precision: float | None) -> None:
    """Recompute the thresholds and the recorded accuracies from the held-out activations, if there are any."""
    metadata = model.metadata
    accuracy = None
    if model.held_out is not None:
        classes = model.held_out.classes
        logits = model.held_out.logits(model.head)
        accuracy = float((logits.argmax(1) == classes).mean()) if metadata.has_true_labels else None
        if precision is None:
            metadata.thresholds = compute_default_thresholds(logits)
        else:
            metadata.thresholds = compute_precision_thresholds(logits, classes, precision, model.held_out.is_unknown)
    # The accuracy is known only for the numeric precision in which the activations were computed.
    metadata.checked = {
        hardware: replace(choice, accuracy=accuracy if choice.precision == metadata.report.features else None)
        for hardware, choice in metadata.checked.items()
    }


def _check_no_training_overlap(held_out: Activations, training_set: Activations) -> None:
    """Reject training images: the model is overconfident on them, so they would overstate the precision."""
    _, relative_distances = held_out.find_nearest(torch.from_numpy(training_set.values))
    # Images that activate very few prototypes have equal activations by chance.
    is_distinctive = np.count_nonzero(held_out.values, axis=1) >= _MIN_DISTINCTIVE_PROTOTYPE_COUNT
    duplicate_count = int((is_distinctive & (relative_distances < _MAX_RELATIVE_DUPLICATE_DISTANCE)).sum())
    if duplicate_count > _MAX_DUPLICATE_FRACTION * len(held_out.values):
        raise DatasetError(
            f"At least {duplicate_count} of the {len(held_out.values)} images in `held_out=` were trained on. "
            "Pass images that were not used in training."
        )
