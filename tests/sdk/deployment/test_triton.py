"""`sidelight package`, checked against Triton's protobuf schema and the graph's declared tensors."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from onnx import TensorProto, helper
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import np_to_triton_dtype

import sdk
from sdk.cli import main
from sdk.models.card import encode_card
from tests.fakes.tensorrt import serialize_plan

RELEASED_MODEL = Path(__file__).parents[2] / "released/2/side.onnx"


def read_config(directory):
    return text_format.Parse((directory / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


def write_model(path, card):
    """Write a small graph with a batch axis on each output, one of which has no other axis."""
    words = encode_card(card)
    constants = {
        "words": words,
        "weights": np.ones((3, card.logit_count), np.float32),
        "zeros": np.zeros((3, 1), np.float32),
        "axes": np.array([1, 2]),
    }
    nodes = [
        helper.make_node("Cast", ["image"], ["pixels"], to=TensorProto.FLOAT),
        helper.make_node("ReduceSum", ["pixels", "axes"], ["sums"], keepdims=0),
        helper.make_node("MatMul", ["sums", "weights"], ["logits"]),
        helper.make_node("ReduceMax", ["logits"], ["maximum"], axes=[1], keepdims=0),
        helper.make_node("MatMul", ["sums", "zeros"], ["column"]),
        helper.make_node("Cast", ["column"], ["integers"], to=TensorProto.INT32),
        helper.make_node("Add", ["integers", "words"], ["card"]),
    ]
    inputs = [helper.make_tensor_value_info("image", TensorProto.UINT8, ["batch", *card.preprocessing.size, 3])]
    outputs = [
        helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", card.logit_count]),
        helper.make_tensor_value_info("maximum", TensorProto.FLOAT, ["batch"]),
        helper.make_tensor_value_info("card", TensorProto.INT32, ["batch", words.size]),
    ]
    initializers = [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "model", inputs, outputs, initializers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


def assert_config_matches_graph(config, path):
    graph = onnx.load(path).graph
    for tensors, values in [(config.input, graph.input), (config.output, graph.output)]:
        for tensor, value in zip(tensors, values, strict=True):
            tensor_type = value.type.tensor_type
            data_type = np_to_triton_dtype(helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
            batch_axis, *axes = tensor_type.shape.dim
            assert (tensor.name, model_config_pb2.DataType.Name(tensor.data_type)) == (value.name, f"TYPE_{data_type}")
            assert tensor.dims
            assert batch_axis.dim_param
            shape = tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
            assert list(shape) == [axis.dim_value for axis in axes]


@pytest.fixture
def card():
    return sdk.Explainer(RELEASED_MODEL, "cpu").card


@pytest.fixture
def model_path(card, tmp_path):
    return write_model(tmp_path / "small.onnx", replace(card, side=None, labels=("Straße", "two\nlines", "c")))


def test_package_writes_a_repository(model_path, tmp_path):
    repository = tmp_path / "models"
    assert main(["package", str(model_path), "--for", "triton", "-o", str(repository), "--max-batch", "16"]) == 0
    config = read_config(repository / "small")
    assert (config.name, config.platform, config.max_batch_size) == ("small", "onnxruntime_onnx", 16)
    assert config.HasField("dynamic_batching")
    assert_config_matches_graph(config, repository / "small/1/model.onnx")
    labels_path = repository / "small" / config.output[0].label_filename
    assert labels_path.read_text("utf-8") == "Straße\ntwo lines\nc\n"
    assert list(repository.iterdir()) == [repository / "small"]
    assert (repository / "small").stat().st_mode == repository.stat().st_mode


@pytest.mark.parametrize("fixture_name", ["side_file", "classifier_file"])
def test_package_describes_an_exported_model(fixture_name, request, tmp_path):
    path = request.getfixturevalue(fixture_name)
    assert_config_matches_graph(read_config(sdk.package_for_triton(path, tmp_path)), path)


def test_package_binary_cpu_int8_model(card, tmp_path):
    card = replace(card, side=None, labels=("no", "yes"), output="binary", precision="int8", hardware="cpu")
    config = read_config(sdk.package_for_triton(write_model(tmp_path / "binary.onnx", card), tmp_path / "models"))
    assert not config.output[0].label_filename
    assert config.instance_group[0].kind == model_config_pb2.ModelInstanceGroup.KIND_CPU


def test_package_engine_lists_its_profiles(model_path, fake_gpu, tmp_path):
    engine_path = tmp_path / "small.engine"
    engine_path.write_bytes(serialize_plan(model_path, profiles=[(1, 1), (1, 6)]))
    directory = sdk.package_for_triton(engine_path, tmp_path / "models")
    config = read_config(directory)
    assert (config.platform, config.max_batch_size) == ("tensorrt_plan", 6)
    assert config.instance_group[0].profile == ["0", "1"]
    assert (directory / "1/model.plan").read_bytes() == engine_path.read_bytes()
    assert_config_matches_graph(config, model_path)
    with pytest.raises(sdk.InvalidArgumentError, match="which is 6"):
        sdk.package_for_triton(engine_path, tmp_path / "other", max_batch_size=7)
    engine_path.write_bytes(serialize_plan(model_path, fixed_batch_size=4))
    with pytest.raises(sdk.ModelError, match="fixed batch size"):
        sdk.package_for_triton(engine_path, tmp_path / "other")


@pytest.mark.parametrize("suffix", [".onnx", ".engine"])
def test_package_rejects_a_model_with_no_batch_axis(suffix, fake_gpu, tmp_path):
    path = tmp_path / f"side{suffix}"
    path.write_bytes(RELEASED_MODEL.read_bytes() if suffix == ".onnx" else serialize_plan(RELEASED_MODEL))
    with pytest.raises(sdk.ModelError, match=r"'card'.*no batch axis.*Export the model again"):
        sdk.package_for_triton(path, tmp_path / "models")
    assert not (tmp_path / "models").exists()


def test_package_never_overwrites(model_path, tmp_path):
    directory = sdk.package_for_triton(model_path, tmp_path / "models")
    assert sdk.package_for_triton(model_path, tmp_path / "models") == directory
    (directory / "config.pbtxt").write_text("edited")
    with pytest.raises(sdk.OutputError, match="other contents"):
        sdk.package_for_triton(model_path, tmp_path / "models")
    sdk.package_for_triton(shutil.copy(model_path, tmp_path / "second.onnx"), tmp_path / "models")
    assert (directory / "config.pbtxt").read_text() == "edited"


@pytest.mark.parametrize("name", ["", "..", "../outside", 'a"b'])
def test_package_rejects_an_invalid_name(name, model_path, tmp_path):
    with pytest.raises(sdk.InvalidArgumentError, match="name"):
        sdk.package_for_triton(model_path, tmp_path / "models", name=name)
