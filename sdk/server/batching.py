"""A bounded queue of images, which worker threads explain in batches.

A free worker takes whatever is waiting and never waits for more. Batches therefore form only under load.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from starlette.responses import Response

from sdk.imaging.geometry import Preprocessing
from sdk.kernels.resize import Crop
from sdk.methods.base import Explanation, ExplanationMethod
from sdk.preprocessing.inputs import read_crop
from sdk.server.responses import create_error_response, create_overload_error
from sdk.server.settings import MEGABYTE, ServerSettings

# A small file can decode to hundreds of megabytes, so a batch is split when its pixels exceed this size.
_MAX_DECODED_BATCH_BYTES = 64 * MEGABYTE

RequestImage = memoryview | NDArray[np.uint8]
"""An image file's bytes, or RGB pixels [height, width, 3]. It is never a string, which would be read as a path."""


class BatchKey(NamedTuple):
    """What all images of a batch have in common. `suffix` selects the encoding, as in `Explanation.encode`."""

    preprocessing: Preprocessing
    target_index: int | None
    suffix: str


class Result(NamedTuple):
    """An explanation, and its encoding."""

    explanation: Explanation
    content: bytes


Outcome = Result | Response
"""A result, or an error response. An exception would retain its frames' pixels until a garbage collection."""


@dataclass(eq=False)
class _Job:
    image: RequestImage
    key: BatchKey
    deadline: float
    future: "asyncio.Future[Outcome]"


_JobOutcome = tuple[_Job, Outcome]


class Batcher:
    """The queue and the workers of one method. Call its methods on the event loop.

    Args:
        method: Explains each batch.
        settings: The queue's size and timeout.
        encode: Encodes an explanation for a suffix, on a worker thread.
        observe_batch: Called with the size of each batch, on a worker thread.
    """

    def __init__(
        self,
        method: ExplanationMethod,
        settings: ServerSettings,
        encode: Callable[[Explanation, str], bytes],
        observe_batch: Callable[[int], None],
    ) -> None:
        self._method = method
        self._settings = settings
        self._encode = encode
        self._observe_batch = observe_batch
        self._condition = threading.Condition()  # guards the two attributes below
        self._queue: list[_Job] = []
        self._is_closed = False
        self._workers = [threading.Thread(target=self._run_worker, daemon=True) for _ in range(method.worker_count)]
        for worker in self._workers:
            worker.start()

    def get_queue_size(self) -> int:
        """Return the number of images that no worker has taken yet."""
        return len(self._queue)

    def check_capacity(self, image_count: int = 1) -> None:
        """Raise HTTPException unless the queue has room for `image_count` more images."""
        max_size = self._settings.max_queue_size
        if len(self._queue) + image_count > max_size:
            raise create_overload_error(f"The queue of {max_size} images is full.")

    def submit_images(self, images: Sequence[RequestImage], key: BatchKey) -> "list[asyncio.Future[Outcome]]":
        """Queue all images, or none if there is no room. Return a future for each."""
        self.check_capacity(len(images))
        loop = asyncio.get_running_loop()
        deadline = time.monotonic() + self._settings.queue_timeout
        jobs = [_Job(image, key, deadline, loop.create_future()) for image in images]
        with self._condition:
            self._queue += jobs
            self._condition.notify(len(jobs))
        return [job.future for job in jobs]

    def cancel_futures(self, futures: "Sequence[asyncio.Future[Outcome]]") -> None:
        """Cancel the unfinished ones of `futures`, and remove their images from the queue."""
        if sum(future.cancel() for future in futures):
            with self._condition:
                self._queue = [job for job in self._queue if not job.future.cancelled()]

    def close(self) -> None:
        """Stop the workers, after the batches that they are running."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        for worker in self._workers:
            worker.join()

    def _run_worker(self) -> None:
        while jobs := self._take_jobs():
            with suppress(RuntimeError):  # after a forced exit, the event loop is closed
                jobs[0].future.get_loop().call_soon_threadsafe(_resolve_futures, list(self._process_jobs(jobs)))
            del jobs  # an idle worker must not retain request bodies

    def _take_jobs(self) -> list[_Job]:
        """Wait for the oldest job, and take it with those that can share its batch. Return none after `close`."""
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._is_closed)
            if self._is_closed:
                return []
            key = self._queue[0].key
            jobs = [job for job in self._queue if job.key == key][: self._method.max_batch_size]
            for job in jobs:
                self._queue.remove(job)
            return jobs

    def _process_jobs(self, jobs: list[_Job]) -> Iterator[_JobOutcome]:
        crops: dict[_Job, Crop] = {}
        for job in jobs:
            try:
                crops[job] = self._decode_image(job)
            except Exception as error:
                yield job, create_error_response(error)
            if sum(crop.frame.pixels.nbytes for crop in crops.values()) > _MAX_DECODED_BATCH_BYTES:
                yield from self._explain_batch(crops)
                crops = {}
        if crops:
            yield from self._explain_batch(crops)

    def _decode_image(self, job: _Job) -> Crop:
        if time.monotonic() > job.deadline:
            raise create_overload_error(f"The image waited in the queue for over {self._settings.queue_timeout:g} s.")
        return read_crop(job.image, job.key.preprocessing, min_edge_length=self._method.min_decoded_edge_length)

    def _explain_batch(self, crops: dict[_Job, Crop]) -> list[_JobOutcome]:
        first_job = next(iter(crops))
        self._observe_batch(len(crops))
        try:
            explanations = self._method.explain(list(crops.values()), first_job.key.target_index)
            results = [Result(item, self._encode(item, first_job.key.suffix)) for item in explanations]
            return list(zip(crops, results, strict=True))
        except Exception as error:
            if len(crops) == 1:
                return [(first_job, create_error_response(error))]
        # One image must not fail the requests that share its batch.
        return [outcome for job, crop in crops.items() for outcome in self._explain_batch({job: crop})]


def _resolve_futures(outcomes: list[_JobOutcome]) -> None:
    for job, outcome in outcomes:
        if not job.future.cancelled():
            job.future.set_result(outcome)
