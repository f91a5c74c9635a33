"""The benchmarks' own arithmetic, which quick mode runs but does not check."""

import itertools

import numpy as np

from benchmarks.baselines.shapley import compute_exact_values, enumerate_coalitions, estimate_paired_kernel_shap
from benchmarks.quality.faithfulness import STEP_COUNT, rank_pixels


def test_compute_exact_values_matches_mean_over_permutations():
    scores = np.random.default_rng(0).random(2**5)
    permutations = np.array(list(itertools.permutations(range(5))))
    prefix_scores = scores[np.cumsum(2**permutations, 1)]
    contributions = np.diff(prefix_scores, prepend=scores[0])
    expected = np.take_along_axis(contributions, permutations.argsort(1), 1).mean(0)
    np.testing.assert_allclose(compute_exact_values(scores), expected)


def test_estimate_paired_kernel_shap_converges_to_exact_values():
    weights = np.random.default_rng(0).normal(size=8)

    def compute_scores(coalitions):
        return np.tanh(coalitions @ weights)

    expected = compute_exact_values(compute_scores(enumerate_coalitions(8)))
    np.testing.assert_allclose(estimate_paired_kernel_shap(compute_scores, 8, 50_000, seed=0), expected, atol=0.005)


def test_rank_pixels_makes_equal_steps_and_breaks_ties_by_distance():
    heatmap = np.zeros((32, 32), np.float32)
    heatmap[18:22, 18:22] = 1
    steps = rank_pixels(heatmap)
    assert np.bincount(steps.ravel()).tolist() == [heatmap.size // STEP_COUNT] * STEP_COUNT
    assert not steps[16:24, 16:24].any()
    assert steps[0, 0] > steps[12, 12]
