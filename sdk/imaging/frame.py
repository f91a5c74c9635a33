"""The decoded image that the kernels read, and the limit on its size."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from sdk.errors import ImageError, ImageTooLargeError
from sdk.imaging.geometry import Box

MAX_PIXELS = 150_000_000

Nv12Format = Literal["nv12", "nv12-bt709", "nv12-full", "nv12-bt709-full"]
"""BT.601 with limited range, unless the name says otherwise. The index is `nv12_flags` in kernels/resize.h."""
ColorFormat = Literal["rgb", "bgr", Nv12Format]
NV12_FORMATS = get_args(Nv12Format)
COLOR_FORMATS = get_args(ColorFormat)
Array = Any
"""A NumPy or a CuPy array."""


@dataclass(frozen=True)
class Frame:
    """An upright 8-bit image. It may share memory with the caller's array.

    Attributes:
        pixels: uint8 [height, width, 3] RGB with any strides, or uint8 [height × 3/2, width] NV12.
        size: The width and height of the image. The `pixels` of a large JPEG may be decoded at a lower resolution.
        decoded: Whether the pixels come from a file or a PIL image, instead of an array.
        reduction: The number of image pixels along each edge of a stored pixel.
        origin: The (x, y) of the image's top left corner, in stored pixels. With a `reduction`, the stored pixels may
            extend beyond the image by less than one of them.
        color: "rgb", or the format of NV12 `pixels`.
        bit_depth: The bit depth at which the samples were scaled, if the image itself does not state one.
    """

    pixels: Array
    size: tuple[int, int]
    decoded: bool = False
    reduction: int = 1
    origin: tuple[float, float] = (0.0, 0.0)
    color: ColorFormat = "rgb"
    bit_depth: int | None = None

    @property
    def device_index(self) -> int | None:
        """The CUDA device that holds the pixels, or None if they are on the host."""
        return None if isinstance(self.pixels, np.ndarray) else self.pixels.device.id

    @property
    def box(self) -> Box:
        """The box of the whole image."""
        return (0.0, 0.0, float(self.size[0]), float(self.size[1]))

    @property
    def stored_size(self) -> tuple[int, int]:
        """The width and height at which `pixels` are stored."""
        row_count, width = self.pixels.shape[:2]
        is_nv12 = self.pixels.ndim == 2
        height = row_count * 2 // 3 if is_nv12 else row_count
        return width, height


def check_image_size(width: int, height: int) -> None:
    """Check the dimensions of an image.

    Raises:
        ImageTooLargeError: It has more than `MAX_PIXELS` pixels.
        ImageError: It has no pixels.
    """
    if width * height > MAX_PIXELS:
        raise ImageTooLargeError(f"{width}×{height} exceeds the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    if width * height == 0:
        raise ImageError(f"An image of {width}×{height} has no pixels. Check the crop that made it.")
