import numpy as np
import pytest
from scipy.stats import binomtest

from export.training.intervals import estimate_proportion


@pytest.mark.parametrize(("success_count", "image_count"), [(0, 1), (1, 1), (1, 2), (0, 9), (9, 9), (37, 50)])
def test_estimate_proportion_equals_exact_binomial_interval_without_groups(success_count, image_count):
    actual = estimate_proportion(np.arange(image_count) < success_count, np.arange(image_count))
    expected = binomtest(success_count, image_count).proportion_ci(0.95, "exact")
    assert (actual.lower, actual.upper) == pytest.approx(tuple(expected))


def test_estimate_proportion_covers_true_value_with_correlated_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(12), 20)
    grouped_count = 0
    ungrouped_count = 0
    for _ in range(300):
        is_success = rng.random(len(groups)) < rng.beta(0.8, 0.2, 12)[groups]  # the mean is 0.8
        grouped = estimate_proportion(is_success, groups)
        ungrouped = estimate_proportion(is_success, np.arange(len(groups)))
        grouped_count += grouped.lower <= 0.8 <= grouped.upper
        ungrouped_count += ungrouped.lower <= 0.8 <= ungrouped.upper
    assert grouped_count >= 0.93 * 300
    assert ungrouped_count < 0.7 * 300


def test_estimate_proportion_has_no_value_without_images():
    proportion = estimate_proportion(np.zeros(0, bool), np.zeros(0, int))
    assert (proportion.value, proportion.lower, proportion.upper) == (None, 0, 1)
