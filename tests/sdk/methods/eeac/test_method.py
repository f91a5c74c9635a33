import json
import shutil
from dataclasses import replace
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch
from PIL import Image

import sdk
from export import toy_vehicles
from sdk.errors import ModelError, SidelightError
from sdk.evaluation.insertion_deletion import compute_curve_areas
from sdk.methods.eeac.estimators.paper_surrogates import compute_gradients
from sdk.methods.eeac.segmentation import grid
from sdk.methods.eeac.segmentation.segmenter import Segmenter
from tests.games import compute_exact_shapley_values
from tests.networks import SIZE, build_small_classifier, compute_torch_logits

IMAGE = np.asarray(toy_vehicles.draw("tanker", 7).image.resize(SIZE[::-1]))
ROWS, COLUMNS = np.indices(SIZE)
TILES = ROWS // 32 * 3 + COLUMNS // 27


@pytest.fixture(scope="module")
def plain_explainer(classifier_file):
    return sdk.Explainer(classifier_file, "cpu")


def collect_by_index(explanation, field="value"):
    return np.array(
        [getattr(concept, field) for concept in sorted(explanation.concepts, key=lambda concept: concept.index)]
    )


def create_reference_game(classifier, masks, target, hidden=0):
    def compute_values(coalitions):
        visible = np.tensordot(coalitions, masks, 1) | ~masks.any(0)
        pixels = np.where(visible[..., None], IMAGE, hidden).astype(np.uint8)
        return compute_torch_logits(classifier.model, pixels).softmax(1)[:, target].double().numpy()

    return compute_values


@pytest.mark.parametrize(
    "masks",
    [
        np.arange(6)[:, None, None] == TILES,
        np.stack([ROWS < 40, COLUMNS < 50, ROWS > COLUMNS]),
        np.stack([ROWS < 40, ROWS < 0, ROWS < 40, COLUMNS > 70]),
    ],
    ids=["a partition", "overlapping, with uncovered pixels", "empty and duplicate"],
)
def test_values_match_brute_force_shapley_values(plain_explainer, classifier, masks):
    for explainer in (plain_explainer, sdk.Explainer(classifier)):
        explanation = explainer.explain(IMAGE, sdk.EEAC(budget=64), masks=masks, target="c")
        np.testing.assert_allclose(
            collect_by_index(explanation),
            compute_exact_shapley_values(create_reference_game(classifier, masks, 2), len(masks)),
            atol=1e-5,
        )
        assert collect_by_index(explanation).sum() == pytest.approx(explanation.score - explanation.baseline, abs=1e-9)
        assert np.array_equal(collect_by_index(explanation, "mask"), masks)
        np.testing.assert_allclose(
            explanation.heatmap(), np.tensordot(collect_by_index(explanation), masks, 1), atol=1e-6
        )
        assert explanation.render().width >= 960


def test_fill_changes_the_game(plain_explainer, classifier):
    masks, mean = np.stack([ROWS < 40, ROWS >= 40]), IMAGE.mean((0, 1)).round()
    by_fill = {
        fill: plain_explainer.explain(IMAGE, sdk.EEAC(fill=fill), masks=masks, target=0)
        for fill in ("black", "mean", "blur")
    }
    np.testing.assert_allclose(
        collect_by_index(by_fill["mean"]),
        compute_exact_shapley_values(create_reference_game(classifier, masks, 0, mean), 2),
        atol=1e-5,
    )
    assert len({explanation.baseline for explanation in by_fill.values()}) == 3


def test_masks_accept_label_map_file_and_concepts(plain_explainer, tmp_path):
    first = plain_explainer.explain(IMAGE, masks=np.arange(6)[:, None, None] == TILES)
    np.save(tmp_path / "map.npy", TILES)
    Image.fromarray(np.uint8(TILES * 40)).convert("RGB").save(tmp_path / "map.png")
    for masks in (TILES, torch.tensor(TILES) * 7, tmp_path / "map.npy", tmp_path / "map.png", first.concepts):
        assert plain_explainer.explain(IMAGE, masks=masks).to_dict() == first.to_dict()


def test_masks_use_image_coordinates_when_model_crops(classifier, sample_image):
    left = np.indices(sample_image.shape[:2])[1] < 70
    explanation = sdk.Explainer(replace(classifier, size=(60, 60), resize=60)).explain(
        sample_image, masks=[left, ~left]
    )
    assert explanation.region == (30, 0, 150, 120)
    assert np.array_equal(collect_by_index(explanation, "mask")[0], left & (np.indices(left.shape)[1] >= 30))


