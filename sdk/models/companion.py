"""The companion: a safetensors file of data that is too large or too private for the model file.

It stores the model's fingerprint, so that it cannot be used with another model.
"""

from pathlib import Path

import safetensors.numpy
from numpy.typing import NDArray

from sdk.core.versions import check_format_version
from sdk.errors import ModelError, summarize_error

COMPANION_VERSION = 1


def get_companion_path(model_path: Path) -> Path:
    """Return the path of a model file's companion. `side.onnx` and `side.engine` share `side.companion`."""
    return model_path.with_suffix(".companion")


def encode_companion(arrays: dict[str, NDArray], fingerprint: str) -> bytes:
    """Return the contents of a companion that holds `arrays`, for the model with this `fingerprint`."""
    return safetensors.numpy.save(arrays, {"version": str(COMPANION_VERSION), "fingerprint": fingerprint})


def read_companion(path: Path, fingerprint: str) -> dict[str, NDArray]:
    """Read a companion.

    Args:
        path: The companion's path.
        fingerprint: The fingerprint of the model that it must belong to.

    Returns:
        The arrays by name. A companion is optional, so the result is empty if the file does not exist.

    Raises:
        ModelError: The file is corrupt, belongs to another model, or was written by a later release.
    """
    if not path.exists():
        return {}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = int(metadata["version"])
            stored_fingerprint = metadata["fingerprint"]
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise ModelError(f"{path} is corrupt ({summarize_error(error)}). Copy it again, or remove it.") from error
    check_format_version(version, COMPANION_VERSION, path)
    if stored_fingerprint != fingerprint:
        raise ModelError(f"{path} belongs to another model. Copy the one written with this model, or remove it.")
    return arrays
