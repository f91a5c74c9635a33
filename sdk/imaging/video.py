"""Reading and writing video, with PyAV."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdk.core.dependencies import import_optional
from sdk.core.files import PathLike, replace_atomically
from sdk.errors import VideoError
from sdk.imaging.frame import check_image_size
from sdk.imaging.tone_mapping import HLG_TRANSFER, PQ_TRANSFER, tone_map

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".flv", ".wmv", ".ogv"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".h264", ".h265", ".hevc"),
)
# Allowlists, because FFmpeg would follow a playlist to other files and to the network.
_DEMUXER_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,flv,asf,ogg,mpegts,mpeg,h264,hevc",
    "protocol_whitelist": "file",
}
_DEFAULT_FRAME_RATE = Fraction(25)
_MICROSECONDS_PER_SECOND = 1_000_000  # the unit of a container's start time and duration
_TIME_DECIMAL_COUNT = 6
# The duration of the last frames is often not stored, and audio is padded, so a complete file may end this early.
_END_TOLERANCE_FRAMES = 2.5
_END_TOLERANCE_SECONDS = 0.25
# A gap is long both in seconds and relative to the frame rate on each side. Phones vary their rate about fourfold.
_MIN_GAP_SECONDS = 0.25
_MIN_GAP_RATIO = 5
_GAP_CONTEXT_INTERVAL_COUNT = 8
_GAP_CONTEXT_PERCENTILE = 75

_OUTPUT_TIME_BASE = Fraction(1, 90_000)
_ENCODER_OPTIONS = {"preset": "superfast", "crf": "21"}
_BT709 = 1  # FFmpeg's constant for the color space, the primaries and the transfer function
_LIMITED_RANGE = 1  # AVCOL_RANGE_MPEG


class VideoCutShort(VideoError):
    """A video is truncated or corrupt. It is raised after every readable frame has been yielded.

    Attributes:
        frames: The number of frames that were read.
        time: The time of the last frame, in seconds.
    """

    def __init__(self, message: str, frames: int = 0, time: float = 0) -> None:
        super().__init__(message)
        self.frames = frames
        self.time = time


class VideoGap(NamedTuple):
    """A period in which a video has no frames.

    Attributes:
        frame: The index of the first frame after the gap.
        start: The time of the last frame before the gap, in seconds.
        end: The time of the first frame after the gap, in seconds.
    """

    frame: int
    start: float
    end: float


@dataclass(frozen=True)
class VideoFrame:
    """One frame of a `Video`.

    Attributes:
        index: The frame's position, from 0.
        time: Seconds from the start, from the file's timestamps, so it is correct for a variable frame rate.
    """

    index: int
    time: float
    _decoded: Any = field(repr=False)

    def pixels(self) -> NDArray[np.uint8]:
        """Convert the frame to uint8 [height, width, 3] RGB, oriented and tone-mapped as a player shows it."""
        transfer = int(self._decoded.color_trc)
        if transfer in (PQ_TRANSFER, HLG_TRANSFER):
            is_bt2020 = int(self._decoded.color_primaries) != _BT709
            pixels = tone_map(self._decoded.to_ndarray(format="rgb48le"), transfer, is_bt2020)
        else:
            pixels = self._decoded.to_ndarray(format="rgb24")
        is_transposed, row_step, column_step = _read_orientation(self._decoded)
        if is_transposed:
            pixels = pixels.swapaxes(0, 1)
        return pixels[::row_step, ::column_step]


def _read_orientation(av_frame: Any) -> tuple[bool, int, int]:
    """Return whether a frame is displayed transposed, and the step, 1 or -1, along its displayed rows and columns."""
    matrix = av_frame.side_data.get("DISPLAYMATRIX")
    if not matrix:
        return False, 1, 1
    # The stored pixel (x, y) is displayed at (a·x + c·y, b·x + d·y).
    (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
    is_transposed = abs(b) > abs(a)
    row_scale, column_scale = (b, c) if is_transposed else (d, a)
    return is_transposed, -1 if row_scale < 0 else 1, -1 if column_scale < 0 else 1


class Video:
    """A video file. Iterating over it lazily yields each `VideoFrame`, then raises `VideoCutShort` if any were lost.

    Args:
        path: A local video file.

    Attributes:
        path: The file's path.
        rate: The nominal number of frames per second.
        aspect: The width of a stored pixel divided by its height.
        length: The approximate number of frames, or None if the file does not state it.
        gaps: The gaps in the timestamps. It is set when an iteration has read the last frame.

    Raises:
        VideoError: The file cannot be opened, or has no video stream.
        ImageTooLargeError: Its frames exceed the limit on pixels.
        MissingDependencyError: PyAV is not installed.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.gaps: list[VideoGap] = []
        self._av = import_optional("av", "video")
        with self._open_container() as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise VideoError(f"{path} holds no video that can be decoded.")
            check_image_size(stream.codec_context.width or 1, stream.codec_context.height or 1)
            self.rate: Fraction = stream.guessed_rate or _DEFAULT_FRAME_RATE
            self.aspect: Fraction = stream.sample_aspect_ratio or Fraction(1)
            duration = _convert_to_seconds(container.duration)
            self.length: int | None = stream.frames or round(duration * self.rate) or None

    def _open_container(self) -> Any:
        # Cameras write tags that are not UTF-8. PyAV before 19, which Python 3.10 installs, rejects them by default.
        major_version = int(self._av.__version__.split(".")[0])
        arguments = {"metadata_errors": "replace"} if major_version < 19 else {}
        try:
            return self._av.open(str(self.path.absolute()), options=_DEMUXER_OPTIONS, **arguments)
        except (FileNotFoundError, PermissionError) as error:
            raise VideoError(f"{self.path}: {error.strerror}. Check the path.") from None
        except self._av.FFmpegError as error:
            raise VideoError(
                f"{self.path} is not a video, or has lost its index ({error.strerror}). An MP4 or MOV file stores the "
                "index at its end, so a truncated one must be repaired first, with a tool such as untrunc."
            ) from error

    def __iter__(self) -> Iterator[VideoFrame]:
        decoder = _TolerantDecoder(self._av)
        times = array("d")
        with self._open_container() as container:
            stream = container.streams.best("video")
            start_time = _convert_to_seconds(container.start_time)
            expected_end_time = _read_end_time(container, stream, start_time)
            clock = _MonotonicClock(1 / float(self.rate))
            is_avi = container.format.name == "avi"
            for index, av_frame in enumerate(decoder.decode_frames(container, stream)):
                timestamp = av_frame.dts if is_avi else av_frame.pts  # AVI stores no presentation timestamps
                clock.advance(None if timestamp is None else float(timestamp * stream.time_base) - start_time)
                times.append(round(clock.time, _TIME_DECIMAL_COUNT))
                yield VideoFrame(index, times[-1], av_frame)

        self.gaps = find_gaps(np.asarray(times))
        if clock.frame_count == 0:
            raise VideoError(f"No frame of {self.path} can be read. It is corrupt, or is truncated at its start.")
        fault = decoder.fault
        tolerance = max(_END_TOLERANCE_FRAMES * clock.max_interval, _END_TOLERANCE_SECONDS)
        if expected_end_time - decoder.end_time > tolerance:
            fault = f"it should last {expected_end_time - start_time:.2f} s"
        if fault:
            raise VideoCutShort(
                f"{self.path.name} is truncated or corrupt ({fault}): "
                f"it ends at {clock.time:.2f} s, after {clock.frame_count} frames.",
                clock.frame_count,
                round(clock.time, _TIME_DECIMAL_COUNT),
            )


