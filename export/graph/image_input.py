"""The model file's input: uint8 NHWC RGB pixels, normalized inside the graph."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export.graph.builder import GraphBuilder, get_dimensions, set_tensor_type
from sdk.errors import ModelError
from sdk.models.classifier import Normalisation

# The graphs in stored checkpoints have these tensor names, and int8 conversion looks them up.
IMAGE_NAME = "image"
MEAN_NAME = "pixel_mean"
GAIN_NAME = "pixel_gain"
NORMALIZED_NAME = "normalised"

CHANNEL_COUNTS = (1, 3)
_LUMA_WEIGHTS = ((0.299,), (0.587,), (0.114,))  # ITU-R BT.601


class _InputLayout(NamedTuple):
    """The layout of a network's float input. A dimension that is not fixed is 0."""

    is_channels_last: bool
    channel_count: int
    height: int
    width: int


def get_input_size(builder: GraphBuilder) -> tuple[int, int] | None:
    """Return the height and width of a network's float input, or None if either is not fixed."""
    layout = _get_input_layout(builder)
    return (layout.height, layout.width) if layout.height and layout.width else None


def add_image_input(
    builder: GraphBuilder, size: tuple[int, int], normalization: Normalisation, batch_size: int | str = "batch"
) -> None:
    """Replace a network's float input by `image`: uint8 RGB [batch, height, width, 3].

    Args:
        builder: A graph with one input, which is NCHW or NHWC and has one channel or three.
        size: The height and width of the image.
        normalization: The mean, standard deviation and channel order that the network expects.
        batch_size: A fixed batch size, or the name of a dynamic one.

    Raises:
        ModelError: The channel count is not 1 or 3, or does not match `normalization`.
    """
    for name in (IMAGE_NAME, MEAN_NAME, GAIN_NAME, NORMALIZED_NAME):
        builder.reserve_name(name)
    layout = _get_input_layout(builder)
    channel_count = layout.channel_count or 3
    if channel_count not in CHANNEL_COUNTS or channel_count < max(len(normalization.mean), len(normalization.std)):
        raise ModelError(
            f"The model takes {channel_count} channels, with a mean of {normalization.mean} and a std of "
            f"{normalization.std}. It must take 1 or 3 channels, with `mean=` and `std=` to match."
        )

    # The constants span a whole row, because broadcasting three values at a time is ten times slower.
    row_shape = (size[1], channel_count)
    mean_row = np.broadcast_to(255 * np.array(normalization.mean, np.float32), row_shape)
    gain_row = np.broadcast_to(1 / (255 * np.array(normalization.std, np.float32)), row_shape)
    mean = builder.add_constant(mean_row, name=MEAN_NAME)
    gain = builder.add_constant(gain_row, name=GAIN_NAME)

    image = set_tensor_type(ir.Value(name=IMAGE_NAME), np.uint8, (batch_size, *size, 3))
    pixels = builder.add_node("Cast", image, to=ir.DataType.FLOAT)
    if channel_count == 1:
        pixels = builder.add_node("MatMul", pixels, builder.add_constant(_LUMA_WEIGHTS))
    elif normalization.bgr:
        pixels = builder.add_node("Gather", pixels, builder.add_indices(2, 1, 0), axis=3)
    centered = builder.add_node("Sub", pixels, mean)
    if layout.is_channels_last:
        normalized = builder.add_node("Mul", centered, gain, output_name=NORMALIZED_NAME)
    else:
        scaled = builder.add_node("Mul", centered, gain)
        normalized = builder.add_node("Transpose", scaled, perm=[0, 3, 1, 2], output_name=NORMALIZED_NAME)
    network_input = builder.graph.inputs[0]
    normalized.type = network_input.type
    network_input.replace_all_uses_with(normalized, replace_graph_outputs=True)
    builder.graph.inputs[0] = image


def _get_input_layout(builder: GraphBuilder) -> _InputLayout:
    _, first, second, third = get_dimensions(builder.graph.inputs[0])
    if third in CHANNEL_COUNTS and first not in CHANNEL_COUNTS:
        return _InputLayout(is_channels_last=True, channel_count=third, height=first, width=second)
    return _InputLayout(is_channels_last=False, channel_count=first, height=second, width=third)
