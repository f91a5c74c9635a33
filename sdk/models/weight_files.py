"""Files that other frameworks save, which are valid but are not Sidelight's model files or checkpoints."""

from pathlib import Path

import safetensors

from sdk.errors import ModelError

CHECKPOINT_METADATA_KEY = "sidelight"
_PYTORCH_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".bin", ".pkl", ".tar", ".torchscript", ".safetensors")
WEIGHT_FILE_SUFFIXES = (*_PYTORCH_SUFFIXES, ".h5", ".keras", ".tflite", ".pb", ".npz", ".pdparams", ".mlmodel")


def reject_weight_file(path: Path) -> None:
    """Raise `ModelError` if `path` is another framework's file. A corrupt `.safetensors` file is left to its reader."""
    if path.suffix.lower() == ".safetensors":
        try:
            with safetensors.safe_open(path, "numpy") as file:
                if CHECKPOINT_METADATA_KEY in (file.metadata() or {}):
                    return
        except safetensors.SafetensorError:
            return
    if path.suffix.lower() in WEIGHT_FILE_SUFFIXES:
        raise create_weight_file_error(path)


def create_weight_file_error(path: Path) -> ModelError:
    """Return the error that explains how to use the model of which `path` holds the weights."""
    if path.suffix.lower() not in _PYTORCH_SUFFIXES:
        return ModelError(f"{path} is not an .onnx file. Convert the model to ONNX, and run `sidelight export` on it.")
    if (path.parent / "config.json").is_file():
        return ModelError(f"{path} holds only weights. Export its directory: sidelight export {path.parent} -o m.onnx")
    return ModelError(
        f"{path} holds weights, and Sidelight runs no code from a file. Build the model in Python, load the weights, "
        "and call export.to_onnx(sdk.Classifier(model, ...), path)."
    )
