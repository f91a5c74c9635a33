"""The elements of a CAM figure: the image tinted by the map, and a row for each of the strongest cells."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from sdk.imaging.geometry import Box, expand_to_square, map_box_to_crop
from sdk.rendering.figure import (
    NEGATIVE_COLOR,
    NEGATIVE_TINT,
    POSITIVE_COLOR,
    POSITIVE_TINT,
    DisplayImage,
    FigureRow,
    desaturate_image,
    format_signed,
)
from sdk.rendering.text import WHITE, draw_badge

_MAX_TINT_ALPHA = 170
_CLOSE_UP_SIZE = (64, 64)
_CLOSE_UP_SCALE = 2  # relative to the cell


def create_tint_painter(cells: NDArray[np.float32], region: Box) -> Callable[[Image.Image], None]:
    """Return a function that tints `region` of an image in place, most strongly at the largest absolute cell."""
    x0, y0, x1, y1 = (round(edge) for edge in region)
    size = (max(x1 - x0, 1), max(y1 - y0, 1))
    scaled_cells = cells / (np.abs(cells).max() or np.float32(1)) * _MAX_TINT_ALPHA
    alphas = np.asarray(Image.fromarray(scaled_cells).resize(size, Image.Resampling.BILINEAR))
    positive_mask = Image.fromarray(alphas.clip(0).astype(np.uint8))
    negative_mask = Image.fromarray((-alphas).clip(0).astype(np.uint8))

    def paint_tint(image: Image.Image) -> None:
        image.paste(POSITIVE_TINT, (x0, y0), positive_mask)
        image.paste(NEGATIVE_TINT, (x0, y0), negative_mask)

    return paint_tint


def render_map(
    display: DisplayImage, cells: NDArray[np.float32], rows: list[FigureRow], boxes: list[Box]
) -> Image.Image:
    """Render the tinted image, with the number of each of `rows` at the center of its box in display pixels."""
    image = desaturate_image(display.image)
    create_tint_painter(cells, display.map_box(display.view.region))(image)
    for number, (row, (x0, y0, x1, y1)) in reversed(list(enumerate(zip(rows, boxes, strict=True), 1))):
        draw_badge(image, ((x0 + x1) / 2, (y0 + y1) / 2), number, row.color)
    return image


def build_cell_row(image: Image.Image, title: str, contribution: float, box: Box) -> FigureRow:
    """Build the figure row of the cell at `box` in `image`."""
    crop_box = expand_to_square(box, image.size, _CLOSE_UP_SCALE)
    close_up = image.resize(_CLOSE_UP_SIZE, Image.Resampling.BILINEAR, crop_box)
    ImageDraw.Draw(close_up).rectangle(map_box_to_crop(box, crop_box, _CLOSE_UP_SIZE), outline=WHITE)

    def create_mask() -> Image.Image:
        mask = Image.new("1", image.size)
        ImageDraw.Draw(mask).rectangle(box, 1)
        return mask

    color = POSITIVE_COLOR if contribution >= 0 else NEGATIVE_COLOR
    return FigureRow(title, color, contribution, format_signed(contribution), close_up, create_mask)
