import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from export.models.thresholds import (
    Thresholds,
    compute_bias_shift,
    compute_default_thresholds,
    compute_precision_thresholds,
)
from sdk.errors import SidelightError
from sdk.methods.side.outputs import find_activated_classes
from sdk.models.card import SideCard


def generate_logits_and_classes(image_count, seed, separation=3.0):
    rng = np.random.default_rng(seed)
    classes = rng.integers(10, size=image_count)
    return rng.normal(-3, 1.5, (image_count, 10)) + separation * np.eye(10)[classes], classes


@given(arrays(np.float32, (5, 3), elements=st.integers(-9, 9)), st.floats(0.01, 0.99), st.none() | st.floats(0, 5))
def test_thresholds_agree_with_explanation_status(logits, threshold, margin):
    side_card = SideCard(1, (1, 1), (((0, 1.0),),) * 3, 0.0, threshold, margin)
    expected = [len(find_activated_classes(side_card, row)) == 1 for row in logits]
    assert Thresholds(threshold, margin).is_decided(logits).tolist() == expected


def test_default_thresholds_decide_90_percent_where_a_threshold_alone_cannot():
    test_logits, _ = generate_logits_and_classes(5000, 0)
    assert max(Thresholds(threshold).is_decided(test_logits).mean() for threshold in np.linspace(0.05, 0.95, 19)) < 0.7
    held_out_logits, _ = generate_logits_and_classes(300, 1)
    shift = compute_bias_shift(held_out_logits)
    thresholds = compute_default_thresholds(held_out_logits + shift)
    assert thresholds.threshold == 0.5
    assert 0.94 < thresholds.is_decided(test_logits + shift).mean() < 0.99  # novelty rejects about 4% more


def test_precision_thresholds_hold_on_new_images_with_95_percent_confidence():
    test_logits, test_classes = generate_logits_and_classes(20_000, 0)
    decided_masks = [
        compute_precision_thresholds(*generate_logits_and_classes(1500, seed), 0.8).is_decided(test_logits)
        for seed in range(1, 41)
    ]
    assert (test_logits.argmax(1) == test_classes).mean() < 0.7
    assert sum((test_logits.argmax(1) == test_classes)[mask].mean() < 0.8 for mask in decided_masks) <= 2
    assert min(mask.mean() for mask in decided_masks) > 0.1


@pytest.mark.parametrize(
    ("image_count", "separation", "precision", "message"),
    [
        (100, 20, 0.95, "that takes 104 even if all are correct"),
        (2000, 1, 0.95, "needs to be more accurate"),
        (150, 4, 0.95, "Pass more images as `held_out=`"),
        (500, 9, 95, "between 0 and 1"),
    ],
)
def test_precision_thresholds_reject_unsupported_precision(image_count, separation, precision, message):
    with pytest.raises(SidelightError, match=message):
        compute_precision_thresholds(*generate_logits_and_classes(image_count, 0, separation), precision)
