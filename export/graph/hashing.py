"""The hash of a graph, from which an exported classifier's fingerprint is computed."""

import hashlib
from collections.abc import Iterator

import onnx_ir as ir

from export.graph.builder import GraphBuilder
from export.graph.serialization import SerializedGraph, serialize_graph

_HASH_LENGTH = 32


def serialize_and_hash(builder: GraphBuilder) -> tuple[SerializedGraph, str]:
    """Serialize a graph with its nodes in depth-first order, and hash the result.

    Runs are resumed by fingerprint, so the same classifier should keep its hash between releases. The hash depends on
    the node order, on the names that `GraphBuilder` generates, and on the order in which constants are added.

    Returns:
        The serialized model and its hash in hexadecimal digits.
    """
    builder.graph.extend(_sort_depth_first(builder.graph))  # This moves the nodes, and later sorts are stable.
    graph = serialize_graph(builder)
    digest = hashlib.sha256(graph.model)
    digest.update(graph.weights)
    return graph, digest.hexdigest()[:_HASH_LENGTH]


def _sort_depth_first(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes in post-order from the outputs. A deep network would exceed the recursion limit."""
    ordered_nodes = []
    visited = set()
    stack = [(value.producer(), False) for value in reversed(graph.outputs)]
    while stack:
        node, is_expanded = stack.pop()
        if node is None or node.graph is not graph:
            continue
        if is_expanded:
            ordered_nodes.append(node)
        elif node not in visited:
            visited.add(node)
            stack.append((node, True))
            stack.extend((predecessor, False) for predecessor in reversed(list(_iterate_predecessors(node))))
    return ordered_nodes


def _iterate_predecessors(node: ir.Node) -> Iterator[ir.Node]:
    """Yield the producers of the tensors that `node` reads, including those read in its subgraphs."""
    yield from node.predecessors()
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for child in attribute.as_graph():
                yield from _iterate_predecessors(child)
