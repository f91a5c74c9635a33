import json
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from sdk.errors import SidelightError
from sdk.methods.base import EXPLANATION_SUFFIXES
from sdk.rendering.figure import WARNING_COLOR
from sdk.rendering.html import render_html
from sdk.reports.model_page import render_model_page


def test_build_figure_draws_region_at_evidence_position(explainer, sample_image, monkeypatch):
    monkeypatch.setattr("sdk.methods.side.figure.draw_region_badges", lambda *arguments: None)
    explanation = explainer.explain(sample_image)
    plain, annotated = (
        np.asarray(replace(explanation, evidence=explanation.evidence[:count]).build_figure().images[0][1])
        for count in (0, 1)
    )
    rows, columns = np.nonzero((annotated != plain).any(2))
    drawn_box = (
        np.array([columns.min(), rows.min(), columns.max(), rows.max()]) * sample_image.shape[1] / annotated.shape[1]
    )
    np.testing.assert_allclose(drawn_box, explanation.evidence[0].box, atol=2)


def test_build_figure_warns_of_unknown_image_and_empty_evidence(explainer, sample_image):
    explanation = replace(explainer.explain(sample_image), status="decided")
    assert not explanation.build_figure().is_warning
    unknown = replace(explanation, status="unknown", novelty=1.0)
    assert unknown.build_figure().is_warning
    assert unknown.build_figure().title.startswith("Unknown")
    assert "(unknown: unlike the training images), novelty 1.00" in str(unknown)
    empty = replace(explanation, evidence=[])
    assert "There is no evidence" in empty.encode(".html").decode()
    assert empty.render().getpixel((0, 0)) == WARNING_COLOR
    assert "No prototype" in empty.build_overlay(sample_image).note


def test_build_figure_claims_only_peaks_for_model_without_maps(explainer, sample_image):
    explanation = explainer.explain(sample_image)
    assert explanation.build_figure().headings[2] == "and adds"
    explanation = replace(explanation, evidence=[replace(item, cell_map=None) for item in explanation.evidence])
    figure = explanation.build_figure()
    assert figure.headings[0] == "Its peak"
    assert "whole image" in figure.headings[2]
    assert "sidelight export" in figure.notes[-1]


@pytest.mark.parametrize("shape", [(1, 1), (2, 3000), (3000, 5), (700, 900)])
def test_save_supports_any_image_shape_in_every_format(explainer, sample_image, tmp_path, shape):
    explanation = explainer.explain(Image.fromarray(sample_image).resize(shape))
    for suffix in EXPLANATION_SUFFIXES:
        explanation.save(tmp_path / f"explanation{suffix.upper()}")
    assert Image.open(tmp_path / "explanation.PNG").size == Image.open(tmp_path / "explanation.JPG").size
    assert json.loads((tmp_path / "explanation.JSON").read_text()) == explanation.to_dict()


def test_save_rejects_unknown_suffix_and_keeps_existing_file(explainer, sample_image, tmp_path):
    (tmp_path / "explanation.txt").write_text("mine")
    with pytest.raises(SidelightError, match=r"\.png"):
        explainer.explain(sample_image).save(tmp_path / "explanation.txt")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_pages_escape_labels(explainer, side_model, sample_image):
    label = '"><script>alert(1)</script>'
    explanation = explainer.explain(sample_image)
    explanation = replace(
        explanation,
        label=label,
        evidence=[replace(evidence, label=label, name=label) for evidence in explanation.evidence],
    )
    card = replace(explainer.card, labels=(label,) * 8, side=replace(explainer.card.side, names={0: label}))
    for page in (
        render_html(explanation.build_figure()),
        render_model_page(card, side_model.patches, {label: label}),
    ):
        tags = []
        texts = []
        parser = HTMLParser()
        parser.handle_starttag = lambda tag, attributes, tags=tags: tags.append(tag)
        parser.handle_data = texts.append
        parser.feed(page)
        assert "script" not in tags
        assert any(label in text for text in texts)
