import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import sdk
from sdk.cli import main
from sdk.errors import DatasetError, ImageError, OutputError
from sdk.imaging.box_files import read_directory_boxes, read_video_boxes
from sdk.imaging.video import find_gaps
from tests import videos

FRAMES = videos.generate_frames(3, (640, 360))
MOT_TEXT = "1,7,10,200,100,90.5,1,-1,-1,-1\n1,-1,400,220,120,100,1,-1,-1,-1\n3,7,20,200,0,90,1\n3,8,30,200,100,90,1\n"
BOXES = [[10, 200, 110, 291], [400, 220, 520, 320]]


@pytest.fixture(params=["video", "directory"])
def run(request, explainer, tmp_path):
    """The three frames as a job's source, with a function that runs the job."""
    (tmp_path / "boxes.txt").write_text(MOT_TEXT)
    if request.param == "video":
        source = videos.write_video(tmp_path / "drive.mp4", FRAMES)
        function = sdk.explain_video
        frames = [frame.pixels() for frame in sdk.Video(source)]
    else:
        source = tmp_path / "images"
        source.mkdir()
        for index, pixels in enumerate(FRAMES):
            Image.fromarray(pixels).save(source / f"{index}.png", compress_level=1)
        function = sdk.explain_folder
        frames = FRAMES

    def explain(output_name, boxes=tmp_path / "boxes.txt", **options):
        return function(explainer, source, tmp_path / output_name, boxes=boxes, **options)

    return SimpleNamespace(source=source, frames=frames, explain=explain)


@pytest.mark.parametrize("name", ["run.jsonl", "run.parquet"])
def test_run_writes_row_for_each_box(run, explainer, tmp_path, name):
    assert run.explain(name) == {"explained": 3, "failed": 1}
    rows = list(sdk.read_rows(tmp_path / name))
    assert [(row["box_index"], row.get("track")) for row in rows] == [(0, 7), (1, None), (0, 7), (1, 8)]
    assert "covers nothing" in rows[2]["error"]
    for row, (x0, y0, x1, y1) in zip(rows, BOXES, strict=False):
        assert row["window"] == [x0, y0, x1, y1]
        assert row["score"] == pytest.approx(explainer.explain(run.frames[0][y0:y1, x0:x1]).score, abs=1e-4)
    assert run.explain(name) == {"done before": 3, "failed": 1}
    for other_boxes in (None, lambda pixels: BOXES):
        with pytest.raises(OutputError, match="other `boxes=`"):
            run.explain(name, other_boxes)


