"""A file of the backbone's features for every image, so that the backbone runs only once.

The operating system's page cache holds the file in memory if it fits, so one code path serves any data set size.
Entries are only appended, so an interrupted run resumes after the last complete entry.
"""

import copy
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from export.models.heads.base import scale_by_sqrt_norm
from export.training.extraction import FeatureExtractor
from sdk.core.concurrency import count_available_cores, map_in_threads
from sdk.core.progress import track_progress
from sdk.errors import ModelError, OutputError

Pooling = Literal["average", "max"]

_POOLINGS: tuple[Pooling, ...] = ("average", "max")
_CHUNK_BYTES = 4 << 20


class FeatureCache:
    """One entry per image, as bfloat16 [2 + cell_count, channel_count].

    The first two vectors are the average and the maximum of the feature map. The others are the cells, scaled for
    the head by `scale_by_sqrt_norm`.

    Attributes:
        path: The file. It is created if it does not exist.
        cell_count: The number of cells in a feature map.
        channel_count: The number of channels.
        classes: int64 [images], the class index of each entry.
        teacher_logits: float32 [images, classes] of a classifier to distill, or None.
        label_matrix: bool [entries, classes], all labels of each entry's image. Only `expand_labels` sets it.
    """

    def __init__(self, path: Path, cell_count: int, channel_count: int, classes: NDArray[np.int64]) -> None:
        self.path = path
        self.cell_count = cell_count
        self.channel_count = channel_count
        self.classes = classes
        self.teacher_logits: NDArray[np.float32] | None = None
        self.label_matrix: NDArray[np.bool_] | None = None
        self._file_indices: NDArray[np.intp] | None = None
        self._vector_bytes = channel_count * torch.bfloat16.itemsize
        self._entry_bytes = (len(_POOLINGS) + cell_count) * self._vector_bytes
        path.touch()

    def __len__(self) -> int:
        return self.path.stat().st_size // self._entry_bytes

    def append(self, features: Tensor) -> None:
        """Append an entry for each image of `features` [batch, cell_count, channel_count].

        Raises:
            ModelError: `features` contains NaN or infinity.
        """
        if not features.isfinite().all():
            raise ModelError("The backbone returned NaN or infinity. Check its weights and its normalization.")
        pooled = torch.stack([features.mean(1), features.amax(1)], dim=1)
        entries = torch.cat([pooled, scale_by_sqrt_norm(features)], dim=1).bfloat16().cpu()
        with self.path.open("r+b") as file:
            file.seek(len(self) * self._entry_bytes)  # overwrites a truncated last entry
            file.write(entries.view(torch.uint8).numpy().data)

    def fill(
        self,
        load_pixels: Callable[[NDArray[np.intp]], NDArray[np.uint8]],
        entry_count: int,
        extractor: FeatureExtractor,
        title: str = "Running the backbone",
    ) -> None:
        """Compute the missing entries.

        Args:
            load_pixels: Returns the images of some entries, as uint8 [len(indices), height, width, 3].
            entry_count: The number of entries that the cache must have afterwards.
            extractor: The backbone.
            title: The title of the progress bar.

        Raises:
            OutputError: The disk has too little free space.
        """
        remaining = np.arange(len(self), entry_count)
        required_bytes = len(remaining) * self._entry_bytes
        free_bytes = shutil.disk_usage(self.path).free
        if required_bytes > free_bytes:
            raise OutputError(
                f"The features need {required_bytes / 1e9:.1f} GB in {self.path.parent}, which has "
                f"{free_bytes / 1e9:.1f} GB free. Free some space, or write to another disk."
            )
        batch_size = extractor.batch_size
        batches = [remaining[start : start + batch_size] for start in range(0, len(remaining), batch_size)]
        pixel_batches = map_in_threads(load_pixels, batches, count_available_cores())
        for pixels in track_progress(pixel_batches, title, len(batches), "batch"):
            self.append(extractor.extract(pixels).flatten(1, 2))

    def expand_labels(self, label_matrix: NDArray[np.bool_]) -> tuple["FeatureCache", NDArray[np.intp]]:
        """Return a read-only view with one entry for each label of each image, and each entry's index in this cache.

        An entry of the view has one class, so whatever works on the images of a class works on those of a label.
        An image that has no label has one entry, of class 0.
        """
        has_entry = label_matrix.copy()
        has_entry[:, 0] |= ~label_matrix.any(1)
        indices, classes = np.nonzero(has_entry)
        view = copy.copy(self)
        view.classes = classes
        view.label_matrix = label_matrix[indices]
        view._file_indices = indices
        return view, indices

    def select_labeled(self, indices: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return those of the entries `indices` whose image has a label."""
        return indices if self.label_matrix is None else indices[self.label_matrix[indices].any(1)]

    def clear(self) -> None:
        """Remove all entries."""
        self.path.write_bytes(b"")

    def read_cells(self, indices: NDArray[np.intp]) -> Tensor:
        """Return the scaled cells of the entries `indices`, as bfloat16 [len(indices), cell_count, channel_count]."""
        return self._read_vectors(indices, len(_POOLINGS), self.cell_count)

    def split_into_chunks(self, indices: NDArray[np.intp]) -> list[NDArray[np.intp]]:
        """Split `indices` into chunks whose cells take about 4 MB."""
        chunk_size = max(1, _CHUNK_BYTES // self._entry_bytes)
        return [indices[start : start + chunk_size] for start in range(0, len(indices), chunk_size)]

    def read_pooled(self, indices: NDArray[np.intp], pooling: Pooling) -> Tensor:
        """Return the unscaled pooled features of the entries `indices`, as bfloat16 [len(indices), channel_count]."""
        return self._read_vectors(indices, _POOLINGS.index(pooling), 1)[:, 0]

    def _read_vectors(self, indices: NDArray[np.intp], first_vector: int, vector_count: int) -> Tensor:
        if self._file_indices is not None:
            indices = self._file_indices[indices]
        vectors = torch.empty(len(indices), vector_count, self.channel_count, dtype=torch.bfloat16)
        with self.path.open("rb", buffering=0) as file:
            for index, buffer in zip(indices.tolist(), vectors.view(torch.uint8).numpy(), strict=True):
                os.preadv(file.fileno(), [buffer], index * self._entry_bytes + first_vector * self._vector_bytes)
        return vectors
