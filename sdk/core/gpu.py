"""CUDA device discovery, and access to CuPy, which allocates device memory and compiles the kernels."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sdk.errors import DeviceError, summarize_error

_OUT_OF_MEMORY_STATUS = 2  # both cudaErrorMemoryAllocation and CUDA_ERROR_OUT_OF_MEMORY
_DEFAULT_CUDA_MAJOR_VERSION = 13  # the version that the extras install


@functools.cache
def query_driver() -> tuple[int, int]:
    """Return the device count and the newest major CUDA version that the driver supports, or (0, 0) with no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, 0
    device_count = ctypes.c_int()
    version = ctypes.c_int()
    error_status = (
        driver.cuInit(0)
        or driver.cuDeviceGetCount(ctypes.byref(device_count))
        or driver.cuDriverGetVersion(ctypes.byref(version))
    )
    if error_status:
        return 0, 0
    return device_count.value, version.value // 1000  # encoded as 1000 × major + 10 × minor


def check_device(device_index: int, reason: str, alternative: str) -> None:
    """Check that a CUDA device exists.

    Args:
        device_index: N in "cuda:N".
        reason: A clause that says why a GPU is needed. The error message starts with it.
        alternative: An imperative clause that says what to do without a GPU.

    Raises:
        DeviceError: There is no driver, or no such device.
    """
    device_count, _ = query_driver()
    if device_count == 0:
        raise DeviceError(
            f"{reason}, but no NVIDIA driver or GPU was found. Install the driver (in a container, pass the GPU in), "
            f"or {alternative}."
        )
    if device_index >= device_count:
        raise DeviceError(f"There is no cuda:{device_index}. This machine's last GPU is cuda:{device_count - 1}.")


@functools.cache
def import_cupy() -> Any:
    """Import CuPy and initialize CUDA.

    Raises:
        DeviceError: CuPy is missing, or does not match the driver.
    """
    cuda_version = query_driver()[1] or _DEFAULT_CUDA_MAJOR_VERSION
    fix = f"Install only the build for this driver: pip install cupy-cuda{cuda_version}x"
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except ModuleNotFoundError as error:
        raise DeviceError(f"Running on a GPU needs CuPy. {fix}") from error
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"CuPy cannot start, and may be built for another CUDA version ({summarize_error(error)}). {fix}"
        ) from error
    return cupy


@contextmanager
def use_device(device_index: int) -> Iterator[None]:
    """Make a device current for this thread inside the block.

    Raises:
        DeviceError: An allocation inside the block ran out of device memory.
    """
    cupy = import_cupy()
    try:
        with cupy.cuda.Device(device_index):
            yield
    except (cupy.cuda.memory.OutOfMemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and getattr(error, "status", None) != _OUT_OF_MEMORY_STATUS:
            raise
        raise create_out_of_memory_error(device_index) from error


def create_out_of_memory_error(device_index: int) -> DeviceError:
    """Return the error for a failed allocation on a device."""
    return DeviceError(
        f"cuda:{device_index} is out of memory. Free some, use fewer threads, or build the engine for a smaller "
        "maximum batch size. The call can be retried."
    )


def describe_device(device_index: int) -> str:
    """Return a device's name and compute capability, such as "Orin sm_87"."""
    properties = import_cupy().cuda.runtime.getDeviceProperties(device_index)
    return f"{properties['name'].decode()} sm_{properties['major']}{properties['minor']}"
