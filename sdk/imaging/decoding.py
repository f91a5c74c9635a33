"""Reading a file, encoded bytes, a PIL image or an array as an upright 8-bit frame."""

import functools
import importlib.util
import io
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from sdk.core.concurrency import count_available_cores, map_in_threads
from sdk.errors import ImageError, ImageTooLargeError, InvalidArgumentError, summarize_error
from sdk.imaging.arrays import (
    CHANNEL_COUNTS,
    check_array,
    composite_over_white,
    convert_to_array,
    copy_array,
    create_frame,
)
from sdk.imaging.bit_depth import DeepImage
from sdk.imaging.color_profiles import convert_to_srgb
from sdk.imaging.deep_files import TIFF_SIGNATURES, DeepFile, check_single_tiff_page, read_deep_file, read_tiff_page
from sdk.imaging.frame import COLOR_FORMATS, MAX_PIXELS, Array, ColorFormat, Frame, check_image_size
from sdk.imaging.geometry import check_bit_depth

__all__ = [
    "MAX_PIXELS",
    "Array",
    "ColorFormat",
    "Frame",
    "ImageLike",
    "detach_image",
    "infer_bit_depth",
    "is_single_image",
    "read_image",
]

ImageLike = Any
"""A path, encoded bytes, a PIL image, or a NumPy, CuPy or DLPack array."""

