"""The rows of a run as a Parquet table, whose schema is derived from the record structs.

Each field is a column, which is null where a row lacks the field. `settings` is stored as JSON text.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import inspect

from sdk.core.concurrency import iterate_batches
from sdk.core.files import replace_atomically
from sdk.errors import OutputError, RecordError, summarize_error
from sdk.methods.records import ExplanationRecord
from sdk.methods.registry import METHODS
from sdk.results.migrations import migrate_record
from sdk.results.schema import Record, RowFields

# The columns that people look at first. All others follow in the order of their declaration.
_LEADING_COLUMNS = ("path", "frame", "time", "error", "label", "predicted", "score", "size", "region")
_FILE_NAME_COLUMNS = ("path", "error")
_SCALAR_TYPES = {
    inspect.StrType: pa.string(),
    inspect.LiteralType: pa.string(),
    inspect.IntType: pa.int64(),
    inspect.FloatType: pa.float64(),
    inspect.DictType: pa.string(),
}
_READ_BATCH_SIZE = 32  # small enough for rows that contain masks
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")


def write_parquet(rows: Iterable[Record], path: Path, method: str) -> None:
    """Write a table atomically.

    Args:
        rows: The rows of one run.
        path: The output file.
        method: The name of the rows' method, which determines the columns.
    """
    record_type = _get_record_type(method)
    schema = pa.schema(_convert_fields(_list_columns(record_type), _LEADING_COLUMNS))
    row_groups = iterate_batches(rows, record_type.max_row_group_size)
    with (
        replace_atomically(path) as (temporary_path,),
        pq.ParquetWriter(temporary_path, schema, compression="zstd") as writer,
    ):
        for row_group in row_groups:
            writer.write_table(pa.Table.from_pylist([_encode_row(row) for row in row_group], schema))


def read_parquet(path: Path, to_rewrite: bool = False) -> Iterator[Record]:
    """Read a table lazily, as the rows that a `.jsonl` file would contain.

    Args:
        path: A file that `write_parquet` wrote.
        to_rewrite: Whether the caller will replace the file with these rows.

    Raises:
        RecordError: If the file is corrupt, or a later release wrote it.
        OutputError: If `to_rewrite` is true and the table has additional columns, which would be lost.
    """
    try:
        with path.open("rb") as file:
            for batch in pq.ParquetFile(file).iter_batches(_READ_BATCH_SIZE):
                for stored_row in batch.to_pylist():
                    row = migrate_record(_decode_row(stored_row), path)
                    if to_rewrite:
                        _check_no_extra_columns(stored_row, path)
                    yield row
    except (pa.ArrowException, KeyError, TypeError, json.JSONDecodeError) as error:
        raise RecordError(
            f"{path} is corrupt, or is not a table that `sidelight explain` wrote ({summarize_error(error)})."
        ) from error


def _get_record_type(method: str) -> type[ExplanationRecord]:
    """Return the struct of a method's rows. A later release's method has only the shared fields."""
    entry = METHODS.get(method)
    return entry.explanation_type.record_type if entry else ExplanationRecord


@functools.cache
def _list_columns(record_type: type[ExplanationRecord]) -> list[inspect.Field]:
    columns: list[inspect.Field] = []
    for struct in inspect.multi_type_info([RowFields, record_type]):
        assert isinstance(struct, inspect.StructType)
        columns.extend(struct.fields)
    return columns


def _check_no_extra_columns(stored_row: Record, path: Path) -> None:
    known_names = {column.name for column in _list_columns(_get_record_type(stored_row["method"]))}
    if extra_names := sorted(stored_row.keys() - known_names):
        raise OutputError(f"{path} has columns that would be lost: {extra_names}. Choose another output path.")


def _convert_fields(fields: Sequence[inspect.Field], leading_names: Sequence[str]) -> dict[str, pa.DataType]:
    types = {field.name: _convert_type(field.type) for field in fields}
    return {name: types[name] for name in leading_names} | types


def _convert_type(field_type: inspect.Type) -> pa.DataType:
    """Return the Arrow type of a struct's field. Every Arrow type is nullable."""
    match field_type:
        case inspect.Metadata(extra={"column_type": alias}):
            return pa.type_for_alias(alias)
        case inspect.UnionType(types=(value_type, inspect.NoneType())):
            return _convert_type(value_type)
        case inspect.ListType(item_type=item_type):
            return pa.list_(_convert_type(item_type))
        case inspect.StructType(cls=struct, fields=fields):
            return pa.struct(_convert_fields(fields, getattr(struct, "leading_columns", ())))
    return _SCALAR_TYPES[type(field_type)]


def _encode_row(row: Record) -> Record:
    stored_row = row | {"settings": json.dumps(row["settings"])}
    # Parquet strings are UTF-8, but a file name need not be, so its undecodable bytes are escaped.
    for name in row.keys() & _FILE_NAME_COLUMNS:
        stored_row[name] = row[name].encode(errors="backslashreplace").decode()
    return stored_row


def _decode_row(stored_row: Record) -> Record:
    columns = _list_columns(_get_record_type(stored_row["method"]))
    # A null means that the row lacks the field, unless an explanation always stores the field.
    null_names = set() if stored_row.get("error") else {column.name for column in columns if _stores_null(column)}
    row = {name: value for name, value in stored_row.items() if value is not None or name in null_names}
    for column in columns:
        _remove_omitted_fields(row.get(column.name), column.type)
    for name in row.keys() & _FILE_NAME_COLUMNS:
        row[name] = _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), row[name])
    row["settings"] = json.loads(row["settings"])
    return row


def _stores_null(field: inspect.Field) -> bool:
    return field.required and isinstance(field.type, inspect.UnionType) and field.type.includes_none


def _remove_omitted_fields(items: Any, field_type: inspect.Type) -> None:
    """In a list of structs, remove the null fields that `to_dict()` omits."""
    if items and isinstance(field_type, inspect.ListType) and isinstance(field_type.item_type, inspect.StructType):
        optional_names = [field.name for field in field_type.item_type.fields if not field.required]
        for item, name in itertools.product(items, optional_names):
            if name in item and item[name] is None:
                del item[name]
