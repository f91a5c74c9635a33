import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import nn

import export
import sdk
from export.exporters import classifiers
from sdk.cli import main
from sdk.preprocessing.view import View
from tests.networks import SIZE, build_small_classifier

RELEASED_DIRECTORY = Path(__file__).parents[3] / "released" / "2"


@pytest.fixture(scope="module")
def cam_explainer(classifier_file):
    return sdk.Explainer(classifier_file, "cpu")


@pytest.fixture(scope="module")
def pixels(sample_image):
    return sample_image[30 : 30 + SIZE[0], 50 : 50 + SIZE[1]]


def normalize_pixels(pixels):
    return ((torch.tensor(pixels) / 255 - 0.5) / 0.25).permute(2, 0, 1)[None]


class PooledClassifier(nn.Module):
    """Patch features on a grid of 8 × 10, the function `pool`, and a linear layer."""

    def __init__(self, pool, class_count=3):
        super().__init__()
        self.patches = nn.Conv2d(3, 10, 8, 8)  # as many channels as columns, so that shapes do not reveal the layout
        self.pool = pool
        self.linear = nn.Linear(10, class_count)

    def forward(self, images):
        return self.linear(self.pool(self.patches(images).relu()))


def export_module(module, classifier, directory):
    """Export through an ONNX file of PyTorch's TorchScript exporter, which is faster to trace."""
    with pytest.warns(DeprecationWarning):
        torch.onnx.export(module.eval(), (torch.zeros(1, 3, *SIZE),), directory / "source.onnx", dynamo=False)
    source = replace(classifier, model=directory / "source.onnx", labels=None, probabilities=False)
    export.to_onnx(source, directory / "model.onnx", hardware="cpu")
    return sdk.Explainer(directory / "model.onnx", "cpu")


@pytest.mark.parametrize("target", [None, 0, 1, 2, 3, 4])
def test_explain_matches_pytorch_grad_cam(cam_explainer, pixels, target):
    network = build_small_classifier()
    explanation = cam_explainer.explain(pixels, "cam", target=target)
    class_index = cam_explainer.card.get_class_index(explanation.label)
    method = GradCAM(network, [network[0]])
    method.get_target_width_height = lambda _: explanation.cells.shape[::-1]  # disables its upsampling
    expected = method(normalize_pixels(pixels), [ClassifierOutputTarget(class_index)])[0]

    positive_part = explanation.cells.clip(0) - explanation.cells.clip(0).min()
    np.testing.assert_allclose(positive_part / (positive_part.max() or 1), expected, atol=1e-3)
    assert explanation.bias == network[-1].bias[class_index].item()
    assert explanation.logit == pytest.approx(network(normalize_pixels(pixels))[0, class_index].item(), abs=1e-4)
    assert explanation.heatmap().sum() == pytest.approx(explanation.logit - explanation.bias, abs=1e-4)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: nn.functional.dropout(x.mean((2, 3)), training=False),
        lambda x: nn.functional.avg_pool2d(x, (8, 10)).view(1, -1),
        lambda x: x.permute(0, 2, 3, 1).mean((1, 2)),
        lambda x: x.flatten(2).transpose(1, 2).mean(1),
        lambda x: nn.functional.adaptive_avg_pool1d(x.flatten(2), 1).flatten(1),
    ],
    ids=["mean", "average pool", "channels last", "tokens", "transposed tokens"],
)
def test_to_onnx_adds_map_for_each_form_of_pooling(classifier, pixels, tmp_path, pool):
    module = PooledClassifier(pool)
    explainer = export_module(module, classifier, tmp_path)
    features = module.patches(normalize_pixels(pixels)).relu()[0]
    expected = torch.einsum("kc,chw->khw", module.linear.weight, features).detach() / 80
    for target in (None, 2):
        explanation = explainer.explain(pixels, "cam", target=target)
        np.testing.assert_allclose(explanation.cells, expected[int(explanation.label)], atol=1e-6)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: x.amax((2, 3)),
        lambda x: nn.functional.layer_norm(x.mean((2, 3)), (10,)),
        lambda x: torch.cat([torch.ones(1, 10, 1), x.flatten(2)], 2).mean(2),
        lambda x: x.mean(2).mean(2),
    ],
    ids=["maximum", "normalization", "class token", "one axis at a time"],
)
def test_explain_says_why_model_has_no_map(classifier, pixels, tmp_path, pool):
    with pytest.raises(sdk.InvalidArgumentError, match="directly follows global average pooling"):
        export_module(PooledClassifier(pool), classifier, tmp_path).explain(pixels, "cam")


def test_explain_names_alternative_for_other_models(explainer, classifier, pixels):
    released = sdk.Explainer(RELEASED_DIRECTORY / "classifier.onnx", "cpu")
    for model, message in ((explainer, "SIDE"), (sdk.Explainer(classifier), "to_onnx"), (released, "Export it again")):
        with pytest.raises(sdk.InvalidArgumentError, match=message):
            model.explain(pixels, "cam")


