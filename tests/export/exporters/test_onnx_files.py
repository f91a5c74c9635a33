import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import torchvision
from onnx import parser
from onnxruntime import quantization
from PIL import Image
from torch import nn

import export
import sdk
from export.graph import serialization
from tests.networks import compute_torch_logits
from tests.saturation import compute_max_pair_sum

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch's TorchScript exporter, which wrote most users' files.

SIZE = (32, 32)
METADATA = {"resize": "stretch", "mean": [0.5], "std": [0.25], "output": "softmax"}
PIXELS = np.stack([np.random.default_rng(seed).integers(80 * seed + 90, size=(*SIZE, 3)) for seed in range(3)])
PIXELS = PIXELS.astype(np.uint8)
DYNAMIC_BATCH = {"dynamic_axes": {"x": {0: "batch"}}}


class Adapter(nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network = network
        self.function = function

    def forward(self, x):
        return self.function(self.network, x)


def build_network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)]
    return nn.Sequential(*layers).eval()


def write_source(module, directory, example=None, **options):
    example = torch.zeros(1, 3, *SIZE) if example is None else example
    torch.onnx.export(module.eval(), (example,), directory / "source.onnx", dynamo=False, input_names=["x"], **options)
    return directory / "source.onnx"


def export_source(path, precision=None, hardware="cpu", calibration=None, **fields):
    output_path = path.with_name("model.onnx")
    classifier = sdk.Classifier(path, **METADATA | fields)
    export.to_onnx(classifier, output_path, precision=precision, hardware=hardware, calibration=calibration)
    return output_path


def run_plain_session(path, pixels=PIXELS):
    return onnxruntime.InferenceSession(path).run(["logits"], {"image": pixels})[0]


def assert_matches_network(path, network=None, tolerance=1e-4):
    expected = compute_torch_logits(network or build_network(), PIXELS)
    np.testing.assert_allclose(run_plain_session(path), expected, atol=tolerance)
    np.testing.assert_allclose(run_plain_session(path, PIXELS[:1]), expected[:1], atol=tolerance)


def has_loop(path):
    return any(node.op_type == "Loop" for node in onnx.load(path).graph.node)


@pytest.mark.parametrize(
    ("dtype", "has_float32_input"),
    [(torch.float16, False), (torch.float16, True), (torch.bfloat16, False), (torch.float64, False)],
)
def test_to_onnx_converts_other_float_types_to_fp32(tmp_path, dtype, has_float32_input):
    module = Adapter(build_network().to(dtype), lambda network, x: network(x.to(dtype)).softmax(1).to(x.dtype))
    example = torch.zeros(1, 3, *SIZE, dtype=torch.float32 if has_float32_input else dtype)
    path = export_source(write_source(module, tmp_path, example), output=None)
    assert sdk.Explainer(path, "cpu").card.precision == "fp32"
    assert_matches_network(path, build_network().to(dtype).float())


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self):
        images = ((PIXELS / 255 - 0.5) / 0.25).astype(np.float32).transpose(0, 3, 1, 2)
        self.feeds = ({"x": image[None]} for image in images)

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_to_onnx_keeps_quantized_source_and_makes_it_portable(tmp_path, form):
    float_path = write_source(build_network(), tmp_path, **DYNAMIC_BATCH)
    source = tmp_path / "int8.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(float_path, source, op_types_to_quantize=["MatMul", "Gemm"])
    else:
        activation_type = quantization.QuantType.QInt8 if form == "QDQ" else quantization.QuantType.QUInt8
        options = {"per_channel": True, "activation_type": activation_type}
        quantization.quantize_static(float_path, source, CalibrationReader(), quantization.QuantFormat[form], **options)
    path = export_source(source)

    assert sdk.Explainer(path, "cpu").card.precision == "int8"
    assert compute_max_pair_sum(onnx.load(source)) >= 2**15 > compute_max_pair_sum(onnx.load(path))
    assert_matches_network(path, tolerance=0.02)
    single_logits = np.concatenate([run_plain_session(path, image[None]) for image in PIXELS])
    np.testing.assert_allclose(run_plain_session(path), single_logits, atol=1e-6)
    with pytest.raises(sdk.InvalidArgumentError, match="quantized already"):
        export_source(source, precision="fp32")
    if form != "QDQ":
        with pytest.raises(sdk.InvalidArgumentError, match="only on a CPU"):
            export_source(source, hardware="gpu")


