"""Cross-layer equalization of the channels of tensors that share one int8 scale.

ReLU, max pooling and addition commute with a positive factor on each channel. Where only those lie between
convolutions, channel c can be divided by s_c in the convolutions that produce it and multiplied by s_c in those that
consume it, and the network computes the same function. s_c = √(activation magnitude / weight magnitude) splits the
loss of resolution between activations and weights.
"""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from export.graph.builder import GraphBuilder, get_array, get_producer, has_constant_parameters
from export.quantization.ranges import TensorRange

_COMMUTING_OPS = {"Relu", "MaxPool", "Add"}
# A channel that is almost inactive in calibration may be active on other images, so its amplification is bounded.
_MIN_RELATIVE_MAGNITUDE = 0.02
_EPSILON = 1e-12


def equalize_channels(builder: GraphBuilder, ranges: dict[ir.Value, TensorRange]) -> None:
    """Rescale the graph's convolution weights without changing its function, and update `ranges` to match."""
    for group in _find_scale_groups(builder.graph):
        _equalize_group(builder, group, ranges)


def _equalize_group(builder: GraphBuilder, group: list[ir.Value], ranges: dict[ir.Value, TensorRange]) -> None:
    if any(value.is_graph_output() or value.producer() is None for value in group):
        return
    all_consumers = [node for value in group for node in value.consumers()]
    if any(node.graph is not builder.graph for node in all_consumers):
        return  # The factors are not propagated into branches and loop bodies.
    producers = [node for node in map(get_producer, group) if node.op_type not in _COMMUTING_OPS]
    consumers = [node for node in all_consumers if node.op_type not in _COMMUTING_OPS]
    measured_values = [value for value in group if value in ranges]
    if not (consumers and measured_values and all(map(_is_dense_convolution, producers + consumers))):
        return
    if len({len(get_array(node.inputs[1])) for node in producers}) > 1:
        return  # An addition broadcasts over the channels.

    factors = _compute_factors([ranges[value] for value in measured_values], consumers)
    for node in producers:
        node.replace_input_with(1, builder.add_constant(get_array(node.inputs[1]) / factors[:, None, None, None]))
        if len(node.inputs) > 2:
            node.replace_input_with(2, builder.add_constant(get_array(node.inputs[2]) / factors))
    for node in consumers:
        node.replace_input_with(1, builder.add_constant(get_array(node.inputs[1]) * factors[:, None, None]))
    for value in measured_values:
        ranges[value] = ranges[value].divide_channels(factors)


def _compute_factors(ranges: list[TensorRange], consumers: list[ir.Node]) -> NDArray:
    activation_magnitudes = np.max([item.max_magnitude for item in ranges], axis=0)
    weight_magnitudes = np.max([_compute_input_magnitudes(get_array(node.inputs[1])) for node in consumers], axis=0)
    min_activation = activation_magnitudes.max() * _MIN_RELATIVE_MAGNITUDE + _EPSILON
    return np.sqrt(activation_magnitudes.clip(min_activation) / weight_magnitudes.clip(_MIN_RELATIVE_MAGNITUDE))


def _find_scale_groups(graph: ir.Graph) -> list[list[ir.Value]]:
    """Return the groups of tensors that must take the same factors, in a deterministic order."""
    group_by_value = {node.outputs[0]: frozenset(node.outputs) for node in graph if node.op_type == "Conv"}
    for node in graph:
        if node.op_type in _COMMUTING_OPS:
            values = [value for value in (*node.inputs, node.outputs[0]) if value is not None]
            merged = frozenset(member for value in values for member in group_by_value.get(value, {value}))
            group_by_value.update(dict.fromkeys(merged, merged))
    groups = [sorted(group, key=lambda value: str(value.name)) for group in set(group_by_value.values())]
    return sorted(groups, key=lambda group: str(group[0].name))


def _is_dense_convolution(node: ir.Node) -> bool:
    if node.op_type != "Conv" or not has_constant_parameters(node):
        return False
    return get_array(node.inputs[1]).ndim == 4 and node.attributes.get_int("group", 1) == 1


def _compute_input_magnitudes(weight: NDArray) -> NDArray:
    """Return each input channel's largest weight, relative to the largest weight of the same filter."""
    kernel_magnitudes = np.abs(weight).max(axis=(2, 3))
    return (kernel_magnitudes / kernel_magnitudes.max(axis=1, keepdims=True).clip(_EPSILON)).max(axis=0)
