"""The rule for the status "decided": the top score exceeds a threshold, and no other that does is within a margin.

A threshold alone is not sufficient: lowering it converts "decided" to "several" as fast as it converts "none" to
"decided". Both values are quantiles over held-out images, of the top logit and of its lead over the second logit.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, expit, logit

from sdk.errors import DatasetError, InvalidArgumentError

CONFIDENCE = 0.95
REJECTION_FRACTIONS = (0.015, 0.06, 0.12, 0.18, 0.25, 0.33, 0.42, 0.52, 0.64, 0.78)
"""Candidate fractions of held-out images that the threshold and the margin each reject. The first is the default."""

_SIGNIFICANCE = (1 - CONFIDENCE) / len(REJECTION_FRACTIONS)  # per candidate, with the Bonferroni correction
_PAPER_THRESHOLD = 0.5  # also the minimum, so that a decided prediction never has a score under 50%
_MAX_DEFAULT_MARGIN = 1.0
_LOGIT_TOLERANCE = 1e-3  # the comparisons are strict, and the image at the quantile must pass them
_SCORE_EPSILON = 1e-9
_MAX_BIAS_SHIFT = 3.5  # With the default bias of -4, a class that has no evidence stays under the threshold.
_BIAS_SHIFTS = np.linspace(-2, 2, 41)
# Soft counts and a small penalty on the shift keep a few images from determining it.
_SOFT_COUNT_SLOPE = 2
_BIAS_SHIFT_PENALTY = 0.2
_LABEL_THRESHOLD_LOGITS = np.array(sorted(np.arange(-8, 9) / 4, key=abs))  # the first wins a tie
_MIN_LABEL_IMAGE_COUNT = 5


@dataclass(frozen=True)
class Thresholds:
    """The parameters of the rule.

    Attributes:
        threshold: The score in (0, 1) above which a class is activated.
        margin: The maximum distance of an activated class's logit from the top logit. None means no limit.
        precision: The precision for which these values were selected, if one was requested.
        label_thresholds: For a multi-label model, each label's threshold, which replaces `threshold` and `margin`.
    """

    threshold: float = _PAPER_THRESHOLD
    margin: float | None = None
    precision: float | None = None
    label_thresholds: tuple[float, ...] | None = None

    def find_labels(self, logits: NDArray) -> NDArray[np.bool_]:
        """Return a mask of the `logits` [images, labels] of a multi-label model that exceed their thresholds."""
        return logits > logit(self.label_thresholds)

    def is_decided(self, logits: NDArray) -> NDArray[np.bool_]:
        """Return a mask [images] of the rows of `logits` [images, classes] that activate exactly one class.

        For a multi-label model, they activate one label or more.
        """
        if self.label_thresholds is not None:
            return self.find_labels(logits).max(1)
        first, second = _find_top_two_logits(logits)
        threshold_logit = logit(self.threshold)
        margin = math.inf if self.margin is None else self.margin
        is_second_inactive = (first - second > margin) | (second <= threshold_logit)
        return (first > threshold_logit) & is_second_inactive


@dataclass(frozen=True)
class _Candidate:
    thresholds: Thresholds
    decided_count: int
    correct_count: int

    @property
    def precision_lower_bound(self) -> float:
        """The one-sided Clopper–Pearson bound."""
        if not self.correct_count:
            return 0.0
        return float(betaincinv(self.correct_count, self.decided_count - self.correct_count + 1, _SIGNIFICANCE))


def compute_quantile_thresholds(logits: NDArray, rejection_fraction: float) -> Thresholds:
    """Compute a threshold and a margin that each reject `rejection_fraction` of new images.

    A new image falls below the kth smallest of n held-out images with probability k / (n + 1).

    Args:
        logits: [images, classes], of held-out images.
        rejection_fraction: A fraction in (0, 1).
    """
    first, second = _find_top_two_logits(logits)
    position = rejection_fraction * (len(logits) + 1)
    rank = max(int(position) - 1, 0)
    threshold = expit(np.sort(first)[rank] - _LOGIT_TOLERANCE).clip(_PAPER_THRESHOLD, 1 - _SCORE_EPSILON)
    # With too few images for that fraction, the margin is interpolated between 0 and the smallest lead.
    margin = float(np.sort(first - second)[rank]) * min(position, 1) - _LOGIT_TOLERANCE
    return Thresholds(float(threshold), max(margin, 0.0))


def compute_default_thresholds(logits: NDArray) -> Thresholds:
    """Return the paper's threshold of 0.5, with a margin that rejects few held-out `logits` [images, classes]."""
    quantiles = compute_quantile_thresholds(logits, REJECTION_FRACTIONS[0])
    return Thresholds(_PAPER_THRESHOLD, min(quantiles.margin or 0.0, _MAX_DEFAULT_MARGIN))


