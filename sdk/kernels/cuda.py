"""The CUDA kernels, which CuPy compiles on first use."""

import functools
import re
from collections.abc import Callable

import numpy as np

from sdk.core import gpu
from sdk.errors import DeviceError, summarize_error
from sdk.imaging.decoding import Array
from sdk.kernels.native import find_built_file

COMPILE_OPTIONS = ("--std=c++17", "--fmad=false")  # without fused multiply-add, results equal those of the C build


def read_kernel_source(name: str) -> str:
    """Return the source file `name` with its headers inlined, so that CuPy's cache detects a change in any of them."""
    source = find_built_file(name).read_text()
    return re.sub(r'#include "(.+)"', lambda include: read_kernel_source(include[1]), source)


def launch_kernel(name: str, grid: tuple[int, ...], threads_per_block: int, *arguments: Array | bytes | int) -> None:
    """Queue a kernel on the current device and stream.

    Args:
        name: Selects the function `sl_<name>_kernel` in `<name>.cu`.
        grid: The number of blocks in each dimension.
        threads_per_block: The size of a one-dimensional block.
        *arguments: Device arrays are passed as pointers, bytes as structs by value, and integers as C ints.

    Raises:
        DeviceError: CuPy is missing or cannot compile the kernel.
    """
    kernel = _compile_kernel(name, gpu.import_cupy().cuda.runtime.getDevice())
    kernel(grid, (threads_per_block,), tuple(map(_convert_argument, arguments)))


def _convert_argument(argument: Array | bytes | int) -> Array | np.int32:
    if isinstance(argument, bytes):
        return np.frombuffer(argument, f"V{len(argument)}")
    if isinstance(argument, int):
        return np.int32(argument)
    return argument


@functools.cache
def _compile_kernel(name: str, device_index: int) -> Callable[..., None]:
    cupy = gpu.import_cupy()
    try:
        module = cupy.RawModule(code=read_kernel_source(f"{name}.cu"), options=COMPILE_OPTIONS)
        return module.get_function(f"sl_{name}_kernel")
    except Exception as error:  # NVRTC's failures have several types
        raise DeviceError(
            f"CuPy cannot compile for cuda:{device_index} ({summarize_error(error)}). It needs NVRTC of its own CUDA "
            "version, from the CUDA toolkit or from CuPy's [ctk] extra."
        ) from error
