"""Short clips of toy vehicles."""

from fractions import Fraction

import av
import numpy as np

from export import toy_vehicles


def generate_frames(count, size=(160, 96)):
    """Return `count` RGB frames of this width and height, each of another vehicle."""
    labels = list(toy_vehicles.CLASSES)
    return [
        np.asarray(toy_vehicles.draw(labels[seed % len(labels)], seed, 96).image.resize(size)) for seed in range(count)
    ]


def write_video(path, frames, times=None, codec="libx264", rotation=None, bt709=False, audio_seconds=0, **options):
    """Encode a video file, and return its path.

    Args:
        path: The output file, whose suffix selects the container.
        frames: uint8 [height, width, 3] RGB arrays.
        times: The time of each frame, in milliseconds. By default, 25 frames per second.
        codec: The encoder's name.
        rotation: The display rotation in degrees counterclockwise, and whether to mirror.
        bt709: Whether to use the BT.709 color matrix instead of BT.601.
        audio_seconds: The duration of a silent audio stream.
        options: Options of the container.
    """
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"crf": "8", "g": "5"} if codec == "libx264" else {})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation[0], hflip=rotation[1])
        if bt709:
            stream.codec_context.colorspace = 1
        if audio_seconds:
            audio = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, round(8000 * audio_seconds)), np.float32), "fltp", "mono")
            silence.sample_rate = 8000
            silence.pts = 0
            container.mux([*audio.encode(silence), *audio.encode()])
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709" if bt709 else None)
            frame.pts = times[index] if times else index
            frame.time_base = Fraction(1, 1000) if times else Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
