"""The original classifier of a conversion: loading it, and computing its logits."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from export.conversion.weights import load_architecture
from export.data.labeled_images import LabeledImages
from export.exporters.pretrained import load_pretrained_classifier
from export.models.backbones import Backbone, create_backbone
from export.training.devices import select_training_device
from sdk.core.files import PathLike
from sdk.errors import InvalidArgumentError, ModelError
from sdk.models.classifier import Classifier, check_finite
from sdk.models.weight_files import WEIGHT_FILE_SUFFIXES
from sdk.runtimes.pytorch.modules import copy_module
from sdk.runtimes.pytorch.probing import probe_module
from sdk.runtimes.pytorch.runtime import TorchRuntime


@dataclass(frozen=True)
class Teacher:
    """A classifier to distill.

    Attributes:
        runtime: Runs the whole classifier. Its card has the labels and the preprocessing.
        backbone: A frozen copy of the classifier, which returns its last feature map.
    """

    runtime: TorchRuntime
    backbone: Backbone

    def compute_logits(self, images: LabeledImages) -> NDArray[np.float32]:
        """Return the logits [images, labels]. Those of an unreadable image are 0."""
        card = self.runtime.card
        logits = np.zeros((len(images.classes), len(card.labels)), np.float32)
        batches = images.iterate_pixels(card.preprocessing, self.runtime.max_batch_size, "Running the classifier")
        for indices, pixels in batches:
            # A binary classifier's one logit is that of its second label, against 0 for the first.
            logits[indices, -card.logit_count :] = self.runtime.run({"image": pixels}, ["logits"])[0]
        check_finite(logits)
        return logits


def load_teacher(model: object, weights: PathLike | None) -> Teacher:
    """Load and check the arguments `model` and `weights` of `convert_classifier`."""
    classifier = model if isinstance(model, Classifier) else Classifier(model)
    if isinstance(classifier.model, str | os.PathLike):
        classifier = _load_named_classifier(classifier, weights)
        classifier.model.to(select_training_device())
    elif weights is not None:
        raise InvalidArgumentError("`weights=` applies to an architecture's name. Load them into the module instead.")
    probed = probe_module(classifier)
    runtime = TorchRuntime(probed.classifier, "auto")
    if runtime.card.output == "sigmoid":
        raise InvalidArgumentError(
            'Conversion needs mutually exclusive classes, and this classifier has `output="sigmoid"`. '
            'Pass `output="softmax"` if each image has one class.'
        )
    preprocessing, normalization = probed.classifier.get_preprocessing()
    return Teacher(runtime, create_backbone(copy_module(probed.module), preprocessing.size, normalization))


def _load_named_classifier(classifier: Classifier, weights: PathLike | None) -> Classifier:
    path = Path(classifier.model)
    if path.suffix.lower() in (".onnx", ".engine", *WEIGHT_FILE_SUFFIXES) and not path.is_dir():
        raise ModelError(
            f"Conversion needs a PyTorch classifier, and {path} is a file. Name its architecture, such as resnet18 or "
            "torchvision:resnet18, and pass the PyTorch weights as `weights=`."
        )
    if weights is None:
        return load_pretrained_classifier(classifier)
    if not classifier.states_preprocessing:
        raise InvalidArgumentError(
            "A weights file does not state its preprocessing, which is never guessed. Pass the values that it was "
            "validated with. They are often `size=(224, 224)` `resize=256` `mean=(0.485, 0.456, 0.406)` "
            "`std=(0.229, 0.224, 0.225)`."
        )
    network = load_architecture(os.fspath(classifier.model), Path(weights), classifier.size)
    # timm's defaults describe the architecture's pretrained weights, and not these.
    return replace(classifier, model=network, interpolation=classifier.interpolation or "bilinear")
