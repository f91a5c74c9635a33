"""The paper's concepts: overlapping masks from a grid of points, with SAM's default quality thresholds."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sdk.core.progress import track_progress
from sdk.methods.eeac.segmentation.coverage import generate_grid_points
from sdk.methods.eeac.segmentation.segmenter import Prompter

POINTS_PER_EDGE = 32
_MIN_PREDICTED_IOU = 0.88
_MIN_STABILITY = 0.95
_MAX_PAIRWISE_IOU = 0.7


def generate_overlapping_masks(prompt: Prompter, max_count: int) -> Iterator[NDArray[np.bool_]]:
    """Prompt at every grid point, and apply non-maximum suppression to the masks.

    Args:
        prompt: Returns the image's mask candidates at given points.
        max_count: The maximum number of masks.

    Yields:
        Square bool masks, in descending order of predicted IoU.
    """
    point_rows = np.split(generate_grid_points(POINTS_PER_EDGE), POINTS_PER_EDGE)
    candidates = [
        candidate
        for points in track_progress(point_rows, "Segmenting", unit="row")
        for candidate in prompt(points)
        if candidate.iou > _MIN_PREDICTED_IOU and candidate.stability >= _MIN_STABILITY
    ]
    retained: list[NDArray[np.bool_]] = []
    for candidate in sorted(candidates, key=lambda candidate: -candidate.iou):
        if len(retained) >= max_count:
            return
        if not any(_is_near_duplicate(candidate.mask, mask) for mask in retained):
            retained.append(candidate.mask)
            yield candidate.mask


def _is_near_duplicate(first: NDArray[np.bool_], second: NDArray[np.bool_]) -> bool:
    return bool(np.count_nonzero(first & second) > _MAX_PAIRWISE_IOU * np.count_nonzero(first | second))
