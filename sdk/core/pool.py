"""A pool of reusable resources."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class ResourcePool(Generic[T]):
    """A thread-safe pool of resources that each serve one caller at a time, such as a stream and its buffers.

    The factory is an argument of each call and is not stored. A stored bound method would form a reference cycle,
    and the owner's device memory would not be freed until the next garbage collection.
    """

    def __init__(self) -> None:
        self._idle_resources: list[T] = []
        self._idle_lock = threading.Lock()
        self._factory_lock = threading.Lock()

    @contextmanager
    def lease(self, factory: Callable[[], T]) -> Iterator[T]:
        """Yield a resource for exclusive use inside the block. If none is idle, `factory` creates one."""
        with self._idle_lock:
            resource = self._idle_resources.pop() if self._idle_resources else None
        if resource is None:
            with self._factory_lock:
                resource = factory()
        try:
            yield resource
        finally:
            with self._idle_lock:
                self._idle_resources.append(resource)

    def reserve(self, count: int, factory: Callable[[], T]) -> None:
        """Create resources until `count` concurrent callers can each lease one."""
        with ExitStack() as leases:
            for _ in range(count):
                leases.enter_context(self.lease(factory))
