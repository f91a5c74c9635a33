import numpy as np
import pytest

import sdk
from sdk.methods.side.figure import get_prototype_color
from tests import videos

FRAME_TIMES_MS = [0, 20, 100, 130, 700, 740]


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    rotated_frames = [np.rot90(frame) for frame in videos.generate_frames(6, (640, 400))]
    return videos.write_video(
        tmp_path_factory.mktemp("clip") / "drive.mp4", rotated_frames, FRAME_TIMES_MS, rotation=(-90, False)
    )


def test_explain_video_writes_record_with_time_for_each_frame(explainer, video_path, tmp_path):
    assert sdk.explain_video(explainer, video_path, tmp_path / "drive.parquet") == {"explained": 6}
    for record, frame, time in zip(
        sdk.read_rows(tmp_path / "drive.parquet"), sdk.Video(video_path), FRAME_TIMES_MS, strict=True
    ):
        assert (record["frame"], record["time"], record["size"]) == (frame.index, time / 1000, [640, 400])
        assert sdk.load(record).to_dict() == explainer.explain(frame.pixels()).to_dict()


def test_explain_video_resumes_and_rejects_incompatible_output(explainer, video_path, tmp_path):
    records_path = tmp_path / "drive.jsonl"
    sdk.explain_video(explainer, video_path, records_path)
    complete_jsonl = records_path.read_bytes()
    records_path.write_bytes(complete_jsonl[: len(complete_jsonl) // 2])
    assert sdk.explain_video(explainer, video_path, records_path)["done before"]
    with pytest.raises(sdk.SidelightError, match="another `every=`"):
        sdk.explain_video(explainer, video_path, records_path, every=2)
    with pytest.raises(sdk.SidelightError, match="another video"):
        sdk.explain_video(
            explainer, videos.write_video(tmp_path / video_path.name, videos.generate_frames(2)), records_path
        )
    assert records_path.read_bytes() == complete_jsonl


def test_explain_video_annotates_upright_frames_with_times_and_prototype_colors(explainer, video_path, tmp_path):
    sdk.explain_video(explainer, video_path, tmp_path / "out.mp4")
    for annotated, frame in zip(sdk.Video(tmp_path / "out.mp4"), sdk.Video(video_path), strict=True):
        assert annotated.time == pytest.approx(frame.time, abs=1e-4)
        assert np.median(np.abs(annotated.pixels().astype(int) - frame.pixels())) <= 3
        top_evidence = explainer.explain(frame.pixels()).evidence[0]
        x0, y0, x1, y1 = map(round, top_evidence.box)
        expected_color = np.array(get_prototype_color(top_evidence.prototype))
        color_distances = np.abs(annotated.pixels()[y0:y1, x0:x1] - expected_color).max(2)
        assert (color_distances < 25).sum() > 50


def test_explain_video_runs_eeac_on_every_nth_frame(explainer, segmenter, video_path, tmp_path):
    method = sdk.EEAC(segmenter=segmenter)
    sdk.explain_video(explainer, video_path, tmp_path / "figures", method, every=4)
    assert [(record["frame"], record["method"]) for record in sdk.read_rows(tmp_path / "figures")] == [
        (0, "eeac"),
        (4, "eeac"),
    ]
    assert (tmp_path / "figures/drive.mp4/000004.png").exists()
    assert sdk.explain_video(explainer, video_path, tmp_path / "out.mp4", method) == {"explained": 1}
    assert len(list(sdk.Video(tmp_path / "out.mp4"))) == 6


def test_explain_video_keeps_frames_of_truncated_video_and_records_error(explainer, video_path, tmp_path):
    path = videos.write_video(tmp_path / "truncated.mkv", videos.generate_frames(30))
    records_path = tmp_path / "day.jsonl"
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    counts = sdk.explain_video(explainer, path, records_path)
    assert sdk.explain_video(explainer, path, tmp_path / "out.mp4") == counts
    assert len(list(sdk.Video(tmp_path / "out.mp4"))) == counts["explained"] > 8
    sdk.explain_video(explainer, path, records_path)
    sdk.explain_video(explainer, video_path, records_path)
    (error_record,) = (record for record in sdk.read_rows(records_path) if "error" in record)
    assert f"after {counts['explained']} frames" in error_record["error"]
    assert len(list(sdk.read_rows(records_path))) == counts["explained"] + 1 + 6


def test_explain_video_rejects_overwriting_its_input(explainer, video_path):
    with pytest.raises(sdk.SidelightError, match="overwrite"):
        sdk.explain_video(explainer, video_path, video_path)
