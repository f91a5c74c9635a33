"""Reading what timm, torchvision and Hugging Face models state about themselves.

Each reader also returns the library's own transform, against which `probing` checks what was read.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image

from sdk.core.dependencies import import_optional
from sdk.errors import InvalidArgumentError, ModelError
from sdk.models.classifier import Classifier

_MIN_UNCROPPED_EDGE_LENGTH = 384  # the ResNet and ConvNeXt image processors crop only smaller inputs
_LEVIT_RESIZE_FACTOR = 256 / 224
_BLACK = (0, 0, 0)

Fields = dict[str, Any]
"""Values for the fields of `Classifier`, by name."""
Transform = Callable[[Image.Image], Mapping[str, torch.Tensor]]
"""Converts an image to a model's inputs, with a batch of one. The image is under "pixel_values"."""


@dataclass(frozen=True)
class ModelMetadata:
    """What a model states about itself.

    Attributes:
        preprocessing: The fields of `Classifier` that describe the input.
        transform: The library's own preprocessing, which `preprocessing` must reproduce.
        labels: The class names. They do not apply if the head was replaced by one of another size.
        output: "softmax" or "sigmoid", or None if it is not stated.
        pretrained_output_count: For a timm model, the number of outputs of its pretrained head.
        forward_options: Keyword arguments for each call of the model.
    """

    preprocessing: Fields = field(default_factory=dict)
    transform: Transform | None = None
    labels: list[str] | None = None
    output: str | None = None
    pretrained_output_count: int | None = None
    forward_options: dict[str, Any] = field(default_factory=dict)


def read_model_metadata(module: Any, classifier: Classifier) -> ModelMetadata:
    """Read the metadata of a timm or Hugging Face model. Any other module has none.

    Args:
        module: The model, without wrappers.
        classifier: The user's description of it. If it states all preprocessing, no transform is loaded.

    Raises:
        ModelError: The model is not a classifier, or its preprocessing cannot be reproduced.
        InvalidArgumentError: The model may be a regression, and `classifier.output` is None.
    """
    if getattr(module, "pretrained_cfg", None):
        config = module.pretrained_cfg
        preprocessing, transform = _read_timm_preprocessing(module, config, classifier)
        labels = _read_timm_labels(config)
        return ModelMetadata(preprocessing, transform, labels, pretrained_output_count=config.get("num_classes", 0))
    if getattr(getattr(module, "config", None), "id2label", None):
        return _read_transformers_metadata(module, classifier)
    return ModelMetadata()


def read_torchvision_metadata(weights: Any) -> ModelMetadata:
    """Read the metadata of a member of a torchvision weights enumeration."""
    transform = weights.transforms()
    preprocessing = {
        "size": (transform.crop_size[0], transform.crop_size[-1]),
        "resize": transform.resize_size[0],
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
    }
    return ModelMetadata(preprocessing, _add_batch_axis(transform), weights.meta["categories"], "softmax")


def _add_batch_axis(transform: Callable[[Image.Image], torch.Tensor]) -> Transform:
    return lambda image: {"pixel_values": transform(image)[None]}


def _read_timm_preprocessing(module: Any, config: Fields, classifier: Classifier) -> tuple[Fields, Transform | None]:
    timm_data = import_optional("timm.data", "train")
    data_config = timm_data.resolve_data_config(pretrained_cfg=config)
    size = classifier.size or _get_timm_input_size(module, data_config)
    resized_size = tuple(math.floor(edge_length / data_config["crop_pct"]) for edge_length in size)
    fields = {name: data_config[name] for name in ("interpolation", "mean", "std")}
    fields |= {"size": size, "resize": resized_size}
    if data_config["crop_mode"] == "border":
        fields |= {"resize_mode": "contain", "pad_color": [round(255 * mean) for mean in data_config["mean"]]}
    elif data_config["crop_mode"] != "squash":
        fields |= {"resize": resized_size[0]} if resized_size[0] == resized_size[1] else {"resize_mode": "cover"}
    if data_config["crop_pct"] > 1:
        fields.setdefault("pad_color", _BLACK)
    if classifier.states_preprocessing:
        return fields, None
    transform = timm_data.create_transform(**data_config | {"input_size": (data_config["input_size"][0], *size)})
    return fields, _add_batch_axis(transform)


def _get_timm_input_size(module: Any, data_config: Fields) -> tuple[int, ...]:
    """Return the size that the model was built for. `pretrained_cfg` does not follow the argument `img_size`."""
    if get_input_config := getattr(import_optional("timm.models", "train"), "get_model_input_config", None):
        return tuple(get_input_config(module)["input_size"][1:])
    built_size = getattr(getattr(module, "patch_embed", None), "img_size", None)  # before timm 1.1
    return tuple(built_size or data_config["input_size"][1:])


def _read_timm_labels(config: Fields) -> list[str] | None:
    if names := config.get("label_names"):
        return [names.get(str(index), str(index)) for index in range(len(names))] if isinstance(names, dict) else names
    timm_data = import_optional("timm.data", "train")
    if subset := timm_data.infer_imagenet_subset(config):
        return [description.split(",")[0] for description in timm_data.ImageNetInfo(subset).label_descriptions()]
    return None


