"""Feature extraction with the backbone that will be deployed, so that training and inference see the same features."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from export.data.labeled_images import LabeledImages
from export.data.sampling import subsample_indices
from export.graph.tracing import trace_network
from export.models.backbones import Backbone
from export.quantization.precision import (
    CALIBRATION_IMAGE_COUNT,
    MAX_CHECK_IMAGE_COUNT,
    CalibrationSamples,
    convert_precision,
    is_faster,
)
from export.training.devices import select_training_device
from sdk.imaging.geometry import Preprocessing
from sdk.models.card import Hardware, Precision
from sdk.runtimes.onnxruntime.session import create_cpu_session
from sdk.runtimes.pytorch.modules import normalize_pixels
from sdk.runtimes.selection import detect_hardware

logger = logging.getLogger("sidelight")

# ResNet-50 measures 0.2 to 0.3 and passes export's check. Networks that int8 breaks measure over 0.5.
_MAX_RELATIVE_INT8_ERROR = 0.35
_MAX_INT8_CHECK_IMAGE_COUNT = 8
_CPU_BATCH_SIZE = 8
_CUDA_BATCH_SIZE = 64


@dataclass(frozen=True)
class FeatureExtractor:
    """A backbone that is ready to run.

    Attributes:
        extract: Maps uint8 RGB [batch, height, width, 3] to float32 [batch, grid_height, grid_width, channels].
        preprocessing: The resize and crop that produce the input.
        precision: The precision in which the backbone runs.
        batch_size: The number of images to pass to `extract` at once.
    """

    extract: Callable[[NDArray[np.uint8]], Tensor]
    preprocessing: Preprocessing
    precision: Precision
    batch_size: int = _CPU_BATCH_SIZE

    @classmethod
    def from_graphs(
        cls, graphs: dict[str, bytes], preprocessing: Preprocessing, precision: Precision
    ) -> "FeatureExtractor":
        """Create an extractor that runs one of a checkpoint's ONNX graphs on the CPU."""
        session = create_cpu_session(graphs["int8-cpu" if precision == "int8" else "fp32"])

        def extract(pixels: NDArray[np.uint8]) -> Tensor:
            return torch.from_numpy(session.run(None, {"image": pixels})[0])

        return cls(extract, preprocessing, precision)

    def infer_output_shape(self) -> tuple[int, int, int]:
        """Run a blank image, and return (grid_height, grid_width, channel_count)."""
        pixels = np.zeros((1, *self.preprocessing.size, 3), np.uint8)
        _, grid_height, grid_width, channel_count = self.extract(pixels).shape
        return grid_height, grid_width, channel_count


def select_calibration_samples(images: LabeledImages, preprocessing: Preprocessing) -> CalibrationSamples:
    """Load training images for calibrating a precision, and validation images for checking it."""
    calibration_indices = subsample_indices(images.train_indices, CALIBRATION_IMAGE_COUNT)
    check_indices = subsample_indices(images.validation_indices, MAX_CHECK_IMAGE_COUNT)
    true_labels = [images.labels[class_index] for class_index in images.classes[check_indices]]
    return CalibrationSamples(
        list(images.load_pixels(calibration_indices, preprocessing)),
        list(images.load_pixels(check_indices, preprocessing)),
        true_labels if images.teacher_logits is None and images.label_matrix is None else None,
    )


def prepare_extractor(
    backbone: Backbone,
    preprocessing: Preprocessing,
    samples: CalibrationSamples,
    hardware: Hardware | None,
    allow_int8: bool,
) -> tuple[dict[str, bytes], FeatureExtractor]:
    """Export the backbone, and select the fastest extractor that is accurate for it.

    Args:
        backbone: The backbone. It is moved to the CUDA device if there is one.
        preprocessing: The resize and crop that produce its input.
        samples: Images for calibrating and checking int8.
        hardware: The deployment hardware. The default is this machine's.
        allow_int8: Whether features may come from an int8 graph, which applies only to CPU deployment.

    Returns:
        The serialized ONNX graphs by variant, as a checkpoint stores them, and the extractor.
    """
    logger.info("Exporting the backbone.")
    spec = backbone.spec
    graph = trace_network(backbone, _move_channels_last, spec.size, spec.normalisation)
    graphs = {"fp32": graph.SerializeToString()}
    if select_training_device().type == "cuda":
        return graphs, _create_cuda_extractor(backbone, preprocessing)
    if allow_int8 and (hardware or detect_hardware()) == "cpu":
        logger.info("Calibrating int8.")
        int8_graph = convert_precision(graph, "int8", "cpu", preprocessing, samples.calibration)
        graphs["int8-cpu"] = int8_graph.SerializeToString()
    del graph  # frees a copy of the weights before the sessions are created
    use_int8 = "int8-cpu" in graphs and _is_int8_accurate_and_faster(graphs, preprocessing, samples)
    return graphs, FeatureExtractor.from_graphs(graphs, preprocessing, "int8" if use_int8 else "fp32")


def _is_int8_accurate_and_faster(
    graphs: dict[str, bytes], preprocessing: Preprocessing, samples: CalibrationSamples
) -> bool:
    pixels = np.stack(samples.held_out[:: 1 + len(samples.held_out) // _MAX_INT8_CHECK_IMAGE_COUNT])
    actual = FeatureExtractor.from_graphs(graphs, preprocessing, "int8").extract(pixels)
    expected = FeatureExtractor.from_graphs(graphs, preprocessing, "fp32").extract(pixels)
    is_accurate = float((actual - expected).norm() / expected.norm()) <= _MAX_RELATIVE_INT8_ERROR
    return is_accurate and is_faster(graphs["int8-cpu"], graphs["fp32"], preprocessing.size)


def _create_cuda_extractor(backbone: Backbone, preprocessing: Preprocessing) -> FeatureExtractor:
    backbone.cuda()

    @torch.no_grad()
    def extract(pixels: NDArray[np.uint8]) -> Tensor:
        images = normalize_pixels(torch.from_numpy(pixels).cuda(), backbone.spec.normalisation)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 would not match the fp32 graph
            return _move_channels_last(backbone(images.contiguous()))

    return FeatureExtractor(extract, preprocessing, "fp32", _CUDA_BATCH_SIZE)


def _move_channels_last(features: Tensor) -> Tensor:
    return features.permute(0, 2, 3, 1)
