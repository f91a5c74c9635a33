"""Reporting of what cannot run on this machine."""

import functools
import importlib.util


class BenchmarkSkipped(Exception):
    """The machine lacks something that the whole benchmark needs."""


@functools.cache
def check_installed(module_name: str) -> bool:
    """Return whether a library is installed. If it is not, report once that its measurements are not run."""
    is_installed = importlib.util.find_spec(module_name) is not None
    if not is_installed:
        print(f"Not run: the measurements that need {module_name}, which is not installed.", flush=True)
    return is_installed


def require_module(module_name: str) -> None:
    """Skip the benchmark unless the library is installed."""
    if importlib.util.find_spec(module_name) is None:
        raise BenchmarkSkipped(f"{module_name} is not installed.")


def require_gpu() -> None:
    """Skip the benchmark unless there is a CUDA device, and CuPy to use it."""
    import torch

    if not torch.cuda.is_available():
        raise BenchmarkSkipped("there is no CUDA device.")
    require_module("cupy")


def check_gpu_runtime() -> bool:
    """Return whether a model file can run on a GPU. If it cannot, report that those measurements are not run."""
    has_runtime = importlib.util.find_spec("tensorrt") is not None
    if not has_runtime and importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        has_runtime = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    if not has_runtime:
        print("Not run: the measurements that need TensorRT or onnxruntime-gpu, neither of which is installed.")
    return has_runtime
