"""Selection and closing of runtimes. Nothing falls back to another device silently."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import export
import sdk
from sdk.core import gpu
from sdk.errors import DeviceError, InvalidArgumentError, ModelError
from sdk.runtimes.onnxruntime import cuda as onnx_cuda
from sdk.runtimes.onnxruntime import session as onnx_session
from sdk.runtimes.onnxruntime.session import create_cpu_session, import_onnxruntime
from sdk.runtimes.pytorch.runtime import TorchRuntime
from sdk.runtimes.selection import RUNTIMES, list_precisions_by_speed, load_model
from tests.fakes import machine, tensorrt


@pytest.mark.parametrize(
    ("name", "device", "gpu_runtime", "gpu_count", "message"),
    [
        ("a.engine", "auto", None, 0, "engine, but no NVIDIA driver"),
        ("a.engine", "cpu", "tensorrt", 1, "only on a GPU"),
        ("a.onnx", "cuda:0", None, 0, "no NVIDIA driver"),
        ("a.onnx", "auto", "tensorrt", 0, 'TensorRT is installed, but no NVIDIA driver.*device="cpu"'),
        ("a.onnx", "auto", "onnxruntime-cuda", 0, "onnxruntime-gpu is installed, but no NVIDIA driver"),
        ("a.onnx", "cuda:2", "tensorrt", 2, "last GPU is cuda:1"),
        ("a.onnx", "cuda", None, 1, r"\[tensorrt\] or \[gpu\] extra"),
    ],
)
def test_explainer_rejects_unusable_device(monkeypatch, tmp_path, name, device, gpu_runtime, gpu_count, message):
    monkeypatch.setattr(gpu, "query_driver", lambda: (gpu_count, 12))
    machine.set_gpu_runtime(monkeypatch, gpu_runtime)
    (tmp_path / name).touch()
    with pytest.raises(DeviceError, match=message):
        sdk.Explainer(tmp_path / name, device)


def test_import_cupy_names_build_for_driver(fake_gpu, monkeypatch):
    def raise_driver_error():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(fake_gpu.cuda.runtime, "getDeviceCount", raise_driver_error)
    with pytest.raises(DeviceError, match=r"InsufficientDriver.*cupy-cuda12x"):
        gpu.import_cupy()
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r"needs CuPy.*cupy-cuda12x"):
        gpu.import_cupy()


def test_gpu_runtime_rejects_graph_quantized_for_cpu(fake_gpu, side_model, tmp_path):
    export.to_onnx(side_model, tmp_path / "side.onnx", precision="int8", hardware="cpu")
    with pytest.raises(ModelError, match=r"sidelight export .* --for gpu"):
        sdk.Explainer(tmp_path / "side.onnx")


def test_import_onnxruntime_rejects_conflicting_distributions(monkeypatch):
    monkeypatch.setattr(onnx_session, "is_installed", lambda name: True)
    with pytest.raises(DeviceError, match="both installed"):
        import_onnxruntime.__wrapped__()


class FakeCudaSession:
    """A CPU session behind the CUDA provider's interface. It reads bound memory at once, as another stream may."""

    def __init__(self, session):
        self._session = session
        self.get_inputs = session.get_inputs
        self.get_outputs = session.get_outputs

    def get_providers(self):
        return ["CUDAExecutionProvider", "CPUExecutionProvider"]

    def io_binding(self):
        cpu_binding = self._session.io_binding()

        def bind_input(name, device, device_index, dtype, shape, address):
            assert device == "cuda"
            cpu_binding.bind_input(name, "cpu", device_index, dtype, shape, address)

        return SimpleNamespace(
            cpu_binding=cpu_binding,
            bind_input=bind_input,
            bind_output=cpu_binding.bind_output,
            copy_outputs_to_cpu=cpu_binding.copy_outputs_to_cpu,
        )

    def run_with_iobinding(self, binding):
        self._session.run_with_iobinding(binding.cpu_binding)


