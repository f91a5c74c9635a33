"""A deserialized TensorRT engine, and the description of its tensors and optimization profiles."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from sdk.core import gpu
from sdk.errors import ModelError
from sdk.runtimes.base import create_missing_card_error
from sdk.runtimes.tensorrt.library import create_api_object, import_tensorrt, pop_error_messages

_ONNX_PREFIX = b"\x08"  # the protobuf tag of ir_version


class BatchProfile(NamedTuple):
    """A range of batch sizes within one optimization profile."""

    profile_index: int
    min_batch_size: int
    max_batch_size: int


class Engine:
    """An engine file, loaded on the current device.

    Attributes:
        cuda_engine: The `tensorrt.ICudaEngine`.
        device_index: The GPU that it is loaded on.
        input_shapes: The shape of each input, with 0 for a dynamic dimension.
        output_names: The names of the outputs.
        dynamic_input_names: The inputs whose batch size is dynamic.
        batch_input_name: The input whose first dimension is the batch size of a call.
        profiles: A profile for the smallest batch size alone, then one for larger batches if the engine accepts any.

    Raises:
        ModelError: The file is not an engine for this GPU and TensorRT version, or has no card.
        DeviceError: TensorRT cannot start, or the device is out of memory.
    """

    def __init__(self, path: Path, device_index: int) -> None:
        trt = import_tensorrt()
        self.device_index = device_index
        self._runtime = create_api_object(trt.Runtime)  # it must outlive the engine
        self.cuda_engine = cuda_engine = _deserialize_engine(self._runtime, path, device_index)

        names = [cuda_engine.get_tensor_name(index) for index in range(cuda_engine.num_io_tensors)]
        self.output_names = [name for name in names if cuda_engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
        if "card" not in self.output_names:
            raise create_missing_card_error(path)
        input_names = [name for name in names if name not in self.output_names]
        self.input_shapes = {
            name: tuple(max(length, 0) for length in cuda_engine.get_tensor_shape(name)) for name in input_names
        }
        self.dynamic_input_names = [name for name, shape in self.input_shapes.items() if shape[0] == 0]
        # Without shape options, `trtexec` builds for one fixed batch size, and no input is dynamic.
        self.batch_input_name = self.dynamic_input_names[0] if self.dynamic_input_names else input_names[-1]
        self.profiles = self._select_profiles()

    def _select_profiles(self) -> list[BatchProfile]:
        if not self.dynamic_input_names:
            batch_size = self.input_shapes[self.batch_input_name][0]
            return [BatchProfile(0, batch_size, batch_size)]
        profiles = []
        for index in range(self.cuda_engine.num_optimization_profiles):
            min_shape, _, max_shape = self.cuda_engine.get_tensor_profile_shape(self.batch_input_name, index)
            profiles.append(BatchProfile(index, min_shape[0], max_shape[0]))
        smallest = min(profiles, key=lambda profile: (profile.min_batch_size, profile.max_batch_size))
        largest = max(profiles, key=lambda profile: profile.max_batch_size)
        selected = [smallest._replace(max_batch_size=smallest.min_batch_size)]
        if largest.max_batch_size > smallest.min_batch_size:
            selected.append(largest)
        return selected


def _deserialize_engine(runtime: Any, path: Path, device_index: int) -> Any:
    plan = path.read_bytes()
    if plan.startswith(_ONNX_PREFIX):
        raise ModelError(f"{path} is an ONNX file, not an engine. Name it .onnx, then run `sidelight build` on it.")
    pop_error_messages()  # discard earlier errors
    cuda_engine = runtime.deserialize_cuda_engine(plan) if plan else None
    if cuda_engine is not None:
        return cuda_engine
    reason = pop_error_messages()
    if re.search("out ?of ?memory", reason, re.IGNORECASE):
        raise gpu.create_out_of_memory_error(device_index)
    raise ModelError(
        f"{path} is truncated, or was built for another GPU or TensorRT than this one, "
        f"{import_tensorrt().__version__} ({reason}).\n"
        f"Build it on this machine: sidelight build {path.with_suffix('.onnx')} -o {path}"
    )
