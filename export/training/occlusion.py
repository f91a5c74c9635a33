"""Occluded copies of training images, which teach the head to respond only to what a cell itself shows.

A cell's features depend on much of the image, so a prototype can respond to a part that lies elsewhere. In each copy,
either one prototype's region is painted over, or everything except that region and a margin of one cell is.
`compute_occlusion_loss` then compares the copy's maps with the original's.
"""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from export.data.sampling import subsample_indices
from export.models.heads.base import SideHead
from export.training.activations import gather_class_maps, iterate_maps
from export.training.feature_cache import FeatureCache
from export.training.features import TrainingFeatures
from sdk.core.files import write_files
from sdk.methods.side.maps import CellMap, find_region

_COPY_COUNT = 700
_MAX_COPIES_PER_IMAGE = 2
_CANDIDATE_PROTOTYPE_COUNT = 4
# Fills vary, so that the head cannot recognize an occlusion by one color.
_MEAN_FILL_LEVEL = 128
_FILL_BRIGHTNESS_DEVIATION = 40
_FILL_TINT_DEVIATION = 15
_EPSILON = 1e-9


@dataclass(frozen=True)
class OccludedCopies:
    """The features of occluded images.

    Attributes:
        cache: One entry for each copy.
        source_indices: [copies], the entry of each original in the main cache.
        is_visible: bool [copies, cells].
    """

    cache: FeatureCache
    source_indices: NDArray[np.intp]
    is_visible: NDArray[np.bool_]


@dataclass(frozen=True)
class Occluder:
    """Creates the occluded copies for a head.

    Attributes:
        features: The original images and their features.
        path: The copies' feature file. Their masks are stored beside it, so that an interrupted run resumes.
    """

    features: TrainingFeatures
    path: Path

    def create_copies(self, head: SideHead, train_indices: NDArray[np.intp], seed: int) -> OccludedCopies:
        """Occlude the regions that `head` finds in a sample of `train_indices`, and run the backbone on the results."""
        source_indices = subsample_indices(np.repeat(train_indices, _MAX_COPIES_PER_IMAGE), _COPY_COUNT)
        rng = np.random.default_rng(seed)
        brightness = rng.normal(_MEAN_FILL_LEVEL, _FILL_BRIGHTNESS_DEVIATION, (len(source_indices), 1))
        fills = rng.normal(brightness, _FILL_TINT_DEVIATION, (len(source_indices), 3)).clip(0, 255).astype(np.uint8)
        masks_path = self.path.with_suffix(".npy")
        if not masks_path.exists():
            buffer = io.BytesIO()
            np.save(buffer, self._select_visible_cells(head, source_indices, rng))
            write_files({masks_path: buffer.getvalue()})
        is_visible = np.load(masks_path, allow_pickle=False)

        def load_occluded_pixels(copy_indices: NDArray[np.intp]) -> NDArray[np.uint8]:
            masks = np.stack([self._convert_to_pixel_mask(is_visible[index]) for index in copy_indices])
            pixels = self.features.load_pixels(source_indices[copy_indices])
            return np.where(masks[..., None], pixels, fills[copy_indices, None, None])

        classes = self.features.cache.classes[source_indices]
        copy_cache = FeatureCache(self.path, self.features.cache.cell_count, self.features.cache.channel_count, classes)
        copy_cache.fill(
            load_occluded_pixels, len(source_indices), self.features.extractor, "Running the backbone on occlusions"
        )
        return OccludedCopies(copy_cache, source_indices, is_visible.reshape(len(is_visible), -1))

    def _select_visible_cells(
        self, head: SideHead, source_indices: NDArray[np.intp], rng: np.random.Generator
    ) -> NDArray[np.bool_]:
        """Return bool [copies, grid_height, grid_width]. Prototypes are drawn by their squared contribution."""
        classes = torch.from_numpy(self.features.cache.classes[source_indices]).to(head.sheet.device)
        regions: list[NDArray[np.bool_]] = []
        for _, maps in iterate_maps(head, self.features.cache, source_indices):
            chunk_classes = classes[len(regions) : len(regions) + len(maps)]
            class_maps, weights = gather_class_maps(head, maps, chunk_classes, _CANDIDATE_PROTOTYPE_COUNT)
            for parts in (head.attribute_to_cells(class_maps) * weights[:, None]).mT.double().cpu().numpy():
                odds = parts.sum(1) ** 2 + _EPSILON
                regions.append(
                    find_region(parts[rng.choice(len(odds), p=odds / odds.sum())].reshape(self.features.grid))
                )
        is_visible = ~np.stack(regions)
        is_visible[1::2] = ndimage.maximum_filter(np.stack(regions[1::2]), (1, 3, 3))
        return is_visible

    def _convert_to_pixel_mask(self, is_visible: NDArray[np.bool_]) -> NDArray[np.bool_]:
        size = self.features.extractor.preprocessing.size[::-1]
        return CellMap(is_visible.astype(np.float32), self.features.offset, (0, 0, *size), size).compute_mask()
