"""The table of runtimes, and the selection of one for a model file.

A new back end is one row in `RUNTIMES` and one module that defines
`load_runtime(path: Path, device_index: int, threads: int | None) -> Runtime`.
"""

import importlib
import importlib.util
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sdk.core import gpu
from sdk.core.dependencies import is_installed
from sdk.errors import DeviceError, InvalidArgumentError, ModelError
from sdk.models.card import Hardware, Precision
from sdk.models.weight_files import reject_weight_file
from sdk.runtimes.base import Runtime, create_missing_card_error

ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


@dataclass(frozen=True)
class RuntimeSpec:
    """One back end for model files.

    Attributes:
        name: The value of `runtime=` and of `Runtime.name`.
        module: The module that defines `load_runtime`. It is imported only when selected.
        hardware: The hardware that it runs on.
        precisions: The precisions that it runs natively, fastest first.
        library: The library's name, for error messages.
        extra: The Sidelight extra that installs the library.
        is_installed: Returns whether the library is installed, without importing it.
    """

    name: str
    module: str
    hardware: Hardware
    precisions: tuple[Precision, ...]
    library: str
    extra: str
    is_installed: Callable[[], bool]


RUNTIMES = {
    spec.name: spec
    for spec in (
        RuntimeSpec(
            name="tensorrt",
            module="sdk.runtimes.tensorrt.loading",
            hardware="gpu",
            precisions=("int8", "fp16", "fp32"),
            library="TensorRT",
            extra="tensorrt",
            is_installed=lambda: importlib.util.find_spec("tensorrt") is not None,
        ),
        RuntimeSpec(
            name="onnxruntime-cuda",
            module="sdk.runtimes.onnxruntime.cuda",
            hardware="gpu",
            precisions=("fp16", "fp32"),  # it emulates int8 in floating point
            library="onnxruntime-gpu",
            extra="gpu",
            is_installed=lambda: is_installed("onnxruntime-gpu"),
        ),
        RuntimeSpec(
            name="onnxruntime-cpu",
            module="sdk.runtimes.onnxruntime.cpu",
            hardware="cpu",
            precisions=("int8", "fp32"),
            library="onnxruntime",
            extra="cpu",
            is_installed=lambda: importlib.util.find_spec("onnxruntime") is not None,
        ),
    )
}
"""The back ends by name, fastest first."""

# These apply if no runtime for the hardware is installed, as when a model is exported for another machine.
_DEFAULT_RUNTIME_NAMES: dict[Hardware, str] = {"cpu": "onnxruntime-cpu", "gpu": "tensorrt"}


def load_model(path: Path, device: str = "auto", threads: int | None = None, runtime: str | None = None) -> Runtime:
    """Load a model file. There is no fallback: a device or runtime that cannot be used is an error.

    Args:
        path: An ONNX file or a TensorRT engine.
        device: "auto", "cpu", "cuda" or "cuda:N". "auto" is the first GPU if the runtime is a GPU runtime.
        threads: The maximum number of CPU threads. By default, one for each available core.
        runtime: A key of `RUNTIMES`. By default, the fastest installed runtime that supports `device`.

    Returns:
        The loaded runtime. Close it, or use it as a context manager, to release its memory early.

    Raises:
        InvalidArgumentError: `runtime` is unknown, or conflicts with `device` or with the file's format.
        DeviceError: The device or the runtime's library is unavailable.
        ModelError: The file is missing, corrupt or not a model file.
    """
    device = str(device)  # it may be a torch.device
    device_index = parse_device_index(device)
    if runtime is not None and runtime not in list(RUNTIMES):
        raise InvalidArgumentError(f"`runtime=` must be one of {', '.join(RUNTIMES)}, got {runtime!r}.")
    if not path.is_file():
        raise ModelError(f"There is no model file {path}. Check the path, or make one with `sidelight train`.")
    reject_weight_file(path)
    if path.suffix == ".safetensors":
        raise ModelError(f"{path} is a checkpoint. Make a model file of it: sidelight export {path} -o model.onnx")

    if path.suffix.lower() in ENGINE_SUFFIXES:
        spec = _select_engine_runtime(path, device, runtime)
    elif runtime is None:
        spec = _select_fastest_runtime(device)
    else:
        spec = _select_named_runtime(runtime, device)
    return importlib.import_module(spec.module).load_runtime(path, device_index, threads)