def compute_label_thresholds(logits: NDArray, label_matrix: NDArray[np.bool_]) -> Thresholds:
    """Select each label's threshold for the best F1 score. A label with too few held-out images keeps 0.5.

    Args:
        logits: [images, labels], of held-out images.
        label_matrix: bool [images, labels], their true labels.
    """
    positive_counts = label_matrix.sum(0)
    f1_scores = []
    for threshold_logit in _LABEL_THRESHOLD_LOGITS:
        is_activated = logits > threshold_logit
        f1_scores.append(
            2 * (is_activated & label_matrix).sum(0) / np.maximum(is_activated.sum(0) + positive_counts, 1)
        )
    best_thresholds = expit(_LABEL_THRESHOLD_LOGITS[np.argmax(f1_scores, axis=0)])
    thresholds = np.where(positive_counts >= _MIN_LABEL_IMAGE_COUNT, best_thresholds, _PAPER_THRESHOLD)
    return Thresholds(label_thresholds=tuple(thresholds.tolist()))


def compute_bias_shift(logits: NDArray) -> float:
    """Compute the change of the bias that calibrates held-out `logits` [images, classes]. No ranking changes.

    It gives the most images exactly one score over 0.5, on the condition that nearly all have at least one.
    """
    first, second = _find_top_two_logits(logits)
    shifts = _BIAS_SHIFTS[:, None]
    soft_counts = (expit(_SOFT_COUNT_SLOPE * (first + shifts)) * expit(-_SOFT_COUNT_SLOPE * (second + shifts))).sum(1)
    best_shift = _BIAS_SHIFTS[(soft_counts - _BIAS_SHIFT_PENALTY * _BIAS_SHIFTS**2).argmax()]
    min_shift = _LOGIT_TOLERANCE - np.quantile(first, REJECTION_FRACTIONS[0], method="lower")
    return float(max(best_shift, min(min_shift, _MAX_BIAS_SHIFT)))


def compute_precision_thresholds(
    logits: NDArray, classes: NDArray, precision: float, is_unknown: NDArray[np.bool_] | None = None
) -> Thresholds:
    """Select the thresholds that decide the most images while reaching `precision` with 95% confidence.

    Args:
        logits: [images, classes], of held-out images.
        classes: [images], the true class indices.
        precision: The required fraction of decided predictions that are correct, in (0, 1).
        is_unknown: bool [images], true for the images that novelty rejects with any thresholds.

    Raises:
        InvalidArgumentError: `precision` is out of range.
        DatasetError: There are too few images, or too many errors on them, to establish `precision`.
    """
    if not 0 < precision < 1:
        raise InvalidArgumentError(f"precision must be a fraction between 0 and 1, such as 0.95, got {precision}.")
    min_image_count = math.ceil(math.log(_SIGNIFICANCE) / math.log(precision))
    if len(logits) < min_image_count:
        raise DatasetError(
            f"{len(logits)} held-out images cannot show a precision of {100 * precision:g}%: that takes "
            f"{min_image_count} even if all are correct. Pass more labeled images that were not used in training as "
            "`held_out=`, or lower `precision=`."
        )
    candidates = _evaluate_candidates(
        logits, classes, np.zeros(len(logits), bool) if is_unknown is None else is_unknown
    )
    accepted = [candidate for candidate in candidates if candidate.precision_lower_bound >= precision]
    if accepted:
        best = max(accepted, key=lambda candidate: candidate.decided_count)
        return replace(best.thresholds, precision=float(precision))

    best = max(candidates, key=lambda candidate: candidate.precision_lower_bound)
    if any(candidate.correct_count > precision * candidate.decided_count for candidate in candidates):
        advice = "Pass more images as `held_out=`"
    else:
        advice = "The model needs to be more accurate"
    raise DatasetError(
        f"{len(logits)} held-out images do not support a precision of {100 * precision:g}%. At best "
        f"{best.correct_count} of {best.decided_count} decided predictions are correct, which shows only "
        f"{math.floor(1000 * best.precision_lower_bound) / 10}%. {advice}; or request that precision."
    )


def _evaluate_candidates(logits: NDArray, classes: NDArray, is_unknown: NDArray[np.bool_]) -> list[_Candidate]:
    is_correct = logits.argmax(1) == classes
    stricter_thresholds = [compute_quantile_thresholds(logits, fraction) for fraction in REJECTION_FRACTIONS[1:]]
    candidates = []
    for thresholds in [compute_default_thresholds(logits), *stricter_thresholds]:
        is_decided = thresholds.is_decided(logits) & ~is_unknown
        candidates.append(_Candidate(thresholds, int(is_decided.sum()), int(is_correct[is_decided].sum())))
    return candidates


def _find_top_two_logits(logits: NDArray) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    second, first = np.partition(logits.astype(np.float64), -2, axis=1)[:, -2:].T
    return first, second
