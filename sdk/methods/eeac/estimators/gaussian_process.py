"""The default surrogate: a Gaussian process on the log-odds of a coalition's value.

With the signs s_i = +1 for a visible concept and −1 for a hidden one, and d = Σ θ_i over the concepts on which two
coalitions differ, the kernel is

    k(s, s') = constant + a · exp(−d) + b · Σ θ_i s_i s'_i + c · Σ over adjacent i, j of w_ij s_i s_j s'_i s'_j

θ_i is the relevance of concept i, and w_ij grows with the length of the border between i and j. The hyperparameters
θ, a, b, c and the noise variance have log-normal priors, and are fitted by maximum a posteriori estimation. The priors'
constants were chosen on games of ResNet-18 and ResNet-50.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize
from scipy.special import expit

from sdk.kernels.permutations import Surrogate
from sdk.methods.eeac.estimators.layout import ConceptLayout

# Indices into the vector of log-hyperparameters: θ for each concept, then a, b, c and the noise variance.
_RELEVANCES = slice(None, -4)
_DECAY_SCALE = -4
_LINEAR_SCALE = -3
_PAIRWISE_SCALE = -2
_NOISE_VARIANCE = -1


class _LogNormalPrior(NamedTuple):
    median: float
    log_std: float


# The median of θ_i is multiplied by √(area_i / mean area + _RELATIVE_AREA_OFFSET) / concept_count.
_RELEVANCE_PRIOR = _LogNormalPrior(median=1.3, log_std=0.8)
_RELATIVE_AREA_OFFSET = 0.02
_DECAY_SCALE_PRIOR = _LogNormalPrior(median=4, log_std=1.5)
_LINEAR_SCALE_PRIOR = _LogNormalPrior(median=3, log_std=1.5)
_PAIRWISE_SCALE_PRIOR = _LogNormalPrior(median=3, log_std=1.0)
_NOISE_VARIANCE_PRIOR = _LogNormalPrior(median=0.02, log_std=1.5)
_CONSTANT_VARIANCE = 10.0
_MAX_PAIRS_PER_CONCEPT = 4  # on average; the longest borders are retained

_TARGET_STD = 2.5  # targets are scaled to this standard deviation, which is typical of log-odds
_RELATIVE_VALUE_FLOOR = 3e-4  # of the largest value; smaller differences do not affect the Shapley values
# Far from p = 0.5 the log-odds vary more and matter less, so the noise variance is multiplied by
# √(_NOISE_REFERENCE_PROBABILITY / (min(p, 1 − p) + _NOISE_PROBABILITY_OFFSET)).
_NOISE_REFERENCE_PROBABILITY = 0.05
_NOISE_PROBABILITY_OFFSET = 0.002

_MAX_PRIOR_DEVIATIONS = 4  # the optimizer's bounds, in standard deviations of each prior
_MAX_OPTIMIZER_ITERATIONS = 12
_MAX_OPTIMIZER_OBSERVATIONS = 256  # only the hyperparameters are fitted on this subsample
_KERNEL_BLOCK_ROWS = 64  # a block of the kernel matrix stays in cache
_EPSILON = 1e-12


class Posterior(NamedTuple):
    """The posterior of the scaled targets at a set of coalitions.

    Attributes:
        covariance_factor: V [observation_count, coalition_count], with posterior covariance = kernel − Vᵀ V.
        variances: [coalition_count], without the noise.
        noise_variances: [coalition_count].
        slopes: [coalition_count], the expected derivative of the game's value with respect to the target.
    """

    covariance_factor: NDArray
    variances: NDArray
    noise_variances: NDArray
    slopes: NDArray


def convert_to_signs(coalitions: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return +1 for each visible concept and −1 for each hidden one."""
    return np.where(coalitions, 1.0, -1.0)


