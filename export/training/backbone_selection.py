"""Resolves the `backbone` argument of `fit`: as it was given, or adapted to the data set by the planner."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from export.data.labeled_images import LabeledImages
from export.data.splitting import split_validation
from export.models.backbones import Backbone, create_backbone
from export.models.recipe import Recipe
from export.training.devices import select_training_device
from export.training.finetuning import AdaptedBackbone, adapt_backbone
from export.training.finetuning.evaluation import extract_features
from sdk.imaging.geometry import Preprocessing
from sdk.models.classifier import Normalisation

_EMBEDDING_BACKBONE = "fast"
_BATCH_SIZE = 16


def select_backbone(
    source: str | nn.Module | None,
    images: LabeledImages,
    recipe: Recipe,
    size: tuple[int, int] | None,
    normalisation: Normalisation | None,
    work_directory: Path,
) -> tuple[AdaptedBackbone, LabeledImages]:
    """Return the backbone to freeze, and `images` with a final split if fine-tuning may have depended on the split."""
    if source is not None and not recipe.finetune:
        return AdaptedBackbone(create_backbone(source, size, normalisation), "", None, is_finetuned=False), images
    if recipe.finetune is not False and images.label_matrix is None:
        images = _finalize_split(source, images, recipe.seed, size, normalisation)
    adapted = adapt_backbone(
        source,
        images,
        size=size,
        normalisation=normalisation,
        finetune=recipe.finetune,
        seed=recipe.seed,
        work_directory=work_directory,
        mirror=recipe.mirror,
        step_count=recipe.finetune_steps,
    )
    return adapted, images


def _finalize_split(
    source: str | nn.Module | None,
    images: LabeledImages,
    seed: int,
    size: tuple[int, int] | None,
    normalisation: Normalisation | None,
) -> LabeledImages:
    """Keep near-duplicates together now: a later split would hold out images that the backbone was fine-tuned on."""
    if not (images.has_explicit_split or images.has_explicit_groups):
        if isinstance(source, nn.Module):
            backbone = create_backbone(source, size, normalisation)
        else:
            backbone = create_backbone(_EMBEDDING_BACKBONE)
        images = split_validation(images, _embed_images(backbone, images), seed)
    return replace(images, is_split_final=True)


@torch.no_grad()
def _embed_images(backbone: Backbone, images: LabeledImages) -> NDArray[np.float32]:
    """Return the mean-pooled features [readable images, channels]."""
    device = select_training_device()
    backbone.to(device)
    batches = images.iterate_pixels(Preprocessing(backbone.spec.size), _BATCH_SIZE, "Finding near-duplicates")
    embeddings = [
        extract_features(backbone, torch.from_numpy(pixels).to(device)).mean((2, 3)).cpu() for _, pixels in batches
    ]
    return torch.cat(embeddings).numpy()
