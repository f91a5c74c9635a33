"""Drawing an explanation on the frames of a video."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sdk.methods.base import Explanation, OverlayContent
from sdk.rendering.figure import WARNING_COLOR
from sdk.rendering.text import BADGE_RADIUS, TEXT_COLOR, WHITE, draw_badge, draw_text

# Lengths are in pixels, before the legend is scaled to the frame.
_LEGEND_WIDTH = 400
_MARGIN = 10
_TITLE_TOP = 6
_TIME_TOP = 33
_HEADER_HEIGHT = 38
_TIME_HEIGHT = 18
_LINE_HEIGHT = 26
_LINE_TEXT_LEFT = 40
_WORD_GAP = 3
_BOTTOM_PADDING = 4
_TITLE_FONT_SIZE = 20
_TIME_FONT_SIZE = 14
_LINE_FONT_SIZE = 15

_LEGEND_OPACITY = 225
_REFERENCE_EDGE_LENGTH = 720  # the shorter edge of a frame on which the legend's scale is 1
_MIN_LEGEND_SCALE = 0.6  # keeps the text legible
_MAX_WIDTH_FRACTION = 0.5  # of the frame; takes precedence over _MIN_LEGEND_SCALE


class VideoOverlay:
    """An explanation's legend and annotations, rendered once and drawn on any number of frames.

    Args:
        explanation: The explanation of a frame.
        pixels: That frame, uint8 RGB [height, width, 3].
        frame_time: That frame's time in seconds, which the legend shows. None if no other frame will show the overlay.
    """

    def __init__(self, explanation: Explanation, pixels: NDArray[np.uint8], frame_time: float | None) -> None:
        content = explanation.build_overlay(pixels)
        self._draw_annotations = content.draw
        frame_height, frame_width = pixels.shape[:2]
        self._legend = _scale_legend(_render_legend(content, frame_time), frame_width, frame_height)
        self._legend_mask = Image.new("L", self._legend.size, _LEGEND_OPACITY)

    def draw(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return a copy of a uint8 RGB [height, width, 3] frame with the overlay on it."""
        frame = Image.fromarray(pixels)
        frame.paste(self._legend, mask=self._legend_mask)
        self._draw_annotations(frame)
        return np.asarray(frame)


def _render_legend(content: OverlayContent, frame_time: float | None) -> Image.Image:
    lines_top = _HEADER_HEIGHT if frame_time is None else _HEADER_HEIGHT + _TIME_HEIGHT
    note_top = lines_top + _LINE_HEIGHT * len(content.legend_lines)
    inset_top = note_top + (_LINE_HEIGHT if content.note else 0) + _BOTTOM_PADDING
    inset_height = 0
    if content.inset:
        content.inset.thumbnail((_LEGEND_WIDTH, _LEGEND_WIDTH))
        inset_height = content.inset.height
    legend = Image.new("RGB", (_LEGEND_WIDTH, inset_top + inset_height), TEXT_COLOR)

    title_width = _LEGEND_WIDTH - 2 * _MARGIN
    title_color = WARNING_COLOR if content.is_warning else WHITE
    title_position = (_MARGIN, _TITLE_TOP)
    draw_text(legend, title_position, content.title, _TITLE_FONT_SIZE, title_color, bold=True, max_width=title_width)
    if frame_time is not None:
        draw_text(legend, (_MARGIN, _TIME_TOP), f"the frame at {frame_time:.2f} s", _TIME_FONT_SIZE, WHITE)
    line_width = _LEGEND_WIDTH - _LINE_TEXT_LEFT - _MARGIN
    for index, (color, text) in enumerate(content.legend_lines):
        top = lines_top + _LINE_HEIGHT * index
        draw_badge(legend, (_MARGIN + BADGE_RADIUS, top + BADGE_RADIUS), index + 1, color)
        # Only the leading value changes from frame to frame, so the rest is drawn separately, from the text cache.
        value, _, description = text.partition(" ")
        offset = draw_text(legend, (_LINE_TEXT_LEFT, top + 2), value, _LINE_FONT_SIZE, WHITE) + _WORD_GAP
        position = (_LINE_TEXT_LEFT + offset, top + 2)
        draw_text(legend, position, description, _LINE_FONT_SIZE, WHITE, max_width=line_width - offset)
    draw_text(legend, (_MARGIN, note_top), content.note, _LINE_FONT_SIZE, WARNING_COLOR, max_width=title_width)
    if content.inset:
        legend.paste(content.inset, (0, inset_top))
    return legend


def _scale_legend(legend: Image.Image, frame_width: int, frame_height: int) -> Image.Image:
    scale = max(min(frame_width, frame_height) / _REFERENCE_EDGE_LENGTH, _MIN_LEGEND_SCALE)
    scale = min(scale, _MAX_WIDTH_FRACTION * frame_width / _LEGEND_WIDTH)
    size = (max(1, round(scale * legend.width)), max(1, round(scale * legend.height)))
    return legend.resize(size, Image.Resampling.BILINEAR)
