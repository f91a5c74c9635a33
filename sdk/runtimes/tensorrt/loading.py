"""The entry point of the TensorRT back end."""

from pathlib import Path

from sdk.errors import ModelError
from sdk.runtimes.selection import ENGINE_SUFFIXES
from sdk.runtimes.tensorrt.builder import get_cached_engine
from sdk.runtimes.tensorrt.runtime import TensorRTRuntime


def load_runtime(path: Path, device_index: int, threads: int | None) -> TensorRTRuntime:
    """Load an engine file, or the cached engine of an ONNX file. TensorRT has no use for `threads`."""
    if path.suffix.lower() in ENGINE_SUFFIXES:
        return TensorRTRuntime(path, device_index)
    engine_path = get_cached_engine(path, device_index)
    try:
        return TensorRTRuntime(engine_path, device_index)
    except ModelError:  # a corrupt cache entry is not the user's error
        return TensorRTRuntime(get_cached_engine(path, device_index, rebuild=True), device_index)
