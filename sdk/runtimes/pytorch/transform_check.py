"""Comparison of Sidelight's preprocessing with a library's own transform, on images of several aspect ratios."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from sdk.errors import InvalidArgumentError, summarize_error
from sdk.imaging.decoding import read_image
from sdk.imaging.geometry import Preprocessing
from sdk.kernels.resize import Crop, resize_crops
from sdk.models.classifier import Classifier
from sdk.runtimes.pytorch.metadata import Transform, create_preprocessing_error
from sdk.runtimes.pytorch.modules import normalize_pixels

_PROBE_SCALES = ((1.27, 1.71), (1.93, 1.13), (1.5, 1.5))  # height and width, in longer edges of the resized image
_PROBE_GRID_SHAPE = (9, 9)
# In levels of 255. It allows for rounding, and for Donut and Perceiver, which resample in another order.
_MAX_MEAN_PIXEL_ERROR = 1.5
_MAX_RELATIVE_OUTPUT_ERROR = 0.25
_MAX_ABSOLUTE_OUTPUT_ERROR = 0.05

ModelInputs = dict[str, torch.Tensor]


class InputPair(NamedTuple):
    """A model's inputs for one image, from the library's transform and from Sidelight's."""

    expected: ModelInputs
    actual: ModelInputs


def check_inputs(stated: Classifier, transform: Transform, channel_count: int) -> list[InputPair]:
    """Check that the preprocessing of `stated` gives the same pixels as `transform`, and return both results.

    Raises:
        ModelError: They differ on a probe image.
    """
    try:
        preprocessing, normalization = stated.get_preprocessing()
    except InvalidArgumentError as error:
        raise create_preprocessing_error(summarize_error(error)) from error
    rng = np.random.default_rng(0)
    levels_per_unit = 255 * torch.tensor(normalization.std)[:, None, None]
    input_pairs = []
    for scales in _PROBE_SCALES:
        height, width = np.multiply(scales, max(preprocessing.resized_size)).astype(int).tolist()
        colors = Image.fromarray(rng.integers(32, 224, (*_PROBE_GRID_SHAPE, 3), np.uint8))
        image = colors.resize((width, height), Image.Resampling.BICUBIC).convert("L" if channel_count == 1 else "RGB")
        try:
            inputs = dict(transform(image))
            expected = inputs["pixel_values"]
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            cause = f"it gives no `pixel_values` for a {width}×{height} image ({summarize_error(error)})"
            raise create_preprocessing_error(cause) from error
        pixels = _resize_image(image, preprocessing)
        actual = normalize_pixels(pixels, normalization, channel_count).contiguous()
        if actual.shape != expected.shape:
            raise create_preprocessing_error(
                f"for a {width}×{height} image it gives shape {tuple(expected.shape)}, not {tuple(actual.shape)}"
            )
        pixel_error = ((actual - expected) * levels_per_unit).abs().mean().item()
        if not pixel_error <= _MAX_MEAN_PIXEL_ERROR:
            raise create_preprocessing_error(
                f"for a {width}×{height} image its pixels differ from Sidelight's by {pixel_error:.1f} levels of 255"
            )
        input_pairs.append(InputPair(inputs, {"pixel_values": actual}))
    return input_pairs


def _resize_image(image: Image.Image, preprocessing: Preprocessing) -> torch.Tensor:
    frame = read_image(image)
    crop = Crop(frame, preprocessing.compute_region(frame.box), frame.box)
    pixels = np.empty((1, *preprocessing.size, 3), np.uint8)
    resize_crops([crop], pixels, preprocessing.interpolation, preprocessing.pad_color)
    return torch.from_numpy(pixels)


def check_outputs(input_pairs: list[InputPair], compute_scores: Callable[[ModelInputs], NDArray]) -> None:
    """Check that a model returns the same scores for both inputs of each pair.

    Raises:
        ModelError: The scores differ, for example because the model uses a further input from its transform.
    """
    try:
        expected = np.stack([compute_scores(pair.expected) for pair in input_pairs])
    except (RuntimeError, TypeError, ValueError) as error:
        raise create_preprocessing_error(f"the model rejects its result ({summarize_error(error)})") from error
    actual = np.stack([compute_scores(pair.actual) for pair in input_pairs])
    output_error = np.abs(actual - expected).mean()
    magnitude = np.abs(expected).mean()
    if output_error > _MAX_RELATIVE_OUTPUT_ERROR * magnitude + _MAX_ABSOLUTE_OUTPUT_ERROR:
        raise create_preprocessing_error(
            f"with its inputs {list(input_pairs[0].expected)}, outputs of magnitude {magnitude:.3g} differ from "
            f"Sidelight's by {output_error:.3g}"
        )
