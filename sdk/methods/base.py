"""The interface of an explanation method, and the base class of its results.

Rendering is imported inside the functions that need it, so that a program which never draws does not load it.
"""

from __future__ import annotations

import io
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sdk.core.files import PathLike, write_files
from sdk.core.outputs import check_not_input, format_marker, read_job_id
from sdk.errors import ImageError, InvalidArgumentError, OutputError
from sdk.escaping import escape_control_characters
from sdk.imaging.decoding import MAX_PIXELS, ImageLike, read_image
from sdk.imaging.geometry import MAX_BIT_DEPTH, Box
from sdk.kernels.resize import Crop
from sdk.methods.records import RECORD_VERSION, ExplanationRecord, check_boxes_inside, convert_to_box, convert_to_dict
from sdk.models.card import Card
from sdk.preprocessing.view import View

if TYPE_CHECKING:
    from sdk.rendering.figure import DisplayImage, Figure
    from sdk.rendering.text import Color

EXPLANATION_SUFFIXES = (".png", ".jpg", ".jpeg", ".html", ".json")
_PNG_COMPRESS_LEVEL = 1  # the fastest level that compresses
_JPEG_QUALITY = 92

MasksLike = PathLike | Image.Image | Iterable[Any]
"""Boolean masks [count, height, width], an integer label map [height, width], a file that contains either, or the
`concepts` of an earlier explanation."""


class ExplanationMethod(Protocol):
    """An explanation method, bound to one model and one choice of settings.

    An implementation is constructed as `cls(context, settings)` on every call, so construction must be cheap; state
    that outlives a call belongs in the `ModelContext`. `sdk.methods.registry` lists the implementations.
    """

    @property
    def name(self) -> str:
        """The value of `method=` that selects the method. Records store it."""

    @property
    def settings(self) -> object:
        """The method's settings: a frozen dataclass, such as `EEAC`."""

    @property
    def is_single_pass(self) -> bool:
        """Whether an explanation costs one forward pass, so that explaining every video frame is practical."""

    @property
    def max_batch_size(self) -> int:
        """The maximum number of crops in one call to `explain`."""

    @property
    def worker_count(self) -> int:
        """The number of threads calling `explain` that gives the highest throughput."""

    @property
    def min_decoded_edge_length(self) -> int:
        """The resolution in pixels that the method needs of a decoded JPEG; 0 if the classifier's is sufficient."""

    def describe_settings(self, target_index: int | None) -> dict[str, Any]:
        """Return the `settings` field of the records that `explain` produces without masks."""

    def warmup(self, crop: Crop) -> None:
        """Perform all one-time initialization, using `crop` as a sample input."""

    def explain(self, crops: list[Crop], target_index: int | None, masks: MasksLike | None = None) -> list[Explanation]:
        """Explain class `target_index` in each crop, or the top class if it is None."""


@dataclass(frozen=True)
class EmptySettings:
    """The settings of a method that has no parameters."""


@dataclass(frozen=True)
class OverlayContent:
    """What an explanation displays on a video frame, independent of the layout.

    Attributes:
        title: The label and its score.
        legend_lines: The color and the text of each numbered item.
        inset: An image to display below the legend. The caller may modify it.
        draw: Draws the explanation's annotations in place on an RGB frame of the explained size.
        note: A warning to display below the legend's lines.
        is_warning: Whether to highlight the title, because the result is not reliable.
    """

    title: str
    legend_lines: list[tuple[Color, str]]
    inset: Image.Image | None = None
    draw: Callable[[Image.Image], None] = field(default_factory=lambda: _draw_nothing)
    note: str = ""
    is_warning: bool = False


