"""The surrogates of the EAC and EEAC papers, fitted in NumPy. For a coalition z of zeros and ones,

    linear:               scores = output(last_layer(W · z + b))
    tanh, relu, sigmoid:  scores = output(last_layer(W₂ · activation(W₁ · z + b₁) + b₂))

The classifier's last layer is frozen. As in the paper, the loss is the cross-entropy against the classifier's scores,
minimized by Adam at a learning rate of 0.001 for 50 epochs. The paper specifies no width or batch size.

Each trained layer is stored as one matrix [input_count + 1, output_count], whose last row is the bias.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from sdk.core.blas import limit_blas_threads
from sdk.core.progress import track_progress
from sdk.kernels.permutations import Link, Surrogate
from sdk.methods.eeac.estimators.coalitions import sample_training_coalitions
from sdk.methods.eeac.estimators.monte_carlo import estimate_by_permutations
from sdk.methods.eeac.estimators.shapley_values import ShapleyValues, check_min_budget
from sdk.methods.eeac.game import Game
from sdk.models.card import Card

SurrogateType = Literal["linear", "tanh", "relu", "sigmoid"]
LastLayer = tuple[NDArray, NDArray]
"""The weight [logit_count, feature_count] and the bias [logit_count] of the classifier's last layer."""

_DEFAULT_BUDGET = 2500
_DEFAULT_PERMUTATION_COUNT = 8192
_HIDDEN_WIDTH = 64
_BATCH_SIZE = 64
_EPOCH_COUNT = 50
_MIN_STEP_COUNT = 1500  # with a small budget, 50 epochs are too few steps to converge
_LEARNING_RATE = 1e-3
_FIRST_MOMENT_RATE = 0.1  # Adam's 1 − β₁
_SECOND_MOMENT_RATE = 0.001  # Adam's 1 − β₂
_ADAM_EPSILON = 1e-8


class _Activation(NamedTuple):
    apply: Callable[[NDArray], NDArray]
    differentiate: Callable[[NDArray], NDArray]
    """Takes the activation's output, not its input."""


_ACTIVATIONS = {
    "tanh": _Activation(np.tanh, lambda output: 1 - output * output),
    "relu": _Activation(lambda x: np.maximum(x, 0), lambda output: (output > 0).astype(output.dtype)),
    "sigmoid": _Activation(expit, lambda output: output * (1 - output)),
}


