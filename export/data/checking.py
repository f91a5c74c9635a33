"""Decoding every image once, to exclude unreadable images and validation images that also occur in training."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from export.data.duplicates import THUMBNAIL_SHAPE, create_thumbnail, find_copies, find_reoriented_copies
from export.data.labeled_images import LabeledImages
from export.data.sampling import merge_groups
from sdk.core.concurrency import count_available_cores, map_in_threads
from sdk.core.progress import track_progress
from sdk.errors import ImageError
from sdk.escaping import escape_control_characters
from sdk.imaging.decoding import ImageLike, infer_bit_depth, read_image

logger = logging.getLogger("sidelight")

_CHECK_EDGE_LENGTH = 64  # a JPEG is decoded at a reduced scale, which is faster and suffices for a thumbnail
_MAX_LISTED_NAME_COUNT = 5


def check_images(images: LabeledImages, bit_depth: int | None = None) -> LabeledImages:
    """Set `is_readable`, `error_messages`, `duplicate_names`, `bit_depth` and `digest`, and group identical images."""
    if bit_depth is None and (bit_depth := infer_bit_depth(_iterate_images(images))):
        logger.info(
            "The 16-bit images fit %d bits, and are read at that depth. To change it, pass `bit_depth=`.", bit_depth
        )

    def summarize_image(index: int) -> tuple[bytes, NDArray[np.uint8]] | str:
        image = None
        try:
            image = images.get_image(index)
            pixels = np.ascontiguousarray(
                read_image(image, min_edge_length=_CHECK_EDGE_LENGTH, bit_depth=bit_depth).pixels
            )
        except ImageError as error:
            return _describe_error(error, image, images.get_name(index))
        return hashlib.sha256(pixels.data).digest(), create_thumbnail(pixels)

    image_count = len(images.classes)
    digest = hashlib.sha256(repr(images.labels).encode() + images.classes.tobytes())
    if images.label_matrix is not None:
        digest.update(images.label_matrix.tobytes())
    is_readable = images.is_readable.copy()
    error_messages = []
    thumbnails = np.zeros((image_count, *THUMBNAIL_SHAPE), np.uint8)
    first_indices: dict[bytes, int] = {}
    originals = np.arange(image_count)
    results = map_in_threads(summarize_image, range(image_count), count_available_cores())
    for index, result in enumerate(track_progress(results, "Checking images", image_count)):
        if isinstance(result, str):
            is_readable[index] = False
            error_messages.append(result)
            logger.warning("Left out: %s", result)
        else:
            pixel_hash, thumbnails[index] = result
            digest.update(pixel_hash)
            originals[index] = first_indices.setdefault(pixel_hash, index)
    images = replace(
        images,
        is_readable=is_readable,
        error_messages=tuple(error_messages),
        bit_depth=bit_depth,
        digest=digest.hexdigest(),
        groups=merge_groups(images.get_groups(), originals),
    )
    return _exclude_leaked_images(images, thumbnails)


def _iterate_images(images: LabeledImages) -> Iterator[ImageLike]:
    for index in range(len(images.classes)):
        with suppress(ImageError):  # reported when the image is decoded
            yield images.get_image(index)


def _describe_error(error: ImageError, image: object, name: str) -> str:
    """Return the message with `name` in place of the path, because checkpoints and reports are passed on."""
    if isinstance(image, str | os.PathLike):
        return str(error).replace(escape_control_characters(os.fspath(image)), escape_control_characters(name))
    return f"{name}: {error}"


def _exclude_leaked_images(images: LabeledImages, thumbnails: NDArray[np.uint8]) -> LabeledImages:
    """Exclude the validation images that are copies of a training image, or share a group with one."""
    validation = images.validation_indices
    training = images.train_indices
    groups = images.get_groups()
    is_leaked = np.isin(groups[validation], groups[training])
    is_leaked |= find_copies(thumbnails[validation], thumbnails[training])
    # A mirror image in another class is no copy: orientation is what distinguishes a left arrow from a right arrow.
    for class_index in np.unique(images.classes[validation]):
        is_member = images.classes[validation] == class_index
        originals = thumbnails[training[images.classes[training] == class_index]]
        is_leaked[is_member] |= find_reoriented_copies(thumbnails[validation[is_member]], originals)
    if not is_leaked.any():
        return images
    names = tuple(images.get_name(index) for index in validation[is_leaked].tolist())
    logger.warning(
        "Removed %d of %d validation images that duplicate a training image or share its group, including %s.",
        len(names),
        len(validation),
        ", ".join(map(repr, names[:_MAX_LISTED_NAME_COUNT])),
    )
    is_readable = images.is_readable.copy()
    is_readable[validation[is_leaked]] = False
    return replace(images, is_readable=is_readable, duplicate_names=names)
