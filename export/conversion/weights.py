"""Builds a timm or torchvision architecture from a file of its weights. No code from the file is executed."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import TypeGuard

import safetensors.torch
import torch
from torch import Tensor, nn

from export.exporters.pretrained import TORCHVISION_PREFIX
from export.models.backbones import create_timm_model
from sdk.core.dependencies import import_optional
from sdk.errors import InvalidArgumentError, ModelError, summarize_error

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")  # as training scripts save them
_LOADING_ERRORS = (pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError, KeyError, IndexError)


def load_architecture(name: str, weights_path: Path, size: tuple[int, int]) -> nn.Module:
    """Create the architecture `name` with the weights and the number of classes that are in `weights_path`.

    Args:
        name: A timm architecture, or "torchvision:NAME".
        weights_path: A `state_dict` from `torch.save`, alone or in a training checkpoint, or a safetensors file.
        size: The height and width of the input.

    Raises:
        InvalidArgumentError: There is no such architecture.
        ModelError: The file is unreadable, contains pickled objects, or has the weights of another architecture.
    """
    state = _read_state_dict(weights_path)
    network = _create_architecture(name, size)
    expected_state = network.state_dict()
    state = _remove_wrapper_prefixes(state, expected_state)
    resized_keys = [key for key, value in expected_state.items() if key in state and state[key].shape != value.shape]
    if resized_keys and state[resized_keys[-1]].ndim:  # the classifier is the last layer
        network = _create_architecture(name, size, num_classes=len(state[resized_keys[-1]]))
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        first_problem = "".join(str(error).splitlines()[1:2]).strip()
        raise ModelError(
            f"{weights_path} does not have the weights of {name} ({first_problem:.160}). Check the architecture's "
            "name. If the network was modified, build it in Python and pass it to export.convert_classifier."
        ) from error
    return network.eval()


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise ModelError(f"`weights=` must be a file, and {path} is not. Check the path.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        contents = torch.load(path, "cpu", weights_only=True)
    except _LOADING_ERRORS as error:
        raise ModelError(
            f"{path} is corrupt, or contains pickled objects, which could run code ({type(error).__name__}). "
            "Save only the weights, with torch.save(model.state_dict(), path)."
        ) from error
    if isinstance(contents, Mapping):
        for candidate in (contents, *(contents.get(key) for key in _STATE_DICT_KEYS)):
            if _is_state_dict(candidate):
                return dict(candidate)
    raise ModelError(f"{path} has no state_dict. Save it with torch.save(model.state_dict(), path).")


def _is_state_dict(value: object) -> TypeGuard[Mapping[str, Tensor]]:
    if not isinstance(value, Mapping) or not value:
        return False
    return all(isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in value.items())


def _remove_wrapper_prefixes(state: dict[str, Tensor], expected_state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Remove prefixes that all keys share, such as those of `DataParallel`, `torch.compile` and Lightning."""
    while state.keys().isdisjoint(expected_state):
        prefix = next(iter(state), "").partition(".")[0] + "."
        if not state or not all(key.startswith(prefix) for key in state):
            break
        state = {key.removeprefix(prefix): tensor for key, tensor in state.items()}
    return state


def _create_architecture(name: str, size: tuple[int, int], **options: int) -> nn.Module:
    if not name.startswith(TORCHVISION_PREFIX):
        return create_timm_model(name.removeprefix("timm/"), False, size, **options)
    models = import_optional("torchvision.models", "train")
    try:
        network = models.get_model(name.removeprefix(TORCHVISION_PREFIX), **options)
    except ValueError as error:
        raise InvalidArgumentError(f"{name} cannot be created ({summarize_error(error)}).") from error
    if hasattr(network, "transform_input"):
        raise ModelError(
            f"The weights of {name} do not state its `transform_input`. Build it in Python, and pass it to "
            "export.convert_classifier."
        )
    return network
