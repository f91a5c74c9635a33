"""Backbones: a timm model, a Hugging Face model or a user's module, behind one interface that returns NCHW maps."""

import copy
import difflib
import inspect
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from export.models.dilation import Dilation, plan_dilation
from export.models.feature_layout import FeatureLayout, generate_edge_probes, infer_feature_layout
from export.models.hugging_face import load_hugging_face_network, probe_image_processor
from export.models.truncation import Truncation, find_truncation
from sdk.core.dependencies import import_optional
from sdk.errors import InvalidArgumentError, ModelError, summarize_error
from sdk.models.classifier import Normalisation

logger = logging.getLogger("sidelight")


@dataclass(frozen=True)
class BackbonePreset:
    """A model name with its default input height and width."""

    name: str
    size: tuple[int, int]


BACKBONE_PRESETS = {
    "fast": BackbonePreset("mobilenetv3_large_100.ra_in1k", (224, 224)),
    "accurate": BackbonePreset("vit_small_patch14_reg4_dinov2.lvd142m", (224, 224)),
}
DEFAULT_BACKBONE = "accurate"
MIN_GRID_EDGE_LENGTH = 7

_DEFAULT_INPUT_SHAPE = (3, 224, 224)
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # as in Pillow's conversion to mode "L"
_INPUT_ERRORS = (RuntimeError, AssertionError, ValueError)

_EntryPoint = Literal["forward_features", "forward", "forward_intermediates", "base_model", "truncated"]


@dataclass(frozen=True)
class BackboneSpec:
    """The information needed to rebuild a backbone, other than its weights.

    Attributes:
        name: The timm or Hugging Face model name, or None for a user's module.
        size: The height and width of the input.
        normalisation: The normalization of the input.
    """

    name: str | None
    size: tuple[int, int]
    normalisation: Normalisation


class Backbone(nn.Module):
    """A frozen network that is always in evaluation mode. Its input channels and output layout are found by probing.

    Args:
        network: The network, which is modified in place.
        spec: Its name, input size and normalization.
        min_grid_edge_length: A network whose grid has fewer cells on an edge is dilated.

    Attributes:
        layout: Where the feature map is in the network's output, and its grid before dilation.
        dilation: How the grid is made finer, or None if it is fine enough.

    Raises:
        InvalidArgumentError: The network does not accept images of `spec.size`.
        ModelError: The network does not return a feature map.
    """

    def __init__(
        self, network: nn.Module, spec: BackboneSpec, min_grid_edge_length: int = MIN_GRID_EDGE_LENGTH
    ) -> None:
        super().__init__()
        # This attribute's name prefixes the `state_dict` keys, which are hashed into stored fingerprints.
        self.network: Any = network.float().cpu().eval()
        for parameter in network.parameters():  # TorchScript modules do not support `requires_grad_`
            parameter.requires_grad = False
        self.spec = spec
        self.dilation: Dilation | None = None
        self._is_grayscale = False
        self._truncation: Truncation | None = None
        probes = generate_edge_probes(spec.size)
        self._entry_point, self.layout = self._probe_network(probes)
        if min(self.layout.grid) < min_grid_edge_length:
            self.dilation = plan_dilation(network, self.extract_undilated_features, probes[:2], min_grid_edge_length)

    @property
    def grid(self) -> tuple[int, int]:
        """The height and width of the feature map that `forward` returns."""
        return (self.dilation or self.layout).grid

    def train(self, mode: bool = True) -> "Backbone":
        """Remain in evaluation mode for any `mode`."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        """Map normalized float32 images [batch, 3, height, width] to [batch, channels, grid_height, grid_width]."""
        if self.dilation:
            return self.dilation.extract_features(self.network, self.extract_undilated_features, images)
        return self.extract_undilated_features(images)

    def extract_undilated_features(self, images: Tensor) -> Tensor:
        """Like `forward`, but at the network's own stride."""
        return self.layout.extract_map(self._call_network(self._entry_point, images))

    def _call_network(self, entry_point: _EntryPoint, images: Tensor) -> object:
        if self._is_grayscale:
            weights = _LUMA_WEIGHTS[::-1] if self.spec.normalisation.bgr else _LUMA_WEIGHTS
            images = (images * images.new_tensor(weights)[:, None, None]).sum(1, keepdim=True)
        if entry_point == "forward_features":
            return self.network.forward_features(images)
        if entry_point == "forward_intermediates":
            return self.network.forward_intermediates(images, indices=1, norm=True, intermediates_only=True)
        if entry_point == "truncated":
            self._truncation = self._truncation or find_truncation(self.network, images)
            return self._truncation.extract_features(self.network, images) if self._truncation else None
        module = self.network.base_model if entry_point == "base_model" else self.network
        # Without this option, a Hugging Face transformer accepts only the size at which it was trained.
        if hasattr(module, "config") and "interpolate_pos_encoding" in inspect.signature(module.forward).parameters:
            return module(images, interpolate_pos_encoding=True)
        return module(images)

    def _list_entry_points(self) -> Iterator[_EntryPoint]:
        yield "forward_features" if hasattr(self.network, "forward_features") else "forward"
        if hasattr(self.network, "forward_intermediates"):  # PiT's `forward_features` returns only the class token
            yield "forward_intermediates"
        if hasattr(self.network, "base_model"):  # a Hugging Face classifier
            yield "base_model"
        yield "truncated"  # any other classifier

    def _probe_network(self, probes: Tensor) -> tuple[_EntryPoint, FeatureLayout]:
        for entry_point in self._list_entry_points():
            if layout := infer_feature_layout(self._probe_input_channels(entry_point, probes), probes):
                return entry_point, layout
        raise ModelError(
            "The backbone returns no feature map. It must return one with channels first or last, or one token for "
            "each patch, alone or in a tuple, dict or dataclass, or pass one between its layers."
        )

    def _probe_input_channels(self, entry_point: _EntryPoint, probes: Tensor) -> object:
        """Return the network's output for RGB probes, or for grayscale probes if it rejects those."""
        errors = []
        for is_grayscale in (False, True):
            self._is_grayscale = is_grayscale
            try:
                return self._call_network(entry_point, probes.clone())
            except _INPUT_ERRORS as error:
                errors.append(error)
        raise InvalidArgumentError(
            f"The backbone accepts neither RGB nor grayscale images of size {self.spec.size} "
            f"({summarize_error(errors[0])}). Pass another `size=`."
        ) from errors[0]


