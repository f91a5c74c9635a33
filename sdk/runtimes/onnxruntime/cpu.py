"""ONNX Runtime on the CPU."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from sdk.core.concurrency import count_available_cores
from sdk.errors import ModelError
from sdk.runtimes.base import CPU_BATCH_SIZE, DEFAULT_CONCURRENCY, Feeds, Runtime, materialize_on_host
from sdk.runtimes.onnxruntime.session import Session, create_cpu_session, get_input_shapes, get_output_names

_MAX_WORKER_COUNT = 8  # each worker holds two batches of images in memory
_MIN_CONTENDED_CALL_COUNT = 40  # loading a second session takes about as long as this many calls
_CONTENTION_WINDOW_SECONDS = 0.2  # callers decode between runs, so concurrent callers do not always overlap


class OnnxCpuRuntime(Runtime):
    """Runs an ONNX file on the CPU.

    A single caller uses every core. Under contention, calls go to a second session that uses a fraction of the cores
    for each call, which measured 20% more images per second.
    """

    name = "onnxruntime-cpu"
    device_index = None
    max_batch_size = CPU_BATCH_SIZE

    def __init__(self, path: Path, threads: int | None = None) -> None:
        self._path = path.absolute()
        self._file_signature = _get_file_signature(path)
        self._thread_count = threads or count_available_cores()
        session = create_cpu_session(path, threads)
        self.input_shapes = get_input_shapes(session)
        self.output_names = get_output_names(session)
        self.worker_count = min(max(self._thread_count, DEFAULT_CONCURRENCY), _MAX_WORKER_COUNT)

        self._lock = threading.Lock()  # guards the attributes below
        self._session: Session | None = session
        self._concurrent_session = session if self._thread_count == 1 else None
        self._active_call_count = 0
        self._contended_call_count = 0
        self._contention_end_time = 0.0

    def reserve(self, callers: int) -> None:
        with self._lock:
            self._require_open(self._session)
            if self._is_contended(callers):
                self._get_concurrent_session()

    def run(self, feeds: Feeds, outputs: Sequence[str]) -> list[np.ndarray]:
        inputs = {name: materialize_on_host(feed) for name, feed in feeds.items()}
        try:
            with self._lock:
                self._active_call_count += 1
                session = self._select_session()
            return session.run(outputs, inputs)
        finally:
            with self._lock:
                self._active_call_count -= 1

    def close(self) -> None:
        with self._lock:
            self._session = None
            self._concurrent_session = None

    def _is_contended(self, caller_count: int) -> bool:
        return 2 * caller_count > self.worker_count

    def _select_session(self) -> Session:
        if self._is_contended(self._active_call_count):
            self._contended_call_count += 1
            self._contention_end_time = time.monotonic() + _CONTENTION_WINDOW_SECONDS
        if self._contended_call_count > _MIN_CONTENDED_CALL_COUNT and time.monotonic() < self._contention_end_time:
            return self._get_concurrent_session()
        return self._require_open(self._session)

    def _get_concurrent_session(self) -> Session:
        """Load the second session on first use. If the file has changed or is gone, the first session serves."""
        if self._concurrent_session is None:
            self._concurrent_session = self._require_open(self._session)
            with suppress(OSError, ModelError):
                session = create_cpu_session(self._path, self._thread_count // self.worker_count)
                if _get_file_signature(self._path) == self._file_signature:
                    self._concurrent_session = session
        return self._concurrent_session


def _get_file_signature(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def load_runtime(path: Path, device_index: int, threads: int | None) -> OnnxCpuRuntime:
    """Load an ONNX file on the CPU. `device_index` does not apply."""
    return OnnxCpuRuntime(path, threads)