def find_gaps(times: NDArray[np.float64]) -> list[VideoGap]:
    """Return the intervals between frame `times`, in seconds, that are far longer than those before and after."""
    intervals = np.diff(times)
    gaps = []
    for index in np.flatnonzero(intervals >= _MIN_GAP_SECONDS).tolist():
        before = intervals[max(0, index - _GAP_CONTEXT_INTERVAL_COUNT) : index]
        after = intervals[index + 1 : index + 1 + _GAP_CONTEXT_INTERVAL_COUNT]
        if len(before) + len(after) < _GAP_CONTEXT_INTERVAL_COUNT:
            continue
        usual_interval = max(np.percentile(side, _GAP_CONTEXT_PERCENTILE) for side in (before, after) if len(side))
        if intervals[index] > _MIN_GAP_RATIO * usual_interval:
            gaps.append(VideoGap(index + 1, float(times[index]), float(times[index + 1])))
    return gaps


class _MonotonicClock:
    """Converts stored frame times, which may be missing or may restart, to increasing times in seconds."""

    def __init__(self, nominal_interval: float) -> None:
        self.time = 0.0
        self.frame_count = 0
        self.max_interval = nominal_interval
        self._nominal_interval = nominal_interval
        self._offset = 0.0

    def advance(self, stored_time: float | None) -> None:
        """Set `time` to that of the next frame."""
        if self.frame_count == 0:
            self.time = stored_time or 0.0
        else:
            nominal_time = self.time + self._nominal_interval
            time = nominal_time if stored_time is None else stored_time + self._offset
            if time <= self.time:  # each of several concatenated recordings restarts its timestamps
                self._offset += nominal_time - time
                time = nominal_time
            self.max_interval = max(self.max_interval, time - self.time)
            self.time = time
        self.frame_count += 1


