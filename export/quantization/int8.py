"""Static int8, as QuantizeLinear and DequantizeLinear nodes, in the form that each type of hardware runs fast.

CPU: uint8 activations on both sides of each layer and int32 biases, which ONNX Runtime fuses. Weights have 7 bits, so
that no CPU saturates (see `portability`).
GPU: symmetric int8 on each layer's inputs and float biases, which is all that TensorRT parses.

ONNX Runtime's own quantizer only rounds each weight to the nearest level. Equalizing channels, balancing each kernel's
rounding and correcting biases leave much less error (docs/export.md).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from export.graph.builder import (
    GraphBuilder,
    get_array,
    get_bias,
    get_input,
    get_producer,
    has_constant_parameters,
    is_constant,
    set_inputs,
)
from export.quantization.equalization import equalize_channels
from export.quantization.portability import MAX_PORTABLE_WEIGHT
from export.quantization.ranges import TensorRange, generate_calibration_feeds, measure_ranges
from export.quantization.stem import fold_normalization, pack_pixels
from sdk.models.card import Hardware

_INT8_MAX = 127
_UINT8_MAX = 255
_MAX_QUANTIZED_BIAS = 2**29
_MIN_ACTIVATION_MAGNITUDE = 1e-6
_MIN_WEIGHT_MAGNITUDE = 1e-12
_WEIGHT_RANK_BY_OP = {"Conv": 4, "MatMul": 2}


class _Quantization(NamedTuple):
    """value = scale × (quantized value − zero_point). The zero point's dtype is that of the quantized values."""

    scale: float
    zero_point: np.integer


def convert_to_int8(model: onnx.ModelProto, images: NDArray[np.uint8], hardware: Hardware) -> onnx.ModelProto:
    """Quantize the convolutions and matrix products of a graph.

    Args:
        model: An fp32 graph that takes `image`. It is not modified.
        images: Calibration images, uint8 RGB [count, height, width, 3].
        hardware: Where the result will run.
    """
    is_cpu = hardware == "cpu"
    builder = GraphBuilder(model)
    builder.prune_and_sort()
    stem = fold_normalization(builder) if is_cpu else None
    builder.prune_and_sort()
    layers = [node for node in builder.graph if _is_quantizable_layer(node)]
    activations = _select_activations(builder.graph, layers, hardware)
    ranges = measure_ranges(builder, activations, generate_calibration_feeds(images))
    equalize_channels(builder, ranges)
    _share_pooling_ranges(builder.graph, ranges)

    quantizations = {value: _compute_quantization(item, hardware) for value, item in ranges.items()}
    pixels = None if stem is None else get_input(stem, 0)
    if pixels is not None:
        quantizations[pixels] = _Quantization(1.0, np.uint8(0))
    max_level = MAX_PORTABLE_WEIGHT if is_cpu else _INT8_MAX
    for node in layers:
        layer_input = get_input(node, 0)
        if layer_input not in ranges:
            continue
        if node.op_type == "MatMul":
            node.replace_input_with(1, add_int8_matrix(builder, get_array(node.inputs[1]), max_level))
        else:
            input_scale = quantizations[layer_input].scale if is_cpu else None
            _quantize_convolution(builder, node, ranges[layer_input].mean, input_scale, max_level)
    for value, quantization in quantizations.items():
        if value is not pixels:  # The pixels are the output of a DequantizeLinear already.
            _quantize_activation(builder, value, quantization)
    if stem is not None:
        pack_pixels(builder, stem)
    return builder.to_proto()


def add_int8_matrix(builder: GraphBuilder, weight: NDArray, max_level: int = MAX_PORTABLE_WEIGHT) -> ir.Value:
    """Add `weight` [inputs, outputs] as integers within ±`max_level`, with a scale for each column.

    Returns:
        The dequantized matrix, for the right-hand side of a `MatMul`.
    """
    scales = np.abs(weight).max(axis=0).clip(_MIN_WEIGHT_MAGNITUDE) / max_level
    return _add_quantized_constant(builder, np.rint(weight / scales), np.int8, scales, axis=1)


def _is_quantizable_layer(node: ir.Node) -> bool:
    if node.op_type not in _WEIGHT_RANK_BY_OP or is_constant(node.inputs[0]) or not has_constant_parameters(node):
        return False
    return get_array(node.inputs[1]).ndim == _WEIGHT_RANK_BY_OP[node.op_type]


def _select_activations(graph: ir.Graph, layers: list[ir.Node], hardware: Hardware) -> list[ir.Value]:
    """Return the tensors to quantize."""
    activations = [get_input(node, 0) for node in layers]
    if hardware == "gpu":
        return activations  # A residual branch reads the same tensor, so TensorRT fuses its addition too.
    activations += [_get_fused_output(node) for node in layers if node.op_type == "Conv"]
    for node in graph:
        if node.op_type in ("Add", "MaxPool") and all(value in activations for value in node.inputs):
            activations.append(_get_fused_output(node))
    return activations


