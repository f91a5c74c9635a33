"""Validation of a run's output path, and the paths of its figures."""

import os
from pathlib import Path

from sdk.core.dependencies import import_optional
from sdk.core.hashing import compute_digest
from sdk.core.outputs import check_not_input
from sdk.errors import InvalidArgumentError, OutputError, RecordError
from sdk.results.schema import Record

RUN_SUFFIXES = (".jsonl", ".parquet", ".html")
_MAX_STEM_BYTES = 250  # file systems allow 255 bytes, and ".png" is appended
_SHORTENED_STEM_LENGTH = 50


def check_run_output(source: Path, output: Path, extra_suffixes: tuple[str, ...] = ()) -> None:
    """Check that a run can write to `output`, before any long computation starts.

    Args:
        source: The input directory or file.
        output: A file that has one of `RUN_SUFFIXES`, or a directory for figures.
        extra_suffixes: Other suffixes that the caller supports.

    Raises:
        OutputError: If the output would overwrite `source` or lie inside it.
        InvalidArgumentError: If the suffix is not supported.
        MissingDependencyError: If the output is a Parquet file and PyArrow is not installed.
    """
    suffix = output.suffix.lower()
    supported_suffixes = (*RUN_SUFFIXES, *extra_suffixes)
    check_not_input(output, [source])
    if suffix == ".parquet":
        import_optional("sdk.results.parquet", "parquet")
    if suffix in supported_suffixes:
        return
    if (suffix or output.exists()) and not output.is_dir():
        raise InvalidArgumentError(
            f"The output must be a directory for figures or one of {', '.join(supported_suffixes)}; got {output}."
        )
    if _overlaps_source(source.resolve(), output.resolve()):
        raise OutputError(f"Figures in {output} would lie inside {source}, or replace it. Choose another output path.")


def get_figure_path(output_directory: Path, row: Record) -> Path:
    """Return the path of a row's figure.

    ".png" is appended to the image's whole name, so that a.jpg and a.png have different figures. A name that would be
    too long is shortened.

    Raises:
        RecordError: If the row's `path` leads outside `output_directory`.
    """
    path = output_directory / row["path"]
    if "frame" in row:
        path /= f"{row['frame']:06}"
    if path == output_directory or not path.resolve().is_relative_to(output_directory.resolve()):
        raise RecordError(f"The row for {row['path']!r} names a path outside {output_directory}.")
    stem = path.name
    if len(os.fsencode(stem)) > _MAX_STEM_BYTES:
        stem = f"{stem[:_SHORTENED_STEM_LENGTH]}-{compute_digest(row['path'])}"
    return path.with_name(f"{stem}.png")


def _overlaps_source(source: Path, output_directory: Path) -> bool:
    """Figures mirror the subdirectories of `source`, and a video's figures are in a directory that has its name."""
    if output_directory.is_relative_to(source):
        return True
    if source.is_dir():
        return source.is_relative_to(output_directory) and (source / source.relative_to(output_directory)).exists()
    return source.parent == output_directory
