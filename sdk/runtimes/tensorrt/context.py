"""A TensorRT execution context with its buffers and its CUDA graph."""

import logging
from typing import Any

from sdk.core import gpu
from sdk.errors import DeviceError
from sdk.runtimes.streams import DeviceBuffer
from sdk.runtimes.tensorrt.engine import BatchProfile, Engine
from sdk.runtimes.tensorrt.library import import_tensorrt, pop_error_messages

log = logging.getLogger("sidelight")


class ExecutionContext:
    """Runs an engine for one range of batch sizes. It is created and used on one stream, by one caller at a time.

    Args:
        engine: The engine to run.
        profile: The range of batch sizes.
        stream: The CuPy stream, which must be current.
        capture_graph: Whether to capture a CUDA graph, which is possible if `profile` has a single batch size.

    Attributes:
        inputs: The buffer of each input, sized for the largest batch.
        outputs: The buffer of each output, sized for the largest batch.
    """

    def __init__(self, engine: Engine, profile: BatchProfile, stream: Any, capture_graph: bool) -> None:
        self.profile = profile
        self._stream = stream
        self._item_shapes = {name: engine.input_shapes[name][1:] for name in engine.dynamic_input_names}
        self._context = _create_context(engine, profile.profile_index, stream)
        self._batch_size: int | None = None
        self._graph = None

        self._set_batch_size(profile.max_batch_size)
        self.inputs = {name: self._bind_buffer(engine, name) for name in engine.input_shapes}
        self.outputs = {name: self._bind_buffer(engine, name) for name in engine.output_names}
        self.enqueue(profile.max_batch_size)  # TensorRT defers work to the first call, and that cannot be captured
        stream.synchronize()
        if capture_graph and profile.min_batch_size == profile.max_batch_size:
            self._graph = self._capture_graph()

    def enqueue(self, batch_size: int) -> None:
        """Enqueue a run on the first `batch_size` items of `inputs`, padded to the profile's minimum."""
        if self._graph is not None:
            self._graph.launch(self._stream)
            return
        self._set_batch_size(max(batch_size, self.profile.min_batch_size))
        _check_success(self._context.execute_async_v3(self._stream.ptr))

    def _bind_buffer(self, engine: Engine, name: str) -> DeviceBuffer:
        dtype = import_tensorrt().nptype(engine.cuda_engine.get_tensor_dtype(name))
        buffer = DeviceBuffer(tuple(self._context.get_tensor_shape(name)), dtype)
        _check_success(self._context.set_tensor_address(name, buffer.device.data.ptr))
        return buffer

    def _set_batch_size(self, batch_size: int) -> None:
        if batch_size == self._batch_size:
            return
        self._batch_size = None  # stays unknown if a call below fails
        for name, item_shape in self._item_shapes.items():
            _check_success(self._context.set_input_shape(name, (batch_size, *item_shape)))
        self._batch_size = batch_size

    def _capture_graph(self) -> Any:
        """Return the CUDA graph of one run, or None if the engine cannot be captured."""
        self._stream.begin_capture()
        try:
            try:
                is_captured = self._context.execute_async_v3(self._stream.ptr)
            finally:
                graph = self._stream.end_capture()
        except RuntimeError:
            is_captured = False
        if not is_captured:  # loops and data-dependent shapes cannot be captured, but run correctly without a graph
            log.info("This engine runs without a CUDA graph (%s).", pop_error_messages())
            return None
        graph.launch(self._stream)  # the first launch uploads the graph
        return graph


def _create_context(engine: Engine, profile_index: int, stream: Any) -> Any:
    # With the default strategy, a context allocates memory for the largest profile, whichever one it uses.
    strategy = import_tensorrt().ExecutionContextAllocationStrategy
    context = engine.cuda_engine.create_execution_context(
        strategy.STATIC if profile_index == 0 else strategy.ON_PROFILE_CHANGE
    )
    if context is None:
        raise gpu.create_out_of_memory_error(engine.device_index)
    if profile_index != 0:
        try:
            context.set_optimization_profile_async(profile_index, stream.ptr)
        except RuntimeError as error:  # the index is valid, so the allocation of the profile's memory failed
            raise gpu.create_out_of_memory_error(engine.device_index) from error
    return context


def _check_success(succeeded: bool) -> None:
    if not succeeded:
        raise DeviceError(f"TensorRT failed to run the engine ({pop_error_messages()}).")
