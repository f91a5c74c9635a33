import logging
import os

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import export
import sdk
from export.quantization.precision import CalibrationSamples
from sdk.errors import ModelError, SidelightError
from sdk.evaluation.agreement import TOLERANCES, compare_predictions, generate_predictions
from sdk.preprocessing.inputs import preprocess_image
from tests.networks import build_small_backbone


@pytest.mark.parametrize("batch_size", [1, 2, 7])
def test_side_graph_matches_pytorch_outputs(side_model, side_file, toy_images, batch_size):
    onnx.checker.check_model(side_file, full_check=True)
    pixels = np.stack(
        [preprocess_image(path, side_model.build_card().preprocessing) for path in toy_images[::6][:batch_size]]
    )
    session = onnxruntime.InferenceSession(side_file, providers=["CPUExecutionProvider"])
    expected = side_model(torch.from_numpy(pixels))
    assert expected.keys() == {"logits", "prototypes", "maps", "novelty"}
    for name, values in zip(expected, session.run(list(expected), {"image": pixels}), strict=True):
        np.testing.assert_allclose(values, expected[name], atol=2e-4, err_msg=name)
    assert {len(values) for values in session.run(None, {"image": pixels})} == {batch_size}


def test_side_graph_gives_the_whole_explanation_of_the_top_class(side_file, explainer, toy_images):
    session = onnxruntime.InferenceSession(side_file, providers=["CPUExecutionProvider"])
    names = ["top_classes", "top_scores", "top_prototypes", "top_contributions", "top_boxes"]
    for path in toy_images[::5]:
        feeds = {"image": preprocess_image(path, explainer.card.preprocessing)[None]}
        class_index, score, prototypes, contributions, boxes = (values[0, 0] for values in session.run(names, feeds))
        expected = explainer.explain(path, target=class_index)
        assert (expected.predicted, expected.score) == (expected.label, pytest.approx(score, abs=1e-6))
        assert np.count_nonzero(contributions) == len(expected.evidence)
        for item in expected.evidence:
            slot = prototypes.tolist().index(item.prototype)
            assert (contributions[slot], *(96 * boxes[slot])) == pytest.approx((item.contribution, *item.box), abs=1e-4)
        is_activated_once = len(expected.activated) == 1
        assert expected.status == "unknown" or is_activated_once == (expected.status == "decided")


@pytest.mark.parametrize(("precision", "hardware"), [("int8", "cpu"), ("int8", "gpu"), ("fp16", "gpu")])
def test_to_onnx_preserves_explanations_at_each_precision(
    side_model, explainer, toy_images, tmp_path, precision, hardware
):
    card = export.to_onnx(side_model, tmp_path / "converted.onnx", precision=precision, hardware=hardware)
    onnx.checker.check_model(tmp_path / "converted.onnx", full_check=True)
    converted = sdk.Explainer(tmp_path / "converted.onnx", "cpu")
    assert (converted.card, card.precision, card.fingerprint) == (card, precision, explainer.card.fingerprint)
    agreement = compare_predictions(
        zip(*(generate_predictions(model, toy_images) for model in (converted, explainer)), strict=True)
    )
    assert agreement.list_violations(TOLERANCES[precision]) == []
    assert agreement.contribution_error > 0


def test_to_onnx_defaults_to_fastest_passing_precision(side_model, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "sidelight")
    assert export.to_onnx(side_model, tmp_path / "a.onnx", hardware="gpu").precision == "int8"
    # Calibrated on a uniform gray image, int8 clips every informative activation.
    uninformative_samples = CalibrationSamples(
        [np.zeros((9, 9, 3), np.uint8) + 115], side_model.samples.held_out, side_model.samples.truth
    )
    monkeypatch.setattr(side_model, "samples", uninformative_samples)
    monkeypatch.setattr(side_model, "graphs", {"fp32": side_model.graphs["fp32"]})
    monkeypatch.setattr(side_model.metadata, "checked", {})
    assert export.to_onnx(side_model, tmp_path / "b.onnx", hardware="gpu").precision == "fp16"
    assert "Chose fp16 for the GPU: int8 fails the check" in caplog.text


def test_checkpoint_exports_and_runs_like_original_model(side_model, explainer, sample_image, tmp_path):
    side_model.save(tmp_path / "side.safetensors")
    export.to_onnx(tmp_path / "side.safetensors", tmp_path / "reexported.onnx", precision="fp32", hardware="cpu")
    reexported = sdk.Explainer(tmp_path / "reexported.onnx", "cpu")
    assert reexported.explain(sample_image).to_dict() == explainer.explain(sample_image).to_dict()
    assert reexported.gallery[1] == explainer.gallery[1]

    loaded = export.load(tmp_path / "side.safetensors")
    pixels = torch.tensor(sample_image[None, :64, :80])
    with pytest.raises(ModelError, match="attach"):
        loaded(pixels)
    with pytest.raises(ModelError, match="has the grid"):
        loaded.attach(build_small_backbone()[:2])
    modified_backbone = build_small_backbone()
    next(modified_backbone.parameters()).data += 1
    with pytest.raises(ModelError, match="not those"):
        loaded.attach(modified_backbone)
    loaded.attach(build_small_backbone())
    assert torch.equal(loaded(pixels)["logits"], side_model(pixels)["logits"])


def test_load_rejects_truncated_checkpoint(side_model, tmp_path):
    (tmp_path / "truncated.safetensors").write_bytes(side_model.serialize_checkpoint()[:5000])
    with pytest.raises(ModelError, match="corrupt"):
        export.load(tmp_path / "truncated.safetensors")


def test_to_onnx_keeps_existing_files_on_write_failure(side_model, tmp_path, monkeypatch):
    old_files = {"side.onnx": b"model", "side.companion": b"gallery"}
    for name, content in old_files.items():
        (tmp_path / name).write_bytes(content)
    synced_descriptors = []

    def fail_second_fsync(descriptor):
        synced_descriptors.append(descriptor)
        if len(synced_descriptors) == 2:
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail_second_fsync)
    with pytest.raises(OSError, match="No space"):
        export.to_onnx(side_model, tmp_path / "side.onnx", precision="fp32")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == old_files


def test_to_onnx_rejects_int8_without_calibration(classifier, tmp_path):
    with pytest.raises(SidelightError, match="calibration="):
        export.to_onnx(classifier, tmp_path / "a.onnx", precision="int8")


def test_exported_files_contain_no_local_paths(side_model, side_file, classifier_file, segmenter):
    files = [side_file, classifier_file, *segmenter.iterdir()]
    assert not any(
        b"site-packages" in data for data in (side_model.serialize_checkpoint(), *(path.read_bytes() for path in files))
    )