def sample_surrogate_coalitions(concept_count: int, budget: int | None, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Sample the coalitions that a surrogate is trained on.

    Args:
        concept_count: The number of concepts.
        budget: The maximum number of coalitions, or None for the paper's 2,500.
        rng: The random generator.

    Returns:
        bool [coalition_count, concept_count], with the empty coalition first.

    Raises:
        InvalidArgumentError: `budget` is too small for `concept_count`.
    """
    budget = budget or _DEFAULT_BUDGET
    check_min_budget(budget, concept_count)
    return sample_training_coalitions(concept_count, budget, rng)


def estimate_with_paper_surrogate(
    surrogate_type: SurrogateType,
    game: Game,
    coalitions: NDArray[np.bool_],
    scores: NDArray,
    last_layer: LastLayer,
    rng: np.random.Generator,
    seed: int,
    gpu: int | None,
    *,
    permutation_count: int | None = None,
) -> ShapleyValues:
    """Fit one of the paper's surrogates, and estimate its Shapley values by Monte Carlo.

    Args:
        surrogate_type: The architecture.
        game: The game that the surrogate imitates.
        coalitions: The coalitions from `sample_surrogate_coalitions`.
        scores: [coalition_count, label_count], the classifier's scores on `coalitions`.
        last_layer: The classifier's last layer.
        rng: Initializes the weights and shuffles the batches.
        seed: Selects the permutations.
        gpu: The index of the CUDA device for the Monte Carlo kernel, or None for the CPU.
        permutation_count: The number of permutations, rounded up to an even number; by default 8,192.

    Returns:
        The values, shifted to sum to the true score minus the true baseline. Their `errors` are zeros.
    """
    surrogate = fit_surrogate(
        surrogate_type, coalitions, scores.astype(np.float32), last_layer, game.card, game.target, rng
    )
    values, _ = estimate_by_permutations(surrogate, permutation_count or _DEFAULT_PERMUTATION_COUNT, seed, gpu)
    baseline = float(scores[0, game.target])
    values += (game.score - baseline - values.sum()) / len(values)
    return ShapleyValues(values, np.zeros_like(values), game.calls, baseline)


@limit_blas_threads()
def fit_surrogate(
    surrogate_type: SurrogateType,
    coalitions: NDArray[np.bool_],
    scores: NDArray[np.float32],
    last_layer: LastLayer,
    card: Card,
    target: int,
    rng: np.random.Generator,
) -> Surrogate:
    """Train a surrogate with Adam.

    Args:
        surrogate_type: The architecture.
        coalitions: bool [coalition_count, concept_count].
        scores: float32 [coalition_count, label_count], the classifier's scores on `coalitions`.
        last_layer: The classifier's last layer.
        card: Defines how logits become scores.
        target: The index of the class whose score is the surrogate's value.
        rng: Initializes the weights and shuffles the batches.

    Returns:
        The trained surrogate, with the last layer folded in.
    """
    inputs = coalitions.astype(np.float32)
    hidden_widths = [] if surrogate_type == "linear" else [_HIDDEN_WIDTH]
    widths = [inputs.shape[1], *hidden_widths, last_layer[0].shape[1]]
    layers = [
        (rng.uniform(-1, 1, (input_count + 1, output_count)) / input_count**0.5).astype(np.float32)
        for input_count, output_count in itertools.pairwise(widths)
    ]
    optimizer = _Adam(layers)
    step_count = max(_MIN_STEP_COUNT, _EPOCH_COUNT * math.ceil(len(inputs) / _BATCH_SIZE))
    batches = itertools.islice(_generate_batches(len(inputs), rng), step_count)
    for indices in track_progress(batches, "Surrogate", step_count, "step"):
        gradients = compute_gradients(surrogate_type, layers, last_layer, card, inputs[indices], scores[indices])
        optimizer.apply_gradients(gradients)
    return _fold_last_layer(surrogate_type, layers, last_layer, card, target)


def compute_gradients(
    surrogate_type: SurrogateType,
    layers: list[NDArray],
    last_layer: LastLayer,
    card: Card,
    inputs: NDArray,
    scores: NDArray,
) -> list[NDArray]:
    """Backpropagate the mean cross-entropy of one batch.

    Args:
        surrogate_type: The architecture.
        layers: The trained layers: one for "linear", otherwise two.
        last_layer: The classifier's last layer.
        card: Defines how logits become scores.
        inputs: Floats [batch_size, concept_count], the coalitions.
        scores: [batch_size, label_count], the classifier's scores on them.

    Returns:
        The gradient of each of `layers`.
    """
    last_weight, last_bias = last_layer
    inputs = _append_ones_column(inputs)
    hidden = inputs
    if surrogate_type != "linear":
        hidden = _append_ones_column(_ACTIVATIONS[surrogate_type].apply(inputs @ layers[0]))
    # Multiplying the weights by the last layer costs one row per hidden unit, not one per sample.
    output_layer = layers[-1] @ last_weight.T
    score_errors = card.compute_scores(hidden @ output_layer + last_bias) - scores
    logit_gradient = score_errors[:, -card.logit_count :].astype(inputs.dtype) / len(inputs)
    output_gradient = (hidden.T @ logit_gradient) @ last_weight
    if surrogate_type == "linear":
        return [output_gradient]
    derivatives = _ACTIVATIONS[surrogate_type].differentiate(hidden[:, :-1])
    return [inputs.T @ ((logit_gradient @ output_layer[:-1].T) * derivatives), output_gradient]


class _Adam:
    """Updates `parameters` in place."""

    def __init__(self, parameters: list[NDArray]) -> None:
        self._parameters = parameters
        self._first_moments = [np.zeros_like(parameter) for parameter in parameters]
        self._second_moments = [np.zeros_like(parameter) for parameter in parameters]
        self._step = 0

    def apply_gradients(self, gradients: list[NDArray]) -> None:
        self._step += 1
        first_correction = 1 - (1 - _FIRST_MOMENT_RATE) ** self._step
        second_correction = 1 - (1 - _SECOND_MOMENT_RATE) ** self._step
        step_size = _LEARNING_RATE * second_correction**0.5 / first_correction
        for parameter, gradient, first_moment, second_moment in zip(
            self._parameters, gradients, self._first_moments, self._second_moments, strict=True
        ):
            first_moment += _FIRST_MOMENT_RATE * (gradient - first_moment)
            second_moment += _SECOND_MOMENT_RATE * (gradient * gradient - second_moment)
            parameter -= step_size * first_moment / (np.sqrt(second_moment) + _ADAM_EPSILON)


def _generate_batches(sample_count: int, rng: np.random.Generator) -> Iterator[NDArray]:
    """Yield batches of indices without end, reshuffled for each epoch."""
    while True:
        indices = rng.permutation(sample_count)
        for start in range(0, sample_count, _BATCH_SIZE):
            yield indices[start : start + _BATCH_SIZE]


def _append_ones_column(values: NDArray) -> NDArray:
    return np.concatenate([values, np.ones((len(values), 1), values.dtype)], 1)


def _fold_last_layer(
    surrogate_type: SurrogateType, layers: list[NDArray], last_layer: LastLayer, card: Card, target: int
) -> Surrogate:
    """Return the trained layers and the last layer in the form that the Monte Carlo kernel evaluates."""
    last_weight, last_bias = last_layer
    output_layer = layers[-1] @ last_weight.T
    output_layer[-1] += last_bias
    link: Link = "softmax"
    if card.output != "softmax":  # only the target's own logit matters
        if card.output == "binary" and target == 0:
            output_layer = -output_layer
        else:
            output_layer = output_layer[:, [min(target, card.logit_count - 1)]]
        link = "sigmoid"
        target = 0
    weights = output_layer[:-1]
    bias = output_layer[-1]
    if surrogate_type == "linear":  # the hidden units are the logits
        identity = None if link == "softmax" else np.ones((1, 1))
        return Surrogate(bias, weights, "none", identity, np.zeros(len(bias)), link, target)
    return Surrogate(layers[0][-1], layers[0][:-1], surrogate_type, weights, bias, link, target)