def test_explain_negates_map_for_first_label_of_binary_model(classifier, pixels, tmp_path):
    module = PooledClassifier(lambda x: x.mean((2, 3)), class_count=1)
    explainer = export_module(module, classifier, tmp_path)
    first, second = (explainer.explain(pixels, "cam", target=index) for index in (0, 1))
    assert second.logit == pytest.approx(module(normalize_pixels(pixels)).item(), abs=1e-5)
    assert np.array_equal(first.cells, -second.cells)
    assert first.cells.sum() + first.bias == pytest.approx(first.logit, abs=1e-5)
    assert first.predicted == max(first, second, key=lambda explanation: explanation.score).label


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_to_onnx_leaves_logits_and_fingerprint_unchanged(
    classifier, toy_data, pixels, tmp_path, monkeypatch, precision
):
    with pytest.warns(DeprecationWarning):
        torch.onnx.export(classifier.model, (torch.zeros(1, 3, *SIZE),), tmp_path / "source.onnx", dynamo=False)
    source = replace(classifier, model=tmp_path / "source.onnx")
    options = {"precision": precision, "hardware": "cpu", "calibration": toy_data / "test"}
    card = export.to_onnx(source, tmp_path / "map.onnx", **options)
    monkeypatch.setattr(classifiers, "add_class_map", lambda *_: None)
    assert export.to_onnx(source, tmp_path / "bare.onnx", **options) == card

    onnx.checker.check_model(tmp_path / "map.onnx", full_check=True)
    with_map, bare = (sdk.Explainer(tmp_path / name, "cpu") for name in ("map.onnx", "bare.onnx"))
    assert np.array_equal(next(with_map.predict_scores([pixels])), next(bare.predict_scores([pixels])))
    explanation = with_map.explain(pixels, "cam")
    assert explanation.cells.sum() + explanation.bias == pytest.approx(explanation.logit, rel=5e-3)


@pytest.mark.parametrize("target", [None, "b"])
def test_explain_many_matches_single_images(cam_explainer, toy_images, target):
    paths = toy_images[::8]
    for path, explanation in zip(paths, cam_explainer.explain_many(paths, "cam", target=target), strict=True):
        np.testing.assert_allclose(
            explanation.cells, cam_explainer.explain(path, "cam", target=target).cells, atol=1e-6
        )


def test_explain_needs_companion_only_for_target(classifier_file, pixels, tmp_path):
    explainer = sdk.Explainer(shutil.copy(classifier_file, tmp_path), "cpu")
    assert explainer.explain(pixels, "cam").cells.shape == (8, 10)
    with pytest.raises(sdk.ModelError, match="companion"):
        explainer.explain(pixels, "cam", target=0)


@given(width=st.integers(1, 40), height=st.integers(1, 40), margin=st.floats(0, 0.4))
def test_heatmap_preserves_sum_and_stays_in_region(cam_explainer, pixels, width, height, margin):
    region = (margin * width, 0, (1 - margin) * width, height)
    view = View((width, height), (0, 0, width, height), region, None)
    explanation = replace(cam_explainer.explain(pixels, "cam"), view=view)
    heatmap = explanation.heatmap()
    assert (heatmap.shape, heatmap.dtype) == ((height, width), np.float32)
    assert heatmap.sum() == pytest.approx(explanation.logit - explanation.bias, abs=1e-4)
    assert not heatmap[:, : int(region[0])].any()


def test_heatmap_puts_each_cell_in_its_box(cam_explainer, pixels):
    explanation = cam_explainer.explain(pixels, "cam")
    np.testing.assert_allclose(explanation.heatmap(), np.kron(explanation.cells, np.ones((8, 8))) / 64, atol=1e-7)


def test_load_restores_explanation_and_rejects_ragged_cells(cam_explainer, pixels):
    explanation = cam_explainer.explain(pixels, "cam")
    loaded = sdk.load(explanation.to_dict())
    assert np.array_equal(loaded.heatmap(), explanation.heatmap())
    assert str(loaded) == str(explanation)
    assert loaded.render(pixels).size == explanation.render().size
    with pytest.raises(sdk.RecordError, match="differ in length"):
        sdk.load(explanation.to_dict() | {"cells": [[1.0], [1.0, 2.0]]})


def test_explain_command_writes_run_and_report(classifier_file, cam_explainer, tmp_path):
    directory = RELEASED_DIRECTORY / "images"
    for name in ("run.parquet", "report.html"):
        main(["explain", str(classifier_file), str(directory), "--method", "cam", "-o", str(tmp_path / name)])
    row = next(sdk.read_rows(tmp_path / "run.parquet"))
    expected = cam_explainer.explain(directory / row["path"], "cam").cells
    np.testing.assert_allclose(sdk.load(row).cells, expected, atol=1e-6)
    grid_row, grid_column = np.unravel_index(np.abs(expected).argmax(), expected.shape)
    assert f"row {grid_row}, column {grid_column}" in (tmp_path / "report.html").read_text()
