"""Insertion and deletion curves: the class score as concepts are revealed, or hidden, in order of importance.

The paper's curves have one step per concept. x runs from 1/n to 1, and y is min(score / score of the full image, 1).
That rewards large concepts, so both curves are also measured against the fraction of pixels. There a step costs the
concept's area, so concepts are ranked by value per pixel.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from sdk.methods.eeac.game import Game

_MIN_AREA = 1e-9  # avoids a division by zero for an empty concept
_MIN_SCORE = 1e-30  # avoids a division by zero for a score that underflows


@dataclass(frozen=True)
class CurveAreas:
    """Areas under the curves, each in [0, 1]. High insertion and low deletion areas are good.

    Attributes:
        insertion: Area under the insertion curve, with one step per concept.
        deletion: Area under the deletion curve, with one step per concept.
        insertion_by_pixels: Area under the insertion curve against the fraction of visible pixels.
        deletion_by_pixels: Area under the deletion curve against the fraction of visible pixels.
    """

    insertion: float
    deletion: float
    insertion_by_pixels: float
    deletion_by_pixels: float


def compute_curve_areas(
    game: Game, values: NDArray[np.floating], densities: NDArray[np.floating] | None = None
) -> CurveAreas:
    """Compute the areas under the insertion and deletion curves for one ranking of an image's concepts.

    Args:
        game: The image's game, from `Explainer.game`.
        values: Float `[concept_count]`. Ranks the concepts, highest first, for the per-concept curves.
        densities: Float `[concept_count]`. Ranks the concepts for the per-pixel curves. Defaults to `values` divided
            by the concepts' areas.

    Returns:
        The four areas.
    """
    from scipy.integrate import trapezoid  # evaluating a SIDE model must not load SciPy

    if densities is None:
        densities = values / game.concepts.areas.clip(_MIN_AREA)
    concept_count = len(values)
    order = np.argsort(-np.stack([values, densities]), axis=1, kind="stable")
    ranks = np.argsort(order, axis=1)
    inserted = ranks[:, None] < np.arange(concept_count + 1)[:, None]
    coalitions = np.stack([inserted, ~inserted], axis=1)  # [ranking, insertion or deletion, step, concept]

    # The curves share coalitions, and each distinct one costs a classifier call.
    distinct_coalitions, inverse_indices = np.unique(coalitions.reshape(-1, concept_count), axis=0, return_inverse=True)
    relative_scores = np.minimum(game(distinct_coalitions) / max(game.score, _MIN_SCORE), 1)
    curves_by_value, curves_by_density = relative_scores[inverse_indices].reshape(2, 2, -1)

    visible_fractions = game.concepts.compute_area_fraction(game.concepts.get_visible_regions(coalitions[1]))
    per_concept_areas = trapezoid(curves_by_value[:, 1:], dx=1 / concept_count)
    per_pixel_areas = np.abs(trapezoid(curves_by_density, visible_fractions))  # deletion runs from 1 down to 0
    return CurveAreas(*per_concept_areas.tolist(), *per_pixel_areas.tolist())
