"""The TensorRT runtime.

Each concurrent caller has its own stream, execution contexts and buffers, which are allocated together. The smallest
batch size has a dedicated context whose shapes and addresses never change, so it is replayed as a CUDA graph. A
caller's frame has no fixed address, so the kernels that read it run just before the graph.

Graphs are captured only on loading and in `reserve`. During a capture, a device-wide synchronization on any other
thread fails, so a capture must never start while requests are being served.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sdk.core import gpu
from sdk.core.pool import ResourcePool
from sdk.runtimes.base import DEFAULT_CONCURRENCY, Feeds, Runtime
from sdk.runtimes.streams import StreamContext, upload_feeds
from sdk.runtimes.tensorrt.context import ExecutionContext
from sdk.runtimes.tensorrt.engine import Engine


class _CallerResources(NamedTuple):
    stream_context: StreamContext
    contexts: list[ExecutionContext]
    """One for each of `Engine.profiles`."""


class TensorRTRuntime(Runtime):
    """Runs an engine file on a GPU."""

    name = "tensorrt"
    device_index: int
    worker_count = DEFAULT_CONCURRENCY

    def __init__(self, path: Path, device_index: int) -> None:
        self.device_index = device_index
        with gpu.use_device(device_index):
            engine = Engine(path, device_index)
        self.input_shapes = engine.input_shapes
        self.output_names = engine.output_names
        self.max_batch_size = engine.profiles[-1].max_batch_size
        self._pool: ResourcePool[_CallerResources] = ResourcePool()
        self._engine: Engine | None = engine
        self.reserve(1)

    def reserve(self, callers: int) -> None:
        engine = self._require_open(self._engine)
        with gpu.use_device(self.device_index):
            self._pool.reserve(callers, functools.partial(_create_caller_resources, engine, capture_graph=True))

    def run(self, feeds: Feeds, outputs: Sequence[str]) -> list[np.ndarray]:
        engine = self._require_open(self._engine)
        batch_size = feeds[engine.batch_input_name].shape[0]
        create_resources = functools.partial(_create_caller_resources, engine, capture_graph=False)
        with gpu.use_device(self.device_index), self._pool.lease(create_resources) as (stream_context, contexts):
            context = contexts[0] if batch_size <= contexts[0].profile.max_batch_size else contexts[-1]
            buffers = [context.outputs[name] for name in outputs]
            with stream_context.use_stream():
                upload_feeds(context.inputs, feeds, self.device_index)
                context.enqueue(batch_size)
                for buffer in buffers:
                    buffer.device[:batch_size].get(out=buffer.host[:batch_size], blocking=False)
            return [buffer.host[:batch_size].copy() for buffer in buffers]

    def close(self) -> None:
        self._pool = ResourcePool()  # contexts must be destroyed before their engine
        self._engine = None


def _create_caller_resources(engine: Engine, capture_graph: bool) -> _CallerResources:
    stream_context = StreamContext()
    with stream_context.use_stream():
        contexts = [
            ExecutionContext(engine, profile, stream_context.stream, capture_graph) for profile in engine.profiles
        ]
    return _CallerResources(stream_context, contexts)
