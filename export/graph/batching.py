"""Rewrites that let a graph which was traced at one batch size take any batch size."""

import numpy as np
import onnx_ir as ir

from export.graph.builder import GraphBuilder, get_array, get_dimensions, get_input, is_constant, set_tensor_type

_INT64_MAX = np.iinfo(np.int64).max


def make_batch_dynamic(builder: GraphBuilder) -> None:
    """Replace the batch size in constant shapes and in class tokens by that of the input.

    These are the usual places in which a trace fixes it. There are others, so the caller must check the result.
    """
    builder.graph.sort()
    batch_size = get_dimensions(builder.graph.inputs[0])[0]
    batched_values = {builder.graph.inputs[0]}  # The tensors that depend on the input.
    for node in list(builder.graph):
        if batched_values.isdisjoint(node.inputs):
            continue
        batched_values.update(node.outputs)
        if node.op_type == "Reshape" and is_constant(node.inputs[1]):
            shape = get_array(node.inputs[1])
            if shape.size and shape[0] == batch_size:
                node.replace_input_with(1, builder.add_indices(0, *shape[1:]))
                node.attributes.clear()  # With `allowzero`, 0 would be a literal size.
        elif node.op_type == "Concat" and node.attributes.get_int("axis", 0) > 0:
            _broadcast_constant_inputs(builder, node, batched_values)


def repeat_input(builder: GraphBuilder, batch_size: int) -> None:
    """Make a graph that requires `batch_size` images take one image, which fills the batch."""
    network_input = builder.graph.inputs[0]
    uses = list(network_input.uses())
    repeated = builder.add_node("Expand", network_input, builder.add_indices(batch_size, 1, 1, 1))
    for node, index in uses:
        node.replace_input_with(index, repeated)
    rows = builder.add_node("Reshape", builder.graph.outputs[0], builder.add_indices(batch_size, -1))
    first_row = builder.add_node("Gather", rows, builder.add_indices(0), axis=0)
    first_row.type = builder.graph.outputs[0].type
    builder.set_outputs(first_row)


def loop_over_batch(builder: GraphBuilder) -> None:
    """Move a graph that is correct only for one image into a `Loop` over the batch. TensorRT-RTX has no `Scan`."""
    builder.prune_and_sort()
    graph = builder.graph
    images = graph.inputs[0]
    nodes = list(graph)
    first_node, *other_consumers = images.consumers()
    if first_node.op_type == "Cast" and not other_consumers:  # TensorRT accepts uint8 only as the input of a Cast.
        nodes.remove(first_node)
        dtype = ir.DataType(first_node.attributes.get_int("to", 0))
        images = first_node.outputs[0]
        images.type = ir.TensorType(dtype)

    index = set_tensor_type(ir.Value(name=builder.create_unique_name("image_index")), np.int64, ())
    condition = set_tensor_type(ir.Value(name=builder.create_unique_name("condition")), np.bool_, ())
    next_condition = set_tensor_type(builder.add_node("Identity", condition), np.bool_, ())
    uses = list(images.uses())
    image = builder.add_node("Gather", images, index, axis=0)
    batch = builder.add_node("Unsqueeze", image, builder.add_indices(0))
    for consumer, input_index in uses:
        consumer.replace_input_with(input_index, batch)
    outputs = list(graph.outputs)
    rows = [builder.add_node("Squeeze", output, builder.add_indices(0)) for output in outputs]
    stacked_outputs = [ir.Value(name=output.name, type=output.type, shape=output.shape) for output in outputs]
    builder.set_outputs()
    for output, row in zip(outputs, rows, strict=True):
        output.name = builder.create_unique_name(str(output.name))
        row.type = output.type

    first_nodes = [value.producer() for value in (next_condition, image, batch)]
    body_nodes = [*first_nodes, *nodes, *(row.producer() for row in rows)]
    body = ir.Graph([index, condition], [], nodes=[], name="single_image")
    for node in filter(None, body_nodes):
        graph.remove(node)
        body.append(node)
    body.outputs.extend([next_condition, *rows])
    batch_size = builder.add_node("Gather", builder.add_node("Shape", images), builder.add_constant(0, np.int64))
    loop_inputs = [batch_size, builder.add_constant(True, np.bool_)]
    graph.append(ir.node("Loop", loop_inputs, {"body": body}, outputs=stacked_outputs))
    builder.set_outputs(*stacked_outputs)


def _broadcast_constant_inputs(builder: GraphBuilder, concat: ir.Node, batched_values: set[ir.Value]) -> None:
    """Expand each input of `concat` that does not depend on the image to the batch size of the other inputs."""
    constant_indices = [index for index, value in enumerate(concat.inputs) if value not in batched_values]
    if not constant_indices:
        return
    axis = concat.attributes.get_int("axis", 0)
    shape = builder.add_node("Shape", next(value for value in concat.inputs if value and value in batched_values))
    leading = builder.add_node("Slice", shape, builder.add_indices(0), builder.add_indices(axis))
    trailing = builder.add_node("Slice", shape, builder.add_indices(axis + 1), builder.add_indices(_INT64_MAX))
    broadcast_shape = builder.add_node("Concat", leading, builder.add_indices(1), trailing, axis=0)
    for index in constant_indices:
        first_item = builder.add_node("Gather", get_input(concat, index), builder.add_indices(0), axis=0)
        concat.replace_input_with(index, builder.add_node("Expand", first_item, broadcast_shape))
