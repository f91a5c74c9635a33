"""Shared fixtures. Most tests use one small SIDE model, which is trained once on toy vehicles."""

import hypothesis
import numpy as np
import pytest
import torch
from torch import nn

import export
import sdk
from export import toy_vehicles
from sdk.core import gpu
from tests.fakes import cupy as fake_cupy
from tests.fakes import machine
from tests.networks import SIZE, build_small_backbone, build_small_classifier

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    """No test reads or writes the user's own segmenter or engines."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIDELIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """A directory of 96 × 96 images in 8 classes: 30 per class in `train`, and 6 per class in `test`."""
    root = tmp_path_factory.mktemp("vehicles")
    toy_vehicles.write_folders(root / "train", 30, seed=0, size=96)
    toy_vehicles.write_folders(root / "test", 6, seed=1, size=96)
    return root


@pytest.fixture(scope="session")
def toy_images(toy_data):
    """The sorted paths of the test images. The name of the parent directory is the label."""
    return sorted(toy_data.glob("test/*/*.png"))


@pytest.fixture(scope="session")
def side_model(toy_data):
    """A SIDE model with a random backbone. It is shared, so tests must not modify it."""
    return export.fit(build_small_backbone(), toy_data, export.Recipe(steps=500, rate=0.05), size=SIZE, hardware="cpu")


@pytest.fixture(scope="session")
def side_file(side_model, tmp_path_factory):
    """The path of `side_model`, exported in fp32 for the CPU."""
    path = tmp_path_factory.mktemp("model") / "side.onnx"
    export.to_onnx(side_model, path, precision="fp32", hardware="cpu")
    return path


@pytest.fixture(scope="session")
def explainer(side_file):
    return sdk.Explainer(side_file, device="cpu")


@pytest.fixture(scope="session")
def sample_image():
    """An RGB image that is wider than tall, so that tests detect swapped axes."""
    return np.asarray(toy_vehicles.draw("tanker", 7).image.resize((180, 120)))


@pytest.fixture(scope="session")
def classifier():
    """A PyTorch softmax classifier with 5 classes and random weights."""
    network: nn.Module = build_small_classifier()
    description = {"size": SIZE, "resize": "stretch", "mean": [0.5], "std": [0.25], "output": "softmax"}
    return sdk.Classifier(network, labels=list("abcde"), **description)


@pytest.fixture(scope="session")
def classifier_file(classifier, tmp_path_factory):
    """The path of `classifier`, exported for the CPU."""
    path = tmp_path_factory.mktemp("classifier") / "plain.onnx"
    export.to_onnx(classifier, path, hardware="cpu")
    return path


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def fake_gpu(monkeypatch):
    """Install the fake CuPy and TensorRT modules, and return the fake CuPy."""
    machine.install(monkeypatch)
    yield fake_cupy
    machine.clear_caches()


@pytest.fixture(params=["fake", pytest.param("hardware", marks=pytest.mark.gpu)])
def cupy(request):
    """The same test runs on the fake CuPy everywhere, and on a real GPU where there is one."""
    return request.getfixturevalue("fake_gpu") if request.param == "fake" else pytest.importorskip("cupy")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu.query_driver()[0]:
        pytest.skip("this machine has no GPU")


@pytest.fixture(scope="session")
def segmenter(tmp_path_factory):
    """The directory of the default segmenter, SAM 2.1 hiera-tiny."""
    return export.export_sam(folder=tmp_path_factory.mktemp("segmenter"), hardware="cpu")
