"""The class activation map of a classifier that ends in global average pooling and a linear layer.

With features F [channels, cells], logit_c = bias_c + Σ_cell map_c[cell], where map_c = weight_c · F / cells.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from export.graph.builder import GraphBuilder, get_dimensions, get_input, set_tensor_type
from export.graph.external import LinearLayer, find_producer_before_reshaping
from export.graph.image_input import IMAGE_NAME
from export.graph.serialization import serialize_graph
from sdk.models.card import CLASS_MAP_OUTPUT_NAMES, FEATURES_NAME
from sdk.models.classifier import generate_probe_images

_POOLING_OPS = ("GlobalAveragePool", "AveragePool", "ReduceMean")
_LOGIT_TOLERANCE = 1e-3  # A fraction of the largest absolute logit, without its bias.


class _FeatureLayout(NamedTuple):
    is_channels_last: bool
    grid: tuple[int, int]


def add_class_map(builder: GraphBuilder, layer: LinearLayer) -> None:
    """Add the outputs of the "cam" method, if the maps of the probe images sum to their logits.

    The outputs are the top class's map [batch, grid_height, grid_width], its bias [batch, 1], and the features
    [batch, channels, cells], from which the map of any other class is computed. No existing node changes.

    Args:
        builder: An fp32 graph from `image` to `logits`.
        layer: The linear layer that computes the logits.
    """
    pooling = find_producer_before_reshaping(get_input(layer.node, 0))
    if pooling is None or pooling.op_type not in _POOLING_OPS:
        return
    pooling_input = get_input(pooling, 0)
    layout = _probe_layout(builder, pooling_input, layer)
    if layout is None:
        return
    map_name, bias_name, features_name = map(builder.reserve_name, (*CLASS_MAP_OUTPUT_NAMES, FEATURES_NAME))
    channel_count = layer.weight.shape[1]
    cell_count = math.prod(layout.grid)
    if layout.is_channels_last:
        cells = builder.add_node("Reshape", pooling_input, builder.add_indices(-1, cell_count, channel_count))
        features = builder.add_node("Transpose", cells, perm=[0, 2, 1], output_name=features_name)
    else:
        shape = builder.add_indices(-1, channel_count, cell_count)
        features = builder.add_node("Reshape", pooling_input, shape, output_name=features_name)

    logits = builder.graph.outputs[0]
    top_indices = builder.add_node("ArgMax", logits, axis=1)
    can_share_weight = layer.node.op_type == "Gemm" and layer.node.attributes.get_int("transB") == 1
    weight = get_input(layer.node, 1) if can_share_weight else builder.add_constant(layer.weight)
    top_weights = builder.add_node("Gather", weight, top_indices, axis=0)
    scaled_weights = builder.add_node("Mul", top_weights, builder.add_constant(1 / cell_count))
    flat_map = builder.add_node("MatMul", scaled_weights, features)
    class_map = builder.add_node("Reshape", flat_map, builder.add_indices(-1, *layout.grid), output_name=map_name)
    bias = builder.add_node("Gather", builder.add_constant(layer.bias), top_indices, axis=0, output_name=bias_name)
    builder.set_outputs(
        logits,
        set_tensor_type(class_map, np.float32, ("batch", *layout.grid)),
        set_tensor_type(bias, np.float32, ("batch", 1)),
        set_tensor_type(features, np.float32, ("batch", channel_count, cell_count)),
    )


def _probe_layout(builder: GraphBuilder, pooling_input: ir.Value, layer: LinearLayer) -> _FeatureLayout | None:
    """Return the layout in which averaging `pooling_input` and applying `layer` gives the logits, if there is one."""
    _, height, width, _ = get_dimensions(builder.graph.inputs[0])
    builder.graph.outputs.append(set_tensor_type(pooling_input, np.float32, None))
    session = serialize_graph(builder).create_session()
    builder.graph.outputs.pop()
    runs = [session.run(None, {IMAGE_NAME: image[None]}) for image in generate_probe_images((height, width))]
    expected = np.concatenate([logits for logits, _ in runs]) - layer.bias
    features = np.concatenate([values for _, values in runs])
    if len(features) != len(expected):
        return None

    for is_channels_last in (False, True):
        channels_first = np.moveaxis(features, -1, 1) if is_channels_last else features
        grid = _find_grid(channels_first.shape[2:], aspect_ratio=height / width)
        if grid and _reproduces_logits(channels_first, layer.weight, expected):
            return _FeatureLayout(is_channels_last, grid)
    return None


def _reproduces_logits(features: NDArray, weight: NDArray, expected: NDArray) -> bool:
    if features.shape[1] != weight.shape[1]:
        return False
    actual = features.reshape(*features.shape[:2], -1).mean(axis=2) @ weight.T
    return np.allclose(actual, expected, rtol=0, atol=_LOGIT_TOLERANCE * np.abs(expected).max())


def _find_grid(spatial_shape: tuple[int, ...], aspect_ratio: float) -> tuple[int, int] | None:
    """Return the height and width of a map, or of a sequence of tokens that tile the image with square patches."""
    lengths = [length for length in spatial_shape if length > 1]
    if len(lengths) == 2:
        return lengths[0], lengths[1]
    if len(lengths) != 1:
        return None
    grid_height = round(math.sqrt(lengths[0] * aspect_ratio))
    grid_width = round(math.sqrt(lengths[0] / aspect_ratio))
    is_tiling = grid_height * grid_width == lengths[0] and math.isclose(grid_height, grid_width * aspect_ratio)
    return (grid_height, grid_width) if is_tiling else None
