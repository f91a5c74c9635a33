"""Converting an image network to a given precision."""

from collections.abc import Sequence

import numpy as np
import onnx
from numpy.typing import NDArray

from export.quantization.fp16 import convert_to_fp16
from export.quantization.int8 import convert_to_int8
from export.quantization.ranges import generate_calibration_feeds
from export.quantization.synthetic_images import generate_synthetic_images
from sdk.errors import InvalidArgumentError
from sdk.imaging.decoding import ImageLike
from sdk.imaging.geometry import Preprocessing
from sdk.models.card import Hardware, Precision
from sdk.preprocessing.inputs import preprocess_image

_FP16_IMAGE_COUNT = 8  # fp16 needs only the order of magnitude of each tensor.


def convert_precision(
    network: onnx.ModelProto,
    precision: Precision,
    hardware: Hardware,
    preprocessing: Preprocessing,
    calibration: Sequence[ImageLike] | None,
) -> onnx.ModelProto:
    """Return a network at another precision.

    Args:
        network: An fp32 graph that takes `image`. It is not modified.
        precision: The precision of the result.
        hardware: Where the result will run.
        preprocessing: How an image is resized and cropped for the network.
        calibration: Representative images. Without them, fp16 is calibrated on generated images.

    Raises:
        InvalidArgumentError: `precision` is "int8" and there are no calibration images.
    """
    if precision == "fp32":
        return network
    if precision == "int8":
        if not calibration:
            raise InvalidArgumentError(
                '`precision="int8"` needs images like those that the model will receive. '
                "Give a directory of them as `calibration=`."
            )
        return convert_to_int8(network, _preprocess_images(calibration, preprocessing), hardware)
    if calibration:
        pixels = _preprocess_images(calibration[:_FP16_IMAGE_COUNT], preprocessing)
    else:
        pixels = generate_synthetic_images(preprocessing.size, _FP16_IMAGE_COUNT)
    return convert_to_fp16(network, generate_calibration_feeds(pixels))


def _preprocess_images(images: Sequence[ImageLike], preprocessing: Preprocessing) -> NDArray[np.uint8]:
    return np.stack([preprocess_image(image, preprocessing) for image in images])
