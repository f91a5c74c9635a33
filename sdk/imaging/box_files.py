"""Reading a detector's boxes from a COCO JSON file or a MOT CSV file."""

import csv
import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import msgspec

from sdk.errors import DatasetError, summarize_error
from sdk.imaging.detections import Detection, convert_track

logger = logging.getLogger("sidelight")

_MOT_COLUMNS = "frame, id, left, top, width, height"
_MOT_DELIMITERS = (";", "\t", ",")
# Detectors also write CSV files of corners or of centers. Their headers must not pass for MOT's.
_MOT_HEADER_PATTERNS = (
    "^(# *)?frame([_ ]?(id|index|number))?$",
    "^((track|tracker|object)[_ ]?)?id$|^track$",
    "^(bb(ox)?_)?x[01]?$|left|x_?min",
    "^(bb(ox)?_)?y[01]?$|top|y_?min",
    "^(bb(ox)?_)?w$|width",
    "^(bb(ox)?_)?h$|height",
)
_THOUSANDS_PATTERN = re.compile(r"-?[1-9][.,][0-9]{3}")
_MAX_QUOTED_LENGTH = 80


class _CocoBox(msgspec.Struct):
    image_id: int | str
    bbox: tuple[float, float, float, float]
    file_name: str | None = None
    track_id: int | None = None


class _CocoImage(msgspec.Struct):
    id: int | str
    file_name: str


class _CocoDataset(msgspec.Struct):
    annotations: list[_CocoBox]
    images: list[_CocoImage] = []


def read_video_boxes(path: Path) -> dict[int, list[Detection]]:
    """Return the boxes of each frame, by its index from 0. That is COCO's `image_id`, and MOT's `frame` minus 1.

    Raises:
        DatasetError: The file is invalid.
    """
    if not _is_coco_file(path):
        return _read_mot_file(path)
    detections: dict[int, list[Detection]] = {}
    for identifier, image_detections in _read_coco_file(path, uses_file_names=False).items():
        if not str(identifier).isdecimal():
            raise DatasetError(f"{path}: for a video, `image_id` must be the frame's index from 0, got {identifier!r}.")
        detections.setdefault(int(identifier), []).extend(image_detections)
    return detections


def read_directory_boxes(path: Path, image_names: Sequence[str]) -> dict[str, list[Detection]]:
    """Return the boxes of each image that has any.

    Args:
        path: A COCO file, whose `file_name` or `image_id` names each image, or a MOT file, whose `frame` is the
            image's position from 1 in the natural order of the names.
        image_names: The POSIX paths of the images, relative to their directory.

    Raises:
        DatasetError: The file is invalid, refers to none of the images, or does not distinguish two of them.
    """
    if not _is_coco_file(path):
        frames = _read_mot_file(path)
        if max(frames) >= len(image_names):
            raise DatasetError(
                f"{path} has boxes for frame {max(frames) + 1}, but there are {len(image_names)} images."
            )
        ordered_names = sorted(image_names, key=_compute_natural_sort_key)
        return {ordered_names[index]: detections for index, detections in frames.items()}

    names_by_alias = _index_image_names(image_names)
    detections: dict[str, list[Detection]] = {}
    unmatched_identifiers = []
    for identifier, image_detections in _read_coco_file(path, uses_file_names=True).items():
        aliases = [identifier] if isinstance(identifier, int) else _list_path_suffixes(identifier)
        names = next((names_by_alias[alias] for alias in aliases if alias in names_by_alias), [])
        if identifier in names:  # an exact relative path
            names = [str(identifier)]
        if len(names) > 1 or (names and names[0] in detections):
            raise DatasetError(
                f"{path}: the image {identifier!r} does not identify one file; it matches {', '.join(names[:2])}. "
                "Give each box a `file_name` that is relative to the directory."
            )
        if names:
            detections[names[0]] = image_detections
        else:
            unmatched_identifiers.append(identifier)
    if not detections:
        raise DatasetError(
            f"{path} refers to none of the images: it has {unmatched_identifiers[0]!r}, and the directory has "
            f"{image_names[0]!r}. A box's `file_name`, or else its `image_id`, must name its image."
        )
    if unmatched_identifiers:
        count = len(unmatched_identifiers)
        logger.warning("%s has boxes for %d missing images, such as %r.", path, count, unmatched_identifiers[0])
    return detections


