"""Building a TensorRT engine file, with its companion, from an ONNX model file."""

from pathlib import Path

from sdk.core import gpu
from sdk.core.files import PathLike, write_files
from sdk.errors import InvalidArgumentError
from sdk.models.companion import get_companion_path
from sdk.runtimes.base import GPU_BATCH_SIZE, read_gpu_graph
from sdk.runtimes.selection import ENGINE_SUFFIXES, parse_device_index
from sdk.runtimes.tensorrt.builder import build_serialized_engine, check_serialized_engine


def build_engine(
    model: PathLike, output: PathLike | None = None, *, device: str = "cuda:0", max_batch_size: int | None = None
) -> Path:
    """Build a TensorRT engine, check it against reference outputs, and copy the model's companion beside it.

    An engine is valid for one TensorRT version and one GPU model, so build it on the machine that will run it.

    Args:
        model: An `.onnx` model file that was exported for a GPU.
        output: The `.engine`, `.plan` or `.trt` file to write. Defaults to `model` with the suffix `.engine`.
        device: The GPU to build for, as "cuda:N".
        max_batch_size: Maximum number of images in one call. Defaults to 32.

    Returns:
        The path of the engine.

    Raises:
        InvalidArgumentError: If `output` has another suffix, or `max_batch_size` is not a positive integer.
        ModelError: If `model` has no card, is corrupt, or is quantized for a CPU.
        DeviceError: If the GPU is missing, or TensorRT cannot build the engine, or the engine gives wrong results.
    """
    model_path = Path(model)
    engine_path = Path(output) if output else model_path.with_suffix(".engine")
    if engine_path.suffix.lower() not in ENGINE_SUFFIXES:
        raise InvalidArgumentError(f"`output=` must end in {' or '.join(ENGINE_SUFFIXES)}, got {engine_path}.")
    if max_batch_size is not None and not (isinstance(max_batch_size, int) and max_batch_size >= 1):
        raise InvalidArgumentError(f"`max_batch_size=` must be a positive integer, got {max_batch_size!r}.")
    read_gpu_graph(model_path)  # reports an unusable model file even on a machine with no GPU
    device_index = parse_device_index(device)
    gpu.check_device(device_index, "An engine is built on the GPU that will run it", "build it there")

    plan = build_serialized_engine(model_path, device_index, max_batch_size or GPU_BATCH_SIZE)
    check_serialized_engine(plan, model_path, device_index)
    files = {engine_path: plan}
    source_companion = get_companion_path(model_path)
    engine_companion = get_companion_path(engine_path)
    if source_companion.exists() and source_companion != engine_companion:
        files[engine_companion] = source_companion.read_bytes()
    write_files(files)
    return engine_path
