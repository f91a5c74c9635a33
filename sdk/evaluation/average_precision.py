"""Average precision: the mean, over a label's images, of the precision at each one's score."""

import numpy as np
from numpy.typing import NDArray


def compute_average_precisions(scores: NDArray, label_matrix: NDArray[np.bool_]) -> list[float | None]:
    """Return each label's average precision, or None if no image has it. Both arguments are [images, labels]."""
    results: list[float | None] = []
    for label_scores, is_positive in zip(scores.T, label_matrix.T, strict=True):
        positive_scores = np.sort(label_scores[is_positive])
        # Images with equal scores are accepted together.
        true_counts = len(positive_scores) - np.searchsorted(positive_scores, positive_scores)
        accepted_counts = len(label_scores) - np.searchsorted(np.sort(label_scores), positive_scores)
        results.append(float((true_counts / accepted_counts).mean()) if len(positive_scores) else None)
    return results


def compute_mean_average_precision(scores: NDArray, label_matrix: NDArray[np.bool_]) -> float | None:
    """Return the mean over the labels that occur in `label_matrix`, or None if none does."""
    values = [value for value in compute_average_precisions(scores, label_matrix) if value is not None]
    return float(np.mean(values)) if values else None
