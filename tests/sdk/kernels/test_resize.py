import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from sdk.imaging.decoding import read_image
from sdk.imaging.geometry import Preprocessing
from sdk.kernels.resize import Crop, resize_crops
from sdk.preprocessing.inputs import preprocess_image

EDGE_LENGTHS = st.integers(1, 300)
PILLOW_FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


def create_noise(height, width, low=0, high=256):
    return np.random.default_rng(0).integers(low, high, (height, width, 3), np.uint8)


def resize_array(array, size, color="rgb", region=None, window=None, filter="bilinear", pad_color=None):
    frame = read_image(array, color)
    out = np.empty((1, *size, 3), np.uint8)
    resize_crops([Crop(frame, region or window or frame.box, window or frame.box)], out, filter, pad_color)
    return out[0].astype(int)


@given(
    st.integers(5, 300),
    EDGE_LENGTHS,
    EDGE_LENGTHS,
    EDGE_LENGTHS,
    st.sampled_from(list(PILLOW_FILTERS)),
    st.floats(0, 0.45),
)
def test_resize_matches_pillow_within_rounding(height, width, output_height, output_width, filter, margin):
    # Mid-range values: at black and white, the order of the two passes decides how bicubic's overshoot is clipped.
    array = create_noise(height, width, 60, 195)
    box = tuple(np.float32([margin * width, margin * height / 2, width, height * (1 - margin)]).tolist())
    expected = Image.fromarray(array).resize((output_width, output_height), PILLOW_FILTERS[filter], box)
    assert np.abs(resize_array(array, (output_height, output_width), region=box, filter=filter) - expected).max() <= 1


@given(EDGE_LENGTHS, EDGE_LENGTHS, EDGE_LENGTHS, EDGE_LENGTHS)
def test_resize_nearest_matches_pillow(height, width, output_height, output_width):
    array = create_noise(height, width)
    # Where a center is on the boundary of two pixels, Pillow's accumulated rounding error selects either.
    is_unambiguous = np.ix_(
        (2 * np.arange(output_height) + 1) * height % (2 * output_height) != 0,
        (2 * np.arange(output_width) + 1) * width % (2 * output_width) != 0,
    )
    expected = np.asarray(Image.fromarray(array).resize((output_width, output_height), Image.Resampling.NEAREST))
    actual = resize_array(array, (output_height, output_width), filter="nearest")
    assert np.array_equal(actual[is_unambiguous], expected[is_unambiguous])


def test_resize_nearest_matches_pillow_at_half_size():
    expected = Image.fromarray(create_noise(40, 60)).resize((30, 20), Image.Resampling.NEAREST)
    assert np.array_equal(resize_array(create_noise(40, 60), (20, 30), filter="nearest"), expected)


@pytest.mark.parametrize("scale", [0.5, 1, 3])
def test_resize_pads_region_outside_window(scale):
    array = create_noise(int(20 * scale), int(30 * scale))
    expected = Image.new("RGB", (40, 36), (9, 80, 200))
    expected.paste(Image.fromarray(array).resize((30, 20), Image.Resampling.BILINEAR), (4, 6))
    region = tuple(scale * edge for edge in (-4, -6, 36, 30))
    assert np.abs(resize_array(array, (36, 40), region=region, pad_color=(9, 80, 200)) - expected).max() <= 1


@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "nearest", "lanczos", "aliased"])
def test_resize_preserves_same_size_and_uniform_images(filter):
    assert np.array_equal(resize_array(create_noise(31, 47), (31, 47), filter=filter), create_noise(31, 47))
    assert (
        resize_array(np.full((40, 30_000, 3), (255, 1, 128), np.uint8), (7, 9), filter=filter) == (255, 1, 128)
    ).all()


@given(
    st.sampled_from([1, -1, 2, -3]), st.sampled_from([1, -1, 2]), st.sampled_from([1, -1]), st.booleans(), EDGE_LENGTHS
)
def test_resize_is_independent_of_strides(row_step, column_step, channel_step, transposed, output_height):
    view = create_noise(90, 70)[::row_step, ::column_step, ::channel_step]
    view = view.transpose(1, 0, 2) if transposed else view
    assert np.array_equal(resize_array(view, (output_height, 33)), resize_array(view.copy(), (output_height, 33)))


def test_resize_converts_bgr_to_rgb():
    assert np.array_equal(
        resize_array(create_noise(50, 60)[..., ::-1].copy(), (20, 20), "bgr"),
        resize_array(create_noise(50, 60), (20, 20)),
    )


def test_resize_converts_nv12_as_bt601_video_range():
    planes = np.random.default_rng(0).integers(16, 236, (72, 64), np.uint8)
    luma = (planes[:48] - 16.0) * 255 / 219
    u, v = ((planes[48:, k::2].repeat(2, 0).repeat(2, 1) - 128.0) * 255 / 224 for k in (0, 1))
    rgb = np.stack([luma + 1.402 * v, luma - 0.344136 * u - 0.714136 * v, luma + 1.772 * u], 2)
    rgb = rgb.round().clip(0, 255).astype(np.uint8)
    for window in (None, (3, 5, 40, 30)):
        assert (
            np.abs(
                resize_array(planes, (20, 21), "nv12", window=window) - resize_array(rgb, (20, 21), window=window)
            ).max()
            <= 1
        )


def test_resize_reads_nothing_outside_window():
    array = create_noise(100, 120)
    assert np.array_equal(
        resize_array(array, (16, 16), window=(10, 21, 77, 90)), resize_array(array[21:90, 10:77], (16, 16))
    )


@pytest.mark.parametrize("box", [(-1, 0, 5, 5), (0, 0, 11, 5), (4, 0, 4, 5), (0, 0, float("nan"), 5)])
def test_resize_rejects_box_outside_frame(box):
    with pytest.raises(ValueError, match="inside the frame"):
        resize_array(create_noise(10, 10), (4, 4), window=box)


@given(st.integers(20, 400), st.integers(20, 400))
def test_preprocess_image_matches_torchvision_center_crop(height, width):
    array = create_noise(height, width)
    expected = transforms.CenterCrop(64)(transforms.Resize(73)(Image.fromarray(array)))
    assert np.abs(preprocess_image(array, Preprocessing((64, 64), 73)).astype(int) - expected).max() <= 1
