"""Classification with no explanation: a model file in plain ONNX Runtime, and SIDE's backbone with a dense layer."""

from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

import export
import sdk
from benchmarks.harness.models import ModelFiles, load_torch_model, run_torch_model
from benchmarks.harness.options import Options


class BareSession:
    """Runs a model file on the CPU through its documented tensors."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads or 0
        self._session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])

    def compute_logits(self, pixels: np.ndarray) -> np.ndarray:
        """Return float32 [batch, classes] for [batch, height, width, 3] RGB from 0 to 255."""
        return self._session.run(["logits"], {"image": np.ascontiguousarray(pixels, np.uint8)})[0]


def create_dense_classifier(files: ModelFiles) -> nn.Sequential:
    """Return a SIDE model's backbone, as item 0, with average pooling and an untrained layer for as many classes."""
    card = sdk.Explainer(files.onnx_path, "cpu").card
    model = load_torch_model(files, "cpu")
    _, features = run_torch_model(model, np.zeros((1, *card.preprocessing.size, 3), np.uint8))
    torch.manual_seed(0)
    last_layer = nn.Linear(features.shape[1], len(card.labels))
    # Gradients are enabled, as in a classifier that a user passes to Grad-CAM.
    return nn.Sequential(model.backbone, nn.AdaptiveAvgPool2d(1), nn.Flatten(), last_layer).eval().requires_grad_()


def export_dense_classifier(options: Options, files: ModelFiles) -> Path:
    """Return the path of `create_dense_classifier`'s model file, at the SIDE model's precision."""
    path = files.directory / "dense.onnx"
    if not path.exists():
        card = sdk.Explainer(files.onnx_path, "cpu").card
        classifier = sdk.Classifier(
            create_dense_classifier(files),
            labels=card.labels,
            size=card.preprocessing.size,
            resize="stretch",
            mean=[0.5],
            std=[0.25],
            output="softmax",
        )
        calibration = options.data_directory / "coco40"
        export.to_onnx(classifier, path, precision=card.precision, hardware="cpu", calibration=calibration)
    return path
