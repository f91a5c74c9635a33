import numpy as np
import onnx.reference
import pytest
import torch
from torch import nn

from export import toy_vehicles
from export.graph.builder import GraphBuilder
from export.graph.image_input import add_image_input
from export.graph.tracing import trace_network
from export.quantization import int8
from export.quantization.equalization import equalize_channels
from export.quantization.fp16 import convert_to_fp16
from export.quantization.int8 import convert_to_int8
from export.quantization.ranges import generate_calibration_feeds, measure_ranges
from export.quantization.synthetic_images import generate_synthetic_images
from sdk.models.classifier import Normalisation
from sdk.runtimes.onnxruntime.session import create_cpu_session
from tests.networks import SIZE, build_small_backbone

IMAGES = np.stack([toy_vehicles.draw(*scene).image.resize(SIZE[::-1]) for scene in toy_vehicles.generate_scenes(2, 0)])


def trace_features(network):
    return trace_network(network, lambda maps: maps, SIZE, Normalisation())


def run_model(model):
    return create_cpu_session(model.SerializeToString()).run(None, {"image": IMAGES})[0]


def compute_relative_error(model, reference):
    return np.linalg.norm(run_model(model) - run_model(reference)) / np.linalg.norm(run_model(reference))


@pytest.fixture(scope="module")
def imbalanced_model():
    """Four channels inside the residual block are forty times too large, and their consumer compensates."""
    network = build_small_backbone()
    first, _, second = network[3].branch
    with torch.no_grad():
        first.weight[:4] *= 40
        first.bias[:4] *= 40
        second.weight[:, :4] /= 40
    return trace_features(network)


def test_equalize_channels_changes_weights_but_not_outputs(imbalanced_model):
    builder = GraphBuilder(imbalanced_model)
    convolution_inputs = [node.inputs[0] for node in builder.graph if node.op_type == "Conv"]
    equalize_channels(builder, measure_ranges(builder, convolution_inputs, generate_calibration_feeds(IMAGES)))
    assert builder.to_proto().SerializeToString() != imbalanced_model.SerializeToString()
    assert compute_relative_error(builder.to_proto(), imbalanced_model) < 1e-5


@pytest.mark.parametrize("hardware", ["cpu", "gpu"])
def test_convert_to_int8_has_less_error_with_equalization(imbalanced_model, monkeypatch, hardware):
    equalized_error = compute_relative_error(convert_to_int8(imbalanced_model, IMAGES, hardware), imbalanced_model)
    monkeypatch.setattr(int8, "equalize_channels", lambda *_: None)
    assert equalized_error < min(
        0.04, 0.7 * compute_relative_error(convert_to_int8(imbalanced_model, IMAGES, hardware), imbalanced_model)
    )


@pytest.mark.parametrize(("hardware", "max_level"), [("cpu", 64), ("gpu", 127)])
def test_convert_to_int8_narrows_weights_only_for_cpu(imbalanced_model, hardware, max_level):
    model = convert_to_int8(imbalanced_model, IMAGES, hardware)
    weights = [onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer]
    assert max(abs(weight).max() for weight in weights if weight.dtype == np.int8) == max_level
    assert compute_relative_error(model, imbalanced_model) < 0.04


@pytest.mark.parametrize(("kernel_size", "padding"), [(7, 3), (3, 1), (4, 1), (2, 0)])
def test_pack_pixels_preserves_outputs(monkeypatch, kernel_size, padding):
    reference = trace_features(
        nn.Sequential(nn.Conv2d(3, 16, kernel_size, 2, padding), nn.ReLU(), nn.Conv2d(16, 16, 1))
    )
    packed = convert_to_int8(reference, IMAGES, "cpu")
    monkeypatch.setattr(int8, "pack_pixels", lambda *_: None)
    unpacked = convert_to_int8(reference, IMAGES, "cpu")
    assert len(packed.graph.node) > len(unpacked.graph.node)
    assert np.array_equal(run_model(packed), run_model(unpacked))
    assert compute_relative_error(packed, reference) < 0.03


def test_convert_to_fp16_keeps_overflowing_nodes_in_fp32():
    network = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Conv2d(3, 3, 1), nn.LeakyReLU())))
    with torch.no_grad():
        network[2].weight *= 1e6
        network[4].weight /= 1e6
    reference = trace_features(network)
    model = convert_to_fp16(reference, generate_calibration_feeds(IMAGES))
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in model.graph.initializer}
    # ONNX's reference evaluator computes in real fp16, which ONNX Runtime on a CPU does not.
    actual = onnx.reference.ReferenceEvaluator(model).run(None, {"image": IMAGES[:1]})[0]
    np.testing.assert_allclose(actual, run_model(reference)[:1], atol=5e-3)


@pytest.mark.parametrize("hardware", ["cpu", "gpu"])
def test_convert_to_int8_preserves_tensors_read_in_subgraphs(hardware):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 18]>
        branching (float[N, 3, H, W] x) => (float[N, 2, H, W] y) <
            float[2, 3, 1, 1] first = {4, 4, 4, 1, -1, 1}, float[2, 2, 1, 1] second = {1, 1, 0, 2}, bool always = {1}
        > {
            hidden = Conv(x, first)
            mixed = Conv(hidden, second)
            selected = If(always) <
                then_branch = left () => (float[N, 2, H, W] rectified) { rectified = Relu(hidden) },
                else_branch = right () => (float[N, 2, H, W] doubled) { doubled = Add(hidden, hidden) }
            >
            y = Sub(mixed, selected)
        }"""
    )
    builder = GraphBuilder(model)
    add_image_input(builder, SIZE, Normalisation())
    reference = builder.to_proto()
    assert compute_relative_error(convert_to_int8(reference, IMAGES, hardware), reference) < 0.04


def test_generate_synthetic_images_is_deterministic_and_spans_pixel_range():
    images = generate_synthetic_images(SIZE, 4)
    assert (images.shape, images.dtype) == ((4, *SIZE, 3), np.uint8)
    assert (images.min(), images.max()) == (0, 255)
    assert np.array_equal(images, generate_synthetic_images(SIZE, 4))
