"""Confidence intervals of a proportion of images, some of which are related and so succeed or fail together.

This is Korn and Graubard's interval: Clopper–Pearson at the effective sample size p · (1 − p) / variance, where the
variance is estimated between groups. With one image in each group, it is the exact binomial interval.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, stdtrit

from export.models.report import Proportion

_TAIL_PROBABILITY = 0.025


def estimate_proportion(is_success: NDArray[np.bool_], groups: NDArray[np.intp]) -> Proportion:
    """Return the fraction of true elements of `is_success` [images], with its 95% interval.

    Args:
        is_success: The outcome of each image. It may be empty.
        groups: [images], equal for related images.
    """
    if not len(is_success):
        return Proportion(None, 0.0, 1.0, 0, 0)
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    value = float(is_success.mean())
    sample_size = _compute_effective_sample_size(value, np.bincount(group_indices, is_success), group_sizes)
    success_count = value * sample_size
    failure_count = (1 - value) * sample_size
    lower = betaincinv(success_count, failure_count + 1, _TAIL_PROBABILITY) if value > 0 else 0
    upper = betaincinv(success_count + 1, failure_count, 1 - _TAIL_PROBABILITY) if value < 1 else 1
    return Proportion(value, float(lower), float(upper), len(is_success), len(group_sizes))


def _compute_effective_sample_size(value: float, success_counts: NDArray, group_sizes: NDArray) -> float:
    image_count = group_sizes.sum()
    group_count = len(group_sizes)
    # The size if all images of a group always have one outcome. It applies when the data show no variance.
    min_size = image_count**2 / np.square(group_sizes).sum()
    if group_count == 1 or value in (0, 1):
        return min_size
    variance = np.square(success_counts - value * group_sizes).sum() / image_count**2 * group_count / (group_count - 1)
    # A variance from few groups is itself uncertain.
    correction = (stdtrit(image_count - 1, _TAIL_PROBABILITY) / stdtrit(group_count - 1, _TAIL_PROBABILITY)) ** 2
    min_variance = value * (1 - value) / image_count
    return max(min_size, correction * value * (1 - value) / max(variance, min_variance))
