"""Estimates running time from a backbone's operations. No clock is read, so a seed always gives the same plan."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from export.models.backbones import Backbone
from export.training.devices import select_training_device
from export.training.finetuning.evaluation import select_autocast_dtype

TRAINING_COST_FACTOR = 3  # the backward pass costs two forward passes


@dataclass(frozen=True)
class _Throughput:
    """Operations, and elements of layer outputs, per second. The latter limits networks such as MobileNet."""

    flops: float
    elements: float


# The first is fitted to training steps of ResNet-18, MobileNetV3 and DINOv2-S on one AMD EPYC core, and multiplied by
# 1.7 for two cores. The other two are conservative assumptions.
_BF16_CPU_THROUGHPUT = _Throughput(500e9, 0.5e9)
_FP32_CPU_THROUGHPUT = _Throughput(120e9, 0.35e9)
_CUDA_THROUGHPUT = _Throughput(8e12, 20e9)


def estimate_forward_seconds(backbone: Backbone) -> float:
    """Estimate the time of one image's forward pass, on two CPU cores or on an entry-level CUDA device."""
    element_counts = []

    def record_output(_module: nn.Module, _args: object, output: object) -> None:
        if isinstance(output, Tensor):
            element_counts.append(output.numel())

    # The counter does not see inside the CPU's fused attention kernel.
    with ExitStack() as hooks, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for module in backbone.modules():
            if any(True for _ in module.parameters(recurse=False)) and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(record_output))
        backbone.cpu()(torch.zeros(1, 3, *backbone.spec.size))
    throughput = _select_throughput()
    return counter.get_total_flops() / throughput.flops + sum(element_counts) / throughput.elements


def _select_throughput() -> _Throughput:
    device = select_training_device()
    if device.type == "cuda":
        return _CUDA_THROUGHPUT
    return _BF16_CPU_THROUGHPUT if select_autocast_dtype(device) == torch.bfloat16 else _FP32_CPU_THROUGHPUT
