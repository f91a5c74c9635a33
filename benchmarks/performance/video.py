"""Frames per second from a video to records and to an annotated video, in Python and through the command."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import sdk
from benchmarks.harness.datasets import list_images, load_dataset, read_pixels
from benchmarks.harness.models import train_model, train_reference_model
from benchmarks.harness.options import Options
from benchmarks.harness.processes import run_command
from benchmarks.harness.reporting import print_metric
from benchmarks.harness.requirements import require_module
from benchmarks.harness.timing import measure_seconds

_FRAME_RATE = 25
_BOXES_PER_FRAME = 10


def run_benchmark(options: Options) -> None:
    require_module("av")
    model_path = train_reference_model(options)[0].onnx_path
    explainer = sdk.Explainer(model_path, "cpu")
    frames = read_frames(options)
    video_path = options.work_directory / "input.mp4"
    for repeat_count in options.select((1, 15), (1,)):
        write_video(video_path, frames * repeat_count)
        frame_count = len(frames) * repeat_count
        for suffix, targets in ((".jsonl", [(">=", 30)]), (".mp4", [])):
            output_path = options.work_directory / f"output{suffix}"
            jobs = {
                "Python": partial(sdk.explain_video, explainer, video_path),
                "the command": partial(run_command, "explain", model_path, video_path, "--device", "cpu", "-o"),
            }
            for name, job in jobs.items():
                output_path.unlink(missing_ok=True)
                title = f"{frame_count} frames of {len(frames[0])}p to {suffix}, {name}"
                print_metric(title, frame_count / measure_seconds(job, output_path), "frames/s", *targets)
    measure_boxes(options, video_path, frame_count, len(frames[0]))


def measure_boxes(options: Options, video_path: Path, frame_count: int, frame_height: int) -> None:
    """Time a video with a detector's boxes, with the `fast` backbone trained on signs."""
    options = replace(options, backbone=options.backbone or "fast")
    dataset = load_dataset(options, options.select("signs", "cub50"))
    explainer = sdk.Explainer(train_model(options, dataset).onnx_path, "cpu")
    explainer.warmup()
    rng = np.random.default_rng(0)
    lines = []
    for frame_number in range(1, frame_count + 1):
        for track in range(_BOXES_PER_FRAME):
            edge_length = rng.integers(frame_height // 24, frame_height // 6)
            left, top = rng.integers(frame_height - edge_length, size=2)
            lines.append(f"{frame_number},{track},{left},{top},{edge_length},{edge_length}\n")
    boxes_path = options.work_directory / "boxes.csv"
    boxes_path.write_text("".join(lines))
    for suffix, targets in ((".jsonl", [(">=", 30)]), (".mp4", [])):
        output_path = options.work_directory / f"boxes{suffix}"
        output_path.unlink(missing_ok=True)
        seconds = measure_seconds(partial(sdk.explain_video, explainer, video_path, boxes=boxes_path), output_path)
        title = f"{frame_count} frames of {frame_height}p with {_BOXES_PER_FRAME} boxes each to {suffix}"
        print_metric(title, frame_count / seconds, "frames/s", *targets)


def read_frames(options: Options) -> list[np.ndarray]:
    """Return the road video's frames, or a few still images in quick mode."""
    import av

    if options.quick:
        return [read_pixels(path) for path in list_images(options.data_directory / "dashcam")[:4]]
    with av.open(options.data_directory / "dashcam/test_video.mp4") as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def write_video(path: Path, frames: list[np.ndarray]) -> None:
    import av

    with av.open(path, "w") as container:
        stream = container.add_stream("h264", _FRAME_RATE)
        stream.height, stream.width = frames[0].shape[:2]
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
