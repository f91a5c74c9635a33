"""Selects an input size from the sizes of the training images."""

import math

import numpy as np

from export.data.labeled_images import LabeledImages
from export.data.sampling import subsample_indices
from export.models.backbones import MIN_GRID_EDGE_LENGTH, Backbone
from sdk.imaging.decoding import read_image

_SAMPLE_COUNT = 64
_MAX_UPSCALING = 2  # a larger input adds cost and no detail
_MIN_EDGE_LENGTH = 112
_MAX_REDUCED_FRACTION = 0.75  # of the default edge length; a slight reduction saves too little, or needs dilation
_MAX_CELL_EDGE_LENGTH = _MIN_EDGE_LENGTH // MIN_GRID_EDGE_LENGTH


def select_input_size(images: LabeledImages, backbone: Backbone) -> tuple[int, int]:
    """Return the backbone's own input size, or a smaller one if the images are small.

    Args:
        images: The data set. A sample of its training images is decoded.
        backbone: The backbone at its default size.

    Returns:
        The height and width. A reduced edge is twice the images' median edge and at least 112, in whole cells.
    """
    indices = subsample_indices(images.train_indices, _SAMPLE_COUNT)
    image_sizes = [
        read_image(images.get_image(index), bit_depth=images.bit_depth).size[::-1] for index in indices.tolist()
    ]
    height, width = (
        _select_edge_length(*axis)
        for axis in zip(np.median(image_sizes, axis=0), backbone.spec.size, backbone.grid, strict=True)
    )
    return height, width


def _select_edge_length(image_edge_length: float, default_edge_length: int, cell_count: int) -> int:
    stride = round(default_edge_length / cell_count)
    # At a smaller size, a stride of 32 is dilated to 16.
    cell_edge_length = stride // 2 if stride >= 2 * _MAX_CELL_EDGE_LENGTH else stride
    edge_length = max(_MIN_EDGE_LENGTH, _MAX_UPSCALING * image_edge_length)
    edge_length = cell_edge_length * math.ceil(edge_length / cell_edge_length)
    is_much_smaller = edge_length <= _MAX_REDUCED_FRACTION * default_edge_length
    return edge_length if is_much_smaller else default_edge_length
