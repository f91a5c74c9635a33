"""Writing a model file into a model repository of Triton Inference Server."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sdk.core import gpu
from sdk.core.files import PathLike, write_files
from sdk.errors import InvalidArgumentError, ModelError, OutputError
from sdk.models.card import Card, decode_card
from sdk.runtimes.base import GPU_BATCH_SIZE, Runtime
from sdk.runtimes.selection import ENGINE_SUFFIXES, load_model, parse_device_index, read_card_tensor
from sdk.runtimes.tensorrt.engine import Engine

_MODEL_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_LABEL_FILENAME = "labels.txt"
_PROBE_BATCH_SIZE = 2  # the smallest that tells a batch axis from an axis of length 1


@dataclass(frozen=True)
class _Backend:
    platform: str
    model_filename: str


_ONNX_RUNTIME = _Backend("onnxruntime_onnx", "model.onnx")
_TENSORRT = _Backend("tensorrt_plan", "model.plan")


def package_for_triton(
    model: PathLike,
    repository: PathLike,
    *,
    name: str | None = None,
    max_batch_size: int | None = None,
    device: str = "cuda:0",
) -> Path:
    """Add a model to a Triton model repository, with dynamic batching and its labels.

    The companion is not copied, because it contains training images and Triton has no use for it.

    Args:
        model: An `.onnx` model file, or an engine. Package an engine on the machine that built it.
        repository: The repository's directory. It is created if necessary, and its other models are unchanged.
        name: The model's name in the repository. Defaults to the name of `model` without its suffix.
        max_batch_size: The largest batch that Triton forms. Defaults to an engine's own limit, or 32.
        device: The GPU on which to load an engine. An `.onnx` file is loaded on the CPU.

    Returns:
        The model's directory, which contains `config.pbtxt`, `labels.txt` and `1/model.onnx` or `1/model.plan`.

    Raises:
        InvalidArgumentError: If `name` or `max_batch_size` is invalid.
        ModelError: If the model is corrupt, or has a tensor with no batch axis.
        OutputError: If the model's directory exists, with other contents.
        DeviceError: If `model` is an engine and the GPU is missing.
    """
    model_path = Path(model)
    name = model_path.stem if name is None else name
    if not _MODEL_NAME.fullmatch(name):
        raise InvalidArgumentError(f"`name=` must consist of ASCII letters, digits, '_', '.' and '-', got {name!r}.")
    if max_batch_size is not None and not (isinstance(max_batch_size, int) and max_batch_size >= 1):
        raise InvalidArgumentError(f"`max_batch_size=` must be a positive integer, got {max_batch_size!r}.")

    is_engine = model_path.suffix.lower() in ENGINE_SUFFIXES
    with load_model(model_path, device) if is_engine else load_model(model_path, runtime="onnxruntime-cpu") as runtime:
        card = decode_card(read_card_tensor(runtime, model_path), Card)
        tensor_lines = _describe_tensors(runtime, card, model_path)
    if is_engine:
        backend = _TENSORRT
        max_batch_size = _limit_batch_size(max_batch_size, runtime.max_batch_size, model_path)
        instance_lines = [_describe_engine_instances(model_path, parse_device_index(device))]
    else:
        backend = _ONNX_RUNTIME
        is_cpu_only = card.hardware == "cpu" and card.precision == "int8"
        instance_lines = ["instance_group { kind: KIND_CPU }"] if is_cpu_only else []

    config_lines = [
        f'name: "{name}"',
        f'platform: "{backend.platform}"',
        f"max_batch_size: {max_batch_size or GPU_BATCH_SIZE}",
        "dynamic_batching {}",
        *instance_lines,
        *tensor_lines,
    ]
    files = {
        "config.pbtxt": _encode_lines(config_lines),
        _LABEL_FILENAME: _encode_lines([" ".join(label.splitlines()) for label in card.labels]),
        f"1/{backend.model_filename}": model_path.read_bytes(),
    }
    directory = Path(repository, name)
    _create_directory(directory, files)
    return directory


def _describe_tensors(runtime: Runtime, card: Card, path: Path) -> list[str]:
    """Run the model on a blank batch, and return the configuration of each input and output."""
    batch_length, *image_shape = runtime.input_shapes["image"]
    if batch_length or runtime.max_batch_size < _PROBE_BATCH_SIZE:
        raise ModelError(
            f"{path} has a fixed batch size, so Triton cannot batch requests. "
            f"Build it again: sidelight build {path.with_suffix('.onnx')} -o {path}"
        )
    images = np.zeros((_PROBE_BATCH_SIZE, *image_shape), np.uint8)
    lines = [f"input {{ {_describe_tensor('image', images)} }}"]
    for name, values in zip(runtime.output_names, runtime.run({"image": images}, runtime.output_names), strict=True):
        if values.shape[:1] != (_PROBE_BATCH_SIZE,):
            raise ModelError(
                f"The output {name!r} of {path} has no batch axis, which Triton's dynamic batching needs. "
                "Export the model again with this release: sidelight export SOURCE -o model.onnx"
            )
        fields = _describe_tensor(name, values)
        if name == "logits" and card.logit_count == len(card.labels):  # a binary model has one logit for two labels
            fields += f' label_filename: "{_LABEL_FILENAME}"'
        lines.append(f"output {{ {fields} }}")
    return lines


def _describe_tensor(name: str, values: np.ndarray) -> str:
    data_type = "TYPE_" + values.dtype.name.upper().replace("FLOAT", "FP")
    # Triton rejects empty `dims`, so a tensor of shape [batch] is served as [batch, 1].
    dims = f"dims: {list(values.shape[1:])}" if values.ndim > 1 else "dims: [1] reshape { shape: [] }"
    return f'name: "{name}" data_type: {data_type} {dims}'


def _limit_batch_size(requested_size: int | None, engine_size: int, path: Path) -> int:
    if requested_size and requested_size > engine_size:
        raise InvalidArgumentError(
            f"`max_batch_size={requested_size}` exceeds the limit of {path}, which is {engine_size}. "
            "Lower it, or build the engine again."
        )
    return requested_size or engine_size


def _describe_engine_instances(path: Path, device_index: int) -> str:
    """List the optimization profiles. By default Triton uses only the first, which is for single images."""
    with gpu.use_device(device_index):
        indices = sorted({profile.profile_index for profile in Engine(path, device_index).profiles})
    profiles = ", ".join(f'"{index}"' for index in indices)
    return f"instance_group {{ kind: KIND_GPU profile: [{profiles}] }}"


def _encode_lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _create_directory(directory: Path, files: dict[str, bytes]) -> None:
    """Create `directory` with one rename. If it exists, it must already contain `files`."""
    if directory.exists() or directory.is_symlink():
        if all((directory / name).is_file() and (directory / name).read_bytes() == files[name] for name in files):
            return
        raise OutputError(f"{directory} exists, with other contents. Remove it, or pass another `name=`.")
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=directory.parent) as parent:
        staging_directory = Path(parent, directory.name)  # unlike `parent`, it is readable by Triton's user
        write_files({staging_directory / name: content for name, content in files.items()})
        staging_directory.rename(directory)
