"""Training with no options: its accuracy and time, how well its report predicts the test set, and a rare class."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import export
from benchmarks.baselines.dense_heads import predict_with_dense_heads
from benchmarks.harness.caching import compute_key, load_or_compute
from benchmarks.harness.datasets import Dataset, create_subset, list_images, load_dataset, sample_images
from benchmarks.harness.evaluation import predict_labels
from benchmarks.harness.models import ModelFiles, create_recipe, fit_model, save_model
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import Target, print_heading, print_metric, print_percentage

_ACCURACY_TARGETS: dict[str, list[Target]] = {"signs": [(">=", 95)]}
_MEAN_RECALL_TARGETS: dict[str, list[Target]] = {"tiles": [(">=", 85)]}
_MINUTE_TARGETS: dict[str, list[Target]] = {"signs": [("<=", 15)]}
_MAX_POINTS_BELOW_DENSE_HEAD = 0.5
_COMMON_CLASS_IMAGE_COUNT = 100
_RARE_CLASS_IMAGE_COUNT = 8
_MIN_RARE_CLASS_RECALL = 50


def run_benchmark(options: Options) -> None:
    first_seed = create_recipe(options).seed
    for seed in range(first_seed, first_seed + options.seed_count):
        for name in options.datasets:
            if name in options.select(("signs", "tiles"), ("cub50",)):
                report_training(options, load_dataset(options, name), name, seed)
            if name == options.select("beans", "cub50"):
                report_rare_class(options, load_dataset(options, name), seed)


def report_training(options: Options, dataset: Dataset, name: str, seed: int) -> None:
    files, minutes = _train_timed_model(options, dataset, seed)
    report = export.load(files.checkpoint_path).metadata.report
    print_heading(f"{dataset.name}, seed {seed}. {report.backbone_choice}")
    paths = list_images(dataset.test_directory)
    true_labels = np.array([path.parent.name for path in paths])
    is_correct = predict_labels(options, files, paths) == true_labels
    accuracy = 100 * is_correct.mean()
    mean_recall = np.mean([is_correct[true_labels == label].mean() for label in np.unique(true_labels)])
    print_metric("training and export", minutes, "minutes", *_MINUTE_TARGETS.get(name, []))
    print_percentage("test accuracy", is_correct, *_ACCURACY_TARGETS.get(name, []))
    print_metric("mean recall over classes", 100 * mean_recall, "%", *_MEAN_RECALL_TARGETS.get(name, []))
    dense_accuracy = max(np.mean(result["is_correct"]) for result in predict_with_dense_heads(files, dataset).values())
    gap = 100 * dense_accuracy - accuracy
    print_metric("below a dense head on the same backbone", gap, "points", ("<=", _MAX_POINTS_BELOW_DENSE_HEAD))
    interval = report.accuracy_interval
    assert interval
    print_metric("reported validation accuracy", 100 * report.accuracy, "%")
    bounds = [(">=", 100 * interval.lower), ("<=", 100 * interval.upper)]
    print_metric("test accuracy, against the reported interval", accuracy, "%", *bounds)


def report_rare_class(options: Options, dataset: Dataset, seed: int) -> None:
    """Train with few images of one class: rust on beans, or else the last."""
    directories = sorted(path for path in dataset.train_directory.iterdir() if path.is_dir())
    rare_directory = next((path for path in directories if "rust" in path.name), directories[-1])
    train_paths: list[Path] = []
    for directory in directories:
        count = options.select(_RARE_CLASS_IMAGE_COUNT, 3) if directory == rare_directory else _COMMON_CLASS_IMAGE_COUNT
        train_paths += sample_images(list_images(directory), count)
    test_paths: Sequence[Path] = list_images(dataset.test_directory / rare_directory.name)
    files, _ = _train_timed_model(
        options, create_subset(options, f"{dataset.name}-rare", train_paths, test_paths), seed
    )
    label = rare_directory.name
    print_heading(f"{dataset.name} with few images of {label}, seed {seed}")
    print_percentage("its recall", predict_labels(options, files, test_paths) == label, (">=", _MIN_RARE_CLASS_RECALL))
    reported = export.load(files.checkpoint_path).metadata.report.recalls[label]
    print_metric("its reported recall: lower bound", 100 * reported.lower, "%")
    print_metric("its reported recall: upper bound", 100 * reported.upper, "%")


def _train_timed_model(options: Options, dataset: Dataset, seed: int) -> tuple[ModelFiles, float]:
    """Return a model that was trained with no cached features, and the minutes that this took."""
    recipe = create_recipe(options, seed=seed)
    key = compute_key(options.backbone, options.size, recipe, options.precision, options.training_hardware)
    directory = options.work_directory / "finetuning" / f"{dataset.name}-{key}"

    def measure_minutes() -> float:
        start_time = time.perf_counter()
        save_model(options, fit_model(options, dataset, recipe, work=None), directory)
        return (time.perf_counter() - start_time) / 60

    return ModelFiles(directory), load_or_compute(directory / "minutes.json", measure_minutes)
