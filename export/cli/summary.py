"""What a model directory reports: a table for the console and the model page, and the contents of report.json."""

import math
from dataclasses import asdict
from typing import Any

from export.models.report import ConversionReport, Proportion, TrainingReport
from export.models.side_model import SideModel
from sdk.methods.side.evidence import format_prototype_title
from sdk.models.card import Card

_ACCURACY_KEYS = ("accuracy", "accuracy_interval", "dense_average", "dense_maximum", "exported_accuracy")


def summarize_model(model: SideModel, card: Card, max_list_length: int) -> dict[str, str]:
    """Return the table's rows by title, with at most `max_list_length` classes and as many images."""
    metadata = model.metadata
    report = metadata.report
    is_used = model.head.sheet > 0
    summary = {"Backbone": f"{metadata.backbone.name or 'your own'}, exported in {card.precision}"}
    if report.backbone_choice:
        summary["Automatic choice"] = report.backbone_choice
    summary["Images"] = f"{report.training_images} trained on, {report.validation_images} held out"
    summary |= _summarize_conversion(report.conversion) if report.conversion else _summarize_accuracy(report)
    summary["Prototypes"] = f"{is_used.any(0).sum()}, {is_used.sum() / len(card.labels):.1f} a class"
    summary |= _summarize_thresholds(model)
    if metadata.switched_off:
        titles = (format_prototype_title(index, metadata.names.get(index)) for index in metadata.switched_off)
        summary["Switched off"] = ", ".join(titles)
    if report.unreadable:
        summary["Unreadable images, in report.json"] = str(len(report.unreadable))
    summary |= _list_classes(report, max_list_length)
    if report.conversion:
        summary |= _list_disagreements(report.conversion, max_list_length)
    return summary


def build_report_document(report: TrainingReport, card: Card) -> dict[str, object]:
    """Return the contents of report.json. For a converted model, it names no agreement an accuracy."""
    document: dict[str, Any] = asdict(report) | {"precision": card.precision, "exported_accuracy": card.accuracy}
    conversion = document.pop("conversion")
    if conversion is None:
        return document
    class_agreements = document.pop("recalls")
    retained = {key: value for key, value in document.items() if key not in _ACCURACY_KEYS}
    return retained | {"class_agreements": class_agreements} | conversion


def _format_proportion(proportion: Proportion) -> str:
    if proportion.value is None:
        return "unknown: no held-out image"
    sample = f"{proportion.image_count} image(s)"
    if proportion.group_count < proportion.image_count:
        sample += f" in {proportion.group_count} group(s)"
    return f"{proportion.value:.1%} (95% interval: {proportion.lower:.1%} to {proportion.upper:.1%}; {sample})"


def _summarize_accuracy(report: TrainingReport) -> dict[str, str]:
    interval = report.accuracy_interval
    title = "Images with all labels correct" if report.average_precisions else "SIDE accuracy, as trained"
    summary = {title: _format_proportion(interval) if interval else f"{report.accuracy:.1%}"}
    if report.mean_average_precision is not None:
        summary["Mean average precision (mAP)"] = f"{report.mean_average_precision:.1%}"
    if report.dense_average is not None:
        summary["Dense head, average-pooled"] = f"{report.dense_average:.1%}"
        summary["Dense head, max-pooled"] = f"{report.dense_maximum:.1%}"
    return summary


def _summarize_conversion(conversion: ConversionReport) -> dict[str, str]:
    summary = {"Agreement, as converted": _format_proportion(conversion.agreement)}
    if conversion.agreement_where_correct:
        summary["Where the original is correct"] = _format_proportion(conversion.agreement_where_correct)
    summary["Accuracy"] = "not measured, because the original may have been trained on these images"
    if conversion.dropped_labels:
        summary["Dropped classes, in report.json"] = str(len(conversion.dropped_labels))
    return summary


def _summarize_thresholds(model: SideModel) -> dict[str, str]:
    thresholds = model.metadata.thresholds
    if values := thresholds.label_thresholds:
        return {"Thresholds of the labels": f"{min(values):.2f} to {max(values):.2f}"}
    if not model.held_out:
        return {}
    logits = model.held_out.logits(model.head)
    is_decided = thresholds.is_decided(logits)
    if model.held_out.is_unknown is not None:
        is_decided &= ~model.held_out.is_unknown
    is_correct = logits.argmax(1) == model.held_out.classes
    outcome = "are correct" if model.metadata.has_true_labels else "agree"
    counts = (
        f"{is_correct.sum()} {outcome}; {is_decided.sum()} decided, of which {is_correct[is_decided].sum()} {outcome}"
    )
    settings = f"{thresholds.threshold:.2f} and {thresholds.margin:.2f}"
    if thresholds.precision:
        settings += f", for a precision of {100 * thresholds.precision:g}%"
    return {f"Now, of {len(is_correct)} held-out images": counts, "Threshold and margin": settings}


def _list_classes(report: TrainingReport, max_count: int) -> dict[str, str]:
    """List the classes from the lowest recall, with those that were not measured first."""
    title = "Agreement on" if report.conversion else "Recall of"
    recalls = sorted(report.recalls.items(), key=lambda item: -math.inf if item[1].value is None else item[1].value)
    rows = {f"{title} {label}": _format_proportion(recall) for label, recall in recalls[:max_count]}
    if len(recalls) > max_count:
        rows["Other classes, in report.json"] = str(len(recalls) - max_count)
    return rows


def _list_disagreements(conversion: ConversionReport, max_count: int) -> dict[str, str]:
    rows = {}
    for item in conversion.disagreements[:max_count]:
        label = f", labeled {item.label}" if item.label else ""
        split = "held out" if item.is_held_out else "trained on"
        rows[f"Differs on {item.image}"] = f"{item.original} became {item.converted}{label} ({split})"
    if len(conversion.disagreements) > max_count:
        rows["Other differences, in report.json"] = str(len(conversion.disagreements) - max_count)
    return rows
