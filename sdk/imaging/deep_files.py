"""Reading the samples of a file that has more than 8 bits per sample, and the white level that it states.

Pillow keeps only the high byte of a 16-bit color sample, and cannot open packed 10- and 14-bit TIFF files, so
imagecodecs and tifffile decode these. They are imported only for such a file.
"""

import itertools
import logging
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from sdk.errors import ImageError
from sdk.imaging.bit_depth import MAX_SAMPLE_VALUE, DeepImage
from sdk.imaging.frame import check_image_size
from sdk.imaging.geometry import MAX_BIT_DEPTH, MIN_BIT_DEPTH

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_Tag = ExifTags.Base
_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_RGB = 2
_UNASSOCIATED_ALPHA = 2
_AUXILIARY_SUBFILE_FLAGS = 0b101  # a reduced-resolution copy, or a transparency mask
_MAX_SCANNED_PAGE_COUNT = 64
_STATED_WHITE_LEVELS = {2**bit_depth - 1 for bit_depth in range(MIN_BIT_DEPTH, MAX_BIT_DEPTH + 1)}
_PNG_SIGNATURE_LENGTH = 8
_PNG_BIT_DEPTH_OFFSET = 24
_PNG_CHUNK_OVERHEAD = 12  # the length, the type and the checksum
_RESCALED_FORMATS = ("PPM", "JPEG2000")  # their headers state the range, and Pillow scales it to 16 bits

# libpng reports harmless details of valid files, such as interlacing. An actual failure raises an exception.
logging.getLogger("imagecodecs").addFilter(lambda record: not record.getMessage().startswith("PNG warning"))


class DeepFile(NamedTuple):
    """The stored image of a file, before its orientation and its ICC profile are applied."""

    image: DeepImage
    orientation: int | None
    icc_profile: bytes | None


def read_deep_file(image: Image.Image) -> DeepFile | None:
    """Return the samples of a PIL image at their full depth, or None if Pillow's 8-bit pixels are correct."""
    file = getattr(image, "fp", None) if getattr(image, "tile", None) else None  # loaded pixels may be modified
    tags = getattr(image, "tag_v2", {})
    if file and image.format == "TIFF" and image.mode != "CMYK" and _get_max_value(tags, _Tag.BitsPerSample) > 8:
        return read_tiff_page(file, image.tell())
    if file and image.format == "PNG" and _read_bytes(file, _PNG_BIT_DEPTH_OFFSET, 1) == bytes([MAX_BIT_DEPTH]):
        deep_image = _decode_png(file)
    elif image.mode.startswith(("I", "F")):
        white_level = MAX_SAMPLE_VALUE if image.format in _RESCALED_FORMATS else _get_tiff_white_level(tags)
        is_inverted = tags.get(_Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
        deep_image = DeepImage(np.asarray(image)[..., None], white_level, is_inverted)
    else:
        return None
    return DeepFile(deep_image, image.getexif().get(_Tag.Orientation), image.info.get("icc_profile"))


def read_tiff_page(file: IO[bytes], page_index: int) -> DeepFile:
    """Decode one gray or RGB page of a TIFF file that has 9 to 16 bits per sample.

    Raises:
        ImageError: The page is too large, or has another color model or sample type.
        ValueError: The file is corrupt.
    """
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages[page_index].aspage()
        check_image_size(page.imagewidth, page.imagelength)
        check_image_size(page.tilewidth or 1, page.tilelength or 1)
        color_channel_count = 3 if page.photometric == _RGB else 1
        has_valid_channels = page.samplesperpixel - color_channel_count in (0, 1) and page.imagedepth == 1
        if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) or not has_valid_channels:
            raise ImageError(
                f"it has {page.samplesperpixel} channels in TIFF color model {int(page.photometric)}. "
                "Save it as gray or RGB."
            )
        tags = {tag.code: tag.value for tag in page.tags.values()}
        samples = page.asarray(maxworkers=1)
        samples = np.moveaxis(samples, page.axes.index("S"), -1) if "S" in page.axes else samples[..., None]
        if page.samplesperpixel > color_channel_count and tuple(page.extrasamples) != (_UNASSOCIATED_ALPHA,):
            samples = _remove_extra_channel(samples, is_premultiplied_alpha=any(page.extrasamples))
        image = DeepImage(samples, _get_tiff_white_level(tags), page.photometric == _WHITE_IS_ZERO)
    return DeepFile(image, tags.get(_Tag.Orientation), tags.get(_Tag.InterColorProfile))


def check_single_tiff_page(file: IO[bytes]) -> None:
    """Raise ImageError if a TIFF file has several pages. Thumbnails, pyramid levels and masks are not pages."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        for page in itertools.islice(tiff.pages, 1, _MAX_SCANNED_PAGE_COUNT):
            if not page.aspage().subfiletype & _AUXILIARY_SUBFILE_FLAGS:
                raise ImageError(
                    "it is a stack of several pages. Save each page as its own file, or pass one page as a PIL "
                    "image or an array."
                )


def _remove_extra_channel(samples: np.ndarray, is_premultiplied_alpha: bool) -> np.ndarray:
    """Drop a padding channel, or composite premultiplied colors over white, which is the maximum of alpha's type."""
    colors = samples[..., :-1]
    if not is_premultiplied_alpha or samples.dtype != np.uint16:
        return colors
    alpha = samples[..., -1:]
    return np.minimum(colors, alpha) + (MAX_SAMPLE_VALUE - alpha)


def _get_max_value(tags: Mapping[int, Any], tag: int) -> float:
    """Return the maximum of a tag that has one value for each channel, or 0 if it is absent."""
    return np.max(tags.get(tag, 0)).item()


def _get_tiff_white_level(tags: Mapping[int, Any]) -> int | None:
    # Some writers store the image's brightest sample in these tags, so only a whole number of bits is a statement.
    for tag in (_Tag.MaxSampleValue, _Tag.SMaxSampleValue):
        if (max_value := _get_max_value(tags, tag)) in _STATED_WHITE_LEVELS:
            return int(max_value)
    bit_depth = int(_get_max_value(tags, _Tag.BitsPerSample))
    return 2**bit_depth - 1 if 0 < bit_depth < MAX_BIT_DEPTH else None


def _read_bytes(file: IO[bytes], offset: int, length: int = -1) -> bytes:
    file.seek(offset)
    return file.read(length)


def _decode_png(file: IO[bytes]) -> DeepImage:
    import imagecodecs

    data = _read_bytes(file, 0)
    # With an sBIT chunk, the PNG specification has the significant bits scaled to the full range.
    white_level = MAX_SAMPLE_VALUE if _has_png_chunk(data, b"sBIT") else None
    return DeepImage(np.atleast_3d(imagecodecs.png_decode(data)), white_level)


def _has_png_chunk(data: bytes, chunk_type: bytes) -> bool:
    offset = _PNG_SIGNATURE_LENGTH
    while (current_type := data[offset + 4 : offset + 8]) not in (chunk_type, b"IDAT", b""):
        offset += int.from_bytes(data[offset : offset + 4], "big") + _PNG_CHUNK_OVERHEAD
    return current_type == chunk_type
