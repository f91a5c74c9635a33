"""Converting a model to another precision, and selecting the fastest one that preserves its results."""

from export.quantization.precision.conversion import convert_precision
from export.quantization.precision.samples import CALIBRATION_IMAGE_COUNT, MAX_CHECK_IMAGE_COUNT, CalibrationSamples
from export.quantization.precision.selection import PrecisionChoice, is_faster, select_precision

__all__ = [
    "CALIBRATION_IMAGE_COUNT",
    "MAX_CHECK_IMAGE_COUNT",
    "CalibrationSamples",
    "PrecisionChoice",
    "convert_precision",
    "is_faster",
    "select_precision",
]
