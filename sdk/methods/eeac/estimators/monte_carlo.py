"""Monte Carlo Shapley values: the mean marginal contribution over random permutations π.

    φ_i = E[v(concepts before i in π, and i) − v(concepts before i in π)]

Permutations come in antithetic pairs, each with its reverse, and the mean of a pair is one sample.
"""

import numpy as np
from numpy.typing import NDArray

from sdk.kernels.permutations import Surrogate, compute_marginal_contributions

_PERMUTATIONS_PER_BATCH = 2048


class MarginalMoments:
    """The running mean of marginal contributions, and the variance of that mean."""

    def __init__(self) -> None:
        self._sample_count = 0
        self._sum = np.zeros(())
        self._sum_of_squares = np.zeros(())

    def add_marginals(self, marginals: NDArray) -> None:
        """Add `marginals`, [permutation_count, concept_count], in which each two consecutive rows are a pair."""
        samples = (marginals[::2] + marginals[1::2]).astype(np.float64) / 2
        self._sample_count += len(samples)
        self._sum = self._sum + samples.sum(0)
        self._sum_of_squares = self._sum_of_squares + np.square(samples).sum(0)

    @property
    def mean(self) -> NDArray[np.float64]:
        """The estimated Shapley values, [concept_count]."""
        return self._sum / self._sample_count

    @property
    def variance(self) -> NDArray[np.float64]:
        """The variance of `mean`, [concept_count]. It is zero until there are two pairs."""
        sample_variance = np.maximum(self._sum_of_squares / self._sample_count - self.mean**2, 0)
        return sample_variance / max(self._sample_count - 1, 1)


def estimate_by_permutations(
    model: Surrogate,
    max_permutation_count: int,
    seed: int,
    device_index: int | None,
    target_variances: NDArray | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Estimate a surrogate's Shapley values.

    Args:
        model: The surrogate.
        max_permutation_count: At least 1. An odd count is rounded up to whole pairs.
        seed: Selects the permutations.
        device_index: The index of a CUDA device, or None for the CPU.
        target_variances: [concept_count]. If given, sampling stops once the sum of the variances is at most their sum.

    Returns:
        The values and their variances, each [concept_count].
    """
    max_permutation_count += max_permutation_count % 2
    moments = MarginalMoments()
    for first_index in range(0, max_permutation_count, _PERMUTATIONS_PER_BATCH):
        permutation_count = min(_PERMUTATIONS_PER_BATCH, max_permutation_count - first_index)
        moments.add_marginals(compute_marginal_contributions(model, first_index, permutation_count, seed, device_index))
        if target_variances is not None and moments.variance.sum() <= target_variances.sum():
            break
    return moments.mean, moments.variance
