"""Rendering a `Figure` as one raster image: its images on the left and its rows on the right."""

from dataclasses import dataclass

from PIL import Image, ImageDraw

from sdk.rendering.figure import DISPLAY_EDGE_LENGTH, WARNING_COLOR, Figure, FigureRow, compute_bar_range
from sdk.rendering.text import SECONDARY_TEXT_COLOR, TEXT_COLOR, WHITE, draw_badge, draw_text, wrap_text

# All lengths are in pixels.
_MIN_WIDTH = 960
_MARGIN = 24
_VERTICAL_PADDING = 14
_SUBTITLE_TOP = 52
_WARNING_BOTTOM = 79
_CONTENT_TOP = 108
_IMAGE_GAP = 30
_CELL_GAP = 6
_COLUMN_GAP = 18
_CAPTION_HEIGHT = 21
_NOTE_HEIGHT = 22
_BADGE_COLUMN_WIDTH = 30
_MIN_BAR_COLUMN_WIDTH = 300
_BAR_HEIGHT = 18
_AXIS_OVERHANG = 3
_WHISKER_HALF_HEIGHT = 5
_VALUE_TEXT_GAP = 8
_VALUE_TEXT_WIDTH = 60
_ERROR_TEXT_WIDTH = 50

_TITLE_FONT_SIZE = 28
_BODY_FONT_SIZE = 16
_NOTE_FONT_SIZE = 15
_CAPTION_FONT_SIZE = 14


@dataclass(frozen=True)
class _Layout:
    """Pixel positions of a figure's columns and footer."""

    width: int
    height: int
    cell_edge_length: int
    close_ups_left: int
    patches_left: int
    bars_left: int
    notes_top: int
    note_lines: list[str]


def render_image(figure: Figure) -> Image.Image:
    """Render a figure as an RGB image, whose size depends on the figure's content."""
    layout = _compute_layout(figure)
    canvas = Image.new("RGB", (layout.width, layout.height), WHITE)
    text_width = layout.width - 2 * _MARGIN
    if figure.is_warning:
        canvas.paste(WARNING_COLOR, (0, 0, layout.width, _WARNING_BOTTOM))
    draw_text(canvas, (_MARGIN, _VERTICAL_PADDING), figure.title, _TITLE_FONT_SIZE, bold=True, max_width=text_width)
    draw_text(canvas, (_MARGIN, _SUBTITLE_TOP), figure.subtitle, _BODY_FONT_SIZE, max_width=text_width)
    _draw_images(canvas, figure)
    if figure.rows:
        _draw_rows(canvas, figure, layout)
    for index, note in enumerate(layout.note_lines):
        position = (_MARGIN, layout.notes_top + _NOTE_HEIGHT * index)
        draw_text(canvas, position, note, _NOTE_FONT_SIZE, SECONDARY_TEXT_COLOR, max_width=text_width)
    return canvas


