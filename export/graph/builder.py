"""A thin layer over `onnx_ir` for adding nodes and constants to a model."""

import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass

_GRAPH_NAME = "sidelight"
_MIN_IR_VERSION = 8


class GraphBuilder:
    """An editable copy of an ONNX model, in which every constant tensor of the main graph is an initializer.

    Nodes may be added in any order. The weights are released with the builder, so keep it while using its values.

    Args:
        model: The model to copy. It is not modified.

    Attributes:
        graph: The main graph, which rewrites edit through the `onnx_ir` API.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        source = ir.serde.deserialize_model(model)
        required_version = onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
        self.graph = source.graph
        self.graph.name = _GRAPH_NAME
        self._model = ir.Model(
            self.graph, ir_version=max(_MIN_IR_VERSION, required_version), functions=list(source.functions.values())
        )
        self._normalize_constants()
        self._used_names = {value.name for value in _iterate_values(self.graph)}
        # The IR has reference cycles, which would keep a large model's weights until the next full collection.
        weakref.finalize(self, _release_weights, self.graph)

    def create_unique_name(self, prefix: str) -> str:
        """Return a tensor name that starts with `prefix` and is not in use."""
        name = prefix
        while name in self._used_names:
            name = f"{name}_{len(self._used_names)}"
        self._used_names.add(name)
        return name

    def reserve_name(self, name: str) -> str:
        """Return `name`, which the model file's format requires, after renaming any tensor that has it."""
        for value in list(_iterate_values(self.graph)):
            if value.name == name:
                value.name = self.create_unique_name(name)
        self._used_names.add(name)
        return name

    def find_value(self, name: str) -> ir.Value:
        """Return the tensor called `name`."""
        return ir.convenience.create_value_mapping(self.graph)[name]

    def add_constant(self, values: ArrayLike, dtype: DTypeLike = np.float32, name: str | None = None) -> ir.Value:
        """Add an initializer that holds `values` as `dtype`, under a reserved `name` or a generated one."""
        return self._add_initializer(name or self.create_unique_name("constant"), ir.Tensor(np.asarray(values, dtype)))

    def add_indices(self, *indices: int) -> ir.Value:
        """Add an int64 vector, such as a shape or a list of axes."""
        return self.add_constant(indices, np.int64)

    def add_node(
        self, op_type: str, *inputs: ir.Value, output_name: str | None = None, **attributes: int | float | Sequence[int]
    ) -> ir.Value:
        """Add a node with one output, and return that output.

        Args:
            op_type: An operator of the default ONNX domain.
            *inputs: The node's inputs.
            output_name: A name from `reserve_name`. By default a name is generated.
            **attributes: The operator's attributes.
        """
        output = ir.Value(name=output_name or self.create_unique_name(op_type.lower()))
        self.graph.append(ir.node(op_type, inputs, attributes, outputs=[output]))
        return output

    def set_outputs(self, *outputs: ir.Value) -> None:
        """Replace the graph's outputs. Each needs a type: see `set_tensor_type`."""
        self.graph.outputs.clear()
        self.graph.outputs.extend(outputs)

    def set_doc_string(self, text: str) -> None:
        """Set the doc string of the serialized model."""
        self._model.doc_string = text

    def prune_and_sort(self) -> None:
        """Sort the nodes topologically, and remove the nodes and initializers that no output depends on."""
        self.graph.sort()
        RemoveUnusedNodesPass()(self._model)

    def to_proto(self) -> onnx.ModelProto:
        """Prune and sort the graph, number its nodes, and return it with no metadata or intermediate shapes."""
        self.prune_and_sort()
        for index, node in enumerate(self.graph):
            node.name = f"{node.op_type}_{index}"
        # PyTorch's exporter stores stack traces in the metadata, with the user's paths and source lines.
        ClearMetadataAndDocStringPass()(self._model)
        for graph in (self.graph, *(function.graph for function in self._model.functions.values())):
            for value in _iterate_values(graph):
                value.metadata_props.clear()
                value.doc_string = None
        model = ir.serde.serialize_model(self._model)
        model.graph.ClearField("value_info")  # Rewrites invalidate recorded shapes and types.
        return model

    def _add_initializer(self, name: str | None, tensor: ir.TensorProtocol) -> ir.Value:
        shape = ir.Shape(tensor.shape.numpy())
        value = ir.Value(name=name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=shape)
        self.graph.register_initializer(value)
        return value

    def _normalize_constants(self) -> None:
        """Turn `Constant` nodes and aliases of initializers into initializers, and unlist initializers as inputs."""
        for value in self.graph.initializers.values():
            value.const_value = _copy_tensor(value.const_value)
            if value.is_graph_input():
                self.graph.inputs.remove(value)
        for node in list(self.graph):
            if node.op_type == "Constant" and "value" in node.attributes:
                tensor = _copy_tensor(node.attributes["value"].as_tensor())
            elif node.op_type == "Identity" and is_constant(node.inputs[0]):
                tensor = _copy_tensor(get_input(node, 0).const_value)
            else:
                continue
            initializer = self._add_initializer(node.outputs[0].name, tensor)
            node.outputs[0].replace_all_uses_with(initializer, replace_graph_outputs=True)
            self.graph.remove(node, safe=True)


