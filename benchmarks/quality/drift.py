"""Whether `DriftMonitor` flags fog, blur and darkness on `signs`, and raises no alarm on clean streams.

Each image is explained once for each corruption. Streams are then sampled from the cached records with replacement,
so a long stream has only as many distinct images as the split.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

import sdk
from benchmarks.harness.caching import load_or_compute
from benchmarks.harness.datasets import list_images, load_dataset, read_pixels
from benchmarks.harness.models import ModelFiles, get_backbone_name, open_explainer, train_model
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import print_heading, print_metric, print_percentage

Record = dict[str, Any]
Corruption = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]
"""Maps uint8 [height, width, 3] pixels and a severity, from 1, to pixels of any dtype."""

_MAX_SEVERITY = 8
_MIN_ACCURACY_LOSS = 10  # in percentage points
_MAX_DELAY = 200  # in images
_POLL_INTERVAL = 5
_CLEAN_PREFIX_LENGTH = 300
_FOG_LEVEL = 210
_FRAME_VARIANT_COUNT = 4
_FRAMES_PER_OBJECT = 30
_BOXES_PER_FRAME = 10


def add_fog(pixels: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    transmission = 0.7**severity
    return transmission * pixels + (1 - transmission) * _FOG_LEVEL


def add_blur(pixels: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    radius = 0.008 * severity * len(pixels)
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius)))


def add_darkness(pixels: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    return 0.7**severity * pixels


def add_jitter(pixels: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """Return another video frame of the same object: each edge of its box moves by up to 4%, and exposure by 5%."""
    height, width = pixels.shape[:2]
    left, top, right, bottom = rng.uniform(0, 0.04, 4) * (width, height, width, height)
    frame = Image.fromarray(pixels).resize((width, height), box=(left, top, width - right, height - bottom))
    return np.asarray(frame) * rng.uniform(0.95, 1.05)


def explain_corrupted(
    options: Options, files: ModelFiles, paths: Sequence[Path], corrupt: Corruption | None, severity: int
) -> list[Record]:
    """Return each image's record, cached under the corruption's name and severity."""

    def generate_images() -> Iterator[np.ndarray]:
        rng = np.random.default_rng(severity)
        for pixels in map(read_pixels, paths):
            yield corrupt(pixels, severity, rng).round().clip(0, 255).astype(np.uint8) if corrupt else pixels

    def explain_images() -> list[Record]:
        with open_explainer(options, files.onnx_path) as explainer:
            return [explanation.to_dict() for explanation in explainer.explain_many(generate_images())]

    name = corrupt.__name__ if corrupt else "clean"
    return load_or_compute(files.directory / f"drift/{name}-{severity}.json", explain_images)


def compute_accuracy(records: Sequence[Record], paths: Sequence[Path]) -> float:
    """Return the accuracy in percent."""
    return 100 * np.mean([record["label"] == path.parent.name for record, path in zip(records, paths, strict=True)])


def generate_frames(objects: Iterable[Sequence[Record]], rng: np.random.Generator) -> Iterator[Record]:
    """Yield a video in which each object, given as the records of its variants, stays for a number of frames."""
    for variants in objects:
        yield from (variants[index] for index in rng.integers(len(variants), size=_FRAMES_PER_OBJECT))


def create_clean_streams(
    clean: list[Record], variants: list[tuple[Record, ...]], paths: Sequence[Path], length: int
) -> dict[str, list[Record]]:
    """Return streams of `length` uncorrupted images, by title."""
    rng = np.random.default_rng(0)

    def sample_video(frame_count: int) -> list[Record]:
        indices = rng.integers(len(variants), size=frame_count // _FRAMES_PER_OBJECT + 1)
        return list(generate_frames((variants[index] for index in indices), rng))[:frame_count]

    # A training file's name is CLASS_TRACK_FRAME. A test image is a track of its own.
    tracks: dict[str, list[Record]] = {}
    for path, record in zip(paths, clean, strict=True):
        tracks.setdefault(path.stem.rpartition("_")[0] or str(path), []).append(record)
    track_records = list(tracks.values())
    class_indices = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    zipf_weights = 1 / (1 + rng.permutation(class_indices.max() + 1)[class_indices])
    box_videos = [sample_video(length // _BOXES_PER_FRAME) for _ in range(_BOXES_PER_FRAME)]
    streams = {
        "independent images": [clean[index] for index in rng.integers(len(clean), size=length)],
        "a Zipf class mix": [
            clean[index] for index in rng.choice(len(clean), length, p=zipf_weights / zipf_weights.sum())
        ],
        "each class in turn": [
            clean[index] for index in sorted(rng.integers(len(clean), size=length), key=class_indices.__getitem__)
        ],
        f"video, {_FRAMES_PER_OBJECT} frames of each sign": sample_video(length),
        f"video, {_BOXES_PER_FRAME} boxes in each frame": [
            record for frame in zip(*box_videos, strict=True) for record in frame
        ],
    }
    if len(tracks) < len(clean):
        indices = rng.integers(len(tracks), size=length)
        streams["real tracks"] = [record for index in indices for record in track_records[index]][:length]
    return streams


def monitor_stream(monitor: sdk.DriftMonitor, records: Iterable[Record]) -> Iterator[sdk.DriftStatus]:
    """Yield the status after every `_POLL_INTERVAL` records."""
    for count, record in enumerate(records, 1):
        monitor.update(record)
        if count % _POLL_INTERVAL == 0:
            yield monitor.get_status()


def report_false_alarms(card: sdk.Card, title: str, records: list[Record]) -> None:
    statuses = list(monitor_stream(sdk.DriftMonitor(card), records))
    is_drifting = [False, *(status.is_drifting for status in statuses)]
    alarm_count = sum(current and not previous for previous, current in itertools.pairwise(is_drifting))
    print_metric(f"{title}: false alarms in {len(records):,} images", alarm_count, "", ("<=", 1))
    print_metric("  time in alarm", 100 * np.mean(is_drifting[1:]), "%")
    print_metric("  largest z-score", max((each.z_score for status in statuses for each in status.signals), default=0))


def report_detection(card: sdk.Card, clean: list[Record], corrupted: list[Record], trial_count: int) -> None:
    """Fill the window with clean images, and count the corrupted images until the alarm."""
    rng = np.random.default_rng(0)
    delays = []
    first_signals: Counter[str] = Counter()
    for _ in range(trial_count):
        monitor = sdk.DriftMonitor(card)
        for index in rng.integers(len(clean), size=_CLEAN_PREFIX_LENGTH):
            monitor.update(clean[index])
        records = (corrupted[index] for index in rng.integers(len(corrupted), size=_MAX_DELAY))
        if alarm := next((status for status in monitor_stream(monitor, records) if status.is_drifting), None):
            delays.append(alarm.image_count - _CLEAN_PREFIX_LENGTH)
            first_signals[alarm.drifting_signals[0].name] += 1
    is_flagged = [index < len(delays) for index in range(trial_count)]
    print_percentage(f"  flagged within {_MAX_DELAY} images", is_flagged, (">=", 100))
    if delays:
        print_metric(f"  median delay, mostly by {first_signals.most_common(1)[0][0]}", np.median(delays), "images")


def run_benchmark(options: Options) -> None:
    dataset = load_dataset(options, options.select("signs", "cub50"))
    files = train_model(options, dataset)
    card = open_explainer(options, files.onnx_path).card
    paths = list_images(dataset.test_directory)
    print_heading(f"{dataset.name}, {get_backbone_name(options)}, {len(paths)} distinct images")
    clean = explain_corrupted(options, files, paths, None, 0)
    clean_accuracy = compute_accuracy(clean, paths)
    print_metric("accuracy", clean_accuracy, "%")

    jittered = [
        explain_corrupted(options, files, paths, add_jitter, 1 + index) for index in range(_FRAME_VARIANT_COUNT)
    ]
    streams = create_clean_streams(clean, list(zip(*jittered, strict=True)), paths, options.select(10_000, 200))
    for title, records in streams.items():
        report_false_alarms(card, title, records)

    for corrupt in (add_fog, add_blur, add_darkness):
        for severity in range(1, options.select(_MAX_SEVERITY, 1) + 1):
            corrupted = explain_corrupted(options, files, paths, corrupt, severity)
            accuracy_loss = clean_accuracy - compute_accuracy(corrupted, paths)
            if accuracy_loss >= _MIN_ACCURACY_LOSS:
                break
        name = corrupt.__name__.removeprefix("add_")
        print_metric(f"{name}, severity {severity}: loss of accuracy", accuracy_loss, "points")
        report_detection(card, clean, corrupted, options.select(50, 2))
