"""Measuring the ranges of a graph's tensors on calibration images."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from export.graph.builder import GraphBuilder
from export.graph.image_input import IMAGE_NAME
from sdk.runtimes.onnxruntime.session import create_cpu_session

Feed = dict[str, NDArray]
"""The inputs of one run of a graph, by name."""

MASKED_IMAGE_INTERVAL = 4
"""One in this many calibration and check images is partly masked."""

_MASK_GRID_SIZE = 5
_VISIBLE_BLOCK_PROBABILITY = 0.6


@dataclass(frozen=True)
class TensorRange:
    """Statistics of a tensor, as float32 [channels] for an NCHW tensor and as [1] for a tensor of another rank."""

    minimum: NDArray
    maximum: NDArray
    mean: NDArray

    @property
    def max_magnitude(self) -> NDArray:
        """The largest absolute value of each channel."""
        return np.maximum(self.maximum, -self.minimum)

    def divide_channels(self, factors: NDArray) -> "TensorRange":
        """Return the range after each channel is divided by its positive factor."""
        return TensorRange(self.minimum / factors, self.maximum / factors, self.mean / factors)


def measure_ranges(
    builder: GraphBuilder, values: Iterable[ir.Value], feeds: Iterable[Feed]
) -> dict[ir.Value, TensorRange]:
    """Run a graph on the CPU and measure some of its tensors.

    Args:
        builder: The graph.
        values: The tensors to measure.
        feeds: The inputs of each run.

    Returns:
        The range over all runs of each tensor in `values` that is float32 and not empty.
    """
    model = builder.to_proto()
    value_by_name = {value.name: value for value in values if value.name}
    output_names = {output.name for output in model.graph.output}
    for name in value_by_name:
        if name not in output_names:
            model.graph.output.add().name = name
    session = create_cpu_session(model.SerializeToString())

    run_ranges = defaultdict(list)
    for feed in feeds:
        for value, array in zip(value_by_name.values(), session.run(list(value_by_name), feed), strict=True):
            if isinstance(array, np.ndarray) and array.dtype == np.float32 and array.size:
                run_ranges[value].append(_compute_range(array))
    return {value: _merge_ranges(ranges) for value, ranges in run_ranges.items()}


def mask_random_blocks(image: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Return a copy of `image` [height, width, 3] with random blocks set to black, like EEAC's masked images."""
    height, width, _ = image.shape
    block_rows = np.arange(height) * _MASK_GRID_SIZE // height
    block_columns = np.arange(width) * _MASK_GRID_SIZE // width
    is_visible = rng.random((_MASK_GRID_SIZE, _MASK_GRID_SIZE)) < _VISIBLE_BLOCK_PROBABILITY
    return np.where(is_visible[block_rows[:, None], block_columns, None], image, np.uint8(0))


def generate_calibration_feeds(images: NDArray[np.uint8]) -> Iterator[Feed]:
    """Yield a feed for each of `images` [count, height, width, 3], some of them partly masked."""
    rng = np.random.default_rng(0)
    for position, image in enumerate(images, start=1):
        pixels = mask_random_blocks(image, rng) if position % MASKED_IMAGE_INTERVAL == 0 else image
        yield {IMAGE_NAME: pixels[None]}


def _compute_range(array: NDArray) -> TensorRange:
    channels = array.reshape(*array.shape[:2], -1) if array.ndim == 4 else array.reshape(1, 1, -1)
    return TensorRange(channels.min(axis=(0, 2)), channels.max(axis=(0, 2)), channels.mean(axis=(0, 2)))


def _merge_ranges(ranges: list[TensorRange]) -> TensorRange:
    return TensorRange(
        minimum=np.min([item.minimum for item in ranges], axis=0),
        maximum=np.max([item.maximum for item in ranges], axis=0),
        mean=np.mean([item.mean for item in ranges], axis=0),
    )