def test_to_dict_encodes_masks_as_coco_run_lengths(plain_explainer):
    explanation = plain_explainer.explain(IMAGE, masks=TILES)
    for concept, saved in zip(
        explanation.concepts, json.loads(json.dumps(explanation.to_dict()))["concepts"], strict=True
    ):
        counts, (height, width) = saved["mask"]["counts"], saved["mask"]["size"]
        assert np.array_equal(np.repeat(np.arange(len(counts)) % 2, counts).reshape(width, height).T, concept.mask)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (np.ones((2, 9, 9), bool), r"shape \(9, 9\).*\(64, 80\)"),
        (TILES.T, r"shape \(80, 64\)"),
        (ROWS * 80 + COLUMNS, "more than 128 concepts"),
        (np.full((2, *SIZE), 0.3), "Threshold"),
        ([], "no masks"),
    ],
)
def test_explain_rejects_invalid_masks(plain_explainer, masks, message):
    with pytest.raises(SidelightError, match=message):
        plain_explainer.explain(IMAGE, masks=masks)


@pytest.mark.parametrize("surrogate", ["linear", "tanh", "relu", "sigmoid"])
def test_paper_surrogates_approximate_exact_values(plain_explainer, explainer, surrogate):
    for model in (plain_explainer, explainer):
        exact, estimated = (model.explain(IMAGE, sdk.EEAC(64, name), masks=TILES) for name in ("gp", surrogate))
        assert (
            np.square(collect_by_index(estimated) - collect_by_index(exact)).sum()
            < 0.1 * np.square(collect_by_index(exact)).sum()
        )
        assert collect_by_index(estimated).sum() == pytest.approx(estimated.score - estimated.baseline, abs=1e-6)
        assert {concept.error for concept in estimated.concepts} == {None}


@pytest.mark.parametrize("target", [0, 1])
def test_paper_surrogate_explains_both_classes_of_binary_model(classifier, target):
    model = sdk.Explainer(replace(classifier, model=build_small_classifier(1), labels=["truck"], probabilities=False))
    exact, estimated = (
        model.explain(IMAGE, sdk.EEAC(64, surrogate), masks=TILES, target=target) for surrogate in ("gp", "tanh")
    )
    assert estimated.label == ("not truck", "truck")[target]
    np.testing.assert_allclose(
        collect_by_index(estimated), collect_by_index(exact), atol=0.1 * np.abs(collect_by_index(exact)).max()
    )


@pytest.mark.parametrize("surrogate", ["linear", "tanh", "relu", "sigmoid"])
def test_surrogate_gradients_match_pytorch(plain_explainer, surrogate):
    shapes = [(4, 6)] if surrogate == "linear" else [(4, 7), (8, 6)]
    layers = [torch.randn(shape, requires_grad=True) for shape in shapes]
    inputs, scores, last = torch.rand(9, 3).round(), torch.rand(9, 5).softmax(1), (torch.randn(5, 6), torch.randn(5))
    hidden = inputs if surrogate == "linear" else getattr(torch, surrogate)(inputs @ layers[0][:-1] + layers[0][-1])
    torch.nn.functional.cross_entropy(
        (hidden @ layers[-1][:-1] + layers[-1][-1]) @ last[0].T + last[1], scores
    ).backward()
    arrays = [[part.detach().numpy() for part in group] for group in (layers, last, (inputs, scores))]
    for gradient, layer in zip(
        compute_gradients(surrogate, *arrays[:2], plain_explainer.card, *arrays[2]), layers, strict=True
    ):
        np.testing.assert_allclose(gradient, layer.grad, atol=1e-5)


def test_curve_areas_by_concept_count_and_by_pixels(plain_explainer):
    class AdditiveGame:
        concepts, score = plain_explainer.game(IMAGE, masks=(COLUMNS >= 20) * 1 + (COLUMNS >= 40)).concepts, 0.8

        def __call__(self, coalitions):
            return coalitions @ [0.6, 0.4, -0.2]

    # Insertion runs 0, .75, 1 (capped), 1; deletion 1, .25, -.25, 0; the areas are a quarter, a quarter and a half.
    assert vars(compute_curve_areas(AdditiveGame(), np.array([0.6, 0.4, -0.2]))) == pytest.approx(
        {"insertion": 0.625, "deletion": -0.125 / 3, "insertion_by_pixels": 0.8125, "deletion_by_pixels": 0.09375}
    )


