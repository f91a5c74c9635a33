"""Rewrites that adapt an external classifier's graph to the model file's format."""

from typing import Literal, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from export.graph.builder import (
    GraphBuilder,
    get_array,
    get_bias,
    get_input,
    has_constant_parameters,
    is_constant,
    set_tensor_type,
)
from sdk.models.card import OutputType

Activation = Literal["softmax", "sigmoid"]

LOGITS_NAME = "logits"

_MIN_OPSET = 13  # The first in which DequantizeLinear takes a scale for each channel.
_RESHAPING_OPS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout", "Cast")
_ROUNDING_OPS = ("QuantizeLinear", "DequantizeLinear")
_LINEAR_OPS = ("Gemm", "MatMul", "Conv")
_ACTIVATION_BY_OP: dict[str, Activation] = {"Softmax": "softmax", "LogSoftmax": "softmax", "Sigmoid": "sigmoid"}
# Lower bounds that keep logarithms finite. In float32, 1 - p is resolved only to about 1e-7.
_MIN_PROBABILITY = 1e-30
_MIN_COMPLEMENT = 1e-7
_OUTPUT_TOLERANCE = 1e-3  # A fraction of the largest absolute output.


class LinearLayer(NamedTuple):
    """A graph's last linear layer: its node, its weight [classes, features] and its bias [classes]."""

    node: ir.Node
    weight: NDArray
    bias: NDArray


def upgrade_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` at an opset that supports per-channel quantization."""
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
    return model if opset >= _MIN_OPSET else onnx.version_converter.convert_version(model, _MIN_OPSET)


def is_close(actual: NDArray, expected: NDArray) -> bool:
    """Return whether two outputs have the same values in row-major order, up to float32's rounding errors."""
    tolerance = _OUTPUT_TOLERANCE * np.nan_to_num(np.abs(expected).max())
    return actual.size == expected.size and np.allclose(actual.ravel(), expected.ravel(), atol=tolerance)


def find_activation_input(value: ir.Value) -> ir.Value | None:
    """Return the logits from which a softmax or a sigmoid computes `value`, or None if neither does."""
    node = _find_activation(value)
    return None if node is None else get_input(node, 0)


def strip_activation(builder: GraphBuilder) -> Activation | None:
    """Remove a final softmax or sigmoid, and return which it was, or None if there is none."""
    node = _find_activation(builder.graph.outputs[0])
    if node is None:
        return None
    builder.set_outputs(set_tensor_type(get_input(node, 0), np.float32, None))
    return _ACTIVATION_BY_OP[node.op_type]


def add_inverse_activation(builder: GraphBuilder, probabilities: ir.Value, output_type: OutputType) -> ir.Value:
    """Add nodes that compute logits from `probabilities`: log p for a softmax, and log p − log(1 − p) otherwise."""

    def add_clamped_log(values: ir.Value, min_value: float) -> ir.Value:
        return builder.add_node("Log", builder.add_node("Max", values, builder.add_constant(min_value)))

    log_probabilities = add_clamped_log(probabilities, _MIN_PROBABILITY)
    if output_type == "softmax":
        return log_probabilities
    complements = builder.add_node("Sub", builder.add_constant(1), probabilities)
    return builder.add_node("Sub", log_probabilities, add_clamped_log(complements, _MIN_COMPLEMENT))


def find_last_layer(builder: GraphBuilder) -> LinearLayer | None:
    """Return the linear layer that computes the logits, or None if the graph does not end in one."""
    node = find_producer_before_reshaping(builder.graph.outputs[0])
    added_bias = np.zeros(1, np.float32)
    if node is not None and node.op_type == "Add" and sum(map(is_constant, node.inputs)) == 1:
        variable, constant = sorted((get_input(node, 0), get_input(node, 1)), key=is_constant)
        added_bias = get_array(constant).ravel()
        node = find_producer_before_reshaping(variable)
    if node is None or node.op_type not in _LINEAR_OPS or not has_constant_parameters(node):
        return None
    weight = get_array(node.inputs[1])
    has_classes_first = node.op_type == "Conv" or node.attributes.get_int("transB") == 1
    weight = weight.reshape(len(weight), -1)
    if not has_classes_first:
        weight = weight.T
    bias = added_bias + get_bias(node, len(weight)).ravel()
    return LinearLayer(node, np.ascontiguousarray(weight), np.broadcast_to(bias, len(weight)).copy())


def find_producer_before_reshaping(value: ir.Value, skipped_ops: tuple[str, ...] = _RESHAPING_OPS) -> ir.Node | None:
    """Return the last node before `value` that is not one of `skipped_ops`, or None if there is none."""
    node = value.producer()
    while node is not None and node.op_type in skipped_ops:
        node = get_input(node, 0).producer()
    return node


def _find_activation(value: ir.Value) -> ir.Node | None:
    node = find_producer_before_reshaping(value, _RESHAPING_OPS + _ROUNDING_OPS)
    return node if node is not None and node.op_type in _ACTIVATION_BY_OP else None
