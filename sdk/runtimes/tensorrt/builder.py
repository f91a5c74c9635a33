"""Building a TensorRT engine from an ONNX file. The network is strongly typed, so the graph sets the precision."""

import hashlib
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

from sdk.core import gpu
from sdk.core.files import get_cache_directory, write_files
from sdk.core.hashing import DIGEST_LENGTH
from sdk.errors import DeviceError, ModelError
from sdk.runtimes.base import GPU_BATCH_SIZE, create_missing_card_error, read_gpu_graph
from sdk.runtimes.reference import check_runtime
from sdk.runtimes.tensorrt.library import create_api_object, get_logger, import_tensorrt, pop_error_messages
from sdk.runtimes.tensorrt.runtime import TensorRTRuntime

log = logging.getLogger("sidelight")

_MAX_PARSER_ERROR_LENGTH = 300


def build_serialized_engine(path: Path, device_index: int, max_batch_size: int = GPU_BATCH_SIZE) -> bytes:
    """Build a plain TensorRT plan.

    Its first optimization profile accepts every batch size. Its second is tuned for a single image.

    Args:
        path: An ONNX file that has a card.
        device_index: The GPU to build for.
        max_batch_size: The largest batch that the engine accepts.

    Returns:
        The contents of the engine file.

    Raises:
        ModelError: The file cannot be parsed, has no card, or is quantized for a CPU.
        DeviceError: TensorRT cannot start, or the build fails.
    """
    read_gpu_graph(path)  # rejects a graph that is quantized for a CPU
    trt = import_tensorrt()
    with gpu.use_device(device_index):
        builder = create_api_object(trt.Builder)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, get_logger())  # it owns the weights, so it must outlive the build
        _parse_graph(parser, network, path)

        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)  # it is on by default, and rounds fp32 products to 10 bits
        _add_profiles(builder, network, config, max_batch_size)
        timing_cache_path = _get_engine_cache_directory(device_index) / "timing.cache"
        timing_cache = _attach_timing_cache(config, timing_cache_path)

        pop_error_messages()  # discard earlier errors
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise DeviceError(
                f"TensorRT could not build {path} ({pop_error_messages()}). "
                f"If memory ran out, try a maximum batch size below {max_batch_size}."
            )
        try:
            write_files({timing_cache_path: bytes(timing_cache.serialize())})
        except OSError as error:  # an embedded device's home directory may be read-only, and the plan is still valid
            log.warning("The timing cache was not saved: %s", error)
        return bytes(plan)


def check_serialized_engine(plan: bytes, path: Path, device_index: int) -> None:
    """Run a plan as `Explainer` would, and compare it with the reference outputs in the ONNX file at `path`.

    Raises:
        DeviceError: An output differs.
        ModelError: The reference outputs are corrupt.
    """
    with tempfile.TemporaryDirectory() as directory:
        engine_path = Path(directory, path.with_suffix(".engine").name)
        engine_path.write_bytes(plan)
        with TensorRTRuntime(engine_path, device_index) as runtime:
            violations = check_runtime(runtime, path)
    if violations:
        raise DeviceError(
            f"The engine that TensorRT {import_tensorrt().__version__} built from {path} gives wrong results, so it "
            f"was not written: {'; '.join(violations)}. Export at a higher precision, or use another TensorRT version."
        )


def _parse_graph(parser: Any, network: Any, path: Path) -> None:
    if not parser.parse_from_file(str(path)):  # by path, so that the parser finds external weight files
        reason = parser.get_error(0).desc() if parser.num_errors else pop_error_messages()
        reason = " ".join(reason.split())[:_MAX_PARSER_ERROR_LENGTH]
        raise ModelError(f"TensorRT cannot parse {path} ({reason}). Copy or export it again.")
    if "card" not in [network.get_output(index).name for index in range(network.num_outputs)]:
        raise create_missing_card_error(path)


def _add_profiles(builder: Any, network: Any, config: Any, max_batch_size: int) -> None:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    item_shapes = {tensor.name: tuple(tensor.shape)[1:] for tensor in inputs if tensor.shape[0] < 0}
    if not item_shapes:
        return
    batch_sizes = [1] if max_batch_size == 1 else [max_batch_size, 1]
    for batch_size in batch_sizes:
        profile = builder.create_optimization_profile()
        for name, item_shape in item_shapes.items():
            profile.set_shape(name, (1, *item_shape), (batch_size, *item_shape), (batch_size, *item_shape))
        if config.add_optimization_profile(profile) < 0:
            raise ModelError(f"TensorRT rejects batch sizes of 1 to {batch_size} ({pop_error_messages()}).")


def _attach_timing_cache(config: Any, path: Path) -> Any:
    """Attach the timing cache at `path`, or an empty one if that is missing or unusable, and return it."""
    timing_cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    if timing_cache is None or not config.set_timing_cache(timing_cache, False):
        timing_cache = config.create_timing_cache(b"")
        config.set_timing_cache(timing_cache, False)
    return timing_cache


def _get_engine_cache_directory(device_index: int) -> Path:
    """Return a directory for this TensorRT version and GPU model, to which plans and timings are specific."""
    description = f"{import_tensorrt().__version__} {gpu.describe_device(device_index)}"
    return get_cache_directory() / "engines" / re.sub(r"[^\w.]+", "-", description)


def get_cached_engine(path: Path, device_index: int, rebuild: bool = False) -> Path:
    """Return the path of the cached engine for an ONNX file. It is built if it is missing or `rebuild` is true."""
    graph_hash = hashlib.sha256(read_gpu_graph(path)).hexdigest()[:DIGEST_LENGTH]
    engine_path = _get_engine_cache_directory(device_index) / f"{graph_hash}.engine"
    if rebuild or not engine_path.exists():
        log.warning("Building a TensorRT engine for %s. This takes minutes, once.", path)
        plan = build_serialized_engine(path, device_index)
        check_serialized_engine(plan, path, device_index)
        write_files({engine_path: plan})
    return engine_path
