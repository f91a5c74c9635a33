"""Creation of ONNX Runtime sessions, for the CPU and CUDA back ends and for export."""

import ctypes
import functools
import os
import platform
import weakref
from pathlib import Path
from types import ModuleType
from typing import Any

from sdk.core.concurrency import count_available_cores
from sdk.core.dependencies import import_optional, is_installed
from sdk.errors import DeviceError, ModelError, summarize_error

Session = Any
"""An `onnxruntime.InferenceSession`. The library is optional and has no type stubs."""
SessionOptions = Any
"""An `onnxruntime.SessionOptions`."""

_LOG_SEVERITY_FATAL = 4
# Waking a worker thread costs up to 1 ms, so it spins for about as long as a frame takes to resize. By default it
# spins far longer, on a core that decoding or another model needs.
_SPIN_DURATION_MICROSECONDS = 2000

_live_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _retain_inherited_sessions() -> None:
    """Keep a forked child from destroying its parent's sessions, which would wait for threads that it lacks."""
    for session in _live_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))  # a Python reference would be dropped at exit


os.register_at_fork(after_in_child=_retain_inherited_sessions)


@functools.cache
def import_onnxruntime() -> ModuleType:
    """Import ONNX Runtime, with its telemetry disabled.

    Raises:
        DeviceError: Its CPU and GPU distributions are both installed.
        MissingDependencyError: Neither is installed.
    """
    if is_installed("onnxruntime") and is_installed("onnxruntime-gpu"):
        raise DeviceError(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. "
            "Run `pip uninstall onnxruntime onnxruntime-gpu`, then install one of them."
        )
    module = import_optional("onnxruntime", "cpu")
    module.disable_telemetry_events()  # needed if the process imported it before Sidelight
    return module


@functools.cache
def has_saturating_int8() -> bool:
    """Return whether this CPU is x86 without VNNI, whose fastest int8 instruction saturates on weights over 7 bits."""
    if platform.machine() not in ("x86_64", "AMD64"):
        return False
    cpu_info_path = Path("/proc/cpuinfo")
    return not (cpu_info_path.exists() and "_vnni" in cpu_info_path.read_text())


def create_session_options(threads: int | None) -> SessionOptions:
    """Return options for a session with `threads` intra-op threads, by default one for each available core."""
    options = import_onnxruntime().SessionOptions()
    options.log_severity_level = _LOG_SEVERITY_FATAL  # failures are raised as exceptions
    if threads is None and count_available_cores() != os.cpu_count():
        threads = count_available_cores()  # the library's default ignores the process's CPU affinity
    options.intra_op_num_threads = threads or 0
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_DURATION_MICROSECONDS))
    # This selects an exact, slower kernel for layers with 8-bit weights, even on a CPU that does not need it.
    options.add_session_config_entry("session.x64quantprecision", "1" if has_saturating_int8() else "0")
    return options


def create_session(
    model: Path | bytes, options: SessionOptions, providers: list[str | tuple[str, dict[str, object]]]
) -> Session:
    """Create a session that does not fall back to another execution provider.

    Args:
        model: An ONNX file or a serialized graph.
        options: The result of `create_session_options`.
        providers: Names of execution providers, each optionally paired with its settings.

    Raises:
        ModelError: The session cannot be created. The library's exception is its `__cause__`.
    """
    try:
        session = import_onnxruntime().InferenceSession(model, options, providers, enable_fallback=False)
    except Exception as error:  # the library's exceptions have no narrower base class
        source = model if isinstance(model, Path) else "The graph"
        raise ModelError(
            f"{source} is corrupt or is not an ONNX model that this runtime can load ({summarize_error(error)}). "
            "Copy or export it again."
        ) from error
    _live_sessions.add(session)
    return session


def create_cpu_session(model: Path | bytes, threads: int | None = None) -> Session:
    """Create a session on the CPU from an ONNX file or a serialized graph."""
    return create_session(model, create_session_options(threads), ["CPUExecutionProvider"])


def get_input_shapes(session: Session) -> dict[str, tuple[int, ...]]:
    """Return the shape of each input, with 0 for a dynamic dimension."""
    return {
        tensor.name: tuple(length if isinstance(length, int) else 0 for length in tensor.shape)
        for tensor in session.get_inputs()
    }


def get_output_names(session: Session) -> list[str]:
    """Return the names of the outputs, in the graph's order."""
    return [tensor.name for tensor in session.get_outputs()]
