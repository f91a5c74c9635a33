"""What an explanation retains of its image: the geometry of the model's input, and a small preview to draw on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sdk.errors import ImageError
from sdk.imaging.decoding import Frame, ImageLike, read_image
from sdk.imaging.geometry import Box, resample_nearest
from sdk.kernels.resize import Crop, resize_crops

MAX_PREVIEW_EDGE_LENGTH = 512
# An antialiased preview costs little compared with decoding a file, but not compared with a forward pass alone. A
# large array, or an array on a GPU, therefore gets a smaller preview with no antialiasing.
_MAX_FAST_PREVIEW_EDGE_LENGTH = 320


@dataclass(frozen=True, eq=False)
class View:
    """The geometry and the preview of an explained image. Boxes are in pixels of the upright image.

    Attributes:
        size: The width and height of the upright image.
        window: The part to explain: the whole image, or a detector's box.
        region: The part of the window that the model received.
        preview: The window as uint8 [height, width, 3] RGB, with edges of at most `MAX_PREVIEW_EDGE_LENGTH`. It is
            None in an explanation that was loaded without its image.
        bit_depth: The bit depth at which the image was read, if it has 16-bit samples and states none itself.
    """

    size: tuple[int, int]
    window: Box
    region: Box
    preview: NDArray[np.uint8] | None
    bit_depth: int | None = None

    def upsample(self, grid: NDArray) -> NDArray:
        """Resample a map of the region to the resolution of the image, by nearest neighbor.

        Args:
            grid: [grid_height, grid_width], of any dtype.

        Returns:
            [image_height, image_width] of the same dtype, zero outside the region.
        """
        return resample_nearest(grid, self.region, (0, 0, *self.size), self.size)

    def with_image(self, image: ImageLike) -> "View":
        """Return a copy with an antialiased preview of `image`, which must be the image that was explained.

        Raises:
            ImageError: `image` cannot be read, or has another size.
        """
        x0, y0, x1, y1 = self.window
        min_edge_length = math.ceil(MAX_PREVIEW_EDGE_LENGTH * min(self.size) / max(x1 - x0, y1 - y0))
        frame = read_image(image, "rgb", min_edge_length, self.bit_depth)
        if frame.size != self.size:
            raise ImageError(f"The explanation is of an image of size {self.size}, not {frame.size}.")
        preview = create_view(Crop(replace(frame, decoded=True), self.region, self.window)).preview
        return replace(self, preview=preview)


def create_view(crop: Crop) -> View:
    """Create the view of a crop. Its preview shares no memory with the frame."""
    frame, region, window = crop
    width = window[2] - window[0]
    height = window[3] - window[1]
    edge_length = max(width, height)
    is_small_host_array = frame.device_index is None and edge_length <= MAX_PREVIEW_EDGE_LENGTH
    max_edge_length = MAX_PREVIEW_EDGE_LENGTH if frame.decoded or is_small_host_array else _MAX_FAST_PREVIEW_EDGE_LENGTH
    scale = min(1, max_edge_length / edge_length)
    previews = np.empty((1, max(1, round(height * scale)), max(1, round(width * scale)), 3), np.uint8)
    resize_crops([Crop(frame, window, window)], previews, "bilinear" if frame.decoded else "aliased")
    return View(frame.size, window, region, previews[0], frame.bit_depth)


def clip_box_to_frame(frame: Frame, box: Sequence[float]) -> Box:
    """Round a detector's box outward to whole pixels, and clip it to the frame.

    Args:
        frame: The frame that the box refers to.
        box: [x0, y0, x1, y1], in pixels.

    Raises:
        ImageError: `box` is malformed, appears to be normalized, or does not overlap the frame.
    """
    coordinates = np.asarray(box)
    if coordinates.shape != (4,) or coordinates.dtype.kind not in "iuf" or not np.isfinite(coordinates).all():
        raise ImageError(f"A box is four finite numbers, [x0, y0, x1, y1] in pixels, not {box}.")
    x0, y0, x1, y1 = values = coordinates.tolist()
    width, height = frame.size
    if x0 < x1 and y0 < y1 and max(values) <= 1 < min(width, height):
        raise ImageError(f"The box {values} appears to be in fractions of the frame. Give it in pixels.")
    window = max(0, math.floor(x0)), max(0, math.floor(y0)), min(width, math.ceil(x1)), min(height, math.ceil(y1))
    if x0 >= x1 or y0 >= y1 or window[0] >= window[2] or window[1] >= window[3]:
        raise ImageError(f"The box {values} covers nothing of the {width}×{height} frame. Boxes are [x0, y0, x1, y1].")
    return window
