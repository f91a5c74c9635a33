"""The TensorRT runtime's logic, against fakes. None of these tests runs on a GPU."""

import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import sdk
from sdk.core import gpu
from sdk.errors import DeviceError, ModelError
from sdk.methods.eeac.estimators import shapley_values as estimators
from sdk.runtimes.tensorrt import builder as engine_builder
from sdk.runtimes.tensorrt.builder import get_cached_engine
from tests.fakes import tensorrt


@pytest.fixture
def load_engine(fake_gpu, side_file, tmp_path):
    def load(source=side_file, **options):
        (tmp_path / "side.engine").write_bytes(tensorrt.serialize_plan(source, **options))
        return sdk.Explainer(tmp_path / "side.engine")

    return load


def generate_frames(sample_image, count):
    return [np.roll(sample_image, 11 * index, 1) for index in range(count)]


def assert_matches_cpu(explainer, results, images):
    for explanation, image in zip(results, images, strict=True):
        expected = explainer.explain(image)
        np.testing.assert_allclose(explanation.logits, expected.logits, atol=1e-4)
        assert [item.box for item in explanation.evidence] == [item.box for item in expected.evidence]


@pytest.mark.parametrize(
    "plan_options",
    [
        {},
        {"profiles": [(1, 4)]},
        {"profiles": [(3, 5)]},
        {"fixed_batch_size": 1},
        {"fixed_batch_size": 4},
        {"capturable": False},
    ],
    ids=["by sidelight", "one profile", "no single image", "fixed at one", "fixed at four", "no graph"],
)
def test_runtime_matches_cpu_for_any_profile_and_batch_size(load_engine, explainer, sample_image, plan_options):
    gpu_explainer = load_engine(**plan_options)
    assert (gpu_explainer.runtime, gpu_explainer.card) == ("tensorrt", explainer.card)
    for count in (1, 2, 15):
        assert_matches_cpu(
            explainer,
            list(gpu_explainer.explain_many(generate_frames(sample_image, count))),
            generate_frames(sample_image, count),
        )


def test_runtime_isolates_concurrent_threads(load_engine, explainer, sample_image):
    with ThreadPoolExecutor(8) as pool:
        assert_matches_cpu(
            explainer,
            list(pool.map(load_engine().explain, generate_frames(sample_image, 64))),
            generate_frames(sample_image, 64),
        )


def test_device_frame_is_read_after_pending_write(load_engine, explainer, sample_image, fake_gpu):
    gpu_explainer = load_engine()
    with fake_gpu.cuda.Stream(non_blocking=True):
        frame = fake_gpu.asarray(sample_image[..., ::-1].copy())  # queued, not yet done
        uploaded_bytes = fake_gpu.state.uploaded_bytes
        explanation = gpu_explainer.explain(frame, color="bgr")
    assert fake_gpu.state.uploaded_bytes == uploaded_bytes
    assert_matches_cpu(explainer, [explanation], [sample_image])
    assert np.array_equal(explanation.view.preview, sample_image)


def test_dlpack_frame_is_read_after_producer_stream(load_engine, explainer, sample_image, fake_gpu):
    cuda = fake_gpu.cuda
    gpu_explainer = load_engine()
    with cuda.Stream() as producer:
        frame = fake_gpu.asarray(sample_image)

    class Tensor:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream):
            written = cuda.Event(disable_timing=True)
            written.record(producer)
            fake_gpu.streams[stream].wait_event(written)
            return frame

    assert_matches_cpu(
        explainer, list(gpu_explainer.explain_many([Tensor(), sample_image, Tensor()])), [sample_image] * 3
    )


def test_warmup_preallocates_and_captures_graphs(load_engine, sample_image, fake_gpu):
    gpu_explainer = load_engine()
    frame = fake_gpu.asarray(sample_image)
    state = fake_gpu.state
    gpu_explainer.warmup(callers=3)
    state.max_allocation_count = state.allocation_count
    launch_count = state.graph_launch_count
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(gpu_explainer.explain, [sample_image, frame] * 4))
    assert len(gpu_explainer.explain_regions(frame, [(0, 0, 50, 50)] * 8)) == 8
    assert state.graph_launch_count == launch_count + 8


@pytest.mark.parametrize("free_allocation_count", [0, 1, 4, 9])
def test_explainer_remains_usable_after_out_of_memory(
    load_engine, explainer, sample_image, fake_gpu, free_allocation_count
):
    gpu_explainer = load_engine()
    fake_gpu.state.max_allocation_count = fake_gpu.state.allocation_count + free_allocation_count
    with pytest.raises(DeviceError, match="out of memory"):
        gpu_explainer.warmup(callers=4)
    assert_matches_cpu(explainer, [gpu_explainer.explain(sample_image)], [sample_image])


