"""An append-only `.jsonl` file of rows, from which an interrupted run can resume."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from sdk.core.files import replace_atomically
from sdk.core.locks import open_locked
from sdk.results.records import encode_record, iterate_jsonl_records
from sdk.results.schema import Record, RecordKey

SelectRows = Callable[[Iterator[Record]], list[RecordKey | None] | None]


class JsonlWriter:
    """Appends the rows of one run to a file, which it locks until `close`.

    Args:
        path: The file. It is created if it does not exist.
        select_rows: Receives the existing rows, before the file is modified. It returns, for each, its key, or None
            if this run will produce the row again. It returns None to discard the whole file, and raises if this
            run's rows must not be mixed with the rows.

    Attributes:
        completed_keys: The keys of the existing rows that were retained.

    Raises:
        OutputError: If another process is writing the file.
        RecordError: If the file contains a line that is not a row.
    """

    def __init__(self, path: Path, select_rows: SelectRows) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._file = open_locked(path)
        self.completed_keys: set[RecordKey] = set()
        try:
            self._resume(select_rows)
        except BaseException:
            self._file.close()
            raise

    def add(self, row: Record) -> None:
        """Append `row` and flush it, so that it is retained if the process is killed."""
        self._file.write(encode_record(row))
        self._file.flush()

    def close(self) -> None:
        """Synchronize the file to disk and release its lock."""
        with self._file:
            os.fsync(self._file.fileno())

    def _resume(self, select_rows: SelectRows) -> None:
        keys = select_rows(iterate_jsonl_records(self._file, self._path))
        if keys is None:
            self._file.seek(0)
            self._file.truncate()
            return
        self.completed_keys = {key for key in keys if key is not None}
        if dropped_indices := {index for index, key in enumerate(keys) if key is None}:
            self._rewrite_without(dropped_indices)
        else:
            self._repair_last_line()

    def _rewrite_without(self, dropped_indices: set[int]) -> None:
        """Replace the file atomically. The new file is locked before the old file's lock is released."""
        self._file.seek(0)
        with self._file as old_file, replace_atomically(self._path) as (temporary_path,):
            self._file = open_locked(temporary_path)
            rows = enumerate(iterate_jsonl_records(old_file, self._path))
            self._file.writelines(encode_record(row) for index, row in rows if index not in dropped_indices)
            self._file.flush()

    def _repair_last_line(self) -> None:
        """Remove a truncated row at the current position, and make the file end with a newline."""
        end = self._file.tell()
        self._file.truncate(end)
        if end and os.pread(self._file.fileno(), 1, end - 1) != b"\n":
            self._file.write(b"\n")
