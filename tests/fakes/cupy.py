"""A fake CuPy that runs the real CUDA sources on the CPU.

Operations stay queued until their stream is synchronized, and new memory holds a nonzero fill value, so a missing
synchronization gives a wrong result. The host cannot read an array without copying it.
"""

import ctypes
import functools
import subprocess
import tempfile
import threading
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_queue_lock = threading.RLock()
_thread_state = threading.local()
_UNINITIALIZED_VALUE = 77
_MAX_KERNEL_ARGUMENT_BYTES = 4096


@dataclass
class DeviceState:
    """Counters that tests assert on. An allocation beyond `max_allocation_count` runs out of memory."""

    allocation_count: int = 0
    max_allocation_count: float = float("inf")
    pinned_blocks: list = field(default_factory=list)
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    graph_launch_count: int = 0
    graph_capture_count: int = 0


state = DeviceState()


def reset_state():
    vars(state).update(vars(DeviceState()))


class OutOfMemoryError(MemoryError):
    pass


class Stream:
    ptr = property(id)

    def __init__(self, non_blocking=False):
        self._queue = deque()
        self._completed_count = 0
        self._enqueued_count = 0
        self._captured = None
        streams[self.ptr] = self

    def __enter__(self):
        _thread_state.streams = [*getattr(_thread_state, "streams", []), self]
        return self

    def __exit__(self, *_):
        _thread_state.streams.pop()

    def enqueue(self, operation):
        if self._captured is not None:
            self._captured.append(operation)
            return
        with _queue_lock:
            self._queue.append(operation)
            self._enqueued_count += 1

    def synchronize(self, operation_count=None):
        assert self._captured is None
        with _queue_lock:
            while self._completed_count < (self._enqueued_count if operation_count is None else operation_count):
                self._completed_count += 1
                self._queue.popleft()()

    def wait_event(self, event):
        self.enqueue(event.synchronize)

    def begin_capture(self):
        assert self is not _default_stream
        state.graph_capture_count += 1
        self._captured = []

    def end_capture(self):
        operations = self._captured
        self._captured = None

        def launch(stream):
            state.graph_launch_count += 1
            for operation in operations:
                stream.enqueue(operation)

        return SimpleNamespace(launch=launch)


class Event:
    def __init__(self, disable_timing):
        self.synchronize = None

    def record(self, stream):
        self.synchronize = functools.partial(stream.synchronize, stream._enqueued_count)


streams = {}
_default_stream = Stream()


def get_current_stream():
    return (getattr(_thread_state, "streams", None) or [_default_stream])[-1]


class Device:
    def __init__(self, device_index):
        self.id = device_index

    def __enter__(self):
        assert self.id == 0

    def __exit__(self, *_):
        pass


class ndarray:
    device = Device(0)

    def __init__(self, memory):
        self._memory = memory
        self.data = SimpleNamespace(ptr=memory.ctypes.data)
        for name in ("shape", "dtype", "strides", "ndim", "size", "nbytes", "flags"):
            setattr(self, name, getattr(memory, name))

    def __array__(self, *_, **__):
        raise TypeError("the host read device memory")

    def __getitem__(self, index):
        return ndarray(self._memory[index])

    def __dlpack__(self, **_):
        raise NotImplementedError

    def __dlpack_device__(self):
        return 2, 0

    def copy(self):
        copy = empty(self.shape, self.dtype)
        copyto(copy, self)
        return copy

    def set(self, source):
        assert (source.shape, source.dtype) == (self.shape, self.dtype)
        state.uploaded_bytes += source.nbytes
        is_pinned = any(np.may_share_memory(source, block) for block in state.pinned_blocks)
        get_current_stream().enqueue(functools.partial(np.copyto, self._memory, source if is_pinned else source.copy()))

    def get(self, out=None, blocking=True):
        out = np.empty(self.shape, self.dtype) if out is None else out
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        state.downloaded_bytes += out.nbytes
        get_current_stream().enqueue(functools.partial(np.copyto, out, self._memory))
        if blocking:
            get_current_stream().synchronize()
        return out


def empty(shape, dtype):
    if state.allocation_count >= state.max_allocation_count:
        raise OutOfMemoryError
    state.allocation_count += 1
    return ndarray(np.full(shape, _UNINITIALIZED_VALUE, dtype))


def asarray(source):
    array = empty(source.shape, source.dtype)
    array.set(source)
    return array


def copyto(target, source):
    get_current_stream().enqueue(functools.partial(np.copyto, target._memory, source._memory))


def broadcast_to(array, shape):
    return ndarray(np.broadcast_to(array._memory, shape))


def from_dlpack(producer):
    return producer.__dlpack__(stream=get_current_stream().ptr)


def alloc_pinned_memory(size):
    state.pinned_blocks.append(np.empty(size, np.uint8))
    return state.pinned_blocks[-1]


@functools.cache
def _compile_kernel(code, name):
    shim = Path(__file__).parents[2] / "kernels/testing/cuda_on_cpu.h"
    with tempfile.TemporaryDirectory() as directory:
        library_path = f"{directory}/kernel.so"
        command = ["c++", "-std=c++17", "-O2", "-ffp-contract=off", "-shared", "-fPIC", "-include", shim, "-xc++", "-"]
        subprocess.run([*command, "-o", library_path], input=f"{code}\nEXPORT_LAUNCH({name})".encode(), check=True)
        return ctypes.CDLL(library_path).launch_kernel


class RawModule:
    def __init__(self, code, options):
        self._code = code

    def get_function(self, name):
        return functools.partial(self._launch, _compile_kernel(self._code, name))

    @staticmethod
    def _launch(function, grid, block, arguments):
        values = [np.array(np.uint64(item.data.ptr) if isinstance(item, ndarray) else item) for item in arguments]
        assert all(value.size == 1 for value in values), "a host array was passed to a kernel"
        assert sum(value.nbytes for value in values) <= _MAX_KERNEL_ARGUMENT_BYTES

        def operation(arguments=arguments):  # the default keeps the arrays alive until the kernel runs
            shape = (ctypes.c_uint * 4)(*(*grid, 1, 1)[:3], *block)
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            sizes = (ctypes.c_int * (len(values) + 1))(*(value.nbytes for value in values))
            assert function(shape, pointers, sizes) == 0, "the arguments are not those of the kernel"

        get_current_stream().enqueue(operation)


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Stream=Stream,
    alloc_pinned_memory=alloc_pinned_memory,
    get_current_stream=get_current_stream,
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=SimpleNamespace(
        getDevice=lambda: 0,
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda device_index: {"name": b"Fake", "major": 8, "minor": 7},
    ),
)


def view_memory(address, shape, dtype):
    """Return a NumPy view of fake device memory."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)
