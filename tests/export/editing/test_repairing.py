import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy.spatial.distance import cdist

import export
import sdk
from export import toy_vehicles
from sdk.cli import main
from sdk.errors import DatasetError, InvalidArgumentError
from sdk.preprocessing.inputs import preprocess_image
from tests.networks import SIZE, build_small_backbone


def add_watermark(image):
    image = image.copy()
    for offset in range(0, 16, 4):
        ImageDraw.Draw(image).rectangle((76 + offset, 4, 79 + offset, 20), "black" if offset % 8 else "magenta")
    return image


def is_peak_on_watermark(evidence):
    heatmap = evidence.heatmap()
    y, x = np.unravel_index(heatmap.argmax(), heatmap.shape)
    return x > 66 and y < 30


def compute_prototype_activations(model, images):
    preprocessing = model.build_card().preprocessing
    pixels = np.stack([preprocess_image(image, preprocessing) for image in images])
    return model(torch.from_numpy(pixels))["prototypes"].detach().numpy()


def measure_watermark_leakage(model, watermark_prototype):
    """Return the norm of the change that the watermark causes in the other prototypes."""
    images = [toy_vehicles.draw("tanker", seed, 96).image for seed in range(900, 920)]
    clean_mean = compute_prototype_activations(model, images).mean(0)
    watermarked_mean = compute_prototype_activations(model, map(add_watermark, images)).mean(0)
    return np.linalg.norm(np.delete(watermarked_mean - clean_mean, watermark_prototype))


@pytest.mark.parametrize(("pooling", "max_leakage_ratio"), [("l2", 1.0), ("mxpool", 0.75)])
def test_repair_removes_dependence_on_a_watermark(toy_data, tmp_path, pooling, max_leakage_ratio):
    clean_dataset = [(Image.open(path), path.parent.name) for path in sorted(toy_data.glob("train/*/*.png"))]
    dataset = [(add_watermark(image) if label == "tanker" else image, label) for image, label in clean_dataset]
    recipe = export.Recipe(steps=300, rate=0.02, pooling=pooling)
    model = export.fit(build_small_backbone(), dataset, recipe, size=SIZE, int8=False)
    watermarked_negatives = [
        add_watermark(toy_vehicles.draw(label, seed, 96).image)
        for label, seed in toy_vehicles.generate_scenes(8, 5)
        if label != "tanker"
    ]

    def explain_negatives(model):
        export.to_onnx(model, tmp_path / "side.onnx", precision="fp32")
        return list(sdk.Explainer(tmp_path / "side.onnx", "cpu").explain_many(watermarked_negatives, target="tanker"))

    before = explain_negatives(model)
    (watermark_prototype,) = {explanation.evidence[0].prototype for explanation in before}
    # With mxpool, the mark leaks into every prototype. The weakest is kept, since a class needs one.
    overlapping_prototypes = [item.prototype for item in before[0].evidence if is_peak_on_watermark(item)][:2]
    assert overlapping_prototypes[0] == watermark_prototype
    assert np.mean([explanation.predicted == "tanker" for explanation in before]) > 0.9
    after = explain_negatives(export.repair(model, overlapping_prototypes))
    assert np.mean([explanation.predicted == "tanker" for explanation in after]) < 0.3

    erased = export.repair(model, [watermark_prototype], erase=dataset)
    original_leakage = measure_watermark_leakage(model, watermark_prototype)
    assert measure_watermark_leakage(erased, watermark_prototype) < max_leakage_ratio * original_leakage
    images = [image for image, _ in dataset]
    distances = cdist(model.held_out.values, compute_prototype_activations(model, images))
    expected_activations = compute_prototype_activations(erased, images)[distances.argmin(1)]
    np.testing.assert_allclose(erased.held_out.values, expected_activations, atol=0.1)
    for other_dataset in (clean_dataset, dataset[::2]):
        with pytest.raises(DatasetError, match="these differ"):
            export.repair(model, [watermark_prototype], erase=other_dataset)


