"""Crop, antialiased resize and color conversion in one pass (kernels/resize.h)."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from sdk.core import gpu
from sdk.core.pool import ResourcePool
from sdk.imaging.frame import NV12_FORMATS, Array, Frame
from sdk.imaging.geometry import Box
from sdk.kernels.cuda import launch_kernel
from sdk.kernels.native import call_kernel

Filter = Literal["bilinear", "bicubic", "nearest", "lanczos", "aliased"]  # as the enum in kernels/resize.h
_FILTERS = get_args(Filter)
_JOB_STRUCT = struct.Struct("=2Q3q" + "2d4i" * 2 + "i4B")  # sl_resize_job
_JOBS_PER_LAUNCH = 32  # SL_JOBS_PER_LAUNCH
_THREADS_PER_BLOCK = 256
_MIN_SCRATCH_BYTES = 3 * 512 * 512
_EDGE_TOLERANCE = 1e-6  # pixels; absorbs the rounding of box coordinates


class Crop(NamedTuple):
    """The part of a frame to resize.

    Attributes:
        frame: The source image.
        region: The box that is mapped onto the output, in the frame's coordinates.
        window: No pixel outside this box is read, as if the frame ended there. It contains `region`, unless the
            output is padded.
    """

    frame: Frame
    region: Box
    window: Box


def resize_crops(
    crops: Sequence[Crop], out: Array, filter: Filter = "bilinear", pad_color: tuple[int, int, int] | None = None
) -> None:
    """Resize each crop into `out` as RGB, on the device that holds its frame.

    Args:
        crops: The sources. If `out` is on a GPU, all frames must be on that GPU.
        out: Contiguous uint8 [len(crops), height, width, 3]. On a GPU, the work is only queued on the current stream.
        filter: "aliased" is bilinear without antialiasing, for previews.
        pad_color: The RGB color of the part of a region that is outside its window. If None, there must be none.

    Raises:
        ValueError: `out` has another layout or device, or a crop's boxes are not inside its frame.
    """
    if out.dtype != np.uint8 or not out.flags.c_contiguous or out.shape[::3] != (len(crops), 3) or 0 in out.shape:
        raise ValueError(f"out must be contiguous uint8 [{len(crops)}, height, width, 3], got {out.dtype} {out.shape}.")
    output_size = out.shape[1:3]
    jobs = [_pack_job(crop, output_size, filter, pad_color) for crop in crops]
    if not isinstance(out, np.ndarray):
        for crop in crops:
            if crop.frame.device_index != out.device.id:
                raise ValueError(f"Each frame must be on out's device {out.device.id}, got {crop.frame.device_index}.")
        _launch_jobs(jobs, out, output_size)
        return
    for crop, job, image in zip(crops, jobs, out, strict=True):
        if crop.frame.device_index is None:
            call_kernel("sl_resize", job, image)
        else:
            _resize_and_download(job, crop.frame.device_index, image)


def reserve_scratch_buffers(device_index: int, caller_count: int) -> None:
    """Preallocate the device buffers with which `caller_count` threads resize device frames into host memory."""
    with gpu.use_device(device_index):
        pool = _get_scratch_pool(device_index, _MIN_SCRATCH_BYTES)
        pool.reserve(caller_count, lambda: gpu.import_cupy().empty(_MIN_SCRATCH_BYTES, np.uint8))


def _launch_jobs(jobs: list[bytes], out: Array, output_size: tuple[int, int]) -> None:
    height, width = output_size
    for start in range(0, len(jobs), _JOBS_PER_LAUNCH):
        batch = jobs[start : start + _JOBS_PER_LAUNCH]
        jobs_struct = b"".join(batch).ljust(_JOBS_PER_LAUNCH * _JOB_STRUCT.size, b"\0")
        grid = (math.ceil(width / _THREADS_PER_BLOCK), height, len(batch))
        launch_kernel("resize", grid, _THREADS_PER_BLOCK, jobs_struct, out[start:])


@functools.cache
def _get_scratch_pool(device_index: int, byte_count: int) -> ResourcePool[Array]:
    return ResourcePool()


def _resize_and_download(job: bytes, device_index: int, image: np.ndarray) -> None:
    byte_count = max(image.size, _MIN_SCRATCH_BYTES)
    pool = _get_scratch_pool(device_index, byte_count)
    with gpu.use_device(device_index), pool.lease(lambda: gpu.import_cupy().empty(byte_count, np.uint8)) as scratch:
        _launch_jobs([job], scratch, image.shape[:2])
        scratch[: image.size].get(out=image.reshape(-1))


def _pack_job(
    crop: Crop, output_size: tuple[int, int], filter: Filter, pad_color: tuple[int, int, int] | None
) -> bytes:
    """Return the `sl_resize_job` that resizes `crop` to `output_size`, which is (height, width)."""
    frame, region, window = crop
    axis_fields: list[float] = []
    lengths = zip(frame.stored_size, frame.origin, output_size[::-1], strict=True)
    for axis, (stored_length, origin, output_length) in enumerate(lengths):
        edges = (window[axis], region[axis], region[axis + 2], window[axis + 2])
        low, start, stop, high = (origin + edge / frame.reduction for edge in edges)
        # Outside these bounds the kernel would read memory that does not belong to the frame.
        is_in_window = low <= start + _EDGE_TOLERANCE and start < stop <= high + _EDGE_TOLERANCE
        is_padded = pad_color is not None and start < high and max(low, start) < stop
        if not ((is_in_window or is_padded) and 0 <= low < high <= stored_length):
            raise ValueError(f"region {region} must lie in window {window}, inside the frame of size {frame.size}.")
        step = (stop - start) / output_length
        axis_fields += [start, step, math.floor(low), math.ceil(high), output_length, _FILTERS.index(filter)]
    padding_fields = (pad_color is not None, *(pad_color or (0, 0, 0)))
    address = frame.pixels.ctypes.data if frame.device_index is None else frame.pixels.data.ptr
    strides = frame.pixels.strides
    if len(strides) == 2:  # NV12: the chroma plane follows the luma plane
        chroma_address = address + frame.stored_size[1] * strides[0]
        nv12_flags = NV12_FORMATS.index(frame.color)
        return _JOB_STRUCT.pack(address, chroma_address, *strides, 0, *axis_fields, *padding_fields, nv12_flags)
    return _JOB_STRUCT.pack(address, 0, *strides, *axis_fields, *padding_fields, 0)
