import math

import pytest
import torch

from export.training.losses import compute_asymmetric_loss, compute_ocla_loss

SCORES = torch.tensor([[0.3, 0.8, 0.02]], dtype=torch.float64)


def test_asymmetric_loss_matches_paper_formula():
    expected = -math.log(0.3) - 0.75**2 * math.log(0.25)  # the third class lies within the margin
    assert compute_asymmetric_loss(SCORES.logit(), torch.tensor([0]), 2, 0.05).item() == pytest.approx(expected)


def test_asymmetric_loss_has_gradient_for_confident_error():
    logits = torch.tensor([[-200.0, 200.0]], requires_grad=True)
    compute_asymmetric_loss(logits, torch.tensor([0]), 1, 0.0).backward()
    assert logits.grad.tolist() == [[-1, 1]]


@pytest.mark.parametrize("true_class", [0, 1, 2])
def test_ocla_loss_matches_unsimplified_paper_formula(true_class):
    scores = SCORES[0].tolist()
    true_score = scores[true_class]
    negative_loss = sum(max(score - 0.5, 0) for index, score in enumerate(scores) if index != true_class)
    expected = negative_loss + 3 * max(true_score - 0.5, 0) - 3 * (true_score - 0.5)
    assert compute_ocla_loss(SCORES.logit(), torch.tensor([true_class]), strength=3).item() == pytest.approx(expected)