def _read_transformers_metadata(module: Any, classifier: Classifier) -> ModelMetadata:
    config = module.config
    labels = [config.id2label[index] for index in sorted(config.id2label)]
    if classifier.output is None and config.problem_type == "regression":
        raise ModelError("The model's `problem_type` is regression: its outputs are not class scores.")
    if classifier.output is None and config.problem_type is None and len(labels) == 1:
        raise InvalidArgumentError(
            "The model has one output and no `problem_type`, which transformers trains as a regression. "
            'If the output is the logit of a binary classifier, pass `output="sigmoid"`.'
        )
    output = "sigmoid" if config.problem_type == "multi_label_classification" else "softmax"
    if hasattr(module, "timm_model"):
        timm_config = getattr(config, "pretrained_cfg", None) or module.timm_model.pretrained_cfg
        preprocessing, transform = _read_timm_preprocessing(module.timm_model, timm_config, classifier)
        if config.problem_type:
            return ModelMetadata(preprocessing, transform, labels, output)
        has_placeholder_labels = labels[0] == "LABEL_0"
        pretrained_count = timm_config.get("num_classes", len(labels))
        return ModelMetadata(
            preprocessing, transform, None if has_placeholder_labels else labels, None, pretrained_count
        )

    forward_options = _get_forward_options(module, classifier.size)
    processor = None if classifier.states_preprocessing else _load_image_processor(config.name_or_path)
    if processor is None:
        return ModelMetadata(labels=labels, output=output, forward_options=forward_options)
    family = type(processor).__name__.partition("ImageProcessor")[0]
    settings = processor.to_dict()
    try:
        fields = _read_processor_geometry(family, settings) | _read_processor_normalization(family, settings)
    except (KeyError, TypeError) as error:
        raise create_preprocessing_error(f"{type(processor).__name__} has no fixed input size") from error
    return ModelMetadata(
        fields, lambda image: processor(image, return_tensors="pt"), labels, output, forward_options=forward_options
    )


def create_preprocessing_error(cause: str) -> ModelError:
    """Return the error for a transform that a card cannot describe."""
    return ModelError(
        f"The model's own preprocessing cannot be reproduced: {cause}. To use a resize, a center crop and a "
        "normalization in its place, pass all of `size=`, `resize=`, `mean=` and `std=`."
    )


def _get_forward_options(module: Any, size: object) -> dict[str, Any]:
    """Let a transformer interpolate its position embeddings, if `size` is not the size that it was built for."""
    built_size = np.ravel(getattr(module.config, "image_size", 0))
    is_resized = size is not None and (built_size != size).any()
    if is_resized and "interpolate_pos_encoding" in inspect.signature(module.forward).parameters:
        return {"interpolate_pos_encoding": True}
    return {}


def _load_image_processor(name: str) -> Any:
    """Return the processor, or None if the model was saved without one."""
    if not name:
        return None
    try:
        loader = import_optional("transformers", "train").AutoImageProcessor
        return loader.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        return None


def _read_processor_geometry(family: str, settings: Fields) -> Fields:
    resample = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR))
    fields: Fields = {"interpolation": resample.name.lower(), "rounding": "floor"}
    resize = settings["size"].get("shortest_edge") or _get_height_and_width(settings["size"])
    crop_fraction = settings.get("crop_pct") or 1
    if family == "Donut":
        return fields | {"size": resize, "resize": resize, "resize_mode": "contain", "pad_color": _BLACK}
    if not (settings.get("do_center_crop") and settings.get("crop_size")):
        if not isinstance(resize, int):
            return fields | {"size": resize, "resize": "stretch"}
        is_cropped = resize < _MIN_UNCROPPED_EDGE_LENGTH
        return fields | {"size": (resize, resize), "resize": int(resize / crop_fraction) if is_cropped else "stretch"}

    size = _get_height_and_width(settings["crop_size"])
    if family == "Levit" and isinstance(resize, int):
        resize = int(_LEVIT_RESIZE_FACTOR * resize)
    elif family == "PoolFormer":
        height, width = (int(length / crop_fraction) for length in np.broadcast_to(resize, 2))
        resize = height if height == width else (height, width)
    elif family == "PPLCNet" and settings.get("resize_short"):
        resize = (settings["resize_short"],) * 2
        fields["resize_mode"] = "cover"
    elif family == "Perceiver":  # it crops first, and its two sizes have the opposite meanings
        size, resize = resize, min(size)
    if (np.less(resize, size)).any():
        fields["pad_color"] = _BLACK
    return fields | {"size": size, "resize": resize}


def _get_height_and_width(size: Mapping[str, int]) -> tuple[int, int]:
    return size["height"], size["width"]


def _read_processor_normalization(family: str, settings: Fields) -> Fields:
    """Convert the processor's statistics, which apply to its rescaled pixels, to statistics for pixels in [0, 1]."""
    max_value = 255 * settings["rescale_factor"] if settings.get("do_rescale") else 255
    mean = np.ravel(settings["image_mean"] if settings.get("do_normalize") else 0.0)
    std = np.ravel(settings["image_std"] if settings.get("do_normalize") else 1.0)
    if settings.get("do_rescale") and settings.get("rescale_offset"):
        mean = mean + 1
    if settings.get("include_top"):  # EfficientNet divides by the standard deviation a second time
        std = std * np.ravel(settings["image_std"])
    if family == "PPLCNet":  # it reverses the channels after it normalizes them
        return {"mean": mean[::-1] / max_value, "std": std[::-1] / max_value, "bgr": True}
    return {"mean": mean / max_value, "std": std / max_value, "bgr": bool(settings.get("do_flip_channel_order"))}