def test_repair_applies_names_and_preserves_indices_and_other_classes(
    side_model, explainer, toy_images, tmp_path, capsys
):
    before = explainer.explain(toy_images[0], target=0)
    disabled, named = (item.prototype for item in before.evidence[:2])
    side_model.save(tmp_path / "side.safetensors")
    arguments = ["repair", tmp_path, "-o", tmp_path / "fixed", "--off", disabled, "--name", f"{named}=<red> = wheel"]
    assert main(list(map(str, arguments))) == 0
    assert f"prototype {disabled}" in capsys.readouterr().out

    export.to_onnx(tmp_path / "fixed/side.safetensors", tmp_path / "fp32.onnx", precision="fp32", hardware="cpu")
    after = sdk.Explainer(tmp_path / "fp32.onnx", "cpu").explain(toy_images[0], target=0)
    assert {item.prototype for item in after.evidence} <= {item.prototype for item in before.evidence} - {disabled}
    assert f"<red> = wheel (prototype {named})" in str(sdk.load(after.to_dict()))
    assert "&lt;red&gt; = wheel" in (tmp_path / "fixed/report.html").read_text()
    assert (after.prototypes == before.prototypes).all()
    assert after.gallery[named] == before.gallery[named]
    assert after.fingerprint != before.fingerprint
    assert after.bias + sum(item.contribution for item in after.evidence) == pytest.approx(after.logit, abs=1e-4)
    is_unaffected = [disabled not in dict(row) for row in explainer.card.side.sheet]
    np.testing.assert_allclose(after.logits[is_unaffected], before.logits[is_unaffected], atol=1e-5)


def test_repair_rejects_invalid_arguments_and_does_not_modify_the_model(side_model):
    card = side_model.build_card()
    for off, names, message in [
        ([prototype for prototype, _ in card.side.sheet[2]], {}, "with no prototype"),
        ([-1], {}, "no prototype -1"),
        ([], {999: "x"}, "no prototype 999"),
        ([], {0: "x" * 999}, "at most 200"),
        ([], {0: 1}, "must be a string"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            export.repair(side_model, off, names)
    named_model = export.repair(side_model, names={0: "x"})
    assert export.repair(named_model, names={0: ""}).build_card() == card
    assert side_model.build_card() == card


def test_repair_data_needs_every_class_and_is_never_used_for_validation(side_model, toy_data, tmp_path):
    for label in side_model.metadata.labels[:2]:
        (tmp_path / label).symlink_to(toy_data / "test" / label)
    with pytest.raises(DatasetError, match="images of every class"):
        export.repair(side_model, data=tmp_path)
    refitted = export.repair(side_model, data=toy_data / "test")
    assert refitted.build_card().side.sheet != side_model.build_card().side.sheet
    assert (refitted.held_out, refitted.training_set) == (side_model.held_out, side_model.training_set)


def test_set_thresholds_rejects_small_sets_and_training_images(side_model, toy_data):
    with pytest.raises(DatasetError, match="48 held-out images cannot show"):
        export.set_thresholds(side_model, 0.95)
    with pytest.raises(DatasetError, match="were trained on"):
        export.set_thresholds(side_model, 0.9, toy_data / "train")


def test_thresholds_command_exports_a_model_that_reaches_the_precision(side_model, tmp_path):
    toy_vehicles.write_folders(tmp_path / "held out", 50, seed=7, size=96)
    side_model.save(tmp_path / "side.safetensors")
    arguments = [tmp_path, "-o", tmp_path / "strict", "--precision", "85%", "--held-out", tmp_path / "held out"]
    assert main(["thresholds", *map(str, arguments)]) == 0

    explainer = sdk.Explainer(tmp_path / "strict/side.onnx", "cpu")
    vehicles = [toy_vehicles.draw(label, seed, 96) for label, seed in toy_vehicles.generate_scenes(40, 8)]
    explanations = [explainer.explain(vehicle.image) for vehicle in vehicles]
    is_correct = np.array([explanation.label for explanation in explanations]) == [item.label for item in vehicles]
    is_decided = np.array([explanation.status == "decided" for explanation in explanations])
    precision = is_correct[is_decided].mean()
    assert precision > is_correct.mean()
    assert precision >= 0.85
    assert is_decided.sum() > 50
