"""Explaining a video, as one record for each frame or as a copy with the explanations drawn on it."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdk.core.concurrency import map_in_threads
from sdk.core.files import PathLike, replace_atomically, write_files
from sdk.core.hashing import compute_crc32
from sdk.core.outputs import check_replaceable, mark_mp4_file
from sdk.core.progress import track_progress
from sdk.errors import InvalidArgumentError
from sdk.explainer import Explainer, MethodSpec, Target
from sdk.imaging.video import Video, VideoCutShort, VideoFrame, open_video_writer
from sdk.jobs.base import StoredWindows, format_stored_error
from sdk.jobs.boxes import (
    BoxesSpec,
    BoxResult,
    build_box_records,
    describe_box_conflict,
    describe_box_source,
    explain_detections,
    list_explained_boxes,
    open_box_source,
)
from sdk.jobs.output import run_job
from sdk.methods.base import Explanation
from sdk.results.paths import check_run_output, get_figure_path
from sdk.results.records import Record, RecordKey, get_record_key

logger = logging.getLogger("sidelight")

_MULTI_PASS_FRAME_INTERVAL = 30  # about one explanation for each second of video
_SINGLE_PASS_THREAD_COUNT = 2  # one frame is converted to RGB while another is in the runtime


def explain_video(
    explainer: Explainer,
    path: PathLike,
    output: PathLike,
    method: MethodSpec = None,
    *,
    target: Target = None,
    every: int | None = None,
    boxes: BoxesSpec = None,
    gallery: bool = True,
    overwrite: bool = False,
) -> Counter[str]:
    """Explain the frames of a video.

    Args:
        explainer: The explainer to use.
        path: The video file.
        output: An `.mp4` file for an annotated copy, or any output of `explain_folder`, which is resumed likewise.
        method: The explanation method, as in `Explainer.explain`.
        target: The label or index of the class to explain. Defaults to each frame's top class.
        every: Explain only each Nth frame. Defaults to 1 for a single-pass method (SIDE) and 30 otherwise (EEAC).
        boxes: Explain a detector's boxes instead of whole frames: a COCO `.json` file, a MOT CSV file, or a function
            that takes uint8 [height, width, 3] RGB pixels and returns any `boxes` of `Explainer.explain_regions`.
            The function is called on one thread, in order. Each box gets a record, and each frame one figure.
        gallery: Whether figures and reports show training patches. If false, they contain no training image.
        overwrite: Replace an `output` that this run cannot resume, instead of raising `OutputError`.

    Returns:
        The number of frames or boxes that were "explained" and "done before". A truncated or corrupt video keeps the
        frames that can be read. It adds one "failed", as does each gap in the timestamps and each invalid box.

    Raises:
        InvalidArgumentError: `every` is not a positive integer.
        DatasetError: The file of `boxes` is invalid.
        VideoError: No frame of the video can be read.
        OutputError: `output` is the video itself or another video that Sidelight did not write, or contains
            incompatible results.
    """
    video_path = Path(path)
    output_path = Path(output)
    check_run_output(video_path, output_path, (".mp4",))
    job = VideoJob(explainer, video_path, method, target, every, boxes, gallery)
    if output_path.suffix.lower() == ".mp4":
        check_replaceable([output_path], overwrite=overwrite)
        return job.write_annotated_video(output_path)
    return run_job(job, output_path, overwrite, model_path=explainer.model_path, gallery=gallery)


class _FrameResult(NamedTuple):
    """A frame, with its explanation or the results of its boxes. A skipped frame has neither."""

    frame: VideoFrame
    get_pixels: Callable[[], NDArray[np.uint8]]
    explanation: Explanation | None = None
    boxes: list[BoxResult] | None = None


class VideoJob:
    """A `Job` over the frames of a video. The arguments are those of `explain_video`."""

    def __init__(
        self,
        explainer: Explainer,
        source: Path,
        method: MethodSpec,
        target: Target,
        every: int | None,
        boxes: BoxesSpec = None,
        gallery: bool = True,
    ) -> None:
        if every is not None and not (isinstance(every, int) and every >= 1):
            raise InvalidArgumentError(f"`every=` must be an integer of at least 1, got {every!r}.")
        self.source = source
        self.provenance = explainer.get_provenance(method, target)
        self._video = Video(source)
        self._gallery = gallery
        self._box_source = open_box_source(boxes)
        self._explain_boxes = functools.partial(explain_detections, explainer, method=method, target=target)
        self._explain = functools.partial(explainer.explain, method=method, target=target)
        is_single_pass = explainer.resolve_method(method).is_single_pass
        self._frame_interval = every or (1 if is_single_pass else _MULTI_PASS_FRAME_INTERVAL)
        self._thread_count = _SINGLE_PASS_THREAD_COUNT if is_single_pass else 1

    def describe_conflict(self, record: Record) -> str | None:
        """Report a conflict if the record has this video's name, but other content, frame interval or boxes."""
        if record["path"] != self.source.name:
            return None
        if record.get("crc32") != self._checksum:
            return f"another video than today's {self.source}"
        if record.get("every") != self._frame_interval:
            return f"another `every=` ({record.get('every')}, not {self._frame_interval})"
        return describe_box_conflict(self._box_source, record)

    def describe_source_conflict(self, windows: StoredWindows) -> str | None:
        """Report a conflict if the detector finds other boxes. Other videos may share the output."""
        if self._box_source is None:
            return None
        box_windows = [
            (key[1], key[2], window)
            for key, window in windows.items()
            if window and isinstance(key, tuple) and len(key) == 3 and key[0] == self.source.name and key[1] is not None
        ]
        frames = ((frame.index, frame.pixels()) for frame in self._video if frame.index % self._frame_interval == 0)
        return self._box_source.describe_detector_conflict(frames, box_windows)

    def list_figure_paths(self, figure_directory: Path, completed_keys: Container[RecordKey]) -> Iterable[Path]:
        """Return the existing files that are named like the figure of a frame that is not in `completed_keys`."""
        paths = (path for path in (figure_directory / self.source.name).glob("*.png") if path.stem.isdecimal())
        return (path for path in paths if (self.source.name, int(path.stem)) not in completed_keys)

    def should_retry(self, record: Record) -> bool:
        """Return whether the error record is for this video."""
        return record["path"] == self.source.name

    def iterate_records(
        self, completed_keys: Container[RecordKey] = (), figure_directory: Path | None = None
    ) -> Iterator[Record]:
        """Yield a record for each selected frame or box, and then an error record for each gap and for corruption."""
        faults: list[Record] = []
        for result in self._explain_frames(completed_keys, faults):
            fields = self._describe_frame(result.frame.index, result.frame.time)
            if result.explanation:
                if figure_directory:
                    figure = result.explanation.encode(".png", result.get_pixels(), gallery=self._gallery)
                    write_files({get_figure_path(figure_directory, fields): figure})
                yield fields | result.explanation.to_dict()
            elif result.boxes:
                if figure_directory:
                    from sdk.reports.box_overlay import encode_annotated_frame  # deferred, as for the video below

                    figure = encode_annotated_frame(list_explained_boxes(result.boxes), result.get_pixels())
                    write_files({get_figure_path(figure_directory, fields): figure})
                records = build_box_records(fields, self.provenance, result.boxes)
                yield from (record for record in records if get_record_key(record) not in completed_keys)
        yield from faults

    def write_annotated_video(self, output_path: Path) -> Counter[str]:
        """Write an MP4 copy of the video. A frame that is not explained shows the latest explanation and its time.

        Returns:
            The counts of `explain_video`.
        """
        with replace_atomically(output_path) as (temporary_path,):
            counts = self._encode_annotated_video(temporary_path)
            mark_mp4_file(temporary_path)
        return counts

    def _encode_annotated_video(self, output_path: Path) -> Counter[str]:
        # Deferred: other outputs need none of the drawing code.
        from sdk.reports.box_overlay import BoxOverlay
        from sdk.reports.overlay import VideoOverlay

        counts: Counter[str] = Counter()
        faults: list[Record] = []
        overlay: VideoOverlay | BoxOverlay  # the first frame is always selected
        with open_video_writer(output_path, self._video) as write_frame:
            for result in self._explain_frames((), faults):
                pixels = result.get_pixels()
                frame_time = result.frame.time if self._frame_interval > 1 else None
                if result.explanation:
                    overlay = VideoOverlay(result.explanation, pixels, frame_time)
                    counts["explained"] += 1
                elif result.boxes is not None:
                    explained_boxes = list_explained_boxes(result.boxes)
                    overlay = BoxOverlay(explained_boxes, pixels, frame_time)
                    counts.update(explained=len(explained_boxes), failed=len(result.boxes) - len(explained_boxes))
                write_frame(overlay.draw(pixels), result.frame)
        counts["failed"] += len(faults)
        return +counts  # without the outcomes that never occurred

    @functools.cached_property
    def _checksum(self) -> int:
        return compute_crc32(self.source)

    def _describe_frame(self, frame_index: int, time: float) -> Record:
        """Return the fields that locate a record in the video."""
        return {
            "path": self.source.name,
            "frame": frame_index,
            "time": time,
            "crc32": self._checksum,
            "every": self._frame_interval,
            **describe_box_source(self._box_source),
        }

    def _explain_frames(self, completed_keys: Container[RecordKey], faults: list[Record]) -> Iterator[_FrameResult]:
        """Yield the result of every frame, then add an error record to `faults` for each part that was lost."""
        tasks = (self._plan_frame(frame, completed_keys) for frame in self._video)
        results = map_in_threads(lambda task: task(), tasks, self._thread_count)
        frame_count = 0
        truncation = None
        try:
            for result in track_progress(results, "Explaining", self._video.length, "frame"):
                frame_count += 1
                yield result
        except VideoCutShort as error:
            truncation = error
        name = self.source.name
        for gap in self._video.gaps:
            message = f"{name} has a gap: there are no frames between {gap.start:.2f} s and {gap.end:.2f} s."
            faults.append(self._report_fault(gap.frame, gap.start, message))
        last_box_frame = max(self._box_source.table, default=0) if self._box_source else 0
        if truncation:
            message = format_stored_error(truncation, self.source, name)
            faults.append(self._report_fault(truncation.frames, truncation.time, message))
        elif last_box_frame >= frame_count:
            message = (
                f"The file of boxes reaches frame index {last_box_frame}, but {name} has {frame_count} frames. "
                "COCO's image_id counts frames from 0, and MOT's frame from 1."
            )
            faults.append(self._report_fault(frame_count, result.frame.time, message))

    def _report_fault(self, frame_index: int, time: float, message: str) -> Record:
        logger.warning("%s", message)
        return self._describe_frame(frame_index, time) | self.provenance | {"error": message}

    def _plan_frame(self, frame: VideoFrame, completed_keys: Container[RecordKey]) -> Callable[[], _FrameResult]:
        """Find a frame's boxes, which must happen in order, and return the remaining work for a worker thread."""
        get_pixels = functools.cache(frame.pixels)
        name = self.source.name
        skipped = _FrameResult(frame, get_pixels)
        if frame.index % self._frame_interval:
            return lambda: skipped
        if self._box_source is None:
            if (name, frame.index) in completed_keys:
                return lambda: skipped
            return lambda: skipped._replace(explanation=self._explain(get_pixels()))
        detections = self._box_source.find_detections(frame.index, get_pixels)
        if all((name, frame.index, box_index) in completed_keys for box_index in range(len(detections))):
            return lambda: skipped._replace(boxes=[])
        return lambda: skipped._replace(boxes=self._explain_boxes(get_pixels(), detections))
