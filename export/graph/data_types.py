"""Rewrites that give an external graph float32 tensors and a float32 input."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from export.graph.builder import GraphBuilder, get_dimensions, set_tensor_type


def convert_to_fp32(builder: GraphBuilder, dtypes: Collection[ir.DataType]) -> None:
    """Replace each of the floating-point `dtypes` by float32, in all weights, attributes and tensor types."""
    for graph in (builder.graph, *builder.graph.subgraphs()):
        node_outputs = [value for node in graph for value in node.outputs]
        for value in (*graph.inputs, *graph.initializers.values(), *node_outputs):
            if value.const_value is not None and value.const_value.dtype in dtypes:
                value.const_value = _convert_tensor(value.const_value)
            if value.dtype in dtypes:
                value.dtype = ir.DataType.FLOAT
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype in dtypes:
                    node.attributes.add(ir.AttrTensor(name, _convert_tensor(attribute.as_tensor())))
            if node.op_type == "Cast" and node.attributes.get_int("to") in dtypes:
                node.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))


def convert_uint8_input(builder: GraphBuilder) -> None:
    """Make a graph that takes uint8 pixels take the same values, from 0 to 255, as float32."""
    pixels = builder.graph.inputs[0]
    uses = list(pixels.uses())
    set_tensor_type(pixels, np.float32, [length or "unknown" for length in get_dimensions(pixels)])
    if _is_only_cast_to_float(pixels):
        return
    integers = builder.add_node("Cast", builder.add_node("Round", pixels), to=ir.DataType.UINT8)
    for node, index in uses:
        node.replace_input_with(index, integers)


def _is_only_cast_to_float(value: ir.Value) -> bool:
    """Return whether each use of `value` is a cast to float32, possibly after a transposition."""
    return all(
        (node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT)
        or (node.op_type == "Transpose" and _is_only_cast_to_float(node.outputs[0]))
        for node in value.consumers()
    )


def _convert_tensor(tensor: ir.TensorProtocol) -> ir.Tensor:
    return ir.Tensor(tensor.numpy().astype(np.float32))
