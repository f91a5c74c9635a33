"""fp16 written into the graph, as strongly typed TensorRT requires."""

from collections.abc import Iterable

import numpy as np
import onnx
import onnx_ir as ir

from export.graph.builder import GraphBuilder, get_array, get_input
from export.quantization.ranges import Feed, measure_ranges
from sdk.core.dependencies import import_optional

# The margin is for images that produce larger values than the calibration images did.
_MAX_SAFE_MAGNITUDE = np.finfo(np.float16).max / 8
# These operators sum squares or exponentials internally, where no range is measured.
_FP32_OPS = (
    "LayerNormalization",
    "InstanceNormalization",
    "GroupNormalization",
    "LpNormalization",
    "Softmax",
    "ReduceMean",
    "ReduceSum",
    "ReduceL2",
    "ReduceSumSquare",
    "Pow",
    "Exp",
    "Log",
    "Sqrt",
    "Reciprocal",
)


def convert_to_fp16(model: onnx.ModelProto, feeds: Iterable[Feed]) -> onnx.ModelProto:
    """Convert an fp32 graph to fp16. Its inputs and outputs keep their types.

    Args:
        model: The fp32 graph. It is not modified.
        feeds: Calibration inputs. A node that reads or writes values near the fp16 limit on these stays in fp32.
    """
    builder = GraphBuilder(model)
    fp32_model = builder.to_proto()  # This assigns the node names that the converter's block list refers to.
    converter = import_optional("onnxruntime.transformers.float16", "cpu")
    fp16_model = converter.convert_float_to_float16(
        fp32_model,
        keep_io_types=True,
        op_block_list=[*converter.DEFAULT_OP_BLOCK_LIST, *_FP32_OPS],
        node_block_list=[node.name for node in _find_overflowing_nodes(builder, feeds)],
    )
    builder = GraphBuilder(fp16_model)
    _remove_cast_round_trips(builder.graph)
    return builder.to_proto()


def _find_overflowing_nodes(builder: GraphBuilder, feeds: Iterable[Feed]) -> list[ir.Node]:
    ranges = measure_ranges(builder, [value for node in builder.graph for value in node.outputs], feeds)
    # The negated comparison also selects NaN.
    large_values = {value for value, item in ranges.items() if not item.max_magnitude.max() < _MAX_SAFE_MAGNITUDE}
    for value in builder.graph.initializers.values():
        weight = get_array(value)
        if weight.dtype == np.float32 and np.abs(weight).max(initial=0) > _MAX_SAFE_MAGNITUDE:
            large_values.add(value)
    return [node for node in builder.graph if not large_values.isdisjoint((*node.inputs, *node.outputs))]


def _remove_cast_round_trips(graph: ir.Graph) -> None:
    """Bypass the cast to fp16 that the converter puts between two fp32 nodes, where it would overflow."""
    for node in graph:
        if _is_cast(node, ir.DataType.FLOAT):
            predecessor = get_input(node, 0).producer()
            if predecessor is not None and _is_cast(predecessor, ir.DataType.FLOAT16):
                node.replace_input_with(0, predecessor.inputs[0])


def _is_cast(node: ir.Node, dtype: ir.DataType) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == dtype
