"""A newly exported SIDE file, as clients other than `Explainer` use it."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sdk
from sdk.cli import main
from tests.sdk.deployment.test_triton import assert_config_matches_graph, read_config
from tests.test_manual import read_code

MANUAL_PAGE = Path(__file__).parents[3] / "docs/deployment.md"


def test_manual_client_matches_explain(explainer, side_file, toy_images, sample_image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("side.onnx").symlink_to(side_file)
    Image.fromarray(sample_image).save("photo.jpg")
    Image.new("RGB", (90, 60), "gray").save("blank.png")
    namespace = {}
    exec(read_code(MANUAL_PAGE, "python"), namespace)
    statuses = set()
    for path in ["photo.jpg", "blank.png", *toy_images[::4]]:
        actual = namespace["explain_file"](path)
        expected = explainer.explain(path)
        statuses.add(expected.status)
        # Pillow's resize rounds a few pixels differently, which can move novelty by a few steps of 1/48.
        is_near_novelty_limit = min(actual["novelty"], expected.novelty) > 0.9 and path != "blank.png"
        assert actual["label"] == expected.label
        assert actual["status"] == expected.status or is_near_novelty_limit
        assert actual["score"] == pytest.approx(expected.score, abs=0.03)
        assert actual["novelty"] == pytest.approx(expected.novelty, abs=0.07)
        evidence = {item.prototype: item for item in expected.evidence if item.label == expected.label}
        assert actual["evidence"].keys() == evidence.keys()
        for prototype, (contribution, box) in actual["evidence"].items():
            assert contribution == pytest.approx(evidence[prototype].contribution, abs=0.05)
            np.testing.assert_allclose(box, evidence[prototype].box, atol=1e-3)
    assert statuses >= {"decided", "unknown"}


def test_package_accepts_a_side_file(side_file, tmp_path):
    assert main(["package", str(side_file), "--for", "triton", "-o", str(tmp_path)]) == 0
    config = read_config(tmp_path / "side")
    assert config.max_batch_size > 1 and config.HasField("dynamic_batching")
    assert_config_matches_graph(config, side_file)


def test_side_method_fetches_all_maps_only_for_a_target(side_file, toy_images, monkeypatch):
    """`sidelight serve` runs each batch through this method."""
    explainer = sdk.Explainer(side_file, "cpu")
    fetched_names = set()
    run = explainer.backend.run
    monkeypatch.setattr(explainer.backend, "run", lambda feeds, names: fetched_names.update(names) or run(feeds, names))
    list(explainer.explain_many(toy_images[::4]))
    assert fetched_names & {"maps", "card", "top_maps"} == {"top_maps"}
    explainer.explain(toy_images[0], target=0)
    assert fetched_names & {"maps", "card"} == {"maps"}
