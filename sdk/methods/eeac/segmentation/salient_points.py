"""Points on small objects that contrast with their surroundings, such as a sticker or a watermark.

Such objects fall between the coverage prompts, and SAM merges them into the object behind them. With m the mean
opponent color of a patch, a pixel's contrast is

    max over patch sizes of min over the 8 neighboring patches of ‖m(neighbor) − m(center)‖

The minimum makes an edge score low, since it resembles its neighbors along the edge.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

SALIENCY_EDGE_LENGTH = 64
_MAX_POINT_COUNT = 4
_PATCH_SIZES = (5, 9)  # pixels
_PATCH_MARGIN = 1  # pixels on each side that are excluded from the mean
_MIN_CONTRAST = 8  # in 8-bit levels
# RGB to intensity, red − green and blue − yellow.
_RGB_TO_OPPONENT = np.array([[0.3, 0.3, 0.3], [1, -1, 0], [-0.5, -0.5, 1]], np.float32).T


def find_salient_points(pixels: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Return the strongest local maxima of contrast.

    Args:
        pixels: RGB uint8 [SALIENCY_EDGE_LENGTH, SALIENCY_EDGE_LENGTH, 3].

    Returns:
        [point_count, 2], x and y in (0, 1): up to four points, the strongest first.
    """
    colors = pixels @ _RGB_TO_OPPONENT
    contrast = np.max([_compute_contrast(colors, patch_size) for patch_size in _PATCH_SIZES], 0)
    is_local_maximum = contrast == ndimage.maximum_filter(contrast, max(_PATCH_SIZES))
    peaks = np.argwhere(is_local_maximum & (contrast > _MIN_CONTRAST))
    strongest = peaks[np.argsort(-contrast[tuple(peaks.T)], kind="stable")[:_MAX_POINT_COUNT]]
    return (strongest[:, ::-1] + 0.5) / SALIENCY_EDGE_LENGTH


def _compute_contrast(colors: NDArray[np.float32], patch_size: int) -> NDArray[np.float32]:
    inner_size = patch_size - 2 * _PATCH_MARGIN
    means = ndimage.uniform_filter(colors, (inner_size, inner_size, 1))
    # A neighbor outside the image is infinitely different, so the minimum ignores it.
    padded = np.pad(means, ((patch_size, patch_size), (patch_size, patch_size), (0, 0)), constant_values=np.inf)
    offsets = (0, patch_size, 2 * patch_size)
    neighbors = [
        padded[y : y + SALIENCY_EDGE_LENGTH, x : x + SALIENCY_EDGE_LENGTH]
        for y in offsets
        for x in offsets
        if (y, x) != (patch_size, patch_size)
    ]
    return np.linalg.norm(np.array(neighbors) - means, axis=3).min(0)
