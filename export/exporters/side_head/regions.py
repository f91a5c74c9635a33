"""The nodes that find each prototype's region and its bounding box. `sdk.methods.side.maps` defines a region."""

import numpy as np
import onnx_ir as ir

from export.exporters.side_head.pooling import add_cell_sum
from export.graph.builder import GraphBuilder
from sdk.methods.side.maps import MIN_RELATIVE_CELL_VALUE, compute_cell_edges
from sdk.models.card import SideCard


def add_boxes(builder: GraphBuilder, supporting_parts: ir.Value, side: SideCard) -> ir.Value:
    """Add the boxes [batch, prototypes, 4] of the maps `supporting_parts` [batch, cells, prototypes].

    A box is (x0, y0, x1, y1) as fractions of the input's width and height. It is (1, 1, 0, 0) for a map of zeros.
    """
    add_node = builder.add_node
    height, width = side.grid
    cell_count = height * width
    active_counts = add_cell_sum(builder, _add_step(builder, supporting_parts, builder.add_constant(0)), cell_count)
    scaled_totals = add_cell_sum(builder, supporting_parts, cell_count, MIN_RELATIVE_CELL_VALUE)
    limits = add_node("Div", scaled_totals, add_node("Max", active_counts, builder.add_constant(1)))
    region = _add_step(builder, supporting_parts, limits)

    # One product counts the region's cells in every column and every row.
    rows, columns = np.divmod(np.arange(cell_count), width)
    line_membership = np.concatenate([np.eye(width)[:, columns], np.eye(height)[:, rows]])
    is_line_used = add_node(
        "Min", add_node("MatMul", builder.add_constant(line_membership), region), builder.add_constant(1)
    )

    # Each coordinate is a maximum over the used lines: of 1 − start for x0 and y0, and of the end for x1 and y1.
    x_edges = compute_cell_edges(width, side.offset[0])
    y_edges = compute_cell_edges(height, side.offset[1])
    extents = np.zeros((4, width + height, 1))
    extents[[0, 2], :width, 0] = 1 - x_edges[:-1], x_edges[1:]
    extents[[1, 3], width:, 0] = 1 - y_edges[:-1], y_edges[1:]
    candidates = add_node(
        "Mul", add_node("Unsqueeze", is_line_used, builder.add_indices(1)), builder.add_constant(extents)
    )
    maxima = add_node(
        "Transpose", add_node("ReduceMax", candidates, builder.add_indices(2), keepdims=0), perm=[0, 2, 1]
    )
    return add_node(
        "Add", add_node("Mul", maxima, builder.add_constant([-1, -1, 1, 1])), builder.add_constant([1, 1, 0, 0])
    )


def _add_step(builder: GraphBuilder, values: ir.Value, limits: ir.Value) -> ir.Value:
    """Add 1 where `values` exceeds `limits`, and 0 elsewhere."""
    return builder.add_node("Cast", builder.add_node("Greater", values, limits), to=ir.DataType.FLOAT)
