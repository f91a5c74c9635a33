import io
import pickle
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

import sdk
from sdk.errors import ImageError, InvalidArgumentError, OutputError
from sdk.imaging.decoding import infer_bit_depth, read_image
from sdk.imaging.geometry import Preprocessing
from sdk.preprocessing.inputs import preprocess_image

RGB = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
GRAY = RGB[..., 0]


def widen_samples(pixels, bit_depth):
    return np.rint(pixels * ((2**bit_depth - 1) / 255)).astype(np.uint16)


def encode_tiff(samples, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, **options)
    return buffer.getvalue()


def assert_pixels_equal(image, expected, bit_depth=None):
    actual = read_image(image, bit_depth=bit_depth).pixels
    assert np.array_equal(actual, np.broadcast_to(np.atleast_3d(expected), actual.shape))


@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
@pytest.mark.parametrize(
    "encode",
    [
        imagecodecs.png_encode,
        lambda samples: encode_tiff(samples, photometric="rgb", compression="lzw", byteorder=">"),
        lambda samples: encode_tiff(samples.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        lambda samples: Image.open(io.BytesIO(imagecodecs.png_encode(samples))),
        lambda samples: samples,
    ],
    ids=["png", "lzw tiff", "planar tiff", "pil", "array"],
)
def test_read_image_scales_deep_rgb_by_bit_depth(encode, bit_depth):
    assert_pixels_equal(encode(widen_samples(RGB, bit_depth)), RGB, bit_depth)


@pytest.mark.parametrize("bit_depth", [10, 12, 14])
def test_read_image_prefers_depth_that_file_states(bit_depth):
    samples = widen_samples(GRAY // 8, bit_depth)
    white_level = 2**bit_depth - 1
    files = [
        encode_tiff(samples, bitspersample=bit_depth),
        encode_tiff(samples, extratags=[(ExifTags.Base.MaxSampleValue, "H", 1, white_level)]),
        b"P5 60 40 %d\n" % white_level + samples.astype(">u2").tobytes(),
        b"P6 60 40 %d\n" % white_level + samples.astype(">u2").repeat(3).tobytes(),
    ]
    for file in files:
        assert_pixels_equal(file, GRAY // 8)
        assert_pixels_equal(file, GRAY // 8, bit_depth=16)


def test_read_image_reads_png_with_significant_bits_at_full_range():
    png = imagecodecs.png_encode(widen_samples(GRAY // 32, 12) << 4)
    chunk = b"\0\0\0\1sBIT\x0c" + zlib.crc32(b"sBIT\x0c").to_bytes(4, "big")
    assert_pixels_equal(png[:33] + chunk + png[33:], GRAY // 32, bit_depth=12)


@pytest.mark.parametrize("hot_value", [4096, 40_000, 65_535])
def test_read_image_clips_hot_pixel(hot_value):
    samples = widen_samples(GRAY, 12)
    samples[0, 0] = hot_value
    expected = GRAY.copy()
    expected[0, 0] = 255
    assert_pixels_equal(samples, expected, bit_depth=12)
    assert infer_bit_depth([samples]) == 12
    with pytest.raises(ImageError, match=r"bit depth is ambiguous.*`bit_depth=12`"):
        read_image(encode_tiff(samples))


def test_read_image_rejects_samples_beyond_bit_depth():
    with pytest.raises(ImageError, match="exceeds the bit depth of 10"):
        read_image(widen_samples(GRAY, 12), bit_depth=10)


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("bit_depth", [12, 16])
def test_read_image_inverts_white_is_zero_tiff(bit_depth, byte_order):
    file = encode_tiff(widen_samples(255 - GRAY, bit_depth), photometric="miniswhite", byteorder=byte_order)
    assert_pixels_equal(file, GRAY, bit_depth)


def test_read_image_orients_deep_tiff():
    file = encode_tiff(widen_samples(np.rot90(GRAY), 16), extratags=[(ExifTags.Base.Orientation, "H", 1, 6)])
    assert_pixels_equal(file, GRAY)
    loaded = Image.open(io.BytesIO(file))
    loaded.load()
    assert_pixels_equal(loaded, GRAY)


@pytest.mark.parametrize("bit_depth", [8, 16])
def test_read_image_rejects_stack_but_accepts_thumbnail_and_selected_page(bit_depth):
    pages = np.stack([GRAY, 255 - GRAY])
    pages = pages if bit_depth == 8 else widen_samples(pages, 16)
    stack = encode_tiff(pages, photometric="minisblack")
    with pytest.raises(ImageError, match="several pages"):
        read_image(stack)
    second_page = Image.open(io.BytesIO(stack))
    second_page.seek(1)
    assert_pixels_equal(second_page, 255 - GRAY)
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        writer.write(pages[0])
        writer.write(pages[0, ::4, ::4], subfiletype=1)
    assert_pixels_equal(buffer.getvalue(), GRAY)


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, encode_tiff])
def test_read_image_rejects_truncated_deep_file(encode):
    with pytest.raises(ImageError, match="truncated or corrupt"):
        read_image(encode(widen_samples(RGB, 16))[:5000])


def test_infer_bit_depth_covers_brightest_image():
    dark = encode_tiff(widen_samples(GRAY // 8, 12))
    stated = encode_tiff(widen_samples(GRAY, 14), bitspersample=14)
    assert infer_bit_depth([dark, b"corrupt", RGB, stated, widen_samples(GRAY, 12)]) == 12
    assert infer_bit_depth([RGB, stated]) is None


@pytest.mark.parametrize("orientation", range(1, 9))
def test_preprocess_image_aligns_reduced_jpeg_with_full_resolution(orientation):
    # The edge lengths exceed a multiple of 8 by 1, so the reduced image extends 7 pixels beyond the full one.
    waves = 128 + 60 * np.sin(np.arange(513) / 12)[:, None] + 60 * np.sin(np.arange(521) / 12)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    Image.fromarray(waves.astype(np.uint8)).save(buffer, "JPEG", quality=98, exif=exif)
    preprocessing = Preprocessing((32, 32))
    assert read_image(buffer.getvalue(), min_edge_length=64).reduction == 8
    expected = preprocess_image(read_image(buffer.getvalue()), preprocessing)
    assert np.abs(preprocess_image(buffer.getvalue(), preprocessing).astype(int) - expected).mean() < 1.5


def test_explainer_applies_bit_depth_in_every_call(explainer):
    samples = widen_samples(RGB, 12)
    expected = explainer.explain(RGB).logits
    configured = pickle.loads(pickle.dumps(explainer.with_bit_depth(12)))
    pil_image = Image.open(io.BytesIO(imagecodecs.png_encode(samples)))
    explanations = [
        explainer.explain(samples, bit_depth=12),
        *explainer.explain_many([samples, pil_image], bit_depth=12),
        *explainer.explain_regions(samples, [[0, 0, 60, 40]], bit_depth=12),
        configured.explain(samples),
    ]
    for explanation in explanations:
        np.testing.assert_allclose(explanation.logits, expected, atol=1e-5)
    with pytest.raises(ImageError, match="ambiguous"):
        explainer.explain(samples)
    with pytest.raises(InvalidArgumentError, match="conflicts"):
        configured.explain(samples, bit_depth=10)
    with pytest.raises(InvalidArgumentError, match="from 8 to 16, got 32"):
        explainer.explain_many([samples], bit_depth=32)


def test_run_stores_bit_depth_for_reports_and_resuming(explainer, tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    (directory / "a.tif").write_bytes(encode_tiff(widen_samples(RGB, 12)))
    run_path = tmp_path / "run.parquet"
    assert sdk.explain_folder(explainer, directory, run_path) == {"failed": 1}
    assert sdk.explain_folder(explainer, directory, run_path, bit_depth=12) == {"explained": 1}
    (row,) = sdk.read_rows(run_path)
    assert np.array_equal(sdk.load(row, directory / "a.tif").view.preview, RGB)
    sdk.write_report(run_path, tmp_path / "run.html", directory)
    with pytest.raises(OutputError, match="bit_depth"):
        sdk.explain_folder(explainer, directory, run_path, bit_depth=14)
