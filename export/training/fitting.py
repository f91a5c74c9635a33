"""Training from labeled images to a SIDE model."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from export.data.dataset import load_dataset, select_refit_indices
from export.data.sources import DatasetSource
from export.data.splitting import group_near_duplicates, split_validation
from export.models.heads.base import SideHead
from export.models.metadata import CheckpointMetadata
from export.models.recipe import Recipe
from export.models.side_model import SideModel
from export.models.thresholds import compute_bias_shift, compute_default_thresholds, compute_label_thresholds
from export.training.activations import compute_activations
from export.training.backbone_selection import select_backbone
from export.training.exported_backbone import ExportedBackbone, export_backbone
from export.training.extraction import select_calibration_samples
from export.training.feature_cache import FeatureCache
from export.training.features import TrainingFeatures
from export.training.gallery import extract_gallery_patches
from export.training.novelty import compute_labeled_activations, fit_novelty_detector
from export.training.occlusion import Occluder
from export.training.reporting import create_report
from export.training.stages import train_head
from sdk.core.files import PathLike, get_cache_directory
from sdk.core.hashing import compute_digest
from sdk.core.locks import hold_lock
from sdk.imaging.geometry import Preprocessing
from sdk.models.card import Hardware
from sdk.models.classifier import Normalisation

logger = logging.getLogger("sidelight")


def fit(
    backbone: str | nn.Module | None,
    dataset: DatasetSource,
    recipe: Recipe | None = None,
    *,
    size: tuple[int, int] | None = None,
    normalisation: Normalisation | None = None,
    labels: Sequence[str] | None = None,
    hardware: Hardware | None = None,
    int8: bool = True,
    bit_depth: int | None = None,
    work: PathLike | None = None,
) -> SideModel:
    """Train a SIDE head on a backbone, which may be fine-tuned first.

    Args:
        backbone: "fast", "accurate", the name of a timm or Hugging Face model, or a module that returns a feature map.
            It stays frozen unless `recipe.finetune` is true. With None, the backbone, the input size and whether to
            fine-tune are selected from the data set.
        dataset: A directory of class directories, a manifest, or a Dataset of (image, class). A manifest in which an
            image has no label or several gives a multi-label model.
        recipe: The settings of the head and its training.
        size: The height and width of the input. The default is the backbone's own. For small images, it is smaller
            if `backbone` is None or is a name to fine-tune.
        normalisation: The backbone's input normalization. The default is its own, or ImageNet's for a module.
        labels: The class names of a Dataset.
        hardware: "cpu" or "gpu": where the model will run. The default is this machine's hardware.
        int8: Whether a head for a CPU may learn from the int8 backbone, if that is accurate and faster.
        bit_depth: The significant bits of 16-bit images that do not state them. By default, they are inferred from
            the whole data set. The model stores the value.
        work: A directory for the features and the optimizer's state, from which an interrupted call resumes. Remove it
            once the model is saved. The default is a temporary directory.

    Returns:
        The model, on the CPU and in evaluation mode.

    Raises:
        DatasetError: `dataset` has fewer than two classes, or a class has fewer than two readable images.
        ModelError: The backbone cannot be loaded or exported.
        OutputError: Another process is using `work`, or its disk is too small.
    """
    recipe = recipe or Recipe()
    with open_work_directory(work) as work_directory:
        images = load_dataset(dataset, recipe.seed, labels, bit_depth)
        adapted, images = select_backbone(backbone, images, recipe, size, normalisation, work_directory)
        preprocessing = Preprocessing(adapted.backbone.spec.size, bit_depth=images.bit_depth)
        exported = export_backbone(adapted.backbone, preprocessing, images, hardware, int8)
        features = separate_near_duplicates(exported.extract_features(images, work_directory), recipe.seed)
        model = train_model(exported, features, recipe)
    model.metadata.report = replace(model.metadata.report, backbone_choice=adapted.reason)
    model.set_backbone(adapted.backbone, store_weights=adapted.is_finetuned)
    return model.eval()


def separate_near_duplicates(features: TrainingFeatures, seed: int) -> TrainingFeatures:
    """Group the near-duplicates by their features and, unless the split must stay, hold out whole groups."""
    images = features.images
    if images.is_split_final and not images.has_explicit_split:
        return features  # they were grouped before fine-tuning
    embeddings = features.cache.read_pooled(np.arange(len(features.cache)), "average").float().numpy()
    if images.has_explicit_split:
        return replace(features, images=group_near_duplicates(images, embeddings))
    return replace(features, images=split_validation(images, embeddings, seed))


def train_model(backbone: ExportedBackbone, features: TrainingFeatures, recipe: Recipe) -> SideModel:
    """Train a head, and compute all that a model stores with it. Progress is saved beside the features."""
    features = features.expand_labels()
    images = features.images
    cache = features.cache
    train_entries = np.flatnonzero(~images.is_validation[features.image_indices])
    validation_entries = features.find_entries(images.validation_indices)
    logger.info("Training on %d images, with %d held out.", len(images.train_indices), len(validation_entries))

    head_path = cache.path.with_name(compute_digest(cache.path.stem, images.is_validation.tobytes(), recipe))
    has_occlusion_loss = recipe.pooling == "l2" and recipe.occlusion_weight > 0
    occluder = Occluder(features, head_path.with_suffix(".occluded")) if has_occlusion_loss else None
    head = train_head(cache, train_entries, recipe, head_path.with_suffix(".state"), occluder).cpu()
    if cache.label_matrix is None:
        validation_logits = head.compute_logits(compute_activations(head, cache, validation_entries))
        head.bias += compute_bias_shift(validation_logits.numpy())
    else:
        _classify_unlabeled_entries(head, cache)
    detector = fit_novelty_detector(head, cache, train_entries, validation_entries, features.extractor)
    held_out = compute_labeled_activations(head, detector, cache, validation_entries)
    if cache.label_matrix is None:
        thresholds = compute_default_thresholds(held_out.logits(head))
    else:
        thresholds = compute_label_thresholds(held_out.logits(head), cache.label_matrix[validation_entries])
    metadata = CheckpointMetadata(
        backbone.spec,
        backbone.weights_hash,
        images.labels,
        features.grid,
        recipe,
        create_report(head, features, held_out, thresholds),
        features.offset,
        thresholds,
        preprocessing=features.extractor.preprocessing,
        has_true_labels=images.teacher_logits is None,
    )
    patches = extract_gallery_patches(head, features, cache.select_labeled(train_entries))
    model = SideModel(head, metadata, backbone.graphs, patches, detector)
    refit_entries = features.find_entries(select_refit_indices(images))
    model.training_set = compute_labeled_activations(head, None, cache, refit_entries)
    model.held_out = held_out
    model.samples = select_calibration_samples(images, features.extractor.preprocessing)
    return model


def _classify_unlabeled_entries(head: SideHead, cache: FeatureCache) -> None:
    """Give images with no label their top class, in place: novelty is a distance from the top class's images."""
    assert cache.label_matrix is not None
    entries = np.flatnonzero(~cache.label_matrix.any(1))
    cache.classes[entries] = head.compute_logits(compute_activations(head, cache, entries)).argmax(1).numpy()


@contextmanager
def open_work_directory(work: PathLike | None) -> Iterator[Path]:
    """Lock `work`, or create a directory in the cache: the system's temporary directory is often in memory."""
    directory = Path(work or get_cache_directory())
    directory.mkdir(parents=True, exist_ok=True)
    if work:
        with hold_lock(directory / ".lock"):
            yield directory
    else:
        with tempfile.TemporaryDirectory(dir=directory) as name:
            yield Path(name)
