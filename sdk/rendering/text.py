"""Drawing text and numbered badges on raster images."""

import functools
import threading

from PIL import Image, ImageDraw

from sdk.escaping import escape_control_characters
from sdk.rendering.fonts import load_bundled_font, split_by_font

Color = tuple[int, int, int]
TEXT_COLOR: Color = (28, 32, 38)
SECONDARY_TEXT_COLOR: Color = (98, 106, 118)
WHITE: Color = (255, 255, 255)
BADGE_RADIUS = 11

_BADGE_FONT_SIZE = 14
_LUMINANCE_WEIGHTS = (0.2126, 0.7152, 0.0722)
_MAX_DARK_LUMINANCE = 0.21  # where TEXT_COLOR and WHITE have equal contrast
_LINE_HEIGHT_RATIO = 1.35
_MAX_TEXT_LENGTH = 300  # bounds the rasterization time of a very long label

_font_lock = threading.Lock()  # a FreeType face is not thread-safe


def draw_text(
    canvas: Image.Image,
    position: tuple[float, float],
    text: str,
    font_size: int,
    color: Color = TEXT_COLOR,
    *,
    bold: bool = False,
    max_width: int | None = None,
    centered: bool = False,
) -> int:
    """Draw one line of text in place, and return its width in pixels.

    Args:
        canvas: RGB image to draw on.
        position: (x, y) of the line's top left corner, in pixels.
        text: The text. Each run of whitespace becomes one space, and other control characters are escaped.
        font_size: Font size in pixels.
        color: RGB text color.
        bold: Whether to use the bold face.
        max_width: Width in pixels beyond which the text is truncated with an ellipsis.
        centered: Whether x is the center of the line instead of its left edge.
    """
    text = escape_control_characters(" ".join(text.split()))[:_MAX_TEXT_LENGTH]
    mask = _rasterize_text(text, font_size, bold)
    while max_width and mask.width > max_width and len(text) > 2:
        fitting_length = min(len(text) * max_width // mask.width, len(text) - 1)
        text = text[: fitting_length - 1] + "…"
        mask = _rasterize_text(text, font_size, bold)
    x, y = position
    if centered:
        x -= mask.width / 2
    canvas.paste(color, (round(x), round(y)), mask)
    return mask.width


def draw_badge(canvas: Image.Image, center: tuple[float, float], number: int, color: Color) -> None:
    """Draw a numbered disc, which links a figure's row to its region of the image.

    Args:
        canvas: RGB image to draw on.
        center: (x, y) in pixels. It is clamped so that the disc stays inside the canvas.
        number: The number to show.
        color: RGB fill color.
    """
    x = min(max(center[0], BADGE_RADIUS), canvas.width - BADGE_RADIUS)
    y = min(max(center[1], BADGE_RADIUS), canvas.height - BADGE_RADIUS)
    bounds = (x - BADGE_RADIUS, y - BADGE_RADIUS, x + BADGE_RADIUS, y + BADGE_RADIUS)
    text_color = select_text_color(color)
    ImageDraw.Draw(canvas).ellipse(bounds, fill=color, outline=text_color)
    draw_text(canvas, (x + 1, y - 8), str(number), _BADGE_FONT_SIZE, text_color, bold=True, centered=True)


def select_text_color(background: Color) -> Color:
    """Return the text color, dark or white, that has the higher contrast with `background`."""
    luminance = sum(weight * (level / 255) ** 2.2 for weight, level in zip(_LUMINANCE_WEIGHTS, background, strict=True))
    return TEXT_COLOR if luminance > _MAX_DARK_LUMINANCE else WHITE


def wrap_text(text: str, font_size: int, max_width: int) -> list[str]:
    """Split text at whitespace into lines of at most `max_width` pixels. Only a single word can be wider."""
    lines: list[str] = []
    line_width = 0
    for word in text.split():
        word_width = _rasterize_text(f"{escape_control_characters(word)[:_MAX_TEXT_LENGTH]} ", font_size, False).width
        if lines and line_width + word_width <= max_width and len(lines[-1]) + len(word) < _MAX_TEXT_LENGTH:
            lines[-1] += f" {word}"
            line_width += word_width
        else:
            lines.append(word)
            line_width = word_width
    return lines


@functools.lru_cache(maxsize=2048)
def _rasterize_text(text: str, font_size: int, bold: bool) -> Image.Image:
    """Return an alpha mask. Cached, since most strings repeat and shaping costs more than all other drawing."""
    with _font_lock:
        runs = split_by_font(text, font_size, bold)
        widths = [font.getlength(run) for run, font in runs]
        baseline, _ = load_bundled_font(font_size, bold).getmetrics()
        mask = Image.new("L", (round(sum(widths)) + 1, round(font_size * _LINE_HEIGHT_RATIO)))
        draw = ImageDraw.Draw(mask)
        left = 0.0
        for (run, font), width in zip(runs, widths, strict=True):
            draw.text((left, baseline), run, fill=255, font=font, anchor="ls")
            left += width
    return mask
