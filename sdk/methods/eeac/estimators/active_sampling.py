"""The uncertainty of the Shapley values under the Gaussian process, and the coalitions that would reduce it most.

The values are linearized about the posterior mean as φ ≈ A · f, where f is the process at a sample of coalitions.
With Σ the posterior covariance of f,

    Cov(φ) = A Σ Aᵀ

and observing coalition j reduces its trace by ‖A Σ_j‖² / Σ_jj.
"""

import numpy as np
from numpy.typing import NDArray

from sdk.methods.eeac.estimators.coalitions import compute_regression_matrix, isin_coalitions, sample_pairs
from sdk.methods.eeac.estimators.gaussian_process import GaussianProcess, Posterior, convert_to_signs

_CANDIDATE_PAIR_COUNT = 1280  # the time is quadratic in this; below 1,024 the intervals are less accurate
_MIN_VARIANCE = 1e-9


class CandidatePool:
    """A random sample of coalitions, which represents all coalitions.

    Use a pool for one call only: once its most informative coalitions are observed, it is no longer representative.

    Args:
        observed: bool [observation_count, concept_count], the coalitions whose values are known.
        rng: The random generator.
    """

    def __init__(self, observed: NDArray[np.bool_], rng: np.random.Generator) -> None:
        self._coalitions, self._counts = sample_pairs(observed.shape[1], _CANDIDATE_PAIR_COUNT, rng)
        self._signs = convert_to_signs(self._coalitions)
        self._regression_matrix = compute_regression_matrix(self._coalitions, self._counts)
        self._is_unobserved = ~isin_coalitions(self._coalitions, observed)
        self._rng = rng

    def select_random(self, count: int) -> NDArray[np.bool_]:
        """Return `count` distinct unobserved coalitions at random, bool [count, concept_count]."""
        weights = np.where(self._is_unobserved, np.sqrt(self._counts), 0)
        return self._coalitions[self._rng.choice(len(weights), count, replace=False, p=weights / weights.sum())]

    def select_most_informative(self, process: GaussianProcess, max_count: int) -> NDArray[np.bool_]:
        """Greedily select the unobserved coalitions that reduce the trace of Cov(φ) most.

        Args:
            process: Fitted to the observed coalitions.
            max_count: How many to select, if the pool has that many.

        Returns:
            bool [count, concept_count]. Each coalition is selected conditionally on those before it.
        """
        count = min(max_count, int(self._is_unobserved.sum()))
        posterior = process.compute_posterior(self._signs)
        _, cross_covariance = self._linearize_values(process, posterior)
        variances = posterior.variances + posterior.noise_variances
        compute_kernel_row = process.create_kernel_row_function(self._signs)
        observation_count = len(posterior.covariance_factor)
        factor = np.vstack([posterior.covariance_factor, np.empty((count, len(variances)))])
        selected_indices = []
        for row in range(observation_count, observation_count + count):
            trace_reductions = np.einsum("ij,ij->j", cross_covariance, cross_covariance) / variances
            index = int(np.where(self._is_unobserved, trace_reductions, -1).argmax())
            # Condition on the selected coalition: a rank-one update, which does not need its value.
            std = np.sqrt(variances[index])
            factor[row] = (compute_kernel_row(index) - factor[:row, index] @ factor[:row]) / std
            cross_covariance -= np.outer(cross_covariance[:, index] / std, factor[row])
            variances = np.maximum(variances - factor[row] ** 2, _MIN_VARIANCE)
            self._is_unobserved[index] = False
            selected_indices.append(index)
        return self._coalitions[selected_indices]

    def compute_shapley_variances(self, process: GaussianProcess) -> NDArray[np.float64]:
        """Return the diagonal of Cov(φ), [concept_count]."""
        jacobian, cross_covariance = self._linearize_values(process, process.compute_posterior(self._signs))
        return np.maximum((cross_covariance * jacobian).sum(1), 0)

    def _linearize_values(self, process: GaussianProcess, posterior: Posterior) -> tuple[NDArray, NDArray]:
        """Return A and A Σ, each [concept_count, coalition_count]. Σ includes the noise."""
        jacobian = self._regression_matrix * np.where(self._is_unobserved, posterior.slopes, 0)
        factor = posterior.covariance_factor
        cross_covariance = process.multiply_by_kernel(jacobian, self._signs) - (jacobian @ factor.T) @ factor
        return jacobian, cross_covariance + jacobian * posterior.noise_variances
