"""PyTorch to ONNX, with a check that the graph reproduces the module's outputs at any batch size."""

import io
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from export.graph.builder import GraphBuilder
from export.graph.image_input import IMAGE_NAME, add_image_input
from sdk.errors import ModelError, summarize_error
from sdk.models.classifier import Normalisation, check_finite, generate_probe_images
from sdk.runtimes.onnxruntime.session import create_cpu_session
from sdk.runtimes.pytorch.modules import is_quantized, normalize_pixels, use_eval_mode
from sdk.runtimes.pytorch.probing import ProbedModule

OPSET = 18
_TRACE_BATCH_SIZE = 2  # torch.export treats a dimension of size 1 as fixed.
_OUTPUT_TOLERANCE = 2e-3  # A fraction of the largest absolute output.
_QUANTIZED_OUTPUT_TOLERANCE = 0.1  # PyTorch and ONNX Runtime round the activations differently.


class _PostprocessedModule(nn.Module):
    """The attribute `module` and the argument `images` become tensor names, and so part of a fingerprint."""

    def __init__(self, module: nn.Module, postprocess: Callable[[Any], Tensor], options: Mapping[str, Any]) -> None:
        super().__init__()
        self.module = module
        self.postprocess = postprocess
        self.options = options

    def forward(self, images: Tensor) -> Tensor:
        return self.postprocess(self.module(images, **self.options))


def trace_module(
    module: nn.Module,
    example_inputs: Sequence[Tensor],
    has_dynamic_batch: Sequence[bool],
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> onnx.ModelProto:
    """Export a module to ONNX in evaluation mode.

    Args:
        module: The module to export.
        example_inputs: The positional arguments of one call.
        has_dynamic_batch: For each input, whether its first axis may have any size.
        input_names: Names for the graph's inputs. By default PyTorch selects them.
        output_names: Names for the graph's outputs. By default PyTorch selects them.

    Raises:
        ModelError: PyTorch cannot export the module.
    """
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    dynamic_shapes = tuple({0: torch.export.Dim.DYNAMIC} if is_dynamic else None for is_dynamic in has_dynamic_batch)
    try:
        with warnings.catch_warnings(), use_eval_mode(module), torch.no_grad():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module,
                tuple(example_inputs),
                dynamic_shapes=dynamic_shapes,
                input_names=input_names,
                output_names=output_names,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(
            f"PyTorch cannot export this model to ONNX ({summarize_error(error.__cause__ or error)}). "
            "torch.onnx.export shows the full report."
        ) from error
    assert program
    return program.model_proto


def trace_network(
    module: nn.Module,
    postprocess: Callable[[Any], Tensor],
    size: tuple[int, int],
    normalization: Normalisation,
    channel_count: int = 3,
    forward_options: Mapping[str, Any] | None = None,
) -> onnx.ModelProto:
    """Export an image network as a graph from `image` to `postprocess(module(normalized image))`.

    Args:
        module: A network that takes normalized float32 [batch, channel_count, height, width].
        postprocess: Converts the module's return value to one tensor.
        size: The height and width of the input.
        normalization: The normalization that the graph applies to its uint8 [batch, height, width, 3] input.
        channel_count: 3, or 1 for a network that takes the luma.
        forward_options: Keyword arguments for the module.

    Raises:
        ModelError: The module cannot be exported, or the graph does not reproduce its outputs.
    """
    network = _PostprocessedModule(module, postprocess, forward_options or {})
    pixels = generate_probe_images(size)
    images = normalize_pixels(torch.from_numpy(pixels), normalization, channel_count).contiguous()
    with use_eval_mode(network), torch.no_grad():
        expected = network(images).numpy()
    check_finite(expected)
    has_script = any(isinstance(submodule, torch.jit.ScriptModule) for submodule in module.modules())
    if has_script or is_quantized(module):
        builder = GraphBuilder(_trace_with_torchscript(network, images[:_TRACE_BATCH_SIZE]))
    else:
        builder = GraphBuilder(trace_module(network, [images[:_TRACE_BATCH_SIZE]], has_dynamic_batch=[True]))
    add_image_input(builder, size, normalization)
    model = builder.to_proto()
    _check_outputs(model, pixels, expected, _QUANTIZED_OUTPUT_TOLERANCE if is_quantized(module) else _OUTPUT_TOLERANCE)
    return model


def trace_probed_module(probed: ProbedModule) -> onnx.ModelProto:
    """Export a classifier, which is on the CPU, as a graph from `image` to its scores [batch, outputs]."""
    preprocessing, normalization = probed.classifier.get_preprocessing()
    is_squeezed = _is_batch_axis_squeezed(probed, preprocessing.size)

    def extract_logits(result: object) -> Tensor:
        # A needless reshape would change the graph, and so the fingerprint.
        scores = probed.extract_scores(result)
        if is_squeezed or scores.ndim > 2:
            return scores.reshape(-1, probed.probe_outputs.shape[1])
        return scores[:, None] if scores.ndim == 1 else scores

    return trace_network(
        probed.module, extract_logits, preprocessing.size, normalization, probed.channel_count, probed.forward_options
    )


def _is_batch_axis_squeezed(probed: ProbedModule, size: tuple[int, int]) -> bool:
    with use_eval_mode(probed.module), torch.no_grad():
        result = probed.module(torch.zeros(1, probed.channel_count, *size), **probed.forward_options)
    return probed.extract_scores(result).shape[:1] != (1,)


def _trace_with_torchscript(network: nn.Module, images: Tensor) -> onnx.ModelProto:
    """Export with PyTorch's earlier exporter, since `torch.export` reads neither TorchScript nor quantized layers."""
    file = io.BytesIO()
    try:
        with warnings.catch_warnings(), use_eval_mode(network), torch.no_grad():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                torch.jit.trace(network, images, check_trace=False),
                (images,),
                file,  # type: ignore[arg-type]
                input_names=["images"],
                dynamic_axes={"images": {0: "batch"}},
                opset_version=OPSET,
                dynamo=False,
            )
    except RuntimeError as error:
        raise ModelError(f"PyTorch cannot export this model to ONNX ({summarize_error(error)}).") from error
    model = onnx.load_from_string(file.getvalue())
    for node in model.graph.node:
        node.ClearField("doc_string")  # it may hold a stack trace, with the paths of this machine
    return model


def _check_outputs(model: onnx.ModelProto, pixels: NDArray[np.uint8], expected: NDArray, tolerance: float) -> None:
    session = create_cpu_session(model.SerializeToString())
    for batch_size in (1, len(pixels)):
        try:
            actual = session.run(None, {IMAGE_NAME: pixels[:batch_size]})[0]
            np.testing.assert_allclose(actual, expected[:batch_size], atol=tolerance * np.abs(expected).max())
        except Exception as error:
            raise ModelError(
                f"At batch size {batch_size}, the exported graph does not reproduce the module's outputs "
                f"({summarize_error(error)}). Look for a fixed batch size or a data-dependent branch in its "
                "forward method."
            ) from error
