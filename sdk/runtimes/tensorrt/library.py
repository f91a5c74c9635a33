"""Importing TensorRT, and collecting its log. Many of its calls fail by logging and returning None or False."""

import functools
import importlib
import logging
import threading
from collections.abc import Callable
from typing import Any

from sdk.core import gpu
from sdk.errors import DeviceError, summarize_error

log = logging.getLogger("sidelight")

_MIN_VERSION = (10, 3)
_MAX_ERROR_COUNT = 4
_MAX_ERROR_TEXT_LENGTH = 400

_thread_state = threading.local()


@functools.cache
def import_tensorrt() -> Any:
    """Import TensorRT.

    Raises:
        DeviceError: It cannot be imported, or its version is too old.
    """
    try:
        trt = importlib.import_module("tensorrt")
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"TensorRT cannot be loaded ({summarize_error(error)}). On a server, install Sidelight's [tensorrt] extra. "
            "On a Jetson it comes with JetPack: create the environment with --system-site-packages."
        ) from error
    if tuple(int(part) for part in trt.__version__.split(".")[:2]) < _MIN_VERSION:
        major, minor = _MIN_VERSION
        raise DeviceError(f"TensorRT {trt.__version__} is too old. Upgrade to {major}.{minor} or later.")
    return trt


@functools.cache
def get_logger() -> Any:
    """Return the process's only logger. TensorRT retains the first one, which must outlive all of its objects."""
    trt = import_tensorrt()

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                messages = [*getattr(_thread_state, "error_messages", []), message]
                _thread_state.error_messages = messages[-_MAX_ERROR_COUNT:]
            elif int(severity) == int(trt.ILogger.WARNING):
                log.warning("TensorRT: %s", message)

    return Logger()


def pop_error_messages() -> str:
    """Return, as one line, the errors that TensorRT has logged on this thread since the previous call."""
    messages = getattr(_thread_state, "error_messages", [])
    _thread_state.error_messages = []
    words = " ".join(messages).split()
    return " ".join(words)[:_MAX_ERROR_TEXT_LENGTH] or "TensorRT gave no reason"


def create_api_object(constructor: Callable[[Any], Any]) -> Any:
    """Create a `tensorrt.Builder` or a `tensorrt.Runtime` with the process's logger.

    Raises:
        DeviceError: CUDA cannot start.
    """
    try:
        return constructor(get_logger())
    except TypeError as error:  # the bindings report the null pointer that the C++ factory returns as a TypeError
        raise DeviceError(
            f"TensorRT cannot start, and may be built for another CUDA version ({pop_error_messages()}). "
            f"Install only the build for this driver: pip install tensorrt-cu{gpu.query_driver()[1]}"
        ) from error
