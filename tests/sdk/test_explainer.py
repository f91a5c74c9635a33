import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import numpy as np
import onnx
import pytest

import sdk
from sdk.errors import DeviceError, ImageError, InvalidArgumentError, ModelError, SidelightError
from sdk.models.companion import encode_companion


def assert_explanations_equal(actual, expected):
    assert (actual.logits == expected.logits).all()
    assert actual.evidence == expected.evidence


def test_explain_result_is_independent_of_batch_and_thread(explainer, toy_images):
    unbatched = [explainer.explain(path) for path in toy_images]
    with ThreadPoolExecutor(16) as pool:  # long enough for the runtime to switch to its concurrent session
        threaded = list(pool.map(explainer.explain, toy_images * 8))[-len(toy_images) :]
    for expected, *others in zip(unbatched, explainer.explain_many(toy_images), threaded, strict=True):
        for other in others:
            assert_explanations_equal(expected, other)


def test_explain_many_is_lazy(explainer, sample_image):
    consumed = count()
    assert len(list(islice(explainer.explain_many(sample_image for _ in consumed), 3))) == 3
    assert next(consumed) < 100


def test_explain_many_copies_reused_buffer(explainer, sample_image):
    frames = [np.roll(sample_image, 20 * index, 1) for index in range(9)]

    def generate_frames(buffer):
        for frame in frames:
            buffer[:] = frame
            yield buffer

    for explanation, frame in zip(
        list(explainer.explain_many(generate_frames(sample_image.copy()))), frames, strict=True
    ):
        assert_explanations_equal(explanation, explainer.explain(frame))
        assert np.array_equal(explanation.view.preview, frame)


def test_explain_many_yields_results_before_unreadable_image(explainer, sample_image):
    explanations = explainer.explain_many([sample_image] * 5 + [b""] + [sample_image])
    assert len(list(islice(explanations, 5))) == 5
    with pytest.raises(ImageError, match="empty"):
        next(explanations)


def test_explain_regions_matches_crops_in_frame_coordinates(explainer, sample_image):
    boxes = np.array([[10, 20, 110, 100], [-5, 31, 77.5, 400]] * 3)
    crops = [(10, 20, 110, 100), (0, 31, 78, 120)] * 3
    for explanation, (x0, y0, x1, y1) in zip(explainer.explain_regions(sample_image, boxes), crops, strict=True):
        unbatched = explainer.explain(sample_image[y0:y1, x0:x1])
        np.testing.assert_allclose(explanation.logits, unbatched.logits, atol=1e-4)
        np.testing.assert_allclose(explanation.evidence[0].box, np.add(unbatched.evidence[0].box, (x0, y0, x0, y0)))
    assert explainer.explain_regions(sample_image, np.zeros((0, 4))) == []


@pytest.mark.parametrize(
    ("box", "message"), [((50, 50, 20, 20), "covers nothing"), ((0.1, 0.1, 0.9, 0.9), "in pixels"), ((1, 2), "four")]
)
def test_explain_regions_rejects_invalid_box(explainer, sample_image, box, message):
    with pytest.raises(ImageError, match=message):
        explainer.explain_regions(sample_image, [box])


def test_explanation_size_is_independent_of_image_size(explainer):
    explanation = explainer.explain(np.zeros((3000, 4000, 3), np.uint8))
    assert len(pickle.dumps(explanation)) < 700_000
    assert pickle.loads(pickle.dumps(explanation)).to_dict() == json.loads(json.dumps(explanation.to_dict()))


def test_explainer_pickles_as_its_arguments(explainer, sample_image):
    assert len(pickle.dumps(explainer)) < 500
    assert_explanations_equal(
        pickle.loads(pickle.dumps(explainer)).explain(sample_image), explainer.explain(sample_image)
    )


def test_explainer_works_without_companion(side_file, sample_image, tmp_path):
    explanation = sdk.Explainer(shutil.copy(side_file, tmp_path), "cpu").explain(sample_image)
    explanation.save(tmp_path / "why.png")
    assert explanation.gallery[0] == []


def test_save_rejects_companion_of_another_model(side_file, sample_image, tmp_path):
    (tmp_path / "side.companion").write_bytes(encode_companion({}, "another"))
    with pytest.raises(ModelError, match="another model"):
        sdk.Explainer(shutil.copy(side_file, tmp_path), "cpu").explain(sample_image).save(tmp_path / "why.png")


@pytest.mark.parametrize("length", [0, 5, 20_000])
def test_explainer_rejects_truncated_model_file(side_file, tmp_path, length):
    (tmp_path / "truncated.onnx").write_bytes(side_file.read_bytes()[:length])
    with pytest.raises(ModelError, match=r"truncated\.onnx is corrupt"):
        sdk.Explainer(tmp_path / "truncated.onnx", "cpu")


def test_explainer_suggests_export_for_model_without_card(side_file, tmp_path):
    model = onnx.load(side_file)
    del model.graph.output[-1]
    onnx.save(model, tmp_path / "no-card.onnx")
    with pytest.raises(ModelError, match="sidelight export"):
        sdk.Explainer(tmp_path / "no-card.onnx", "cpu")


def test_explainer_rejects_invalid_arguments(explainer, side_file, classifier_file, sample_image):
    with pytest.raises(SidelightError, match="Did you mean 'tanker'"):
        explainer.explain(sample_image, target="tankr")
    with pytest.raises(SidelightError, match="'side' or 'eeac'"):
        explainer.explain(sample_image, "gradcam")
    with pytest.raises(SidelightError, match="no SIDE head"):
        sdk.Explainer(classifier_file, "cpu").explain(sample_image, "side")
    with pytest.raises(SidelightError, match="several images"):
        explainer.explain_many(sample_image)
    with pytest.raises(DeviceError, match="tpu"):
        sdk.Explainer(side_file, device="tpu")


def test_explain_is_unaffected_by_replaced_model_file(side_file, classifier_file, sample_image, tmp_path):
    explainer = sdk.Explainer(shutil.copy(side_file, tmp_path), "cpu", threads=2)
    before = explainer.explain(sample_image)
    shutil.copy(classifier_file, tmp_path / side_file.name)
    with ThreadPoolExecutor(16) as pool:
        for explanation in pool.map(explainer.explain, [sample_image] * 400):
            assert_explanations_equal(before, explanation)


def test_explainer_closes_on_context_exit(side_file, sample_image):
    with sdk.Explainer(side_file, "cpu") as explainer:
        explanation = explainer.explain(sample_image)
    explainer.close()
    with pytest.raises(ModelError, match="closed"):
        explainer.explain(sample_image)
    assert explanation.render().width >= 960


def test_explainer_forwards_runtime_name(explainer, side_file, classifier):
    selected = sdk.Explainer(side_file, "cpu", runtime=explainer.runtime)
    assert selected.runtime == explainer.runtime
    assert explainer.runtime in selected.__reduce__()[1]
    with pytest.raises(SidelightError, match="no-such-runtime"):
        sdk.Explainer(side_file, "cpu", runtime="no-such-runtime")
    with pytest.raises(InvalidArgumentError, match="only to a model file"):
        sdk.Explainer(classifier, "cpu", runtime=explainer.runtime)
