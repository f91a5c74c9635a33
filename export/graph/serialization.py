"""Serializing and running a graph of any size. Weights that exceed ONNX's limit go to an external file."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from export.graph.builder import GraphBuilder
from sdk.runtimes.onnxruntime.session import Session, create_cpu_session

_MAX_EMBEDDED_BYTES = 1_900_000_000  # A protobuf message is limited to 2 GB.
_MIN_EXTERNAL_TENSOR_BYTES = 1024  # Shape inference reads smaller tensors, such as shapes and axes.
_ALIGNMENT_BYTES = 64  # Runtimes map the file into memory and read it with vector instructions.


class SerializedGraph(NamedTuple):
    """The contents of an ONNX file and of its external weights file.

    Attributes:
        model: The ONNX file.
        weights: The external weights, or no bytes if all weights are embedded.
        weights_name: The file name under which `model` refers to `weights`.
    """

    model: bytes
    weights: bytes
    weights_name: str

    def get_files(self, model_path: Path) -> dict[Path, bytes]:
        """Return the contents by path of the files to write, with the ONNX file first."""
        files = {model_path: self.model}
        if self.weights:
            files[model_path.with_name(self.weights_name)] = self.weights
        return files

    def create_session(self) -> Session:
        """Create a session on the CPU."""
        if not self.weights:
            return create_cpu_session(self.model)
        # ONNX Runtime 1.21, the oldest supported, takes an external weights file only from disk.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            model_path = Path(directory, "model.onnx")
            for path, contents in self.get_files(model_path).items():
                path.write_bytes(contents)
            return create_cpu_session(model_path)


def needs_external_weights(builder: GraphBuilder) -> bool:
    """Return whether a graph's weights are too large for one ONNX file."""
    return sum(tensor.nbytes for tensor in _get_tensors(builder).values()) >= _MAX_EMBEDDED_BYTES


def serialize_graph(builder: GraphBuilder, weights_name: str = "model.weights") -> SerializedGraph:
    """Serialize a graph. If it needs an external weights file, it refers to that file as `weights_name`."""
    builder.prune_and_sort()
    if not needs_external_weights(builder):
        return SerializedGraph(builder.to_proto().SerializeToString(), b"", weights_name)
    tensors = _get_tensors(builder)
    blocks = []
    offset = 0
    try:
        for value, tensor in tensors.items():
            if tensor.nbytes < _MIN_EXTERNAL_TENSOR_BYTES or tensor.dtype == ir.DataType.STRING:
                continue
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor(
                weights_name, offset, tensor.nbytes, tensor.dtype, shape=shape, name=str(value.name)
            )
            padding = bytes(-tensor.nbytes % _ALIGNMENT_BYTES)
            blocks += [tensor.tobytes(), padding]
            offset += tensor.nbytes + len(padding)
        model = builder.to_proto().SerializeToString()
    finally:
        for value, tensor in tensors.items():
            value.const_value = tensor
    return SerializedGraph(model, b"".join(blocks), weights_name)


def _get_tensors(builder: GraphBuilder) -> dict[ir.Value, ir.TensorProtocol]:
    return {value: value.const_value for value in builder.graph.initializers.values() if value.const_value is not None}
