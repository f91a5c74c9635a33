"""The nodes that compute an image's novelty."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from export.exporters.side_head.pooling import PooledHead
from export.graph.builder import GraphBuilder

# These equal the constants of `export.models.novelty`, which needs PyTorch.
_MIN_CELL_WEIGHT = 1e-6
_MIN_DISTANCE = 1e-6
_MIN_EMBEDDING_NORM = 1e-12


def add_novelty(
    builder: GraphBuilder, pooled: PooledHead, top_class: ir.Value, detector: Mapping[str, NDArray]
) -> ir.Value:
    """Add the novelty [batch, 1] of images whose predicted classes are `top_class` [batch, 1]."""
    add_node = builder.add_node
    add_constant = builder.add_constant
    centered = add_node("Sub", _add_embeddings(builder, pooled), add_constant(detector["center"]))
    leading = add_node("MatMul", centered, add_constant(detector["basis"] * detector["shrinkage"]))
    whitened = add_node("Sub", centered, add_node("MatMul", leading, add_constant(detector["basis"].T)))

    class_means = add_node("Gather", add_constant(detector["class_means"]), top_class, axis=0)
    class_distances = _add_squared_norms(builder, add_node("Sub", whitened, class_means))
    center_distances = _add_squared_norms(builder, whitened)
    denominators = add_node("Max", center_distances, add_constant(_MIN_DISTANCE))
    ratios = add_node("Div", add_node("Mul", class_distances, class_distances), denominators)
    is_above = add_node("Cast", add_node("Greater", ratios, add_constant(detector["quantiles"])), to=ir.DataType.FLOAT)
    counts = add_node("ReduceSum", is_above, builder.add_indices(2))
    novelty = add_node("Div", counts, add_constant(len(detector["quantiles"])))

    # ‖x − b‖² = ‖x‖² − 2 x · b + ‖b‖², which needs one product for all the blank images.
    blank_means = detector["blank_means"]
    blank_terms = add_node(
        "Add",
        add_node("MatMul", whitened, add_constant(-2 * blank_means.T)),
        add_constant(np.square(blank_means).sum(1)),
    )
    blank_distances = add_node("Add", center_distances, add_node("ReduceMin", blank_terms, builder.add_indices(2)))
    novelty = add_node("Where", add_node("Less", blank_distances, class_distances), add_constant(1), novelty)
    return add_node("Reshape", novelty, builder.add_indices(0, 1))


def _add_embeddings(builder: GraphBuilder, pooled: PooledHead) -> ir.Value:
    """Add the embeddings [batch, 1, channels]. The cells' normalization is folded into their weights."""
    add_node = builder.add_node
    responses = add_node("ReduceSum", pooled.squares, builder.add_indices(2))
    weights = add_node("Div", add_node("Add", responses, builder.add_constant(_MIN_CELL_WEIGHT)), pooled.sqrt_norms)
    sums = add_node("MatMul", add_node("Reshape", weights, builder.add_indices(0, 1, -1)), pooled.features)
    norms = add_node("Sqrt", _add_squared_norms(builder, sums))
    return add_node("Div", sums, add_node("Max", norms, builder.add_constant(_MIN_EMBEDDING_NORM)))


def _add_squared_norms(builder: GraphBuilder, vectors: ir.Value) -> ir.Value:
    return builder.add_node("ReduceSumSquare", vectors, builder.add_indices(2))
