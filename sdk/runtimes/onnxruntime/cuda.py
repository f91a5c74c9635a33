"""ONNX Runtime on CUDA. Inputs are bound to the device buffers that the kernels write, so they are not copied."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sdk.core import gpu
from sdk.core.pool import ResourcePool
from sdk.errors import DeviceError, ModelError, summarize_error
from sdk.runtimes.base import DEFAULT_CONCURRENCY, GPU_BATCH_SIZE, Feeds, Runtime, read_gpu_graph
from sdk.runtimes.onnxruntime.session import (
    Session,
    create_session,
    create_session_options,
    get_input_shapes,
    get_output_names,
    import_onnxruntime,
)
from sdk.runtimes.streams import DeviceBuffer, StreamContext, upload_feeds

_PROVIDER = "CUDAExecutionProvider"
_OUT_OF_MEMORY_PATTERN = re.compile("out of memory|Failed to allocate|ALLOC_FAILED")
_CUDA_FAILURE_PATTERN = re.compile("CUDA|CUDNN|CUBLAS")


class _CallerResources(NamedTuple):
    stream_context: StreamContext
    input_buffers: dict[str, DeviceBuffer]


class OnnxCudaRuntime(Runtime):
    """Runs an ONNX file on a GPU. Concurrent callers share one session, and have their own streams and buffers."""

    name = "onnxruntime-cuda"
    device_index: int
    max_batch_size = GPU_BATCH_SIZE
    worker_count = DEFAULT_CONCURRENCY

    def __init__(self, path: Path, device_index: int, threads: int | None) -> None:
        read_gpu_graph(path)  # rejects a graph that is quantized for a CPU
        self.device_index = device_index
        with gpu.use_device(device_index):
            session = _create_cuda_session(path, device_index, threads)
        self.input_shapes = get_input_shapes(session)
        self.output_names = get_output_names(session)
        self._session: Session | None = session
        self._pool: ResourcePool[_CallerResources] = ResourcePool()

    def reserve(self, callers: int) -> None:
        self._require_open(self._session)
        with gpu.use_device(self.device_index):
            self._pool.reserve(callers, self._create_caller_resources)

    def run(self, feeds: Feeds, outputs: Sequence[str]) -> list[np.ndarray]:
        session = self._require_open(self._session)
        with gpu.use_device(self.device_index), self._pool.lease(self._create_caller_resources) as resources:
            # The upload must complete before the run, because ONNX Runtime reads on its own stream.
            with resources.stream_context.use_stream():
                upload_feeds(resources.input_buffers, feeds, self.device_index)
            binding = session.io_binding()
            for name, buffer in resources.input_buffers.items():
                address = buffer.device.data.ptr
                binding.bind_input(name, "cuda", self.device_index, buffer.host.dtype.type, feeds[name].shape, address)
            for name in outputs:
                binding.bind_output(name, "cpu")
            try:
                session.run_with_iobinding(binding)
            except RuntimeError as error:
                if _OUT_OF_MEMORY_PATTERN.search(str(error)):
                    raise gpu.create_out_of_memory_error(self.device_index) from error
                raise DeviceError(
                    f"ONNX Runtime failed on cuda:{self.device_index} ({summarize_error(error)})."
                ) from error
            return binding.copy_outputs_to_cpu()

    def close(self) -> None:
        self._session = None
        self._pool = ResourcePool()

    def _create_caller_resources(self) -> _CallerResources:
        stream_context = StreamContext()
        buffers = {}
        with stream_context.use_stream():
            for name, (batch_size, *item_shape) in self.input_shapes.items():
                dtype = np.uint8 if name == "image" else np.float32
                buffers[name] = DeviceBuffer((batch_size or self.max_batch_size, *item_shape), dtype)
        return _CallerResources(stream_context, buffers)


def _create_cuda_session(path: Path, device_index: int, threads: int | None) -> Session:
    library = import_onnxruntime()
    startup_message = (
        f"ONNX Runtime cannot start on cuda:{device_index}. Install an onnxruntime-gpu built for this driver's CUDA "
        f'{gpu.query_driver()[1]}, with its [cuda,cudnn] extras, or pass `device="cpu"`.'
    )
    library.preload_dlls()  # finds the CUDA and cuDNN libraries that pip installs
    if _PROVIDER not in library.get_available_providers():
        raise DeviceError(startup_message)
    provider_settings = {
        "device_id": device_index,
        "use_tf32": 0,  # TF32 rounds fp32 products
        "cudnn_conv_algo_search": "HEURISTIC",  # an exhaustive search would run again for each new batch size
    }
    try:
        session = create_session(path, create_session_options(threads), [(_PROVIDER, provider_settings)])
    except ModelError as error:
        cause = error.__cause__
        if cause and _OUT_OF_MEMORY_PATTERN.search(str(cause)):
            raise gpu.create_out_of_memory_error(device_index) from error
        if cause and _CUDA_FAILURE_PATTERN.search(str(cause)):
            raise DeviceError(f"{startup_message} ({summarize_error(cause)})") from error
        raise
    if session.get_providers()[0] != _PROVIDER:  # the library falls back to the CPU without an error
        raise DeviceError(startup_message)
    return session


def load_runtime(path: Path, device_index: int, threads: int | None) -> OnnxCudaRuntime:
    """Load an ONNX file on a GPU."""
    return OnnxCudaRuntime(path, device_index, threads)
