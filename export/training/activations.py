"""A head's maps and activations on cached features."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from export.models.heads.base import SideHead
from export.training.devices import select_matmul_dtype
from export.training.feature_cache import FeatureCache


def read_device_cells(head: SideHead, cache: FeatureCache, indices: NDArray[np.intp]) -> Tensor:
    """Return the cells of the entries `indices` on the head's device, in the dtype of its matrix product."""
    device = head.sheet.device
    return cache.read_cells(indices).to(device, select_matmul_dtype(device))


def iterate_maps(head: SideHead, cache: FeatureCache, indices: NDArray[np.intp]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the cells [chunk, cells, channels] and the maps [chunk, cells, prototypes] of the entries `indices`."""
    for chunk in cache.split_into_chunks(indices):
        cells = read_device_cells(head, cache, chunk)
        with torch.no_grad():
            maps = head.compute_maps(cells)
        yield cells, maps


def compute_activations(head: SideHead, cache: FeatureCache, indices: NDArray[np.intp]) -> Tensor:
    """Return the activations [len(indices), prototypes] of the entries `indices`, on the CPU."""
    activations = torch.empty(len(indices), len(head.expansion))
    start = 0
    for _, maps in iterate_maps(head, cache, indices):
        activations[start : start + len(maps)] = head.pool_maps(maps)
        start += len(maps)
    return activations


def gather_class_maps(head: SideHead, maps: Tensor, classes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Select, for each image, the `count` prototypes that its class weights most.

    Args:
        head: The head that computed `maps`.
        maps: [batch, cells, prototypes].
        classes: int64 [batch].
        count: The number of prototypes to select, if the head has that many.

    Returns:
        Their maps [batch, cells, count] and their weights [batch, count], which carry no gradient.
    """
    strongest = head.sheet.detach().relu()[classes].topk(min(count, len(head.expansion)))
    return maps.take_along_dim(strongest.indices[:, None], 2), strongest.values
