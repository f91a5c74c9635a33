"""The interface between a source of records and the output that stores them."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from sdk.escaping import escape_control_characters
from sdk.results.records import Record, RecordKey

StoredWindows = Mapping[RecordKey, Sequence[float] | None]
"""The key of each stored explanation, with its `window` if it explains a detector's box."""


class Job(Protocol):
    """Produces one record for each image, frame or box of a source, and can skip those of an earlier run."""

    @property
    def source(self) -> Path:
        """The directory, image or video to explain."""

    @property
    def provenance(self) -> Record:
        """The fields that all of the job's records share: format version, method, model and settings."""

    def describe_conflict(self, record: Record) -> str | None:
        """Return why a stored record of the same provenance cannot share the job's output, or None if it can."""

    def describe_source_conflict(self, windows: StoredWindows) -> str | None:
        """Return why the stored explanations, as a whole, are of another source, or None if they can be extended."""

    def list_figure_paths(self, figure_directory: Path, completed_keys: Container[RecordKey]) -> Iterable[Path]:
        """Return the paths to which `iterate_records` may save a figure. Paths that do not exist may be omitted."""

    def should_retry(self, record: Record) -> bool:
        """Return whether the job processes the input of a stored error record again."""

    def iterate_records(
        self, completed_keys: Container[RecordKey] = (), figure_directory: Path | None = None
    ) -> Iterator[Record]:
        """Yield the job's records in input order.

        Args:
            completed_keys: Keys of the records to skip.
            figure_directory: Where to save each record's figure. It is saved before the record is yielded, so a
                stored record always has its figure.
        """


def format_stored_error(error: Exception, path: Path, name: str) -> str:
    """Return the `error` field of a record: the message, with the input's relative `name` in place of its `path`."""
    if isinstance(error, OSError):
        return f"{name}: {error.strerror}"
    return str(error).replace(escape_control_characters(str(path)), name)


def describe_provenance_mismatch(provenance: Record, record: Record) -> str | None:
    """Return a phrase that names the fields in which `record` differs from `provenance`, or None if there are none."""
    field_names = [name for name, value in provenance.items() if record.get(name) != value]
    return f"another {' and '.join(field_names)}" if field_names else None
