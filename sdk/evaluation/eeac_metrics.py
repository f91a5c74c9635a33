"""EEAC's metrics: mean insertion and deletion areas, beside those of two rankings that ignore the classifier."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, dataclass
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from sdk.errors import DatasetError
from sdk.evaluation.insertion_deletion import CurveAreas, compute_curve_areas

if TYPE_CHECKING:
    from sdk.methods.eeac.explanation import ConceptExplanation
    from sdk.methods.eeac.game import Game


@dataclass(frozen=True)
class EeacMetrics:
    """Means over the images of a data set.

    Attributes:
        images: Number of images evaluated.
        areas: Curve areas with the concepts ranked by their Shapley values.
        random_areas: Curve areas with the concepts in a random order.
        largest_first_areas: Curve areas with the concepts ranked by size.
        concepts: Number of concepts per image.
        calls: Number of classifier calls per explanation.
    """

    images: int
    areas: CurveAreas
    random_areas: CurveAreas
    largest_first_areas: CurveAreas
    concepts: float
    calls: float

    def to_dict(self) -> dict[str, float]:
        """Return the flat mapping that `sidelight evaluate --json` prints."""
        record: dict[str, float] = {"images": self.images}
        areas_by_prefix = {"": self.areas, "random_": self.random_areas, "largest_first_": self.largest_first_areas}
        for prefix, areas in areas_by_prefix.items():
            record |= {prefix + name: area for name, area in asdict(areas).items()}
        return record | {"concepts": self.concepts, "calls": self.calls}


def compute_eeac_metrics(samples: Iterable[tuple[ConceptExplanation, Game]], seed: int) -> EeacMetrics:
    """Compute EEAC's metrics.

    Args:
        samples: Each image's explanation, and the game over the same concepts.
        seed: Seed of the random order.

    Raises:
        DatasetError: If `samples` is empty.
    """
    areas, random_areas, largest_first_areas = [], [], []
    concept_counts, call_counts = [], []
    for explanation, game in samples:
        random_values = np.random.default_rng(seed).random(len(explanation.concepts))
        areas.append(compute_curve_areas(game, explanation.values))
        random_areas.append(compute_curve_areas(game, random_values, random_values))
        largest_first_areas.append(compute_curve_areas(game, game.concepts.areas, game.concepts.areas))
        concept_counts.append(len(explanation.concepts))
        call_counts.append(explanation.calls)
    if not areas:
        raise DatasetError("There is no readable image to evaluate.")
    return EeacMetrics(
        images=len(areas),
        areas=_average_areas(areas),
        random_areas=_average_areas(random_areas),
        largest_first_areas=_average_areas(largest_first_areas),
        concepts=fmean(concept_counts),
        calls=fmean(call_counts),
    )


def _average_areas(areas: Sequence[CurveAreas]) -> CurveAreas:
    return CurveAreas(*np.mean([astuple(image_areas) for image_areas in areas], axis=0).tolist())
