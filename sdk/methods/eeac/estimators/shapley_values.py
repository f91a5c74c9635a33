"""Shapley values of any game, from as few calls as possible.

The values are exact when the budget covers every coalition. Otherwise a Gaussian process m is fitted to coalitions
that active sampling selects, and observed coalitions keep their true values:

    φ = φ(m) + Σ over observed S of shapley_weight(S) · (v(S) − m(S))

φ(m) is estimated by Monte Carlo. Calls beyond the process's capacity estimate φ(v − m) on the real game.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sdk.core.blas import limit_blas_threads
from sdk.errors import InvalidArgumentError
from sdk.kernels.permutations import sample_permutations
from sdk.methods.eeac.concepts import ConceptMasks, binarize_mask
from sdk.methods.eeac.estimators.active_sampling import CandidatePool
from sdk.methods.eeac.estimators.coalitions import (
    compute_shapley_weights,
    create_empty_and_full,
    decode_coalitions,
    isin_coalitions,
)
from sdk.methods.eeac.estimators.gaussian_process import GaussianProcess
from sdk.methods.eeac.estimators.layout import ConceptLayout
from sdk.methods.eeac.estimators.monte_carlo import MarginalMoments, estimate_by_permutations
from sdk.methods.eeac.settings import MAX_BUDGET, check_budget

ValueFunction = Callable[[NDArray[np.bool_]], ArrayLike]
"""Maps coalitions, bool [coalition_count, concept_count], to their values [coalition_count]."""

_DEFAULT_BASE_BUDGET = 32
_DEFAULT_BUDGET_PER_CONCEPT = 4
_MAX_COALITIONS_PER_CALL = 4096
_PROBABILITY_TOLERANCE = 1e-6

_RANDOM_FRACTION = 0.3  # of the observations; active sampling selects the rest
_MIN_ROUND_COUNT = 4
_OBSERVATIONS_PER_ROUND = 64
_MAX_OBSERVATION_COUNT = 1024  # the fit is cubic in this; further calls measure the process's residual
_MIN_RESIDUAL_PERMUTATION_COUNT = 32

_MAX_PERMUTATION_COUNT = 32_768
_POSTERIOR_TO_SAMPLING_VARIANCE = 30  # Monte Carlo stops at this ratio of the process's variance to its own

_Z_95 = 1.96
# A fitted process is overconfident, most of all about small concepts. With these two corrections, the 95% intervals
# covered 95% on games other than those in the manual's table.
_MEAN_VARIANCE_FRACTION = 0.5
_CALIBRATED_Z_95 = 2.05


@dataclass(frozen=True)
class ShapleyValues:
    """The Shapley values of a game.

    Attributes:
        values: float64 [concept_count]. They sum to the full coalition's value minus `baseline`.
        errors: float64 [concept_count], the half-width of each 95% interval; zeros if the values are exact.
        calls: The number of coalitions that were evaluated.
        baseline: The value of the empty coalition.
    """

    values: NDArray[np.float64]
    errors: NDArray[np.float64]
    calls: int
    baseline: float


def shapley(
    value: ValueFunction,
    masks: int | NDArray | Sequence[ArrayLike],
    budget: int | None = None,
    seed: int = 0,
    link: Literal["logit", "identity"] = "logit",
) -> ShapleyValues:
    """Estimate the Shapley values of any cooperative game with up to 128 players.

    Args:
        value: Maps coalitions, bool [coalition_count, player_count], to their values [coalition_count].
        masks: The players' masks, bool [player_count, height, width], which only inform the prior; or the number of
            players.
        budget: The maximum number of coalitions to evaluate; by default 32 + 4 per player. The values are exact if it
            covers all coalitions.
        seed: The same seed gives the same result.
        link: "logit" if the values are probabilities, or "identity" for any real values.

    Returns:
        The values, with their 95% intervals.

    Raises:
        InvalidArgumentError: An argument is invalid, or `value` returns an invalid result.
    """
    check_budget(budget, MAX_BUDGET, seed)
    if link not in ("logit", "identity"):
        raise InvalidArgumentError(f"link must be 'logit' or 'identity', got {link!r}.")
    return estimate_shapley_values(value, _create_layout(masks), budget, seed, probabilities=link == "logit")


def check_min_budget(budget: int, concept_count: int) -> None:
    """Raise InvalidArgumentError if `budget` is too small to estimate `concept_count` values."""
    min_budget = min(2**concept_count, 2 * concept_count + 2)
    if budget < min_budget:
        raise InvalidArgumentError(
            f"A budget of {budget} calls is too small for {concept_count} concepts. Give {min_budget} or more."
        )


def estimate_shapley_values(
    value: ValueFunction,
    layout: ConceptLayout,
    budget: int | None,
    seed: int,
    probabilities: bool = True,
    gpu: int | None = None,
) -> ShapleyValues:
    """Compute Shapley values exactly if the budget allows, and otherwise with the Gaussian process.

    Args:
        value: The game.
        layout: The concepts' geometry.
        budget: The maximum number of coalitions to evaluate, or None for the default.
        seed: Seeds all sampling.
        probabilities: Whether the game's values are in [0, 1].
        gpu: The index of the CUDA device for the Monte Carlo kernel, or None for the CPU.

    Returns:
        The values, with their 95% intervals.

    Raises:
        InvalidArgumentError: `budget` is too small, or `value` returns an invalid result.
    """
    concept_count = len(layout)
    budget = budget or _DEFAULT_BASE_BUDGET + _DEFAULT_BUDGET_PER_CONCEPT * concept_count
    check_min_budget(budget, concept_count)
    game = _ValidatedGame(value, probabilities)
    if budget >= 2**concept_count:
        return _compute_exact_values(game, concept_count)

    rng = np.random.default_rng(seed)
    process = GaussianProcess(layout, probabilities)
    observation_count = min(budget, _MAX_OBSERVATION_COUNT)
    observed, observed_values = _collect_observations(game, process, concept_count, observation_count, rng)
    with limit_blas_threads():
        process.fit(observed, observed_values)
        variances = _calibrate_variances(CandidatePool(observed, rng).compute_shapley_variances(process))
        target_variances = variances / _POSTERIOR_TO_SAMPLING_VARIANCE / process.gain**2
        surrogate_values, sampling_variances = estimate_by_permutations(
            process.to_surrogate(), _MAX_PERMUTATION_COUNT, seed, gpu, target_variances
        )
        residuals = observed_values - process.predict(observed)
        values = process.gain * surrogate_values + compute_shapley_weights(observed) @ residuals

    pair_count = (budget - game.call_count) // (concept_count - 1) // 2
    if 2 * pair_count >= _MIN_RESIDUAL_PERMUTATION_COUNT:
        correction = _estimate_residual_values(game, process, observed, 2 * pair_count, seed + 1)
        values, variances = _apply_correction(values, variances, correction)

    baseline, full_value = observed_values[:2]
    values += (full_value - baseline - values.sum()) / concept_count  # removes only float32 rounding
    errors = _Z_95 * np.sqrt(variances + process.gain**2 * sampling_variances)
    return ShapleyValues(values, errors, game.call_count, float(baseline))


class _ValidatedGame:
    """Wraps a value function, to count its calls and to validate its results."""

    def __init__(self, value: ValueFunction, probabilities: bool) -> None:
        self.call_count = 0
        self._value = value
        self._returns_probabilities = probabilities

    def __call__(self, coalitions: NDArray[np.bool_]) -> NDArray[np.float64]:
        values = np.array(self._value(coalitions.copy()), np.float64)
        self.call_count += len(coalitions)
        if values.shape != (len(coalitions),):
            raise InvalidArgumentError(
                f"For {len(coalitions)} coalitions the game returned shape {values.shape}, not one value each."
            )
        if not np.isfinite(values).all():
            raise InvalidArgumentError("The game returned NaN or infinity. Its values must be finite.")
        if not self._returns_probabilities:
            return values
        out_of_range = values[(values <= -_PROBABILITY_TOLERANCE) | (values >= 1 + _PROBABILITY_TOLERANCE)]
        if len(out_of_range):
            raise InvalidArgumentError(
                f"The game returned {out_of_range[0]}, which is outside [0, 1]. "
                "If its values are not probabilities, pass link='identity'."
            )
        return values.clip(0, 1)


def _create_layout(masks: int | NDArray | Sequence[ArrayLike]) -> ConceptLayout:
    """Return the layout of `masks`. A number of players gives equal areas and no borders."""
    if isinstance(masks, int | np.integer):
        concepts = ConceptMasks.from_masks(np.ones((1, 1), bool) for _ in range(masks))
        return ConceptLayout(concepts.areas, np.zeros((masks, masks)))
    shapes = {np.shape(mask) for mask in masks}
    if len(shapes) > 1 or any(len(shape) != 2 for shape in shapes):
        raise InvalidArgumentError(
            f"masks must be bool [n, height, width] or the number of players, got items of shape {sorted(shapes)}."
        )
    return ConceptLayout.from_concepts(ConceptMasks.from_masks(binarize_mask(np.asarray(mask)) for mask in masks))


def _compute_exact_values(game: _ValidatedGame, concept_count: int) -> ShapleyValues:
    coalition_count = 2**concept_count
    values = np.zeros(concept_count)
    baseline = 0.0
    for start in range(0, coalition_count, _MAX_COALITIONS_PER_CALL):
        stop = min(start + _MAX_COALITIONS_PER_CALL, coalition_count)
        coalitions = decode_coalitions(np.arange(start, stop), concept_count)
        coalition_values = game(coalitions)
        if start == 0:
            baseline = float(coalition_values[0])
        values += compute_shapley_weights(coalitions) @ (coalition_values - baseline)
    return ShapleyValues(values, np.zeros(concept_count), game.call_count, baseline)


def _collect_observations(
    game: _ValidatedGame, process: GaussianProcess, concept_count: int, max_count: int, rng: np.random.Generator
) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Return coalitions and their values: the empty and the full one, random ones, then actively sampled ones."""
    observed = create_empty_and_full(concept_count)
    with limit_blas_threads():
        selected = CandidatePool(observed, rng).select_random(int(_RANDOM_FRACTION * max_count))
    observed = np.vstack([observed, selected])
    values = game(observed)
    round_count = max(_MIN_ROUND_COUNT, max_count // _OBSERVATIONS_PER_ROUND)
    for remaining_rounds in range(round_count, 0, -1):
        batch_size = math.ceil((max_count - len(observed)) / remaining_rounds)
        with limit_blas_threads():
            process.fit(observed, values)
            selected = CandidatePool(observed, rng).select_most_informative(process, batch_size)
        if len(selected):
            observed = np.vstack([observed, selected])
            values = np.concatenate([values, game(selected)])
    return observed, values


def _calibrate_variances(variances: NDArray) -> NDArray:
    return (variances + _MEAN_VARIANCE_FRACTION * variances.mean()) * (_CALIBRATED_Z_95 / _Z_95) ** 2


def _estimate_residual_values(
    game: _ValidatedGame, process: GaussianProcess, observed: NDArray[np.bool_], permutation_count: int, seed: int
) -> MarginalMoments:
    """Estimate the Shapley values of the game minus the process, by Monte Carlo on the real game."""
    concept_count = observed.shape[1]
    batch_size = 2 * max(1, _MAX_COALITIONS_PER_CALL // concept_count // 2)
    moments = MarginalMoments()
    for first_index in range(0, permutation_count, batch_size):
        count = min(batch_size, permutation_count - first_index)
        ranks = sample_permutations(concept_count, first_index, count, seed).argsort(1)
        prefixes = (ranks[:, None] < np.arange(1, concept_count)[:, None]).reshape(-1, concept_count)
        is_new = ~isin_coalitions(prefixes, observed)  # the residuals of observed coalitions are already included
        residuals = np.zeros(len(prefixes))
        if is_new.any():
            residuals[is_new] = game(prefixes[is_new]) - process.predict(prefixes[is_new])
        marginals_by_rank = np.diff(residuals.reshape(count, -1), prepend=0, append=0)
        moments.add_marginals(np.take_along_axis(marginals_by_rank, ranks, 1))
    return moments


def _apply_correction(values: NDArray, variances: NDArray, correction: MarginalMoments) -> tuple[NDArray, NDArray]:
    """Return the values and variances after adding `correction` with an inverse-variance weight."""
    weight = variances.sum() / max((variances + correction.variance).sum(), 1e-300)
    return values + weight * correction.mean, (1 - weight) ** 2 * variances + weight**2 * correction.variance
