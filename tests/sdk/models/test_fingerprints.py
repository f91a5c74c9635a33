"""The expected values were computed by release 0.2.0. Stored files contain them, so they must never change."""

import numpy as np
import pytest

from sdk.models.classifier import PROBE_COUNT, Classifier
from sdk.models.fingerprints import compute_side_fingerprint

IMAGENET = {"size": (224, 224), "resize": 256, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
STRETCHED_BGR = {"size": (64, 80), "resize": "stretch", "mean": [0.5], "std": [0.25], "bgr": True}
INTEGER_STATISTICS = {"size": (8, 9), "resize": (9, 12), "mean": [0], "std": [1]}


@pytest.mark.parametrize(
    ("labels", "metadata", "expected"),
    [
        (["cat", "dog"], IMAGENET | {"output": "softmax"}, "7b5a5533ace94697ef3a136c71cf4a36"),
        (
            ["it's", "żółw", 'a"b'],
            STRETCHED_BGR | {"output": "sigmoid", "interpolation": "bicubic"},
            "98be6ad0638918d1a3a381d387fd1bdc",
        ),
        (["crack"], INTEGER_STATISTICS, "8d5762ba7b3a7c6c64ce32a1f6f1a8f9"),
    ],
)
def test_classifier_fingerprint_matches_released_value(labels, metadata, expected):
    logits = np.full((PROBE_COUNT, len(labels)), -2.0)
    card, _ = Classifier(None, labels, **metadata).build_card(logits, "weights")
    assert card.fingerprint == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "5bcca0b0d6813a3164a22b7b95f9939c"),
        ({"threshold": 0.25}, "9a2728118c2e4d5d9b8409cd8ce9aaab"),
        ({"margin": 1.5}, "d92481f3ab7ae7b34fa0717fb9453707"),
        ({"names": {1: "koło", 0: "it's"}}, "de68c0f670a932a84a9100bc79b0db78"),
        ({"offset": (0.125, -0.25)}, "273f67fdf2ee52ecbba77cd82b13e0c4"),
    ],
)
def test_side_fingerprint_matches_released_value(overrides, expected):
    settings = {"threshold": 0.5, "margin": None, "names": {}, "offset": (0.0, 0.0)} | overrides
    assert compute_side_fingerprint("backbone", "head", ("cat", "żółw"), (64, 80), **settings) == expected
