import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import sdk
from sdk.results import migrations
from sdk.results.parquet import write_parquet

RELEASED_DIRECTORY = Path(__file__).parents[2] / "released" / "2"


def read_released_record(name):
    return json.loads((RELEASED_DIRECTORY / name).read_text())


@pytest.mark.parametrize("name", ["side.json", "eeac.json"])
def test_to_dict_reproduces_released_keys_in_order(name):
    def parse_in_order(text):
        return json.loads(text, object_pairs_hook=list)

    path = RELEASED_DIRECTORY / name
    assert parse_in_order(sdk.load(path).encode(".json")) == parse_in_order(
        path.read_text().replace('"version": 1', '"version": 2')
    )


def test_write_parquet_reproduces_released_table(tmp_path):
    write_parquet(sdk.read_rows(RELEASED_DIRECTORY / "run.parquet"), tmp_path / "run.parquet", "side")
    released = pq.read_table(RELEASED_DIRECTORY / "run.parquet").drop_columns("version")
    written = pq.read_table(tmp_path / "run.parquet").select(released.column_names)
    evidence_fields = {field.name for field in written.schema.field("evidence").type.value_type}
    assert evidence_fields - {field.name for field in released.schema.field("evidence").type.value_type} == {"map"}
    assert written.cast(released.schema).equals(released)  # the cast drops that field


def test_parquet_distinguishes_null_from_omitted_fields(tmp_path):
    record = read_released_record("eeac.json") | {"note": None, "version": 2}
    record.pop("window", None)
    record["concepts"][0]["error"] = None
    provenance = {key: record[key] for key in ("version", "method", "fingerprint", "precision", "settings")}
    rows = [{"path": "a.png"} | record, {"path": "b\udcff.png", "error": "unreadable"} | provenance]
    write_parquet(rows, tmp_path / "run.parquet", "eeac")
    assert list(sdk.read_rows(tmp_path / "run.parquet")) == rows


def test_every_reader_applies_migrations(monkeypatch):
    def add_marker_in_version_2(record):
        return record | {"version": 2, "precision": "migrated"}

    monkeypatch.setattr(migrations, "_MIGRATIONS", {1: add_marker_in_version_2})
    assert sdk.load(RELEASED_DIRECTORY / "side.json").precision == "migrated"
    for name in ("run.jsonl", "run.parquet"):
        assert {row["precision"] for row in sdk.read_rows(RELEASED_DIRECTORY / name)} == {"migrated"}
