"""Establishing how a module is called and what it returns, by running it. The live runtime and export share this."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sdk.core import gpu
from sdk.errors import InvalidArgumentError, ModelError, summarize_error
from sdk.models.classifier import PROBE_COUNT, Classifier, Normalisation, generate_probe_images
from sdk.models.labels import list_labels
from sdk.runtimes.pytorch.metadata import ModelMetadata, read_model_metadata
from sdk.runtimes.pytorch.modules import (
    get_device_and_dtype,
    normalize_pixels,
    require_module,
    unwrap_module,
    use_eval_mode,
)
from sdk.runtimes.pytorch.outputs import flatten_outputs, select_output
from sdk.runtimes.pytorch.transform_check import check_inputs, check_outputs

_FORWARD_ERRORS = (RuntimeError, AssertionError, ValueError, TypeError, IndexError)
# Cross-entropy leaves the mean of a new head's logits near zero, since its gradient sums to zero over the classes.
# Binary cross-entropy makes the logits of all absent classes negative.
_MAX_SIGMOID_MEAN_LOGIT = -1.0


@dataclass(frozen=True)
class ProbedModule:
    """A module, and how to get class scores from it.

    Attributes:
        classifier: The user's description, completed with what the module states.
        module: The module, without wrappers for parallelism or compilation.
        channel_count: The number of channels that it takes, 1 or 3.
        forward_options: Keyword arguments for each call.
        output_name: The key of the class scores in `flatten_outputs`.
        probe_outputs: The class scores of `generate_probe_images`, float32 [PROBE_COUNT, outputs].
    """

    classifier: Classifier
    module: torch.nn.Module
    channel_count: int
    forward_options: dict[str, Any]
    output_name: str
    probe_outputs: NDArray[np.float32]

    def extract_scores(self, result: object) -> torch.Tensor:
        """Return the class scores in a result of the module, in the shape that the module gave them."""
        scores = flatten_outputs(result)[self.output_name]
        return scores.dequantize() if scores.is_quantized else scores


def probe_module(classifier: Classifier, metadata: ModelMetadata | None = None) -> ProbedModule:
    """Complete and check the description of a module, on the device that the module is on.

    Args:
        classifier: The module, and what the user states about it.
        metadata: What the module's library states. By default it is read from the module.

    Raises:
        ModelError: The model is not an image classifier, or its own preprocessing cannot be reproduced.
        InvalidArgumentError: The description is incomplete, or contradicts the module.
    """
    module = unwrap_module(require_module(classifier.model))
    metadata = metadata or read_model_metadata(module, classifier)
    completed = classifier.with_defaults(**_adapt_preprocessing(classifier, metadata.preprocessing))
    preprocessing, normalization = completed.get_preprocessing()
    labels = metadata.labels if classifier.labels is None else list_labels(classifier.labels)
    with use_eval_mode(module), torch.no_grad():
        channel_count, outputs = _run_probe_images(module, preprocessing.size, normalization, metadata.forward_options)
        name = select_output(outputs, PROBE_COUNT, classifier.output_name, len(labels) if labels else None)
        probe_outputs = outputs[name].dequantize().float().reshape(PROBE_COUNT, -1).cpu().numpy()
        completed = _complete_outputs(completed, metadata, probe_outputs, module)
        probed = ProbedModule(completed, module, channel_count, metadata.forward_options, name, probe_outputs)
        if metadata.transform and not classifier.states_preprocessing:
            _check_transform(probed, metadata)
    return probed


def _adapt_preprocessing(classifier: Classifier, stated: dict[str, Any]) -> dict[str, Any]:
    """Return the stated fields that still apply beside the user's. A new size keeps the crop's proportion."""
    if classifier.resize is not None:
        return {name: value for name, value in stated.items() if name not in ("resize_mode", "pad_color")}
    if not stated or classifier.size in (None, stated["size"]) or stated["resize"] == "stretch":
        return stated
    height, width = (np.multiply(classifier.size, stated["resize"]) // stated["size"]).tolist()
    if not isinstance(stated["resize"], int):
        return stated | {"resize": (height, width)}
    return stated | ({"resize": height} if height == width else {"resize": (height, width), "resize_mode": "cover"})


def _run_probe_images(
    module: torch.nn.Module, size: tuple[int, int], normalization: Normalisation, forward_options: dict[str, Any]
) -> tuple[int, dict[str, torch.Tensor]]:
    """Return the number of channels that the module takes, and its outputs for the probe images."""
    device, dtype = get_device_and_dtype(module)
    pixels = torch.from_numpy(generate_probe_images(size)).to(device)

    def run_module(channel_count: int, statistics: Normalisation) -> dict[str, torch.Tensor] | Exception:
        try:
            images = normalize_pixels(pixels, statistics, channel_count).to(dtype).contiguous()
            return flatten_outputs(module(images, **forward_options))
        except torch.cuda.OutOfMemoryError as error:
            raise gpu.create_out_of_memory_error(device.index) from error
        except _FORWARD_ERRORS as error:
            return error

    color_outputs = run_module(3, normalization)
    if not _has_batch_axis(color_outputs):  # a module that flattens its input may read three channels as three images
        gray_outputs = run_module(1, Normalisation(normalization.mean[:1], normalization.std[:1]))
        if _has_batch_axis(gray_outputs):
            assert isinstance(gray_outputs, dict)
            if len(normalization.mean) > 1 or len(normalization.std) > 1:
                raise InvalidArgumentError(
                    f"The module takes one channel, but its mean is {normalization.mean} and its std is "
                    f"{normalization.std}. Pass one number each for `mean=` and `std=`."
                )
            return 1, gray_outputs
    if isinstance(color_outputs, Exception):
        raise ModelError(
            f"The module cannot take RGB or grayscale images of size {size} ({summarize_error(color_outputs)})."
        ) from color_outputs
    return 3, color_outputs


def _has_batch_axis(outputs: dict[str, torch.Tensor] | Exception) -> bool:
    return isinstance(outputs, dict) and any(tensor.shape[:1] == (PROBE_COUNT,) for tensor in outputs.values())


def _complete_outputs(
    classifier: Classifier, metadata: ModelMetadata, probe_outputs: NDArray, module: torch.nn.Module
) -> Classifier:
    """Add the stated labels and output type, as far as they apply to the head that the module has now."""
    output_count = probe_outputs.shape[1]
    has_stated_head = metadata.labels is not None and len(metadata.labels) == output_count
    output = metadata.output
    if metadata.pretrained_output_count is not None and classifier.output is None:
        _check_timm_head(classifier, metadata, probe_outputs, getattr(module, "timm_model", module))
        output = "softmax"
    return classifier.with_defaults(labels=metadata.labels if has_stated_head else None, output=output)


def _check_timm_head(classifier: Classifier, metadata: ModelMetadata, probe_outputs: NDArray, module: Any) -> None:
    """Raise unless the outputs of a timm model, which states no output type, are the logits of exclusive classes."""
    output_count = probe_outputs.shape[1]
    head = module.get_classifier() if hasattr(module, "get_classifier") else None
    if isinstance(head, torch.nn.Identity):
        raise ModelError(f"The timm model has no classifier: its {output_count} outputs are an embedding.")
    is_pretrained_head = output_count == metadata.pretrained_output_count
    if is_pretrained_head and metadata.labels is None and classifier.labels is None:
        raise InvalidArgumentError(
            f"The timm model states no labels for its {output_count} outputs, which may be an embedding, as CLIP's "
            'are. If they are logits, pass `output="softmax"`, or `output="sigmoid"` for a multi-label model.'
        )
    # Some ImageNet models are trained with binary cross-entropy, but their classes are exclusive.
    has_imagenet_head = is_pretrained_head and metadata.labels and not module.pretrained_cfg.get("label_names")
    if output_count > 1 and not has_imagenet_head and (probe_outputs.mean(1) < _MAX_SIGMOID_MEAN_LOGIT).all():
        raise InvalidArgumentError(
            f"The timm model's mean logit is {probe_outputs.mean():.1f}, as after multi-label training. Pass "
            '`output="sigmoid"` if an image can have several labels, otherwise `output="softmax"`.'
        )


def _check_transform(probed: ProbedModule, metadata: ModelMetadata) -> None:
    """Run the library's transform and the model beside our reading of them."""
    assert metadata.transform
    stated = Classifier(None, **metadata.preprocessing)
    if probed.channel_count == 1 and stated.mean is not None and np.size(stated.mean) > 1:
        return  # the transform is that of the RGB model from which this one was derived
    input_pairs = check_inputs(stated, metadata.transform, probed.channel_count)
    if stated.size != probed.classifier.size:
        return  # the model may no longer accept the stated size
    device, dtype = get_device_and_dtype(probed.module)

    def compute_scores(inputs: dict[str, torch.Tensor]) -> NDArray:
        others = {name: tensor.to(device) for name, tensor in inputs.items() if name != "pixel_values"}
        result = probed.module(inputs["pixel_values"].to(device, dtype), **others, **probed.forward_options)
        return probed.extract_scores(result).float().cpu().numpy().ravel()

    check_outputs(input_pairs, compute_scores)
