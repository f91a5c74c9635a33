"""A trained SIDE model, as a PyTorch module."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from export.models.activations import Activations
from export.models.backbones import Backbone, restore_backbone
from export.models.checkpoint import Checkpoint, encode_checkpoint, read_checkpoint
from export.models.heads.base import SideHead, scale_by_sqrt_norm
from export.models.heads.loading import load_head
from export.models.held_out_statistics import compute_held_out_statistics
from export.models.metadata import CheckpointMetadata
from export.models.novelty import NoveltyDetector, compute_embeddings
from export.quantization.precision import CalibrationSamples
from sdk.core.files import PathLike, write_files
from sdk.errors import ModelError, summarize_error
from sdk.models.card import Card, SideCard
from sdk.models.fingerprints import compute_side_fingerprint
from sdk.models.gallery import Patch
from sdk.runtimes.pytorch.modules import hash_state_dict, normalize_pixels


class SideModel(nn.Module):
    """A backbone with a SIDE head. `export.fit` and `export.load` create one.

    Attributes:
        head: The SIDE head.
        detector: Computes novelty. None for a model that release 0.2.0 or an earlier one trained.
        metadata: The labels, training settings, training results and user edits.
        graphs: Serialized ONNX graphs of the backbone: "fp32", and each "<precision>-<hardware>" converted from it.
        patches: The gallery.
        backbone: The PyTorch backbone. A loaded model has none until `attach` or its first call.
        backbone_arrays: The `state_dict` of a fine-tuned backbone, which is saved. Otherwise empty.
        samples: Images for calibrating and checking a precision. They are never saved.
        training_set: Activations of a sample of the training images, on which a repair refits the scores sheet.
        held_out: Activations of the validation images, from which thresholds are computed.
    """

    def __init__(
        self,
        head: SideHead,
        metadata: CheckpointMetadata,
        graphs: dict[str, bytes],
        patches: list[Patch],
        detector: NoveltyDetector | None,
    ) -> None:
        super().__init__()
        self.head = head
        self.detector = detector
        self.metadata = metadata
        self.graphs = graphs
        self.patches = patches
        self.backbone: Backbone | None = None
        self.backbone_arrays: dict[str, NDArray] = {}
        self.samples: CalibrationSamples | None = None
        self.training_set: Activations | None = None
        self.held_out: Activations | None = None

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """Run the backbone and the head.

        Args:
            pixels: uint8 RGB [batch, height, width, 3], at the model's input size.

        Returns:
            The model file's outputs `logits`, `prototypes` and `maps`, and those of `novelty`, `peaks` and `places`
            that it has, by name.
        """
        backbone = self.backbone or self.attach(self.metadata.backbone.name)
        images = normalize_pixels(pixels, backbone.spec.normalisation)
        features = backbone(images.contiguous())
        outputs = self.head(features)
        if self.detector:
            cells = scale_by_sqrt_norm(features.flatten(2).mT)
            embeddings = compute_embeddings(cells, self.head.compute_maps(cells))
            outputs["novelty"] = self.detector(embeddings, outputs["logits"].argmax(1))[:, None]
        return outputs

    def attach(self, source: str | nn.Module | None) -> Backbone:
        """Give a loaded model its PyTorch backbone. Calling the model requires one, but exporting it does not.

        Args:
            source: The timm model name or the module that was passed to `export.fit`, or the converted classifier's
                module. If the checkpoint stores the backbone's weights, only its architecture is used.

        Returns:
            The attached backbone, which is a frozen copy of `source`.

        Raises:
            ModelError: `source` is None, or its weights differ from those used in training.
        """
        if source is None:
            raise ModelError("This model was trained on your own module. Pass it to model.attach() before calling.")
        backbone = restore_backbone(source, self.metadata.backbone, self.metadata.grid)
        if self.backbone_arrays:
            try:
                backbone.load_state_dict(_convert_to_tensors(self.backbone_arrays))
            except RuntimeError as error:
                raise ModelError(
                    f"The stored weights do not fit this backbone ({summarize_error(error)}). "
                    "Attach the backbone that was used in training."
                ) from error
        actual_hash = hash_state_dict(backbone)
        if actual_hash != self.metadata.backbone_fingerprint:
            raise ModelError(
                f"The weights of this backbone (hash {actual_hash}) are not those that the head was trained on "
                f"(hash {self.metadata.backbone_fingerprint}). Attach the backbone that was used in training."
            )
        self.backbone = backbone.to(self.head.sheet.device)
        return backbone

    def set_backbone(self, backbone: Backbone, store_weights: bool) -> None:
        """Set the backbone that the head was trained on. With `store_weights`, checkpoints contain its weights."""
        self.backbone = backbone.cpu()
        self.backbone_arrays = _convert_to_arrays(backbone) if store_weights else {}

    def get_head_arrays(self) -> dict[str, NDArray]:
        """Return the head's `state_dict` as NumPy arrays."""
        return _convert_to_arrays(self.head)

    def get_detector_arrays(self) -> dict[str, NDArray]:
        """Return the novelty detector's `state_dict` as NumPy arrays. It is empty if there is no detector."""
        return _convert_to_arrays(self.detector) if self.detector else {}

    def build_card(self) -> Card:
        """Build the card that describes this model in an exported file."""
        metadata = self.metadata
        thresholds = metadata.thresholds
        preprocessing = metadata.get_preprocessing()
        sparse_sheet = tuple(
            tuple((int(prototype), float(weights[prototype])) for prototype in np.flatnonzero(weights > 0))
            for weights in self.get_head_arrays()["sheet"]
        )
        side_card = SideCard(
            len(self.head.expansion),
            metadata.grid,
            sparse_sheet,
            self.head.bias.item(),
            threshold=thresholds.threshold,
            margin=thresholds.margin,
            names=dict(metadata.names),
            offset=metadata.offset,
            label_thresholds=thresholds.label_thresholds,
        )
        if self.held_out and self.held_out.is_unknown is not None:
            # Novelty's scale comes from training's validation images, even if `held_out` has been replaced since.
            statistics = compute_held_out_statistics(
                side_card, self.held_out.values, self.held_out.is_unknown, metadata.report.validation_images
            )
            side_card = replace(side_card, held_out=statistics)
        fingerprint = compute_side_fingerprint(
            metadata.backbone_fingerprint,
            hash_state_dict(self.head) + (hash_state_dict(self.detector) if self.detector else ""),
            metadata.labels,
            metadata.backbone.size,
            threshold=thresholds.threshold,
            margin=thresholds.margin,
            names=metadata.names,
            offset=metadata.offset,
            preprocessing=preprocessing,
            label_thresholds=thresholds.label_thresholds,
        )
        return Card(metadata.labels, preprocessing, "sigmoid", fingerprint, side=side_card)

    def serialize_checkpoint(self) -> bytes:
        """Return the contents of the checkpoint file."""
        checkpoint = Checkpoint(
            self.metadata,
            self.get_head_arrays(),
            self.get_detector_arrays(),
            self.graphs,
            self.patches,
            self.training_set,
            self.held_out,
            self.backbone_arrays,
        )
        return encode_checkpoint(checkpoint)

    def save(self, path: PathLike) -> None:
        """Write a checkpoint atomically.

        Args:
            path: The output file. `export.to_onnx` recognizes a checkpoint by the suffix `.safetensors`.
        """
        write_files({Path(path): self.serialize_checkpoint()})