@pytest.fixture
def onnx_runtime_gpu(fake_gpu, monkeypatch):
    machine.set_gpu_runtime(monkeypatch, "onnxruntime-cuda")
    monkeypatch.setattr(import_onnxruntime(), "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(import_onnxruntime(), "preload_dlls", lambda: None)


def test_cuda_runtime_rejects_fallback_to_cpu(onnx_runtime_gpu, side_file, monkeypatch):
    monkeypatch.setattr(onnx_cuda, "create_session", lambda path, *_: create_cpu_session(path))
    with pytest.raises(DeviceError, match="built for this driver's CUDA 12"):
        sdk.Explainer(side_file)


def test_cuda_runtime_binds_device_buffers(onnx_runtime_gpu, fake_gpu, side_file, explainer, sample_image, monkeypatch):
    monkeypatch.setattr(onnx_cuda, "create_session", lambda path, *_: FakeCudaSession(create_cpu_session(path)))
    gpu_explainer = sdk.Explainer(side_file)
    boxes = [(left, 0, 100 + left, 90) for left in range(35)]
    assert gpu_explainer.runtime == "onnxruntime-cuda"
    expected = [explanation.logits for explanation in explainer.explain_regions(sample_image, boxes)]
    actual = [explanation.logits for explanation in gpu_explainer.explain_regions(sample_image, boxes)]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    np.testing.assert_allclose(
        gpu_explainer.explain_regions(fake_gpu.asarray(sample_image), boxes[:1])[0].logits, expected[0], atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "device", "runtime", "error_type", "message"),
    [
        ("a.onnx", "auto", "tvm", InvalidArgumentError, "one of tensorrt, .*got 'tvm'"),
        ("a.onnx", "cpu", "tensorrt", InvalidArgumentError, 'conflicts with `device="cpu"`'),
        ("a.onnx", "cuda:0", "onnxruntime-cpu", InvalidArgumentError, 'conflicts with `device="cuda:0"`'),
        ("a.engine", "auto", "onnxruntime-cpu", InvalidArgumentError, "is a TensorRT engine"),
        ("a.onnx", "auto", "onnxruntime-cuda", DeviceError, r"needs onnxruntime-gpu.*\[gpu\] extra"),
        ("a.onnx", "cuda:1", "tensorrt", DeviceError, "last GPU is cuda:0"),
    ],
)
def test_load_model_rejects_unusable_runtime(fake_gpu, tmp_path, name, device, runtime, error_type, message):
    (tmp_path / name).touch()
    with pytest.raises(error_type, match=message):
        load_model(tmp_path / name, device, runtime=runtime)


def test_load_model_prefers_named_runtime_to_fastest(fake_gpu, side_file):
    assert load_model(side_file, runtime="onnxruntime-cpu").name == "onnxruntime-cpu"


def test_load_model_uses_new_table_row(monkeypatch, tmp_path):
    spec = replace(RUNTIMES["onnxruntime-cpu"], name="custom", module="custom_runtime")
    monkeypatch.setitem(RUNTIMES, "custom", spec)
    monkeypatch.setitem(sys.modules, "custom_runtime", SimpleNamespace(load_runtime=lambda *arguments: arguments))
    path = tmp_path / "a.onnx"
    path.touch()
    assert load_model(path, threads=3, runtime="custom") == (path, 0, 3)


@pytest.mark.parametrize(
    ("gpu_runtime", "expected"),
    [(None, ("int8", "fp16", "fp32")), ("tensorrt", ("int8", "fp16", "fp32")), ("onnxruntime-cuda", ("fp16", "fp32"))],
)
def test_list_precisions_by_speed_follows_installed_runtime(monkeypatch, gpu_runtime, expected):
    machine.set_gpu_runtime(monkeypatch, gpu_runtime)
    assert list_precisions_by_speed("gpu") == expected
    assert list_precisions_by_speed("cpu") == ("int8", "fp32")


@pytest.fixture(params=[*RUNTIMES, "pytorch-cpu"])
def runtime(request, onnx_runtime_gpu, classifier, classifier_file, tmp_path, monkeypatch):
    """Each runtime, loaded with the same classifier."""
    if request.param == "pytorch-cpu":
        return TorchRuntime(classifier, "cpu")
    path = classifier_file
    if request.param == "tensorrt":
        path = tmp_path / "model.engine"
        path.write_bytes(tensorrt.serialize_plan(classifier_file))
    monkeypatch.setattr(onnx_cuda, "create_session", lambda path, *_: FakeCudaSession(create_cpu_session(path)))
    return load_model(path, runtime=request.param)


def test_runtime_rejects_calls_after_close(runtime):
    feeds = {"image": np.zeros((1, *runtime.input_shapes["image"][1:]), np.uint8)}
    with runtime as entered:
        assert entered.run(feeds, ["logits"])[0].shape == (1, 5)
    runtime.close()  # a second close has no effect
    with pytest.raises(ModelError, match=f"{runtime.name} runtime is closed"):
        runtime.run(feeds, ["logits"])
    with pytest.raises(ModelError, match="is closed"):
        runtime.reserve(2)
