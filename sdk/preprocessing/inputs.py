"""Conversion of an image to a model's input. Training, calibration and inference share this code."""

import math
import sys
from typing import cast

import numpy as np
from numpy.typing import NDArray

from sdk.imaging.decoding import ColorFormat, Frame, ImageLike, read_image
from sdk.imaging.geometry import Box, Preprocessing, map_box_to_crop
from sdk.kernels.resize import Crop, resize_crops
from sdk.runtimes.base import PixelFeed, materialize_on_host

# A JPEG that is decoded at twice the input's resolution gives nearly the same input as one decoded in full.
_MIN_DECODE_OVERSAMPLING = 2


def compute_crop(frame: Frame, preprocessing: Preprocessing, window: Box | None = None) -> Crop:
    """Return the crop that the model receives of `window`, which is by default the whole frame."""
    window = window or frame.box
    return Crop(frame, preprocessing.compute_region(window), window)


def read_crop(
    image: ImageLike, preprocessing: Preprocessing, color: ColorFormat = "rgb", min_edge_length: int = 0
) -> Crop:
    """Decode an image at no more than the resolution needed, and return the crop that the model receives.

    Args:
        image: Any input of `read_image`.
        preprocessing: The model's preprocessing, including the bit depth of an image that states none.
        color: The color format of an array.
        min_edge_length: The minimum decoded edge length, for a caller that needs more resolution than the model does.

    Raises:
        ImageError: The image cannot be read.
    """
    min_edge_length = max(min_edge_length, _MIN_DECODE_OVERSAMPLING * max(preprocessing.resized_size))
    if preprocessing.interpolation == "nearest":  # it selects pixels, which a reduced decode would have averaged
        min_edge_length = sys.maxsize
    return compute_crop(read_image(image, color, min_edge_length, preprocessing.bit_depth), preprocessing)


def remove_padding(crop: Crop, size: tuple[int, int]) -> tuple[Crop, tuple[slice, slice]]:
    """Return the part of a crop that is inside its window, and the rows and columns of the input that show it.

    Args:
        crop: The result of `compute_crop`.
        size: The height and width of the input.
    """
    frame, region, window = crop
    inner_region = (*map(max, region[:2], window[:2]), *map(min, region[2:], window[2:]))
    x0, y0, x1, y1 = (math.ceil(edge - 0.5) for edge in map_box_to_crop(window, region, size[::-1]))
    return Crop(frame, cast(Box, inner_region), window), np.s_[max(y0, 0) : y1, max(x0, 0) : x1]


def create_input_feed(crops: list[Crop], preprocessing: Preprocessing) -> PixelFeed:
    """Return a feed that resizes `crops` directly into a runtime's uint8 [batch, height, width, 3] RGB buffer."""
    shape = (len(crops), *preprocessing.size, 3)
    device_indices = {crop.frame.device_index for crop in crops}
    device_index = device_indices.pop() if len(device_indices) == 1 else None
    return PixelFeed(
        shape,
        lambda buffer: resize_crops(crops, buffer, preprocessing.interpolation, preprocessing.pad_color),
        device_index,
    )


def preprocess_image(image: ImageLike, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """Convert one image to a model's input.

    Returns:
        uint8 [height, width, 3] RGB, on the host.

    Raises:
        ImageError: The image cannot be read.
    """
    feed = create_input_feed([read_crop(image, preprocessing)], preprocessing)
    return materialize_on_host(feed)[0]
