"""Conversion from a trained classifier and images to a SIDE model that agrees with it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from export.conversion.images import assign_predicted_classes, index_images
from export.conversion.teacher import load_teacher
from export.data.checking import check_images
from export.models.recipe import Recipe
from export.models.report import ConversionReport, Disagreement
from export.models.side_model import SideModel
from export.training.activations import compute_activations
from export.training.exported_backbone import export_backbone
from export.training.features import TrainingFeatures
from export.training.fitting import open_work_directory, separate_near_duplicates, train_model
from export.training.intervals import estimate_proportion
from sdk.core.files import PathLike
from sdk.errors import InvalidArgumentError
from sdk.models.card import Hardware


def convert_classifier(
    model: object,
    images: PathLike,
    recipe: Recipe | None = None,
    *,
    weights: PathLike | None = None,
    drop_missing_classes: bool = False,
    hardware: Hardware | None = None,
    int8: bool = True,
    work: PathLike | None = None,
) -> SideModel:
    """Replace a classifier's pooling and last layers with a SIDE head that is distilled from its scores.

    The result has the classifier's labels, its preprocessing and its frozen feature extractor.
    `metadata.report.conversion` states how often the two agree, and lists the images on which they differ.

    Args:
        model: A timm or Hugging Face name, "torchvision:NAME" or a PyTorch module, which is not modified. Wrap it in
            `sdk.Classifier` to give the labels and preprocessing that it does not state.
        images: A directory of images at any depth, or a manifest. Labels are optional, and are never trained on.
        recipe: The settings of the head and its training.
        weights: A `.pth` or `.safetensors` file for the timm or torchvision architecture that `model` names.
        drop_missing_classes: Whether to remove the classes that the classifier predicts for fewer than two images.
        hardware: As in `fit`.
        int8: As in `fit`.
        work: As in `fit`.

    Returns:
        The model, on the CPU and in evaluation mode.

    Raises:
        InvalidArgumentError: The classifier's description is incomplete, or its classes are not mutually exclusive.
        ModelError: The classifier cannot be loaded or exported, or has no feature map.
        DatasetError: `images` has too few images of a class.
        OutputError: Another process is using `work`, or its disk is too small.
    """
    recipe = recipe or Recipe()
    if recipe.finetune:
        raise InvalidArgumentError("`finetune=True` does not apply to conversion, which keeps the backbone's weights.")
    teacher = load_teacher(model, weights)
    card = teacher.runtime.card
    with open_work_directory(work) as work_directory:
        dataset, true_labels = index_images(Path(images), card.labels)
        dataset = check_images(dataset, card.preprocessing.bit_depth)
        logits = teacher.compute_logits(dataset)
        dataset = assign_predicted_classes(dataset, card, logits, drop_missing_classes, recipe.seed)
        preprocessing = replace(card.preprocessing, bit_depth=dataset.bit_depth)
        exported = export_backbone(teacher.backbone, preprocessing, dataset, hardware, int8)
        features = separate_near_duplicates(exported.extract_features(dataset, work_directory), recipe.seed)
        side_model = train_model(exported, features, recipe)
        original_labels = [card.labels[index] for index in logits.argmax(1)]
        conversion = _compare_models(side_model, features, card.labels, original_labels, true_labels)
    side_model.metadata.report = replace(side_model.metadata.report, conversion=conversion)
    side_model.set_backbone(teacher.backbone, store_weights=False)
    return side_model.eval()


def _compare_models(
    model: SideModel,
    features: TrainingFeatures,
    all_labels: Sequence[str],
    original_labels: Sequence[str],
    true_labels: Sequence[str | None],
) -> ConversionReport:
    """Compare `model` with the original classifier's prediction for each image."""
    images = features.images
    indices = np.concatenate([images.validation_indices, images.train_indices])
    activations = compute_activations(model.head, features.cache, features.find_entries(indices))
    converted_labels = [images.labels[index] for index in model.head.compute_logits(activations).argmax(1).tolist()]
    is_equal = np.zeros(len(original_labels), bool)
    disagreements = []
    for index, converted in zip(indices.tolist(), converted_labels, strict=True):
        original = original_labels[index]
        is_equal[index] = converted == original
        if converted != original:
            is_held_out = bool(images.is_validation[index])
            disagreements.append(
                Disagreement(images.get_name(index), original, converted, true_labels[index], is_held_out)
            )
    groups = images.get_groups()
    held_out = images.validation_indices
    correct = [index for index in held_out.tolist() if true_labels[index] == original_labels[index]]
    return ConversionReport(
        agreement=estimate_proportion(is_equal[held_out], groups[held_out]),
        agreement_where_correct=estimate_proportion(is_equal[correct], groups[correct]) if correct else None,
        disagreements=tuple(disagreements),
        dropped_labels=tuple(sorted(set(all_labels) - set(images.labels))),
    )
