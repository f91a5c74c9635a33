import io

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import ExifTags, Image, ImageCms

from sdk.errors import ImageError, ImageTooLargeError
from sdk.imaging import decoding
from sdk.imaging.decoding import _FORMATS, read_image
from sdk.imaging.geometry import Preprocessing
from sdk.preprocessing.inputs import preprocess_image


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def read_pixels(image, bit_depth=None):
    return np.array(read_image(image, bit_depth=bit_depth).pixels)


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("L", "PNG"), ("P", "PNG"), ("P", "GIF"), ("1", "PNG"), ("RGBA", "PNG"), ("LA", "PNG"), ("CMYK", "TIFF")],
)
def test_read_image_converts_any_mode_to_rgb(sample_image, mode, image_format):
    image = Image.fromarray(sample_image).convert(mode)
    assert np.array_equal(read_pixels(encode_image(image, image_format)), image.convert("RGB"))
    assert np.array_equal(read_pixels(image), image.convert("RGB"))


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_read_image_scales_16_bit_samples(sample_image, bit_depth, image_format):
    gray = sample_image[..., 1]
    samples = np.rint(gray * ((2**bit_depth - 1) / 255)).astype(np.uint16)
    assert np.array_equal(
        read_pixels(encode_image(Image.fromarray(samples), image_format), bit_depth), np.dstack([gray] * 3)
    )
    assert np.array_equal(read_pixels(samples, bit_depth), np.dstack([gray] * 3))


def test_read_image_composites_transparency_over_white(sample_image):
    rgba = np.dstack([sample_image, np.full(sample_image.shape[:2], 255, np.uint8)])
    rgba[:40, :, 3] = 0
    expected = sample_image.copy()
    expected[:40] = 255
    assert np.array_equal(read_pixels(encode_image(Image.fromarray(rgba))), expected)
    assert np.array_equal(read_pixels(rgba), expected)


INVERSE_ORIENTATIONS = {
    2: lambda image: image[:, ::-1],
    3: lambda image: image[::-1, ::-1],
    4: lambda image: image[::-1],
    5: lambda image: image.transpose(1, 0, 2),
    6: lambda image: np.rot90(image),
    7: lambda image: image[::-1, ::-1].transpose(1, 0, 2),
    8: lambda image: np.rot90(image, -1),
}


@pytest.mark.parametrize("orientation", INVERSE_ORIENTATIONS)
def test_read_image_applies_exif_orientation(sample_image, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored_image = Image.fromarray(INVERSE_ORIENTATIONS[orientation](sample_image))
    for image_format in ("PNG", "TIFF"):
        data = encode_image(stored_image, image_format, exif=exif)
        assert np.array_equal(read_pixels(data), sample_image)
        assert np.array_equal(read_pixels(Image.open(io.BytesIO(data))), sample_image)
    frame = read_image(encode_image(stored_image, "JPEG", exif=exif), min_edge_length=50)
    assert (frame.size, frame.stored_size) == ((180, 120), (90, 60))


def test_preprocess_image_is_accurate_at_reduced_jpeg_resolution(sample_image):
    data = encode_image(
        Image.fromarray(sample_image).resize((2003, 1501), Image.Resampling.BICUBIC), "JPEG", quality=95
    )
    preprocessing = Preprocessing((64, 64))
    assert (
        np.abs(
            preprocess_image(data, preprocessing).astype(int) - preprocess_image(read_pixels(data), preprocessing)
        ).mean()
        < 1
    )


def test_read_image_applies_icc_profile(sample_image):
    # A profile named sRGB, with its red and blue primaries exchanged.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    pixels = read_pixels(encode_image(Image.fromarray(sample_image), icc_profile=profile))
    assert np.abs(pixels.astype(int) - sample_image[..., ::-1]).max() <= 2


def test_read_image_accepts_paths_and_tensors(sample_image, tmp_path):
    path = tmp_path / "Ünï 写真, 1.PNG"
    Image.fromarray(sample_image).save(path)
    assert all(
        np.array_equal(read_pixels(source), sample_image) for source in (path, str(path), torch.tensor(sample_image))
    )


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"", "empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encode_image(Image.effect_noise((99, 99), 50), "JPEG")[:2000], "truncated"),
        (encode_image(Image.effect_noise((99, 99), 50))[:2000], "truncated"),
        (b"P5 20000 20000 255 ", "150,000,000 pixels"),
        ("no such file.jpg", "No such file"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000, 3)), "limit"),
        (np.zeros((3, 50, 60), np.uint8), "channels first"),
        (np.zeros((2, 50, 60, 3), np.uint8), "explain_many"),
        (np.zeros((50, 60, 3), np.float32), "ambiguous"),
        (np.zeros((50, 60, 3), np.int64), "ambiguous"),
        (np.full((50, 60, 3), np.nan), "NaN"),
        (np.zeros((50, 60, 4), np.uint8), "padding"),
        (np.zeros((0, 60, 3), np.uint8), "no pixels"),
        (None, "NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_image_error_names_cause(image, message):
    with pytest.raises(ImageError, match=message):
        read_image(image)


@pytest.mark.parametrize(
    "image",
    [b"P5 20000 20000 255 ", b"P5 13000 13000 255 ", np.broadcast_to(np.uint8(0), (20_000, 20_000, 3))],
    ids=["over Pillow's limit", "under Pillow's limit", "array"],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_read_image_raises_specific_error_over_pixel_limit(image):
    with pytest.raises(ImageTooLargeError, match="150,000,000 pixels"):
        read_image(image)


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF", "WEBP"])
def test_read_image_applies_orientation_in_phone_formats(sample_image, tmp_path, image_format):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(sample_image)).save(
        tmp_path / "IMG 1, 2.photo", image_format, quality=95, exif=exif.tobytes()
    )
    frame = read_image(tmp_path / "IMG 1, 2.photo", min_edge_length=32)
    assert frame.size == sample_image.shape[1::-1]
    assert np.abs(frame.pixels.astype(int) - sample_image).mean() < 3


def test_read_image_names_extra_for_missing_heic_decoder(sample_image, tmp_path, monkeypatch):
    pillow_heif.from_pillow(Image.fromarray(sample_image)).save(tmp_path / "IMG.HEIC")
    monkeypatch.setattr(decoding, "_list_formats", lambda: _FORMATS)
    with pytest.raises(ImageError, match=r"\[heic\] extra"):
        read_image(tmp_path / "IMG.HEIC")


def test_explain_uses_original_coordinates_for_large_images(explainer, sample_image, tmp_path):
    gray = np.asarray(Image.fromarray(sample_image).convert("L").resize((2048, 2048)))
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "x-ray.png", compress_level=1)
    assert explainer.explain(tmp_path / "x-ray.png").to_dict() == explainer.explain(gray).to_dict() | {"bit_depth": 16}
    Image.fromarray(sample_image).resize((16_000, 1500)).save(tmp_path / "panorama.jpg")
    explanation = explainer.explain(tmp_path / "panorama.jpg")
    preprocessing = explainer.card.preprocessing
    assert explanation.region == (0, 0, 16_000, 1500)
    expected = Image.open(tmp_path / "panorama.jpg").resize(preprocessing.size[::-1], Image.Resampling.BILINEAR)
    assert np.abs(preprocess_image(tmp_path / "panorama.jpg", preprocessing).astype(int) - expected).mean() < 1
