"""Cooperative games and reference Shapley values for tests."""

import itertools
import math

import numpy as np
from scipy.special import expit


def compute_exact_shapley_values(game, player_count):
    """Compute Shapley values directly from their definition."""
    coalitions = itertools.product((False, True), repeat=player_count)
    coalition_values = {coalition: game(np.array([coalition]))[0] for coalition in coalitions}
    shapley_values = np.zeros(player_count)
    for coalition, value in coalition_values.items():
        for player in np.flatnonzero(np.logical_not(coalition)):
            with_player = (*coalition[:player], True, *coalition[player + 1 :])
            marginal = coalition_values[with_player] - value
            shapley_values[player] += marginal / player_count / math.comb(player_count - 1, sum(coalition))
    return shapley_values


def create_network_game(player_count, seed):
    """Return a game whose value is a small random network's probability, dominated by a few players."""
    rng = np.random.default_rng(seed)
    hidden_weights = rng.normal(0.3, 1, (player_count, 12)) * rng.lognormal(-1, 0.8, (player_count, 1))
    hidden_bias = rng.normal(-1, 1, 12)
    output_weights = rng.normal(0.4, 0.6, 12)
    return lambda coalitions: expit(np.tanh(coalitions @ hidden_weights + hidden_bias) @ output_weights)


def create_stripe_masks(player_count):
    """Return masks [player_count, 4, player_count], with one column for each player."""
    return np.arange(player_count)[:, None, None] == np.indices((4, player_count))[1]
