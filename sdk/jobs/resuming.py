"""Adding a job's records to a JSONL or Parquet file that may contain those of an earlier run."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from pathlib import Path

from sdk.core.dependencies import import_optional
from sdk.core.outputs import OVERWRITE_ADVICE, check_replaceable
from sdk.errors import OutputError, RecordError
from sdk.jobs.base import Job, describe_provenance_mismatch
from sdk.results.jsonl import JsonlWriter
from sdk.results.records import Record, RecordKey, get_record_key, read_rows


def append_to_jsonl(job: Job, path: Path, overwrite: bool, figure_directory: Path | None = None) -> Counter[str]:
    """Append the job's missing records to a JSONL file, and save their figures if `figure_directory` is given.

    Returns:
        The number of records that were "explained", "failed" and "done before".

    Raises:
        OutputError: Another process is writing to the file; or `overwrite` is false, and the file contains
            incompatible records or a figure would replace the user's file.
    """
    with _open_writer(job, path, overwrite) as writer:
        if figure_directory:
            check_replaceable(job.list_figure_paths(figure_directory, writer.completed_keys), overwrite=overwrite)
        return _write_missing_records(job, writer, figure_directory)


def append_to_parquet(job: Job, path: Path, overwrite: bool) -> Counter[str]:
    """Rewrite a Parquet file with the job's missing records added. Returns and raises as `append_to_jsonl`.

    Parquet does not support appending, so the records accumulate in a JSONL file, `path` + ".partial", until the job
    is complete.
    """
    parquet = import_optional("sdk.results.parquet", "parquet")
    partial_path = path.with_name(f"{path.name}.partial")

    def read_stored_records() -> Iterator[Record]:
        return parquet.read_parquet(path, to_rewrite=True) if path.exists() and path.stat().st_size else iter(())

    # The table is validated first, so that a rejected job leaves no partial file.
    keys = _select_records(job, path, overwrite, read_stored_records())
    with _open_writer(job, partial_path, overwrite) as writer:
        if keys:
            for record, key in zip(read_stored_records(), keys, strict=True):
                if key is not None and key not in writer.completed_keys:
                    writer.add(record)
                    writer.completed_keys.add(key)
        counts = _write_missing_records(job, writer, figure_directory=None)
        parquet.write_parquet(read_rows(partial_path), path, job.provenance["method"])
        partial_path.unlink()
    return counts


def _open_writer(job: Job, path: Path, overwrite: bool) -> AbstractContextManager[JsonlWriter]:
    return closing(JsonlWriter(path, functools.partial(_select_records, job, path, overwrite)))


def _select_records(job: Job, path: Path, overwrite: bool, records: Iterator[Record]) -> list[RecordKey | None] | None:
    """Return each stored record's key, or None for one to retry. Return None if the whole file is overwritten."""
    keys: list[RecordKey | None] = []
    windows = {}
    try:
        for record in records:
            _raise_conflict(path, describe_provenance_mismatch(job.provenance, record) or job.describe_conflict(record))
            key = get_record_key(record)
            if "error" not in record:
                windows[key] = record.get("window")
            keys.append(None if "error" in record and job.should_retry(record) else key)
        _raise_conflict(path, job.describe_source_conflict(windows))
    except (OutputError, RecordError) as error:
        if overwrite:
            return None
        if isinstance(error, OutputError):
            raise
        raise OutputError(f"{error} {OVERWRITE_ADVICE}") from error
    return keys


def _raise_conflict(path: Path, conflict: str | None) -> None:
    if conflict:
        raise OutputError(f"{path} contains results with {conflict}, and they would be mixed. {OVERWRITE_ADVICE}")


def _write_missing_records(job: Job, writer: JsonlWriter, figure_directory: Path | None) -> Counter[str]:
    counts: Counter[str] = Counter()
    if writer.completed_keys:
        counts["done before"] = len(writer.completed_keys)
    for record in job.iterate_records(writer.completed_keys, figure_directory):
        writer.add(record)
        counts["failed" if "error" in record else "explained"] += 1
    return counts