@pytest.mark.parametrize("batch_size", [1, 2])
def test_to_onnx_rewrites_fixed_batch_of_vision_transformer(tmp_path, batch_size):
    network = timm.create_model("test_vit", img_size=32, num_classes=4, depth=1).eval()
    path = export_source(write_source(network, tmp_path, torch.zeros(batch_size, 3, *SIZE)))
    assert not has_loop(path)
    assert_matches_network(path, network)


def run_with_folded_batch(network, x):
    """Merge the batch axis with another, as window attention does."""
    return network(x.reshape(int(x.shape[0]) * 3, *SIZE).relu().reshape(-1, 3, *SIZE))


@pytest.mark.parametrize(("batch_size", "precision"), [(1, "fp32"), (2, "fp32"), (1, "fp16"), (1, "int8")])
def test_to_onnx_loops_over_batch_that_cannot_be_rewritten(tmp_path, toy_data, batch_size, precision):
    module = Adapter(build_network(), run_with_folded_batch)
    source = write_source(module, tmp_path, torch.zeros(batch_size, 3, *SIZE))
    path = export_source(source, precision, calibration=toy_data / "test" if precision == "int8" else None)
    assert has_loop(path)
    onnx.checker.check_model(path, full_check=True)
    assert_matches_network(path, module, tolerance=1e-4 if precision == "fp32" else 0.03)


def test_to_onnx_writes_external_weights_of_large_model(tmp_path, monkeypatch):
    source = write_source(build_network(), tmp_path)
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="source.data")
    monkeypatch.setattr(serialization, "_MAX_EMBEDDED_BYTES", 2000)
    path = export_source(source)
    with pytest.raises(sdk.InvalidArgumentError, match="over 2 GB"):
        export_source(source, precision="fp16")
    (tmp_path / "source.data").unlink()

    (weights_path,) = tmp_path.glob("model-*.weights")
    assert weights_path.stat().st_size == build_network()[0].weight.nbytes
    assert_matches_network(path)
    with pytest.raises(sdk.ModelError, match="weights in another file") as error:
        export_source(source)
    assert "corrupt" not in str(error.value)


def test_to_onnx_selects_among_several_outputs(tmp_path):
    module = Adapter(build_network(), lambda network, x: (network[:-1](x), network(x), network(x).argmax(1)))
    source = write_source(module, tmp_path, output_names=["embedding", "scores", "index"])
    for fields in ({"output_name": "scores"}, {"output_name": 1}, {"output_name": "1"}, {"labels": list("abcd")}):
        assert_matches_network(export_source(source, **fields))
    with pytest.raises(sdk.InvalidArgumentError, match=r"'embedding' \[1, 16\].*`output_name=`"):
        export_source(source)
    for name in ("missing", "index"):
        with pytest.raises(sdk.InvalidArgumentError, match="is not an output"):
            export_source(source, output_name=name)


def test_to_onnx_accepts_logits_beside_their_softmax(tmp_path):
    module = Adapter(build_network(), lambda network, x: (logits := network(x), logits.softmax(1), network[0](x)))
    assert_matches_network(export_source(write_source(module, tmp_path), output=None))


