"""Real runtimes on a real GPU. `make gpu-check` runs these."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import export
import sdk
from sdk.evaluation.agreement import TOLERANCES, compare_predictions, generate_predictions
from sdk.imaging.decoding import read_image
from sdk.runtimes.selection import RUNTIMES
from tests.fakes import machine, tensorrt, tensorrt_on_torch

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["tensorrt", "onnxruntime-cuda"])
def gpu_runtime(request, monkeypatch):
    pytest.importorskip("cupy")
    spec = RUNTIMES[request.param]
    if not spec.is_installed():
        pytest.skip(f"{spec.library} is not installed")
    machine.set_gpu_runtime(monkeypatch, spec.name)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_side_on_gpu_matches_cpu(gpu_runtime, side_model, explainer, toy_images, tmp_path, precision):
    export.to_onnx(side_model, tmp_path / "side.onnx", precision=precision, hardware="gpu")
    gpu_explainer = sdk.Explainer(tmp_path / "side.onnx")
    frames = [pytest.importorskip("cupy").asarray(read_image(path).pixels) for path in toy_images]
    with ThreadPoolExecutor(8) as pool:
        threaded = [explanation.to_dict() for explanation in pool.map(gpu_explainer.explain, frames)]
    for actual in (
        generate_predictions(gpu_explainer, toy_images),
        generate_predictions(gpu_explainer, frames),
        threaded,
    ):
        agreement = compare_predictions(zip(actual, generate_predictions(explainer, toy_images), strict=True))
        assert agreement.list_violations(TOLERANCES[precision]) == []


def test_eeac_on_gpu_matches_cpu(gpu_runtime, classifier_file, segmenter, sample_image):
    settings = sdk.EEAC(segmenter=segmenter)
    actual, expected = (
        sdk.Explainer(classifier_file, device).explain(sample_image, settings) for device in ("cuda", "cpu")
    )
    assert np.abs(actual.heatmap() - expected.heatmap()).mean() < 0.01


def test_module_on_cuda_matches_cpu(classifier, sample_image):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    masks = np.indices(sample_image.shape[:2])[1] // 20
    module_explainer = sdk.Explainer(replace(classifier, model=copy.deepcopy(classifier.model).cuda()))
    actual = module_explainer.explain(torch.tensor(sample_image).cuda(), masks=masks)
    assert module_explainer.runtime == "pytorch-cuda"
    np.testing.assert_allclose(
        actual.heatmap(), sdk.Explainer(classifier).explain(sample_image, masks=masks).heatmap(), atol=5e-3
    )


@pytest.fixture
def torch_engine_explainer(side_model, side_file, tmp_path, monkeypatch):
    """The TensorRT runtime, with a fake engine that runs PyTorch."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    tensorrt_on_torch.install(monkeypatch, side_model)
    (tmp_path / "side.engine").write_bytes(tensorrt.serialize_plan(side_file))
    yield sdk.Explainer(tmp_path / "side.engine")
    machine.clear_caches()


def assert_explanations_match(actual, expected):
    for explanation, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(explanation.logits, reference.logits, atol=1e-3)
        assert np.array_equal(explanation.view.preview, reference.view.preview)


def test_real_streams_isolate_threads_and_batches(torch_engine_explainer, explainer, sample_image):
    host_images = [np.roll(sample_image, 3 * index, 1) for index in range(60)] * 5
    frames = [torch.tensor(image).cuda() for image in host_images]
    expected = list(explainer.explain_many(host_images))
    torch_engine_explainer.warmup(callers=4)
    with torch_engine_explainer.backend._pool.lease(None) as (_, contexts):
        assert contexts[0]._graph is not None
    for images in (frames, host_images):
        with ThreadPoolExecutor(16) as pool:
            assert_explanations_match(list(pool.map(torch_engine_explainer.explain, images)), expected)
        assert_explanations_match(list(torch_engine_explainer.explain_many(images)), expected)
    boxes = [(index, index, 90 + index, 70 + index) for index in range(40)]
    assert_explanations_match(
        torch_engine_explainer.explain_regions(frames[0], boxes), explainer.explain_regions(sample_image, boxes)
    )


@pytest.mark.parametrize("producer", ["PyTorch", "PyTorch, on a stream", "CuPy, on a stream"])
@pytest.mark.parametrize("runtime", ["torch_engine_explainer", "explainer"])
def test_device_frame_is_read_after_slow_producer(request, explainer, sample_image, runtime, producer):
    gpu_explainer = request.getfixturevalue(runtime)
    cupy = pytest.importorskip("cupy")
    source = torch.tensor(sample_image).cuda()
    frame = torch.zeros_like(source)
    stream = cupy.cuda.Stream(non_blocking=True)
    image = cupy.from_dlpack(frame) if "CuPy" in producer else frame
    gpu_explainer.explain(image)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr) if "stream" in producer else None):
        torch.cuda._sleep(100_000_000)
        frame.copy_(source)
        with stream if "CuPy" in producer else cupy.cuda.Stream.null:
            assert_explanations_match([gpu_explainer.explain(image)], [explainer.explain(sample_image)])
