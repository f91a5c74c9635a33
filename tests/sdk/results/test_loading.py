import contextlib
import copy
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import sdk
from sdk.methods.eeac.concepts import ConceptMasks
from sdk.methods.eeac.run_lengths import decode_run_lengths, encode_run_lengths
from sdk.preprocessing.view import View


@pytest.fixture(scope="module")
def explanations(explainer, sample_image):
    stripes = np.indices(sample_image.shape[:2])[1] // 40
    overlapping = np.stack([stripes < 2, stripes > 0, stripes == 9])
    return [
        explainer.explain(sample_image),
        explainer.explain(sample_image, target=3),
        explainer.explain_regions(sample_image, [[20, 10, 130, 90]])[0],
        explainer.explain(sample_image, masks=stripes),
        explainer.explain(sample_image, masks=overlapping),
    ]


def test_load_restores_saved_explanation(explanations, sample_image, side_file, tmp_path):
    for explanation in explanations:
        explanation.save(tmp_path / "explanation.json")
        loaded = sdk.load(tmp_path / "explanation.json", sample_image, side_file)
        assert (loaded.to_dict(), str(loaded)) == (explanation.to_dict(), str(explanation))
        np.testing.assert_allclose(loaded.heatmap(), explanation.heatmap(), rtol=2e-3, atol=1e-6)  # float16 cells
        differing = np.asarray(loaded.render()) != np.asarray(explanation.render(sample_image))
        # A stored concept's mask is rounded to whole pixels.
        assert differing.mean() <= (0 if explanation.method == "side" else 0.03)


def test_load_renders_without_model_or_image(explanations):
    for explanation in explanations:
        assert "holds no pixels" in sdk.load(explanation.to_dict()).encode(".html").decode()


def test_load_rejects_image_of_another_size(explanations, sample_image):
    with pytest.raises(sdk.ImageError, match="of size"):
        sdk.load(explanations[0].to_dict(), sample_image[:50])


def test_load_rejects_later_version(explanations):
    with pytest.raises(sdk.RecordError, match="Upgrade"):
        sdk.load(explanations[0].to_dict() | {"version": 99})


@given(
    arrays(bool, st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9))),
    st.tuples(st.integers(3, 30), st.integers(3, 30)),
    st.tuples(*[st.floats(0, 0.3)] * 4),
)
def test_run_lengths_match_upsampled_mask(masks, size, margins):
    region = (margins[0] * size[0], margins[1] * size[1], (1 - margins[2]) * size[0], (1 - margins[3]) * size[1])
    view = View(size, (0, 0, *size), region, None)
    encoded = encode_run_lengths(ConceptMasks.from_masks(masks), view)
    decoded = decode_run_lengths(encoded, view)
    for index, (mask, runs) in enumerate(zip(masks, encoded, strict=True)):
        expanded = np.repeat(np.arange(len(runs.counts)) % 2, runs.counts).reshape(size).T
        assert (expanded == view.upsample(mask)).all()
        assert (expanded == view.upsample(decoded.get_mask(index))).all()
        assert all(runs.counts[1:])


def iterate_entries(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value[:5]):
        yield value, key
        if isinstance(child, dict | list):
            yield from iterate_entries(child)


@settings(max_examples=300)
@given(st.data())
def test_load_rejects_or_renders_corrupt_record(explanations, data):
    document = copy.deepcopy(explanations[data.draw(st.integers(0, len(explanations) - 1))].to_dict())
    entries = list(iterate_entries(document))
    container, key = entries[data.draw(st.integers(0, len(entries) - 1))]
    container[key] = data.draw(st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.just([]))
    with contextlib.suppress(sdk.SidelightError):
        assert sdk.load(document).render().width >= 960


@pytest.mark.parametrize("text", ["", "[1]", "{", '{"version": 1}', "[" * 100_000])
def test_load_rejects_unrelated_file(tmp_path, text):
    (tmp_path / "explanation.json").write_text(text)
    with pytest.raises(sdk.RecordError, match="not one that Sidelight wrote"):
        sdk.load(tmp_path / "explanation.json")


def test_load_accepts_bom_and_crlf(explanations, tmp_path):
    text = json.dumps(explanations[0].to_dict(), indent=2).replace("\n", "\r\n")
    (tmp_path / "explanation.json").write_text(text, encoding="utf-8-sig")
    assert sdk.load(tmp_path / "explanation.json").to_dict() == explanations[0].to_dict()
