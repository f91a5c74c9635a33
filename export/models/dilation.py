"""Makes a network's grid finer by dilating its last strided stages, without changing a weight.

Dilation is computed in its space-to-batch form: the input of the first affected stage is shifted by each fraction of
the stride, the rest of the network runs on all shifted copies as one batch, and the results are interleaved. This costs
the same arithmetic as setting `dilation` on each later convolution, and also applies to layers that have no such
setting: pooling, squeeze-and-excitation, group normalization and attention. The copy with no shift gives exactly the
original features. In a vision transformer the affected stage is the patch embedding, so the patches overlap.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sdk.errors import InvalidArgumentError, ModelError

_RELATIVE_TOLERANCE = 1e-3
_POOLING_ADVICE = "Truncate it before its pooling and classifier layers."

ExtractFeatures = Callable[[Tensor], Tensor]
"""Maps images to the [batch, channels, grid_height, grid_width] features of the unmodified network."""


@dataclass(frozen=True)
class Dilation:
    """Where and how a network is dilated.

    Attributes:
        module_name: The submodule whose input is shifted, or None for the image.
        shifts: The vertical shifts and the horizontal shifts, in cells of that input.
        grid: The height and width of the resulting feature map.
    """

    module_name: str | None
    shifts: tuple[tuple[int, ...], tuple[int, ...]]
    grid: tuple[int, int]

    def extract_features(self, network: nn.Module, extract: ExtractFeatures, images: Tensor) -> Tensor:
        """Run `extract`, which calls `network`, and return [batch, channels, *grid]."""
        if self.module_name is None:
            features = extract(self._stack_shifted_copies(images))
        else:
            module = network.get_submodule(self.module_name)
            with module.register_forward_pre_hook(lambda _, args: (self._stack_shifted_copies(args[0]), *args[1:])):
                features = extract(images)
        features = features.unflatten(0, (-1, len(self.shifts[0]), len(self.shifts[1])))
        interleaved = features.permute(0, 3, 4, 1, 5, 2).flatten(4, 5).flatten(2, 3)
        return interleaved[:, :, : self.grid[0], : self.grid[1]]

    def _stack_shifted_copies(self, maps: Tensor) -> Tensor:
        height, width = maps.shape[2:]
        y_shifts, x_shifts = self.shifts
        padded = functional.pad(maps, (-x_shifts[0], x_shifts[-1], -y_shifts[0], y_shifts[-1]))
        copies = [
            padded.narrow(2, y - y_shifts[0], height).narrow(3, x - x_shifts[0], width)
            for y in y_shifts
            for x in x_shifts
        ]
        return torch.stack(copies, 1).flatten(0, 1)


@dataclass(frozen=True)
class _Downsampling:
    """A strided layer. Each field is (vertical, horizontal), and `center` is that of the first window, in cells."""

    stride: np.ndarray
    center: np.ndarray


def plan_dilation(network: nn.Module, extract: ExtractFeatures, images: Tensor, min_edge_length: int) -> Dilation:
    """Find the cheapest dilation that gives a grid of at least `min_edge_length` cells on each edge.

    Args:
        network: The network, in evaluation mode.
        extract: Runs `network`.
        images: Normalized float32 [batch, channels, height, width] probes.
        min_edge_length: The minimum height and width of the grid.

    Raises:
        InvalidArgumentError: The images are too small for such a grid.
        ModelError: The network pools its feature map to a single cell.
    """
    size = images.shape[2], images.shape[3]
    features, input_sizes, layers = _trace_layers(network, extract, images)
    total_stride = np.ones(2)
    total_center = np.zeros(2)
    input_strides = {}
    for input_size, layer in layers.items():
        input_strides[input_size] = total_stride
        total_center = total_center + layer.center * total_stride
        total_stride = total_stride * layer.stride

    grid = np.array(features.shape[2:])
    is_stride_known = bool((np.abs(size / total_stride - grid) < 1).all())
    if not is_stride_known and grid.max() == 1:
        raise ModelError(f"The backbone returns a single cell for an input of size {size}. {_POOLING_ADVICE}")
    strides = total_stride if is_stride_known else size / grid
    # 0 if a cell is centered on its first pixel, as with padded convolutions, and 0.5 for non-overlapping patches.
    alignments = np.divide(total_center, total_stride - 1, out=np.full(2, 0.5), where=total_stride > 1)
    (y_shifts, grid_height), (x_shifts, grid_width) = (
        _plan_axis(*axis, min_edge_length) for axis in zip(size, grid.tolist(), strides, alignments, strict=True)
    )
    if min(grid_height, grid_width) < min_edge_length:
        raise InvalidArgumentError(
            f"`size={size}` is too small for a grid of {min_edge_length}×{min_edge_length} cells. Pass a larger size."
        )

    def create_dilation(module_name: str | None, input_stride: np.ndarray) -> Dilation:
        shifts = (
            tuple(round(y / input_stride[0]) for y in y_shifts),
            tuple(round(x / input_stride[1]) for x in x_shifts),
        )
        return Dilation(module_name, shifts, (grid_height, grid_width))

    for module_name, input_size in reversed(input_sizes.items()):
        input_stride = input_strides.get(input_size)
        if input_stride is None or (y_shifts % input_stride[0]).any() or (x_shifts % input_stride[1]).any():
            continue
        dilation = create_dilation(module_name, input_stride)
        if _preserves_features(dilation, partial(dilation.extract_features, network, extract), images, features):
            return dilation
    return create_dilation(None, np.ones(2))


def _plan_axis(
    edge_length: int, cell_count: int, stride: float, alignment: float, min_cell_count: int
) -> tuple[np.ndarray, int]:
    """Return the shifts in pixels that center each new cell on its part of the image, and the new cell count."""
    rate = 1
    dilated_count = cell_count
    while dilated_count < min_cell_count and 2 * rate <= stride:
        rate *= 2
        dilated_count = min(cell_count * rate, math.ceil(edge_length * rate / stride))
    return (np.arange(rate) - math.floor(alignment * (rate - 1))) * stride / rate, dilated_count


def _trace_layers(
    network: nn.Module, extract: ExtractFeatures, images: Tensor
) -> tuple[Tensor, dict[str, torch.Size], dict[torch.Size, _Downsampling]]:
    """Return the features, each submodule's input size, and the first strided layer at each size, in call order."""
    input_sizes: dict[str, torch.Size] = {}
    layers: dict[torch.Size, _Downsampling] = {}

    def record_input(name: str, module: nn.Module, args: tuple[object, ...]) -> None:
        if not args or not isinstance(args[0], Tensor) or args[0].ndim != 4:
            return
        input_size = args[0].shape[2:]
        input_sizes.setdefault(name, input_size)
        if isinstance(module, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d) and np.max(module.stride) > 1:
            stride = np.broadcast_to(module.stride, 2)
            center = (np.array(module.kernel_size) - 1) / 2 - np.array(module.padding)
            # The upper bound applies to layers that pad their input separately.
            layers.setdefault(input_size, _Downsampling(stride, np.clip(center, 0, stride - 1)))

    with ExitStack() as hooks:
        for name, module in _list_hookable_modules(network):
            hooks.enter_context(module.register_forward_pre_hook(partial(record_input, name)))
        return extract(images), input_sizes, layers


def _list_hookable_modules(network: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return (
        (name, module) for name, module in network.named_modules() if not isinstance(module, torch.jit.ScriptModule)
    )


def _preserves_features(dilation: Dilation, extract: ExtractFeatures, images: Tensor, expected: Tensor) -> bool:
    """Return whether all data flows through the shifted input. If a branch bypasses it, batch sizes conflict."""
    try:
        features = extract(images)
    except (RuntimeError, ValueError):
        return False
    y_shifts, x_shifts = dilation.shifts
    actual = features[:, :, y_shifts.index(0) :: len(y_shifts), x_shifts.index(0) :: len(x_shifts)]
    expected = expected[:, :, : actual.shape[2], : actual.shape[3]]
    return actual.shape == expected.shape and bool((actual - expected).norm() <= _RELATIVE_TOLERANCE * expected.norm())
