"""Finding resized, re-encoded, mirrored and rotated copies of training images, by their thumbnails."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

THUMBNAIL_SHAPE = (16, 16, 3)
_KEY_EDGE_LENGTH = 4
_NEIGHBOR_COUNT = 8
# With these limits, copies at half size and JPEG quality 60 are found for every magnetic tile and half of the traffic
# signs, which are tiny. Of images from other groups, 3 of 71 tiles and 0 of 314 signs are matched.
_MAX_RMS_DIFFERENCE = 8.0  # in 8-bit levels
_MAX_SAMPLE_DIFFERENCE = 40
# Images from a fixed camera are all alike. A copy is much closer to its original than to the other neighbors.
_MAX_DISTANCE_RATIO = 0.35
_SEARCH_TOLERANCE = 1.0  # KDTree's `eps`: an exact search in 16 dimensions approaches quadratic time


def create_thumbnail(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Reduce uint8 RGB [height, width, 3] to `THUMBNAIL_SHAPE`."""
    return np.asarray(Image.fromarray(pixels).resize(THUMBNAIL_SHAPE[:2], Image.Resampling.BILINEAR))


def find_copies(thumbnails: NDArray[np.uint8], originals: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return a mask of the `thumbnails` that are copies of one of `originals`. Both are uint8 [images, 16, 16, 3]."""
    is_copy = np.zeros(len(thumbnails), bool)
    if len(originals) < 2 or not len(thumbnails):
        return is_copy
    neighbor_count = min(_NEIGHBOR_COUNT, len(originals))
    _, neighbors = KDTree(_compute_keys(originals)).query(_compute_keys(thumbnails), neighbor_count, _SEARCH_TOLERANCE)
    for index, candidates in enumerate(neighbors):
        differences = np.abs(originals[candidates].astype(np.float32) - thumbnails[index])
        distances = np.sqrt(np.square(differences).mean((1, 2, 3)))
        max_distance = min(_MAX_RMS_DIFFERENCE, _MAX_DISTANCE_RATIO * distances.max())
        is_copy[index] = ((distances <= max_distance) & (differences.max((1, 2, 3)) <= _MAX_SAMPLE_DIFFERENCE)).any()
    return is_copy


def find_reoriented_copies(thumbnails: NDArray[np.uint8], originals: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Like `find_copies`, for copies that are mirrored, rotated by a multiple of 90 degrees, or both."""
    # Within each class, this also matches 1 of 219 test tiles and 2 of 860 test signs with a training image.
    rotations = [np.rot90(thumbnails, turn_count, axes=(1, 2)) for turn_count in range(4)]
    variants = rotations[1:] + [np.flip(rotation, axis=2) for rotation in rotations]
    return np.logical_or.reduce([find_copies(variant, originals) for variant in variants])


def _compute_keys(thumbnails: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return the mean brightness of each cell of a 4 × 4 grid."""
    cell_length = THUMBNAIL_SHAPE[0] // _KEY_EDGE_LENGTH
    cells = thumbnails.reshape(len(thumbnails), _KEY_EDGE_LENGTH, cell_length, _KEY_EDGE_LENGTH, -1)
    return cells.mean((2, 4), dtype=np.float32).reshape(len(thumbnails), -1)
