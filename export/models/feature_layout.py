"""Finds the feature map in a network's output by probing.

A shape does not identify a layout: [8, 8, 8] may be channels-first or channels-last, and 17 tokens may have the class
token at either end. So each edge of a probe image is perturbed in turn, and the selected layout is the one in which the
cells that respond lie at that edge.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

OutputPath = tuple[str | int, ...]

_FEATURE_KEYS = ("last_hidden_state", "x_norm_patchtokens")  # of Hugging Face models and of DINOv2's own code
_MAX_EXTRA_TOKEN_COUNT = 16  # class, distillation and register tokens
_MIN_TOKEN_CHANNEL_COUNT = 8  # with fewer, the channels of a few class tokens can pass for positions by chance
_STRIPS_PER_EDGE = 8
_NOISE_RESOLUTION = 16
_PERTURBATION_SCALE = 2.0
_MIN_TOKEN_LOCALITY = 0.05  # tokens with no position score about 0, and the maximum is 4


@dataclass(frozen=True)
class FeatureLayout:
    """The location and the axes of a feature map in a network's output.

    Attributes:
        path: The keys and indices that lead from the output to the tensor.
        is_channels_last: Whether the last axis holds the channels.
        grid: The height and width of the feature map, in cells.
        token_ranges: For a sequence of tokens, the (start, stop) ranges of the patch tokens. Empty for a map.
    """

    path: OutputPath
    is_channels_last: bool
    grid: tuple[int, int]
    token_ranges: tuple[tuple[int, int], ...] = ()

    def extract_map(self, output: object) -> Tensor:
        """Return the feature map of a network's `output`, as [batch, channels, grid_height, grid_width]."""
        return self.arrange_tensor(dict(_list_tensors(output))[self.path])

    def arrange_tensor(self, features: Tensor) -> Tensor:
        """Rearrange the tensor at `path` to [batch, channels, grid_height, grid_width]."""
        if not self.token_ranges:
            return features.permute(0, 3, 1, 2) if self.is_channels_last else features
        tokens = features if self.is_channels_last else features.transpose(1, 2)
        patch_tokens = torch.cat([tokens[:, start:stop] for start, stop in self.token_ranges], 1)
        return patch_tokens.unflatten(1, self.grid).permute(0, 3, 1, 2)


def generate_edge_probes(size: tuple[int, int]) -> Tensor:
    """Return normalized float32 [5, 3, height, width]: noise, then copies with a new top, bottom, left and right."""
    noise = torch.randn(2, 3, _NOISE_RESOLUTION, _NOISE_RESOLUTION, generator=torch.Generator().manual_seed(0))
    image, perturbation = functional.interpolate(noise, size, mode="bilinear")
    strip_height, strip_width = (math.ceil(edge_length / _STRIPS_PER_EDGE) for edge_length in size)
    masks = torch.zeros(5, 1, *size, dtype=torch.bool)
    masks[1, :, :strip_height] = True
    masks[2, :, -strip_height:] = True
    masks[3, :, :, :strip_width] = True
    masks[4, :, :, -strip_width:] = True
    return torch.where(masks, _PERTURBATION_SCALE * perturbation, image)


def infer_feature_layout(output: object, probes: Tensor) -> FeatureLayout | None:
    """Find the last feature map in a network's output.

    Args:
        output: The network's output for `probes`: a tensor, or nested tuples, lists, mappings and dataclasses.
        probes: The result of `generate_edge_probes`.

    Returns:
        The layout, or None if no tensor of `output` is a feature map.
    """
    size = probes.shape[2], probes.shape[3]
    tensors = list(_list_tensors(output))[::-1]
    for path, features in sorted(tensors, key=lambda item: not any(key in _FEATURE_KEYS for key in item[0])):
        if features.ndim not in (3, 4) or len(features) != len(probes) or not features.is_floating_point():
            continue
        responses = {True: _compute_responses(features, -1), False: _compute_responses(features, 1)}
        list_layouts = _list_map_layouts if features.ndim == 4 else _list_token_layouts
        localities = {
            layout: _compute_locality(layout.arrange_tensor(responses[layout.is_channels_last]))
            for layout in list_layouts(path, features.shape, size)
        }
        if localities and (features.ndim == 4 or max(localities.values()) > _MIN_TOKEN_LOCALITY):
            return max(localities, key=localities.__getitem__)
    return None


def _list_tensors(output: object, path: OutputPath = ()) -> Iterator[tuple[OutputPath, Tensor]]:
    if isinstance(output, Tensor):
        yield path, output
    elif isinstance(output, Mapping):
        for key, value in output.items():
            yield from _list_tensors(value, (*path, key))
    elif isinstance(output, list | tuple):
        yield from _list_tensors(dict(enumerate(output)), path)
    elif dataclasses.is_dataclass(output):
        fields = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
        yield from _list_tensors(fields, path)


def _list_map_layouts(path: OutputPath, shape: torch.Size, size: tuple[int, int]) -> list[FeatureLayout]:
    layouts = [FeatureLayout(path, False, (shape[2], shape[3])), FeatureLayout(path, True, (shape[1], shape[2]))]
    single_cell_layouts = [layout for layout in layouts if layout.grid == (1, 1)]
    return single_cell_layouts or [
        layout for layout in layouts if layout.grid[0] <= size[0] and layout.grid[1] <= size[1]
    ]


def _list_token_layouts(path: OutputPath, shape: torch.Size, size: tuple[int, int]) -> Iterator[FeatureLayout]:
    """Yield each grid of square patches, with the extra tokens before it, after it, around it or in its middle."""
    grids = {
        (rounding(size[0] / patch_size), rounding(size[1] / patch_size))
        for patch_size in range(1, min(size) + 1)
        for rounding in (math.floor, math.ceil)
    }
    for is_channels_last, token_count, channel_count in ((True, shape[1], shape[2]), (False, shape[2], shape[1])):
        if channel_count < _MIN_TOKEN_CHANNEL_COUNT:
            continue
        for grid in sorted(grids):
            cell_count = grid[0] * grid[1]
            extra_count = token_count - cell_count
            if not 0 <= extra_count <= _MAX_EXTRA_TOKEN_COUNT:
                continue
            for start in range(extra_count, -1, -1):
                yield FeatureLayout(path, is_channels_last, grid, ((start, start + cell_count),))
            middle = cell_count // 2
            yield FeatureLayout(path, is_channels_last, grid, ((0, middle), (middle + extra_count, token_count)))


def _compute_responses(features: Tensor, channel_axis: int) -> Tensor:
    """Return each position's fraction of the change that each of the four perturbations causes."""
    features = features.double()
    epsilon = torch.finfo(torch.float64).tiny
    energies = features.square().sum(channel_axis, keepdim=True)
    changes = (features[1:] - features[:1]).square().sum(channel_axis, keepdim=True)
    # The change is relative, because transformers have a few tokens of very large norm at arbitrary positions.
    changes = changes / (energies[1:] + energies[:1] + epsilon)
    return changes / (changes.sum(tuple(range(1, changes.ndim)), keepdim=True) + epsilon)


def _compute_locality(responses: Tensor) -> float:
    """Return how far the centroid moves between opposite edges, summed over both axes, with edges at −1 and 1."""
    top, bottom, left, right = responses[:, 0]
    profiles = (bottom - top).sum(1), (right - left).sum(0)
    return sum(
        float(profile @ torch.linspace(-1, 1, len(profile)).double()) for profile in profiles if len(profile) > 1
    )
