"""How closely two models' predictions and explanations agree. `verify_model` and export's precision check use it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sdk.errors import DatasetError
from sdk.explainer import Explainer
from sdk.imaging.decoding import ImageLike
from sdk.imaging.geometry import Box
from sdk.methods.side.maps import decode_cells
from sdk.models.card import CLASS_MAP_OUTPUT_NAMES, Precision

Prediction = dict[str, Any]
"""The compared fields of an explanation's `to_dict()`, or only its label and score."""

_COMPARED_FIELDS = ("label", "score", "evidence", "grid", "cells", "status", "novelty", "fingerprint", "precision")
_MIN_TOTAL_CONTRIBUTION = 1e-6  # avoids a division by zero
_MAX_BOX_GAP = 1e-3  # in pixels: the boxes of adjacent cells may be this far apart through rounding
_MIN_REGION_IOU = 0.5
_DESCRIPTIONS = {
    "labels": "same label {:.1%}",
    "score_error": "score error {:.3f}",
    "contribution_error": "contribution error {:.1%}",
    "map_error": "map error {:.1%}",
    "boxes": "same region {:.1%}",
    "statuses": "same status {:.1%}",
    "novelty_error": "novelty error {:.3f}",
    "unknown_error": "excess unknown {:.1%}",
}


@dataclass(frozen=True)
class Agreement:
    """How closely a model agrees with a reference. A value is None if either lacks what it compares.

    `labels`, `statuses` and `unknown_error` cover all images, and the others those whose labels agree.

    Attributes:
        labels: Fraction of images with the same top class.
        score_error: Mean absolute difference in that class's score.
        contribution_error: Σ|difference| / Σ|reference| over that class's prototype contributions.
        boxes: Fraction of images on which the regions of the reference's first prototype have an IoU of at least 0.5.
            For a file with no maps, its peaks must be in the same or adjacent cells.
        map_error: Σ|difference| / Σ|reference| over the cells of the prototypes' maps, or of the class activation map.
        statuses: Fraction of images with the same status.
        novelty_error: Mean absolute difference in novelty.
        unknown_error: By how much the fraction of "unknown" images exceeds the reference's, or 0.
    """

    labels: float
    score_error: float
    contribution_error: float | None = None
    boxes: float | None = None
    map_error: float | None = None
    statuses: float | None = None
    novelty_error: float | None = None
    unknown_error: float | None = None

    def list_violations(self, tolerance: "Agreement") -> list[str]:
        """Describe each error above its limit in `tolerance`, and each fraction below it."""
        violations = []
        for name, value in asdict(self).items():
            limit = getattr(tolerance, name)
            if value is None or limit is None:
                continue
            description = f"{name.replace('_', ' ')} {value:.3f}"
            # The comparisons are negated so that NaN is a violation.
            if name.endswith("error"):
                if not value <= limit:
                    violations.append(f"{description}, over {limit}")
            elif not value >= limit:
                violations.append(f"{description}, under {limit}")
        return violations

    def __str__(self) -> str:
        values = asdict(self)
        return ", ".join(text.format(values[name]) for name, text in _DESCRIPTIONS.items() if values[name] is not None)


TOLERANCES: dict[Precision, Agreement] = {
    "fp32": Agreement(
        0.99, 0.001, 0.002, boxes=0.98, map_error=0.004, statuses=0.98, novelty_error=0.005, unknown_error=0.01
    ),
    "fp16": Agreement(
        0.97, 0.02, 0.04, boxes=0.95, map_error=0.08, statuses=0.94, novelty_error=0.03, unknown_error=0.03
    ),
    "int8": Agreement(
        0.85, 0.08, 0.15, boxes=0.85, map_error=0.3, statuses=0.8, novelty_error=0.12, unknown_error=0.05
    ),
}
"""The required agreement, by the lower precision of the two models, from strictest to loosest."""


def generate_predictions(explainer: Explainer, images: Iterable[ImageLike]) -> Iterator[Prediction]:
    """Yield each image's SIDE explanation or class activation map or, if there is neither, its top label and score."""
    if explainer.card.side or CLASS_MAP_OUTPUT_NAMES[0] in explainer.backend.output_names:
        explanations = explainer.explain_many(images, "side" if explainer.card.side else "cam")
        return (select_compared_fields(explanation.to_dict()) for explanation in explanations)
    labels = explainer.card.labels
    return ({"label": labels[scores.argmax()], "score": scores.max()} for scores in explainer.predict_scores(images))


def select_compared_fields(record: Mapping[str, Any]) -> Prediction:
    """Return the fields of a record that `compare_predictions` reads, without those that are None."""
    return {field: record[field] for field in _COMPARED_FIELDS if record.get(field) is not None}


