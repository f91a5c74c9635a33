"""Drawing the explanations of several boxes on their frame."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from sdk.methods.base import Explanation, OverlayContent, encode_png
from sdk.rendering.figure import WARNING_COLOR
from sdk.rendering.text import TEXT_COLOR, WHITE, draw_text

_PixelBox = tuple[int, int, int, int]
TrackedExplanation = tuple[Explanation, int | None]
"""The explanation of a box, and the identifier of its track if it has one."""

# Lengths are in pixels, before a caption is scaled to the frame.
_CAPTION_WIDTH = 230
_PADDING = 5
_TITLE_FONT_SIZE = 14
_TITLE_HEIGHT = 19
_LINE_FONT_SIZE = 12
_LINE_HEIGHT = 16
_SWATCH_WIDTH = 14
_OUTLINE_WIDTH = 2

_MAX_LINE_COUNT = 3
_CAPTION_OPACITY = 215
_MIN_OPAQUE_EDGE_LENGTH = 66  # three badges; opaque evidence would hide the object in a smaller box
_SMALL_BOX_EVIDENCE_OPACITY = 0.45
_REFERENCE_EDGE_LENGTH = 720  # the shorter edge of a frame up to which captions are not enlarged


class BoxOverlay:
    """Each box's outline, evidence and caption, rendered once and drawn on any number of frames.

    Args:
        boxes: The explanations of a frame's boxes.
        pixels: That frame, uint8 RGB [height, width, 3].
        frame_time: That frame's time in seconds, which each caption shows. None if no other frame shows the overlay.
    """

    def __init__(
        self, boxes: Sequence[TrackedExplanation], pixels: NDArray[np.uint8], frame_time: float | None = None
    ) -> None:
        height, width = pixels.shape[:2]
        self._scale = max(1, min(width, height) / _REFERENCE_EDGE_LENGTH)
        self._windows = [_round_box(explanation.view.window) for explanation, _ in boxes]
        self._contents = [explanation.build_overlay(pixels) for explanation, _ in boxes]
        self._captions: list[tuple[Image.Image, _PixelBox]] = []
        occupied_boxes = list(self._windows)
        for content, window, (_, track) in zip(self._contents, self._windows, boxes, strict=True):
            caption = _render_caption(content, track, frame_time)
            caption = caption.resize((round(self._scale * caption.width), round(self._scale * caption.height)))
            caption_box = _position_caption(caption.size, window, (width, height), occupied_boxes)
            self._captions.append((caption, caption_box))
            occupied_boxes.append(caption_box)

    def draw(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return a copy of a uint8 RGB [height, width, 3] frame with the overlay on it."""
        frame = Image.fromarray(pixels)
        for content, (x0, y0, x1, y1) in zip(self._contents, self._windows, strict=True):
            if content.inset:
                frame.paste(content.inset.resize((x1 - x0, y1 - y0)), (x0, y0))
        draw = ImageDraw.Draw(frame)
        line_width = round(_OUTLINE_WIDTH * self._scale)
        for content, window, (_, caption_box) in zip(self._contents, self._windows, self._captions, strict=True):
            # The line shows which box a displaced caption belongs to.
            start = _clamp_point(((window[0] + window[2]) // 2, (window[1] + window[3]) // 2), caption_box)
            draw.line([start, _clamp_point(start, window)], WHITE, line_width)
            draw.rectangle(window, outline=WHITE, width=line_width)
            x0, y0, x1, y1 = window
            original = frame.crop(window)
            content.draw(frame)
            if min(x1 - x0, y1 - y0) < _MIN_OPAQUE_EDGE_LENGTH:
                frame.paste(Image.blend(original, frame.crop(window), _SMALL_BOX_EVIDENCE_OPACITY), window)
        for caption, caption_box in self._captions:
            frame.paste(caption, caption_box, Image.new("L", caption.size, _CAPTION_OPACITY))
        return np.asarray(frame)


def encode_annotated_frame(boxes: Sequence[TrackedExplanation], pixels: NDArray[np.uint8]) -> bytes:
    """Return a PNG file of a uint8 RGB [height, width, 3] frame with the explanations of its boxes."""
    return encode_png(Image.fromarray(BoxOverlay(boxes, pixels).draw(pixels)))


def _render_caption(content: OverlayContent, track: int | None, frame_time: float | None) -> Image.Image:
    lines = [(color, f"{number}: {text}") for number, (color, text) in enumerate(content.legend_lines, 1)]
    lines = lines[:_MAX_LINE_COUNT]
    if content.note:
        lines.append((TEXT_COLOR, content.note))
    if frame_time is not None:
        lines.append((TEXT_COLOR, f"the frame at {frame_time:.2f} s"))
    caption = Image.new("RGB", (_CAPTION_WIDTH, _TITLE_HEIGHT + _LINE_HEIGHT * len(lines) + _PADDING), TEXT_COLOR)
    title = content.title if track is None else f"#{track} {content.title}"
    text_width = _CAPTION_WIDTH - 2 * _PADDING
    title_color = WARNING_COLOR if content.is_warning else WHITE
    draw_text(caption, (_PADDING, 2), title, _TITLE_FONT_SIZE, title_color, bold=True, max_width=text_width)
    for index, (color, text) in enumerate(lines):
        top = _TITLE_HEIGHT + _LINE_HEIGHT * index + 2
        caption.paste(color, (_PADDING, top + 2, _SWATCH_WIDTH, top + _LINE_FONT_SIZE))
        position = (_SWATCH_WIDTH + _PADDING, top)
        draw_text(caption, position, text, _LINE_FONT_SIZE, WHITE, max_width=text_width - _SWATCH_WIDTH)
    return caption


def _position_caption(
    size: tuple[int, int], window: _PixelBox, frame_size: tuple[int, int], occupied_boxes: list[_PixelBox]
) -> _PixelBox:
    """Return the first position around `window` that overlaps `occupied_boxes` least, inside the frame."""
    width, height = size
    x0, y0, x1, y1 = window
    above = y0 - height - _PADDING
    below = y1 + _PADDING
    step = height + _PADDING
    corners = [(left, top) for top in (above, below) for left in (x0, x1 - width)]
    corners += [(x1 + _PADDING, y0), (x0 - width - _PADDING, y0)]
    corners += [(x0, top) for count in (1, 2, 3) for top in (above - count * step, below + count * step)]
    starts = np.clip(corners, 0, np.maximum(np.subtract(frame_size, size), 0))
    occupied = np.array(occupied_boxes)
    extents = np.minimum((starts + size)[:, None], occupied[:, 2:]) - np.maximum(starts[:, None], occupied[:, :2])
    left, top = starts[extents.clip(min=0).prod(2).sum(1).argmin()].tolist()
    return left, top, left + width, top + height


def _clamp_point(point: tuple[int, int], box: _PixelBox) -> tuple[int, int]:
    return min(max(point[0], box[0]), box[2]), min(max(point[1], box[1]), box[3])


def _round_box(box: Sequence[float]) -> _PixelBox:
    x0, y0, x1, y1 = map(round, box)
    return x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)