def write_metadata(path, metadata):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def test_to_onnx_reads_ultralytics_metadata(tmp_path, sample_image):
    network = nn.Sequential(build_network(), nn.Softmax(1))
    source = write_source(network, tmp_path, dynamic_axes={"x": {0: "batch", 2: "height", 3: "width"}})
    names = "{1: \"b's\", 0: 'a', 2: 'c', 3: 'd'}"
    metadata = {"author": "Ultralytics", "task": "classify", "imgsz": "[32, 32]", "names": names}
    card = export.to_onnx(write_metadata(source, metadata), tmp_path / "model.onnx", hardware="cpu")
    transforms = torchvision.transforms
    transform = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(32), transforms.ToTensor()])
    expected = network(transform(Image.fromarray(sample_image))[None])[0].detach()
    assert card.labels == ("a", "b's", "c", "d")
    scores = next(sdk.Explainer(tmp_path / "model.onnx", "cpu").predict_scores([sample_image]))
    np.testing.assert_allclose(scores, expected, atol=5e-4)
    with pytest.raises(sdk.ModelError, match="'detect', not a classifier"):
        export_source(write_metadata(source, metadata | {"task": "detect"}))


def test_to_onnx_neither_runs_metadata_nor_guesses_from_it(tmp_path):
    names = f"open({str(tmp_path / 'created')!r}, 'w')"
    source = write_metadata(write_source(build_network(), tmp_path), {"stride": "32", "names": names})
    assert sdk.Explainer(export_source(source), "cpu").card.labels == ("0", "1", "2", "3")
    assert not (tmp_path / "created").exists()
    with pytest.raises(sdk.InvalidArgumentError, match="never guessed"):
        export.to_onnx(source, tmp_path / "model.onnx")


@pytest.mark.parametrize(
    "convert", [lambda x: x.permute(0, 3, 1, 2).float(), lambda x: x.int().permute(0, 3, 1, 2).float()]
)
def test_to_onnx_feeds_raw_pixels_to_uint8_input(tmp_path, convert):
    module = Adapter(build_network(), lambda network, x: network((convert(x) / 255 - 0.5) / 0.25))
    source = write_source(module, tmp_path, torch.from_numpy(PIXELS[:1]))
    assert_matches_network(export_source(source, mean=None, std=None))
    with pytest.raises(sdk.InvalidArgumentError, match="Omit `mean=`"):
        export_source(source)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["NCHW", "NHWC"])
def test_to_onnx_probes_undeclared_layout(tmp_path, axes):
    module = Adapter(build_network(), lambda network, x: network(x.permute(axes)))
    example = torch.zeros(1, 3, *SIZE).permute(*np.argsort(axes))
    source = write_source(module, tmp_path, example, dynamic_axes={"x": dict(enumerate("abcd"))})
    assert_matches_network(export_source(source, size=SIZE))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[N, 3, 32, 32] x) => (float[N, 3] y) { y = vendor.Secret(x) }", "cannot load the graph"),
        ("(float[N, 3, 32, 32] x) => (float[N, 3, 32, 32] y) { y = Relu(x) }", "not a classifier"),
        ("(float[N, 4, 32, 32] x) => (float[N, 4, 1, 1] y) { y = GlobalAveragePool(x) }", "1 or 3 channels"),
        ("(float[N, A, B, C] x) => (float[N, D] y) { y = Flatten(x) }", "both channels-first and channels-last"),
        ("(int64[N, 8] x) => (int64[N, 8] y) { y = Abs(x) }", "must have one input"),
    ],
)
def test_to_onnx_names_cause_of_rejecting_valid_file(tmp_path, graph, message):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 18, "vendor": 1]> source {graph}')
    onnx.save(model, tmp_path / "source.onnx")
    with pytest.raises(sdk.ModelError, match=message) as error:
        export_source(tmp_path / "source.onnx", size=SIZE)
    assert "corrupt" not in str(error.value)


@pytest.mark.parametrize("length", [0, 500])
def test_to_onnx_reports_truncated_file_as_corrupt(tmp_path, length):
    source = write_source(build_network(), tmp_path)
    source.write_bytes(source.read_bytes()[:length])
    with pytest.raises(sdk.ModelError, match="corrupt"):
        export_source(source)
