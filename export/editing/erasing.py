"""Removes the patterns that some prototypes detect from all other prototypes.

A mark that occurs in every image of one class is also evidence against the other classes, so their prototypes learn
a negative response to it. Disabling the mark's own prototype leaves that response in place.

A prototype's pattern is the mean difference between its peak cell and the image's mean cell. With the expansion E,
the erased prototypes S and their patterns P, the responses are R = E · Pᵀ, and each other prototype k becomes

    E[k] − R[k] · pinv(R[S]) · E[S]

which has no response to P. An L2 head's cutoff already discards negative responses, so only positive ones are removed.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from export.data.dataset import load_dataset
from export.data.sources import DatasetSource
from export.editing.inference import open_features
from export.models.activations import Activations
from export.models.heads.base import SideHead
from export.models.side_model import SideModel
from export.training.activations import compute_activations
from export.training.feature_cache import FeatureCache
from export.training.novelty import compute_labeled_activations, fit_novelty_detector
from sdk.errors import DatasetError, ModelError

_MAX_EXAMPLE_COUNT = 32
_PSEUDOINVERSE_TOLERANCE = 0.01
_MAX_RELATIVE_MATCH_DISTANCE = 0.05  # covers the rounding differences between devices
_MAX_UNMATCHED_FRACTION = 0.05


@torch.no_grad()
def erase_prototypes(model: SideModel, prototypes: list[int], dataset: DatasetSource) -> None:
    """Erase `prototypes` from the other prototypes, and recompute the model's stored activations, in place.

    Args:
        model: The model to modify. It is left partly modified if an exception is raised.
        prototypes: The indices of the prototypes to erase.
        dataset: The images that the model was trained on.

    Raises:
        ModelError: The model stores no training activations.
        DatasetError: `dataset` differs from the training images.
    """
    head = model.head
    if model.training_set is None or model.held_out is None:
        raise ModelError("`erase=` needs stored activations, and this checkpoint has none. Train the model again.")
    metadata = model.metadata
    images = load_dataset(dataset, metadata.recipe.seed, metadata.labels, metadata.get_preprocessing().bit_depth)
    with open_features(model, images, np.flatnonzero(images.is_readable)) as features:
        cache = features.cache
        activations = compute_activations(head, cache, np.arange(len(cache)))
        train_entries = _match_entries(model.training_set, activations)
        if train_entries is None:
            raise DatasetError(
                "`erase=` must be the unmodified images that this checkpoint was trained on, and these differ."
            )
        validation_entries = _match_entries(model.held_out, activations)
        if validation_entries is None:  # `set_thresholds` replaced the held-out images of training
            validation_entries = _find_validation_entries(model, train_entries, len(cache))

        example_count = min(_MAX_EXAMPLE_COUNT, len(train_entries) // len(images.labels))
        rankings = activations[train_entries].argsort(dim=0, descending=True, stable=True)[:example_count].numpy()
        patterns = [_compute_pattern(head, cache, index, train_entries[rankings[:, index]]) for index in prototypes]
        _remove_responses(head, prototypes, torch.stack(patterns))

        if model.detector:
            model.detector = fit_novelty_detector(head, cache, train_entries, validation_entries, features.extractor)
        model.training_set = compute_labeled_activations(head, None, cache, train_entries)
        model.held_out = compute_labeled_activations(head, model.detector, cache, validation_entries)


def _match_entries(stored: Activations, activations: Tensor) -> NDArray[np.intp] | None:
    """Identify the stored images among `activations` [entries, prototypes]. Return None if they are not there."""
    entries, relative_distances = stored.find_nearest(activations)
    is_matched = relative_distances <= _MAX_RELATIVE_MATCH_DISTANCE
    return entries[is_matched] if is_matched.mean() >= 1 - _MAX_UNMATCHED_FRACTION else None


def _find_validation_entries(model: SideModel, train_entries: NDArray[np.intp], entry_count: int) -> NDArray[np.intp]:
    """Return the entries that were not trained on, if the checkpoint stores every training image's activations."""
    assert model.training_set
    if len(model.training_set.classes) < model.metadata.report.training_images or len(train_entries) >= entry_count:
        raise DatasetError(
            "The held-out images of this checkpoint are not in `erase=`. Repair the checkpoint that training wrote, "
            "and set the thresholds afterwards."
        )
    return np.setdiff1d(np.arange(entry_count), train_entries)


def _compute_pattern(head: SideHead, cache: FeatureCache, prototype: int, entries: NDArray[np.intp]) -> Tensor:
    """Return the pattern [channels] of `prototype` on `entries`."""
    cells = cache.read_cells(entries).float()
    peak_indices = head.compute_maps(cells)[:, :, prototype].argmax(1)
    peak_cells = cells[torch.arange(len(cells)), peak_indices]
    return (peak_cells - cells.mean(1)).mean(0)


def _remove_responses(head: SideHead, prototypes: list[int], patterns: Tensor) -> None:
    expansion = head.expansion.data
    responses = expansion @ patterns.T
    inverse = torch.linalg.pinv(responses[prototypes], rtol=_PSEUDOINVERSE_TOLERANCE)
    coefficients = (responses.relu() if head.pooling == "l2" else responses) @ inverse
    coefficients[prototypes] = 0
    expansion -= coefficients @ expansion[prototypes]