def test_segmenter_finds_vehicle_parts(classifier, segmenter):
    vehicle = toy_vehicles.draw("tanker", 1)
    explanation = sdk.Explainer(replace(classifier, size=(224, 224))).explain(
        vehicle.image, sdk.EEAC(segmenter=segmenter)
    )
    masks = collect_by_index(explanation, "mask")
    assert (masks.sum(0) == 1).all()
    for part in ("cab", "load"):
        truth = vehicle.masks[part]
        inside = masks[(masks & truth).sum((1, 2)) > 0.6 * masks.sum((1, 2))].any(0)
        assert (inside & truth).sum() / (inside | truth).sum() > 0.7
    assert explanation.to_dict()["settings"]["segmenter"]["name"] == "sam2.1-hiera-tiny"


def test_grid_prompts_add_concept_for_uncovered_pixels(plain_explainer, segmenter, monkeypatch):
    monkeypatch.setattr(grid, "POINTS_PER_EDGE", 8)
    explanation = plain_explainer.explain(
        toy_vehicles.draw("tanker", 1).image, sdk.EEAC(prompts="grid", segmenter=segmenter)
    )
    *grid_masks, uncovered = collect_by_index(explanation, "mask")
    assert grid_masks
    assert np.array_equal(uncovered, ~np.any(grid_masks, 0))


@pytest.mark.parametrize("gray_level", [0, 200])
def test_blank_image_gives_one_concept_and_note(plain_explainer, segmenter, gray_level):
    explanation = plain_explainer.explain(np.full((50, 70, 3), gray_level, np.uint8), sdk.EEAC(segmenter=segmenter))
    assert [concept.value for concept in explanation.concepts] == pytest.approx(
        [explanation.score - explanation.baseline]
    )
    assert "blank" in explanation.note
    assert "blank" in explanation.encode(".html").decode()


def test_missing_segmenter_error_names_export_command(plain_explainer):
    with pytest.raises(ModelError, match="sidelight export-sam"):
        plain_explainer.explain(IMAGE)
    plain_explainer.warmup()


def test_reused_concepts_retain_pixels_in_larger_region(classifier, plain_explainer):
    cropped = sdk.Explainer(replace(classifier, size=(64, 64), resize=64)).explain(IMAGE, masks=TILES)
    assert np.array_equal(
        collect_by_index(plain_explainer.explain(IMAGE, masks=cropped.concepts), "mask"),
        collect_by_index(cropped, "mask"),
    )


def test_masks_accept_multipage_tiff(plain_explainer, tmp_path):
    masks = [ROWS < 9, ROWS > 30, COLUMNS < 40]
    first, *rest = map(Image.fromarray, masks)
    first.save(tmp_path / "masks.tif", save_all=True, append_images=rest)
    assert np.array_equal(collect_by_index(plain_explainer.explain(IMAGE, masks=tmp_path / "masks.tif"), "mask"), masks)


def test_permutations_reach_estimator_and_are_stored_only_when_set(plain_explainer):
    default = plain_explainer.explain(IMAGE, sdk.EEAC(64, "tanh"), masks=TILES)
    coarse = plain_explainer.explain(IMAGE, sdk.EEAC(64, "tanh", permutations=2), masks=TILES)
    assert list(default.settings) == ["budget", "surrogate", "seed", "fill", "prompts", "segmenter", "target"]
    assert coarse.settings == default.settings | {"permutations": 2}
    assert not np.array_equal(coarse.values, default.values)


@pytest.mark.parametrize(("surrogate", "permutations"), [("gp", 100), ("tanh", 0), ("tanh", 2.5), ("tanh", 1 << 30)])
def test_settings_reject_invalid_permutations(surrogate, permutations):
    with pytest.raises(sdk.InvalidArgumentError, match=f"permutations.*{permutations}"):
        sdk.EEAC(surrogate=surrogate, permutations=permutations)


def test_paper_surrogate_recovers_when_companion_is_copied(classifier_file, tmp_path):
    explainer = sdk.Explainer(shutil.copy(classifier_file, tmp_path), "cpu")
    settings = sdk.EEAC(16, "linear")
    with pytest.raises(ModelError, match="Copy that file"):
        explainer.explain(IMAGE, settings, masks=TILES)
    shutil.copy(classifier_file.with_suffix(".companion"), tmp_path)
    assert len(explainer.explain(IMAGE, settings, masks=TILES).concepts) == 6


def test_close_releases_segmenter(classifier_file, monkeypatch):
    monkeypatch.setattr("sdk.methods.eeac.method.Segmenter", create_autospec(Segmenter))
    with sdk.Explainer(classifier_file, "cpu") as explainer:
        explainer.resolve_method("eeac").open_segmenter()
        segmenter = explainer.resolve_method(sdk.EEAC(seed=1)).open_segmenter()
        segmenter.close.assert_not_called()
    segmenter.close.assert_called_once()