def set_tensor_type(value: ir.Value, dtype: DTypeLike, shape: Sequence[int | str] | None) -> ir.Value:
    """Set the dtype and the shape (None if unknown) of a graph input or output, and return it."""
    value.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
    value.shape = None if shape is None else ir.Shape(shape)
    return value


def get_dimensions(value: ir.Value) -> list[int]:
    """Return a tensor's shape, with 0 for each dimension that is not fixed."""
    return [max(dimension, 0) if isinstance(dimension, int) else 0 for dimension in value.shape or ()]


def get_input(node: ir.Node, index: int) -> ir.Value:
    """Return a required input of `node`."""
    value = node.inputs[index]
    assert value is not None, f"{node.op_type} has no input {index}"
    return value


def get_producer(value: ir.Value | None) -> ir.Node:
    """Return the node that computes `value`, which must not be an input or an initializer."""
    node = None if value is None else value.producer()
    assert node is not None, f"no node computes {value}"
    return node


def is_constant(value: ir.Value | None) -> bool:
    """Return whether `value` is an initializer."""
    return value is not None and value.const_value is not None


def has_constant_parameters(node: ir.Node) -> bool:
    """Return whether every input of `node` after the first, such as its weight and bias, is an initializer."""
    return all(is_constant(value) for value in node.inputs[1:])


def get_array(value: ir.Value | None) -> NDArray:
    """Return the contents of an initializer. The array may be shared, so do not modify it."""
    assert value is not None and value.const_value is not None, f"{value} is not an initializer"
    return value.const_value.numpy()


def get_bias(node: ir.Node, channel_count: int) -> NDArray:
    """Return the constant bias of a `Conv` or `Gemm` node, or `channel_count` zeros if it has none."""
    return get_array(node.inputs[2]) if len(node.inputs) > 2 else np.zeros(channel_count, np.float32)


def set_inputs(node: ir.Node, *inputs: ir.Value) -> None:
    """Replace all inputs of `node`."""
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def _iterate_values(main_graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield each tensor of `main_graph` and of its branches and loop bodies."""
    for graph in (main_graph, *main_graph.subgraphs()):
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def _copy_tensor(tensor: ir.TensorProtocol | None) -> ir.TensorProtocol:
    """Return an array-backed tensor, because a view of a protobuf message keeps the whole message in memory."""
    assert tensor is not None
    if tensor.dtype == ir.DataType.STRING:
        return ir.StringTensor(tensor.numpy(), shape=ir.Shape(tensor.shape.numpy()))
    return ir.Tensor(tensor.numpy(), tensor.dtype)


def _release_weights(graph: ir.Graph) -> None:
    for value in graph.initializers.values():
        value.const_value = None