def load(path: PathLike) -> SideModel:
    """Load a SIDE model from a checkpoint. No code from the file is executed.

    Args:
        path: A file that `SideModel.save` or `sidelight train` wrote.

    Returns:
        The model, on the CPU.

    Raises:
        ModelError: The file is corrupt, is not a checkpoint, or was written by a later release.
    """
    checkpoint = read_checkpoint(path)
    head = load_head(checkpoint.metadata.recipe.pooling, _convert_to_tensors(checkpoint.head_arrays))
    detector = NoveltyDetector(_convert_to_tensors(checkpoint.detector_arrays)) if checkpoint.detector_arrays else None
    model = SideModel(head.requires_grad_(False), checkpoint.metadata, checkpoint.graphs, checkpoint.patches, detector)
    model.backbone_arrays = checkpoint.backbone_arrays
    model.training_set = checkpoint.train_activations
    model.held_out = checkpoint.validation_activations
    return model


def _convert_to_arrays(module: nn.Module) -> dict[str, NDArray]:
    return {key: tensor.cpu().contiguous().numpy() for key, tensor in module.state_dict().items()}


def _convert_to_tensors(arrays: dict[str, NDArray]) -> dict[str, Tensor]:
    return {key: torch.from_numpy(array) for key, array in arrays.items()}
