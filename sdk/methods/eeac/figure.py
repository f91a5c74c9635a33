"""The elements of an EEAC figure: concepts tinted by value, the paper's view of the positive ones, and close-ups."""

import functools

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from scipy import ndimage

from sdk.imaging.geometry import expand_to_square, resample_nearest
from sdk.methods.eeac.concepts import Concept, ConceptMasks
from sdk.rendering.figure import (
    NEGATIVE_COLOR,
    NEGATIVE_TINT,
    POSITIVE_COLOR,
    POSITIVE_TINT,
    DisplayImage,
    FigureRow,
    desaturate_image,
    format_estimate,
)
from sdk.rendering.text import Color, draw_badge

_MAX_TINT_ALPHA = 150
_MAX_TINT_VALUE = 0.5  # fixed, so that tints are comparable between figures
_BOUNDARY_RGBA = (255, 255, 255, 170)
_CLOSE_UP_SIZE = (64, 64)
_CLOSE_UP_BACKGROUND = (232, 235, 240)
_CLOSE_UP_SCALE = 1.15  # relative to the longer edge of the concept's box
_CLOSE_UP_CONTEXT_ALPHA = 20  # of the pixels outside the concept


class ConceptPainter:
    """Draws the concepts of one explanation at display resolution.

    Args:
        display: The explained image.
        masks: The concepts' masks.
        values: The Shapley values, [concepts], in the order of the masks.
    """

    def __init__(self, display: DisplayImage, masks: ConceptMasks, values: NDArray[np.float64]) -> None:
        self._display = display
        self._values = values
        # The labels are shifted by one, so that label 0 is the area that the classifier did not receive.
        shifted_labels = masks.region_labels.astype(np.int32) + 1
        self._labels = resample_nearest(shifted_labels, display.view.region, display.view.window, display.image.size)
        self._membership = np.pad(masks.membership_matrix, ((0, 0), (1, 0)))

    def render_values(self, numbered_concepts: list[Concept]) -> Image.Image:
        """Render the image with all concepts tinted by value, and `numbered_concepts` numbered from 1."""
        image = _tint_regions(self._display.image, self._labels, self._values @ self._membership)
        for number, concept in reversed(list(enumerate(numbered_concepts, 1))):  # the lowest number is drawn on top
            if concept.area:
                half_size_mask = self._membership[concept.index][self._labels[::2, ::2]]
                row, column = _find_innermost_pixel(half_size_mask)
                draw_badge(image, (2 * column + 0.5, 2 * row + 0.5), number, _get_value_color(concept.value))
        return image

    def render_positive_concepts(self) -> Image.Image:
        """Render only the concepts that have a positive value, on black and at half size."""
        mask = ((self._values > 0) @ self._membership)[self._labels]
        alpha = Image.fromarray(mask * np.uint8(255)).filter(ImageFilter.BoxBlur(1))
        image = Image.new("RGB", self._display.image.size)
        image.paste(self._display.image, mask=alpha)
        return image.resize([max(1, length // 2) for length in image.size], Image.Resampling.BILINEAR)

    def build_row(self, concept: Concept) -> FigureRow:
        """Build the figure row of one concept, with its value in percentage points."""
        mask = self._membership[concept.index][self._labels]
        return FigureRow(
            title=f"{concept.area:.0%} of the area" if concept.area >= 0.01 else "under 1% of the area",
            color=_get_value_color(concept.value),
            value=concept.value,
            value_text=format_estimate(100 * concept.value, 100 * (concept.error or 0), 1),
            close_up=self._render_close_up(concept, mask),
            create_mask=functools.partial(Image.fromarray, mask),
            error=concept.error,
        )

    def _render_close_up(self, concept: Concept, mask: NDArray[np.bool_]) -> Image.Image:
        close_up = Image.new("RGB", _CLOSE_UP_SIZE, _CLOSE_UP_BACKGROUND)
        if not concept.area:
            return close_up
        image = self._display.image
        box = self._display.map_box(concept.box)
        width = box[2] - box[0]
        height = box[3] - box[1]
        elongation = max(width, height) / (width * height) ** 0.5
        crop_box = expand_to_square(box, image.size, _CLOSE_UP_SCALE * elongation)
        alpha = Image.fromarray(np.where(mask, np.uint8(255), np.uint8(_CLOSE_UP_CONTEXT_ALPHA)))
        close_up.paste(
            image.resize(_CLOSE_UP_SIZE, Image.Resampling.BILINEAR, crop_box),
            mask=alpha.resize(_CLOSE_UP_SIZE, Image.Resampling.BILINEAR, crop_box),
        )
        return close_up


def _get_value_color(value: float) -> Color:
    return POSITIVE_COLOR if value >= 0 else NEGATIVE_COLOR


def _tint_regions(image: Image.Image, labels: NDArray, region_values: NDArray) -> Image.Image:
    """Tint each labeled region by its value, and draw white boundaries between regions."""
    tints = np.empty((len(region_values), 4), np.uint8)
    tints[:, :3] = np.where(region_values[:, None] >= 0, POSITIVE_TINT, NEGATIVE_TINT)
    tints[:, 3] = _MAX_TINT_ALPHA * np.sqrt(np.minimum(np.abs(region_values) / _MAX_TINT_VALUE, 1))

    # Each RGBA pixel is indexed as one uint32, which avoids a copy per channel.
    layer = tints.view(np.uint32)[:, 0][labels]
    boundary = np.array(_BOUNDARY_RGBA, np.uint8).view(np.uint32)
    layer[1:][labels[1:] != labels[:-1]] = boundary
    layer[:, 1:][labels[:, 1:] != labels[:, :-1]] = boundary
    overlay = Image.fromarray(layer.view(np.uint8).reshape(*labels.shape, 4))

    tinted = desaturate_image(image)
    tinted.paste(overlay, mask=overlay)
    return tinted


def _find_innermost_pixel(mask: NDArray[np.bool_]) -> tuple[int, int]:
    """Return the row and column of the pixel that is farthest from the mask's boundary."""
    distances = ndimage.distance_transform_cdt(np.pad(mask, 1))[1:-1, 1:-1]
    return divmod(int(distances.argmax()), mask.shape[1])
