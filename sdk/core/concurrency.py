"""Lazy batching and parallel mapping of iterables, in bounded memory."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_PENDING_ITEMS_PER_THREAD = 2


def count_available_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def iterate_batches(items: Iterable[T], batch_size: int) -> Iterator[list[T]]:
    """Yield lists of `batch_size` items, of which the last may be shorter.

    If `items` raises an exception, the partial batch, which may be empty, is yielded before the exception propagates.
    """
    iterator = iter(items)
    while True:
        batch: list[T] = []
        try:
            batch.extend(itertools.islice(iterator, batch_size))
        except Exception:
            yield batch
            raise
        if not batch:
            return
        yield batch


def raise_yielded_errors(results: Iterable[T | Exception]) -> Iterator[T]:
    """Yield `results` in order, and raise the first one that is an exception."""
    for result in results:
        if isinstance(result, Exception):
            raise result
        yield result


def map_in_threads(function: Callable[[T], R], items: Iterable[T], thread_count: int) -> Iterator[R]:
    """Apply `function` to each item in a thread pool.

    Args:
        function: Called once for each item, on a worker thread.
        items: Consumed lazily, at most `2 * thread_count` items ahead of the caller. If it raises an exception, the
            results of the earlier items are yielded first.
        thread_count: The number of worker threads.

    Yields:
        The results, in the order of `items`.
    """
    executor = ThreadPoolExecutor(thread_count, "sidelight")
    pending: deque[Future[R]] = deque()
    iterator = iter(items)
    try:
        while True:
            free_slot_count = _PENDING_ITEMS_PER_THREAD * thread_count - len(pending)
            try:
                pending.extend(executor.submit(function, item) for item in itertools.islice(iterator, free_slot_count))
            except Exception:
                yield from (future.result() for future in pending)
                raise
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
