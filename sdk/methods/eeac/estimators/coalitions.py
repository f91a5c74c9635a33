"""Coalitions, and the Shapley value as a linear function of their values.

A set of coalitions is bool [coalition_count, concept_count], True where a concept is visible. With n concepts,

    φ_i = Σ over S without i of |S|! (n − |S| − 1)! / n! · (v(S ∪ {i}) − v(S))
"""

import math

import numpy as np
from numpy.typing import NDArray


def decode_coalitions(bitmasks: NDArray, concept_count: int) -> NDArray[np.bool_]:
    """Return one coalition for each integer in `bitmasks`, whose bit i is concept i."""
    return (bitmasks[:, None] >> np.arange(concept_count)) & 1 == 1


def create_empty_and_full(concept_count: int) -> NDArray[np.bool_]:
    """Return the empty coalition and the full one, bool [2, concept_count]."""
    return np.repeat([[False], [True]], concept_count, 1)


def compute_shapley_weights(coalitions: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return the coefficient of each coalition's value in each Shapley value, [concept_count, coalition_count]."""
    concept_count = coalitions.shape[1]
    weights = [1 / (concept_count * math.comb(concept_count - 1, size)) for size in range(concept_count)]
    weights_by_size = np.array([*weights, 0])  # the last entry only keeps the unselected indices in range
    sizes = coalitions.sum(1)
    return np.where(coalitions.T, weights_by_size[sizes - 1], -weights_by_size[sizes])


def isin_coalitions(coalitions: NDArray[np.bool_], others: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return whether each of `coalitions` occurs in `others`, bool [coalition_count]."""
    return np.isin(_pack_coalitions(coalitions), _pack_coalitions(others))


def sample_by_size(sizes: NDArray, concept_count: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Return one uniformly random coalition of each size in `sizes`."""
    return rng.permuted(np.arange(concept_count) < sizes[:, None], axis=1)


def sample_pairs(concept_count: int, pair_count: int, rng: np.random.Generator) -> tuple[NDArray[np.bool_], NDArray]:
    """Sample coalitions by KernelSHAP's weights, stratified by size, each with its complement.

    Args:
        concept_count: At least 2.
        pair_count: The number of coalitions to sample, not counting their complements.
        rng: The random generator.

    Returns:
        The distinct coalitions, and how often each was sampled.
    """
    sizes = np.arange(1, concept_count)
    cumulative_weights = np.cumsum(1 / (sizes * (concept_count - sizes)))
    quantiles = cumulative_weights[-1] * (np.arange(pair_count) + 0.5) / pair_count
    coalitions = sample_by_size(sizes[np.searchsorted(cumulative_weights, quantiles)], concept_count, rng)
    coalitions = np.vstack([coalitions, ~coalitions])
    _, first_indices, counts = np.unique(_pack_coalitions(coalitions), return_index=True, return_counts=True)
    return coalitions[first_indices], counts


def compute_regression_matrix(coalitions: NDArray[np.bool_], counts: NDArray) -> NDArray[np.float64]:
    """Return KernelSHAP's estimator as a matrix, for a game that is zero on the empty and the full coalition.

    Args:
        coalitions: The coalitions from `sample_pairs`.
        counts: How often each was sampled.

    Returns:
        [concept_count, coalition_count], which maps the coalitions' values to Shapley values.
    """
    centered = coalitions - coalitions.mean(1, keepdims=True)
    weighted = centered.T * counts
    # `centered` does not determine the sum of the values. Adding 1 to the normal equations fixes it at zero.
    return np.linalg.solve(weighted @ centered + 1, weighted)


def sample_training_coalitions(concept_count: int, coalition_count: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Return the empty coalition first, the full one, and others of uniformly random size.

    If `coalition_count` allows, all coalitions are returned instead. Independent Bernoulli draws would give only sizes
    near half of `concept_count`, which have little weight in the Shapley value.
    """
    if coalition_count >= 2**concept_count:
        return decode_coalitions(np.arange(2**concept_count), concept_count)
    sizes = rng.integers(1, concept_count, coalition_count - 2)
    return np.vstack([create_empty_and_full(concept_count), sample_by_size(sizes, concept_count, rng)])


def _pack_coalitions(coalitions: NDArray[np.bool_]) -> NDArray[np.void]:
    """Return one sortable scalar per coalition."""
    packed = np.packbits(coalitions, 1)
    return packed.view(f"V{packed.shape[1]}")[:, 0]
