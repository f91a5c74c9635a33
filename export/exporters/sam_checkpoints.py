"""Loading Segment Anything: a Hugging Face name or directory, or a checkpoint of the `segment-anything` package."""

import pickle
import re
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from sdk.errors import ModelError, summarize_error

DEFAULT_SAM = "facebook/sam2.1-hiera-tiny"
SAM2_EDGE_LENGTH = 512  # A quarter of the computation of its native 1024. Below this the masks degrade.

_SAM2_FEATURE_STRIDES = (4, 8, 16)
_SAM_PATCH_SIZE = 16
_SAM_MLP_RATIO = 4
_SAM_DECODER_NORM_EPSILON = 1e-5  # PyTorch's default, which the `segment-anything` package uses.

# Regular expressions that convert the `segment-anything` package's state dict keys to transformers', applied in order.
_KEY_SUBSTITUTIONS = (
    (r"^image_encoder\.blocks", "vision_encoder.layers"),
    (r"^image_encoder", "vision_encoder"),
    (r"patch_embed\.proj", "patch_embed.projection"),
    (r"\.norm(\d|_final)", r".layer_norm\1"),
    (r"neck\.0", "neck.conv1"),
    (r"neck\.1", "neck.layer_norm1"),
    (r"neck\.2", "neck.conv2"),
    (r"neck\.3", "neck.layer_norm2"),
    (r"mask_downscaling\.0", "mask_embed.conv1"),
    (r"mask_downscaling\.1", "mask_embed.layer_norm1"),
    (r"mask_downscaling\.3", "mask_embed.conv2"),
    (r"mask_downscaling\.4", "mask_embed.layer_norm2"),
    (r"mask_downscaling\.6", "mask_embed.conv3"),
    (r"output_upscaling\.0", "upscale_conv1"),
    (r"output_upscaling\.1", "upscale_layer_norm"),
    (r"output_upscaling\.3", "upscale_conv2"),
    (r"(head|mlps\.\d)\.layers\.0", r"\1.proj_in"),
    (r"(head|mlps\.\d)\.layers\.1", r"\1.layers.0"),
    (r"(head|mlps\.\d)\.layers\.2", r"\1.proj_out"),
    (r"point_embeddings", "point_embed"),
    (r"pe_layer\.positional_encoding_gaussian_matrix", "shared_embedding.positional_embedding"),
)


def load_sam(source: str) -> tuple[PreTrainedModel, int]:
    """Load SAM or SAM 2 without running code from its files.

    Args:
        source: A Hugging Face name or directory, or the path of a `segment-anything` checkpoint.

    Returns:
        The transformers model in evaluation mode, and the edge length of its square input in pixels.

    Raises:
        ModelError: `source` cannot be loaded, or is not Segment Anything.
    """
    if Path(source).is_file() or Path(source).suffix in (".pth", ".pt"):
        model = _load_checkpoint(Path(source))
        return model.eval(), model.config.vision_config.image_size
    transformers.logging.set_verbosity_error()  # SAM 2's video weights are omitted on purpose.
    try:
        model_type = transformers.PretrainedConfig.get_config_dict(source)[0].get("model_type")
        if model_type == "sam":
            model = transformers.SamModel.from_pretrained(source, attn_implementation="eager")
            return model.eval(), model.config.vision_config.image_size
        if model_type in ("sam2", "sam2_video"):
            return _load_sam2(source)
    except OSError as error:
        raise ModelError(f"{source} could not be loaded ({summarize_error(error)}). Check its name.") from error
    raise ModelError(f"{source} is not Segment Anything but a {model_type} model. Try {DEFAULT_SAM}.")


def _load_sam2(source: str) -> tuple[PreTrainedModel, int]:
    config = transformers.Sam2Config.from_pretrained(source)
    edge_length = min(SAM2_EDGE_LENGTH, config.prompt_encoder_config.image_size)
    config.prompt_encoder_config.image_size = edge_length
    config.vision_config.backbone_feature_sizes = [[edge_length // stride] * 2 for stride in _SAM2_FEATURE_STRIDES]
    model = transformers.Sam2Model.from_pretrained(source, config=config, attn_implementation="eager")
    return model.eval(), edge_length


def _load_checkpoint(path: Path) -> PreTrainedModel:
    try:
        state_dict = {_convert_key(key): value for key, value in torch.load(path, "cpu", weights_only=True).items()}
        positional_embedding = state_dict["prompt_encoder.shared_embedding.positional_embedding"]
        state_dict["shared_image_embedding.positional_embedding"] = positional_embedding
        model = transformers.SamModel(_infer_config(state_dict))
        model.load_state_dict(state_dict)
    except (pickle.UnpicklingError, EOFError, RuntimeError, KeyError, AttributeError, TypeError) as error:
        raise ModelError(
            f"{path} is not a checkpoint of the segment-anything package (ViT-B, L or H). "
            f"For SAM 2, give a Hugging Face name such as {DEFAULT_SAM}."
        ) from error
    return model


def _infer_config(state_dict: dict[str, Tensor]) -> "transformers.SamConfig":
    """Derive the architecture from the shapes of the weights, because a checkpoint has no configuration."""
    _, grid_size, _, hidden_size = state_dict["vision_encoder.pos_embed"].shape
    image_size = _SAM_PATCH_SIZE * grid_size
    # Each layer has a table of relative positions [2 × attention window − 1, head size].
    position_tables = [value for key, value in state_dict.items() if key.endswith("rel_pos_h")]
    global_layer_indices = [index for index, table in enumerate(position_tables) if len(table) == 2 * grid_size - 1]
    return transformers.SamConfig(
        vision_config={
            "image_size": image_size,
            "hidden_size": hidden_size,
            "mlp_dim": _SAM_MLP_RATIO * hidden_size,
            "num_hidden_layers": len(position_tables),
            "num_attention_heads": hidden_size // position_tables[0].shape[1],
            "global_attn_indexes": global_layer_indices,
        },
        prompt_encoder_config={"image_size": image_size},
        mask_decoder_config={"layer_norm_eps": _SAM_DECODER_NORM_EPSILON},
        attn_implementation="eager",
    )


def _convert_key(key: str) -> str:
    for pattern, replacement in _KEY_SUBSTITUTIONS:
        key = re.sub(pattern, replacement, key)
    return key