def _compute_layout(figure: Figure) -> _Layout:
    cell_edge_length = max((row.close_up.height for row in figure.rows), default=0)
    cell_stride = cell_edge_length + _CELL_GAP
    patch_count = max((len(row.patches) for row in figure.rows), default=0)

    images_width = max(DISPLAY_EDGE_LENGTH // 2, *(image.width for _, image in figure.images))
    close_ups_left = 2 * _MARGIN + images_width + _BADGE_COLUMN_WIDTH
    patches_left = close_ups_left + cell_edge_length + _COLUMN_GAP
    bars_left = patches_left
    if patch_count:
        bars_left += patch_count * cell_stride - _CELL_GAP + _COLUMN_GAP

    images_height = sum(image.height + _IMAGE_GAP for _, image in figure.images) - _IMAGE_GAP
    notes_top = _CONTENT_TOP + max(images_height, len(figure.rows) * cell_stride) + _VERTICAL_PADDING
    width = max(bars_left + _MIN_BAR_COLUMN_WIDTH + _MARGIN, _MIN_WIDTH)
    note_lines = [line for note in figure.notes for line in wrap_text(note, _NOTE_FONT_SIZE, width - 2 * _MARGIN)]
    return _Layout(
        width=width,
        height=notes_top + _NOTE_HEIGHT * len(note_lines) + _VERTICAL_PADDING,
        cell_edge_length=cell_edge_length,
        close_ups_left=close_ups_left,
        patches_left=patches_left,
        bars_left=bars_left,
        notes_top=notes_top,
        note_lines=note_lines,
    )


def _draw_caption(canvas: Image.Image, left: int, content_top: int, caption: str) -> None:
    draw_text(canvas, (left, content_top - _CAPTION_HEIGHT), caption, _CAPTION_FONT_SIZE, SECONDARY_TEXT_COLOR)


def _draw_images(canvas: Image.Image, figure: Figure) -> None:
    top = _CONTENT_TOP
    for caption, image in figure.images:
        _draw_caption(canvas, _MARGIN, top, caption)
        canvas.paste(image, (_MARGIN, top))
        top += image.height + _IMAGE_GAP


def _draw_rows(canvas: Image.Image, figure: Figure, layout: _Layout) -> None:
    column_lefts = (layout.close_ups_left, layout.patches_left, layout.bars_left)
    for left, heading in zip(column_lefts, figure.headings, strict=True):
        _draw_caption(canvas, left, _CONTENT_TOP, heading)

    bar_range = compute_bar_range(figure.rows)
    cell_stride = layout.cell_edge_length + _CELL_GAP
    for row_index, row in enumerate(figure.rows):
        top = _CONTENT_TOP + row_index * cell_stride
        badge_center = (layout.close_ups_left - _COLUMN_GAP, top + layout.cell_edge_length / 2)
        draw_badge(canvas, badge_center, row_index + 1, row.color)
        canvas.paste(row.close_up, (layout.close_ups_left, top))
        for patch_index, patch in enumerate(row.patches):
            canvas.paste(patch, (layout.patches_left + patch_index * cell_stride, top))
        _draw_bar(canvas, row, layout.bars_left, top + layout.cell_edge_length // 2, bar_range)


def _draw_bar(canvas: Image.Image, row: FigureRow, left: int, bottom: int, bar_range: tuple[float, float]) -> None:
    """Draw a row's bar and confidence interval, with the value to the right and the title below."""
    min_value, max_value = bar_range
    column_width = canvas.width - _MARGIN - left
    axis_length = column_width - _VALUE_TEXT_WIDTH
    if row.error is not None:
        axis_length -= _ERROR_TEXT_WIDTH

    def map_value_to_x(value: float) -> float:
        return left + axis_length * (value - min_value) / (max_value - min_value)

    draw = ImageDraw.Draw(canvas)
    top = bottom - _BAR_HEIGHT
    zero_x = map_value_to_x(0)
    start_x, end_x = sorted((zero_x, map_value_to_x(row.value)))
    draw.rectangle((start_x, top, end_x, bottom), fill=row.bar_color)
    draw.line((zero_x, top - _AXIS_OVERHANG, zero_x, bottom + _AXIS_OVERHANG), fill=SECONDARY_TEXT_COLOR)
    if row.error:
        lower_x = map_value_to_x(row.value - row.error)
        upper_x = map_value_to_x(row.value + row.error)
        _draw_interval(draw, lower_x, upper_x, bottom - _BAR_HEIGHT // 2)
        end_x = max(end_x, upper_x)
    draw_text(canvas, (end_x + _VALUE_TEXT_GAP, top - 1), row.value_text, _BODY_FONT_SIZE, bold=True)
    title_position = (left, bottom + _CELL_GAP)
    draw_text(canvas, title_position, row.title, _CAPTION_FONT_SIZE, SECONDARY_TEXT_COLOR, max_width=column_width)


def _draw_interval(draw: ImageDraw.ImageDraw, lower_x: float, upper_x: float, y: int) -> None:
    draw.line((lower_x, y, upper_x, y), fill=TEXT_COLOR, width=2)
    for x in (lower_x, upper_x):
        draw.line((x, y - _WHISKER_HALF_HEIGHT, x, y + _WHISKER_HALF_HEIGHT), fill=TEXT_COLOR, width=2)
