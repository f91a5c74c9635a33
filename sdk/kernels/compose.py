"""Masked images for a batch of coalitions, written directly into a classifier's input (kernels/compose.h)."""

import math

import numpy as np
from numpy.typing import NDArray

from sdk.core import gpu
from sdk.imaging.decoding import Array
from sdk.kernels.cuda import launch_kernel
from sdk.kernels.native import call_kernel

_THREADS_PER_BLOCK = 256


class Composer:
    """Composes images in which each region shows either `image` or `fill`.

    Args:
        image: uint8 [height, width, 3], the pixels of visible regions.
        fill: uint8 [height, width, 3], the pixels of hidden regions.
        region_labels: Integers [height, width], each pixel's region, numbered from 0.

    Raises:
        ValueError: The shapes differ, or a label is negative.
    """

    def __init__(self, image: NDArray, fill: NDArray, region_labels: NDArray) -> None:
        if not image.shape == fill.shape == (*region_labels.shape, 3):
            raise ValueError(
                f"image and fill must have shape {(*region_labels.shape, 3)}, got {image.shape} and {fill.shape}."
            )
        if region_labels.min() < 0:
            raise ValueError(f"region_labels must not be negative, got {region_labels.min()}.")
        self._image_shape = image.shape
        self._pixel_count = region_labels.size
        self._region_count = int(region_labels.max()) + 1
        self._host_arrays: list[NDArray] = [
            np.array(image, np.uint8, order="C"),
            np.array(fill, np.uint8, order="C"),
            np.array(region_labels, np.int32, order="C"),
        ]
        self._device_arrays: list[Array] = []

    def __call__(self, visible: NDArray[np.bool_], out: Array) -> None:
        """Write one image for each coalition.

        On a GPU the work is only queued on the current stream, and must finish before the next call.

        Args:
            visible: bool [coalition_count, region_count], the regions that each coalition shows.
            out: Contiguous uint8 [coalition_count, height, width, 3], on the host or on a GPU.

        Raises:
            ValueError: `out` has another layout, or `visible` has too few columns.
        """
        coalition_count, region_count = visible.shape
        expected_shape = (coalition_count, *self._image_shape)
        if out.shape != expected_shape or out.dtype != np.uint8 or not out.flags.c_contiguous:
            raise ValueError(f"out must be contiguous uint8 {expected_shape}, got {out.dtype} {out.shape}.")
        if region_count < self._region_count:
            raise ValueError(f"visible must have a column for every region ({self._region_count}), got {region_count}.")
        flags = np.ascontiguousarray(visible, np.uint8)
        if isinstance(out, np.ndarray):
            call_kernel("sl_compose", *self._host_arrays, flags, out, self._pixel_count, region_count, coalition_count)
            return
        upload = gpu.import_cupy().asarray
        if not self._device_arrays:
            self._device_arrays = [upload(array) for array in self._host_arrays]
        grid = (math.ceil(self._pixel_count / _THREADS_PER_BLOCK), coalition_count)
        arguments = (*self._device_arrays, upload(flags), out, self._pixel_count, region_count)
        launch_kernel("compose", grid, _THREADS_PER_BLOCK, *arguments)