class _TolerantDecoder:
    """Decodes past corrupt packets, so that only the affected frames are lost.

    Attributes:
        fault: The description of the last error, or an empty string.
        end_time: The end of the last packet of any stream, on the file's clock. Audio may outlast the video.
    """

    def __init__(self, av: ModuleType) -> None:
        self.fault = ""
        self.end_time = 0.0
        self._av = av
        self._has_decoded_frame = False

    def decode_frames(self, container: Any, stream: Any) -> Iterator[Any]:
        """Yield each PyAV frame of `stream` that can be decoded."""
        try:
            for packet in container.demux():
                timestamp = packet.dts if packet.pts is None else packet.pts
                if timestamp is not None:
                    self.end_time = max(self.end_time, float((timestamp + (packet.duration or 0)) * packet.time_base))
                if packet.stream.index == stream.index:
                    yield from self._decode_packet(packet)
        except self._av.FFmpegError as error:
            self.fault = error.strerror
            yield from stream.decode(None)  # flush the decoder

    def _decode_packet(self, packet: Any) -> list[Any]:
        try:
            frames = packet.decode()
        except self._av.InvalidDataError:
            if self._has_decoded_frame:  # a clip trimmed between key frames starts with packets that players skip too
                self.fault = "a frame cannot be decoded"
            return []
        if frames:
            self._has_decoded_frame = True
        if any(frame.is_corrupt for frame in frames):
            self.fault = "a frame is incomplete"
        return frames


def _convert_to_seconds(microseconds: int | None) -> float:
    return (microseconds or 0) / _MICROSECONDS_PER_SECOND


def _read_end_time(container: Any, stream: Any, start_time: float) -> float:
    """Return the end time that the container states, on the file's clock."""
    if container.format.name == "avi":  # its duration is estimated from the file's size, but its frame count is stored
        return float(stream.frames * stream.time_base)
    duration = _convert_to_seconds(container.duration)
    return start_time + duration if container.format.name.startswith("mov") else duration


@contextmanager
def open_video_writer(path: Path, source: Video) -> Iterator[Callable[[NDArray[np.uint8], VideoFrame], None]]:
    """Write an H.264 MP4 file atomically, with the timing and the pixel aspect ratio of another video.

    Args:
        path: The output file.
        source: The video whose frames are replaced.

    Yields:
        A function that takes upright uint8 [height, width, 3] RGB pixels and the frame of `source` that they replace.
    """
    av = import_optional("av", "video")
    with (
        replace_atomically(path) as (temporary_path,),
        av.open(str(temporary_path.absolute()), "w", "mp4", {"movflags": "faststart"}) as container,
    ):
        stream = container.add_stream("libx264", source.rate, dict(_ENCODER_OPTIONS), time_base=_OUTPUT_TIME_BASE)
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        codec.time_base = _OUTPUT_TIME_BASE
        codec.max_b_frames = 0
        last_timestamp = -1

        def write_frame(pixels: NDArray[np.uint8], source_frame: VideoFrame) -> None:
            nonlocal last_timestamp
            if last_timestamp < 0:
                height, width = pixels.shape[:2]
                codec.height = height + height % 2  # 4:2:0 chroma subsampling needs even dimensions
                codec.width = width + width % 2
                is_transposed, _, _ = _read_orientation(source_frame._decoded)
                codec.sample_aspect_ratio = 1 / source.aspect if is_transposed else source.aspect
            av_frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
                codec.width, codec.height, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
            )
            last_timestamp = max(round(source_frame.time / _OUTPUT_TIME_BASE), last_timestamp + 1)
            av_frame.pts = last_timestamp
            av_frame.time_base = _OUTPUT_TIME_BASE
            container.mux(stream.encode(av_frame))

        yield write_frame
        container.mux(stream.encode())  # flush the encoder
