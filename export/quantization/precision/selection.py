"""Selecting the fastest precision that preserves predictions and explanations on held-out images."""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from export.graph.image_input import IMAGE_NAME
from export.quantization.precision.samples import CalibrationSamples
from export.quantization.ranges import MASKED_IMAGE_INTERVAL, mask_random_blocks
from sdk.evaluation.agreement import TOLERANCES, Prediction, compare_predictions, generate_predictions
from sdk.explainer import Explainer
from sdk.imaging.decoding import read_image
from sdk.models.card import Card, Precision
from sdk.runtimes.onnxruntime.session import create_cpu_session
from sdk.runtimes.selection import list_precisions_by_speed

logger = logging.getLogger("sidelight")

_MIN_SPEEDUP = 1.15
_TIMING_RUN_COUNT = 8
_MASKED_IMAGE_MIN_EDGE_LENGTH = 448
_MAX_ACCURACY_LOSS = 0.01
_ONE_SIDED_95_PERCENT_Z_SCORE = 1.65


@dataclass(frozen=True)
class PrecisionChoice:
    """The result of selecting a precision. Checkpoints store the field names as JSON keys.

    Attributes:
        precision: The selected precision.
        accuracy: Its accuracy on the held-out images, from 0 to 1, or None if their labels are unknown.
        reason: A clause for the log that says why it was selected.
    """

    precision: Precision
    accuracy: float | None
    reason: str


def select_precision(
    serialize_model: Callable[[Precision], bytes], card: Card, requested: Precision | None, samples: CalibrationSamples
) -> PrecisionChoice:
    """Compare precisions with fp32, fastest first, and return the first that passes.

    Args:
        serialize_model: Returns the contents of the model file at a precision.
        card: The model's card, with the hardware that it will run on.
        requested: The only precision to check. It is selected even if it fails, with a warning.
        samples: The images to compare on.
    """
    reference_model = serialize_model("fp32")
    reference = _predict_held_out(reference_model, card, samples)
    rejections = []
    for precision in [requested] if requested else list_precisions_by_speed(card.hardware):
        if precision == "fp32":
            break
        model = serialize_model(precision)
        if not requested and card.hardware == "cpu" and not is_faster(model, reference_model, card.preprocessing.size):
            rejections.append(f"{precision} is no faster here")
            continue
        predictions = _predict_held_out(model, card, samples)
        accuracy = _compute_accuracy(predictions, samples.truth)
        agreement = compare_predictions(zip(predictions, reference, strict=True))
        violations = agreement.list_violations(TOLERANCES[precision])
        violations += _list_accuracy_violations(predictions, reference, samples.truth)
        if not violations:
            reason = f"on {len(samples.held_out)} held-out images it matches fp32 ({agreement})"
            return PrecisionChoice(precision, accuracy, "; ".join([*rejections, reason]))
        rejection = f"{precision} fails the check against fp32 ({'; '.join(violations)})"
        if requested:
            logger.warning("Warning: %s.", rejection)
            return PrecisionChoice(precision, accuracy, f"it was asked for, though {rejection}")
        rejections.append(rejection)
    reason = "; ".join(rejections) or "it was asked for"
    return PrecisionChoice("fp32", _compute_accuracy(reference, samples.truth), reason)


def is_faster(candidate: bytes, reference: bytes, size: tuple[int, int]) -> bool:
    """Return whether one serialized model is clearly faster than another on this CPU, for an image of `size`.

    int8 is not faster for a network that has many layers that stay in floating point.
    """
    sessions = [create_cpu_session(candidate), create_cpu_session(reference)]
    feed = {IMAGE_NAME: np.zeros((1, *size, 3), np.uint8)}
    min_seconds = [math.inf, math.inf]
    for _ in range(_TIMING_RUN_COUNT):
        for index, session in enumerate(sessions):
            start_time = time.perf_counter()
            session.run(None, feed)
            min_seconds[index] = min(min_seconds[index], time.perf_counter() - start_time)
    candidate_seconds, reference_seconds = min_seconds
    return candidate_seconds * _MIN_SPEEDUP < reference_seconds


def _predict_held_out(model: bytes, card: Card, samples: CalibrationSamples) -> list[Prediction]:
    """Return the predictions for the held-out images, followed for a plain classifier by some for masked copies."""
    images = list(samples.held_out)
    if not card.side:  # EEAC's explanations are computed from scores on partly masked images.
        rng = np.random.default_rng(0)
        for image in samples.held_out[::MASKED_IMAGE_INTERVAL]:
            pixels = read_image(image, "rgb", _MASKED_IMAGE_MIN_EDGE_LENGTH, card.preprocessing.bit_depth).pixels
            images.append(mask_random_blocks(pixels, rng))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        path.write_bytes(model)
        return list(generate_predictions(Explainer(path, device="cpu"), images))


def _compare_labels(predictions: list[Prediction], true_labels: Sequence[str]) -> NDArray[np.bool_]:
    """Return whether each unmasked image's prediction is correct."""
    return np.array([prediction["label"] == label for prediction, label in zip(predictions, true_labels, strict=False)])


def _compute_accuracy(predictions: list[Prediction], true_labels: Sequence[str] | None) -> float | None:
    return float(_compare_labels(predictions, true_labels).mean()) if true_labels else None


def _list_accuracy_violations(
    predictions: list[Prediction], reference: list[Prediction], true_labels: Sequence[str] | None
) -> list[str]:
    """Report a loss of accuracy that exceeds the limit by more than the noise of the images that changed either way."""
    if not true_labels:
        return []
    losses = _compare_labels(reference, true_labels).astype(int) - _compare_labels(predictions, true_labels)
    noise = _ONE_SIDED_95_PERCENT_Z_SCORE * math.sqrt(np.count_nonzero(losses))
    if losses.sum() <= _MAX_ACCURACY_LOSS * len(losses) + noise:
        return []
    return [f"accuracy falls by {100 * losses.mean():.1f} points"]