def test_run_resumes_within_frame_and_calls_tracker_in_order(run, tmp_path):
    observed_frames = []

    def track(pixels):
        observed_frames.append(pixels.copy())
        pixels[:] = 0
        return SimpleNamespace(xyxy=np.array(BOXES), tracker_id=np.array([1, 2]))

    run.explain("run.jsonl", track)
    lines = (tmp_path / "run.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "run.jsonl").write_text("".join(lines[:3]))
    assert run.explain("run.jsonl", track) == {"done before": 3, "explained": 3}
    assert (tmp_path / "run.jsonl").read_text() == "".join(lines)
    assert np.array_equal(observed_frames, run.frames * 2)
    assert len({json.loads(line)["score"] for line in lines}) > 2  # erased frames would all have one score


@pytest.mark.parametrize("name", ["run.jsonl", "run.parquet"])
def test_run_rejects_rows_of_another_detector_with_the_same_name(run, tmp_path, name):
    def create_detector(last_boxes):
        results = iter([[], [[-5, -5, 30.4, 9000]], last_boxes])
        return lambda pixels: next(results)

    run.explain(name, create_detector([[0, 0, 20, 20]]))
    content = (tmp_path / name).read_bytes()
    for other_boxes in ([[10, 0, 30, 20]], []):
        with pytest.raises(OutputError, match=r"no longer finds \[0"):
            run.explain(name, create_detector(other_boxes))
    assert (tmp_path / name).read_bytes() == content
    assert run.explain(name, create_detector([[0, 0, 20.01, 20]])) == {"done before": 2}
    assert run.explain(name, create_detector([[10, 0, 30, 20]]), overwrite=True) == {"explained": 2}
    assert list(sdk.read_rows(tmp_path / name))[-1]["window"] == [10, 0, 30, 20]


def test_run_without_any_box_writes_empty_table(run, tmp_path):
    assert run.explain("run.parquet", lambda pixels: np.zeros((0, 4))) == {}
    assert list(sdk.read_rows(tmp_path / "run.parquet")) == []


def test_run_and_report_draw_one_figure_for_each_frame(run, tmp_path):
    run.explain("figures")
    sdk.write_report(tmp_path / "figures", tmp_path / "redrawn", run.source)
    figures, redrawn = (sorted((tmp_path / name).rglob("*.png")) for name in ("figures", "redrawn"))
    assert len(figures) == len(redrawn) == 2
    pixels = np.asarray(Image.open(figures[0]))
    assert np.array_equal(pixels, Image.open(redrawn[0]))
    is_changed = (pixels != run.frames[0]).any(2)
    has_evidence = [bool(row.get("evidence")) for row in sdk.read_rows(tmp_path / "figures")][: len(BOXES)]
    assert any(has_evidence)
    assert [is_changed[y0 + 4 : y1 - 4, x0 + 4 : x1 - 4].any() for x0, y0, x1, y1 in BOXES] == has_evidence
    assert not is_changed[:60].any()
    sdk.write_report(tmp_path / "figures", tmp_path / "run.html", run.source)
    assert (tmp_path / "run.html").read_text().count("data:image/jpeg") == 3


def test_command_annotates_video_with_boxes(side_file, tmp_path, capsys):
    path = videos.write_video(tmp_path / "drive.mp4", FRAMES)
    (tmp_path / "boxes.json").write_text(
        json.dumps([{"image_id": index, "bbox": [10, 200, 99, 90]} for index in (1, 3)])
    )
    main(
        ["explain", str(side_file), str(path), "--boxes", str(tmp_path / "boxes.json"), "-o", str(tmp_path / "out.mp4")]
    )
    assert "1 explained, 1 failed" in capsys.readouterr().out  # frame 3 does not exist
    annotated = sdk.Video(tmp_path / "out.mp4")
    differences = [np.abs(frame.pixels().astype(int) - FRAMES[frame.index]).max(2) for frame in annotated]
    assert [(difference > 100).mean() > 0.01 for difference in differences] == [False, True, False]


def test_explain_regions_accepts_detector_results_and_yields_errors(explainer):
    coordinates = [BOXES[0], [0, 0, 0, 0]]
    ultralytics = SimpleNamespace(boxes=SimpleNamespace(xyxy=torch.tensor(coordinates), id=None))
    supervision = SimpleNamespace(xyxy=np.array(coordinates), tracker_id=None)
    for boxes in (coordinates, ultralytics, [ultralytics], ultralytics.boxes, supervision):
        explanation, error = explainer.explain_regions(FRAMES[0], boxes, errors="yield")
        assert list(explanation.view.window) == BOXES[0]
        assert "covers nothing" in str(error)
    with pytest.raises(ImageError, match="covers nothing"):
        explainer.explain_regions(FRAMES[0], coordinates)


@pytest.mark.parametrize(
    "text",
    [
        "2,5,1.5,2,3,4",
        "\ufeffframe,id,bb_left,bb_top,bb_width,bb_height\r\n\r\n2.0, 5, 1.5, 2, 3, 4, 0.9\r\n",
        "Frame;Track ID;x;y;w;h\n2;5;1,5;2;3;4\n;;;;;\n",
        "width,height,class_id,left,top,frame_id,track_id\n3,4,9,1.5,2,2,5\n",
        "2 5 1.5 2 3 4 1\n",
    ],
)
def test_read_video_boxes_accepts_csv_dialects(tmp_path, text):
    (tmp_path / "boxes.csv").write_bytes(text.encode())
    assert read_video_boxes(tmp_path / "boxes.csv") == {1: [((1.5, 2, 4.5, 6), 5)]}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "frame,id,x1,y1,x2,y2\n1,1,1,1,5,5", "Line 1 .* not a MOT row"),
        ("a.csv", "frame,id,center_x,center_y,w,h\n1,1,1,1,5,5", "Line 1 .* not a MOT row"),
        ("a.csv", "1,1,1,1,5,5\n2,1,1", "Line 2 .* not a MOT row"),
        ("a.csv", "0,1,1,1,5,5", "start at 1"),
        ("a.csv", "1;1;1.045;1,5;5;5", "thousands"),
        ("a.csv", "", "no boxes"),
        ("a.json", '[{"image_id": 1}]', "bbox"),
        ("a.json", '[{"image_id": "a", "bbox": [1, 1, 5, 5]}]', "index from 0"),
    ],
)
def test_read_video_boxes_names_cause_of_invalid_file(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(DatasetError, match=message):
        read_video_boxes(tmp_path / name)


def test_read_directory_boxes_matches_each_form_of_image_name(tmp_path):
    names = ["000042.jpg", "a/x.jpg", "b/x.jpg", "frame10.png", "frame9.png"]

    def match_image(images=(), **fields):
        document = {"images": images, "annotations": [{"image_id": 1, "bbox": [1, 2, 3, 4]} | fields]}
        (tmp_path / "boxes.json").write_text(json.dumps(document))
        (name,) = read_directory_boxes(tmp_path / "boxes.json", names)
        return name

    assert match_image(image_id=42) == "000042.jpg"
    assert match_image(image_id="frame9") == "frame9.png"
    assert match_image(file_name="C:\\data\\b\\x.jpg") == "b/x.jpg"
    assert match_image([{"id": 42, "file_name": "a/x.jpg"}], image_id=42) == "a/x.jpg"
    with pytest.raises(DatasetError, match="does not identify one file"):
        match_image(file_name="x.jpg")
    with pytest.raises(DatasetError, match="none of the images"):
        match_image()
    (tmp_path / "boxes.csv").write_text("4,1,1,2,3,4")
    assert list(read_directory_boxes(tmp_path / "boxes.csv", names)) == ["frame9.png"]


@pytest.mark.parametrize(
    "intervals",
    [[1 / 30] * 20 + [0.5] * 20 + [1 / 30] * 20, [1 / 30, 1 / 8] * 20, [0.02, 0.3, 0.1, 0.6, 0.04] * 8, [2.0] * 20],
    ids=["rate change", "alternating", "irregular", "time lapse"],
)
def test_find_gaps_ignores_variable_frame_rate(intervals):
    assert find_gaps(np.cumsum(intervals)) == []


def test_explain_video_reports_gap_once(explainer, tmp_path):
    times = [40 * index + (2000 if index >= 8 else 0) for index in range(16)]
    path = videos.write_video(tmp_path / "drive.ts", videos.generate_frames(1) * 16, times)
    assert sdk.explain_video(explainer, path, tmp_path / "run.jsonl") == {"explained": 16, "failed": 1}
    assert sdk.explain_video(explainer, path, tmp_path / "run.jsonl") == {"done before": 16, "failed": 1}
    (error,) = (row["error"] for row in sdk.read_rows(tmp_path / "run.jsonl") if "error" in row)
    assert "between 0.28 s and 2.32 s" in error
    sdk.write_report(tmp_path / "run.jsonl", tmp_path / "run.html", path)
