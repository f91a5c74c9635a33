"""Regions that consist of the cells of a grid: their outlines as pixels and as polygons, and their numbered badges."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from sdk.imaging.geometry import Box
from sdk.rendering.text import BADGE_RADIUS, Color, draw_badge

PALETTE: tuple[Color, ...] = (
    (255, 145, 0),
    (30, 175, 255),
    (255, 100, 210),
    (255, 230, 20),
    (0, 230, 205),
    (175, 140, 255),
    (135, 220, 40),
    (255, 100, 90),
)
"""Light colors, which are visible inside a dark border on any image."""

# The mask is blurred over this width and cut at half height, which rounds its corners and moves no straight edge.
_RAMP_CELL_FRACTION = 0.7
_MIN_RAMP_WIDTH = 6
_MAX_RAMP_WIDTH = 32
# Each pair is for the weakest and for the strongest region.
_LINE_WIDTHS = (1.3, 3.2)
_LINE_OPACITIES = (0.75, 1.0)
_TINT_OPACITIES = (0.02, 0.2)
_BORDER_OPACITY = 0.6  # relative to the line's
_STRENGTH_LEVEL_COUNT = 16

_BADGE_DISTANCES = np.array([1.2, 2.4, 3.6, 4.8, 6.0]) * BADGE_RADIUS  # from the outline to the badge's center
_MIN_AREA_FOR_INNER_BADGE = 60 * (2 * BADGE_RADIUS) ** 2  # beside a larger region, a badge seems to label its neighbor
_COVERAGE_COST = 300  # of hiding all of a region, relative to moving a badge outward by one distance
_COLLISION_COST = 10_000
_TIE_BREAK_COST = 1e-4  # per pixel; prefers the top left, so that a badge is steady in a video


@dataclass(frozen=True, eq=False)
class Region:
    """A set of cells in an image.

    Attributes:
        cells: bool [grid_height, grid_width].
        row_edges: [grid_height + 1], the ascending y coordinates of the grid's lines.
        column_edges: [grid_width + 1], their x coordinates.
    """

    cells: NDArray[np.bool_]
    row_edges: NDArray[np.floating]
    column_edges: NDArray[np.floating]

    @staticmethod
    def from_mask(mask: NDArray[np.bool_], box: Box) -> "Region":
        """Create the region of a mask [height, width] whose elements divide `box` evenly."""
        height, width = mask.shape
        return Region(mask, np.linspace(box[1], box[3], height + 1), np.linspace(box[0], box[2], width + 1))

    @staticmethod
    def from_box(box: Box) -> "Region":
        """Create a rectangular region. It has several cells, so that its corners are rounded only slightly."""
        return Region.from_mask(np.ones((3, 3), bool), box)

    @functools.cached_property
    def area(self) -> float:
        """The total area of the cells."""
        return float(np.diff(self.row_edges) @ self.cells @ np.diff(self.column_edges))

    def map_to_crop(self, crop: Box, size: tuple[float, float]) -> "Region":
        """Convert the coordinates to those of `crop`, resized to the width and height `size`."""
        x0, y0, x1, y1 = crop
        row_edges = (self.row_edges - y0) * size[1] / (y1 - y0)
        return Region(self.cells, row_edges, (self.column_edges - x0) * size[0] / (x1 - x0))

    def create_mask(self, size: tuple[int, int]) -> Image.Image:
        """Return a mode "1" image of the pixels whose centers are in the region."""
        rows = np.searchsorted(self.row_edges, np.arange(size[1]) + 0.5)
        columns = np.searchsorted(self.column_edges, np.arange(size[0]) + 0.5)
        return Image.fromarray(np.pad(self.cells, 1)[rows].take(columns, 1))

    def trace_polygons(self) -> list[list[tuple[float, float]]]:
        """Return the (x, y) corners of each outline. Outer ones run clockwise, and those of holes counterclockwise."""
        successors = defaultdict(list)
        for row, column, step_y, step_x in self.list_boundary_edges().tolist():
            successors[row, column].append((step_y, step_x))
        polygons = []
        for row, column in sorted(successors):  # an outline's first vertex in this order is a corner
            corners = []
            previous_step = None
            while steps := successors[row, column]:
                step = steps.pop()
                if step != previous_step:
                    corners.append((float(self.column_edges[column]), float(self.row_edges[row])))
                previous_step = step
                row += step[0]
                column += step[1]
            if corners:
                polygons.append(corners)
        return polygons

    def list_boundary_edges(self) -> NDArray[np.intp]:
        """Return [edges, 4]: the row and column of the grid vertex at which an edge starts, and its clockwise step."""
        padded = np.pad(self.cells, 1)
        neighbors = (padded[:-2, 1:-1], padded[1:-1, 2:], padded[2:, 1:-1], padded[1:-1, :-2])
        sides = np.array([(0, 0, 0, 1), (0, 1, 1, 0), (1, 1, 0, -1), (1, 0, -1, 0)])  # top, right, bottom, left
        side_indices, rows, columns = np.nonzero(self.cells & ~np.array(neighbors))
        edges = sides[side_indices]
        edges[:, 0] += rows
        edges[:, 1] += columns
        return edges


def draw_region(canvas: Image.Image, region: Region, color: Color, strength: float = 1, *, tint: bool = True) -> None:
    """Outline a region in place, on the inside of its boundary.

    Args:
        canvas: RGB image to draw on.
        region: The region, in the canvas's pixels.
        color: RGB color of the outline and the tint.
        strength: In [0, 1]. A weaker region has a thinner outline and less tint.
        tint: Whether to tint the inside.
    """
    grid_height, grid_width = region.cells.shape
    cell_length = min(np.ptp(region.row_edges) / grid_height, np.ptp(region.column_edges) / grid_width)
    ramp_width = min(max(round(_RAMP_CELL_FRACTION * cell_length), _MIN_RAMP_WIDTH), _MAX_RAMP_WIDTH)
    palette = _create_palette(color, round(strength * _STRENGTH_LEVEL_COUNT), ramp_width, tint)
    cells = region.cells.astype(np.float32) * 255
    row_weights = _compute_ramp_weights(region.row_edges, canvas.height, ramp_width)
    column_weights = _compute_ramp_weights(region.column_edges, canvas.width, ramp_width)
    # Only the rectangles near the outline are computed, since a region is a small part of a video frame.
    for top, bottom in _find_pixel_spans(region.cells.max(1), region.row_edges, canvas.height):
        band = row_weights[:, top:bottom].T @ cells
        for left, right in _find_pixel_spans(band.max(0) > 0, region.column_edges, canvas.width):
            layer = Image.fromarray((band @ column_weights[:, left:right]).astype(np.uint8))
            layer.putpalette(palette, "RGBA")
            layer = layer.convert("RGBA")
            canvas.paste(layer, (left, top), layer)


def draw_region_badges(
    canvas: Image.Image, regions: Sequence[Region], anchors: Sequence[Box], colors: Sequence[Color]
) -> None:
    """Number the regions in place from 1, with badges that avoid each other and hide as little as possible.

    Args:
        canvas: RGB image to draw on.
        regions: The regions, in the canvas's pixels.
        anchors: For each region, the box of the part that its badge must be beside.
        colors: The color of each badge.
    """
    positions = position_badges(regions, anchors, canvas.size)
    draw = ImageDraw.Draw(canvas)
    for (center, target), color in zip(positions, colors, strict=True):
        draw.line([center, target], color, 2)
    for number, ((center, _), color) in enumerate(zip(positions, colors, strict=True), 1):
        draw_badge(canvas, center, number, color)


def position_badges(
    regions: Sequence[Region], anchors: Sequence[Box], size: tuple[int, int]
) -> list[tuple[tuple[float, float], tuple[float, float]]]:
    """Return each badge's (x, y) center, and the point of its region's outline that it is beside."""
    if not regions:
        return []
    boundaries = [_find_boundary_points(region, anchor) for region, anchor in zip(regions, anchors, strict=True)]
    owners = np.repeat(np.arange(len(regions)), [len(points) for points, _ in boundaries])
    points, normals = map(np.concatenate, zip(*boundaries, strict=True))
    # The candidates have the shape [distances, points].
    centers = (points + _BADGE_DISTANCES[:, None, None] * normals).clip(BADGE_RADIUS, np.subtract(size, BADGE_RADIUS))
    costs = np.arange(len(centers))[:, None] + _TIE_BREAK_COST * centers.sum(-1)
    for region in regions:
        costs += _COVERAGE_COST * _compute_hidden_fractions(region, centers)
    positions = []
    for index in range(len(regions)):
        distance_index, point_index = divmod(int(np.where(owners == index, costs, np.inf).argmin()), len(points))
        center = centers[distance_index, point_index]
        positions.append((tuple(center.tolist()), tuple(points[point_index].tolist())))
        costs += _COLLISION_COST * np.maximum(2 * BADGE_RADIUS + 1 - np.linalg.norm(centers - center, axis=-1), 0)
    return positions


def _find_boundary_points(region: Region, anchor: Box) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the midpoints [points, 2] of the boundary's edges within `anchor`, and unit vectors toward the badge."""
    rows, columns, steps_y, steps_x = region.list_boundary_edges().T
    xs = (region.column_edges[columns] + region.column_edges[columns + steps_x]) / 2
    ys = (region.row_edges[rows] + region.row_edges[rows + steps_y]) / 2
    is_near = (xs > anchor[0] - 1) & (ys > anchor[1] - 1) & (xs < anchor[2] + 1) & (ys < anchor[3] + 1)
    if not is_near.any():  # the region is empty
        return np.array([anchor[:2]], np.float64), np.zeros((1, 2))
    normals = np.column_stack([steps_y, -steps_x])[is_near].astype(np.float64)
    return np.column_stack([xs, ys])[is_near], -normals if region.area > _MIN_AREA_FOR_INNER_BADGE else normals


