"""The region of an image that a model receives, and the mappings between a model's grid and the image."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from sdk.errors import InvalidArgumentError

Box = tuple[float, float, float, float]
"""x0, y0, x1, y1. Unless stated otherwise, in pixels of the upright image."""

Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]
ResizeMode = Literal["exact", "cover", "contain"]
Rounding = Literal["nearest", "floor"]

MAX_INPUT_EDGE_LENGTH = 4096
MIN_BIT_DEPTH = 8
MAX_BIT_DEPTH = 16


def check_bit_depth(bit_depth: int | None) -> None:
    """Raise InvalidArgumentError unless `bit_depth` is None or an integer in [MIN_BIT_DEPTH, MAX_BIT_DEPTH]."""
    if bit_depth is None:
        return
    if not isinstance(bit_depth, int | np.integer) or not MIN_BIT_DEPTH <= bit_depth <= MAX_BIT_DEPTH:
        raise InvalidArgumentError(
            f"`bit_depth=` must be an integer from {MIN_BIT_DEPTH} to {MAX_BIT_DEPTH}, got {bit_depth!r}."
        )


@dataclass(frozen=True)
class Preprocessing:
    """The resize and center crop that convert an image to a model's input.

    Attributes:
        size: The height and width of the input.
        resize: The length of the shorter edge, or the height and width, before the crop. If None, the whole image
            is stretched to `size`.
        interpolation: The resampling filter.
        bit_depth: The number of significant bits in the samples of a 16-bit image whose file does not state it.
            None if the model was not made for such images.
        resize_mode: How an image is resized to a `resize` of height and width: "exact", or at its own aspect ratio
            so that it "cover"s that size, or so that the size "contain"s it.
        pad_color: The RGB color of the part of the input that the resized image does not fill, if there can be one.
        rounding: How the crop's offset and a contained size become whole pixels: "nearest" as in torchvision and
            timm, or "floor" as in transformers.

    Raises:
        InvalidArgumentError: A value is invalid, or the image may not fill the input and `pad_color` is None.
    """

    size: tuple[int, int]
    resize: int | tuple[int, int] | None = None
    interpolation: Interpolation = "bilinear"
    bit_depth: int | None = None
    resize_mode: ResizeMode = "exact"
    pad_color: tuple[int, int, int] | None = None
    rounding: Rounding = "nearest"

    def __post_init__(self) -> None:
        check_bit_depth(self.bit_depth)
        for name, edge_lengths in (("size", self.size), ("resize", self.resized_size)):
            if not all(1 <= edge_length <= MAX_INPUT_EDGE_LENGTH for edge_length in edge_lengths):
                raise InvalidArgumentError(
                    f"`{name}=` must be 1 to {MAX_INPUT_EDGE_LENGTH} pixels on each edge, got {edge_lengths}."
                )
        for name, choices in (("interpolation", Interpolation), ("resize_mode", ResizeMode), ("rounding", Rounding)):
            if (value := getattr(self, name)) not in get_args(choices):
                raise InvalidArgumentError(f"`{name}=` must be one of {get_args(choices)}, got {value!r}.")
        if self.resize is None and self.resize_mode != "exact":
            raise InvalidArgumentError(f'`resize_mode="{self.resize_mode}"` needs a size for `resize=`, not "stretch".')
        if self.pad_color is not None:
            if len(self.pad_color) != 3 or not all(type(level) is int and 0 <= level < 256 for level in self.pad_color):
                raise InvalidArgumentError(f"`pad_color=` must be three integers from 0 to 255, got {self.pad_color}.")
        elif self.resize_mode == "contain":
            raise InvalidArgumentError('`resize_mode="contain"` needs a `pad_color=`.')
        elif any(resized < cropped for resized, cropped in zip(self.resized_size, self.size, strict=True)):
            raise InvalidArgumentError(f"`resize={self.resize}` is too small for a crop of size {self.size}.")

    @property
    def resized_size(self) -> tuple[int, int]:
        """The minimum height and width of an image after the resize and before the crop."""
        if self.resize is None:
            return self.size
        return (self.resize, self.resize) if isinstance(self.resize, int) else self.resize

    def compute_region(self, window: Box) -> Box:
        """Return the box that is mapped onto the model's input. It exceeds `window` where the input is padded."""
        if self.resize is None:
            return window
        resized_height, resized_width = self._compute_resized_size(window[3] - window[1], window[2] - window[0])
        crop_height, crop_width = self.size
        top = self._compute_crop_offset(resized_height - crop_height)
        left = self._compute_crop_offset(resized_width - crop_width)
        crop_box = (left, top, left + crop_width, top + crop_height)
        return map_box_to_image(crop_box, (resized_height, resized_width), window)

    def _compute_resized_size(self, height: float, width: float) -> tuple[int, int]:
        target_height, target_width = self.resized_size
        if self.resize_mode == "cover":
            ratio = min(height / target_height, width / target_width)
            return round(height / ratio), round(width / ratio)
        if self.resize_mode == "contain":
            to_integer = int if self.rounding == "floor" else round
            if height * target_width > width * target_height:
                return target_height, max(1, to_integer(width * target_height / height))
            return max(1, to_integer(height * target_width / width)), target_width
        if isinstance(self.resize, int):
            shorter_edge_length = min(width, height)
            return int(self.resize * height / shorter_edge_length), int(self.resize * width / shorter_edge_length)
        return target_height, target_width

    def _compute_crop_offset(self, excess_length: int) -> int:
        """Return where the centered crop starts. Both libraries put an odd pixel of padding after the image."""
        if excess_length < 0 or self.rounding == "floor":
            return int(excess_length / 2)
        return round(excess_length / 2)


