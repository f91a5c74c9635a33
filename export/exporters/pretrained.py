"""Loading a pretrained classifier by name from timm, torchvision or Hugging Face."""

import os
from dataclasses import replace
from pathlib import Path

from sdk.core.dependencies import import_optional
from sdk.errors import ModelError, summarize_error
from sdk.models.classifier import Classifier
from sdk.models.weight_files import WEIGHT_FILE_SUFFIXES, create_weight_file_error

TORCHVISION_PREFIX = "torchvision:"


def load_pretrained_classifier(classifier: Classifier) -> Classifier:
    """Return `classifier` with its model's name replaced by the PyTorch module.

    Args:
        classifier: Its `model` is a timm name, "torchvision:NAME", or a Hugging Face repository or directory.

    Raises:
        ModelError: The name is that of a weights file, or does not resolve to a trained classifier.
    """
    name = os.fspath(classifier.model)
    path = Path(name)
    if path.is_file() or (path.suffix.lower() in WEIGHT_FILE_SUFFIXES and not path.is_dir()):
        raise create_weight_file_error(path)
    if name.startswith(TORCHVISION_PREFIX):
        return _load_torchvision_classifier(classifier, name.removeprefix(TORCHVISION_PREFIX))
    name = name.removeprefix("timm/")
    is_timm_name = ":" in name or ("/" not in name and not Path(name).is_dir())
    if is_timm_name:
        backbones = import_optional("export.models.backbones", "train")
        return replace(classifier, model=backbones.create_timm_model(name, True, classifier.size))
    return _load_hugging_face_classifier(classifier, name)


def _load_hugging_face_classifier(classifier: Classifier, name: str) -> Classifier:
    model_class = import_optional("transformers", "train").AutoModelForImageClassification
    try:
        model, loading_info = model_class.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise ModelError(f"{name} cannot be loaded as a Hugging Face classifier ({summarize_error(error)}).") from error
    # transformers initializes a missing parameter randomly. Only masked pretraining reads the mask token.
    parameter_names = {key for key, _ in model.named_parameters() if "mask_token" not in key}
    if missing_names := sorted(parameter_names.intersection(loading_info["missing_keys"])):
        raise ModelError(f"{name} is a backbone with no trained classifier: it has no weights for {missing_names[0]}.")
    return replace(classifier, model=model)


def _load_torchvision_classifier(classifier: Classifier, name: str) -> Classifier:
    models = import_optional("torchvision.models", "train")
    if name.lower() not in models.list_models(models):
        raise ModelError(f"torchvision has no image classifier {name!r}.")
    try:
        weights = models.get_model_weights(name).DEFAULT
        model = models.get_model(name, weights=weights)
    except (OSError, ValueError) as error:
        raise ModelError(f"torchvision's {name} could not be loaded ({summarize_error(error)}).") from error
    # The module does not carry its metadata, so the description is completed here.
    metadata = import_optional("sdk.runtimes.pytorch.metadata", "train").read_torchvision_metadata(weights)
    probing = import_optional("sdk.runtimes.pytorch.probing", "train")
    return probing.probe_module(replace(classifier, model=model), metadata).classifier
