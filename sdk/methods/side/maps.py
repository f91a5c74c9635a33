"""A prototype's map: the part of its contribution that each cell of the feature grid supplies.

The values sum to the contribution. The *region* is the set of cells that carry it: of the cells whose value has the
contribution's sign, those that supply at least `MIN_RELATIVE_CELL_VALUE` times the mean of such cells.
"""

import base64
import math
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sdk.imaging.geometry import Box

MIN_RELATIVE_CELL_VALUE = 0.25
"""The excluded cells carry less than this fraction of the total by construction, and typically 3% of it."""
MAX_CELL_COUNT = 1 << 20

_STORED_DTYPE = np.dtype("<f2")
_MIN_MAGNITUDE = 1e-30
_MIN_RELATIVE_DENSITY = 1e-4  # gives every cell some density to divide by
_MIN_PIXEL_OVERLAP = 1e-6  # ignores the rounding error of a cell edge that coincides with a pixel edge


@dataclass(frozen=True, eq=False)
class CellMap:
    """Values on the feature grid, and the position of that grid in an image.

    Attributes:
        values: float32 [grid_height, grid_width].
        offset: The (x, y) shift of the lines between cells, in cells.
        bounds: The part of the image that the grid covers, in pixels.
        image_size: The width and height of the image.
        stored_region: The region, if `values` was rounded for storage and might no longer determine it.
        stored_text: The text that `values` was decoded from. Rounding them again could give another text.
    """

    values: NDArray[np.float32]
    offset: tuple[float, float]
    bounds: Box
    image_size: tuple[int, int]
    stored_region: NDArray[np.bool_] | None = None
    stored_text: str | None = None

    @property
    def region(self) -> NDArray[np.bool_]:
        """The cells that carry the contribution, as bool [grid_height, grid_width]."""
        return find_region(self.values) if self.stored_region is None else self.stored_region

    def compute_heatmap(self) -> NDArray[np.float32]:
        """Return float32 [height, width], in which the pixels of each cell sum to that cell's value.

        Within a cell, the value is distributed like a bilinear interpolation: more lies toward stronger neighbors.
        """
        row_overlaps, column_overlaps = self._compute_overlaps((0, 0, *self.image_size), self.image_size)
        magnitudes = np.abs(self.values) / max(np.abs(self.values).max(), _MIN_MAGNITUDE) + _MIN_RELATIVE_DENSITY
        density = _compute_interpolation(row_overlaps).T @ magnitudes @ _compute_interpolation(column_overlaps)
        cell_factors = self.values / (row_overlaps @ density @ column_overlaps.T)
        density *= row_overlaps.T @ cell_factors @ column_overlaps
        return density

    def compute_mask(self, box: Box | None = None, size: tuple[int, int] | None = None) -> NDArray[np.bool_]:
        """Return bool [height, width], true for the pixels that overlap the region.

        Args:
            box: The part of the image to return. The default is the whole image.
            size: The width and height to which `box` is scaled. The default is the image's.
        """
        row_overlaps, column_overlaps = self._compute_overlaps(box or (0, 0, *self.image_size), size or self.image_size)
        return row_overlaps.T @ self.region.astype(np.float32) @ column_overlaps > _MIN_PIXEL_OVERLAP

    def _compute_overlaps(self, box: Box, size: tuple[int, int]) -> list[NDArray[np.float32]]:
        """For the rows and then the columns, return the fraction [cells, pixels] of each pixel that a cell covers."""
        overlaps = []
        for axis in (1, 0):
            fractions = compute_cell_edges(self.values.shape[1 - axis], self.offset[axis])
            image_edges = self.bounds[axis] + fractions * (self.bounds[axis + 2] - self.bounds[axis])
            edges = (image_edges - box[axis]) * size[axis] / (box[axis + 2] - box[axis])
            covered = np.clip(edges[:, None] - np.arange(size[axis]), 0, 1)
            overlaps.append(np.diff(covered, axis=0).astype(np.float32))
        return overlaps


def find_region(values: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Return the region of each map in `values` [..., grid_height, grid_width], as booleans of the same shape."""
    cell_axes = (-2, -1)
    supporting = np.maximum(values * np.sign(values.sum(cell_axes, keepdims=True)), 0)
    cell_counts = (supporting > 0).sum(cell_axes, keepdims=True)
    return supporting * cell_counts > MIN_RELATIVE_CELL_VALUE * supporting.sum(cell_axes, keepdims=True)


def compute_cell_edges(cell_count: int, offset: float) -> NDArray[np.float64]:
    """Return the `cell_count + 1` edges along one axis, from 0 to 1. The inner ones are shifted by `offset` cells."""
    edges = np.arange(cell_count + 1, dtype=np.float64)
    edges[1:-1] += offset
    return edges / cell_count


def _compute_interpolation(overlaps: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the weights [cells, pixels] of linear interpolation between the centers of the cells in `overlaps`."""
    pixel_indices = np.arange(overlaps.shape[1])
    centers = overlaps @ pixel_indices / overlaps.sum(1)
    return np.array([np.interp(pixel_indices, centers, cell) for cell in np.eye(len(overlaps))], np.float32)


def encode_cells(cell_map: CellMap) -> str:
    """Encode a map as Base64 of zlib of its float16 values, followed by one bit per cell for the region."""
    if cell_map.stored_text is not None:
        return cell_map.stored_text
    payload = cell_map.values.astype(_STORED_DTYPE).tobytes() + np.packbits(cell_map.region).tobytes()
    return base64.b64encode(zlib.compress(payload, 1)).decode()


def decode_cells(text: str, grid: tuple[int, int], total: float) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Invert `encode_cells`, and correct the rounding so that the values sum to `total`.

    Raises:
        ValueError: `text` does not encode a finite map of `grid`.
    """
    cell_count = grid[0] * grid[1]
    if cell_count > MAX_CELL_COUNT:
        raise ValueError(f"its grid has over {MAX_CELL_COUNT:,} cells")
    value_bytes = cell_count * _STORED_DTYPE.itemsize
    expected_bytes = value_bytes + math.ceil(cell_count / 8)
    try:
        payload = zlib.decompressobj().decompress(base64.b64decode(text), expected_bytes + 1)
    except zlib.error as error:
        raise ValueError("a map cannot be decompressed") from error
    if len(payload) != expected_bytes:
        raise ValueError(f"a map does not have the {cell_count} cells of its grid")
    values = np.frombuffer(payload, _STORED_DTYPE, cell_count).astype(np.float32).reshape(grid)
    region = np.unpackbits(np.frombuffer(payload, np.uint8, offset=value_bytes), count=cell_count).reshape(grid) == 1
    if not np.isfinite(values).all() or not region.any():
        raise ValueError("a map is not finite, or has no region")
    weights = np.abs(values) if values.any() else region.astype(np.float32)
    return values + weights * np.float32((total - values.sum()) / weights.sum()), region