def map_box_to_image(box: Box, grid_shape: tuple[float, float], region: Box) -> Box:
    """Convert a box from grid cells to image pixels.

    Args:
        box: The box, in cells.
        grid_shape: The height and width of the grid.
        region: The part of the image that the grid covers.
    """
    x0, y0, x1, y1 = region
    width = x1 - x0
    height = y1 - y0
    grid_height, grid_width = grid_shape
    return (
        x0 + width * box[0] / grid_width,
        y0 + height * box[1] / grid_height,
        x0 + width * box[2] / grid_width,
        y0 + height * box[3] / grid_height,
    )


def map_box_to_crop(box: Box, crop: Box, size: tuple[float, float] = (1, 1)) -> Box:
    """Convert a box from image pixels to the coordinates of a resized crop.

    Args:
        box: The box, in image pixels.
        crop: The crop, in image pixels.
        size: The width and height that the crop is resized to. By default, the result is in fractions of the crop.
    """
    x0, y0, x1, y1 = crop
    shifted_box = (box[0] - x0, box[1] - y0, box[2] - x0, box[3] - y0)
    return map_box_to_image(shifted_box, (y1 - y0, x1 - x0), (0, 0, *size))


def compute_cell_box(cell_index: int, grid: tuple[int, int], region: Box, offset: tuple[float, float]) -> Box:
    """Return the box of one grid cell, in image pixels.

    Args:
        cell_index: The cell's row-major index.
        grid: The height and width of the grid.
        region: The part of the image that the grid covers.
        offset: The (x, y) shift of the grid's interior lines, in cells. Its outer edges do not move.
    """
    grid_height, grid_width = grid
    row, column = divmod(cell_index, grid_width)
    box = (
        _shift_grid_line(column, grid_width, offset[0]),
        _shift_grid_line(row, grid_height, offset[1]),
        _shift_grid_line(column + 1, grid_width, offset[0]),
        _shift_grid_line(row + 1, grid_height, offset[1]),
    )
    return map_box_to_image(box, grid, region)


def _shift_grid_line(line_index: int, cell_count: int, offset: float) -> float:
    return line_index + offset if 0 < line_index < cell_count else line_index


def expand_to_square(box: Box, size: tuple[int, int], scale: float) -> Box:
    """Return a square around `box`, shifted and shrunk as needed to stay inside the image.

    Args:
        box: The box to center the square on.
        size: The width and height of the image.
        scale: The square's edge length, as a multiple of the geometric mean of the box's width and height.
    """
    x0, y0, x1, y1 = box
    width, height = size
    edge_length = min(scale * math.sqrt((x1 - x0) * (y1 - y0)), width, height)
    left = min(max((x0 + x1 - edge_length) / 2, 0), width - edge_length)
    top = min(max((y0 + y1 - edge_length) / 2, 0), height - edge_length)
    return left, top, min(left + edge_length, width), min(top + edge_length, height)


def resample_nearest(grid: NDArray, region: Box, box: Box, size: tuple[int, int], extend: bool = False) -> NDArray:
    """Resample a map of one part of an image onto another part, by nearest neighbor.

    Args:
        grid: [grid_height, grid_width], of any dtype.
        region: The part of the image that `grid` covers.
        box: The part of the image that the result covers.
        size: The width and height of the result.
        extend: Whether a pixel outside `region` takes the value of the nearest cell, instead of zero.

    Returns:
        [height, width], of the dtype of `grid`.
    """
    row_indices, column_indices = compute_cell_indices(grid.shape, region, box, size)
    if extend:
        return grid[(row_indices - 1).clip(0, len(grid) - 1)].take(column_indices - 1, 1, mode="clip")
    return np.pad(grid, 1)[row_indices].take(column_indices, 1)


def compute_cell_indices(
    grid_shape: tuple[int, ...], region: Box, box: Box, size: tuple[int, int]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Compute the cell that `resample_nearest`, given the same arguments, reads for each pixel.

    Returns:
        Row indices [height] and column indices [width] into the grid after it is padded by one cell on every side.
        Pixels outside `region` index the padding.
    """
    width, height = size
    row_indices = _compute_axis_indices(grid_shape[0], (region[1], region[3]), (box[1], box[3]), height)
    column_indices = _compute_axis_indices(grid_shape[1], (region[0], region[2]), (box[0], box[2]), width)
    return row_indices, column_indices


def _compute_axis_indices(
    cell_count: int, grid_range: tuple[float, float], pixel_range: tuple[float, float], pixel_count: int
) -> NDArray[np.intp]:
    grid_start, grid_end = grid_range
    pixel_start, pixel_end = pixel_range
    centers = pixel_start + (np.arange(pixel_count) + 0.5) * (pixel_end - pixel_start) / pixel_count
    indices = np.floor((centers - grid_start) * cell_count / (grid_end - grid_start)).astype(np.intp)
    return indices.clip(-1, cell_count) + 1
