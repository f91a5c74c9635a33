"""Installs the fakes in place of a GPU and its libraries."""

import sys
from dataclasses import replace

from sdk.core import gpu
from sdk.kernels.cuda import _compile_kernel
from sdk.kernels.resize import _get_scratch_pool
from sdk.runtimes.selection import RUNTIMES
from sdk.runtimes.tensorrt.library import get_logger, import_tensorrt
from tests.fakes import cupy, tensorrt


def clear_caches():
    """Clear every cache that may hold a GPU library, real or fake."""
    for cached_function in (gpu.import_cupy, _compile_kernel, _get_scratch_pool, import_tensorrt, get_logger):
        cached_function.cache_clear()


def set_gpu_runtime(monkeypatch, name):
    """Make `name` the only installed GPU runtime. With None, there is none."""
    for spec in list(RUNTIMES.values()):
        if spec.hardware == "gpu":
            monkeypatch.setitem(RUNTIMES, spec.name, replace(spec, is_installed=lambda spec=spec: spec.name == name))


def install(monkeypatch):
    """Simulate a machine with one GPU, CUDA 12, CuPy and TensorRT."""
    clear_caches()
    cupy.reset_state()
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
    monkeypatch.setattr(gpu, "query_driver", lambda: (1, 12))
    set_gpu_runtime(monkeypatch, "tensorrt")
