"""The framing of a prototype's region, which gallery patches and the close-ups beside them share."""

import math

import numpy as np
from numpy.typing import NDArray

from sdk.imaging.geometry import Box, expand_to_square, map_box_to_image
from sdk.methods.side.maps import CellMap, compute_cell_edges

# A region alone is hard to recognize, so a patch includes context.
_CONTEXT_SCALE = 1.5
_MIN_PATCH_FRACTION = 0.4  # of the edge length of the model's input


def find_main_component_box(cell_map: CellMap) -> Box:
    """Return the bounding box, in image pixels, of the region's connected component that carries the most."""
    components = _find_components(cell_map.region)
    cells = max(components, key=lambda cells: np.abs(cell_map.values[cells[:, 0], cells[:, 1]]).sum(), default=None)
    if cells is None:
        return cell_map.bounds
    top, left = cells.min(0)
    bottom, right = cells.max(0) + 1
    row_edges = compute_cell_edges(cell_map.values.shape[0], cell_map.offset[1]).tolist()
    column_edges = compute_cell_edges(cell_map.values.shape[1], cell_map.offset[0]).tolist()
    fractions = (column_edges[left], row_edges[top], column_edges[right], row_edges[bottom])
    return map_box_to_image(fractions, (1, 1), cell_map.bounds)


def compute_patch_box(box: Box, bounds: Box, size: tuple[int, int]) -> Box:
    """Compute the square that shows `box` with some context.

    Args:
        box: The box to show, in image pixels.
        bounds: The part of the image that the model receives, in image pixels.
        size: The width and height of the image, which the square stays inside.
    """
    width = box[2] - box[0]
    height = box[3] - box[1]
    min_edge_length = _MIN_PATCH_FRACTION * math.sqrt((bounds[2] - bounds[0]) * (bounds[3] - bounds[1]))
    edge_length = max(_CONTEXT_SCALE * max(width, height), min_edge_length)
    return expand_to_square(box, size, edge_length / math.sqrt(width * height))


def _find_components(region: NDArray[np.bool_]) -> list[NDArray[np.intp]]:
    """Return the (row, column) pairs of each 8-connected component. Importing SciPy for this would take longer."""
    unvisited = {(row, column) for row, column in np.argwhere(region).tolist()}
    components = []
    for start in sorted(unvisited):
        if start not in unvisited:
            continue
        unvisited.remove(start)
        cells = [start]
        for row, column in cells:  # breadth first: the list grows during the loop
            neighbors = unvisited & {(row + dy, column + dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)}
            unvisited -= neighbors
            cells.extend(neighbors)
        components.append(np.array(cells))
    return components
