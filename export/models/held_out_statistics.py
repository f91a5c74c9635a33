"""Summarizing the held-out images for the card, as the reference of `sdk.DriftMonitor`."""

import numpy as np
from numpy.typing import NDArray

from export.models.thresholds import Thresholds
from sdk.models.card import SideCard
from sdk.models.held_out import (
    HeldOutStatistics,
    SignalStatistics,
    compute_evidence_fractions,
    compute_profile_distance,
)

_DECIMAL_COUNT = 4  # keeps the card small


def compute_held_out_statistics(
    side: SideCard, activations: NDArray, is_unknown: NDArray[np.bool_], novelty_image_count: int
) -> HeldOutStatistics:
    """Compute the distribution of each drift signal, overall and by predicted class.

    Args:
        side: The scores sheet and the thresholds.
        activations: [images, prototypes], of the held-out images.
        is_unknown: bool [images].
        novelty_image_count: The number of images that define the scale of novelty, on which it is uniform.
    """
    rows = [([index for index, _ in row], np.array([weight for _, weight in row])) for row in side.sheet]
    totals = np.stack([activations[:, prototypes] @ weights for prototypes, weights in rows], axis=1)
    predicted = totals.argmax(1)
    thresholds = Thresholds(side.threshold, side.margin, label_thresholds=side.label_thresholds)
    is_decided = thresholds.is_decided(totals + side.bias) & ~is_unknown

    profiles = []
    distances = np.zeros(len(activations))
    for class_index, (prototypes, weights) in enumerate(rows):
        is_member = predicted == class_index
        fractions = compute_evidence_fractions(activations[is_member][:, prototypes] * weights)
        # The weights count as one more image, so that a class with no image has a profile.
        total = fractions.sum(0) + compute_evidence_fractions(weights)
        profiles.append(_round_values(compute_evidence_fractions(total)))
        # A new image is not part of the profile that it is compared with, so a held-out image must not be either.
        distances[is_member] = compute_profile_distance(fractions, compute_evidence_fractions(total - fractions))

    class_counts = np.bincount(predicted, minlength=len(rows))

    def summarize_signal(values: NDArray) -> SignalStatistics:
        class_sums = np.bincount(predicted, values, len(rows))
        class_means = np.where(class_counts > 0, class_sums / np.maximum(class_counts, 1), values.mean())
        mean, variance = _round_values(np.array([values.mean(), values.var()]))
        return SignalStatistics(len(values), mean, variance, _round_values(class_means))

    return HeldOutStatistics(
        class_counts=tuple(class_counts.tolist()),
        profiles=tuple(profiles),
        signals={
            "novelty": SignalStatistics(novelty_image_count, mean=1 / 2, variance=1 / 12, class_means=None),
            "unknown": summarize_signal(is_unknown),
            "undecided": summarize_signal(~is_decided),
            "evidence": summarize_signal(totals.max(1)),
            "prototype_use": summarize_signal(distances),
        },
    )


def _round_values(values: NDArray) -> tuple[float, ...]:
    return tuple(values.round(_DECIMAL_COUNT).tolist())
