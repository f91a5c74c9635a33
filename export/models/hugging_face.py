"""Hugging Face models as backbones. No code from a repository is executed."""

import numpy as np
from PIL import Image
from torch import nn

from sdk.core.dependencies import import_optional
from sdk.errors import ModelError, summarize_error
from sdk.models.classifier import Normalisation

_PROBE_SIZE = (256, 256)
_STATISTIC_DECIMALS = 5  # removes the rounding error of float32


def load_hugging_face_network(name: str) -> nn.Module:
    """Load the image encoder of a Hugging Face repository or directory, without its task head.

    Raises:
        ModelError: The model cannot be loaded, requires remote code, or has weights that the repository lacks.
    """
    model_class = import_optional("transformers", "train").AutoModel
    try:
        network, loading_info = model_class.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    except (OSError, ValueError) as error:
        raise ModelError(f"{name} cannot be loaded as a Hugging Face backbone ({summarize_error(error)}).") from error
    missing_keys = sorted(loading_info["missing_keys"])
    if any(not key.startswith("pooler.") for key in missing_keys):
        raise ModelError(f"{name} lacks weights of its backbone, such as {missing_keys[0]}. Pass the loaded module.")
    if missing_keys:
        network.pooler = None  # it is unused, and its random weights would change the fingerprint at each load
    encoder = getattr(network, "vision_model", network)
    encoder.name_or_path = name  # the image processor is loaded from there, and an inner encoder lacks it
    return encoder


def probe_image_processor(name: str) -> tuple[tuple[int, int], Normalisation]:
    """Return the input size and the normalization of a repository, by running its processor on constant images.

    Raises:
        ModelError: The repository has no image processor that loads without remote code.
    """
    loader = import_optional("transformers", "train").AutoImageProcessor
    try:
        processor = loader.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"The image processor of {name} cannot be loaded ({summarize_error(error)}). "
            "Pass `size=` and `normalisation=`."
        ) from error
    images = [Image.new("RGB", _PROBE_SIZE, color) for color in ("black", "white", "red")]
    pixels = processor(images, return_tensors="pt")["pixel_values"].double().numpy()
    height, width = pixels.shape[2:]
    black, white, red = pixels[:, :, height // 2, width // 2]
    std = 1 / (white - black)
    mean, std = np.round([-black * std, std], _STATISTIC_DECIMALS).tolist()
    return (height, width), Normalisation(tuple(mean), tuple(std), bgr=bool(np.argmax(red - black) == 2))
