"""Lazy, ordered processing of many images, in which an unreadable image does not affect the others."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from sdk.core.concurrency import iterate_batches, map_in_threads
from sdk.errors import ImageError, InvalidArgumentError
from sdk.imaging.decoding import ImageLike, detach_image, is_single_image
from sdk.kernels.resize import Crop

_Result = TypeVar("_Result")


def map_image_batches(
    images: Iterable[ImageLike],
    decode: Callable[[ImageLike], Crop],
    process: Callable[[list[Crop]], Iterable[_Result]],
    batch_size: int,
    worker_count: int,
) -> Iterator[_Result | ImageError]:
    """Decode and process images in batches. One batch is decoded while another is in the runtime.

    Args:
        images: The source, which is consumed lazily.
        decode: Converts an image to a crop, or raises ImageError.
        process: Returns one result for each crop of a batch.
        batch_size: The maximum number of images in a batch.
        worker_count: The number of threads.

    Returns:
        Each image's result or its ImageError, in the order of `images`.

    Raises:
        InvalidArgumentError: If `images` is a single image or path.
    """
    if is_single_image(images):
        raise InvalidArgumentError(
            f"images must be an iterable of several images, got a single {type(images).__name__}. "
            "For one image, call explain; for a directory, pass its files."
        )

    def process_batch(batch: list[ImageLike | ImageError]) -> list[_Result | ImageError]:
        decoded = [_capture_image_error(decode, image) for image in batch]
        crops = [item for item in decoded if isinstance(item, Crop)]
        results = iter(process(crops) if crops else ())
        return [next(results) if isinstance(item, Crop) else item for item in decoded]

    # A camera loop reuses one buffer, so each array is copied before the next one is requested.
    detached = (_capture_image_error(detach_image, image) for image in images)
    batches = iterate_batches(detached, batch_size)
    return itertools.chain.from_iterable(map_in_threads(process_batch, batches, worker_count))


def _capture_image_error(step: Callable[[ImageLike], _Result], image: ImageLike | ImageError) -> _Result | ImageError:
    """Return `step(image)`, or the ImageError of this step or an earlier one."""
    if isinstance(image, ImageError):
        return image
    try:
        return step(image)
    except ImageError as error:
        return error