def _is_coco_file(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DatasetError(f"{path}: {error.strerror}. Check `boxes=`.") from None
    except UnicodeDecodeError:
        raise DatasetError(f"{path} is not UTF-8 text. Save it as UTF-8 COCO JSON or MOT CSV.") from None


def _create_detection(box: Sequence[float], track: float | None) -> Detection:
    left, top, width, height = box
    return Detection((left, top, left + width, top + height), convert_track(track))


def _read_coco_file(path: Path, uses_file_names: bool) -> dict[int | str, list[Detection]]:
    """Return the boxes by `image_id`, or by the image's file name if `uses_file_names` and the file has one."""
    try:
        document = msgspec.json.decode(_read_text(path), type=list[_CocoBox] | _CocoDataset)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DatasetError(
            f"{path} is not a COCO file ({summarize_error(error)}). "
            'Expected [{"image_id": 1, "bbox": [left, top, width, height]}, ...].'
        ) from error
    dataset = _CocoDataset(document) if isinstance(document, list) else document
    if not dataset.annotations:
        raise DatasetError(f"{path} has no boxes. Check `boxes=`.")
    file_names = {image.id: image.file_name for image in dataset.images}
    detections = defaultdict(list)
    for box in dataset.annotations:
        file_name = box.file_name or file_names.get(box.image_id)
        identifier = file_name if uses_file_names and file_name else box.image_id
        detections[identifier].append(_create_detection(box.bbox, box.track_id))
    return detections


def _index_image_names(image_names: Sequence[str]) -> dict[int | str, list[str]]:
    """Return the images that each alias may mean: the end of a path, a stem, or a stem that is a number."""
    names_by_alias: dict[int | str, list[str]] = defaultdict(list)
    for name in image_names:
        stem = PurePosixPath(name).stem
        aliases: set[int | str] = {*_list_path_suffixes(name), stem}
        if number := re.fullmatch(r"(?:COCO_[a-z]+[0-9]{4}_)?([0-9]+)", stem):
            aliases.add(int(number[1]))
        for alias in aliases:
            names_by_alias[alias].append(name)
    return names_by_alias


def _list_path_suffixes(name: str) -> Sequence[int | str]:
    """Return "a/b.jpg" and "b.jpg" for "a/b.jpg", with either path separator."""
    parts = re.split(r"[/\\]", name)
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _compute_natural_sort_key(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))]


def _read_mot_file(path: Path) -> dict[int, list[Detection]]:
    rows = _read_csv_rows(path)
    column_indices = _find_mot_columns(rows[0][1]) if rows else None
    if column_indices:
        del rows[0]
    column_indices = column_indices or list(range(len(_MOT_HEADER_PATTERNS)))
    rows = [(line_number, [row[index] for index in column_indices if index < len(row)]) for line_number, row in rows]
    _check_decimal_separators(path, rows)
    detections = defaultdict(list)
    for line_number, cells in rows:
        try:
            frame, track, left, top, width, height = (float(cell.replace(",", ".")) for cell in cells)
            if not (frame.is_integer() and track.is_integer()):
                raise ValueError
        except ValueError:
            raise DatasetError(
                f"Line {line_number} of {path} is not a MOT row ({_MOT_COLUMNS}, with an integer frame and id): "
                f"{', '.join(cells)[:_MAX_QUOTED_LENGTH]!r}. Correct or remove the line."
            ) from None
        if frame < 1:
            raise DatasetError(f"Line {line_number} of {path} has frame {frame:g}, but MOT frames start at 1.")
        detections[int(frame) - 1].append(_create_detection((left, top, width, height), track))
    if not detections:
        raise DatasetError(f"{path} has no boxes. Check `boxes=`.")
    return detections


def _read_csv_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Return the line number and the cells of each row that is not empty."""
    text = _read_text(path)
    delimiter = next((delimiter for delimiter in _MOT_DELIMITERS if delimiter in text), " ")
    reader = csv.reader(text.splitlines(), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise DatasetError(f"Line {reader.line_num} of {path} is not CSV ({error}).") from error


def _find_mot_columns(header: list[str]) -> list[int] | None:
    """Return the index of each MOT column, or None if the row is not a header that names each exactly once."""
    matches = [
        [index for index, name in enumerate(header) if re.search(pattern, name.lower())]
        for pattern in _MOT_HEADER_PATTERNS
    ]
    return [indices[0] for indices in matches] if all(len(indices) == 1 for indices in matches) else None


def _check_decimal_separators(path: Path, rows: list[tuple[int, list[str]]]) -> None:
    """Raise DatasetError if every use of a comma or of a point could be a thousands separator, as in 1,045."""
    for separator in ",.":
        uses = ((line_number, cell) for line_number, cells in rows for cell in cells if separator in cell)
        first_use = next(uses, None)
        if first_use and all(_THOUSANDS_PATTERN.fullmatch(cell) for _, cell in itertools.chain([first_use], uses)):
            line_number, cell = first_use
            raise DatasetError(
                f"Line {line_number} of {path} has {cell!r}, which may be a decimal or may have a thousands "
                "separator. Save the file without thousands separators, and with two or four decimals."
            )