def compare_predictions(pairs: Iterable[tuple[Prediction, Prediction]]) -> Agreement:
    """Measure the agreement between two models.

    Args:
        pairs: For each image, the model's prediction and the reference's.

    Raises:
        DatasetError: If `pairs` is empty.
    """
    label_matches, status_matches, box_matches, unknown_differences = [], [], [], []
    score_errors, novelty_errors, contribution_sums, map_sums = [], [], [], []
    for actual, expected in pairs:
        fields = {field for field in _COMPARED_FIELDS if None not in (actual.get(field), expected.get(field))}
        label_matches.append(actual["label"] == expected["label"])
        if "status" in fields:
            status_matches.append(actual["status"] == expected["status"])
        if "novelty" in fields:
            unknown_differences.append(int(actual["status"] == "unknown") - int(expected["status"] == "unknown"))
        if not label_matches[-1]:
            continue
        score_errors.append(abs(float(actual["score"]) - expected["score"]))
        if "novelty" in fields:
            novelty_errors.append(abs(actual["novelty"] - expected["novelty"]))
        if "cells" in fields:
            map_sums.append(_sum_differences({0: actual["cells"]}, {0: expected["cells"]}))
        if "evidence" not in fields:
            continue
        contribution_sums.append(
            _sum_differences(*(_collect_field(each, "contribution") for each in (actual, expected)))
        )
        if "grid" in fields:
            actual_maps, actual_regions = _decode_maps(actual)
            expected_maps, expected_regions = _decode_maps(expected)
            map_sums.append(_sum_differences(actual_maps, expected_maps))
            box_matches += _compare_first_regions(actual_regions, expected_regions)
        else:
            box_matches += _compare_first_boxes(_collect_field(actual, "box"), _collect_field(expected, "box"))
    if not label_matches:
        raise DatasetError("There is no image on which to compare the two models.")
    return Agreement(
        labels=fmean(label_matches),
        score_error=fmean(score_errors) if score_errors else 1.0,
        contribution_error=_compute_relative_error(contribution_sums),
        boxes=fmean(box_matches) if box_matches else None,
        map_error=_compute_relative_error(map_sums),
        statuses=fmean(status_matches) if status_matches else None,
        novelty_error=fmean(novelty_errors) if novelty_errors else None,
        unknown_error=max(fmean(unknown_differences), 0.0) if unknown_differences else None,
    )


def _collect_field(prediction: Prediction, field: str) -> dict[int, Any]:
    """Map each prototype of the predicted class to one field of its evidence, strongest first."""
    return {item["prototype"]: item[field] for item in prediction["evidence"] if item["label"] == prediction["label"]}


def _decode_maps(prediction: Prediction) -> tuple[dict[int, NDArray], dict[int, NDArray[np.bool_]]]:
    """Return the map and the region of each prototype of the predicted class."""
    maps, regions = {}, {}
    contributions = _collect_field(prediction, "contribution")
    for prototype, text in _collect_field(prediction, "map").items():
        maps[prototype], regions[prototype] = decode_cells(text, tuple(prediction["grid"]), contributions[prototype])
    return maps, regions


def _sum_differences(actual: Mapping[int, ArrayLike], expected: Mapping[int, ArrayLike]) -> tuple[float, float]:
    """Return Σ|actual - expected| and Σ|expected|. A missing key counts as 0."""
    keys = actual.keys() | expected.keys()
    difference = sum(np.abs(np.subtract(actual.get(key, 0), expected.get(key, 0))).sum() for key in keys)
    return float(difference), float(sum(np.abs(values).sum() for values in expected.values()))


def _compute_relative_error(sums: list[tuple[float, float]]) -> float | None:
    """Divide the totals, because a mean of ratios would be dominated by the images that have almost no evidence."""
    if not sums:
        return None
    differences, magnitudes = zip(*sums, strict=True)
    return sum(differences) / max(sum(magnitudes), _MIN_TOTAL_CONTRIBUTION)


def _compare_first_regions(actual: Mapping[int, NDArray], expected: Mapping[int, NDArray]) -> list[bool]:
    """Return whether the reference's first prototype has a matching region, or no value if it has no evidence."""
    return [
        prototype in actual
        and (actual[prototype] & region).sum() >= _MIN_REGION_IOU * (actual[prototype] | region).sum()
        for prototype, region in list(expected.items())[:1]
    ]


def _compare_first_boxes(actual: Mapping[int, Box], expected: Mapping[int, Box]) -> list[bool]:
    """Like `_compare_first_regions`, for the peak cells of a file that has no maps."""
    return [
        prototype in actual and _are_boxes_touching(actual[prototype], box)
        for prototype, box in list(expected.items())[:1]
    ]


def _are_boxes_touching(first: Box, second: Box) -> bool:
    return all(
        first[axis] <= second[axis + 2] + _MAX_BOX_GAP and second[axis] <= first[axis + 2] + _MAX_BOX_GAP
        for axis in (0, 1)
    )
