"""Loading a saved explanation, without its model."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from sdk.core.files import PathLike
from sdk.core.hashing import compute_crc32
from sdk.errors import ImageError, RecordError, SidelightError, summarize_error
from sdk.imaging.decoding import ImageLike
from sdk.methods.base import Explanation
from sdk.methods.registry import METHODS, AnyExplanation
from sdk.results.migrations import migrate_record
from sdk.results.schema import Record


def load(
    saved: PathLike | Mapping[str, Any],
    image: ImageLike | None = None,
    model: PathLike | None = None,
    *,
    bit_depth: int | None = None,
) -> AnyExplanation:
    """Load a saved explanation.

    Args:
        saved: A `.json` file, a row from `read_rows`, or the result of `to_dict()`.
        image: The explained image. Without it, figures have a gray background.
        model: The model file. If its companion is beside it, SIDE's figures show the training patches.
        bit_depth: The bit depth of a 16-bit `image`, if neither it nor the saved explanation states one.

    Returns:
        A `SideExplanation`, a `ConceptExplanation` or a `CamExplanation`. Its `logits` are None.

    Raises:
        RecordError: If `saved` is corrupt, is not one explanation, or was written by a later release.
        ImageError: If `image` is not the explained image.
    """
    source = "The saved explanation" if isinstance(saved, Mapping) else str(saved)
    try:
        record = migrate_record(_read_record(saved), source)
        explanation = _decode_record(record, model)
    except SidelightError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise RecordError(
            f"{source} is corrupt, or is not one that Sidelight wrote ({summarize_error(error)})."
        ) from error
    if image is not None:
        _check_image_checksum(record, image)
        view = replace(explanation.view, bit_depth=explanation.view.bit_depth or bit_depth)
        explanation = replace(explanation, view=view.with_image(image))
    return cast(AnyExplanation, explanation)


def _read_record(saved: PathLike | Mapping[str, Any]) -> Record:
    if isinstance(saved, Mapping):
        return dict(saved)
    if Path(saved).suffix.lower() in (".jsonl", ".parquet"):
        raise RecordError(f"{saved} holds a whole run. Pass each row of sdk.read_rows(path) to sdk.load.")
    return json.loads(Path(saved).read_bytes())


def _decode_record(record: Record, model_path: PathLike | None) -> Explanation:
    if "error" in record:
        raise RecordError(f"This row holds an error, not an explanation: {record['error']}")
    if record["method"] not in METHODS:
        raise ValueError(f"its method, {record['method']!r}, is unknown")
    return METHODS[record["method"]].explanation_type._from_dict(record, model_path)


def _check_image_checksum(record: Record, image: ImageLike) -> None:
    # In a video's row, `crc32` is the checksum of the video and not of the frame.
    if "crc32" not in record or "frame" in record or not isinstance(image, str | os.PathLike):
        return
    if Path(image).is_file() and compute_crc32(Path(image)) != record["crc32"]:
        raise ImageError(f"{image} is not the image that this row was made from.")