def _select_engine_runtime(path: Path, device: str, runtime: str | None) -> RuntimeSpec:
    if runtime not in (None, "tensorrt"):
        raise InvalidArgumentError(
            f'{path} is a TensorRT engine, which `runtime="{runtime}"` cannot load. Use the .onnx file.'
        )
    if device == "cpu":
        raise DeviceError(f"{path} is a TensorRT engine, which runs only on a GPU. Use the .onnx file on a CPU.")
    gpu.check_device(parse_device_index(device), f"{path} is a TensorRT engine", "use the .onnx file on the CPU")
    return RUNTIMES["tensorrt"]


def _select_fastest_runtime(device: str) -> RuntimeSpec:
    if device == "cpu":
        return _find_runtime_or_default("cpu")
    spec = find_installed_runtime("gpu")
    if device != "auto":
        gpu.check_device(parse_device_index(device), f"The requested device is {device}", 'pass `device="cpu"`')
        if spec is None:
            raise DeviceError("No GPU runtime is installed. Install Sidelight with its [tensorrt] or [gpu] extra.")
        return spec
    if spec is None:
        return _find_runtime_or_default("cpu")
    gpu.check_device(0, f"{spec.library} is installed", 'pass `device="cpu"`')
    return spec


def _select_named_runtime(name: str, device: str) -> RuntimeSpec:
    spec = RUNTIMES[name]
    requested_hardware = "cpu" if device == "cpu" else "gpu"
    if device != "auto" and requested_hardware != spec.hardware:
        raise InvalidArgumentError(
            f'`runtime="{name}"` runs on a {spec.hardware.upper()}, which conflicts with `device="{device}"`. '
            "Omit one of them."
        )
    if not spec.is_installed():
        raise DeviceError(
            f'`runtime="{name}"` needs {spec.library}, which is not installed. '
            f"Install Sidelight with its [{spec.extra}] extra."
        )
    if spec.hardware == "gpu":
        gpu.check_device(parse_device_index(device), f'`runtime="{name}"` needs a GPU', "select a CPU runtime")
    return spec


def find_installed_runtime(hardware: Hardware) -> RuntimeSpec | None:
    """Return the fastest installed runtime for `hardware`, or None if there is none."""
    return next((spec for spec in RUNTIMES.values() if spec.hardware == hardware and spec.is_installed()), None)


def _find_runtime_or_default(hardware: Hardware) -> RuntimeSpec:
    return find_installed_runtime(hardware) or RUNTIMES[_DEFAULT_RUNTIME_NAMES[hardware]]


def detect_hardware() -> Hardware:
    """Return "gpu" if this machine has both a GPU and a runtime for it, and "cpu" otherwise."""
    return "gpu" if find_installed_runtime("gpu") and gpu.query_driver()[0] else "cpu"


def list_precisions_by_speed(hardware: Hardware) -> tuple[Precision, ...]:
    """Return the precisions that this machine's runtime for `hardware` runs natively, fastest first."""
    return _find_runtime_or_default(hardware).precisions


def select_companion_device(runtime: Runtime) -> str:
    """Return the device for model files that accompany a live module: its GPU, if a GPU runtime is installed."""
    if runtime.device_index is not None and find_installed_runtime("gpu"):
        return f"cuda:{runtime.device_index}"
    return "cpu"


def parse_device_index(device: str) -> int:
    """Return N for "cuda:N", and 0 for "auto", "cpu" and "cuda".

    Raises:
        DeviceError: `device` is none of these.
    """
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(device))
    if match is None:
        raise DeviceError(f"`device=` must be 'auto', 'cpu' or 'cuda:N', got {device!r}.")
    return int(match[1] or 0)


def read_card_tensor(runtime: Runtime, path: Path) -> np.ndarray:
    """Return the constant output that holds the card, int32 [1, n]. This first call also warms up the runtime.

    Raises:
        ModelError: The model at `path` has no card.
    """
    if "card" not in runtime.output_names or "image" not in runtime.input_shapes:
        raise create_missing_card_error(path)
    blank_batch = np.zeros((1, *runtime.input_shapes["image"][1:]), np.uint8)
    return runtime.run({"image": blank_batch}, ["card"])[0]
