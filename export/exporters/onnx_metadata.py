"""The labels and preprocessing that an ONNX file states in its metadata, as Ultralytics' exporter writes them."""

import ast
from collections.abc import Mapping

from sdk.errors import ModelError
from sdk.models.classifier import Classifier


def apply_onnx_metadata(classifier: Classifier, metadata: Mapping[str, str]) -> Classifier:
    """Return `classifier` with the fields that it leaves unset taken from its file's `metadata`.

    Raises:
        ModelError: The metadata states a task other than classification.
    """
    classifier = classifier.with_defaults(labels=_parse_labels(metadata.get("names", "")))
    # YOLOv5's files have `names` too, but no author, and use another normalization.
    if metadata.get("author") != "Ultralytics" or "task" not in metadata:
        return classifier
    if metadata["task"] != "classify":
        raise ModelError(
            f"{classifier.model} is an Ultralytics model for the task {metadata['task']!r}, not a classifier. "
            "Export a classification model, whose name ends in -cls."
        )
    match _parse_literal(metadata.get("imgsz", "")):
        case [int(height), int(width)]:
            classifier = classifier.with_defaults(size=(height, width))
    if classifier.size is None:
        return classifier
    height, width = classifier.size
    resize = height if height == width else "stretch"
    return classifier.with_defaults(resize=resize, interpolation="bilinear", mean=(0.0,), std=(1.0,), output="softmax")


def _parse_labels(text: str) -> list[str] | None:
    names = _parse_literal(text)
    if isinstance(names, list):
        return [str(name) for name in names]
    if not isinstance(names, dict):
        return None
    names_by_index = {str(index): str(name) for index, name in names.items()}  # In JSON, the keys are strings.
    indices = [str(index) for index in range(len(names))]
    return [names_by_index[index] for index in indices] if names_by_index.keys() == set(indices) else None


def _parse_literal(text: str) -> object:
    """Return the value of a Python literal, or None if `text` is not one: other tools use the same keys."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
