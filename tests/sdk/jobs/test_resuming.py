import shutil

import pytest
from PIL import Image

import sdk
from tests import videos


@pytest.fixture
def source(toy_images, tmp_path):
    (tmp_path / "images").mkdir()
    for index in range(2):
        shutil.copy(toy_images[index], tmp_path / f"images/{index}.png")
    return tmp_path / "images"


@pytest.mark.parametrize("line_end", [b"\r", b"\r\n"])
@pytest.mark.parametrize("tail", [b"", b'{"path": "2.png", "cr'])
def test_resume_retains_rows_with_any_line_end(explainer, source, toy_images, tmp_path, line_end, tail):
    path = tmp_path / "day.jsonl"
    sdk.explain_folder(explainer, source, path)
    path.write_bytes(path.read_bytes().replace(b"\n", line_end) + tail)
    shutil.copy(toy_images[2], source / "2.png")
    assert sdk.explain_folder(explainer, source, path) == {"done before": 2, "explained": 1}
    assert [row["path"] for row in sdk.read_rows(path)] == ["0.png", "1.png", "2.png"]


@pytest.mark.parametrize(
    "content",
    [b'{"path": "a.jpg", "tag": 1}', b'{"path": "a.jpg", "crc32": 1}', b'{"path": "a", "tag": ', b'{"path": 3, "x'],
)
@pytest.mark.parametrize("name", ["day.jsonl", "day.parquet", "day.html"])
def test_run_replaces_external_file_only_with_overwrite(explainer, source, tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content)
    with pytest.raises(sdk.OutputError, match="overwrite=True"):
        sdk.explain_folder(explainer, source, path)
    assert path.read_bytes() == content
    assert sdk.explain_folder(explainer, source, path, overwrite=True) == {"explained": 2}
    assert sdk.explain_folder(explainer, source, path) == {"done before": 2}


@pytest.mark.parametrize("name", ["day.jsonl", "day.parquet", "figures"])
def test_resume_accepts_moved_directory_and_rejects_another(explainer, source, toy_images, tmp_path, name):
    path = tmp_path / name
    sdk.explain_folder(explainer, source, path)
    moved = source.rename(tmp_path / "moved")
    (moved / "0.png").rename(moved / "2.png")
    assert sdk.explain_folder(explainer, moved, path) == {"done before": 2, "explained": 1}
    source.mkdir()
    shutil.copy(toy_images[3], source / "other.png")
    with pytest.raises(sdk.OutputError, match="another input directory"):
        sdk.explain_folder(explainer, source, path)
    assert len(list(sdk.read_rows(path))) == 3
    sdk.explain_folder(explainer, source, path, overwrite=True)
    assert [row["path"] for row in sdk.read_rows(path)] == ["other.png"]


def test_figures_replace_only_earlier_figures(explainer, source, tmp_path):
    directory = tmp_path / "figures"
    sdk.explain_folder(explainer, source, directory)
    sdk.write_report(directory, directory, images=source)
    (directory / "results.jsonl").rename(tmp_path / "day.jsonl")
    Image.new("RGB", (5, 5)).save(directory / "1.png.png")
    with pytest.raises(sdk.OutputError, match=r"1\.png\.png exists"):
        sdk.explain_folder(explainer, source, directory)
    with pytest.raises(sdk.OutputError, match=r"1\.png\.png exists"):
        sdk.write_report(tmp_path / "day.jsonl", directory, images=source)
    assert Image.open(directory / "1.png.png").size == (5, 5)


def test_error_record_has_no_absolute_path(explainer, source, tmp_path):
    directory = source.rename(tmp_path / "a\x1b[2J\\b")
    (directory / "empty\n.png").touch()
    sdk.explain_folder(explainer, directory, tmp_path / "day.jsonl")
    assert '"error"' in (text := (tmp_path / "day.jsonl").read_text())
    assert tmp_path.name not in text


def test_save_replaces_figures_but_not_the_explained_image(explainer, source, tmp_path):
    expected = (source / "0.png").read_bytes()
    explanation = explainer.explain(source / "0.png")
    Image.new("RGB", (960, 400)).save(tmp_path / "why.png")  # like a figure of release 0.2.0, it has no marker
    for _ in range(2):
        explanation.save(tmp_path / "why.png")
    with pytest.raises(sdk.OutputError, match="size of the explained image"):
        explanation.save(source / "0.png")
    assert (source / "0.png").read_bytes() == expected


def test_annotated_video_replaces_only_an_annotated_video(explainer, tmp_path):
    source, output = (videos.write_video(tmp_path / name, videos.generate_frames(2)) for name in ("a.mp4", "b.mp4"))
    with pytest.raises(sdk.OutputError, match="overwrite=True"):
        sdk.explain_video(explainer, source, output)
    sdk.explain_video(explainer, source, output, overwrite=True)
    sdk.explain_video(explainer, source, output)
    assert len(list(sdk.Video(output))) == 2
    assert set(tmp_path.iterdir()) == {source, output}


def test_video_error_record_has_no_absolute_path(explainer, tmp_path):
    source = videos.write_video(tmp_path / "a.mkv", videos.generate_frames(40))
    source.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
    assert sdk.explain_video(explainer, source, tmp_path / "a.jsonl", every=40)["failed"] == 1
    assert tmp_path.name not in (tmp_path / "a.jsonl").read_text()
