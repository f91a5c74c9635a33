"""The content of an explanation's figure, independent of its layout and output format."""

from collections.abc import Callable
from dataclasses import dataclass, field

from PIL import Image, ImageDraw

from sdk.imaging.decoding import ImageLike
from sdk.imaging.geometry import Box, map_box_to_crop
from sdk.preprocessing.view import View
from sdk.rendering.text import Color

DISPLAY_EDGE_LENGTH = 512
POSITIVE_COLOR: Color = (18, 128, 76)
NEGATIVE_COLOR: Color = (208, 52, 60)
POSITIVE_TINT: Color = (20, 210, 100)
NEGATIVE_TINT: Color = (240, 40, 50)
WARNING_COLOR: Color = (255, 214, 110)

_PLACEHOLDER_COLOR: Color = (200, 204, 210)
_SHADE_COLOR: Color = (60, 60, 60)
_SHADE_OPACITY = 150
_DESATURATION = 0.75
_MIN_BAR_RANGE = 1e-3  # avoids a division by zero when every value is 0


@dataclass(frozen=True)
class FigureRow:
    """One item of a figure, such as a prototype's evidence or a concept.

    Attributes:
        title: Description shown with the bar.
        color: RGB color of the numbered badge.
        value: Signed length of the bar.
        value_text: `value`, formatted for display.
        close_up: Square crop of the item's region.
        create_mask: Returns a mode "1" mask of the item's region, with the size of the figure's first image.
        error: Half-width of the confidence interval of `value`, or None if the value is exact.
        patches: Training patches, each with the size of `close_up`.
    """

    title: str
    color: Color
    value: float
    value_text: str
    close_up: Image.Image
    create_mask: Callable[[], Image.Image]
    error: float | None = None
    patches: list[Image.Image] = field(default_factory=list)

    @property
    def bar_color(self) -> Color:
        """The color that encodes the sign of `value`."""
        return POSITIVE_COLOR if self.value >= 0 else NEGATIVE_COLOR


@dataclass(frozen=True)
class Figure:
    """Everything that is displayed for one explanation.

    Attributes:
        title: Main heading.
        subtitle: One line below the title.
        images: (caption, image) pairs. The rows refer to regions of the first image.
        headings: Column headings of the close-ups, the patches and the bars.
        rows: Items in display order, numbered from 1.
        notes: Paragraphs of the footer.
        is_warning: Whether the subtitle is a warning, which is highlighted.
    """

    title: str
    subtitle: str
    images: list[tuple[str, Image.Image]]
    headings: tuple[str, str, str]
    rows: list[FigureRow]
    notes: list[str]
    is_warning: bool = False


@dataclass(frozen=True)
class DisplayImage:
    """A view's window, scaled for display, with the area outside the model's input region shaded.

    Attributes:
        image: RGB image whose longer edge is `DISPLAY_EDGE_LENGTH` pixels.
        view: The view that it shows.
    """

    image: Image.Image
    view: View

    @staticmethod
    def from_view(view: View, original: ImageLike | None = None) -> "DisplayImage":
        """Create the display image of a view.

        Args:
            view: Geometry and preview of the explained image.
            original: The explained image, to use instead of the preview. With neither, the result is plain gray.

        Returns:
            The scaled and shaded image.
        """
        if original is not None:
            view = view.with_image(original)
        source = Image.new("RGB", (1, 1), _PLACEHOLDER_COLOR) if view.preview is None else Image.fromarray(view.preview)
        x0, y0, x1, y1 = view.window
        scale = DISPLAY_EDGE_LENGTH / max(x1 - x0, y1 - y0)
        size = (max(1, round((x1 - x0) * scale)), max(1, round((y1 - y0) * scale)))
        display = DisplayImage(source.resize(size, Image.Resampling.BICUBIC), view)
        if view.region != view.window:
            shade_mask = Image.new("L", size, _SHADE_OPACITY)
            ImageDraw.Draw(shade_mask).rectangle(display.map_box(view.region), fill=0)
            display.image.paste(_SHADE_COLOR, mask=shade_mask)
        return display

    def map_box(self, box: Box) -> Box:
        """Map an (x0, y0, x1, y1) box from the original image's pixels to this image's pixels."""
        return map_box_to_crop(box, self.view.window, self.image.size)


def format_percent(score: float) -> str:
    """Format a score in [0, 1] as a whole percentage, without rounding it to 0% or 100%."""
    if score >= 0.995:
        return "over 99%"
    if score < 0.005:
        return "under 1%"
    return f"{score:.0%}"


def format_signed(value: float, digit_count: int = 2) -> str:
    """Format a value with its sign and `digit_count` decimals. A value that rounds to zero has no sign."""
    if round(value, digit_count) == 0:
        return f"{0:.{digit_count}f}"
    return f"{value:+.{digit_count}f}"


def format_estimate(value: float, error: float | None, digit_count: int) -> str:
    """Format a value as `format_signed` does, followed by its `error` unless that rounds to zero."""
    text = format_signed(value, digit_count)
    return f"{text} ± {error:.{digit_count}f}" if error and round(error, digit_count) else text


def format_label(label: str) -> str:
    """Format a class label for display. Labels come from directory names, which use underscores for spaces."""
    return label.replace("_", " ")


def format_source(image_name: str, model_name: str | None, method: str, fingerprint: str, precision: str) -> str:
    """Return the line with which a page names its images and its model."""
    model = f"{model_name} ({fingerprint}, {precision})" if model_name else f"{fingerprint} ({precision})"
    return f"{image_name} · model {model} · explained with {method.upper()}"


def compute_bar_range(rows: list[FigureRow]) -> tuple[float, float]:
    """Return the (min, max) of the axis that all bars share. It includes 0 and every confidence interval."""
    min_value = min([0.0, *(row.value - (row.error or 0) for row in rows)])
    max_value = max([0.0, *(row.value + (row.error or 0) for row in rows)])
    return min_value, max(max_value, min_value + _MIN_BAR_RANGE)


def desaturate_image(image: Image.Image) -> Image.Image:
    """Return a copy of an RGB image to draw tints on. Otherwise, green grass would look like `POSITIVE_TINT`."""
    return Image.blend(image, image.convert("L").convert("RGB"), _DESATURATION)
