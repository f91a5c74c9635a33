import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import approx_fprime

import sdk
from sdk.kernels.permutations import compute_marginal_contributions, sample_permutations
from sdk.methods.eeac.concepts import ConceptMasks
from sdk.methods.eeac.estimators import shapley_values
from sdk.methods.eeac.estimators.coalitions import create_empty_and_full
from sdk.methods.eeac.estimators.gaussian_process import GaussianProcess
from sdk.methods.eeac.estimators.layout import ConceptLayout
from sdk.methods.eeac.estimators.monte_carlo import estimate_by_permutations
from tests.games import compute_exact_shapley_values, create_network_game, create_stripe_masks
from tests.surrogates import create_random_surrogate


@given(st.integers(1, 7), st.integers(0, 99))
def test_shapley_is_exact_when_budget_covers_all_coalitions(player_count, seed):
    table = np.random.default_rng(seed).random(2**player_count)

    def game(coalitions):
        return table[coalitions @ 2 ** np.arange(player_count)]

    result = sdk.shapley(game, create_stripe_masks(player_count), budget=128)
    np.testing.assert_allclose(result.values, compute_exact_shapley_values(game, player_count), atol=1e-12)
    assert (result.calls, result.errors.any(), result.baseline) == (2**player_count, False, table[0])


@settings(max_examples=15)
@given(st.integers(4, 40), st.integers(0, 60), st.integers(0, 99))
def test_shapley_is_efficient_and_respects_budget(player_count, extra_budget, seed):
    game = create_network_game(player_count, seed)
    budget = 2 * player_count + 2 + extra_budget
    evaluated = []

    def record_calls(coalitions):
        evaluated.extend(coalitions.tolist())
        return game(coalitions)

    result = sdk.shapley(record_calls, create_stripe_masks(player_count), budget, seed)
    assert result.values.sum() == pytest.approx(np.diff(game(create_empty_and_full(player_count)))[0], abs=1e-9)
    assert result.calls == len(evaluated) == len(set(map(tuple, evaluated))) <= budget


def test_shapley_is_accurate_and_intervals_cover_exact_values():
    errors = []
    covered = []
    for seed in range(10):
        game = create_network_game(10, seed)
        result = sdk.shapley(game, create_stripe_masks(10), 96, seed)
        exact = compute_exact_shapley_values(game, 10)
        errors.append(np.square(result.values - exact).sum() / np.square(exact).sum())
        covered += list(np.abs(result.values - exact) <= result.errors)
        assert result.errors.max() < 0.1 * np.abs(exact).max()
    assert np.median(errors) < 1e-3
    assert np.mean(covered) > 0.9


def test_shapley_is_determined_by_seed():
    first, repeated, other = (
        sdk.shapley(create_network_game(12, 0), 12, 64, seed).values for seed in (1, np.int64(1), 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("scale", [0, 1e-9, 1, 1e9])
def test_shapley_with_identity_link_handles_any_scale(scale):
    weights = scale * np.linspace(-1, 3, 30)
    result = sdk.shapley(lambda coalitions: coalitions @ weights + 5 * scale, 30, link="identity")
    np.testing.assert_allclose(result.values, weights, atol=0.02 * scale + 1e-11)


def test_shapley_is_accurate_for_tiny_probabilities():
    game = create_network_game(10, 3)
    exact = compute_exact_shapley_values(game, 10)
    values = sdk.shapley(lambda coalitions: 1e-7 * game(coalitions), 10, 128).values / 1e-7
    assert np.square(values - exact).sum() < 0.01 * np.square(exact).sum()


def test_shapley_uses_budget_beyond_observation_limit(monkeypatch):
    monkeypatch.setattr(shapley_values, "_MAX_OBSERVATION_COUNT", 30)
    game = create_network_game(12, 1)
    exact = compute_exact_shapley_values(game, 12)
    small_budget, large_budget = (sdk.shapley(game, 12, budget) for budget in (30, 3000))
    assert np.abs(large_budget.values - exact).max() < 0.4 * np.abs(small_budget.values - exact).max()
    assert (np.abs(large_budget.values - exact) < 2 * large_budget.errors).all()
    assert large_budget.calls <= 3000


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (lambda coalitions: coalitions.mean(1) * np.nan, {}, "NaN"),
        (lambda coalitions: coalitions * 0.5, {}, "shape"),
        (lambda coalitions: coalitions.sum(1), {}, "link='identity'"),
        (lambda coalitions: coalitions.mean(1), {"budget": 9}, "too small for 9 concepts. Give 20"),
        (lambda coalitions: coalitions.mean(1), {"budget": 10**9}, "budget"),
        (lambda coalitions: coalitions.mean(1), {"masks": 129}, "128 concepts"),
        (lambda coalitions: coalitions.mean(1), {"masks": np.ones((9, 9), bool)}, "height, width"),
    ],
)
def test_shapley_rejects_invalid_game_or_argument(value, options, message):
    with pytest.raises(sdk.SidelightError, match=message):
        sdk.shapley(value, **{"masks": 9} | options)


@pytest.fixture(params=[True, False], ids=["log-odds", "identity"])
def process(request):
    process = GaussianProcess(
        ConceptLayout.from_concepts(ConceptMasks.from_masks(create_stripe_masks(8))), request.param
    )
    observed = np.random.default_rng(0).random((40, 8)) < 0.5
    process.fit(observed, create_network_game(8, 0)(observed))
    return process


def test_gaussian_process_gradient_matches_finite_differences(process):
    log_parameters = process._log_parameters + 0.3
    numeric_gradient = approx_fprime(log_parameters, lambda point: process._compute_loss_and_gradient(point)[0], 1e-6)
    np.testing.assert_allclose(process._compute_loss_and_gradient(log_parameters)[1], numeric_gradient, atol=2e-3)


def test_gaussian_process_surrogate_matches_predict(process):
    permutation = sample_permutations(8, 0, 1, 0)[0]
    marginals = compute_marginal_contributions(process.to_surrogate(), 0, 1, 0)[0]
    expected = np.diff(process.predict(np.argsort(permutation) < np.arange(9)[:, None]))
    np.testing.assert_allclose(process.gain * marginals[permutation], expected, atol=1e-4)


@pytest.mark.parametrize(("requested_count", "expected_count"), [(1, 2), (2, 2), (7, 8), (2051, 2052)])
def test_estimate_by_permutations_averages_whole_pairs(requested_count, expected_count):
    surrogate = create_random_surrogate(6, 20, 4, "sigmoid", "sigmoid")
    values, variances = estimate_by_permutations(surrogate, requested_count, 0, None)
    marginals = compute_marginal_contributions(surrogate, 0, expected_count, 0)
    np.testing.assert_allclose(values, marginals.mean(0, dtype=np.float64), atol=1e-7)
    assert np.isfinite(variances).all()