def _compute_hidden_fractions(region: Region, centers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the fraction of the region's area that a badge's bounding square at each of `centers` hides."""
    widths = np.diff(region.column_edges.clip(centers[..., :1] - BADGE_RADIUS, centers[..., :1] + BADGE_RADIUS))
    heights = np.diff(region.row_edges.clip(centers[..., 1:] - BADGE_RADIUS, centers[..., 1:] + BADGE_RADIUS))
    return (heights @ region.cells * widths).sum(-1) / max(region.area, 1)


def _compute_ramp_weights(edges: NDArray[np.floating], pixel_count: int, ramp_width: int) -> NDArray[np.float32]:
    """Return [cells, pixels]: the fraction of the interval of `ramp_width` around a pixel that each cell covers."""
    distances = edges[:, None].astype(np.float32) - np.arange(0.5, pixel_count, dtype=np.float32)
    return np.diff((distances / ramp_width).clip(-0.5, 0.5), axis=0)


def _find_pixel_spans(is_used: NDArray[np.bool_], edges: NDArray[np.floating], pixel_count: int) -> list[list[int]]:
    """Return the disjoint [start, end) pixel ranges of the runs of used cells, with room for the dark border."""
    spans: list[list[int]] = []
    for first_edge, last_edge in edges[np.flatnonzero(np.diff(is_used, prepend=False, append=False))].reshape(-1, 2):
        start = max(math.floor(first_edge) - 2, 0)
        end = min(math.ceil(last_edge) + 2, pixel_count)
        if spans and start <= spans[-1][1]:
            spans[-1][1] = end
        elif start < end:
            spans.append([start, end])
    return spans


@functools.lru_cache(maxsize=1024)
def _create_palette(color: Color, strength_level: int, ramp_width: int, tint: bool) -> bytes:
    """Map each level of the blurred mask to RGBA: transparent, then a dark border, the outline and the tint."""
    line_width, line_opacity, tint_opacity = (
        float(np.interp(strength_level, (0, _STRENGTH_LEVEL_COUNT), limits))
        for limits in (_LINE_WIDTHS, _LINE_OPACITIES, _TINT_OPACITIES)
    )
    line_width = min(line_width, ramp_width / 2 - 1)
    depths = (np.arange(256) / 255 - 0.5) * ramp_width  # in pixels from the boundary, positive inside
    inside_line = np.clip(depths + 0.5, 0, 1)
    past_line = np.clip(depths - line_width + 0.5, 0, 1)
    color_alpha = line_opacity * (inside_line - past_line) + (tint_opacity if tint else 0) * past_line
    alpha = color_alpha + _BORDER_OPACITY * line_opacity * (np.clip(depths + 1.5, 0, 1) - inside_line)
    rgb = np.outer(color_alpha / np.maximum(alpha, 1e-6), color)
    return np.column_stack([rgb, 255 * alpha]).round().astype(np.uint8).tobytes()
