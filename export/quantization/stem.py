"""Two rewrites of a network's stem, its first convolution, for int8 on a CPU."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from export.graph.builder import (
    GraphBuilder,
    get_array,
    get_bias,
    get_dimensions,
    get_producer,
    has_constant_parameters,
    set_inputs,
)
from export.graph.image_input import GAIN_NAME, MEAN_NAME, NORMALIZED_NAME

_STRIDE = 2
_OUTPUTS_PER_GROUP = 2
_PIXELS_PER_GROUP = _STRIDE * _OUTPUTS_PER_GROUP
_NHWC_TO_NCHW = (0, 3, 1, 2)
_NCHW_TO_NHWC = (0, 2, 3, 1)


def fold_normalization(builder: GraphBuilder) -> ir.Node | None:
    """Make the stem read the uint8 pixels directly.

    Quantizing normalized pixels would round them a second time. So the gain is folded into the weights and the mean
    into the bias, and the zero padding becomes a border of the mean color.

    Returns:
        The stem, or None if the network does not start with a single ungrouped convolution over RGB.
    """
    stem = _find_stem(builder)
    if stem is None:
        return None
    mean = get_array(builder.find_value(MEAN_NAME))[0]
    gain = get_array(builder.find_value(GAIN_NAME))[0]
    weight = get_array(stem.inputs[1]) * gain[:, None, None]
    bias = get_bias(stem, len(weight)) - (weight * mean[:, None, None]).sum(axis=(1, 2, 3))

    padded_image = _add_padded_image(builder, stem.attributes.get_ints("pads", (0, 0, 0, 0)), border_color=mean)
    planes = builder.add_node("Transpose", padded_image, perm=_NHWC_TO_NCHW)
    pixels = builder.add_node("DequantizeLinear", planes, builder.add_constant(1), builder.add_constant(0, np.uint8))
    set_inputs(stem, pixels, builder.add_constant(weight), builder.add_constant(bias))
    stem.attributes.add(ir.AttrInt64s("pads", (0, 0, 0, 0)))
    return stem


def pack_pixels(builder: GraphBuilder, stem: ir.Node) -> None:
    """Make a stem of stride 2 read four pixels as twelve channels, and write two output columns as one.

    ONNX Runtime's fast int8 convolution needs a multiple of four channels. In NHWC memory both regroupings are free,
    and the sums are the same integers. On ResNet-50 this halves the stem's time. Other stems are left unchanged.

    Args:
        builder: The quantized graph.
        stem: The convolution that `fold_normalization` returned.
    """
    dequantize = get_producer(stem.inputs[0])
    transpose = get_producer(dequantize.inputs[0])
    reshape = get_producer(transpose.inputs[0])
    filter_count, _, kernel_height, kernel_width = get_array(get_producer(stem.inputs[1]).inputs[0]).shape
    _, height, width, _ = get_array(reshape.inputs[1])
    output_height = (height - kernel_height) // _STRIDE + 1
    output_width = (width - kernel_width) // _STRIDE + 1
    packed_kernel_width = math.ceil((kernel_width + _STRIDE) / _PIXELS_PER_GROUP)
    group_count = output_width // _OUTPUTS_PER_GROUP + packed_kernel_width - 1
    extra_pixel_count = group_count * _PIXELS_PER_GROUP - width
    if (
        tuple(stem.attributes.get_ints("strides", (1, 1))) != (_STRIDE, _STRIDE)
        or tuple(stem.attributes.get_ints("dilations", (1, 1))) != (1, 1)
        or output_width % _OUTPUTS_PER_GROUP
        or extra_pixel_count < 0
    ):
        return

    _extend_rows(builder, get_producer(reshape.inputs[0]), extra_pixel_count)
    reshape.replace_input_with(1, builder.add_indices(0, height, group_count, 3 * _PIXELS_PER_GROUP))
    _pack_parameters(builder, stem, packed_kernel_width)
    stem.attributes.add(ir.AttrInt64s("strides", (_STRIDE, 1)))
    stem.attributes.add(ir.AttrInt64s("kernel_shape", (kernel_height, packed_kernel_width)))
    _unpack_output(builder, stem, (output_height, output_width, filter_count))


def _find_stem(builder: GraphBuilder) -> ir.Node | None:
    cast = builder.graph.inputs[0].consumers()[0]
    is_rgb = cast.outputs[0].consumers()[0].op_type == "Sub"  # BGR and grayscale have a conversion before the Sub.
    consumers = builder.find_value(NORMALIZED_NAME).consumers()
    if not is_rgb or len(consumers) != 1:
        return None
    node = consumers[0]
    is_foldable = (
        node.op_type == "Conv"
        and node.graph is builder.graph
        and has_constant_parameters(node)
        and node.attributes.get_int("group", 1) == 1
        and node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    )
    return node if is_foldable else None


def _add_padded_image(builder: GraphBuilder, pads: Sequence[int], border_color: NDArray) -> ir.Value:
    """Add the uint8 NHWC image with a border: flattened rows are padded with zeros, and the color is added there."""
    image = builder.graph.inputs[0]
    _, height, width, _ = get_dimensions(image)
    top, left, bottom, right = pads
    border = np.tile(np.rint(border_color).clip(0, 255), (top + height + bottom, left + width + right, 1))
    border[top : top + height, left : left + width] = 0
    rows = builder.add_node("Reshape", image, builder.add_indices(0, height, 3 * width))
    rows = builder.add_node("Pad", rows, builder.add_indices(0, top, 3 * left, 0, bottom, 3 * right))
    rows = builder.add_node("Add", rows, builder.add_constant(border.reshape(len(border), -1), np.uint8))
    return builder.add_node("Reshape", rows, builder.add_indices(0, *border.shape))


def _extend_rows(builder: GraphBuilder, border_addition: ir.Node, pixel_count: int) -> None:
    """Append `pixel_count` zero pixels to each row of the padded image."""
    pad = get_producer(border_addition.inputs[0])
    *other_pads, right_pad = get_array(pad.inputs[1])
    pad.replace_input_with(1, builder.add_indices(*other_pads, right_pad + 3 * pixel_count))
    border = np.pad(get_array(border_addition.inputs[1]), ((0, 0), (0, 3 * pixel_count)))
    border_addition.replace_input_with(1, builder.add_constant(border, np.uint8))


def _pack_parameters(builder: GraphBuilder, stem: ir.Node, packed_kernel_width: int) -> None:
    """Duplicate each filter, shifted by one stride, and regroup the kernels' columns as channels."""
    dequantize_weight = get_producer(stem.inputs[1])
    dequantize_bias = get_producer(stem.inputs[2])
    weight = get_array(dequantize_weight.inputs[0])
    filter_count, _, kernel_height, kernel_width = weight.shape
    packed_filter_count = _OUTPUTS_PER_GROUP * filter_count

    shifted = np.zeros(
        (_OUTPUTS_PER_GROUP, filter_count, 3, kernel_height, packed_kernel_width * _PIXELS_PER_GROUP), np.int8
    )
    shifted[0, ..., :kernel_width] = weight
    shifted[1, ..., _STRIDE : _STRIDE + kernel_width] = weight
    grouped = shifted.reshape(packed_filter_count, 3, kernel_height, packed_kernel_width, _PIXELS_PER_GROUP)
    packed = grouped.transpose(0, 4, 1, 2, 3).reshape(packed_filter_count, -1, kernel_height, packed_kernel_width)

    def repeat_per_filter(value: ir.Value | None) -> ir.Value:
        array = get_array(value)
        return builder.add_constant(np.tile(array, _OUTPUTS_PER_GROUP), array.dtype)

    packed_weight = builder.add_constant(packed, np.int8)
    set_inputs(dequantize_weight, packed_weight, *map(repeat_per_filter, dequantize_weight.inputs[1:]))
    set_inputs(dequantize_bias, *map(repeat_per_filter, dequantize_bias.inputs))


def _unpack_output(builder: GraphBuilder, stem: ir.Node, output_shape: tuple[int, int, int]) -> None:
    """Restore the stem's quantized output to `output_shape`, (height, width, channels)."""
    quantize = stem
    while quantize.op_type != "QuantizeLinear":
        quantize = quantize.outputs[0].consumers()[0]
    dequantize = quantize.outputs[0].consumers()[0]
    packed = builder.add_node("Transpose", quantize.outputs[0], perm=_NCHW_TO_NHWC)
    unpacked = builder.add_node("Reshape", packed, builder.add_indices(0, *output_shape))
    dequantize.replace_input_with(0, builder.add_node("Transpose", unpacked, perm=_NHWC_TO_NCHW))
