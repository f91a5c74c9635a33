"""The C kernels, called through ctypes, which releases the GIL for the duration of each call."""

import ctypes
import functools
from pathlib import Path

import numpy as np

import sdk.kernels


def find_built_file(name: str) -> Path:
    """Return the path of a file that the build installed.

    An editable install keeps these files apart from the Python sources, so the whole package path is searched.

    Raises:
        ImportError: The kernels have not been built.
    """
    for directory in sdk.kernels.__path__:
        path = Path(directory, "lib", name)
        if path.exists():
            return path
    raise ImportError(f"Sidelight's kernels are not built: {name} is missing. Install the package with pip.")


@functools.cache
def _load_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(find_built_file("libsidelight.so")))


def call_kernel(name: str, *arguments: np.ndarray | bytes | int) -> None:
    """Call a function of the C library.

    Args:
        name: The exported symbol.
        *arguments: Arrays are passed as pointers, bytes as pointers to structs, and integers as C ints.

    Raises:
        MemoryError: The function could not allocate its buffers.
    """
    c_arguments = [
        ctypes.c_void_p(argument.ctypes.data) if isinstance(argument, np.ndarray) else argument
        for argument in arguments
    ]
    if getattr(_load_library(), name)(*c_arguments):
        raise MemoryError(f"The kernel {name} ran out of memory.")
