"""SIDE models and plain classifiers, each trained or exported on first use and kept in the work directory."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch

import export
import sdk
from benchmarks.harness.caching import compute_key, create_atomically
from benchmarks.harness.datasets import Dataset, load_dataset
from benchmarks.harness.options import Options

TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class ModelFiles:
    """A directory with a SIDE model's file and checkpoint, and the cached results of that model."""

    directory: Path

    @property
    def onnx_path(self) -> Path:
        return self.directory / "side.onnx"

    @property
    def checkpoint_path(self) -> Path:
        return self.directory / "side.safetensors"


def create_recipe(options: Options, **fields: Any) -> export.Recipe:
    """Return the recipe that `options` describes, with `fields` replaced."""
    return export.Recipe(**dict(options.recipe) | fields)


def get_backbone_name(options: Options) -> str:
    return options.backbone or "automatic"


def require_backbone(options: Options) -> Options:
    """Return `options` with a named backbone, which stays frozen, for a benchmark that needs a known network."""
    return replace(options, backbone=options.backbone or export.DEFAULT_BACKBONE)


def fit_model(options: Options, dataset: Dataset, recipe: export.Recipe, work: Path | None) -> export.SideModel:
    """Train on the data set, with the backbone, input size and hardware of `options`."""
    return export.fit(
        options.backbone,
        dataset.train_directory,
        recipe,
        size=(options.size, options.size) if options.size else None,
        hardware=options.training_hardware,
        int8=options.precision != "fp32",
        work=work,
    )


def train_model(options: Options, dataset: Dataset, **recipe_fields: Any) -> ModelFiles:
    """Return the SIDE model of a data set, exported for the CPU. All recipes share one feature cache."""
    recipe = create_recipe(options, **recipe_fields)
    key = compute_key(get_backbone_name(options), options.size, recipe, options.precision, options.training_hardware)
    files = ModelFiles(options.work_directory / "models" / f"{dataset.name}-{key}")
    if not files.directory.exists():
        save_model(options, fit_model(options, dataset, recipe, options.work_directory / "features"), files.directory)
    return files


def train_reference_model(options: Options) -> tuple[ModelFiles, Dataset]:
    """Return the model and the data set of the benchmarks that need only one: cub50, on a frozen backbone."""
    dataset = load_dataset(options, "cub50")
    return train_model(require_backbone(options), dataset), dataset


def save_model(options: Options, model: export.SideModel, directory: Path) -> ModelFiles:
    """Write a model's file and checkpoint into a directory that does not exist yet."""
    with create_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        files = ModelFiles(temporary_directory)
        export.to_onnx(model, files.onnx_path, precision=options.precision, hardware="cpu")
        model.save(files.checkpoint_path)
    return ModelFiles(directory)


def export_precision(options: Options, files: ModelFiles, precision: str) -> Path:
    """Return the path of a SIDE model's file at a given precision."""
    path = files.directory / f"{precision}.onnx"
    if not path.exists():
        export.to_onnx(files.checkpoint_path, path, precision=precision, hardware="cpu")
    return path


def export_classifier(options: Options, name: str, precision: str) -> Path:
    """Return the path of a timm classifier's model file. int8 is calibrated on the COCO images."""
    path = options.work_directory / f"{name}-{precision}.onnx"
    if not path.exists():
        calibration = options.data_directory / "coco40" if precision == "int8" else None
        network = timm.create_model(name, pretrained=True).eval()
        export.to_onnx(network, path, precision=precision, hardware="cpu", calibration=calibration)
    return path


def open_explainer(options: Options, path: Path) -> sdk.Explainer:
    """Open a model file on the CPU, for a benchmark that measures no time."""
    return sdk.Explainer(path, "cpu", options.threads)


def load_torch_model(files: ModelFiles, device: str = TORCH_DEVICE) -> export.SideModel:
    """Load a checkpoint together with its PyTorch backbone."""
    model = export.load(files.checkpoint_path)
    height, width = sdk.Explainer(files.onnx_path, "cpu").card.preprocessing.size
    with torch.no_grad():
        model(torch.zeros(1, height, width, 3, dtype=torch.uint8))  # the first call attaches the backbone
    return model.to(device).eval()


@torch.no_grad()
def run_torch_model(model: export.SideModel, pixels: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the logits and the backbone's NCHW features for uint8 [batch, height, width, 3] pixels."""
    features = []
    with model.backbone.register_forward_hook(lambda _module, _inputs, output: features.append(output)):
        logits = model(torch.tensor(pixels, device=next(model.parameters()).device))["logits"]
    return logits, features[0]


def get_first_evidence(explanation: sdk.SideExplanation, label: str | None = None) -> sdk.Evidence | None:
    """Return the largest contribution to `label`, by default the explained class. None if there is no evidence."""
    return next((item for item in explanation.evidence if item.label == (label or explanation.label)), None)
