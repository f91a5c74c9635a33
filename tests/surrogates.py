"""Random surrogates of every form that the permutations kernel accepts."""

import numpy as np

from sdk.kernels.permutations import Surrogate

# concept_count, width, output_count, activation, link
SURROGATE_CASES = [
    (1, 1, 1, "none", "sigmoid"),
    (7, 45, 45, "none", "softmax"),
    (9, 64, 70, "tanh", "softmax"),
    (5, 33, 3, "relu", "softmax"),
    (6, 20, 4, "sigmoid", "sigmoid"),
    (13, 100, 1, "decay", "sigmoid"),
    (128, 40, 1, "decay", "identity"),
]


def create_random_surrogate(concept_count, width, output_count, activation, link):
    rng = np.random.default_rng(concept_count)
    hidden_units_are_logits = activation == "none" and link == "softmax"
    output_weights = None if hidden_units_are_logits else rng.normal(size=(width, output_count)) / width**0.5
    pairwise_weights = rng.normal(size=(concept_count, concept_count)) / concept_count
    return Surrogate(
        hidden_bias=rng.normal(size=width),
        hidden_weights=rng.normal(size=(concept_count, width)) / concept_count**0.5,
        activation=activation,
        output_weights=output_weights,
        output_bias=rng.normal(size=output_count),
        link=link,
        target=output_count // 2,
        pairwise_weights=pairwise_weights + pairwise_weights.T if activation == "decay" else None,
    )
