"""Running a job into the output format that a path selects."""

import errno
import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from sdk.core.outputs import check_replaceable
from sdk.jobs.base import Job
from sdk.jobs.resuming import append_to_jsonl, append_to_parquet
from sdk.results.records import DIRECTORY_RECORDS_NAME

_OUT_OF_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def run_job(
    job: Job, output_path: Path, overwrite: bool = False, *, model_path: Path | None = None, gallery: bool = True
) -> Counter[str]:
    """Run a job, resuming from the records that the output already contains.

    Args:
        job: The source of the records.
        output_path: A `.jsonl` or `.parquet` file; an `.html` report, whose records go to a `.jsonl` file of the same
            stem; or a directory for the figures and their records.
        overwrite: Replace an output that the job cannot resume.
        model_path: The model file, which a report names and whose companion provides its training patches.
        gallery: Whether a report shows training patches.

    Returns:
        The number of records that were "explained", "failed" and "done before".

    Raises:
        OutputError: The output contains incompatible records, or another process is writing to it.
        OSError: The disk is full. The records written so far are kept.
    """
    writers: dict[str, Callable[[Job, Path, bool], Counter[str]]] = {
        ".jsonl": append_to_jsonl,
        ".parquet": append_to_parquet,
        ".html": functools.partial(_write_html_report, model_path=model_path, gallery=gallery),
    }
    write_output = writers.get(output_path.suffix.lower(), _write_figure_directory)
    try:
        return write_output(job, output_path, overwrite)
    except OSError as error:
        if error.errno not in _OUT_OF_SPACE_ERRNOS:
            raise
        advice = "The records so far are kept: make room, and run the same command again"
        raise OSError(error.errno, f"{error.strerror}. {advice}", str(output_path)) from error


def _write_figure_directory(job: Job, directory: Path, overwrite: bool) -> Counter[str]:
    return append_to_jsonl(job, directory / DIRECTORY_RECORDS_NAME, overwrite, figure_directory=directory)


def _write_html_report(job: Job, path: Path, overwrite: bool, model_path: Path | None, gallery: bool) -> Counter[str]:
    from sdk.reports.writing import write_report  # deferred: other outputs need none of the drawing code

    check_replaceable([path], overwrite=overwrite)
    records_path = path.with_suffix(".jsonl")
    counts = append_to_jsonl(job, records_path, overwrite)
    if model_path and not model_path.exists():  # the driver of a cluster need not have the file
        model_path = None
    write_report(records_path, path, job.source, model_path, gallery=gallery, overwrite=overwrite)
    return counts
