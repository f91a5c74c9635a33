"""Migration of records that an earlier release wrote. Every reader passes each record through `migrate_record`."""

from collections.abc import Callable

from sdk.core.versions import check_format_version
from sdk.errors import RecordError
from sdk.methods.records import RECORD_VERSION
from sdk.results.schema import Record


def migrate_record_v1_to_v2(record: Record) -> Record:
    """Convert a record to version 2, whose new fields are optional: `bit_depth`, and those of a detector's box."""
    return record | {"version": 2}


_MIGRATIONS: dict[int, Callable[[Record], Record]] = {1: migrate_record_v1_to_v2}
"""In ascending order, each older version and the named function that converts its records to the next version.

A function returns a new record with the next `version`. It also receives the rows that contain an `error`.
"""


def migrate_record(record: Record, source: object) -> Record:
    """Return `record` in the current format version.

    Args:
        record: A saved explanation or a row of a run.
        source: The path or a description of the record, for error messages.

    Raises:
        RecordError: If a later release wrote the record.
    """
    check_format_version(record["version"], RECORD_VERSION, source, RecordError)
    for version, migrate in _MIGRATIONS.items():
        if record["version"] == version:
            record = migrate(record)
    return record
