"""A detector's boxes, from the result types of common libraries. None of those libraries is imported."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sdk.errors import InvalidArgumentError

BoxesLike = Any
"""[count, 4] as (x0, y0, x1, y1) in pixels, supervision's `Detections`, or Ultralytics' `Results` or `Boxes`."""


class Detection(NamedTuple):
    """One box, as (x0, y0, x1, y1) in pixels and not yet validated, and the identifier of its track if it has one."""

    box: Sequence[float]
    track: int | None = None


def convert_to_detections(boxes: BoxesLike) -> list[Detection]:
    """Convert a detector's result for one image.

    Raises:
        InvalidArgumentError: `boxes` has an unsupported type, or is the result for several images.
    """
    if isinstance(boxes, list | tuple) and boxes and hasattr(boxes[0], "boxes"):  # Ultralytics returns a list
        if len(boxes) > 1:
            raise InvalidArgumentError(f"`boxes=` must be the result for one image, got results for {len(boxes)}.")
        boxes = boxes[0]
    if hasattr(boxes, "boxes"):
        boxes = getattr(boxes, "obb", None) if boxes.boxes is None else boxes.boxes
    tracks = None
    if hasattr(boxes, "xyxy"):
        tracks = boxes.tracker_id if hasattr(boxes, "tracker_id") else getattr(boxes, "id", None)
        boxes = boxes.xyxy
    if not isinstance(boxes, Iterable) or isinstance(boxes, str | bytes | Mapping):
        raise InvalidArgumentError(
            "`boxes=` must be [count, 4] coordinates, supervision's Detections or Ultralytics' detection results, "
            f"got {type(boxes).__name__}."
        )
    coordinates = [_convert_to_list(box) for box in _convert_to_list(boxes)]
    if tracks is None:
        return [Detection(box) for box in coordinates]
    return [
        Detection(box, convert_track(track)) for box, track in zip(coordinates, _convert_to_list(tracks), strict=True)
    ]


def convert_track(identifier: float | None) -> int | None:
    """Return a track's identifier as an integer. Trackers give a negative one to a box that has no track."""
    return None if identifier is None or identifier < 0 else int(identifier)


def _convert_to_list(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values