def create_backbone(
    source: str | nn.Module, size: tuple[int, int] | None = None, normalisation: Normalisation | None = None
) -> Backbone:
    """Create a frozen backbone whose grid has at least `MIN_GRID_EDGE_LENGTH` cells on each edge.

    Args:
        source: A key of `BACKBONE_PRESETS`, a timm model name, a Hugging Face repository or directory, or a module,
            which is copied.
        size: The height and width of the input. The default is the preset's or the model's own, or else 224 × 224.
        normalisation: The default is the model's own normalization, or else ImageNet's.

    Returns:
        The backbone, in float32 on the CPU.

    Raises:
        InvalidArgumentError: timm has no such model, or the network does not accept images of `size`.
        ModelError: The weights cannot be loaded, or the network does not return a feature map.
    """
    backbone = Backbone(*load_network(source, size, normalisation))
    if backbone.dilation:
        logger.info(
            "At %d×%d the backbone's grid is %d×%d. Dilating its last strides gives %d×%d, with the same weights.",
            *backbone.spec.size,
            *backbone.layout.grid,
            *backbone.grid,
        )
    return backbone


def restore_backbone(source: str | nn.Module, spec: BackboneSpec, grid: tuple[int, int]) -> Backbone:
    """Rebuild the backbone of a checkpoint. Release 0.2.0 did not dilate, so the stored `grid` sets the minimum.

    Args:
        source: The name or the module that was used in training.
        spec: The checkpoint's backbone.
        grid: The checkpoint's grid.

    Raises:
        ModelError: The backbone cannot be loaded, or has another grid.
    """
    network, spec = load_network(source, spec.size, spec.normalisation)
    backbone = Backbone(network, spec, min(*grid, MIN_GRID_EDGE_LENGTH))
    if backbone.grid != tuple(grid):
        raise ModelError(
            f"This backbone has the grid {backbone.grid}, but the head was trained on {grid}. "
            "Attach the backbone that was used in training, or train again."
        )
    return backbone


def load_network(
    source: str | nn.Module, size: tuple[int, int] | None, normalisation: Normalisation | None
) -> tuple[nn.Module, BackboneSpec]:
    """Load or copy the network of `create_backbone`, and resolve the defaults of its arguments."""
    name = None
    if isinstance(source, Backbone):
        return copy.deepcopy(source.network), replace(
            source.spec, size=size or source.spec.size, normalisation=normalisation or source.spec.normalisation
        )
    if isinstance(source, nn.Module):
        network = copy.deepcopy(source)
    else:
        name = source.removeprefix("timm/")
        if preset := BACKBONE_PRESETS.get(name):
            name = preset.name
            size = size or preset.size
        if ":" not in name and ("/" in name or (Path(name) / "config.json").is_file()):
            network = load_hugging_face_network(name)
        else:
            network = create_timm_model(name, True, size, num_classes=0)
    default_size, default_normalization = (size, normalisation) if size and normalisation else _read_defaults(network)
    return network, BackboneSpec(name, size or default_size, normalisation or default_normalization)


def create_timm_model(name: str, pretrained: bool, size: tuple[int, int] | None = None, **options: Any) -> nn.Module:
    """Create a timm model.

    Args:
        name: A registered model name, or a name with a source prefix such as "hf-hub:".
        pretrained: Whether to load pretrained weights, which may download them.
        size: The height and width of the input. It is used only by architectures with a fixed input size.
        **options: Passed to `timm.create_model`.

    Raises:
        InvalidArgumentError: timm has no model called `name`.
        ModelError: The model or its weights cannot be loaded.
    """
    timm = import_optional("timm", "train")
    has_source_prefix = ":" in name
    if not has_source_prefix and not timm.is_model(name):
        close_matches = difflib.get_close_matches(name, timm.list_models(), n=3)
        hint = f" Did you mean {', '.join(close_matches)}?" if close_matches else ""
        raise InvalidArgumentError(f"timm has no model {name!r}.{hint}")
    try:
        config = None if has_source_prefix else timm.get_pretrained_cfg(name)
        if size and config and config.fixed_input_size and size != config.input_size[1:]:
            options["img_size"] = size
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # a failed download raises the exceptions of several libraries
        raise ModelError(
            f"{name} could not be loaded ({summarize_error(error)}). Check the name and the network connection."
        ) from error


def _read_defaults(network: nn.Module) -> tuple[tuple[int, int], Normalisation]:
    """Return the input size and the normalization that a network states, or else ImageNet's."""
    if config := getattr(network, "pretrained_cfg", None):
        _, height, width = config.get("input_size", _DEFAULT_INPUT_SHAPE)
        return (height, width), Normalisation(tuple(config["mean"]), tuple(config["std"]))
    if repository := getattr(network, "name_or_path", None):
        return probe_image_processor(repository)
    return _DEFAULT_INPUT_SHAPE[1:], Normalisation()
