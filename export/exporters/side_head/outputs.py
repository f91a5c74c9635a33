"""The outputs of a SIDE model file, which docs/formats.md lists. Each has a batch axis."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from export.exporters.side_head.novelty import add_novelty
from export.exporters.side_head.pooling import add_pooling
from export.exporters.side_head.regions import add_boxes
from export.graph.builder import GraphBuilder, set_tensor_type
from sdk.methods.side.records import STATUSES, Status
from sdk.models.card import SideCard

_MAX_TOP_CLASS_COUNT = 3  # More activated classes than this are rare, and cost `Explainer` a second pass.


def add_side_head(
    builder: GraphBuilder,
    side: SideCard,
    head: Mapping[str, NDArray],
    detector: Mapping[str, NDArray] | None,
    quantize_expansion: bool,
) -> None:
    """Append the SIDE head to a backbone, and make its results the graph's outputs.

    Args:
        builder: A graph whose output is float32 features [batch, grid height, grid width, channels].
        side: The head's card.
        head: The head's folded state dict.
        detector: The novelty detector's state dict, or None for a model that has none.
        quantize_expansion: Whether the expansion matrix is int8. Everything else is fp32.
    """
    add_node = builder.add_node
    outputs = []

    def add_output(name: str, value: ir.Value, shape: Sequence[int], dtype: DTypeLike = np.float32) -> None:
        converted = add_node("Cast", value, to=ir.DataType.from_numpy(np.dtype(dtype)))
        output = add_node("Reshape", converted, builder.add_indices(0, *shape), output_name=builder.reserve_name(name))
        outputs.append(set_tensor_type(output, dtype, ("batch", *shape)))

    pooled = add_pooling(builder, head, side.grid[0] * side.grid[1], quantize_expansion)
    activations = add_node("Reshape", pooled.activations, builder.add_indices(0, side.prototypes))
    maps = add_node("Transpose", pooled.parts, perm=[0, 2, 1])
    boxes = add_boxes(builder, pooled.supporting_parts, side)
    # The sheet is sparse: each class gathers its few prototypes, padded with weights of 0.
    prototype_table, weight_table = _pad_sheet(side)
    gather_table = builder.add_constant(prototype_table.clip(0), np.int64)
    contributions = add_node(
        "Mul", add_node("Gather", activations, gather_table, axis=1), builder.add_constant(weight_table)
    )
    totals = add_node("ReduceSum", contributions, builder.add_indices(2), keepdims=0)
    logits = add_node("Add", totals, builder.add_constant(side.bias))
    top_count = min(_MAX_TOP_CLASS_COUNT, len(side.sheet))
    top_logits, top_classes = _add_top_k(builder, logits, top_count)

    add_output("logits", logits, [len(side.sheet)])
    add_output("prototypes", activations, [side.prototypes])
    if pooled.extrema:
        add_output("peaks", pooled.extrema[0], [2, side.prototypes])
        add_output("places", pooled.extrema[1], [2, side.prototypes], np.int32)
    add_output("boxes", boxes, [side.prototypes, 4])
    add_output("maps", maps, [side.prototypes, *side.grid])
    if side.label_thresholds is None:
        status = _add_status(builder, top_logits, side)
    else:
        status = _add_multi_label_status(builder, logits, np.array(side.label_thresholds))
    if detector:
        novelty = add_novelty(builder, pooled, _add_column(builder, top_classes, 0), detector)
        add_output("novelty", novelty, [1])
        is_unknown = add_node("Greater", novelty, builder.add_constant(detector["limit"]))
        status = add_node("Where", is_unknown, _add_status_code(builder, "unknown"), status)
    add_output("status", status, [1], np.int32)

    slots = [top_count, prototype_table.shape[1]]
    class_keys = add_node("Unsqueeze", top_classes, builder.add_indices(2))
    prototype_keys = add_node(
        "Gather", builder.add_constant(prototype_table.clip(0)[..., None], np.int64), top_classes, axis=0
    )
    add_output("top_classes", top_classes, [top_count], np.int32)
    add_output("top_scores", add_node("Sigmoid", top_logits), [top_count])
    add_output(
        "top_prototypes",
        add_node("Gather", builder.add_constant(prototype_table, np.int32), top_classes, axis=0),
        slots,
        np.int32,
    )
    add_output("top_contributions", add_node("GatherND", contributions, class_keys, batch_dims=1), slots)
    add_output("top_boxes", add_node("GatherND", boxes, prototype_keys, batch_dims=1), [*slots, 4])
    add_output("top_maps", add_node("GatherND", maps, prototype_keys, batch_dims=1), [*slots, *side.grid])
    builder.set_outputs(*outputs)


def _pad_sheet(side: SideCard) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return each class's prototypes and weights in the card's order, as [classes, slots]. Padding is prototype -1."""
    shape = (len(side.sheet), max(map(len, side.sheet)))
    prototypes = np.full(shape, -1, np.int64)
    weights = np.zeros(shape, np.float32)
    for class_index, pairs in enumerate(side.sheet):
        prototypes[class_index, : len(pairs)], weights[class_index, : len(pairs)] = zip(*pairs, strict=True)
    return prototypes, weights


def _add_top_k(builder: GraphBuilder, logits: ir.Value, count: int) -> tuple[ir.Value, ir.Value]:
    values = ir.Value(name=builder.create_unique_name("top_values"))
    indices = ir.Value(name=builder.create_unique_name("top_indices"))
    builder.graph.append(ir.node("TopK", [logits, builder.add_indices(count)], {"axis": 1}, outputs=[values, indices]))
    return values, indices


def _add_status(builder: GraphBuilder, top_logits: ir.Value, side: SideCard) -> ir.Value:
    """Add the status [batch, 1] of a familiar image, from its two largest logits."""
    add_node = builder.add_node
    first = _add_column(builder, top_logits, 0)
    second = _add_column(builder, top_logits, 1)
    min_logit = builder.add_constant(math.log(side.threshold / (1 - side.threshold)))
    has_rival = add_node("Greater", second, min_logit)
    if side.margin is not None:
        is_close = add_node("LessOrEqual", add_node("Sub", first, second), builder.add_constant(side.margin))
        has_rival = add_node("And", has_rival, is_close)
    activated_status = add_node(
        "Where", has_rival, _add_status_code(builder, "several"), _add_status_code(builder, "decided")
    )
    return add_node("Where", add_node("Greater", first, min_logit), activated_status, _add_status_code(builder, "none"))


def _add_multi_label_status(builder: GraphBuilder, logits: ir.Value, thresholds: NDArray) -> ir.Value:
    """Add the status [batch, 1] of a familiar image: "decided" if any label exceeds its threshold, or else "none"."""
    add_node = builder.add_node
    excesses = add_node("Sub", logits, builder.add_constant(np.log(thresholds / (1 - thresholds))))
    has_label = add_node("Greater", _add_top_k(builder, excesses, 1)[0], builder.add_constant(0))
    return add_node("Where", has_label, _add_status_code(builder, "decided"), _add_status_code(builder, "none"))


def _add_status_code(builder: GraphBuilder, status: Status) -> ir.Value:
    return builder.add_constant(STATUSES.index(status), np.int32)


def _add_column(builder: GraphBuilder, values: ir.Value, index: int) -> ir.Value:
    return builder.add_node("Gather", values, builder.add_indices(index), axis=1)
