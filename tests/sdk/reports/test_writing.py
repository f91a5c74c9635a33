import json
import shutil

import pytest

import sdk


@pytest.fixture
def run_path(explainer, toy_images, tmp_path):
    shutil.copytree(toy_images[0].parent, tmp_path / "images")
    sdk.explain_folder(explainer, tmp_path / "images", tmp_path / "day.parquet")
    return tmp_path / "day.parquet"


def test_write_report_skips_images_that_changed(run_path, toy_images, tmp_path, caplog):
    shutil.copy(toy_images[-1], tmp_path / "images" / toy_images[0].name)
    sdk.write_report(run_path, tmp_path / "figures", tmp_path / "images")
    assert sorted(path.stem for path in (tmp_path / "figures").iterdir()) == [path.name for path in toy_images[1:6]]
    assert "1 images are missing" in caplog.text
    with pytest.raises(sdk.SidelightError, match="none of the images"):
        sdk.write_report(run_path, tmp_path / "day.html", toy_images[-1].parent)


def test_write_report_ignores_paths_outside_image_directory(run_path, toy_images, tmp_path):
    record = next(sdk.read_rows(run_path))
    for path in (str(toy_images[0]), f"../images/{record['path']}"):
        (tmp_path / "other.jsonl").write_text(json.dumps(record | {"path": path}))
        (tmp_path / "empty").mkdir(exist_ok=True)
        with pytest.raises(sdk.SidelightError, match="none of the images"):
            sdk.write_report(tmp_path / "other.jsonl", tmp_path / "day.html", tmp_path / "empty")


def test_load_rejects_other_image_of_same_size(run_path, toy_images):
    with pytest.raises(sdk.ImageError, match="not the image"):
        sdk.load(next(sdk.read_rows(run_path)), toy_images[-1])


@pytest.mark.parametrize("change", [{"score": None}, {"score": float("nan")}, {"status": "x"}, {"fingerprint": "x"}])
def test_write_report_rejects_corrupt_or_mixed_records(run_path, tmp_path, change):
    record = next(sdk.read_rows(run_path))
    (tmp_path / "bad.jsonl").write_text(f"{json.dumps(record)}\n{json.dumps(record | change)}\n")
    with pytest.raises(sdk.RecordError, match=r"corrupt|another model"):
        sdk.write_report(tmp_path / "bad.jsonl", tmp_path / "bad.html")
