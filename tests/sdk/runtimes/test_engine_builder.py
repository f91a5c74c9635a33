"""The engine builder on the real parser and builder of TensorRT-RTX, which needs no GPU."""

import ast
import re
import sys
import zipfile
from pathlib import Path

import onnx
import pytest
import timm

import export
import sdk.runtimes
from export.exporters import classifiers
from sdk.cli import main
from sdk.errors import ModelError
from sdk.runtimes.tensorrt import builder as engine_builder
from sdk.runtimes.tensorrt import library as tensorrt_library
from sdk.runtimes.tensorrt.builder import build_serialized_engine
from sdk.runtimes.tensorrt.library import get_logger
from tests.networks import write_small_sam_checkpoint

BINDINGS_DIRECTORY = Path(__file__).parents[3] / "build/tensorrt-bindings"  # `make test` downloads them
_LOGGERS = {}


@pytest.fixture
def builder(fake_gpu, monkeypatch):
    trt = pytest.importorskip("tensorrt_rtx")
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(tensorrt_library, "_MIN_VERSION", (1, 0))
    logger = _LOGGERS.setdefault("only", get_logger())  # the library retains its first logger
    monkeypatch.setattr(engine_builder, "get_logger", lambda: logger)
    monkeypatch.setattr(engine_builder, "create_api_object", lambda constructor: constructor(logger))


def assert_builds(path, max_batch_size=4):
    assert len(build_serialized_engine(path, 0, max_batch_size)) > 10_000


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_builder_accepts_side_model_at_each_precision(builder, side_model, tmp_path, precision):
    export.to_onnx(side_model, tmp_path / "model.onnx", precision=precision, hardware="gpu")
    assert_builds(tmp_path / "model.onnx")


# A build takes up to 20 s, so fp32 is covered once, by the SIDE model.
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("test_resnet", "int8"),
        ("test_vit", "fp16"),
        ("test_vit", "int8"),
        ("mobilenetv3_small_050", "int8"),
    ],
)
@pytest.mark.slow
def test_builder_accepts_classifier_at_reduced_precision(builder, toy_data, tmp_path, name, precision):
    module = sdk.Classifier(timm.create_model(name, num_classes=8))
    calibration = toy_data / "test" if precision == "int8" else None
    export.to_onnx(module, tmp_path / "model.onnx", precision=precision, hardware="gpu", calibration=calibration)
    assert_builds(tmp_path / "model.onnx")


def test_builder_accepts_class_map_in_loop_over_batch(builder, classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(classifiers, "has_dynamic_quantization", lambda _: True)  # forces the loop
    export.to_onnx(classifier, tmp_path / "model.onnx", hardware="gpu")
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert "class_map" in next(node for node in graph.node if node.op_type == "Loop").output
    assert_builds(tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sam2", "segment-anything"])
def test_builder_accepts_segmenter(builder, tmp_path, family):
    source = [] if family == "sam2" else [write_small_sam_checkpoint(tmp_path / "sam.pth")[0]]
    directory = export.export_sam(*source, folder=tmp_path, hardware="gpu")
    assert_builds(directory / "encoder.onnx")
    assert_builds(directory / "decoder.onnx")


def test_build_command_writes_plain_plan_and_companion(builder, side_file, tmp_path, monkeypatch):
    monkeypatch.setattr("sdk.deployment.engines.check_serialized_engine", lambda *_: None)  # running needs a GPU
    assert main(["build", str(side_file), "-o", str(tmp_path / "car.engine"), "--max-batch", "1"]) == 0
    assert (tmp_path / "car.engine").read_bytes()[:4] == build_serialized_engine(side_file, 0)[:4]
    assert (tmp_path / "car.companion").read_bytes() == side_file.with_suffix(".companion").read_bytes()


def test_builder_rejects_corrupt_graph_and_missing_card(builder, side_file, tmp_path):
    (tmp_path / "truncated.onnx").write_bytes(side_file.read_bytes()[:999])
    with pytest.raises(ModelError, match="cannot parse"):
        build_serialized_engine(tmp_path / "truncated.onnx", 0)
    model = onnx.load(side_file)
    del model.graph.output[-1]
    onnx.save(model, tmp_path / "no-card.onnx")
    with pytest.raises(ModelError, match="no card"):
        build_serialized_engine(tmp_path / "no-card.onnx", 0)


def list_used_tensorrt_attributes():
    """Return the attributes that the back end reads from variables that hold TensorRT objects."""
    variables = {"trt", "import_tensorrt()", "builder", "network", "parser", "config", "timing_cache"}
    variables |= {"runtime", "cuda_engine", "context", "strategy"}
    attributes = set()
    for name in ("library", "builder", "engine", "context"):
        source = (Path(sdk.runtimes.__file__).parent / "tensorrt" / f"{name}.py").read_text()
        source = re.sub(r"\b(self\._|self\.|engine\.)(context|cuda_engine)\b", r"\2", source)
        file_variables = variables | {"profile"} if name == "builder" else variables
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and ast.unparse(node).split(".")[0] in file_variables:
                attributes.add(node.attr)
    return attributes


@pytest.mark.parametrize("version", ["10.3", "10.16", "11"])
def test_tensorrt_bindings_define_every_used_attribute(version):
    wheels = list(BINDINGS_DIRECTORY.glob(f"*-{version}.*.whl"))
    if not wheels:
        pytest.skip(f"{BINDINGS_DIRECTORY} lacks TensorRT {version}")
    with zipfile.ZipFile(wheels[0]) as wheel:
        contents = b"".join(wheel.read(name) for name in wheel.namelist() if name.endswith((".so", ".py")))
    names = list_used_tensorrt_attributes()
    assert names >= {
        "execute_async_v3",
        "STRONGLY_TYPED",
        "set_timing_cache",
        "set_shape",
        "desc",
        "num_io_tensors",
        "nptype",
    }
    defined_names = {
        name for name in names if any(f"{name}{terminator}".encode() in contents for terminator in ("\0", "(", " ="))
    }
    assert names - defined_names == set()