@dataclass(frozen=True, eq=False)
class Explanation(ABC):
    """The result of explaining one image. Coordinates are pixels of the upright image.

    Attributes:
        method: The name of the method that produced the explanation.
        label: The explained class: `target` if one was requested, otherwise the top class.
        score: The probability of `label`, in [0, 1].
        predicted: The top class.
        logits: float32 [classes]. Logits are not saved, so this is None in a loaded explanation.
        view: The image's size, the explained window, and a preview for drawing.
        fingerprint: Identifies the model's weights and preprocessing.
        precision: The model's precision: "fp32", "fp16" or "int8".
        settings: The method's settings and the requested target.
    """

    method: ClassVar[str]
    record_type: ClassVar[type[ExplanationRecord]]

    label: str
    score: float
    predicted: str
    logits: NDArray[np.float32] | None = field(repr=False)
    view: View = field(repr=False)
    fingerprint: str = field(repr=False)
    precision: str = field(repr=False)
    settings: dict[str, Any] = field(repr=False)

    @property
    def region(self) -> Box:
        """The part of the image that the model received, as (x0, y0, x1, y1)."""
        return self.view.region

    @abstractmethod
    def heatmap(self) -> NDArray[np.float32]:
        """Return a float32 [height, width] map of the upright image: positive for `label`, negative against it."""

    def to_dict(self) -> dict[str, Any]:
        """Return the explanation as JSON-compatible types, without pixels. `sdk.load` is the inverse."""
        view = self.view
        is_whole_image = view.window == (0, 0, *view.size)
        record = self.record_type(
            version=RECORD_VERSION,
            method=self.method,
            fingerprint=self.fingerprint,
            precision=self.precision,
            settings=self.settings,
            label=self.label,
            score=self.score,
            predicted=self.predicted,
            size=list(view.size),
            region=list(view.region),
            window=None if is_whole_image else list(view.window),
            bit_depth=view.bit_depth,
            **self._encode_fields(),
        )
        return convert_to_dict(record)

    @classmethod
    def _from_dict(cls, document: Mapping[str, Any], model_path: PathLike | None) -> Explanation:
        """Invert `to_dict` for `sdk.load`. Raises ValueError if `document` is invalid."""
        record = msgspec.convert(document, cls.record_type)
        view = _decode_view(record)
        return cls(
            label=record.label,
            score=record.score,
            predicted=record.predicted,
            logits=None,
            view=view,
            fingerprint=record.fingerprint,
            precision=record.precision,
            settings=record.settings,
            **cls._decode_fields(record, view, model_path),
        )

    def build_figure(self, image: ImageLike | None = None, *, gallery: bool = True) -> Figure:
        """Build the content of the explanation's figure, independent of the output format.

        Args:
            image: The explained image, to draw on in place of the stored preview.
            gallery: Whether to show training patches. If false, the figure contains no training image.

        Raises:
            ImageError: If `image` is unreadable or differs in size from the explained image.
        """
        from sdk.rendering.figure import DisplayImage

        display = DisplayImage.from_view(self.view, image)
        figure = (self if gallery else self._remove_gallery())._build_figure(display)
        if display.view.preview is None:
            figure.notes.append("A saved explanation holds no pixels. Give its image too, to display it.")
        return figure

    @abstractmethod
    def build_overlay(self, pixels: NDArray[np.uint8]) -> OverlayContent:
        """Build the content to display on a video.

        Args:
            pixels: The explained frame, uint8 RGB [height, width, 3].
        """

    def render(self, image: ImageLike | None = None, *, gallery: bool = True) -> Image.Image:
        """Render the explanation's figure as an RGB image.

        Args:
            image: The explained image, to draw on in place of the stored preview.
            gallery: Whether to show training patches. If false, the figure contains no training image.
        """
        from sdk.rendering.raster import render_image

        return render_image(self.build_figure(image, gallery=gallery))

    def encode(
        self,
        suffix: str,
        image: ImageLike | None = None,
        *,
        gallery: bool = True,
        image_name: str | None = None,
        model_name: str | None = None,
    ) -> bytes:
        """Return the bytes that `save` writes to a file.

        Args:
            suffix: The file's suffix, such as ".png".
            image: The explained image, to draw on in place of the stored preview.
            gallery: Whether to show training patches. If false, the figure contains no training image.
            image_name: The image's name on an HTML page. The default is the file name of `image`, or else its size.
            model_name: The model's name on an HTML page, which always shows its fingerprint.
        """
        check_explanation_suffix(suffix)
        suffix = suffix.lower()
        if suffix == ".json":
            return json.dumps(self.to_dict()).encode() + b"\n"
        if suffix == ".html":
            return self._encode_page(image, gallery, image_name, model_name)
        if suffix == ".png":
            return encode_png(self.render(image, gallery=gallery))
        buffer = io.BytesIO()
        self.render(image, gallery=gallery).save(buffer, "JPEG", quality=_JPEG_QUALITY, comment=format_marker())
        return buffer.getvalue()

    def save(self, path: PathLike, image: ImageLike | None = None, *, gallery: bool = True) -> None:
        """Write the explanation to a file, atomically.

        Args:
            path: The suffix selects the format: `.png`, `.jpg`, `.html` or `.json`.
            image: The explained image, to draw on in place of the stored preview.
            gallery: Whether to show training patches. If false, the figure contains no training image.

        Raises:
            InvalidArgumentError: If the suffix is not supported.
            OutputError: If `path` may be the explained image: it has the same size, and Sidelight did not write it.
                Any other file is replaced.
        """
        path = Path(path)
        check_not_input(path, [image] if isinstance(image, str | os.PathLike) else [])
        if path.is_file() and read_job_id(path) is None and _read_image_size(path) == self.view.size:
            raise OutputError(
                f"{path} has the size of the explained image, {self.view.size}, and is not a figure that Sidelight "
                "wrote. Choose another path, or remove the file."
            )
        write_files({path: self.encode(path.suffix, image, gallery=gallery)})

    def __str__(self) -> str:
        return "\n".join(map(escape_control_characters, self._format_lines()))

    def _format_lines(self) -> list[str]:
        """Return the lines of `str(self)`. Subclasses override this and not `__str__`, which escapes each line."""
        return [f"{self.label}: {self.score:.1%}"]

    def _repr_png_(self) -> bytes:
        return self.encode(".png")

    def _encode_page(
        self, image: ImageLike | None, gallery: bool, image_name: str | None, model_name: str | None
    ) -> bytes:
        from sdk.methods.terms import TERMS_BY_METHOD
        from sdk.rendering.figure import format_source
        from sdk.rendering.html import render_html

        width, height = self.view.size
        default_name = Path(image).name if isinstance(image, str | os.PathLike) else f"A {width} × {height} image"
        source = format_source(image_name or default_name, model_name, self.method, self.fingerprint, self.precision)
        page = render_html(self.build_figure(image, gallery=gallery), source, TERMS_BY_METHOD.get(self.method))
        return page.encode(errors="replace")  # a file name need not be valid UTF-8

    def _remove_gallery(self) -> Explanation:
        """Return the explanation without training patches. A subclass that draws any overrides this."""
        return self

    def _format_title(self) -> str:
        from sdk.rendering.figure import format_label, format_percent

        return f"{format_label(self.label)}: {format_percent(self.score)}"

    @abstractmethod
    def _build_figure(self, display: DisplayImage) -> Figure:
        """Build the method's figure on `display`."""

    @abstractmethod
    def _encode_fields(self) -> dict[str, Any]:
        """Return the values of the fields that `record_type` adds to `ExplanationRecord`."""

    @classmethod
    @abstractmethod
    def _decode_fields(cls, record: Any, view: View, model_path: PathLike | None) -> dict[str, Any]:
        """Validate `record`, a `record_type`, and return the values of the fields that the subclass adds."""