class GaussianProcess:
    """A Gaussian process over coalitions. Call `fit` before any other method.

    Args:
        layout: The concepts' geometry, which sets the prior.
        probabilities: Whether the game's values are probabilities, which are then modeled as log-odds.
    """

    def __init__(self, layout: ConceptLayout, probabilities: bool) -> None:
        concept_count = len(layout)
        self._uses_log_odds = probabilities

        border_lengths = np.triu(layout.border_lengths, 1).ravel()
        pair_count = min(np.count_nonzero(border_lengths), _MAX_PAIRS_PER_CONCEPT * concept_count)
        pair_indices = np.argsort(-border_lengths, kind="stable")[:pair_count]
        self._pair_rows, self._pair_columns = np.divmod(pair_indices, concept_count)
        pair_weights = np.sqrt(border_lengths[pair_indices])
        self._pair_weights = pair_weights / max(pair_weights.sum(), _EPSILON)

        relative_areas = concept_count * layout.areas / max(layout.areas.sum(), _EPSILON)
        relevance_medians = _RELEVANCE_PRIOR.median / concept_count * np.sqrt(relative_areas + _RELATIVE_AREA_OFFSET)
        priors = [_LogNormalPrior(median, _RELEVANCE_PRIOR.log_std) for median in relevance_medians]
        priors += [_DECAY_SCALE_PRIOR, _LINEAR_SCALE_PRIOR, _PAIRWISE_SCALE_PRIOR, _NOISE_VARIANCE_PRIOR]
        self._prior_means = np.log([prior.median for prior in priors])
        self._prior_stds = np.array([prior.log_std for prior in priors])
        self._log_parameters = self._prior_means.copy()

    @property
    def gain(self) -> float:
        """The factor in `predict(z) = gain · to_surrogate()(z) + constant`."""
        if self._uses_log_odds:
            return 1 + (self._value_floor + self._complement_floor)
        return self._target_scale

    def fit(self, coalitions: NDArray[np.bool_], values: NDArray) -> None:
        """Condition on these observations, in place of earlier ones. The hyperparameters start from the last fit.

        Args:
            coalitions: bool [observation_count, concept_count].
            values: float64 [observation_count].
        """
        self._signs = convert_to_signs(coalitions)
        if self._uses_log_odds:
            self._value_floor = _RELATIVE_VALUE_FLOOR * max(values.max(), _EPSILON)
            self._complement_floor = _RELATIVE_VALUE_FLOOR * max((1 - values).max(), _EPSILON)
            targets = np.log((values + self._value_floor) / (1 - values + self._complement_floor))
            self._noise_factors = _compute_noise_factors(expit(targets))
        else:
            targets = values
            self._noise_factors = np.ones(len(values))
        self._target_mean = targets.mean()
        self._target_scale = max(targets.std() / _TARGET_STD, _EPSILON)
        self._targets = (targets - self._target_mean) / self._target_scale

        margins = _MAX_PRIOR_DEVIATIONS * self._prior_stds
        self._log_parameters = optimize.minimize(
            self._compute_loss_and_gradient,
            self._log_parameters,
            jac=True,
            bounds=np.column_stack([self._prior_means - margins, self._prior_means + margins]),
            options={"maxiter": _MAX_OPTIMIZER_ITERATIONS},
        ).x

        noise_variances = np.exp(self._log_parameters[_NOISE_VARIANCE]) * self._noise_factors
        covariance = self.compute_kernel(self._signs, self._signs) + np.diag(noise_variances)
        self._cholesky_factor = linalg.cholesky(covariance, lower=True, check_finite=False)
        self._dual_weights = linalg.cho_solve((self._cholesky_factor, True), self._targets, check_finite=False)

    def predict(self, coalitions: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Return the game's values at the posterior mean, [coalition_count]."""
        targets = self._predict_targets(self.compute_kernel(self._signs, convert_to_signs(coalitions)))
        if self._uses_log_odds:
            return self.gain * expit(targets) - self._value_floor
        return targets

    def compute_posterior(self, signs: NDArray) -> Posterior:
        """Return the posterior at the coalitions whose signs are `signs`, [coalition_count, concept_count]."""
        cross_kernel = self.compute_kernel(self._signs, signs)
        factor = linalg.solve_triangular(self._cholesky_factor, cross_kernel, lower=True, check_finite=False)
        prior_variance = self.compute_kernel(signs[:1], signs[:1]).item()  # equal for all coalitions
        variances = np.maximum(prior_variance - np.square(factor).sum(0), 0)
        noise_variances = np.full(len(signs), np.exp(self._log_parameters[_NOISE_VARIANCE]))
        if not self._uses_log_odds:
            return Posterior(factor, variances, noise_variances, np.full(len(signs), self._target_scale))
        # The sigmoid's slope, averaged over the uncertainty by MacKay's approximation.
        temperatures = np.sqrt(1 + np.pi / 8 * self._target_scale**2 * (variances + noise_variances))
        probabilities = expit(self._predict_targets(cross_kernel) / temperatures)
        slopes = self.gain * self._target_scale * probabilities * (1 - probabilities) / temperatures
        return Posterior(factor, variances, noise_variances * _compute_noise_factors(probabilities), slopes)

    def compute_kernel(self, left_signs: NDArray, right_signs: NDArray) -> NDArray:
        """Return k(left_signs, right_signs), [len(left_signs), len(right_signs)]."""
        decay = _compute_decay_term(self._log_parameters, left_signs, right_signs)
        weighted_features = self._compute_features(left_signs) * self._compute_feature_weights(self._log_parameters)
        return decay + weighted_features @ self._compute_features(right_signs).T

    def create_kernel_row_function(self, signs: NDArray) -> Callable[[int], NDArray]:
        """Return a function that computes one row of k(signs, signs) from its index."""
        features = self._compute_features(signs)
        feature_weights = self._compute_feature_weights(self._log_parameters)

        def compute_row(index: int) -> NDArray:
            decay = _compute_decay_term(self._log_parameters, signs[index], signs)
            return decay + features @ (feature_weights * features[index])

        return compute_row

    def multiply_by_kernel(self, matrix: NDArray, signs: NDArray) -> NDArray:
        """Return matrix · k(signs, signs). This dominates the estimator's time, so it uses float32 blocks."""
        signs_float32 = signs.astype(np.float32)
        matrix_float32 = matrix.astype(np.float32)
        decay_products = []
        for start in range(0, len(signs), _KERNEL_BLOCK_ROWS):
            block_signs = signs_float32[start : start + _KERNEL_BLOCK_ROWS]
            decay = _compute_decay_term(self._log_parameters, block_signs, signs_float32)
            decay_products.append(matrix_float32 @ decay.T)
        features = self._compute_features(signs)
        feature_weights = self._compute_feature_weights(self._log_parameters)
        return np.hstack(decay_products) + (matrix @ features * feature_weights) @ features.T

    def to_surrogate(self) -> Surrogate:
        """Return the posterior mean for the Monte Carlo kernel, with one hidden unit for each observation."""
        concept_count = self._signs.shape[1]
        relevances = np.exp(self._log_parameters[_RELEVANCES])
        # Without log-odds, `gain` applies the scale in float64, so that any magnitude of values works.
        scale = self._target_scale if self._uses_log_odds else 1.0
        mean = self._target_mean if self._uses_log_odds else 0.0
        features = self._compute_features(self._signs)
        coefficients = scale * self._dual_weights @ features * self._compute_feature_weights(self._log_parameters)
        linear = coefficients[:concept_count]
        pairwise = np.zeros((concept_count, concept_count))
        pairwise[self._pair_rows, self._pair_columns] = coefficients[concept_count:-1]
        pairwise[self._pair_columns, self._pair_rows] = coefficients[concept_count:-1]
        # The kernel takes z in {0, 1}, so substitute s = 2z − 1.
        return Surrogate(
            hidden_bias=(self._signs > 0) @ relevances,
            hidden_weights=-(self._signs * relevances).T,
            activation="decay",
            output_weights=(scale * np.exp(self._log_parameters[_DECAY_SCALE]) * self._dual_weights)[:, None],
            output_bias=np.array([mean + coefficients[-1] - linear.sum() + pairwise.sum() / 2]),
            link="sigmoid" if self._uses_log_odds else "identity",
            pairwise_weights=4 * pairwise + np.diag(2 * linear - 2 * pairwise.sum(1)),
        )

    def _predict_targets(self, cross_kernel: NDArray) -> NDArray:
        """Return the unscaled posterior mean, given k(observations, coalitions)."""
        return self._target_mean + self._target_scale * (self._dual_weights @ cross_kernel)

    def _compute_features(self, signs: NDArray) -> NDArray:
        """Return the features whose weighted inner product is the linear, pairwise and constant terms."""
        pair_products = signs[:, self._pair_rows] * signs[:, self._pair_columns]
        return np.hstack([signs, pair_products, np.ones_like(signs[:, :1])])

    def _compute_feature_weights(self, log_parameters: NDArray) -> NDArray:
        linear_weights = np.exp(log_parameters[_LINEAR_SCALE] + log_parameters[_RELEVANCES])
        pairwise_weights = np.exp(log_parameters[_PAIRWISE_SCALE]) * self._pair_weights
        return np.concatenate([linear_weights, pairwise_weights, [_CONSTANT_VARIANCE]])

    def _compute_loss_and_gradient(self, log_parameters: NDArray) -> tuple[float, NDArray]:
        """Return the negative log posterior of the hyperparameters, and its gradient."""
        observation_count, concept_count = self._signs.shape
        stride = math.ceil(observation_count / _MAX_OPTIMIZER_OBSERVATIONS)
        signs = self._signs[::stride]
        targets = self._targets[::stride]
        noise_variances = np.exp(log_parameters[_NOISE_VARIANCE]) * self._noise_factors[::stride]

        decay = _compute_decay_term(log_parameters, signs, signs)
        features = self._compute_features(signs)
        weighted_features = features * self._compute_feature_weights(log_parameters)
        covariance = decay + weighted_features @ features.T + np.diag(noise_variances)
        factor = linalg.cholesky(covariance, lower=True, check_finite=False)
        inverse_factor = linalg.lapack.dtrtri(factor, lower=1)[0]
        precision = inverse_factor.T @ inverse_factor
        dual_weights = precision @ targets
        z_scores = (log_parameters - self._prior_means) / self._prior_stds
        loss = targets @ dual_weights / 2 + np.log(factor.diagonal()).sum() + z_scores @ z_scores / 2

        # Each gradient is that of the loss with respect to the log of its subject, except the first.
        covariance_gradient = (precision - np.outer(dual_weights, dual_weights)) / 2
        decay_gradient = covariance_gradient * decay
        feature_gradient = ((covariance_gradient @ features) * weighted_features).sum(0)
        linear_gradient = feature_gradient[:concept_count]
        disagreement = ((decay_gradient @ signs) * signs).sum(0) - decay_gradient.sum()
        gradient = np.empty_like(log_parameters)
        gradient[_RELEVANCES] = np.exp(log_parameters[_RELEVANCES]) * disagreement / 2 + linear_gradient
        gradient[_DECAY_SCALE] = decay_gradient.sum()
        gradient[_LINEAR_SCALE] = linear_gradient.sum()
        gradient[_PAIRWISE_SCALE] = feature_gradient[concept_count:-1].sum()
        gradient[_NOISE_VARIANCE] = covariance_gradient.diagonal() @ noise_variances
        return loss, gradient + z_scores / self._prior_stds


def _compute_decay_term(log_parameters: NDArray, left_signs: NDArray, right_signs: NDArray) -> NDArray:
    """Return a · exp(−d) in the dtype of the signs, using d = Σ θ_i (1 − s_i s'_i) / 2."""
    relevances = np.exp(log_parameters[_RELEVANCES])
    exponents = (left_signs * (relevances / 2).astype(left_signs.dtype)) @ right_signs.T
    exponents += left_signs.dtype.type(log_parameters[_DECAY_SCALE] - relevances.sum() / 2)
    return np.exp(exponents, out=exponents)


def _compute_noise_factors(probabilities: NDArray) -> NDArray:
    tail_probabilities = np.minimum(probabilities, 1 - probabilities)
    return np.sqrt(_NOISE_REFERENCE_PROBABILITY / (tail_probabilities + _NOISE_PROBABILITY_OFFSET))
