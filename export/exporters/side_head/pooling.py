"""The nodes from a backbone's features to each prototype's activation and exact map."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from export.graph.builder import GraphBuilder
from export.quantization.int8 import add_int8_matrix

# These equal the constants of `export.models.heads`, which needs PyTorch.
_MIN_FEATURE_NORM = 1e-6
_MIN_MEAN_SQUARE = 1e-12


@dataclass(frozen=True)
class PooledHead:
    """The tensors that the other parts of the head read.

    Attributes:
        features: [batch, cells, channels], the backbone's features.
        sqrt_norms: [batch, cells, 1], by which the features are divided to give the head's cells.
        squares: [batch, cells, prototypes], the squared maps.
        activations: [batch, 1, prototypes].
        parts: [batch, cells, prototypes], each cell's part of each activation.
        supporting_parts: The same, with the sign of the activation removed and the opposing parts set to 0.
        extrema: For mxpool, the outputs `peaks` and `places`, each [batch, 2, prototypes].
    """

    features: ir.Value
    sqrt_norms: ir.Value
    squares: ir.Value
    activations: ir.Value
    parts: ir.Value
    supporting_parts: ir.Value
    extrema: tuple[ir.Value, ...] = field(default=())


def add_pooling(builder: GraphBuilder, head: Mapping[str, NDArray], cell_count: int, quantize: bool) -> PooledHead:
    """Append a head's expansion and pooling to a graph whose output is features [batch, height, width, channels].

    Args:
        builder: The graph.
        head: The folded state dict of either head.
        cell_count: The number of cells in the feature grid.
        quantize: Whether the expansion matrix is int8, which makes its product four times faster on a CPU.
    """
    add_node = builder.add_node
    channel_count = head["expansion"].shape[1]
    features = add_node("Reshape", builder.graph.outputs[0], builder.add_indices(0, cell_count, channel_count))
    norms = add_node("Sqrt", add_node("ReduceSumSquare", features, builder.add_indices(2)))
    sqrt_norms = add_node("Sqrt", add_node("Max", norms, builder.add_constant(_MIN_FEATURE_NORM)))
    matrix = head["expansion"].T * head["scale"]
    expansion = add_int8_matrix(builder, matrix) if quantize else builder.add_constant(matrix)
    # The norm commutes with the product, so it divides the smaller result.
    responses = add_node("Div", add_node("MatMul", features, expansion), sqrt_norms)
    add_head = _add_l2_pooling if "cutoff" in head else _add_mxpool
    return add_head(builder, head, features, sqrt_norms, responses, cell_count)


def add_cell_sum(builder: GraphBuilder, values: ir.Value, cell_count: int, factor: float = 1) -> ir.Value:
    """Add `factor` times the sum over the cells of `values` [batch, cells, n], as [batch, 1, n]."""
    # ONNX Runtime's reductions sum in an order that depends on the batch size, which would change the last digits.
    return builder.add_node("MatMul", builder.add_constant(np.full((1, 1, cell_count), factor)), values)


def _add_l2_pooling(
    builder: GraphBuilder,
    head: Mapping[str, NDArray],
    features: ir.Value,
    sqrt_norms: ir.Value,
    responses: ir.Value,
    cell_count: int,
) -> PooledHead:
    add_node = builder.add_node
    cutoffs = builder.add_constant(head["expansion"] @ head["centre"] + head["cutoff"])
    maps = add_node("Relu", add_node("Sub", responses, cutoffs))
    squares = add_node("Mul", maps, maps)
    mean_squares = add_cell_sum(builder, squares, cell_count, 1 / cell_count)
    roots = add_node("Sqrt", add_node("Max", mean_squares, builder.add_constant(_MIN_MEAN_SQUARE)))
    parts = add_node("Mul", squares, add_node("Div", builder.add_constant(1 / cell_count), roots))
    return PooledHead(features, sqrt_norms, squares, add_node("Div", mean_squares, roots), parts, parts)


def _add_mxpool(
    builder: GraphBuilder,
    head: Mapping[str, NDArray],
    features: ir.Value,
    sqrt_norms: ir.Value,
    responses: ir.Value,
    cell_count: int,
) -> PooledHead:
    add_node = builder.add_node
    zero = builder.add_constant(0)
    context = float(head["context"])
    center_response = head["expansion"] @ head["centre"]
    offset = add_node(
        "Sub", add_cell_sum(builder, responses, cell_count, context / cell_count), builder.add_constant(center_response)
    )
    context_parts = add_node("Mul", responses, builder.add_constant(context / cell_count))
    shared_parts = add_node("Sub", context_parts, builder.add_constant(center_response / cell_count))
    cell_indices = builder.add_constant(np.arange(cell_count)[:, None], np.int32)

    peaks = []
    places = []
    terms = []
    term_parts = []
    for direction, comparison in (("Max", "Greater"), ("Min", "Less")):
        peak = add_node("Add", add_node(f"Reduce{direction}", responses, builder.add_indices(1)), offset)
        place = add_node("Cast", add_node(f"Arg{direction}", responses, axis=1), to=ir.DataType.INT32)
        peak_parts = add_node("Where", add_node("Equal", cell_indices, place), responses, zero)
        is_counted = add_node(comparison, peak, zero)
        peaks.append(peak)
        places.append(place)
        terms.append(add_node(direction, peak, zero))
        term_parts.append(add_node("Where", is_counted, add_node("Add", shared_parts, peak_parts), zero))

    activations = add_node("Add", *terms)
    parts = add_node("Add", *term_parts)
    supporting_parts = add_node("Relu", add_node("Mul", parts, add_node("Sign", activations)))
    maps = add_node("Add", responses, offset)
    extrema = (add_node("Concat", *peaks, axis=1), add_node("Concat", *places, axis=1))
    return PooledHead(features, sqrt_norms, add_node("Mul", maps, maps), activations, parts, supporting_parts, extrema)
