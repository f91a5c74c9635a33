"""What the GPU runtimes share: a CUDA stream for each caller, and the upload of inputs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from sdk.core import gpu
from sdk.runtimes.base import Feeds, PixelFeed


class DeviceBuffer:
    """Device memory and pinned host memory of the same shape. Their addresses never change.

    Attributes:
        device: The CuPy array.
        host: The NumPy array in pinned memory, through which transfers are asynchronous.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        cupy = gpu.import_cupy()
        self.device = cupy.empty(shape, dtype)
        self.host: np.ndarray = np.ndarray(shape, dtype, cupy.cuda.alloc_pinned_memory(self.device.nbytes))
        self.host.fill(0)
        self.device.set(self.host)  # a batch's padding is run too, so it must be initialized

    def upload(self, feed: np.ndarray | PixelFeed, device_index: int) -> None:
        """Enqueue, on the current stream, the writing of `feed` to the start of the buffer."""
        batch_size = feed.shape[0]
        if isinstance(feed, PixelFeed) and feed.device_index == device_index:
            feed.fill(self.device[:batch_size])
            return
        if isinstance(feed, PixelFeed):
            feed.fill(self.host[:batch_size])
        else:
            self.host[:batch_size] = feed
        self.device[:batch_size].set(self.host[:batch_size])


class StreamContext:
    """The CUDA stream of one caller."""

    def __init__(self) -> None:
        cuda = gpu.import_cupy().cuda
        # Non-blocking: other threads' work on the default stream must not wait for this one or invalidate a capture.
        self.stream = cuda.Stream(non_blocking=True)
        self._caller_event = cuda.Event(disable_timing=True)

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        """Make the stream current inside the block, and synchronize it on exit.

        The stream first waits for the work on the caller's stream, such as the writing of a frame.
        """
        self._caller_event.record(gpu.import_cupy().cuda.get_current_stream())
        self.stream.wait_event(self._caller_event)
        with self.stream:
            try:
                yield
            finally:  # also on an error, because another caller reuses the buffers and the owner reuses the frame
                self.stream.synchronize()


def upload_feeds(buffers: Mapping[str, DeviceBuffer], feeds: Feeds, device_index: int) -> None:
    """Enqueue the upload of each input to the buffer of the same name.

    Raises:
        ValueError: An input does not fit its buffer.
    """
    for name, buffer in buffers.items():
        feed = feeds[name]
        if feed.shape[1:] != buffer.host.shape[1:] or feed.shape[0] > len(buffer.host):
            raise ValueError(f"Input {name!r} has shape {feed.shape}, but the model's maximum is {buffer.host.shape}.")
        buffer.upload(feed, device_index)
