"""Measures a trained head on the validation images."""

import logging
from dataclasses import replace

import numpy as np

from export.models.activations import Activations
from export.models.heads.base import SideHead
from export.models.report import TrainingReport
from export.models.thresholds import Thresholds
from export.training.dense_baseline import compute_dense_accuracy
from export.training.features import TrainingFeatures
from export.training.intervals import estimate_proportion
from sdk.evaluation.average_precision import compute_average_precisions, compute_mean_average_precision

logger = logging.getLogger("sidelight")


def create_report(
    head: SideHead, features: TrainingFeatures, held_out: Activations, thresholds: Thresholds
) -> TrainingReport:
    """Create the report of `head`, whose activations on the validation images of `features` are `held_out`."""
    images = features.images
    groups = images.get_groups()[images.validation_indices]
    logits = held_out.logits(head)
    if images.label_matrix is None:
        class_indices = np.arange(len(images.labels))
        is_true = held_out.classes[:, None] == class_indices
        is_predicted = logits.argmax(1)[:, None] == class_indices
    else:
        is_true = images.label_matrix[images.validation_indices]
        is_predicted = thresholds.find_labels(logits)
    is_correct = (is_predicted == is_true).min(1)
    recalls = {
        label: estimate_proportion(is_recalled[is_member], groups[is_member])
        for label, is_recalled, is_member in zip(images.labels, is_predicted.T, is_true.T, strict=True)
    }
    has_dense_baseline = images.teacher_logits is None and images.label_matrix is None
    dense_average, dense_maximum = _measure_dense_heads(features) if has_dense_baseline else (None, None)
    report = TrainingReport(
        training_images=len(images.train_indices),
        validation_images=len(images.validation_indices),
        accuracy=float(is_correct.mean()),
        dense_average=dense_average,
        dense_maximum=dense_maximum,
        features=features.extractor.precision,
        unreadable=images.error_messages,
        accuracy_interval=estimate_proportion(is_correct, groups),
        recalls=recalls,
    )
    if images.label_matrix is None:
        return report
    return replace(
        report,
        mean_average_precision=compute_mean_average_precision(logits, is_true),
        average_precisions=dict(zip(images.labels, compute_average_precisions(logits, is_true), strict=True)),
    )


def _measure_dense_heads(features: TrainingFeatures) -> tuple[float, float]:
    logger.info("Fitting dense heads to compare with.")
    train_entries = features.find_entries(features.images.train_indices)
    validation_entries = features.find_entries(features.images.validation_indices)
    splits = (features.cache, train_entries, validation_entries, validation_entries)
    return compute_dense_accuracy(*splits, "average"), compute_dense_accuracy(*splits, "max")