# An allowlist, because Pillow would pass a PostScript file to an interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_HEIF_SIGNATURES = (b"ftyphe", b"ftypmi")
_HEIF_SIGNATURE_RANGE = slice(4, 10)
_FILE_TYPES = (str, os.PathLike, bytes, bytearray, memoryview, Image.Image, DeepFile)
_TRANSPOSES_BY_ORIENTATION: dict[int | None, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that exchange width and height
_X_REVERSING_ORIENTATIONS = (2, 3, 6, 7)  # those that move a stored right or bottom edge to the upright left edge
_Y_REVERSING_ORIENTATIONS = (3, 4, 7, 8)  # those that move one to the upright top edge


def read_image(
    image: ImageLike, color: ColorFormat = "rgb", min_edge_length: int | None = None, bit_depth: int | None = None
) -> Frame:
    """Read an image as a viewer shows it: upright, in sRGB, and with transparency composited over white.

    Args:
        image: A path, encoded bytes, a PIL image, a `Frame`, or an array that `create_frame` accepts.
        color: The color format of an array: "rgb", "bgr" or one of `NV12_FORMATS`.
        min_edge_length: If given, a large JPEG may be decoded at a lower resolution, with no edge shorter than this.
        bit_depth: The number of significant bits of 16-bit samples, for an image that does not state it.

    Returns:
        The frame. It may share memory with an array `image`.

    Raises:
        InvalidArgumentError: `color` or `bit_depth` is invalid.
        ImageTooLargeError: The image has more than `MAX_PIXELS` pixels.
        ImageError: The image cannot be read, has several pages, or has an ambiguous bit depth.
    """
    if color not in COLOR_FORMATS:
        raise InvalidArgumentError(f"`color=` must be one of {', '.join(map(repr, COLOR_FORMATS))}, got {color!r}.")
    check_bit_depth(bit_depth)
    if isinstance(image, Frame):
        return image
    if not isinstance(image, _FILE_TYPES):
        return create_frame(convert_to_array(image), color, bit_depth)
    if color != "rgb":
        raise ImageError(f'`color="{color}"` describes an array; files and PIL images state their own color format.')
    with _open_image(image) as opened:
        if isinstance(opened, DeepFile):
            return _convert_deep_file(opened, bit_depth)
        # A lower resolution would modify the caller's image.
        return _decode_pil_image(opened, None if opened is image else min_edge_length)


def infer_bit_depth(images: Iterable[ImageLike]) -> int | None:
    """Determine one bit depth for a data set's 16-bit images that do not state their own.

    Args:
        images: Any inputs of `read_image`. Unreadable ones are skipped, and 8-bit files are not decoded.

    Returns:
        The smallest of 8, 10, 12, 14 and 16 that holds every such image except for hot pixels, or None if there is
        no such image.
    """
    bit_depths = map_in_threads(_compute_min_bit_depth, images, count_available_cores())
    return max(filter(None, bit_depths), default=None)


def _compute_min_bit_depth(image: ImageLike) -> int | None:
    with suppress(ImageError):
        if isinstance(image, _FILE_TYPES):
            with _open_image(image) as opened:
                if isinstance(opened, DeepFile) and opened.image.white_level is None:
                    return opened.image.compute_min_bit_depth()
        elif (array := convert_to_array(image)).dtype != np.uint8:
            check_array(array)
            return DeepImage(np.atleast_3d(array)).compute_min_bit_depth()
    return None


@contextmanager
def _open_image(image: ImageLike) -> Iterator[Image.Image | DeepFile]:
    """Open a path, bytes or a PIL image. Any decoding error, also of the `with` body, becomes a named ImageError."""
    name = os.fspath(image) if isinstance(image, str | os.PathLike) else "The image"
    try:
        if isinstance(image, DeepFile):
            yield image
        elif isinstance(image, Image.Image):
            check_image_size(*image.size)
            yield read_deep_file(image) or image
        else:
            with Path(image).open("rb") if isinstance(image, str | os.PathLike) else io.BytesIO(image) as file:
                yield _open_file(file)
    except ImageError as error:
        raise type(error)(f"{name}: {error}") from None
    except Image.DecompressionBombError:
        raise ImageTooLargeError(f"{name}: it has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise ImageError(f"{name}: {error.strerror}. Check the path.") from None
    # tifffile and imagecodecs raise the last four for corrupt tags and streams.
    except (
        *(OSError, SyntaxError, ValueError, EOFError, struct.error),
        *(RuntimeError, LookupError, TypeError, ArithmeticError),
    ) as error:
        raise ImageError(
            f"{name}: the file is truncated or corrupt ({summarize_error(error)}). Copy or save it again."
        ) from error


def _open_file(file: IO[bytes]) -> Image.Image | DeepFile:
    if not file.seekable():  # a pipe
        file = io.BytesIO(file.read())
    header = file.read(_HEIF_SIGNATURE_RANGE.stop)
    try:
        image = Image.open(file, formats=_list_formats())
    except UnidentifiedImageError:
        if not header.startswith(TIFF_SIGNATURES):
            raise ImageError(_diagnose_unidentified_file(header)) from None
        check_single_tiff_page(file)
        return read_tiff_page(file, 0)
    check_image_size(*image.size)
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        check_single_tiff_page(file)
    return read_deep_file(image) or image


@functools.cache
def _list_formats() -> tuple[str, ...]:
    """Return the allowed Pillow formats, and register the HEIF plugin if it is installed."""
    if not importlib.util.find_spec("pillow_heif"):
        return _FORMATS
    importlib.import_module("pillow_heif").register_heif_opener()
    return (*_FORMATS, "HEIF")


def _diagnose_unidentified_file(header: bytes) -> str:
    if not header:
        return "the file is empty. Copy or save it again."
    if header[_HEIF_SIGNATURE_RANGE] in _HEIF_SIGNATURES and "HEIF" not in _list_formats():
        return "HEIC images need pillow-heif. Install Sidelight with its [heic] extra."
    return f"the file is corrupt or is not an image. These formats are read: {', '.join(_list_formats())}."


def _convert_deep_file(file: DeepFile, bit_depth: int | None) -> Frame:
    samples, applied_bit_depth = file.image.convert_to_uint8(bit_depth)
    image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else np.ascontiguousarray(samples))
    pixels = _convert_to_upright_rgb(image, file.orientation, file.icc_profile)
    return Frame(pixels, (pixels.shape[1], pixels.shape[0]), decoded=True, bit_depth=applied_bit_depth)


def _decode_pil_image(image: Image.Image, min_edge_length: int | None) -> Frame:
    width, height = image.size
    draft = image.draft(None, (min_edge_length, min_edge_length)) if min_edge_length else None
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    pixels = _convert_to_upright_rgb(image, orientation, image.info.get("icc_profile"))
    if draft is None:
        return Frame(pixels, (pixels.shape[1], pixels.shape[0]), decoded=True)

    _, (_, _, reduced_width, _) = draft
    reduction = round(width / reduced_width)
    if orientation in _TRANSPOSING_ORIENTATIONS:
        width, height = height, width
    # The decoder rounds the size up. An orientation can move the partial row or column to the start of its axis.
    left = pixels.shape[1] - width / reduction if orientation in _X_REVERSING_ORIENTATIONS else 0.0
    top = pixels.shape[0] - height / reduction if orientation in _Y_REVERSING_ORIENTATIONS else 0.0
    return Frame(pixels, (width, height), decoded=True, reduction=reduction, origin=(left, top))


def _convert_to_upright_rgb(
    image: Image.Image, orientation: int | None, icc_profile: bytes | None
) -> NDArray[np.uint8]:
    if orientation in _TRANSPOSES_BY_ORIENTATION:
        image = image.transpose(_TRANSPOSES_BY_ORIENTATION[orientation])
    if image.has_transparency_data:
        image = composite_over_white(image)
    return np.asarray(convert_to_srgb(image, icc_profile))


def is_single_image(source: object) -> bool:
    """Return whether `source` is one image. As an iterable of images it would be split into rows or characters."""
    if isinstance(source, str | bytes | os.PathLike | Image.Image):
        return True
    shape: tuple[int, ...] = getattr(source, "shape", ())
    dtype_kind = getattr(getattr(source, "dtype", None), "kind", "u")  # a torch dtype has no `kind`
    return dtype_kind in "uif" and (len(shape) == 2 or (len(shape) == 3 and shape[2] in CHANNEL_COUNTS))


def detach_image(image: ImageLike) -> ImageLike:
    """Return an equivalent image that does not change when the caller reuses the memory of `image`."""
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        with _open_image(image) as opened:
            # The samples of a deep image are scaled later, when the bit depth is known.
            return opened if isinstance(opened, DeepFile) else _decode_pil_image(opened, None)
    if hasattr(image, "__dlpack__"):
        return copy_array(convert_to_array(image))
    return image
