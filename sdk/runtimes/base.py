"""The interface that every runtime implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from sdk.errors import ModelError
from sdk.imaging.frame import Array

CPU_BATCH_SIZE = 4
GPU_BATCH_SIZE = 32
DEFAULT_CONCURRENCY = 2  # one thread prepares a batch while the other thread's batch runs
CPU_ONLY_MARKER = "Sidelight: this graph is quantised for a CPU."
"""The doc string of an int8 graph for CPUs. It is found by a byte search, because a Jetson may have no ONNX library.

Released model files contain this sentence, so it must not change.
"""

_ResourceT = TypeVar("_ResourceT")
_RuntimeT = TypeVar("_RuntimeT", bound="Runtime")


class PixelFeed(NamedTuple):
    """An input that is written directly into the runtime's own buffer.

    Attributes:
        shape: [batch, height, width, 3].
        fill: Writes the pixels into a contiguous uint8 array of that shape.
        device_index: If not None, `fill` also accepts a CuPy array on this CUDA device.
    """

    shape: tuple[int, ...]
    fill: Callable[[Array], None]
    device_index: int | None = None


Feeds = Mapping[str, np.ndarray | PixelFeed]
"""The inputs of one call, by name."""


class Runtime(ABC):
    """Runs one graph for any number of concurrent threads. As a context manager, it is closed on exit.

    Attributes:
        name: The back end's name, such as "onnxruntime-cpu".
        device_index: The CUDA device into whose memory the kernels can write inputs, or None.
        max_batch_size: The largest batch that `run` accepts.
        worker_count: The number of threads, each decoding and then calling `run`, that maximizes throughput.
        input_shapes: The shape of each input, with 0 for a dynamic dimension.
        output_names: The names of the graph's outputs.
    """

    name: str
    device_index: int | None
    max_batch_size: int
    worker_count: int
    input_shapes: Mapping[str, tuple[int, ...]]
    output_names: Sequence[str]

    @abstractmethod
    def reserve(self, callers: int) -> None:
        """Allocate in advance what `callers` concurrent threads need.

        Raises:
            ModelError: The runtime is closed.
            DeviceError: The device is out of memory.
        """

    @abstractmethod
    def run(self, feeds: Feeds, outputs: Sequence[str]) -> list[np.ndarray]:
        """Run the graph on one batch.

        Args:
            feeds: A value for each name in `input_shapes`.
            outputs: The names of the outputs to return.

        Returns:
            Host arrays that the caller owns, in the order of `outputs`.

        Raises:
            ModelError: The runtime is closed.
            DeviceError: The device failed or is out of memory.
        """

    @abstractmethod
    def close(self) -> None:
        """Release the model and its buffers. Calls in progress complete first, and a second `close` has no effect."""

    def __enter__(self: _RuntimeT) -> _RuntimeT:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def _require_open(self, resource: _ResourceT | None) -> _ResourceT:
        """Return a resource that `close` sets to None. The caller's reference keeps it alive, so no lock is needed."""
        if resource is None:
            raise ModelError(f"The {self.name} runtime is closed. Load the model again to use it.")
        return resource


def materialize_on_host(feed: np.ndarray | PixelFeed) -> np.ndarray:
    """Return the contents of `feed` as a NumPy array."""
    if isinstance(feed, np.ndarray):
        return feed
    pixels = np.empty(feed.shape, np.uint8)
    feed.fill(pixels)
    return pixels


def create_missing_card_error(path: Path) -> ModelError:
    """Return the error for a model file that has no `card` output."""
    return ModelError(
        f"{path} has no card, so its labels and preprocessing are unknown. Add one, with your own values:\n"
        f"sidelight export {path.with_suffix('.onnx')} -o with-card.onnx --labels labels.txt --resize 256 "
        "--mean 0.485 0.456 0.406 --std 0.229 0.224 0.225 --scores softmax"
    )


def read_gpu_graph(path: Path) -> bytes:
    """Return the contents of an ONNX file that is to run on a GPU.

    Raises:
        ModelError: The graph is quantized for a CPU.
    """
    graph = path.read_bytes()
    if CPU_ONLY_MARKER.encode() in graph:
        checkpoint_path = path.with_suffix(".safetensors")
        source = checkpoint_path if checkpoint_path.exists() else "SOURCE"
        raise ModelError(
            f'{path} is int8 for a CPU, a format that GPUs do not support. Pass `device="cpu"`, or export again:\n'
            f"sidelight export {source} -o {path.stem}-gpu.onnx --for gpu --calibration IMAGES"
        )
    return graph