def encode_png(image: Image.Image) -> bytes:
    """Encode a rendered image as a PNG file, with the marker that allows a later run to replace it."""
    from PIL.PngImagePlugin import PngInfo

    metadata = PngInfo()
    metadata.add_text("Software", format_marker())
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=_PNG_COMPRESS_LEVEL, pnginfo=metadata)
    return buffer.getvalue()


def check_explanation_suffix(suffix: str) -> None:
    """Raise InvalidArgumentError unless an explanation can be saved to a file with this suffix."""
    if suffix.lower() not in EXPLANATION_SUFFIXES:
        raise InvalidArgumentError(
            f"An explanation is saved as {', '.join(EXPLANATION_SUFFIXES)}, not as {suffix or 'a file with no suffix'}."
        )


def describe_target(card: Card, target_index: int | None) -> dict[str, Any]:
    """Return the entry of a record's `settings` that names the requested class."""
    return {"target": None if target_index is None else card.labels[target_index]}


def _read_image_size(path: Path) -> tuple[int, int] | None:
    """Return the upright width and height of an image file, or None if it is not one."""
    try:
        return read_image(path, "rgb", 1, MAX_BIT_DEPTH).size
    except ImageError:
        return None


def _decode_view(record: ExplanationRecord) -> View:
    width, height = record.size
    if width * height > MAX_PIXELS:
        raise ValueError(f"its image has over {MAX_PIXELS:,} pixels")
    image_box = (0.0, 0.0, float(width), float(height))
    window = convert_to_box(record.window or image_box)
    check_boxes_inside([window], image_box)
    check_boxes_inside([record.region], window)
    return View((width, height), window, convert_to_box(record.region), None, record.bit_depth)


def _draw_nothing(frame: Image.Image) -> None:
    pass
