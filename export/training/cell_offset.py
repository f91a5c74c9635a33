"""Measures the offset between a backbone's cells and their receptive fields.

Each strided convolution with symmetric padding shifts the receptive field up and to the left. The measurement pastes
a random patch into an image, and compares its position with the centroid of the cells that change.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from export.models.heads.base import scale_by_sqrt_norm
from export.training.extraction import FeatureExtractor

_MAX_IMAGE_COUNT = 6
_PROBES_PER_IMAGE = 5
_BLOCKS_PER_EDGE = 4
_MIN_GRID_EDGE_LENGTH = 4  # a smaller grid has too few interior cells
_CENTROID_EXPONENT = 4  # concentrates the weight on the cells that change most
_MIN_WEIGHT = 1e-300  # avoids 0 / 0 if no cell changes
_NOISE_LEVEL = 0.1  # in cells
_MAX_OFFSET = 0.5  # in cells; the limit of the card's field


def measure_cell_offset(extractor: FeatureExtractor, images: Sequence[NDArray[np.uint8]]) -> tuple[float, float]:
    """Measure the card's `offset`.

    Args:
        extractor: The backbone.
        images: uint8 RGB [height, width, 3] at the backbone's input size. Only a few of them are used.

    Returns:
        The (x, y) shift in cells, each in [-0.5, 0.5]. It is (0, 0) if it is too small to measure.
    """
    grid = extractor.infer_output_shape()[:2]
    if min(grid) < _MIN_GRID_EDGE_LENGTH:
        return 0.0, 0.0
    rng = np.random.default_rng(0)
    stride = 1 + len(images) // (_MAX_IMAGE_COUNT + 1)
    offsets = np.concatenate([_measure_probe_offsets(extractor, image, grid, rng) for image in images[::stride]])
    y, x = np.median(offsets, axis=0).clip(-_MAX_OFFSET, _MAX_OFFSET).round(2).tolist()
    return (x, y) if max(abs(x), abs(y)) > _NOISE_LEVEL else (0.0, 0.0)


def _measure_probe_offsets(
    extractor: FeatureExtractor, image: NDArray[np.uint8], grid: tuple[int, int], rng: np.random.Generator
) -> NDArray[np.float64]:
    """Return the (y, x) offset in cells of each probe, as [probes, 2]."""
    cell_size = np.array(extractor.preprocessing.size) / grid
    patch_size = np.ceil(cell_size).astype(int)
    corners = (rng.uniform(1, np.subtract(grid, 2), (_PROBES_PER_IMAGE, 2)) * cell_size).astype(int)
    batch = np.repeat(image[None], 1 + _PROBES_PER_IMAGE, axis=0)  # the first image remains unmodified
    block_indices = np.ix_(*(_BLOCKS_PER_EDGE * np.arange(length) // length for length in patch_size))
    for probe, (top, left) in zip(batch[1:], corners, strict=True):
        blocks = 255 * rng.integers(2, size=(_BLOCKS_PER_EDGE, _BLOCKS_PER_EDGE, 3))
        probe[top : top + patch_size[0], left : left + patch_size[1]] = blocks[block_indices]

    cells = scale_by_sqrt_norm(extractor.extract(batch).flatten(1, 2))
    changes = (cells[1:] - cells[:1]).norm(dim=2).double().cpu().numpy()
    weights = changes**_CENTROID_EXPONENT + _MIN_WEIGHT
    cell_centers = np.indices(grid).reshape(2, -1).T + 0.5
    centroids = weights @ cell_centers / weights.sum(1, keepdims=True)
    return (corners + patch_size / 2) / cell_size - centroids
