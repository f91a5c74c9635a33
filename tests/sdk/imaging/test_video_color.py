import av
import numpy as np
import pytest

import sdk
from sdk.imaging.decoding import read_image
from sdk.imaging.geometry import Preprocessing
from sdk.preprocessing.inputs import preprocess_image

# Linear BT.709 to BT.2020, from ITU-R BT.2087.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def encode_pq(nits):
    power = (nits / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def encode_hlg(nits):
    display = nits / 1000
    scene = display * (display @ [0.2627, 0.678, 0.0593]) ** (-0.2 / 1.2)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


@pytest.mark.parametrize(("transfer", "encode"), [(16, encode_pq), (18, encode_hlg)], ids=["pq", "hlg"])
@pytest.mark.parametrize("color", [(200, 70, 60), (60, 160, 90), (118, 118, 118)])
def test_video_frame_tone_maps_hdr(tmp_path, transfer, encode, color):
    light = ((np.array(color) / 255 + 0.055) / 1.055) ** 2.4
    samples = np.full((32, 32, 3), np.rint(65535 * encode(203 * TO_BT2020 @ light)), np.uint16)
    with av.open(str(tmp_path / "hdr.mp4"), "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "1"}, width=32, height=32, pix_fmt="yuv420p10le")
        codec = stream.codec_context
        codec.color_trc = transfer
        codec.color_primaries = codec.colorspace = 9
        red, green, blue = samples[0, 0] / 65535
        luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
        values = (64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746)
        frame = av.VideoFrame(32, 32, "yuv420p10le")
        for plane, value in zip(frame.planes, values, strict=True):
            plane.update(np.full(plane.buffer_size // 2, round(value), np.uint16))
        container.mux([*stream.encode(frame), *stream.encode()])
    (decoded,) = sdk.Video(tmp_path / "hdr.mp4")
    assert np.abs(decoded.pixels().astype(int) - color).max() <= 4


@pytest.mark.parametrize("color", ["nv12", "nv12-bt709", "nv12-full", "nv12-bt709-full"])
def test_read_image_converts_each_nv12_format(color):
    expected = np.random.default_rng(0).integers(256, size=(8, 8, 3))
    red_weight, blue_weight = (0.2126, 0.0722) if "bt709" in color else (0.299, 0.114)
    offset, luma_range, chroma_range = (0, 255, 255) if "full" in color else (16, 219, 224)
    luma = expected @ [red_weight, 1 - red_weight - blue_weight, blue_weight] / 255
    u = (expected[..., 2] / 255 - luma) / (2 - 2 * blue_weight)
    v = (expected[..., 0] / 255 - luma) / (2 - 2 * red_weight)
    luma_plane = (offset + luma_range * luma).repeat(2, 0).repeat(2, 1)
    chroma_plane = 128 + chroma_range * np.dstack([u, v]).reshape(8, 16)
    planes = np.rint(np.vstack([luma_plane, chroma_plane])).clip(0, 255).astype(np.uint8)
    actual = preprocess_image(read_image(planes, color), Preprocessing((16, 16)))
    assert np.abs(actual[::2, ::2] - expected).max() <= 2
