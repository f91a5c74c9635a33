"""Operations on PyTorch modules that the live runtime and export share."""

import copy
import hashlib
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.utils import prune

from sdk.core.hashing import DIGEST_LENGTH
from sdk.errors import ModelError
from sdk.models.classifier import Normalisation

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601


def normalize_pixels(pixels: torch.Tensor, normalization: Normalisation, channel_count: int = 3) -> torch.Tensor:
    """Convert uint8 [batch, height, width, 3] RGB to a network's float32 [batch, channel_count, height, width]."""
    mean = torch.tensor(normalization.mean, device=pixels.device)
    std = torch.tensor(normalization.std, device=pixels.device)
    if channel_count == 1:
        pixels = (pixels * torch.tensor(_LUMA_WEIGHTS, device=pixels.device)).sum(3, keepdim=True)
    elif normalization.bgr:
        pixels = pixels.flip(3)
    return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)


def get_device_and_dtype(module: torch.nn.Module) -> tuple[torch.device, torch.dtype]:
    """Return those of the first floating-point tensor, or PyTorch's defaults if the module has none."""
    tensors = itertools.chain(module.parameters(), module.buffers(), _get_frozen_constants(module).values())
    tensor = next((tensor for tensor in tensors if tensor.is_floating_point() and tensor.ndim), torch.zeros(0))
    return tensor.device, tensor.dtype


def require_module(model: object) -> torch.nn.Module:
    """Return `model`, or raise `ModelError` if it is not a module."""
    if not isinstance(model, torch.nn.Module):
        raise ModelError(f"A model is a file's path or a PyTorch module, not {model!r:.80}. See `sidelight export`.")
    return model


def unwrap_module(module: torch.nn.Module) -> torch.nn.Module:
    """Remove the wrappers of `DataParallel`, `DistributedDataParallel` and `torch.compile`."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrap_module(module.module)
    compiled_module = dict(module.named_children()).get("_orig_mod")
    return module if compiled_module is None else unwrap_module(compiled_module)


def copy_module(module: torch.nn.Module) -> torch.nn.Module:
    """Return a deep copy, in which the masks of `torch.nn.utils.prune` are applied to the weights."""
    # Pruning and weight normalization store results of autograd as attributes, which `deepcopy` rejects.
    memo = {
        id(value): value.detach().clone()
        for submodule in module.modules()
        for value in vars(submodule).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    copied_module = copy.deepcopy(module, memo)
    for submodule in copied_module.modules():
        for hook in list(submodule._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(submodule, hook._tensor_name)
    return copied_module


def is_quantized(module: torch.nn.Module, dynamically: bool = False) -> bool:
    """Return whether a module has quantized layers or, with `dynamically`, dynamically quantized layers."""
    marker = "quantized.dynamic." if dynamically else ".quantized."
    return any(marker in type(submodule).__module__ for submodule in module.modules())


def dequantize_dynamic_layers(module: torch.nn.Module) -> None:
    """Replace each dynamically quantized linear layer, which PyTorch cannot export, by one with the same weights."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, torch.ao.nn.quantized.dynamic.Linear):
            linear = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
            linear.weight.data = layer.weight().dequantize()
            if (bias := layer.bias()) is not None:
                linear.bias = torch.nn.Parameter(bias)
            has_fused_relu = isinstance(layer, torch.ao.nn.intrinsic.quantized.dynamic.LinearReLU)
            module.set_submodule(name, torch.nn.Sequential(linear, torch.nn.ReLU()) if has_fused_relu else linear)


def hash_state_dict(module: torch.nn.Module) -> str:
    """Return a hash of the keys and bytes of a module's `state_dict`. Stored fingerprints depend on it."""
    digest = hashlib.sha256()
    for name, value in sorted((module.state_dict() | _get_frozen_constants(module)).items()):
        digest.update(name.encode())
        for tensor in _list_tensors(value):
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:DIGEST_LENGTH]


def _list_tensors(value: object) -> list[torch.Tensor]:
    """Return the plain tensors of a `state_dict` value, which in a quantized module may be a tuple or a dtype."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _list_tensors(item)]
    if not isinstance(value, torch.Tensor):
        return []
    return [value.dequantize() if value.is_quantized else value.to_dense()]


def _get_frozen_constants(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the weights that `torch.jit.freeze` moved from the `state_dict` into the code."""
    if not isinstance(module, torch.jit.ScriptModule) or module.state_dict():
        return {}
    constants = module.code_with_constants[1].const_mapping
    return {name: value for name, value in constants.items() if isinstance(value, torch.Tensor)}


@contextmanager
def use_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    """Switch to eval mode inside the block, then restore each submodule's mode, since the caller may be training."""
    training_modules = [submodule for submodule in module.modules() if getattr(submodule, "training", False)]
    for submodule in training_modules:
        submodule.training = False
    try:
        yield
    finally:
        for submodule in training_modules:
            submodule.training = True
