import numpy as np
import pytest

import sdk
from sdk.errors import VideoError
from tests import videos

FRAMES = videos.generate_frames(30)
TIMES_MS = [0, 20, 100, 130, 700, 740]


def compute_mean_error(actual, expected):
    return np.abs(actual.astype(int) - expected).mean()


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_video_preserves_variable_frame_times(tmp_path, suffix):
    frames = list(sdk.Video(videos.write_video(tmp_path / f"a, b:c{suffix}", FRAMES[:6], TIMES_MS)))
    assert [frame.time for frame in frames] == pytest.approx([time / 1000 for time in TIMES_MS])
    assert all(compute_mean_error(frame.pixels(), FRAMES[frame.index]) < 4 for frame in frames)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", [0, 1, 2, 3])
def test_video_frame_applies_display_matrix(tmp_path, quarter_turns, mirrored):
    (frame,) = sdk.Video(
        videos.write_video(tmp_path / "phone.mov", FRAMES[:1], rotation=(90 * quarter_turns, mirrored))
    )
    expected = np.rot90(FRAMES[0], quarter_turns)
    assert compute_mean_error(frame.pixels(), expected[:, ::-1] if mirrored else expected) < 4


@pytest.mark.parametrize("bt709", [False, True])
def test_video_frame_uses_stated_color_matrix(tmp_path, bt709):
    green = np.full((32, 32, 3), (30, 220, 40), np.uint8)
    (frame,) = sdk.Video(videos.write_video(tmp_path / "green.mp4", [green], bt709=bt709))
    assert compute_mean_error(frame.pixels(), green) < 2.5


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mkv", {"audio_seconds": 1}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.ts", {}),
    ],
)
def test_video_yields_readable_frames_before_reporting_truncation(tmp_path, name, options):
    path = videos.write_video(tmp_path / name, FRAMES, **options)
    original_frames = [frame.pixels() for frame in sdk.Video(path)]
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    frames = []
    with pytest.raises(sdk.VideoCutShort, match=r"it ends at 0\.\d\d s") as error_info:
        frames.extend(sdk.Video(path))
    assert len(original_frames) == 30
    assert 10 <= len(frames) == error_info.value.frames < 25
    assert all(
        compute_mean_error(frame.pixels(), original_frames[round(frame.time * 25)]) == 0 for frame in frames[:-3]
    )


def test_video_rejects_mp4_without_index(tmp_path):
    path = videos.write_video(tmp_path / "a.mp4", FRAMES)
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(VideoError, match="lost its index"):
        sdk.Video(path)


def test_video_rejects_playlist(tmp_path):
    videos.write_video(tmp_path / "other.ts", FRAMES[:2])
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.ts\n")
    with pytest.raises(VideoError, match="not a video"):
        sdk.Video(tmp_path / "a.mp4")


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".flv", ".ts"])
@pytest.mark.parametrize(("start_ms", "audio_seconds"), [(5000, 0), (0, 4), (500, 0.2)])
def test_video_accepts_any_start_time_and_audio_length(tmp_path, suffix, start_ms, audio_seconds):
    path = videos.write_video(
        tmp_path / f"a{suffix}", FRAMES, [start_ms + 40 * index for index in range(30)], audio_seconds=audio_seconds
    )
    assert np.diff([frame.time for frame in sdk.Video(path)]) == pytest.approx([0.04] * 29)


def test_video_frame_times_are_monotonic(tmp_path):
    (tmp_path / "joined.ts").write_bytes(2 * videos.write_video(tmp_path / "a.ts", FRAMES[:15]).read_bytes())
    for path in (tmp_path / "joined.ts", videos.write_video(tmp_path / "a.avi", FRAMES)):
        assert np.diff([frame.time for frame in sdk.Video(path)]) == pytest.approx([0.04] * 29)