def _get_fused_output(node: ir.Node) -> ir.Value:
    """Return the output of the `Relu` or `Clip` that is the only consumer of `node`, or else the output of `node`."""
    consumers = node.outputs[0].consumers()
    if len(consumers) == 1 and consumers[0].op_type in ("Relu", "Clip") and consumers[0].graph is node.graph:
        return consumers[0].outputs[0]
    return node.outputs[0]


def _share_pooling_ranges(graph: ir.Graph, ranges: dict[ir.Value, TensorRange]) -> None:
    """Give each `MaxPool` output the range of its input, because pooling stays in integers only with one scale."""
    for node in graph:
        if node.op_type == "MaxPool" and node.inputs[0] in ranges and node.outputs[0] in ranges:
            output = node.outputs[0]
            ranges[output] = replace(ranges[get_input(node, 0)], mean=ranges[output].mean)


def _compute_quantization(tensor_range: TensorRange, hardware: Hardware) -> _Quantization:
    if hardware == "gpu":
        max_magnitude = max(float(tensor_range.max_magnitude.max()), _MIN_ACTIVATION_MAGNITUDE)
        return _Quantization(max_magnitude / _INT8_MAX, np.int8(0))
    minimum = min(float(tensor_range.minimum.min()), 0)
    maximum = max(float(tensor_range.maximum.max()), _MIN_ACTIVATION_MAGNITUDE)
    scale = (maximum - minimum) / _UINT8_MAX
    return _Quantization(scale, np.uint8(round(-minimum / scale)))


def _quantize_activation(builder: GraphBuilder, value: ir.Value, quantization: _Quantization) -> None:
    """Insert a QuantizeLinear and a DequantizeLinear after `value`. The result takes over its name and its uses."""
    name = str(value.name)
    value.name = builder.create_unique_name(name)
    scale = builder.add_constant(quantization.scale)
    zero_point = builder.add_constant(quantization.zero_point, quantization.zero_point.dtype)
    quantized = builder.add_node("QuantizeLinear", value, scale, zero_point)
    dequantized = builder.add_node("DequantizeLinear", quantized, scale, zero_point, output_name=name)
    dequantized.type = value.type
    dequantized.shape = value.shape
    value.replace_all_uses_with(dequantized, replace_graph_outputs=True)
    get_producer(quantized).replace_input_with(0, value)


def _quantize_convolution(
    builder: GraphBuilder, node: ir.Node, input_mean: NDArray, input_scale: float | None, max_level: int
) -> None:
    """Quantize the weight to ±`max_level`, and the bias to int32 if `input_scale` is given."""
    weight = get_array(node.inputs[1])
    filter_count = len(weight)
    bias = get_bias(node, filter_count)
    scales = np.abs(weight).max(axis=(1, 2, 3)).clip(_MIN_WEIGHT_MAGNITUDE) / max_level
    if input_scale:  # A filter with vanishing weights must not overflow its int32 bias.
        scales = np.maximum(scales, np.abs(bias) / input_scale / _MAX_QUANTIZED_BIAS)
    scaled_weight = weight / scales[:, None, None, None]
    quantized_weight = _round_kernels(scaled_weight).clip(-max_level, max_level)

    # Bias correction: subtract the mean output error that the rounding causes.
    group_count = node.attributes.get_int("group", 1)
    kernel_errors = (quantized_weight - scaled_weight).sum(axis=(2, 3))
    grouped_errors = kernel_errors.reshape(group_count, filter_count // group_count, -1)
    bias = bias - scales * (grouped_errors * input_mean.reshape(group_count, 1, -1)).sum(axis=2).ravel()

    if input_scale:
        bias_scales = scales * np.float32(input_scale)
        bias_input = _add_quantized_constant(builder, np.rint(bias / bias_scales), np.int32, bias_scales, axis=0)
    else:
        bias_input = builder.add_constant(bias)
    weight_input = _add_quantized_constant(builder, quantized_weight, np.int8, scales, axis=0)
    set_inputs(node, get_input(node, 0), weight_input, bias_input)


def _round_kernels(scaled_weight: NDArray) -> NDArray:
    """Round so that each kernel's errors cancel. Adjacent pixels are similar, so the output errors then cancel too."""
    kernels = scaled_weight.reshape(*scaled_weight.shape[:2], -1)
    rounded = np.rint(kernels)
    if kernels.shape[2] > 1:
        errors = rounded - kernels
        excess = np.rint(errors.sum(axis=2, keepdims=True))
        direction = np.sign(excess)
        # The weights with the largest errors in the direction of the excess are rounded the other way.
        error_ranks = np.argsort(np.argsort(-errors * direction, axis=2), axis=2)
        rounded = np.where(error_ranks < np.abs(excess), rounded - direction, rounded)
    return rounded.reshape(scaled_weight.shape)


def _add_quantized_constant(
    builder: GraphBuilder, quantized_values: NDArray, dtype: type[np.integer], scales: NDArray, axis: int
) -> ir.Value:
    return builder.add_node(
        "DequantizeLinear",
        builder.add_constant(quantized_values, dtype),
        builder.add_constant(scales),
        builder.add_constant(np.zeros(len(scales)), dtype),
        axis=axis,
    )
