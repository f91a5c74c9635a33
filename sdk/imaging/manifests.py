"""Parsing a manifest: a CSV or TSV file with the columns `path`, `label` or `labels`, `split` and `group`."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from sdk.errors import DatasetError
from sdk.imaging.splits import Split, parse_split_name

_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW = 20  # a spreadsheet may have a title and notes above its header
_LABEL_SEPARATOR_PATTERN = re.compile(r"[;|,\n]")
_COLUMNS_BY_HEADING = {
    **dict.fromkeys(("path", "file", "filename", "filepath", "image", "imagepath"), "path"),
    **dict.fromkeys(("label", "class"), "label"),
    **dict.fromkeys(("labels", "classes"), "labels"),
    "split": "split",
    "group": "group",
}
_COLUMN_HELP = "The columns are path, label or labels, and optionally split and group."


@dataclass(frozen=True)
class LabeledFile:
    """One image of a data set.

    Attributes:
        path: The image file.
        name: Its POSIX path relative to the data set, or its file name if it is elsewhere. Reports show only this.
        labels: Its labels, in Unicode NFC. Only multi-label data has other than one.
        split: The split that the data set assigns it to, if any.
        group: An identifier shared by related images, such as the frames of one video, if any.
        row: Its row in a manifest, counted from 1 as in a spreadsheet.
    """

    path: Path
    name: str
    labels: tuple[str, ...]
    split: Split | None = None
    group: str | None = None
    row: int | None = None


def read_manifest(manifest: Path) -> list[LabeledFile]:
    """Read a manifest. Relative paths start at its directory. Rows that repeat an image are merged.

    Raises:
        DatasetError: The file is not a UTF-8 table with the required columns, or a row is invalid or names a file
            that does not exist. The message gives the row.
    """
    text = _read_text(manifest)
    delimiter, header_row, columns = _find_header(manifest, text)
    files: dict[tuple[Path, Split | None], LabeledFile] = {}
    spellings: dict[str, str] = {}
    for row, cells in _iterate_rows(manifest, text, delimiter):
        if row <= header_row or not any(cells):
            continue
        try:
            file = _parse_row(manifest.parent, row, columns, cells)
            _check_label_spellings(file.labels, spellings)
            if earlier := files.get((file.path, file.split)):
                file = _merge_rows(earlier, file, allows_several_labels="labels" in columns)
        except DatasetError as error:
            raise DatasetError(f"{manifest}, row {row}: {error}") from None
        files[file.path, file.split] = file
    if not files:
        raise DatasetError(f"{manifest} has no rows below its header. Add one row for each image.")
    return list(files.values())


def _read_text(manifest: Path) -> str:
    fix = 'Pass a directory, or a table saved as "CSV UTF-8".'
    try:
        text = manifest.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DatasetError(f"{manifest} is not UTF-8 text. {fix}") from None
    except OSError as error:
        raise DatasetError(f"{manifest}: {error.strerror}. Check the path.") from None
    if "\0" in text:
        raise DatasetError(f"{manifest} is not UTF-8 text: it contains NUL bytes. {fix}")
    return text


def _iterate_rows(manifest: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row, cells in enumerate(reader, 1):
            yield row, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise DatasetError(f"{manifest}, line {reader.line_num}: {error}. Check the quotation marks.") from None


def _find_header(manifest: Path, text: str) -> tuple[str, int, list[str | None]]:
    """Return the delimiter, the header's row, and each cell's column, which is None for an empty heading."""
    prefix = "\n".join(text.split("\n", _MAX_HEADER_ROW)[:_MAX_HEADER_ROW])
    candidates = [
        (delimiter, row, headings)
        for delimiter in _DELIMITERS
        for row, headings in _iterate_rows(manifest, prefix, delimiter)
    ]
    delimiter, row, headings = max(
        candidates, key=lambda candidate: len(set(map(_parse_heading, candidate[2])) - {None}), default=(",", 1, [])
    )
    columns = [_parse_heading(heading) for heading in headings]
    if not any(columns):
        raise DatasetError(f"{manifest}, row 1: there is no header. {_COLUMN_HELP}")
    for heading, column in zip(headings, columns, strict=True):
        if heading and column is None:
            raise DatasetError(f"{manifest}, row {row}: unknown column {heading!r}. {_COLUMN_HELP}")
        if column and columns.count(column) > 1:
            raise DatasetError(f"{manifest}, row {row}: the {column} column occurs twice. Remove one.")
    if "path" not in columns or ("label" in columns) == ("labels" in columns):
        raise DatasetError(
            f"{manifest}, row {row}: expected a path column and either label or labels, got {', '.join(headings)}."
        )
    return delimiter, row, columns


def _parse_heading(heading: str) -> str | None:
    return _COLUMNS_BY_HEADING.get(re.sub(r"[\s_-]", "", heading).lower())


def _parse_row(directory: Path, row: int, columns: list[str | None], cells: list[str]) -> LabeledFile:
    values = dict.fromkeys(filter(None, columns), "")
    for index, cell in enumerate(cells):
        if index < len(columns) and (column := columns[index]):
            values[column] = cell
        elif cell:
            raise DatasetError(
                f"{cell!r} is in column {index + 1}, which has no heading. Quote a cell that contains the delimiter."
            )
    for column in ("path", "label", "split"):
        if values.get(column) == "":
            raise DatasetError(f"the {column} is empty. Fill it in, or remove the row.")
    if any("\n" in value for column, value in values.items() if column != "labels"):
        raise DatasetError("a cell contains a line break. Remove it, or close the quotation mark.")

    split = parse_split_name(values.get("split", ""))
    if "split" in values and split is None:
        raise DatasetError(f"the split must be train, val or test, got {values['split']!r}.")
    parts = [values["label"]] if "label" in values else _LABEL_SEPARATOR_PATTERN.split(values["labels"])
    labels = dict.fromkeys(unicodedata.normalize("NFC", part.strip()) for part in parts if part.strip())
    path = _find_file(directory, values["path"])
    name = path.relative_to(directory).as_posix() if path.is_relative_to(directory) else path.name
    if Path(name).is_absolute() or ".." in Path(name).parts:
        name = path.name
    return LabeledFile(path, name, tuple(labels), split, values.get("group") or None, row)


def _find_file(directory: Path, cell: str) -> Path:
    """Resolve a path that may have been written on Windows (backslashes) or macOS (decomposed accents)."""
    posix_name = cell.replace("\\", "/")
    for name in (cell, unicodedata.normalize("NFC", posix_name), unicodedata.normalize("NFD", posix_name)):
        # Unlike Path.is_file, this does not raise for a name that is too long.
        if os.path.isfile(directory / name):  # noqa: PTH113
            return directory / name
    raise DatasetError(f"there is no file {cell!r}. Paths are absolute, or relative to the manifest's directory.")


def _check_label_spellings(labels: tuple[str, ...], spellings: dict[str, str]) -> None:
    """Reject a label that differs from an earlier one only in case or spacing. This updates `spellings`."""
    for label in labels:
        # Single letters are exempt, because "a" and "A" are distinct classes in character recognition.
        key = " ".join(label.casefold().split()) if len(label) > 1 else label
        if spellings.setdefault(key, label) != label:
            raise DatasetError(
                f"the label {label!r} is spelled {spellings[key]!r} in an earlier row. Use one spelling."
            )


def _merge_rows(earlier: LabeledFile, file: LabeledFile, allows_several_labels: bool) -> LabeledFile:
    if file.group != earlier.group:
        raise DatasetError(f"{file.name!r} has the group {file.group!r}, but {earlier.group!r} in row {earlier.row}.")
    if file.labels != earlier.labels and not allows_several_labels:
        raise DatasetError(
            f"{file.name!r} has the label {file.labels[0]!r}, but {earlier.labels[0]!r} in row {earlier.row}. "
            "Remove one row or, for multi-label data, name the column labels."
        )
    return replace(earlier, labels=tuple(dict.fromkeys(earlier.labels + file.labels)))
