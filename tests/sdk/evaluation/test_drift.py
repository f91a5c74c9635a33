import dataclasses
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import sdk
from export import toy_vehicles
from sdk.evaluation.run_drift import RunDrift


@pytest.fixture(scope="module")
def images():
    return [np.asarray(toy_vehicles.draw(label, seed, 96).image) for label, seed in toy_vehicles.generate_scenes(30, 5)]


@pytest.fixture(scope="module")
def clean(explainer, images):
    return [explanation.to_dict() for explanation in explainer.explain_many(images)]


@pytest.fixture(scope="module")
def foggy(explainer, images):
    return [each.to_dict() for each in explainer.explain_many(image // 2 + 110 for image in images)]


def sample_records(records, count, seed=0):
    return [records[index] for index in np.random.default_rng(seed).integers(len(records), size=count)]


def list_statuses(explainer, records):
    """Return the status after every tenth record."""
    monitor = sdk.DriftMonitor(explainer)
    statuses = []
    for count, record in enumerate(records, 1):
        monitor.update(record)
        if count % 10 == 0:
            statuses.append(monitor.get_status())
    return statuses


def test_card_statistics_match_explanations_of_the_held_out_images(side_model, explainer):
    explanations = list(explainer.explain_many(side_model.samples.held_out))
    assert len(explanations) == len(side_model.held_out.classes)
    statistics = explainer.card.side.held_out
    labels = [each.label for each in explanations]
    assert statistics.class_counts == pytest.approx([labels.count(label) for label in explainer.card.labels], abs=1)
    expected = {
        "novelty": np.mean([each.novelty for each in explanations]),
        "unknown": np.mean([each.status == "unknown" for each in explanations]),
        "undecided": np.mean([each.status != "decided" for each in explanations]),
        "evidence": np.mean([each.logit - each.bias for each in explanations]),
    }
    # The card's statistics come from the cached features, so a few of the 48 images can cross a threshold.
    assert {name: statistics.signals[name].mean for name in expected} == pytest.approx(expected, abs=0.1)


def test_monitor_flags_fog_and_recovers(explainer, clean, foggy):
    records = sample_records(clean, 2000) + sample_records(foggy, 200) + sample_records(clean, 400)
    statuses = list_statuses(explainer, records)
    assert not any(status.is_drifting for status in statuses[:200])
    assert "novelty" in [signal.name for signal in statuses[219].drifting_signals]
    assert "mean novelty is" in str(statuses[219])
    assert not statuses[-1].is_drifting


def test_monitor_flags_a_covered_lens(explainer, clean):
    covered = explainer.explain(np.zeros((96, 96, 3), np.uint8))
    assert list_statuses(explainer, sample_records(clean, 200) + [covered] * 600)[-1].is_drifting


def test_monitor_flags_other_prototype_use_at_equal_evidence(explainer, clean):
    def move_evidence_to_weakest_prototype(record):
        items = [item for item in record["evidence"] if item["label"] == record["label"]]
        return record | {"evidence": [items[-1] | {"contribution": record["logit"] - record["bias"]}]}

    status = list_statuses(explainer, map(move_evidence_to_weakest_prototype, sample_records(clean, 400)))[-1]
    assert [signal.name for signal in status.drifting_signals] == ["prototype_use"]


def test_monitor_reports_another_class_mix_without_an_alarm(explainer, clean):
    for label in explainer.card.labels:
        statuses = list_statuses(explainer, sample_records([each for each in clean if each["label"] == label], 300))
        assert not any(status.is_drifting for status in statuses)
    statuses = list_statuses(explainer, sample_records([each for each in clean if each["label"] < "g"], 600))
    assert statuses[-1].class_mix_distance > 0.3 and not statuses[-1].is_drifting


@pytest.mark.parametrize("pattern", ["consecutive", "interleaved", "beside passing objects"])
def test_monitor_ignores_repeated_frames_of_unusual_objects(explainer, clean, pattern):
    unusual = sorted((each for each in clean if each["novelty"] < 1), key=lambda record: -record["novelty"])[:5]
    streams = {
        "consecutive": [record for record in unusual for _ in range(100)],
        "interleaved": unusual * 100,
        "beside passing objects": [each for record in sample_records(clean, 300) for each in (record, unusual[0])],
    }
    statuses = list_statuses(explainer, sample_records(clean, 200, seed=1) + streams[pattern])
    assert not any(status.is_drifting for status in statuses)


def test_monitor_treats_explanations_and_records_alike(explainer, images, clean):
    assert list_statuses(explainer, explainer.explain_many(images[:80])) == list_statuses(explainer, clean[:80])


def test_monitor_is_thread_safe_in_constant_memory(explainer, clean):
    monitor = sdk.DriftMonitor(explainer, window_size=50)
    sizes = []
    for _ in range(2):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda record: (monitor.update(record), monitor.get_status()), sample_records(clean, 400)))
        sizes.append(len(pickle.dumps({name: value for name, value in vars(monitor).items() if name != "_lock"})))
    assert (monitor.get_status().image_count, monitor.get_status().sample_count) == (800, 50)
    assert sizes[1] < 1.05 * sizes[0]


def test_monitor_rejects_a_model_without_statistics(classifier_file):
    with pytest.raises(sdk.ModelError, match="SIDE head"):
        sdk.DriftMonitor(sdk.Explainer(classifier_file, "cpu"))
    with pytest.raises(sdk.ModelError, match="Train the model again"):
        sdk.DriftMonitor(sdk.Explainer(Path(__file__).parents[2] / "released/2/side.onnx", "cpu"))


def test_monitor_rejects_other_explanations(explainer, images, clean):
    monitor = sdk.DriftMonitor(explainer)
    rejected = {
        "target": explainer.explain(images[0], target=0),
        "from the model 0": clean[0] | {"fingerprint": "0"},
        "SIDE explanation": clean[0] | {"error": "truncated"},
        "got None": None,
    }
    for message, explanation in rejected.items():
        with pytest.raises(sdk.InvalidArgumentError, match=message):
            monitor.update(explanation)
    assert monitor.get_status() == sdk.DriftStatus(0, 0)
    with pytest.raises(sdk.InvalidArgumentError, match="window_size"):
        sdk.DriftMonitor(explainer, window_size=5)


def test_run_drift_names_where_the_alarm_starts(side_file, clean, foggy):
    rows = [record | {"path": f"{index:04}.png"} for index, record in enumerate(clean + foggy)]
    drift = RunDrift(side_file)
    assert list(drift.observe_records(rows[: len(clean)])) == rows[: len(clean)]
    assert drift.format_lines()[0].startswith("No drift")
    list(drift.observe_records(rows[len(clean) :]))
    (line,) = drift.format_lines()
    assert len(clean) < int(line.removeprefix("Drift from ")[:4]) < len(clean) + 200


def test_card_rejects_statistics_of_another_sheet(explainer):
    side = explainer.card.side
    with pytest.raises(sdk.ModelError, match="held-out statistics"):
        dataclasses.replace(side, held_out=dataclasses.replace(side.held_out, class_counts=(1,)))


def test_run_report_shows_drift_if_it_has_the_model(side_file, clean, foggy, tmp_path):
    rows = [record | {"path": f"{index:04}.png", "crc32": 0} for index, record in enumerate(clean + foggy)]
    (tmp_path / "run.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for model in (None, side_file):
        sdk.write_report(tmp_path / "run.jsonl", tmp_path / "run.html", model=model)
        assert ("Drift from 0" in (tmp_path / "run.html").read_text()) == bool(model)
