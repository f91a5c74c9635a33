"""The CUDA kernels give the C build's results, bit for bit."""

import numpy as np
import pytest

from sdk.imaging.decoding import read_image
from sdk.kernels import permutations
from sdk.kernels.compose import Composer
from sdk.kernels.cuda import COMPILE_OPTIONS, read_kernel_source
from sdk.kernels.permutations import compute_marginal_contributions
from sdk.kernels.resize import Crop, resize_crops
from tests.surrogates import SURROGATE_CASES, create_random_surrogate

NOISE = np.random.default_rng(0).integers(256, size=(60, 4600, 3), dtype=np.uint8)


@pytest.mark.parametrize("architecture", ["sm_87", "sm_90", "sm_110"])
@pytest.mark.parametrize("name", ["resize", "compose", "permutations"])
def test_kernel_compiles_with_nvrtc(name, architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(read_kernel_source(f"{name}.cu").encode(), b"kernel.cu", 0, [], [])
    options = [option.encode() for option in (*COMPILE_OPTIONS, f"--gpu-architecture={architecture}")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, binary)
    assert f"sl_{name}_kernel\0".encode() in binary


@pytest.mark.parametrize(
    ("view", "color", "size", "filter"),
    [
        (np.s_[:, :97], "rgb", (9, 20), "bilinear"),
        (np.s_[:, :97], "bgr", (70, 300), "bicubic"),
        (np.s_[:], "rgb", (5, 7), "bicubic"),
        (np.s_[:, :97], "rgb", (9, 20), "lanczos"),
        (np.s_[:, :97], "bgr", (9, 120), "nearest"),
        (np.s_[::-2, 5:900:3], "rgb", (8, 31), "aliased"),
        (np.s_[:, :80, 0], "nv12", (11, 30), "bilinear"),
        (np.s_[:, :80, 0], "rgb", (11, 30), "bilinear"),
    ],
)
def test_resize_kernel_matches_cpu(cupy, view, color, size, filter):
    def create_crops(array):
        frame = read_image(array[view], color)
        return [Crop(frame, frame.box, frame.box), Crop(frame, (3.5, 4.25, 50, 21), (3, 3, 51, 22))]

    expected, downloaded = np.empty((2, 2, *size, 3), np.uint8)
    on_device = cupy.empty(expected.shape, np.uint8)
    device_noise = cupy.asarray(NOISE)
    resize_crops(create_crops(NOISE), expected, filter)
    resize_crops(create_crops(device_noise), on_device, filter)
    resize_crops(create_crops(device_noise), downloaded, filter)
    assert np.array_equal(on_device.get(), expected)
    assert np.array_equal(downloaded, expected)


def test_resize_kernel_pads_as_cpu_does(cupy):
    def create_crops(array):
        return [Crop(read_image(array), (-20, -9, 70, 80), (3, 3, 51, 52))]

    expected = np.empty((1, 18, 20, 3), np.uint8)
    actual = cupy.empty(expected.shape, np.uint8)
    resize_crops(create_crops(NOISE), expected, pad_color=(9, 80, 200))
    resize_crops(create_crops(cupy.asarray(NOISE)), actual, pad_color=(9, 80, 200))
    assert np.array_equal(actual.get(), expected)


def test_resize_kernel_handles_more_crops_than_one_launch(cupy):
    def create_crops(array):
        return [Crop(read_image(array), (k, 0, k + 9, 9), (k, 0, k + 9, 9)) for k in range(70)]

    expected = np.empty((70, 2, 3, 3), np.uint8)
    actual = cupy.empty(expected.shape, np.uint8)
    device_noise = cupy.asarray(NOISE)
    resize_crops(create_crops(NOISE), expected)
    resize_crops(create_crops(device_noise), actual)
    assert np.array_equal(actual.get(), expected)


def test_compose_kernel_matches_numpy_where(cupy):
    image = NOISE[:, :21]
    fill = NOISE[:, 21:42]
    region_labels = NOISE[:, 50:71, 0] % 9
    visible = NOISE[:3, :9, 0] > 127
    out = cupy.empty((3, *image.shape), np.uint8)
    composer = Composer(image, fill, region_labels)
    composer(visible, out)
    assert np.array_equal(out.get(), np.where(visible[:, region_labels, None], image, fill))


@pytest.mark.parametrize("case", SURROGATE_CASES)
def test_permutations_kernel_matches_cpu(cupy, case, monkeypatch):
    monkeypatch.setattr(permutations, "_MAX_WARP_COUNT", 3)
    model = create_random_surrogate(*case)
    np.testing.assert_allclose(
        compute_marginal_contributions(model, 2, 7, 5, device=0),
        compute_marginal_contributions(model, 2, 7, 5),
        atol=1e-30,
        rtol=0,
    )
