from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from sdk.evaluation.side_metrics import compute_side_metrics
from sdk.imaging.geometry import Preprocessing
from sdk.methods.side.outputs import build_side_explanation
from sdk.models.card import Card, SideCard
from sdk.models.gallery import Gallery
from sdk.preprocessing.view import View

SHEET = (((0, 2.0), (1, 1.0)), ((1, 0.5), (2, 1.0)), ((3, 1.0),))
CARD = Card(("a", "b", "c"), Preprocessing((8, 8)), "sigmoid", "f", side=SideCard(5, (2, 4), SHEET, -1.0))
VIEW = View((400, 100), (0, 0, 400, 100), (0, 0, 400, 100), np.zeros((1, 4, 3), np.uint8))


def build_explanation(maxima, minima=(0, 0, 0, 0), target=None):
    """Every maximum is in cell 1, and every minimum in cell 6."""
    peaks = np.array([[*maxima, 0], [*minima, 0]], np.float32)
    activations = peaks[0].clip(0) + peaks[1].clip(None, 0)
    logits = np.array(
        [sum(weight * activations[prototype] for prototype, weight in row) - 1 for row in SHEET], np.float32
    )
    outputs = {"logits": logits, "prototypes": activations, "peaks": peaks, "places": np.repeat([[1], [6]], 5, 1)}
    return build_side_explanation(CARD, Gallery(None, "f"), VIEW, outputs, target)


def test_negative_contribution_is_located_at_minimum():
    explanation = build_explanation(maxima=(3, 1, 0, 0), minima=(0.5, -3, 0, 0))
    positive, negative = explanation.evidence
    assert (positive.contribution, positive.box, positive.counter_box) == (6, (100, 0, 200, 50), None)
    assert (negative.contribution, negative.box, negative.counter_box) == (-2, (200, 50, 300, 100), (100, 0, 200, 50))
    assert (explanation.heatmap()[10, 150], explanation.heatmap()[70, 250], explanation.heatmap()[10, 10]) == (7, -3, 0)


@pytest.mark.parametrize(
    ("maxima", "status", "activated", "evidence_labels"),
    [
        ((1, 0, 0, 0), "decided", ["a"], {"a"}),
        ((1, 0, 3, 0), "several", ["b", "a"], {"a", "b"}),
        ((0, 0, 0, 0.5), "none", [], {"c"}),
    ],
)
def test_evidence_covers_activated_classes_or_top_class(maxima, status, activated, evidence_labels):
    explanation = build_explanation(maxima)
    assert (explanation.status, explanation.activated, {item.label for item in explanation.evidence}) == (
        status,
        activated,
        evidence_labels,
    )


def test_target_is_explained_instead_of_top_class():
    explanation = build_explanation((1, 0, 0, 0), target=2)
    assert (
        explanation.label,
        explanation.predicted,
        explanation.logit,
        [item.label for item in explanation.evidence],
    ) == ("c", "a", -1, ["c"])
    assert explanation.score == pytest.approx(1 / (1 + np.e))


def test_side_metrics_match_paper_definitions():
    predictions = [
        (build_explanation((1, 0, 0, 0)), "a"),
        (build_explanation((1, 0, 3, 0)), "b"),
        (build_explanation((0, 0, 0, 0.5)), "a"),
    ]
    metrics = compute_side_metrics(CARD.side, predictions)
    assert (metrics.accuracy, metrics.ocla, metrics.global_size, metrics.local_size) == (
        2 / 3,
        1 / 3,
        4,
        (2 + 3 + 1) / 3,
    )


def test_precision_ignores_correct_predictions_of_unknown_images():
    decided = build_explanation((1, 0, 0, 0))
    metrics = compute_side_metrics(CARD.side, [(decided, "b"), (replace(decided, status="unknown"), "a")])
    assert (metrics.accuracy, metrics.decided, metrics.precision) == (0.5, 0.5, 0)


def test_contributions_and_bias_sum_to_each_logit(explainer, toy_images):
    for path in toy_images[::8]:
        for index, label in enumerate(explainer.card.labels):
            explanation = explainer.explain(path, target=label)
            assert explanation.bias + sum(item.contribution for item in explanation.evidence) == pytest.approx(
                explanation.logits[index], abs=1e-4
            )


def test_overlay_lists_and_draws_evidence():
    overlay = build_explanation((1, 0, 3, 0)).build_overlay(np.zeros((100, 400, 3), np.uint8))
    assert (overlay.title, overlay.inset) == ("Not decided (b: 88%)", None)
    assert overlay.legend_lines[0][1] == "+3.00 · prototype 2 · for b"
    frame = Image.new("RGB", (400, 100))
    overlay.draw(frame)
    assert frame.getbbox() == pytest.approx((100, 0, 200, 50), abs=25)  # with its badge
