"""The boxes of a job's images or frames, and their records."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdk.core.files import PathLike
from sdk.core.hashing import compute_crc32
from sdk.errors import ImageError, InvalidArgumentError
from sdk.explainer import Explainer, MethodSpec, Target
from sdk.imaging.box_files import read_directory_boxes, read_video_boxes
from sdk.imaging.decoding import ImageLike
from sdk.imaging.detections import BoxesLike, Detection, convert_to_detections
from sdk.methods.base import Explanation
from sdk.results.records import Record

Detector = Callable[[NDArray[np.uint8]], BoxesLike]
"""Takes uint8 [height, width, 3] RGB pixels, and returns any `boxes` of `Explainer.explain_regions`."""
BoxesSpec = PathLike | Detector | None
"""A COCO `.json` file, a MOT CSV file, a `Detector`, or None to explain whole images."""
_MAX_WINDOW_DIFFERENCE = 2  # pixels: a window is rounded outward, and a detector on a GPU is not deterministic


class BoxResult(NamedTuple):
    """The explanation of one box, or the error that says why the box is invalid, and its track."""

    outcome: Explanation | ImageError
    track: int | None


@dataclass(frozen=True)
class BoxSource:
    """Provides the boxes of each image or frame.

    Attributes:
        identifier: The `boxes` field of the records: a file's checksum, or a function's name.
        detector: The function, or None for a file.
        table: The file's boxes, by image name or frame index.
        replayed: The function's boxes that `describe_detector_conflict` has found ahead of the run, by the same keys.
    """

    identifier: str
    detector: Detector | None = None
    table: Mapping[Any, list[Detection]] = field(default_factory=dict)
    replayed: dict[str | int, list[Detection]] = field(default_factory=dict)

    def find_detections(self, key: str | int, get_pixels: Callable[[], NDArray[np.uint8]]) -> list[Detection]:
        """Return the boxes of an image. A tracker has state, so a job calls this on one thread, in input order."""
        if self.detector is None:
            return self.get_stored_detections(key)
        if key in self.replayed:
            return self.replayed[key]
        return convert_to_detections(self.detector(np.array(get_pixels(), order="C")))  # it may draw on its copy

    def describe_detector_conflict(
        self,
        images: Iterable[tuple[str | int, NDArray[np.uint8]]],
        box_windows: Iterable[tuple[str | int, int, Sequence[float]]],
    ) -> str | None:
        """Return a phrase for the first stored box that the function does not find again, or None if there is none.

        A name does not identify a function: all lambdas share one, and so do all instances of a detector's class.
        The results are retained in `replayed`, so that the function is still called once for each image, in order.

        Args:
            images: The name or frame index, and the pixels, of each input of the job. They are read only as far as
                the last stored box.
            box_windows: The image's name or frame index, the `box_index` and the `window` of each stored explanation.
        """
        pending: dict[str | int, dict[int, Sequence[float]]] = {}
        for key, box_index, window in box_windows:
            pending.setdefault(key, {})[box_index] = window
        if self.detector is None or not pending:
            return None
        for key, pixels in images:
            detections = self.find_detections(key, pixels.view)
            self.replayed[key] = detections
            for box_index, window in pending.pop(key, {}).items():
                if box_index >= len(detections) or not _matches_window(detections[box_index].box, window, pixels):
                    return f"other `boxes=` ({self.identifier} no longer finds {list(window)} in image {key!r})"
            if not pending:
                break
        return None

    def get_stored_detections(self, key: str | int) -> list[Detection]:
        """Return the boxes that the file has for an image name or a frame index."""
        return self.table.get(key, [])


def _matches_window(box: Sequence[float], window: Sequence[float], pixels: NDArray[np.uint8]) -> bool:
    if np.shape(box) != np.shape(window):
        return False
    height, width = pixels.shape[:2]
    clipped_box = np.clip(box, 0, [width, height, width, height])
    return np.allclose(clipped_box, window, rtol=0, atol=_MAX_WINDOW_DIFFERENCE)


def open_box_source(boxes: BoxesSpec, image_names: Sequence[str] | None = None) -> BoxSource | None:
    """Resolve a `boxes=` argument for a directory's `image_names`, or for a video if they are None.

    Raises:
        InvalidArgumentError: `boxes` is neither a path nor a function.
        DatasetError: The file is invalid, or does not match the images.
    """
    if boxes is None:
        return None
    if callable(boxes):
        return BoxSource(f"function {getattr(boxes, '__name__', type(boxes).__name__)}", boxes)
    if not isinstance(boxes, str | os.PathLike):
        raise InvalidArgumentError(
            f"`boxes=` must be a COCO or MOT file, or a function of the frame, got {type(boxes).__name__}."
        )
    path = Path(boxes)
    table = read_video_boxes(path) if image_names is None else read_directory_boxes(path, image_names)
    return BoxSource(f"file {compute_crc32(path):08x}", table=table)


def describe_box_source(box_source: BoxSource | None) -> Record:
    """Return the field that names the source of a job's boxes in each of its records."""
    return {"boxes": box_source.identifier} if box_source else {}


def describe_box_conflict(box_source: BoxSource | None, record: Record) -> str | None:
    """Return a phrase for the difference if a stored record has boxes of another source, otherwise None."""
    stored = record.get("boxes")
    requested = describe_box_source(box_source).get("boxes")
    return None if stored == requested else f"other `boxes=` ({stored or 'none'}, not {requested or 'none'})"


def explain_detections(
    explainer: Explainer, image: ImageLike, detections: list[Detection], method: MethodSpec, target: Target
) -> list[BoxResult]:
    """Explain the boxes of one image as a batch."""
    boxes = [detection.box for detection in detections]
    outcomes = explainer.explain_regions(image, boxes, method, target=target, errors="yield")
    return [BoxResult(outcome, detection.track) for outcome, detection in zip(outcomes, detections, strict=True)]


def build_box_records(source_fields: Record, provenance: Record, results: list[BoxResult]) -> list[Record]:
    """Return one record for each box. `source_fields` locate the image or the frame."""
    records = []
    for box_index, (outcome, track) in enumerate(results):
        record = source_fields | {"box_index": box_index}
        if track is not None:
            record["track"] = track
        if isinstance(outcome, ImageError):
            records.append(record | provenance | {"error": str(outcome)})
        else:
            records.append(record | outcome.to_dict() | {"window": list(outcome.view.window)})
    return records


def list_explained_boxes(results: list[BoxResult]) -> list[tuple[Explanation, int | None]]:
    """Return the explanation and the track of each valid box."""
    return [(outcome, track) for outcome, track in results if isinstance(outcome, Explanation)]
