"""Finding the images and video frames that a run's records were made from."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from sdk.core.hashing import compute_crc32
from sdk.errors import ImageError
from sdk.imaging.decoding import ImageLike
from sdk.imaging.directories import resolve_relative_name
from sdk.imaging.video import Video, VideoCutShort, VideoFrame
from sdk.results.records import Record

logger = logging.getLogger("sidelight")


def pair_with_images(records: Iterable[Record], source: Path) -> Iterator[tuple[list[Record], ImageLike]]:
    """Pair each image with its records: one, or one for each of its boxes.

    Records whose file is missing or has changed are skipped with one warning, because evidence must never be drawn on
    a different image.

    Args:
        records: Records without errors. The frames of a video must be consecutive records, in ascending order.
        source: The directory, video or image that was explained.

    Yields:
        The records, and the path of their image or the uint8 [height, width, 3] pixels of their frame.

    Raises:
        ImageError: `source` contains none of the images.
    """
    frame_reader = _FrameReader(source)
    found_count = 0
    missing_count = 0
    for _, group in itertools.groupby(records, lambda record: (record["path"], record.get("frame"))):
        image_records = list(group)
        record = image_records[0]
        image = frame_reader.read_frame(record) if "frame" in record else _find_unchanged_file(record, source)
        if image is None:
            missing_count += 1
        else:
            found_count += 1
            yield image_records, image
    if missing_count and not found_count:
        raise ImageError(f"{source} contains none of the images that these records were made from. Check `images=`.")
    if missing_count:
        logger.warning(
            "%d images are missing from %s, or have changed since the run. They are not shown.", missing_count, source
        )


class _FrameReader:
    """Reads the frames of successive records, decoding each video in one forward pass."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._video_name: str | None = None
        self._frames: Iterator[VideoFrame] = iter(())

    def read_frame(self, record: Record) -> ImageLike | None:
        if record["path"] != self._video_name:
            self._video_name = record["path"]
            video_path = _find_unchanged_file(record, self._source)
            self._frames = iter(Video(video_path) if video_path else ())
        with suppress(VideoCutShort):
            for frame in self._frames:
                if frame.index == record["frame"]:
                    return frame.pixels()
        return None


def _find_unchanged_file(record: Record, source: Path) -> Path | None:
    """Return the record's file if it is inside `source` and its checksum matches."""
    relative_path = Path(record["path"])
    if relative_path.is_absolute() or ".." in relative_path.parts:
        return None
    path = resolve_relative_name(source, record["path"])
    return path if path.is_file() and compute_crc32(path) == record.get("crc32") else None
