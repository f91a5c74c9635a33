"""The arithmetic of x86's `vpmaddubsw`, which adds two products of a uint8 and an int8 in a saturating int16."""

import numpy as np
import onnx


def compute_max_pair_sum(model):
    """Return an upper bound on the magnitude of that sum, over all activations and all int8 weight matrices."""
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer]
    weights = [array.astype(int) for array in arrays if array.dtype == np.int8 and array.ndim > 1]
    return 2 * 255 * max((np.abs(weight).max() for weight in weights), default=0)
