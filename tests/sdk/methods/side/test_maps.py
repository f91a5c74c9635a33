import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import sdk
from sdk.methods.side.maps import MIN_RELATIVE_CELL_VALUE, CellMap, decode_cells, encode_cells, find_region

cell_values = arrays(np.float32, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(0, 99)).filter(
    np.any
)
edge_lengths = st.integers(1, 40)
offsets = st.floats(-0.5, 0.5)


@given(cell_values, st.tuples(edge_lengths, edge_lengths), st.tuples(offsets, offsets))
def test_heatmap_keeps_the_sum_and_mask_carries_it_at_any_image_size(values, size, offset):
    cell_map = CellMap(values, offset, (0, 0, *size), size)
    heatmap = cell_map.compute_heatmap()
    assert (heatmap.shape, heatmap.dtype) == (size[::-1], np.float32)
    assert heatmap.sum() == pytest.approx(values.sum(), rel=1e-4)
    assert heatmap[cell_map.compute_mask()].sum() >= (1 - MIN_RELATIVE_CELL_VALUE) * values.sum()


def test_heatmap_keeps_each_cell_sum_and_mask_is_whole_cells():
    values = np.array([[8, 0.1], [0, 4]], np.float32)
    cell_map = CellMap(values, (0, 0), (2, 0, 8, 4), (10, 4))
    heatmap = cell_map.compute_heatmap()
    np.testing.assert_allclose(heatmap[:, 2:8].reshape(2, 2, 2, 3).sum((1, 3)), values, rtol=1e-5)
    assert heatmap[0, 5] > heatmap[0, 7] > heatmap[0, 8] == 0
    assert np.array_equal(cell_map.compute_mask(), np.pad(np.kron(values, np.ones((2, 3))), ((0, 0), (2, 2))) > 1)


def test_region_of_a_negative_map_holds_its_negative_cells():
    assert find_region(np.array([[-5, 1], [-4, -0.1]])).tolist() == [[True, False], [True, False]]


@given(cell_values)
def test_encoded_cells_keep_the_region_and_the_sum(values):
    values = values / 7
    decoded, region = decode_cells(
        encode_cells(CellMap(values, (0, 0), (0, 0, 1, 1), (1, 1))), values.shape, values.sum()
    )
    assert np.array_equal(region, find_region(values))
    np.testing.assert_allclose(decoded, values, rtol=2e-3)
    assert decoded.sum() == pytest.approx(values.sum(), rel=1e-5)


def test_load_preserves_stored_maps_exactly(explainer, toy_images):
    for explanation in explainer.explain_many(toy_images):
        record = explanation.to_dict()
        assert sdk.load(record).to_dict() == record


def test_evidence_heatmaps_sum_to_the_logit_and_boxes_bound_the_masks(explainer, sample_image):
    explanations = [explainer.explain(sample_image, target=label) for label in (None, *explainer.card.labels)]
    explanations += explainer.explain_regions(sample_image, [[20, 10, 170, 110]])
    for explanation in explanations:
        assert explanation.heatmap().sum() == pytest.approx(explanation.logit - explanation.bias, abs=1e-3)
        own_heatmaps = [item.heatmap() for item in explanation.evidence if item.label == explanation.label]
        np.testing.assert_allclose(explanation.heatmap(), sum(own_heatmaps), rtol=1e-5)
        for item in explanation.evidence:
            assert item.heatmap().sum() == pytest.approx(item.contribution, rel=1e-4)
            rows, columns = np.nonzero(item.mask)
            assert item.box == pytest.approx((columns.min(), rows.min(), columns.max() + 1, rows.max() + 1), abs=1)


def test_saved_explanation_keeps_its_maps_and_is_small(explainer, toy_images):
    original = explainer.explain(toy_images[0])
    text = json.dumps(original.to_dict())
    assert len(text) < 500 * (1 + len(original.evidence))
    loaded = sdk.load(json.loads(text))
    assert (loaded.novelty, loaded.status, loaded.evidence) == (original.novelty, original.status, original.evidence)
    for actual, expected in zip(loaded.evidence, original.evidence, strict=True):
        assert np.array_equal(actual.mask, expected.mask)
        np.testing.assert_allclose(actual.heatmap(), expected.heatmap(), rtol=5e-3, atol=1e-8)


@pytest.mark.parametrize("changes", [{"grid": [3, 3]}, {"grid": None}, {"grid": [1 << 20, 1 << 20]}])
def test_load_rejects_maps_that_do_not_fit_their_grid(explainer, toy_images, changes):
    with pytest.raises(sdk.RecordError, match="grid"):
        sdk.load(explainer.explain(toy_images[0]).to_dict() | changes)


def test_all_maps_are_fetched_only_for_a_class_outside_the_top_three(explainer, toy_images, monkeypatch):
    fetched = []
    run = explainer.backend.run
    monkeypatch.setattr(
        explainer.backend, "run", lambda feeds, names: fetched.append("maps" in names) or run(feeds, names)
    )
    top = explainer.explain(toy_images[0])
    assert fetched == [False]
    targeted = explainer.explain(toy_images[0], target=top.label)
    assert np.array_equal(targeted.heatmap(), top.heatmap())

    fetched.clear()
    monkeypatch.setattr("sdk.methods.side.outputs.find_activated_classes", lambda side, logits: list(range(8)))
    assert np.array_equal(explainer.explain(toy_images[0]).heatmap(), top.heatmap())
    assert fetched == [False, True]
