"""Extraction of the gallery: for each prototype, its region in the training images that activate it most."""

import io
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from export.data.sampling import subsample_indices
from export.models.heads.base import SideHead
from export.training.activations import compute_activations, read_device_cells
from export.training.features import TrainingFeatures
from sdk.core.concurrency import count_available_cores, map_in_threads
from sdk.imaging.decoding import read_image
from sdk.imaging.geometry import map_box_to_crop
from sdk.methods.side.framing import compute_patch_box, find_main_component_box
from sdk.methods.side.maps import CellMap
from sdk.models.gallery import MASK_EDGE_LENGTH, PATCH_EDGE_LENGTH, Patch

_PATCHES_PER_PROTOTYPE = 4
_MAX_CANDIDATE_COUNT = 64
_MAX_SIMILARITY = 0.95  # the cosine between two images' pooled features, after the mean is subtracted
_MAX_MEAN_SAMPLE_COUNT = 1024
_MIN_DECODED_EDGE_LENGTH = 448
_JPEG_QUALITY = 85


@torch.no_grad()
def extract_gallery_patches(head: SideHead, features: TrainingFeatures, train_indices: NDArray[np.intp]) -> list[Patch]:
    """Return each prototype's patches from the entries `train_indices`, in the order of `select_distinct_images`."""
    requests = defaultdict(list)
    for prototype, entries in enumerate(_select_entries(head, features, train_indices)):
        for rank, entry in enumerate(entries):
            requests[entry].append((prototype, rank))

    @torch.no_grad()  # the mode is local to a thread
    def extract_patches(entry: int) -> dict[tuple[int, int], Patch]:
        preprocessing = features.extractor.preprocessing
        source = features.images.get_image(int(features.image_indices[entry]))
        bit_depth = preprocessing.bit_depth or features.images.bit_depth
        pixels = read_image(source, min_edge_length=_MIN_DECODED_EDGE_LENGTH, bit_depth=bit_depth).pixels
        image = Image.fromarray(pixels)
        bounds = preprocessing.compute_region((0, 0, *image.size))
        cells = read_device_cells(head, features.cache, np.array([entry]))
        maps = head.attribute_to_cells(head.compute_maps(cells))[0].cpu().numpy()
        patches = {}
        for prototype, rank in requests[entry]:
            cell_map = CellMap(maps[:, prototype].reshape(features.grid), features.offset, bounds, image.size)
            patches[prototype, rank] = create_patch(image, cell_map, prototype, int(features.cache.classes[entry]))
        return patches

    patches = {}
    for image_patches in map_in_threads(extract_patches, list(requests), count_available_cores()):
        patches.update(image_patches)
    return [patches[key] for key in sorted(patches)]


def create_patch(image: Image.Image, cell_map: CellMap, prototype: int, class_index: int) -> Patch:
    """Crop the main component of a prototype's region from `image`, with some context."""
    box = find_main_component_box(cell_map)
    crop_box = compute_patch_box(box, cell_map.bounds, image.size)
    buffer = io.BytesIO()
    crop = image.resize((PATCH_EDGE_LENGTH, PATCH_EDGE_LENGTH), Image.Resampling.BICUBIC, crop_box)
    crop.save(buffer, "JPEG", quality=_JPEG_QUALITY)
    x0, y0, x1, y1 = np.clip(map_box_to_crop(box, crop_box), 0, 1).astype(np.float32).tolist()
    mask = cell_map.compute_mask(crop_box, (MASK_EDGE_LENGTH, MASK_EDGE_LENGTH))
    return Patch(prototype, class_index, (x0, y0, x1, y1), buffer.getvalue(), np.packbits(mask).tobytes())


def select_distinct_images(
    activations: NDArray[np.float32],
    is_preferred: NDArray[np.bool_],
    groups: NDArray[np.intp],
    read_embedding: Callable[[int], NDArray[np.float32]],
) -> list[int]:
    """Select the images for one prototype's patches.

    Args:
        activations: [images]. An image whose activation is not positive is never selected.
        is_preferred: [images], true for the images of the classes that use the prototype.
        groups: [images]. At most one image of a group is selected.
        read_embedding: Returns an image's unit vector. An image that is too similar to a selected one is skipped.

    Returns:
        Image indices: the preferred images by decreasing activation, and then the others.
    """
    is_candidate = activations > 0
    priorities = np.where(is_preferred, activations.astype(np.float64) + activations.max(), activations)
    selected: dict[int, NDArray[np.float32]] = {}
    for _ in range(_MAX_CANDIDATE_COUNT):
        if len(selected) == _PATCHES_PER_PROTOTYPE or not is_candidate.any():
            break
        index = int(np.where(is_candidate, priorities, 0).argmax())
        is_candidate &= groups != groups[index]
        embedding = read_embedding(index)
        if all(embedding @ other <= _MAX_SIMILARITY for other in selected.values()):
            selected[index] = embedding
    return list(selected)


def _select_entries(head: SideHead, features: TrainingFeatures, train_indices: NDArray[np.intp]) -> list[list[int]]:
    """Return the entries to take each prototype's patches from."""
    cache = features.cache
    activations = compute_activations(head, cache, train_indices).numpy()
    groups = features.images.get_groups()[features.image_indices[train_indices]]
    is_used = (head.sheet > 0).cpu().numpy()
    mean = cache.read_pooled(subsample_indices(train_indices, _MAX_MEAN_SAMPLE_COUNT), "average").float().mean(0)

    def read_embedding(index: int) -> NDArray[np.float32]:
        pooled = cache.read_pooled(train_indices[[index]], "average").float()
        return torch.nn.functional.normalize(pooled - mean)[0].numpy()

    entries = []
    for prototype in range(activations.shape[1]):
        is_preferred = is_used[cache.classes[train_indices], prototype]
        indices = select_distinct_images(activations[:, prototype], is_preferred, groups, read_embedding)
        entries.append(train_indices[indices].tolist())
    return entries
