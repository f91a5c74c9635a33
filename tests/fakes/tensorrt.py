"""A fake TensorRT runtime that executes the real graph, and asserts the preconditions that TensorRT documents."""

import functools
import json
from types import SimpleNamespace

import numpy as np
import onnxruntime

from tests.fakes import cupy

__version__ = "10.3.0"
TensorIOMode = SimpleNamespace(INPUT="input", OUTPUT="output")
ExecutionContextAllocationStrategy = SimpleNamespace(STATIC=0, ON_PROFILE_CHANGE=1)
_DTYPES = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8, "tensor(int32)": np.int32}


def serialize_plan(path, profiles=((1, 6), (1, 1)), fixed_batch_size=None, version=__version__, capturable=True):
    """Return the contents of a fake engine file.

    Args:
        path: The ONNX file that the engine executes.
        profiles: The minimum and maximum batch size of each optimization profile.
        fixed_batch_size: The only batch size of an engine that is built without profiles.
        version: The TensorRT version that built the engine.
        capturable: Whether a CUDA graph can capture the engine.
    """
    graph = path.read_bytes()
    header = {
        "profiles": profiles,
        "fixed_batch_size": fixed_batch_size,
        "version": version,
        "capturable": capturable,
        "length": len(graph),
    }
    return b"ftrt" + json.dumps(header).encode() + b"\n" + graph


def transform_output(name, values):
    """Return what the engine writes to an output. A test replaces this function to simulate a wrong engine."""
    return values


def nptype(dtype):
    return _DTYPES[dtype]


class ILogger:
    ERROR, WARNING = 1, 2


class Runtime:
    def __init__(self, logger):
        self._log_error = functools.partial(logger.log, ILogger.ERROR)

    def deserialize_cuda_engine(self, data):
        if cupy.state.allocation_count >= cupy.state.max_allocation_count:
            return self._log_error("Error Code 2: OutOfMemory (Requested size was 1 bytes.)")
        header, _, graph = data[4:].partition(b"\n")
        header = json.loads(header)
        if header["version"] != __version__:
            return self._log_error("Serialization assertion failed. Version tag does not match.")
        return _Engine(header, graph) if len(graph) == header["length"] else self._log_error("Size does not match.")


class _Engine:
    def __init__(self, header, graph):
        self.header = header
        self.session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        self.inputs = [tensor.name for tensor in self.session.get_inputs()]
        self.tensors = {tensor.name: tensor for tensor in self.session.get_inputs() + self.session.get_outputs()}
        self.num_io_tensors = len(self.tensors)
        self.num_optimization_profiles = len(header["profiles"])

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return "input" if name in self.inputs else "output"

    def get_tensor_dtype(self, name):
        return self.tensors[name].type

    def get_tensor_shape(self, name):
        batch_size = self.header["fixed_batch_size"] or -1
        return tuple(length if isinstance(length, int) else batch_size for length in self.tensors[name].shape)

    def get_tensor_profile_shape(self, name, profile_index):
        min_size, max_size = self.header["profiles"][profile_index]
        return [(batch_size, *self.get_tensor_shape(name)[1:]) for batch_size in (min_size, max_size, max_size)]

    def create_execution_context(self, strategy):
        try:
            cupy.empty(1, np.uint8)
        except MemoryError:
            return None
        return _Context(self)


class _Context:
    def __init__(self, engine):
        self._engine = engine
        self._profile_index = 0
        self._batch_size = None
        self._addresses = {}
        self._is_running = False
        self._is_captured = False
        self._is_warm = False

    def _assert_mutable(self):
        assert not self._is_captured, "a context must not change once a graph has captured it"
        assert not self._is_running, "a context must not change while it runs"

    def set_optimization_profile_async(self, profile_index, stream):
        self._assert_mutable()
        self._profile_index = profile_index
        self._batch_size = None
        assert stream in cupy.streams

    def set_input_shape(self, name, shape):
        self._assert_mutable()
        min_shape, _, max_shape = self._engine.get_tensor_profile_shape(name, self._profile_index)
        is_valid = min_shape[0] <= shape[0] <= max_shape[0] and shape[1:] == max_shape[1:]
        if is_valid:
            self._batch_size = shape[0]
            self._is_warm = False
        return is_valid

    def get_tensor_shape(self, name):
        batch_size = self._batch_size or -1
        return tuple(batch_size if length < 0 else length for length in self._engine.get_tensor_shape(name))

    def set_tensor_address(self, name, address):
        self._assert_mutable()
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream_pointer):
        engine = self._engine
        stream = cupy.streams[stream_pointer]
        if stream._captured is not None:
            assert self._is_warm, "a capture must follow one plain call"
            if not engine.header["capturable"]:
                return False
            self._is_captured = True
        else:
            assert not self._is_running, "a context serves one call at a time"
            self._is_running = True
            self._is_warm = True
        memory = {
            name: cupy.view_memory(self._addresses[name], self.get_tensor_shape(name), nptype(tensor.type))
            for name, tensor in engine.tensors.items()
        }

        def run_graph():
            outputs = [name for name in memory if name not in engine.inputs]
            results = engine.session.run(outputs, {name: memory[name] for name in engine.inputs})
            for name, values in zip(outputs, results, strict=True):
                memory[name][:] = transform_output(name, values)
            self._is_running = False

        stream.enqueue(run_graph)
        return True
