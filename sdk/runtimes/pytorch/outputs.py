"""Finding the class scores in a module's result, which may be a tensor or any nesting of containers."""

import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace

import torch

from sdk.errors import InvalidArgumentError, ModelError

_LOGITS_NAME = "logits"
_EMBEDDING_NAMES = ("image_embeds", "pooler_output", "last_hidden_state")  # of Hugging Face models with no classifier


def flatten_outputs(result: object, prefix: str = "") -> dict[str, torch.Tensor]:
    """Return the tensors of a module's result by name: the keys, attributes or indices, joined with dots."""
    if isinstance(result, torch.Tensor):
        return {prefix: result}
    tensors: dict[str, torch.Tensor] = {}
    for key, value in _get_members(result).items():
        tensors |= flatten_outputs(value, f"{prefix}.{key}" if prefix else str(key))
    return tensors


def select_output(
    outputs: dict[str, torch.Tensor], batch_size: int, requested_name: str | int | None, label_count: int | None
) -> str:
    """Return the name of the output that holds the class scores. Its position is never taken as evidence.

    Args:
        outputs: The result of `flatten_outputs`.
        batch_size: The number of images that gave `outputs`, which must be more than one.
        requested_name: The user's `output_name`.
        label_count: The number of labels, if they are known.

    Raises:
        InvalidArgumentError: There is no output `requested_name`, or several outputs may be the class scores.
        ModelError: No output has one row of scores for each image.
    """
    description = ", ".join(f"{name or 'a tensor'}: shape {tuple(tensor.shape)}" for name, tensor in outputs.items())
    if requested_name is not None:
        name = str(requested_name)
        if name not in outputs:
            raise InvalidArgumentError(f"`output_name={requested_name!r}` is not among the outputs ({description}).")
        outputs = {name: outputs[name]}
    elif _LOGITS_NAME in outputs:
        outputs = {_LOGITS_NAME: outputs[_LOGITS_NAME]}
    elif outputs and all(name in _EMBEDDING_NAMES for name in outputs):
        raise ModelError(f"The model returns embeddings, not class scores ({description}). Add a classifier to it.")

    names = [name for name, tensor in outputs.items() if _has_score_shape(tensor, batch_size)]
    if not names:
        raise ModelError(
            f"For {batch_size} images the classifier returns {description or 'no tensor'}, not floating-point scores "
            f"of shape [{batch_size}, classes]."
        )
    if len(names) > 1:
        names = [name for name in names if outputs[name][0].numel() == label_count]
    if len(names) != 1:
        raise InvalidArgumentError(
            f"The model has several outputs ({description}). Select the class scores with `output_name=`."
        )
    return names[0]


def _get_members(result: object) -> Mapping[object, object]:
    if isinstance(result, Mapping):
        return result
    if isinstance(result, list | tuple):
        return dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, SimpleNamespace):
        return dict(vars(result).items())
    return {}


def _has_score_shape(tensor: torch.Tensor, batch_size: int) -> bool:
    """Return whether `tensor` is [batch] or [batch, classes], apart from axes of length 1."""
    is_real = tensor.is_floating_point() or tensor.is_quantized
    return is_real and tensor.shape[:1] == (batch_size,) and sum(length > 1 for length in tensor.shape[1:]) <= 1
