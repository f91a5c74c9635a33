"""Reading and encoding the rows of a run."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from sdk.core.dependencies import import_optional
from sdk.core.files import PathLike
from sdk.errors import RecordError
from sdk.results.migrations import migrate_record
from sdk.results.schema import Record, RecordKey

DIRECTORY_RECORDS_NAME = "results.jsonl"
"""The file that contains the rows in an output directory of figures."""
_ROW_PREFIX = b'{"path": '
_PATH_FIELD = re.compile(rb'\{"path": (?:"(?:[^"\\]|\\.)*(?:"|\\?$)|$)')
_SECOND_FIELDS = (b', "crc32": ', b', "frame": ', b', "version": ')


def get_record_key(row: Record) -> RecordKey:
    """Return the key that identifies `row` within its run."""
    if "box_index" in row:
        return row["path"], row.get("frame"), row["box_index"]
    return (row["path"], row["frame"]) if "frame" in row else row["path"]


def encode_record(row: Record) -> bytes:
    """Encode `row` as one line of JSONL."""
    return json.dumps(row).encode() + b"\n"


def read_rows(path: PathLike) -> Iterator[Record]:
    """Read the rows of a run lazily.

    Args:
        path: A `.jsonl` file, a `.parquet` file, or an output directory of figures.

    Yields:
        One dict for each image, frame or box: its `path`, and either the keys of `Explanation.to_dict()` or an `error`.

    Raises:
        RecordError: If the file is corrupt, or a later release wrote it.
    """
    path = Path(path)
    if path.is_dir():
        path /= DIRECTORY_RECORDS_NAME
    if path.suffix.lower() == ".parquet":
        yield from import_optional("sdk.results.parquet", "parquet").read_parquet(path)
        return
    with path.open("rb") as file:
        yield from iterate_jsonl_records(file, path)


def iterate_jsonl_records(file: IO[bytes], path: Path) -> Iterator[Record]:
    """Yield each complete row of `file`. If the last row is truncated, leave `file` positioned at its start.

    Raises:
        RecordError: If any other line is not a row. The message names `path`.
    """
    lines = (line for chunk in iter(file.readline, b"") for line in chunk.splitlines(keepends=True))  # also at CR
    has_rows = False
    for line_number, line in enumerate(lines, 1):
        text = line.removeprefix(codecs.BOM_UTF8)
        if not text.strip():
            continue
        if row := _parse_row(text):
            has_rows = True
            yield migrate_record(row, path)
        elif _is_truncated_row(line, has_rows):
            file.seek(-len(line), os.SEEK_CUR)
            return
        else:
            raise RecordError(f"Line {line_number} of {path} is not a row that `sidelight explain` wrote.")


def _parse_row(text: bytes) -> Record | None:
    try:
        row = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if isinstance(row, dict) and isinstance(row.get("path"), str) and isinstance(row.get("version"), int):
        return row
    return None


def _is_truncated_row(line: bytes, follows_rows: bool) -> bool:
    """Return whether `line` is the start of a row, and so may be removed."""
    if line.endswith((b"\n", b"\r")):
        return False
    text = line.rstrip(b"\0")  # after a power failure, a file can end in null bytes
    if _ROW_PREFIX.startswith(text) or _parse_row(text):
        return True
    path_field = _PATH_FIELD.match(text)
    if path_field is None or _starts_with_json_value(text):
        return False
    remainder = text[path_field.end() :]
    return follows_rows or any(field.startswith(remainder[: len(field)]) for field in _SECOND_FIELDS)


def _starts_with_json_value(text: bytes) -> bool:
    try:
        json.JSONDecoder().raw_decode(text.decode(errors="replace"))
    except (ValueError, RecursionError):
        return False
    return True
