"""The device and the dtype that training uses."""

import torch


def select_training_device() -> torch.device:
    """Return the current CUDA device if there is one, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def select_matmul_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, or else float32.

    Native bfloat16 doubles the speed of large matrix products. Emulated bfloat16 is far slower than float32.
    """
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32
