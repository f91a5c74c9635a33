import json
import shutil

import pytest

import sdk


def test_evaluate_model_skips_an_unreadable_image(explainer, toy_images, tmp_path, caplog):
    class_directory = shutil.copytree(toy_images[0].parent, tmp_path / toy_images[0].parent.name)
    is_correct = [explainer.explain(path).label == class_directory.name for path in class_directory.iterdir()]
    (class_directory / "corrupt.png").write_bytes(b"corrupt")
    metrics = sdk.evaluate_model(explainer, str(tmp_path))
    assert isinstance(metrics, sdk.SideMetrics)
    assert (metrics.images, metrics.accuracy) == (6, sum(is_correct) / 6)
    assert "corrupt.png" in caplog.text


@pytest.mark.parametrize("method", ["side", "eeac"])
def test_evaluate_model_rejects_an_empty_directory(explainer, method, tmp_path):
    with pytest.raises(sdk.DatasetError):
        sdk.evaluate_model(explainer, tmp_path, method)


def test_verify_model_finds_exact_agreement_with_itself(explainer, toy_images):
    result = sdk.verify_model(explainer, explainer, toy_images[0].parent)
    assert (result.images, result.tolerance) == (6, "fp32")
    assert result.agreement == sdk.Agreement(1, 0, 0, 1, 0, 1, 0, 0)
    assert result.passed


def test_verify_model_reports_another_fingerprint(explainer, classifier_file, toy_images):
    result = sdk.verify_model(explainer, classifier_file, toy_images[0])
    assert not result.passed
    assert "other weights" in result.violations[-1]


def test_verify_model_rejects_an_unknown_tolerance(explainer, toy_images):
    with pytest.raises(sdk.InvalidArgumentError, match="int4"):
        sdk.verify_model(explainer, explainer, toy_images[0], tolerance="int4")


def test_agreement_counts_nan_as_a_violation():
    assert len(sdk.Agreement(float("nan"), float("nan")).list_violations(sdk.Agreement(0.5, 0.5))) == 2


def test_measure_latency_reports_the_image_size_and_serializes(explainer, sample_image):
    report = sdk.measure_latency(explainer, sample_image, calls=1)
    assert report.size == (180, 120)
    assert report.throughput[1].keys() == {"model", "explain"}
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()


def test_measure_latency_rejects_zero_calls(explainer):
    with pytest.raises(sdk.InvalidArgumentError, match="calls"):
        sdk.measure_latency(explainer, calls=0)
