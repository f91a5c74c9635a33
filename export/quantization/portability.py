"""Making int8 graphs that were quantized elsewhere, or by an earlier release, correct on every CPU.

On x86 without VNNI, ONNX Runtime multiplies uint8 activations by int8 weights with an instruction that adds each pair
of products in a saturating int16. The sum is exact if the weights are within ±64, because 2 · 255 · 64 < 2¹⁵. With
uint8 weights it uses another instruction, which is always exact but slower.
"""

import numpy as np
import onnx_ir as ir

from export.graph.builder import GraphBuilder, get_array, is_constant

MAX_PORTABLE_WEIGHT = 64

_UINT8_OFFSET = 128
_QDQ_OPS = ("QuantizeLinear", "DequantizeLinear")
# For each integer operator, the input indices of the activation's zero point, the weight and its zero point.
# An operator that quantizes its own activations always makes them uint8.
_INPUT_INDICES_BY_OP = {
    "QLinearConv": (2, 3, 5),
    "QLinearMatMul": (2, 3, 5),
    "QGemm": (2, 3, 5),
    "ConvInteger": (2, 1, 3),
    "MatMulInteger": (2, 1, 3),
    "MatMulIntegerToFloat": (4, 1, 5),
    "DynamicQuantizeMatMul": (None, 1, 3),
}


def is_quantized(builder: GraphBuilder) -> bool:
    """Return whether a graph has any quantized tensor."""
    return has_integer_operators(builder) or any(node.op_type in _QDQ_OPS for node in builder.graph.all_nodes())


def has_integer_operators(builder: GraphBuilder) -> bool:
    """Return whether a graph is quantized in a form that only ONNX Runtime's CPU kernels implement."""
    return any(node.op_type in _INPUT_INDICES_BY_OP for node in builder.graph.all_nodes())


def has_dynamic_quantization(builder: GraphBuilder) -> bool:
    """Return whether a graph computes a scale from its whole batch, so that images would affect each other."""
    return any(node.op_type.startswith("DynamicQuantize") for node in builder.graph.all_nodes())


def convert_saturating_weights(builder: GraphBuilder) -> int:
    """Store each int8 weight that can saturate as uint8. The values that it represents do not change.

    Returns:
        The number of converted weights.
    """
    converted_count = 0
    for node in list(builder.graph.all_nodes()):
        if node.op_type == "DequantizeLinear":
            converted_count += _convert_weight(builder, node, 0, 2) or _convert_quantize_pair(builder, node)
        elif node.op_type in _INPUT_INDICES_BY_OP:
            activation_index, weight_index, zero_point_index = _INPUT_INDICES_BY_OP[node.op_type]
            if activation_index is None or not _is_int8_constant(_get_optional_input(node, activation_index)):
                converted_count += _convert_weight(builder, node, weight_index, zero_point_index)
    return converted_count


def _convert_weight(builder: GraphBuilder, node: ir.Node, weight_index: int, zero_point_index: int) -> bool:
    weight = node.inputs[weight_index]
    if not _is_int8_constant(weight) or np.abs(get_array(weight), dtype=np.int16).max() <= MAX_PORTABLE_WEIGHT:
        return False
    if _get_optional_input(node, zero_point_index) is None:
        scale_shape = get_array(node.inputs[1]).shape if node.op_type == "DequantizeLinear" else ()
        node.resize_inputs(max(len(node.inputs), zero_point_index + 1))
        node.replace_input_with(zero_point_index, builder.add_constant(np.zeros(scale_shape), np.int8))
    if not is_constant(node.inputs[zero_point_index]):
        return False
    _shift_input(builder, node, weight_index)
    _shift_input(builder, node, zero_point_index)
    return True


def _convert_quantize_pair(builder: GraphBuilder, dequantize: ir.Node) -> bool:
    """Convert a float weight that the graph itself quantizes, as after quantization-aware training."""
    quantize = next(iter(dequantize.predecessors()), None)
    if quantize is None or quantize.op_type != "QuantizeLinear" or not is_constant(quantize.inputs[0]):
        return False
    nodes = [quantize, *quantize.successors()]
    if not all(node.op_type in _QDQ_OPS and _is_int8_constant(_get_optional_input(node, 2)) for node in nodes):
        return False
    for node in nodes:
        _shift_input(builder, node, 2)
    return True


def _shift_input(builder: GraphBuilder, node: ir.Node, index: int) -> None:
    shifted = get_array(node.inputs[index]).astype(np.int16) + _UINT8_OFFSET
    node.replace_input_with(index, builder.add_constant(shifted, np.uint8))


def _get_optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _is_int8_constant(value: ir.Value | None) -> bool:
    return is_constant(value) and get_array(value).dtype == np.int8
