"""Shapley values by definition, by KernelSHAP, and by shapiq's estimators (Python 3.12 or later)."""

import logging
import warnings
from collections.abc import Callable

import numpy as np
from scipy.special import comb

Game = Callable[[np.ndarray], np.ndarray]
"""From bool [coalitions, players] to the coalitions' values."""
Estimator = Callable[[Game, np.ndarray, int, int], np.ndarray]
"""From a game, its players' masks, a budget and a seed to the Shapley values."""


def enumerate_coalitions(player_count: int) -> np.ndarray:
    """Return bool [2 ** player_count, player_count], where bit k of the row index selects player k."""
    return (np.arange(2**player_count)[:, None] >> np.arange(player_count)) % 2 == 1


def compute_exact_values(scores: np.ndarray) -> np.ndarray:
    """Return the Shapley values from the scores of `enumerate_coalitions`."""
    player_count = len(scores).bit_length() - 1
    coalitions = enumerate_coalitions(player_count)
    values = np.zeros(player_count)
    for player in range(player_count):
        indices = np.flatnonzero(~coalitions[:, player])
        weights = 1 / (player_count * comb(player_count - 1, coalitions[indices].sum(1)))
        values[player] = weights @ (scores[indices + 2**player] - scores[indices])
    return values


def estimate_paired_kernel_shap(game: Game, player_count: int, pair_count: int, seed: int) -> np.ndarray:
    """Fit a linear model to coalitions sampled from the Shapley kernel and to their complements."""
    rng = np.random.default_rng(seed)
    sizes = np.arange(1, player_count)
    size_weights = 1 / (sizes * (player_count - sizes))
    sampled_sizes = rng.choice(sizes, pair_count, p=size_weights / size_weights.sum())
    coalitions = rng.random((pair_count, player_count)).argsort(1) < sampled_sizes[:, None]
    coalitions = np.concatenate([coalitions, ~coalitions])
    empty_score, full_score = game(np.repeat([[False], [True]], player_count, 1))
    mean_value = (full_score - empty_score) / player_count
    residuals = game(coalitions) - empty_score - mean_value * coalitions.sum(1)
    # The rows are centered, so the minimum-norm solution sums to zero and the values sum to the game's total.
    design = coalitions - coalitions.mean(1, keepdims=True)
    return mean_value + np.linalg.lstsq(design, residuals, rcond=1e-9)[0]


def create_shapiq_estimators() -> dict[str, Estimator]:
    """Return shapiq's estimators by name."""
    import lightgbm
    import shapiq

    lightgbm.register_logger(logging.getLogger("lightgbm"))  # otherwise it prints a line for every tree

    def create_estimator(approximator_class: type, **settings: object) -> Estimator:
        def estimate_values(game: Game, masks: np.ndarray, budget: int, seed: int) -> np.ndarray:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                approximator = approximator_class(len(masks), random_state=seed, **settings)
                result = approximator.approximate(budget, lambda rows: game(np.atleast_2d(rows).astype(bool)))
            return np.array([result[(player,)] for player in range(len(masks))])

        return estimate_values

    return {
        "permutation sampling": create_estimator(shapiq.PermutationSamplingSV),
        "paired KernelSHAP": create_estimator(shapiq.KernelSHAP, pairing_trick=True),
        "RegressionMSR": create_estimator(shapiq.RegressionMSR, index="SV", proxy_model="lightgbm"),
        "ShaplEIG": create_estimator(shapiq.approximator.ShaplEIG, show_progress=False),
    }
