"""Reading the masks that a user passes in place of the segmenter's."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence

from sdk.errors import InvalidArgumentError, SidelightError, summarize_error
from sdk.imaging.geometry import Box, resample_nearest
from sdk.methods.eeac.concepts import Concept, ConceptMasks, binarize_mask, check_concept_count

_ROWS_PER_CHUNK = 256  # np.unique sorts a copy, so a large label map is scanned in chunks


def read_user_masks(masks: Any, image_size: tuple[int, int], region: Box, size: tuple[int, int]) -> ConceptMasks:
    """Resample a user's masks to the classifier's input.

    Args:
        masks: At the upright image's size, any of: binary masks [mask_count, height, width]; an iterable of masks, of
            SAM's dicts, or of an earlier explanation's concepts; an integer label map [height, width], in which each
            non-negative value is a concept; a PIL image; or the path of an .npy, PNG or TIFF file. Arrays may be
            NumPy's, PyTorch's or CuPy's.
        image_size: The upright image's (width, height).
        region: The box of the image that the classifier sees.
        size: The classifier's input (height, width).

    Returns:
        The concepts, in the order of the masks or of the labels.

    Raises:
        InvalidArgumentError: `masks` is unreadable, or has an invalid type, shape, value or count.
    """
    if isinstance(masks, str | os.PathLike):
        masks = _read_mask_file(Path(masks), image_size)
    if isinstance(masks, Image.Image):
        masks = _decode_mask_image(masks, image_size)
    if hasattr(masks, "shape"):
        masks = _convert_to_numpy(masks)
        if masks.ndim == 2 and masks.dtype.kind in "iu":
            resampled_labels = _resample_mask(masks, image_size, region, size)
            return ConceptMasks.from_masks(resampled_labels == label for label in _find_concept_labels(masks))
        if masks.ndim <= 2:
            masks = masks[None]
        check_concept_count(len(masks))
    if not isinstance(masks, Iterable):
        raise InvalidArgumentError(
            f"`masks=` must be arrays, a label map or an explanation's concepts, got {type(masks).__name__}."
        )
    masks = list(masks)
    if all(isinstance(mask, Concept) for mask in masks):
        masks.sort(key=lambda concept: concept.index)
    return ConceptMasks.from_masks(binarize_mask(_resample_mask(mask, image_size, region, size)) for mask in masks)


def _resample_mask(mask: Any, image_size: tuple[int, int], region: Box, size: tuple[int, int]) -> NDArray:
    """Sample one mask, concept, SAM dict or label map over `region`."""
    if isinstance(mask, Concept):
        _check_mask_shape(mask.view.size[::-1], image_size)
        return resample_nearest(mask.concepts.get_mask(mask.index), mask.view.region, region, size[::-1])
    if isinstance(mask, Image.Image):
        mask = _decode_mask_page(mask, image_size)
    values = _convert_to_numpy(mask.get("segmentation") if isinstance(mask, dict) else mask)
    _check_mask_shape(values.shape, image_size)
    return resample_nearest(values, (0, 0, *image_size), region, size[::-1], extend=True)


def _check_mask_shape(shape: tuple[int, ...], image_size: tuple[int, int]) -> None:
    if shape != image_size[::-1]:
        raise InvalidArgumentError(
            f"A mask has shape {shape}, but the upright image's height and width are {image_size[::-1]}. "
            "Pass bool masks [n, height, width] or an integer label map [height, width]."
        )


def _find_concept_labels(label_map: NDArray) -> NDArray:
    """Return the distinct non-negative labels in ascending order. Negative pixels belong to no concept."""
    chunks = (label_map[top : top + _ROWS_PER_CHUNK] for top in range(0, len(label_map), _ROWS_PER_CHUNK))
    labels = np.unique(np.concatenate([np.unique(chunk) for chunk in chunks]))
    return labels[labels >= 0]


def _convert_to_numpy(values: Any) -> NDArray:
    if hasattr(values, "cpu"):  # PyTorch
        values = values.cpu()
    if hasattr(values, "__cuda_array_interface__"):  # CuPy
        values = values.get()
    return np.asarray(values)


def _read_mask_file(path: Path, image_size: tuple[int, int]) -> NDArray:
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, mmap_mode="r", allow_pickle=False)  # no data is read before its shape is checked
        with Image.open(path, formats=["PNG", "TIFF"]) as image:
            return _decode_mask_image(image, image_size)
    except SidelightError:
        raise
    except Image.DecompressionBombError:
        raise InvalidArgumentError(f"{path} is larger than the image, whose size is {image_size}.") from None
    except (OSError, ValueError, EOFError) as error:
        raise InvalidArgumentError(
            f"{path} is not an .npy, PNG or TIFF file of masks ({summarize_error(error)})."
        ) from error


def _decode_mask_image(image: Image.Image, image_size: tuple[int, int]) -> NDArray:
    """Return one mask per page of a multi-page image; otherwise a label map with one label per color."""
    page_count = getattr(image, "n_frames", 1)
    check_concept_count(page_count)
    if page_count > 1:
        return np.stack([_decode_mask_page(page, image_size) for page in ImageSequence.Iterator(image)])
    values = _decode_mask_page(image, image_size)
    if values.ndim == 3:
        return values @ 256 ** np.arange(values.shape[2])
    return values.astype(np.int32)


def _decode_mask_page(page: Image.Image, image_size: tuple[int, int]) -> NDArray:
    # The size in the header is checked before decoding. The orientation may still transpose it.
    if sorted(page.size) != sorted(image_size):
        _check_mask_shape(page.size[::-1], image_size)
    values = np.asarray(ImageOps.exif_transpose(page))
    _check_mask_shape(values.shape[:2], image_size)
    return values
