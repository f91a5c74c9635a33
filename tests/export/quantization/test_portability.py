from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import pytest

import export
import sdk
from export.graph.builder import GraphBuilder
from export.quantization import int8
from export.quantization.portability import convert_saturating_weights
from sdk.runtimes.onnxruntime import session
from tests.saturation import compute_max_pair_sum

RELEASED_DIRECTORY = Path(__file__).parents[2] / "released" / "2"


def test_to_onnx_writes_int8_weights_that_cannot_saturate(side_model, tmp_path):
    export.to_onnx(side_model, tmp_path / "side.onnx", precision="int8", hardware="cpu")
    assert 0 < compute_max_pair_sum(onnx.load(tmp_path / "side.onnx")) < 2**15


def test_to_onnx_makes_stored_8_bit_graph_portable(side_model, tmp_path, monkeypatch):
    monkeypatch.setattr(side_model, "graphs", {"fp32": side_model.graphs["fp32"]})
    monkeypatch.setattr(int8, "MAX_PORTABLE_WEIGHT", 127)  # As release 0.2.0 quantized on a CPU with VNNI.
    export.to_onnx(side_model, tmp_path / "first.onnx", precision="int8", hardware="cpu")
    side_model.save(tmp_path / "side.safetensors")
    assert compute_max_pair_sum(onnx.load_from_string(side_model.graphs["int8-cpu"])) >= 2**15
    export.to_onnx(tmp_path / "side.safetensors", tmp_path / "side.onnx", precision="int8", hardware="cpu")
    assert compute_max_pair_sum(onnx.load(tmp_path / "side.onnx")) < 2**15


@pytest.mark.parametrize("is_saturating", [False, True])
def test_convert_saturating_weights_preserves_released_model(tmp_path, monkeypatch, is_saturating):
    if is_saturating:
        monkeypatch.setattr(session, "has_saturating_int8", lambda: True)
    source = RELEASED_DIRECTORY / "side-int8.onnx"
    builder = GraphBuilder(onnx.load(source))
    assert convert_saturating_weights(builder)
    assert compute_max_pair_sum(builder.to_proto()) < 2**15
    onnx.save(builder.to_proto(), tmp_path / "side.onnx")
    image = RELEASED_DIRECTORY / "images" / "0.png"
    expected, actual = (sdk.Explainer(path, "cpu").explain(image).logits for path in (source, tmp_path / "side.onnx"))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = DequantizeLinear <axis = 0> (integers, scales)",
        "y = DequantizeLinear <axis = 0> (integers, scales, zeros)",
        "q = QuantizeLinear <axis = 0> (floats, scales, zeros) y = DequantizeLinear <axis = 0> (q, scales, zeros)",
    ],
)
def test_convert_saturating_weights_preserves_values(nodes):
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 19]> weights () => (float[2, 2] y) <
            int8[2, 2] integers = {{-128, 127, 0, 5}}, float[2, 2] floats = {{-99, 99, 0.3, 7}},
            float[2] scales = {{0.5, 2}}, int8[2] zeros = {{0, -3}}
        > {{ {nodes} }}"""
    )
    builder = GraphBuilder(model)
    assert convert_saturating_weights(builder) == 1
    converted = builder.to_proto()
    assert onnx.TensorProto.INT8 not in {tensor.data_type for tensor in converted.graph.initializer}
    expected, actual = (onnx.reference.ReferenceEvaluator(graph).run(None, {})[0] for graph in (model, converted))
    assert np.array_equal(actual, expected)
