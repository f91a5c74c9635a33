import itertools

import numpy as np
import pytest
from scipy import special, stats

from sdk.kernels.permutations import compute_marginal_contributions, sample_permutations
from tests.surrogates import SURROGATE_CASES, create_random_surrogate

ACTIVATIONS = {
    "none": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: x.clip(0),
    "sigmoid": special.expit,
    "decay": lambda x: np.exp(-x),
}
LINKS = {"identity": lambda x: x, "sigmoid": special.expit, "softmax": special.softmax}


def compute_reference_value(model, coalition):
    hidden = ACTIVATIONS[model.activation](model.hidden_bias + coalition @ model.hidden_weights)
    logits = (hidden if model.output_weights is None else hidden @ model.output_weights) + model.output_bias
    if model.pairwise_weights is not None:
        logits = logits + coalition @ np.triu(model.pairwise_weights) @ coalition
    return LINKS[model.link](logits)[model.target]


@pytest.mark.parametrize("case", SURROGATE_CASES)
def test_marginal_contributions_match_reference_formula(case):
    model = create_random_surrogate(*case)
    concept_count = len(model.hidden_weights)
    permutations = sample_permutations(concept_count, 3, 6, seed=9)
    all_marginals = compute_marginal_contributions(model, 3, 6, seed=9)
    for permutation, marginals in zip(permutations, all_marginals, strict=True):
        values = [compute_reference_value(model, np.argsort(permutation) < size) for size in range(concept_count + 1)]
        np.testing.assert_allclose(marginals[permutation], np.diff(values), atol=3e-5 * max(1, np.abs(values).max()))


def test_sample_permutations_is_uniform_and_antithetic():
    permutations = sample_permutations(4, 0, 48_000, seed=1)
    assert np.array_equal(permutations[1::2], permutations[::2, ::-1])
    counts = [(permutations[::2] == permutation).all(1).sum() for permutation in itertools.permutations(range(4))]
    assert sum(counts) == 24_000
    assert stats.chisquare(counts).pvalue > 0.001


def test_sample_permutations_depends_only_on_seed_and_index():
    assert np.array_equal(sample_permutations(128, 0, 9, 5)[7:], sample_permutations(128, 7, 2, 5))
    assert not np.array_equal(sample_permutations(128, 0, 1, 5), sample_permutations(128, 0, 1, 6))


def test_sample_permutations_rejects_too_many_concepts():
    with pytest.raises(ValueError, match="128"):
        sample_permutations(129, 0, 1, 0)