def test_eeac_masked_images_stay_on_device(load_engine, classifier_file, sample_image, fake_gpu, monkeypatch):
    monkeypatch.setattr(estimators, "_MAX_PERMUTATION_COUNT", 64)
    gpu_explainer = load_engine(classifier_file)
    masks = np.indices(sample_image.shape[:2])[1] // 30
    settings = sdk.EEAC(budget=30)
    state = fake_gpu.state
    state.uploaded_bytes = state.downloaded_bytes = 0
    actual = gpu_explainer.explain(sample_image, settings, masks=masks)
    expected = sdk.Explainer(classifier_file, "cpu").explain(sample_image, settings, masks=masks)
    np.testing.assert_allclose(actual.heatmap(), expected.heatmap(), atol=1e-3)
    assert state.uploaded_bytes + state.downloaded_bytes < 5 * 64 * 80 * 3  # 5 of the 30 masked images


@pytest.mark.slow
def test_segmenter_on_engines_matches_cpu(load_engine, segmenter, classifier_file, sample_image, monkeypatch):
    monkeypatch.setattr(engine_builder, "build_serialized_engine", lambda path, device: tensorrt.serialize_plan(path))
    settings = sdk.EEAC(segmenter=segmenter)
    actual = load_engine(classifier_file).game(sample_image, settings).concepts
    expected = sdk.Explainer(classifier_file, "cpu").game(sample_image, settings).concepts
    assert (actual.region_labels == expected.region_labels).mean() > 0.99


def test_engine_cache_is_keyed_by_model_version_and_gpu(fake_gpu, side_file, classifier_file, tmp_path, monkeypatch):
    built_paths = []
    monkeypatch.setenv("SIDELIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(
        engine_builder,
        "build_serialized_engine",
        lambda path, device: built_paths.append(path) or tensorrt.serialize_plan(path),
    )
    for path in (side_file, shutil.copy(side_file, tmp_path), classifier_file):
        assert sdk.Explainer(path).runtime == "tensorrt"
    assert built_paths == [side_file, classifier_file]
    engine_path = get_cached_engine(side_file, 0)
    engine_path.write_bytes(engine_path.read_bytes()[:999])
    assert sdk.Explainer(side_file).card.side
    assert len(built_paths) == 3
    monkeypatch.setattr(gpu, "describe_device", lambda device: "Another sm_90")
    other_gpu_path = get_cached_engine(side_file, 0)
    monkeypatch.setattr(tensorrt, "__version__", "11.0.0")
    monkeypatch.setattr(engine_builder, "check_serialized_engine", lambda *_: None)  # fake plans have one version
    assert len({engine_path, other_gpu_path, get_cached_engine(side_file, 0)}) == 3


def test_runtime_captures_no_graph_while_serving(load_engine, sample_image, fake_gpu):
    gpu_explainer = load_engine()
    with gpu_explainer.backend._pool.lease(None):  # another caller holds the only stream
        assert gpu_explainer.explain(sample_image).evidence
    assert fake_gpu.state.graph_capture_count == 1


@pytest.mark.parametrize("release", ["close", "delete"])
def test_engine_is_freed_without_garbage_collection(load_engine, sample_image, release):
    gc.disable()
    try:
        gpu_explainer = load_engine()
        gpu_explainer.explain(sample_image)
        engine_reference = weakref.ref(gpu_explainer.backend._engine.cuda_engine)
        if release == "close":
            gpu_explainer.backend.close()
        else:
            del gpu_explainer
        assert engine_reference() is None
    finally:
        gc.enable()


def test_startup_failure_raises_device_error(load_engine, fake_gpu, monkeypatch):
    fake_gpu.state.max_allocation_count = 0
    with pytest.raises(DeviceError, match="out of memory"):
        load_engine()
    monkeypatch.setattr(tensorrt, "Runtime", None)  # calling it is a TypeError, as pybind11's failure is
    with pytest.raises(DeviceError, match="tensorrt-cu12"):
        load_engine()


def test_invalid_engine_error_names_fix(load_engine, side_file, tmp_path):
    with pytest.raises(ModelError, match=r"(?s)Version tag does not match.*sidelight build"):
        load_engine(version="8.6.1")
    for content, message in [
        (tensorrt.serialize_plan(side_file)[:999], "truncated"),
        (b"", "truncated"),
        (side_file.read_bytes(), "is an ONNX file"),
    ]:
        (tmp_path / "bad.engine").write_bytes(content)
        with pytest.raises(ModelError, match=message):
            sdk.Explainer(tmp_path / "bad.engine")
    model = onnx.load(side_file)
    del model.graph.output[-1]
    onnx.save(model, tmp_path / "no-card.onnx")
    with pytest.raises(ModelError, match=r"(?s)no card.*sidelight export"):
        load_engine(tmp_path / "no-card.onnx")
