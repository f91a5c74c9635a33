"""Prototype activations of labeled images. A checkpoint stores them, so that a repair needs no images."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from export.models.heads.base import SideHead

_DISTANCE_CHUNK_SIZE = 256
_MIN_NORM = 1e-6


@dataclass(frozen=True, eq=False)
class Activations:
    """The activations and the classes of a set of images.

    Attributes:
        values: float16 [images, prototypes].
        classes: int64 [images], indices into the model's labels.
        is_unknown: bool [images], true where the status is "unknown". None if novelty was not computed.
    """

    values: NDArray[np.float16]
    classes: NDArray[np.int64]
    is_unknown: NDArray[np.bool_] | None = None

    def logits(self, head: SideHead) -> NDArray[np.float32]:
        """Compute the logits [images, classes] that `head` gives these activations."""
        values = torch.from_numpy(self.values).to(head.sheet)
        return head.compute_logits(values).detach().cpu().numpy()

    def find_nearest(self, candidates: Tensor) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Return each image's nearest row of `candidates` [count, prototypes], and the distance over its own norm."""
        values = torch.from_numpy(self.values).float()
        nearest = [torch.cdist(chunk, candidates.float()).min(1) for chunk in values.split(_DISTANCE_CHUNK_SIZE)]
        distances = torch.cat([chunk.values for chunk in nearest]) / values.norm(dim=1).clamp(min=_MIN_NORM)
        return torch.cat([chunk.indices for chunk in nearest]).numpy(), distances.numpy()
