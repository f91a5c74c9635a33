"""Engines are checked against reference outputs. The fake TensorRT runs the real graph, with planted faults."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import export
import sdk
from sdk.runtimes.reference import REFERENCE_PREFIX, generate_input, read_reference
from sdk.runtimes.tensorrt import builder as engine_builder
from tests.fakes import tensorrt

RELEASED_FILE = Path(__file__).parents[2] / "released/1/side.onnx"


def repeat_first_row(name, values):
    return np.broadcast_to(values[:1], values.shape)


def scale_single_frames(name, values):
    return values * 1.1 if len(values) == 1 and name == "logits" else values


def corrupt_last_row(name, values):
    return np.concatenate([values[:-1], values[-1:] * 0]) if len(values) == 6 and name == "prototypes" else values


def flip_maps(name, values):
    return values[..., ::-1] if name in ("maps", "top_maps", "class_map") else values


def flip_top_maps(name, values):
    return values[..., ::-1] if name == "top_maps" else values


def return_nan(name, values):
    return values * np.nan if name == "logits" else values


@pytest.fixture
def install_fault(fake_gpu, tmp_path, monkeypatch):
    """Make builds give fake plans, and return a function that makes every engine's outputs pass through a fault."""
    monkeypatch.setenv("SIDELIGHT_CACHE", str(tmp_path / "cache"))
    for module in ("sdk.runtimes.tensorrt.builder", "sdk.deployment.engines"):
        monkeypatch.setattr(f"{module}.build_serialized_engine", lambda path, *_: tensorrt.serialize_plan(path))
    return lambda fault: monkeypatch.setattr(tensorrt, "transform_output", fault)


def test_generate_input_is_pinned_because_files_store_only_its_seed():
    arrays = [generate_input("image", (48, 64, 3), 1), generate_input("points", (2,), 2)]
    assert hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16] == "796845d5d8a7aa21"


def test_reference_is_small_and_keeps_the_file_valid(side_file):
    model = onnx.load(side_file)
    onnx.checker.check_model(model)
    assert [len(entry.value) < 16_000 for entry in model.metadata_props] == [True]
    assert read_reference(side_file).outputs.keys() == {"logits", "prototypes", "maps"}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_build_engine_accepts_a_correct_engine(install_fault, side_model, tmp_path, precision, caplog):
    export.to_onnx(side_model, tmp_path / "side.onnx", precision=precision, hardware="gpu")
    (tmp_path / "side.companion").unlink()
    assert sdk.build_engine(tmp_path / "side.onnx").exists()
    assert "no reference outputs" not in caplog.text
    install_fault(repeat_first_row)
    with pytest.raises(sdk.DeviceError, match="wrong results"):
        sdk.build_engine(tmp_path / "side.onnx")


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        (repeat_first_row, "logits has error .* at batch size 4"),
        (scale_single_frames, "logits has error .* at batch size 1"),
        (corrupt_last_row, "prototypes has error .* at batch size 6"),
        (flip_maps, "maps has error"),
        (flip_top_maps, "top_maps disagrees"),
        (return_nan, "logits has error nan"),
    ],
)
def test_build_engine_keeps_the_old_file_if_the_engine_is_wrong(
    install_fault, side_file, tmp_path, fault, expected_message
):
    (tmp_path / "side.engine").write_bytes(b"old")
    install_fault(fault)
    with pytest.raises(sdk.DeviceError, match=expected_message):
        sdk.build_engine(side_file, tmp_path / "side.engine")
    assert {path.name: path.read_bytes() for path in tmp_path.glob("side.*")} == {"side.engine": b"old"}


def test_cached_build_stores_no_wrong_engine(install_fault, classifier_file, tmp_path):
    install_fault(repeat_first_row)
    with pytest.raises(sdk.DeviceError, match="wrong results"):
        engine_builder.get_cached_engine(classifier_file, 0)
    assert not list(tmp_path.rglob("*.engine"))


def test_build_engine_warns_for_a_released_file(install_fault, tmp_path, caplog):
    assert sdk.build_engine(RELEASED_FILE, tmp_path / "old.engine").exists()
    assert "no reference outputs" in caplog.text


def test_build_engine_rejects_corrupt_reference_outputs(install_fault, side_file, tmp_path):
    path = Path(shutil.copy(side_file, tmp_path))
    path.write_bytes(path.read_bytes().replace(REFERENCE_PREFIX + b"e", REFERENCE_PREFIX + b"A"))
    with pytest.raises(sdk.ModelError, match=r"reference outputs .* corrupt"):
        sdk.build_engine(path)


@pytest.mark.parametrize(
    ("fault", "expected_violation"),
    [
        (repeat_first_row, "in batches, labels"),
        (scale_single_frames, "as single frames, score error"),
        (flip_maps, "map error"),
        (lambda name, values: values * 0 if name == "novelty" else values, "novelty error"),
        (lambda name, values: values * 0 + 3 if name == "status" else values, "unknown error"),
    ],
)
def test_verify_model_names_the_fault(
    install_fault, explainer, side_file, toy_images, tmp_path, fault, expected_violation
):
    for path in toy_images[::8]:
        shutil.copy(path, tmp_path / f"{path.parent.name}.png")
    deployed = sdk.Explainer(side_file)
    install_fault(fault)
    assert expected_violation in "; ".join(sdk.verify_model(deployed, explainer, tmp_path).violations)


def test_verify_model_compares_class_activation_maps(install_fault, classifier_file, toy_images):
    deployed = sdk.Explainer(classifier_file)
    assert sdk.verify_model(deployed, classifier_file, toy_images[0]).passed
    install_fault(flip_maps)
    assert "map error" in sdk.verify_model(deployed, classifier_file, toy_images[0]).violations[0]


def test_verify_model_checks_the_segmenter(explainer, segmenter, toy_images, monkeypatch):
    decoder = explainer.resolve_method(sdk.EEAC(segmenter=segmenter)).open_segmenter()._decoder
    run_decoder = decoder.run
    monkeypatch.setattr(
        decoder, "run", lambda feeds, names: [values[..., ::-1] for values in run_decoder(feeds, names)]
    )
    result = sdk.verify_model(explainer, explainer, toy_images[0], segmenter=segmenter)
    assert result.is_segmenter_checked
    assert [text.partition(" has ")[0] for text in result.violations] == ["in the segmenter's decoder, masks"]
