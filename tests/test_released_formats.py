"""`released/1` and `released/2` hold files that releases 0.1.0 and 0.2.0 wrote, from toy vehicles.

They are never rewritten. Literal values are those that the release itself reported.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import export
import sdk
from export import toy_vehicles

RELEASE_1 = Path(__file__).parent / "released/1"
RELEASE_2 = Path(__file__).parent / "released/2"
RUNS = {"0.1.0": (RELEASE_1, "day.jsonl", "photos"), "0.2.0": (RELEASE_2, "run.jsonl", "images")}
SIDE_FINGERPRINT = "101be1199934bee1cb3947127f8ce159"
SOURCE_KEYS = ("path", "crc32")

for_each_release = pytest.mark.parametrize(("release", "run_name", "images_name"), RUNS.values(), ids=RUNS.keys())


def read_successful_records(path):
    return [record for record in sdk.read_rows(path) if "error" not in record]


def assert_same_explanations(explainer, records, image_directory):
    explanations = []
    for record in records:
        actual = explainer.explain(image_directory / record["path"])
        assert (actual.status, actual.novelty) == (record["status"], None)
        assert (actual.fingerprint, actual.activated) == (record["fingerprint"], record["activated"])
        for item, expected in zip(actual.evidence, record["evidence"], strict=True):
            assert (item.prototype, item.name) == (expected["prototype"], expected.get("name"))
            assert (item.counter_box and list(item.counter_box)) == expected["counter_box"]
            assert item.contribution == pytest.approx(expected["contribution"], abs=1e-4)
            assert len(actual.gallery[item.prototype]) == 4
        explanations.append(actual)
    return explanations


@for_each_release
def test_model_file_gives_the_stored_explanations(release, run_name, images_name):
    explainer = sdk.Explainer(release / "side.onnx", "cpu")
    records = read_successful_records(release / run_name)
    explanations = assert_same_explanations(explainer, records, release / images_name)
    for actual, record in zip(explanations, records, strict=True):
        assert actual.to_dict().keys() == record.keys() - set(SOURCE_KEYS)
        assert [list(item.box) for item in actual.evidence] == [item["box"] for item in record["evidence"]]
        with pytest.raises(sdk.ModelError, match="Export its checkpoint again"):
            actual.evidence[0].heatmap()


@for_each_release
def test_resaved_checkpoint_exports_the_same_model_with_exact_maps(release, run_name, images_name, tmp_path):
    model = export.load(release / "side.safetensors")
    model.save(tmp_path / "resaved.safetensors")
    export.to_onnx(tmp_path / "resaved.safetensors", tmp_path / "side.onnx", hardware="cpu")
    explainer = sdk.Explainer(tmp_path / "side.onnx", "cpu")
    records = read_successful_records(release / run_name)
    for actual in assert_same_explanations(explainer, records, release / images_name):
        assert actual.heatmap().sum() == pytest.approx(actual.logit - actual.bias, abs=1e-3)
        for item in actual.evidence:
            assert item.heatmap().sum() == pytest.approx(item.contribution, abs=1e-3)
            rows, columns = np.nonzero(item.mask)
            assert item.box == pytest.approx((columns.min(), rows.min(), columns.max() + 1, rows.max() + 1), abs=1)


def test_card_fields_have_the_stored_values():
    card = sdk.Explainer(RELEASE_2 / "side.onnx", "cpu").card
    assert card.fingerprint == SIDE_FINGERPRINT
    assert card.labels == ("forest crawler", "gravel truck", "tanker")
    assert (card.preprocessing.size, card.side.grid, card.side.offset) == ((48, 56), (6, 7), (-0.45, -0.42))
    assert (card.side.threshold, card.side.margin) == (0.37589978931084767, 0.06628315353393555)
    assert card.side.names == {0: "watermark", 7: "driver's café"}
    assert card.side.sheet[0] == ((1, 3.960731267929077), (2, 1.7735965251922607), (3, 2.4039905071258545))


def test_checkpoint_fields_have_the_stored_values():
    model = export.load(RELEASE_2 / "side.safetensors")
    metadata, recipe, report = model.metadata, model.metadata.recipe, model.metadata.report
    assert model.build_card().fingerprint == SIDE_FINGERPRINT
    assert metadata.backbone_fingerprint == "33f856d75a1eab0a0ab2cd0083214dd8"
    assert metadata.backbone.normalisation == sdk.Normalisation((0.4, 0.5, 0.6), (0.2, 0.25, 0.3), bgr=True)
    assert (recipe.seed, recipe.prototypes, recipe.budget, recipe.steps) == (3, 5, 5, 300)
    assert (recipe.rate, recipe.sheet_rate, recipe.dropout) == (0.05, 2.0, 0.2)
    assert (recipe.ocla_weight, recipe.softmax_weight, recipe.negative_weight) == (0.5, 1.5, 0.25)
    assert (recipe.context, recipe.centring, recipe.bias) == (8.0, 0.8, -3.5)
    assert (report.training_images, report.validation_images, len(report.unreadable)) == (90, 75, 1)
    assert (report.accuracy, report.dense_average, report.dense_maximum) == (0.72, 0.64, 0.76)
    assert (metadata.thresholds.precision, metadata.switched_off, metadata.asked) == (0.5, (0,), ("fp32", "cpu"))
    assert metadata.checked["cpu"].accuracy == 0.7066666666666667
    assert (model.training_set.values.shape, model.held_out.values.shape) == ((90, 12), (75, 12))


def test_int8_model_gives_the_stored_logits_and_is_rejected_for_a_gpu(fake_gpu):
    explainer = sdk.Explainer(RELEASE_2 / "side-int8.onnx", "cpu")
    assert (explainer.card.fingerprint, explainer.card.precision) == (SIDE_FINGERPRINT, "int8")
    for record in read_successful_records(RELEASE_2 / "run-int8.jsonl"):
        actual = explainer.explain(RELEASE_2 / "images" / record["path"], target=record["label"])
        assert actual.logit == pytest.approx(record["logit"], abs=0.05)
    with pytest.raises(sdk.ModelError, match="int8 for a CPU"):
        sdk.Explainer(RELEASE_2 / "side-int8.onnx", "cuda:0")


def test_classifier_gives_the_stored_shapley_values_and_reads_its_companion():
    explainer = sdk.Explainer(RELEASE_2 / "classifier.onnx", "cpu")
    expected = sdk.load(RELEASE_2 / "eeac.json")
    image, masks = RELEASE_2 / "images/0.png", np.indices((48, 64))[1] // 16
    actual = explainer.explain(image, sdk.EEAC(fill="mean", seed=2), masks=masks)
    assert actual.fingerprint == "0862266b62ac8c75c315544690265dd6"
    assert actual.settings == expected.settings
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-5)
    from_last_layer = explainer.explain(image, sdk.EEAC(fill="mean", surrogate="linear"), masks=masks)
    np.testing.assert_allclose(from_last_layer.values, expected.values, atol=0.05)


def test_version_1_checkpoint_is_repaired_from_its_images():
    model = export.load(RELEASE_1 / "side.safetensors")
    prototype = model.build_card().side.sheet[0][0][0]
    with pytest.raises(sdk.SidelightError, match="data"):
        export.repair(model, [prototype])
    scenes = [(label, seed) for label, seed in toy_vehicles.generate_scenes(10, 0) if label in model.metadata.labels]
    dataset = [(toy_vehicles.draw(label, seed, 48).image, label) for label, seed in scenes]
    assert not export.repair(model, [prototype], data=dataset).head.sheet[:, prototype].any()


@for_each_release
def test_saved_explanations_load_unchanged_and_render(release, run_name, images_name, tmp_path):
    documents = [json.loads(path.read_text()) for path in release.glob("*.json")]
    for record in [*read_successful_records(release / run_name), *documents]:
        explanation = sdk.load(record, release / images_name / record.get("path", "0.png"), release / "side.onnx")
        expected = {key: value for key, value in record.items() if key not in SOURCE_KEYS}
        assert explanation.to_dict() == expected | {"version": 2}
        explanation.save(tmp_path / "explanation.png")


def test_parquet_holds_the_same_records_as_jsonl():
    records = list(sdk.read_rows(RELEASE_2 / "run.jsonl"))
    assert list(sdk.read_rows(RELEASE_2 / "run.parquet")) == records
    assert [record["path"] for record in records if "error" in record] == ["empty.png"]


@pytest.mark.parametrize(
    ("run", "images_name", "expected_counts"),
    [
        (RELEASE_1 / "day.jsonl", "photos", {"done before": 2}),
        (RELEASE_2 / "run.jsonl", "images", {"done before": 3, "failed": 1}),
        (RELEASE_2 / "run.parquet", "images", {"done before": 3, "failed": 1}),
    ],
)
def test_run_resumes(run, images_name, expected_counts, tmp_path):
    explainer = sdk.Explainer(run.parent / "side.onnx", "cpu")
    assert sdk.explain_folder(explainer, run.parent / images_name, shutil.copy(run, tmp_path)) == expected_counts
