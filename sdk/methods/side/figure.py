"""The elements of a SIDE figure: numbered regions, and rows that compare them with training patches."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from PIL import Image

from sdk.imaging.geometry import Box, map_box_to_crop
from sdk.methods.side.evidence import Evidence
from sdk.methods.side.framing import compute_patch_box, find_main_component_box
from sdk.methods.side.maps import compute_cell_edges
from sdk.models.gallery import Patch
from sdk.rendering.figure import DisplayImage, FigureRow, format_label, format_signed
from sdk.rendering.regions import PALETTE, Region, draw_region, draw_region_badges
from sdk.rendering.text import Color

MAX_PATCH_COUNT = 4
MIN_FULL_STRENGTH_VALUE = 2.0
"""A smaller contribution is drawn faintly even if it is the largest in its figure."""

_PATCH_SIZE = (112, 112)
_PATCH_STRENGTH = 0.7  # the full line width is too heavy for a small image


class EvidenceMarker(NamedTuple):
    """How one item of evidence is drawn.

    Attributes:
        region: Its region or, if the model file has no maps, the cell of its peak.
        main_box: The bounding box of the region's component that carries the most.
        color: The prototype's color.
        strength: The contribution's magnitude, relative to the largest one that is drawn, in [0, 1].
        is_peak: Whether `region` is only a peak, which does not carry the contribution and so gets no tint.
    """

    region: Region
    main_box: Box
    color: Color
    strength: float
    is_peak: bool

    def map_to_crop(self, crop: Box, size: tuple[int, int]) -> "EvidenceMarker":
        """Convert the coordinates to those of `crop`, resized to the width and height `size`."""
        region = self.region.map_to_crop(crop, size)
        return self._replace(region=region, main_box=map_box_to_crop(self.main_box, crop, size))


def get_prototype_color(prototype: int) -> Color:
    """Return the color that a prototype has unless a stronger prototype of the same figure has it too."""
    return PALETTE[prototype % len(PALETTE)]


def assign_colors(prototypes: Iterable[int]) -> dict[int, Color]:
    """Give each of at most `len(PALETTE)` prototypes a distinct color. The earlier ones retain their own."""
    unique_prototypes = list(dict.fromkeys(prototypes))
    colors: dict[int, Color] = {}
    for prototype in unique_prototypes:
        if get_prototype_color(prototype) not in colors.values():
            colors[prototype] = get_prototype_color(prototype)
    free_colors = (color for color in PALETTE if color not in colors.values())
    return {prototype: colors.get(prototype) or next(free_colors) for prototype in unique_prototypes}


def locate_evidence(item: Evidence) -> tuple[Region, Box]:
    """Return the `region` and the `main_box` of an item's marker, in pixels of the original image."""
    cell_map = item.cell_map
    if cell_map is None:
        return Region.from_box(item.box), item.box
    x0, y0, x1, y1 = cell_map.bounds
    grid_height, grid_width = cell_map.values.shape
    row_edges = y0 + (y1 - y0) * compute_cell_edges(grid_height, cell_map.offset[1])
    column_edges = x0 + (x1 - x0) * compute_cell_edges(grid_width, cell_map.offset[0])
    return Region(cell_map.region, row_edges, column_edges), find_main_component_box(cell_map)


def locate_patch_region(patch: Patch) -> Region:
    """Return a patch's region, or its peak's cell if it has no mask, in fractions of its width and height."""
    mask = patch.decode_mask()
    return Region.from_box(patch.box) if mask is None else Region.from_mask(mask, (0, 0, 1, 1))


def create_markers(evidence: Sequence[Evidence]) -> list[EvidenceMarker]:
    """Create the marker of each item, in pixels of the original image."""
    colors = assign_colors(item.prototype for item in evidence)
    max_magnitude = max([MIN_FULL_STRENGTH_VALUE, *(abs(item.contribution) for item in evidence)])
    markers = []
    for item in evidence:
        region, main_box = locate_evidence(item)
        strength = abs(item.contribution) / max_magnitude
        markers.append(EvidenceMarker(region, main_box, colors[item.prototype], strength, item.cell_map is None))
    return markers


def draw_markers(canvas: Image.Image, markers: Sequence[EvidenceMarker], *, badges: bool = True) -> None:
    """Draw the regions in place with the strongest on top and, if `badges` is true, number them from 1."""
    for marker in sorted(markers, key=lambda marker: marker.strength):
        draw_region(canvas, marker.region, marker.color, marker.strength, tint=not marker.is_peak)
    if badges and markers:
        regions, anchors, colors, *_ = zip(*markers, strict=True)
        draw_region_badges(canvas, regions, anchors, colors)


def format_evidence_title(item: Evidence) -> str:
    """Return a caption that names an item's prototype and says whether it counts for or against its class."""
    if item.contribution < 0:
        return f"against: the opposite of {item.title}, of {format_label(item.label)}"
    return f"{item.title} · for {format_label(item.label)}"


def render_patch(patch: Patch, color: Color) -> Image.Image:
    """Decode a training patch, and mark its prototype's region."""
    return _render_patch(patch, color).copy()


def build_evidence_row(
    display: DisplayImage, item: Evidence, marker: EvidenceMarker, patches: list[Patch]
) -> FigureRow:
    """Build the figure row of one item of evidence.

    Args:
        display: The explained image.
        item: The evidence.
        marker: Its marker, in pixels of `display`.
        patches: Its prototype's training patches.
    """
    crop_box = compute_patch_box(marker.main_box, display.map_box(display.view.region), display.image.size)
    close_up = display.image.resize(_PATCH_SIZE, Image.Resampling.BILINEAR, crop_box)
    close_up_region = marker.region.map_to_crop(crop_box, _PATCH_SIZE)
    draw_region(close_up, close_up_region, marker.color, _PATCH_STRENGTH, tint=not marker.is_peak)
    return FigureRow(
        title=format_evidence_title(item),
        color=marker.color,
        value=item.contribution,
        value_text=format_signed(item.contribution),
        close_up=close_up,
        create_mask=functools.partial(marker.region.create_mask, display.image.size),
        patches=[render_patch(patch, marker.color) for patch in patches[:MAX_PATCH_COUNT]],
    )


@functools.lru_cache(maxsize=256)  # the figures of a run repeat few patches
def _render_patch(patch: Patch, color: Color) -> Image.Image:
    image = patch.image().resize(_PATCH_SIZE, Image.Resampling.BILINEAR)
    region = locate_patch_region(patch).map_to_crop((0, 0, 1, 1), _PATCH_SIZE)
    draw_region(image, region, color, _PATCH_STRENGTH, tint=patch.packed_mask is not None)
    return image
