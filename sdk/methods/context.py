"""The loaded model, as explanation methods see it."""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from sdk.kernels.resize import Crop
from sdk.models.card import Card
from sdk.models.classifier import check_finite
from sdk.models.gallery import Gallery
from sdk.preprocessing.inputs import create_input_feed
from sdk.runtimes.base import Runtime


class _Closeable(Protocol):
    def close(self) -> None: ...


_Value = TypeVar("_Value")
_Resource = TypeVar("_Resource", bound=_Closeable)


@dataclass(eq=False)
class ModelContext:
    """The state that all calls on one `Explainer` share. It is thread-safe.

    Attributes:
        runtime: Runs the classifier.
        card: The classifier's labels, preprocessing and SIDE head.
        gallery: The training patches of the prototypes.
        read_companion: Returns the companion's arrays, which include the classifier's last linear layer.
        auxiliary_device: The device for other model files that a method loads, such as the segmenter.
        threads: The CPU thread limit for those models.
    """

    runtime: Runtime
    card: Card
    gallery: Gallery
    read_companion: Callable[[], dict[str, NDArray]]
    auxiliary_device: str
    threads: int | None
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False)
    _exit_stack: ExitStack = field(default_factory=ExitStack, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def run_model(self, crops: list[Crop], output_names: Sequence[str]) -> list[NDArray]:
        """Run the classifier on one batch. The first of `output_names` is checked for NaN and infinity."""
        outputs = self.runtime.run({"image": create_input_feed(crops, self.card.preprocessing)}, output_names)
        check_finite(outputs[0])
        return outputs

    def get_cached(self, key: Hashable, create: Callable[[], _Value]) -> _Value:
        """Return the value for `key`, calling `create` on first use. A failure is not cached."""
        with self._lock:
            if key not in self._cache:
                self._cache[key] = create()
            return self._cache[key]

    def open_resource(self, key: Hashable, create: Callable[[], _Resource]) -> _Resource:
        """Like `get_cached`, for a value that must be closed together with the context."""
        return self.get_cached(key, lambda: self._exit_stack.enter_context(closing(create())))

    def close(self) -> None:
        """Close the runtime and every resource."""
        with self._lock, self._exit_stack:
            self.runtime.close()
