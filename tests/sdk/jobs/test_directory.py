import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sdk
from sdk.results.jsonl import JsonlWriter


@pytest.fixture(scope="module")
def image_directory(toy_images, tmp_path_factory):
    root = tmp_path_factory.mktemp("day")
    (root / "later, on").mkdir()
    for index, path in enumerate(toy_images[:5]):
        shutil.copy(path, root / ("later, on" if index % 2 else "") / f"é {index}.png")
    shutil.copy(toy_images[5], root / os.fsdecode(b"latin-1 \xe9.png"))
    (root / "empty.jpg").touch()
    (root / "later, on/loop").symlink_to(root)
    os.mkfifo(root / "pipe.jpg")
    return root


@pytest.fixture(scope="module")
def complete_jsonl(explainer, image_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "day.jsonl"
    assert sdk.explain_folder(explainer, image_directory, path) == {"explained": 6, "failed": 1}
    return path.read_bytes()


def sort_records(records):
    return sorted(
        map(json.loads, records.splitlines()) if isinstance(records, bytes) else records,
        key=lambda record: record["path"],
    )


def test_explain_folder_records_error_for_bad_file_and_continues(complete_jsonl, explainer, image_directory):
    for record in sort_records(complete_jsonl):
        if record["path"] == "empty.jpg":
            assert "the file is empty" in record["error"]
        else:
            assert sdk.load(record).to_dict() == explainer.explain(image_directory / record["path"]).to_dict()


def test_explain_folder_counts_files_of_other_formats(explainer, toy_images, tmp_path):
    source = tmp_path / "images"
    source.mkdir()
    shutil.copy(toy_images[0], source)
    for name in ("scan.dcm", "raw.DNG", "drive.mp4", ".hidden"):
        (source / name).touch()
    assert sdk.explain_folder(explainer, source, tmp_path / "day.jsonl") == {"explained": 1, "skipped": 3}


@settings(max_examples=40)
@given(st.data(), st.sampled_from([("day.jsonl", "day.jsonl"), ("day.parquet.partial", "day.parquet")]))
def test_explain_folder_resumes_after_truncation_at_any_byte(
    complete_jsonl, explainer, image_directory, tmp_path_factory, data, names
):
    line_boundaries = [
        index + offset for index, byte in enumerate(complete_jsonl) if byte == ord("\n") for offset in (0, 1, 3)
    ]
    output_directory = tmp_path_factory.mktemp("truncated")
    (output_directory / names[0]).write_bytes(
        complete_jsonl[: data.draw(st.integers(0, len(complete_jsonl)) | st.sampled_from(line_boundaries))]
    )
    sdk.explain_folder(explainer, image_directory, output_directory / names[1])
    assert sort_records(sdk.read_rows(output_directory / names[1])) == sort_records(complete_jsonl)
    assert [path.name for path in output_directory.iterdir()] == [names[1]]


def build_command(model, image_directory, output, setup_code=""):
    code = f"import resource, sys; from sdk.cli import main; {setup_code}\nsys.exit(main())"
    return [sys.executable, "-c", code, "explain", model, image_directory, "-o", output, "--device", "cpu"]


def test_explain_folder_resumes_after_process_is_killed(side_file, explainer, toy_images, tmp_path):
    source = tmp_path / "images"
    source.mkdir()
    for index in range(1500):
        (source / f"{index:04}.png").symlink_to(toy_images[index % len(toy_images)])
    output = tmp_path / "day.jsonl"
    with subprocess.Popen(build_command(side_file, source, output)) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert sdk.explain_folder(explainer, source, output).keys() == {"done before", "explained"}
    assert [record["path"] for record in sdk.read_rows(output)] == sorted(path.name for path in source.iterdir())


@pytest.mark.parametrize("name", ["day.jsonl", "day.parquet"])
def test_explain_folder_reports_full_disk_and_resumes(
    complete_jsonl, side_file, explainer, image_directory, tmp_path, name
):
    limit = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({len(complete_jsonl) // 2},) * 2)"
    process = subprocess.run(
        build_command(side_file, image_directory, tmp_path / name, limit), capture_output=True, text=True
    )
    assert process.returncode == 1
    assert "make room, and run the same command" in process.stderr
    assert "Traceback" not in process.stderr
    assert sdk.explain_folder(explainer, image_directory, tmp_path / name)["done before"]
    assert sort_records(sdk.read_rows(tmp_path / name)) == sort_records(complete_jsonl)


def test_explain_folder_rejects_incompatible_output_and_leaves_it_unchanged(
    complete_jsonl, explainer, image_directory, toy_images, tmp_path
):
    path = tmp_path / "day.jsonl"
    shutil.copy(toy_images[-1], tmp_path / "é 0.png")
    for content, source, target, message in [
        (complete_jsonl, image_directory, "tanker", "another settings"),
        (complete_jsonl.replace(explainer.card.fingerprint.encode(), b"other"), image_directory, None, "fingerprint"),
        (complete_jsonl, tmp_path, None, "another image than today's .*é 0.png"),
        (b'{"my": "notes"}', image_directory, None, "not a row"),
    ]:
        path.write_bytes(content)
        with pytest.raises(sdk.SidelightError, match=message):
            sdk.explain_folder(explainer, source, path, target=target)
        assert path.read_bytes() == content


def test_explain_folder_extends_parquet_and_rejects_incompatible_table(explainer, toy_images, tmp_path):
    source = tmp_path / "images"
    source.mkdir()
    table_path = tmp_path / "day.parquet"
    for count, path in enumerate(toy_images[:2]):
        shutil.copy(path, source)
        assert sdk.explain_folder(explainer, source, table_path)["done before"] == count
    columns = pyarrow.parquet.read_table(table_path).to_pydict()
    assert columns["evidence"][1][0]["contribution"] == explainer.explain(toy_images[1]).evidence[0].contribution
    original_bytes = table_path.read_bytes()
    with pytest.raises(sdk.OutputError, match="another settings"):
        sdk.explain_folder(explainer, source, table_path, target=0)
    assert (table_path.read_bytes(), len(list(tmp_path.iterdir()))) == (original_bytes, 2)
    pyarrow.parquet.write_table(pyarrow.table({"mine": [1]}), table_path)
    with pytest.raises(sdk.SidelightError, match="not a table that"):
        sdk.explain_folder(explainer, source, table_path)


def test_explain_folder_round_trips_eeac_records_through_parquet(explainer, segmenter, toy_images, tmp_path):
    method = sdk.EEAC(segmenter=segmenter)
    sdk.explain_folder(explainer, toy_images[0], tmp_path / "day.parquet", method)
    (record,) = sdk.read_rows(tmp_path / "day.parquet")
    assert sdk.load(record).to_dict() == explainer.explain(toy_images[0], method).to_dict()


def test_explain_folder_rejects_output_locked_by_another_run(explainer, image_directory, tmp_path):
    with closing(JsonlWriter(tmp_path / "day.jsonl", list)), pytest.raises(sdk.SidelightError, match="Another run"):
        sdk.explain_folder(explainer, image_directory, tmp_path / "day.jsonl")


def test_explain_folder_mirrors_source_tree_in_figure_directory(explainer, image_directory, tmp_path):
    sdk.explain_folder(explainer, image_directory, tmp_path)
    assert len(list(tmp_path.rglob("*.png"))) == 6
    assert (tmp_path / "later, on/é 1.png.png").exists()
    assert sdk.explain_folder(explainer, image_directory, tmp_path) == {"done before": 6, "failed": 1}


def test_explain_folder_replaces_error_record_of_repaired_file(explainer, toy_images, tmp_path):
    image_path = tmp_path / "in" / ("long" * 62 + ".png")
    image_path.parent.mkdir()
    image_path.touch()
    assert sdk.explain_folder(explainer, image_path.parent, tmp_path / "out") == {"failed": 1}
    shutil.copy(toy_images[0], image_path)
    assert sdk.explain_folder(explainer, image_path.parent, tmp_path / "out") == {"explained": 1}
    (record,) = sdk.read_rows(tmp_path / "out")
    assert (record["path"], record["label"]) == (image_path.name, explainer.explain(image_path).label)


def test_explain_folder_skips_new_symlink_and_keeps_errors_of_removed_files(explainer, toy_images, tmp_path):
    (tmp_path / "b/real").mkdir(parents=True)
    for name in ("a", "b"):
        shutil.copy(toy_images[0], tmp_path / f"b/real/{name}.png")
        (tmp_path / f"b/{name}.jpg").touch()
        sdk.explain_folder(explainer, tmp_path / "b", tmp_path / "day.jsonl")
        (tmp_path / f"b/{name}.jpg").unlink()
    (tmp_path / "b/latest").symlink_to("real")
    sdk.explain_folder(explainer, tmp_path / "b", tmp_path / "day.jsonl")
    records = sort_records(sdk.read_rows(tmp_path / "day.jsonl"))
    assert [record["path"] for record in records] == ["a.jpg", "b.jpg", "real/a.png", "real/b.png"]
    assert records[0]["error"].startswith("a.jpg: ")


def test_explain_folder_rejects_figure_directory_that_overlaps_source(explainer, toy_images, tmp_path):
    (tmp_path / "images/images").mkdir(parents=True)
    shutil.copy(toy_images[0], tmp_path / "images/images")
    for output in (tmp_path, tmp_path / "images/figures"):
        with pytest.raises(sdk.SidelightError, match="would lie inside"):
            sdk.explain_folder(explainer, tmp_path / "images", output)


def test_explain_folder_rejects_parquet_with_user_column(explainer, image_directory, tmp_path):
    table_path = tmp_path / "day.parquet"
    sdk.explain_folder(explainer, image_directory, table_path)
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(table_path).append_column("seen", [[True] * 7]), table_path)
    with pytest.raises(sdk.SidelightError, match="columns that would be lost"):
        sdk.explain_folder(explainer, image_directory, table_path)
