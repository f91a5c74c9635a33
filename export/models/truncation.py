"""Reads any classifier's last feature map, before it pools, without knowing its architecture."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Truncation:
    """The point of a forward pass at which the last feature map exists.

    Attributes:
        module_name: The submodule that takes or returns the map.
        is_input: Whether the map is that submodule's first argument, and not its output.
        call_index: Which of the submodule's calls it is, counted from 0.
    """

    module_name: str
    is_input: bool
    call_index: int

    def extract_features(self, network: nn.Module, images: Tensor) -> Tensor:
        """Run `network`, and return the map. The later layers run too, and export removes them as unused."""
        values: list[Any] = []
        with _observe_module(network.get_submodule(self.module_name), self.is_input, values.append):
            network(images)
        return values[self.call_index]


def find_truncation(network: nn.Module, images: Tensor) -> Truncation | None:
    """Return where `network` last passes a map or a token sequence between submodules, or None if it never does."""
    call_counts: Counter[tuple[str, bool]] = Counter()
    candidates = []

    def create_observer(name: str, is_input: bool) -> Callable[[object], None]:
        def record_value(value: object) -> None:
            if isinstance(value, Tensor) and value is not images and _has_spatial_axes(value):
                candidates.append(Truncation(name, is_input, call_counts[name, is_input]))
            call_counts[name, is_input] += 1

        return record_value

    with ExitStack() as stack:
        for name, module in network.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):  # TorchScript does not support hooks
                for is_input in (True, False):
                    stack.enter_context(_observe_module(module, is_input, create_observer(name, is_input)))
        network(images)
    return candidates[-1] if candidates else None


def _has_spatial_axes(tensor: Tensor) -> bool:
    """Return whether `tensor` has several channels at several positions."""
    return tensor.ndim in (3, 4) and sum(length > 1 for length in tensor.shape[1:]) == tensor.ndim - 1


@contextmanager
def _observe_module(module: nn.Module, is_input: bool, observe: Callable[[object], None]) -> Iterator[None]:
    """Pass the first argument or the output of each call of `module` to `observe`."""
    if is_input:
        handle = module.register_forward_pre_hook(lambda _, arguments: observe(arguments[0] if arguments else None))
    else:
        handle = module.register_forward_hook(lambda _module, _arguments, output: observe(output))
    with handle:
        yield
