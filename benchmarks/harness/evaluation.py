"""The metrics of `sidelight evaluate` for a recipe, over training seeds."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.caching import load_or_compute
from benchmarks.harness.datasets import Dataset
from benchmarks.harness.models import ModelFiles, create_recipe, open_explainer, train_model
from benchmarks.harness.options import Options
from benchmarks.harness.processes import run_command
from benchmarks.harness.reporting import Target, print_metric

# Each metric's title, scale and unit.
_METRICS = {
    "accuracy": ("accuracy", 100, "%"),
    "local_size": ("Local Size", 1, ""),
    "global_size": ("Global Size", 1, ""),
    "ocla": ("OCLA", 100, "%"),
    "decided": ("decided", 100, "%"),
}


def evaluate_recipe(options: Options, dataset: Dataset, **recipe_fields: Any) -> list[dict[str, float]]:
    """Train one model for each seed, and return each one's metrics on the test images."""
    first_seed = create_recipe(options).seed
    seeds = range(first_seed, first_seed + options.seed_count)
    models = [train_model(options, dataset, **recipe_fields, seed=seed) for seed in seeds]
    return [load_or_compute(files.directory / "metrics.json", _evaluate_model, files, dataset) for files in models]


def predict_labels(options: Options, files: ModelFiles, paths: Sequence[Path]) -> np.ndarray:
    """Return the model file's top label for each image."""
    with open_explainer(options, files.onnx_path) as explainer:
        return np.array([explanation.label for explanation in explainer.explain_many(paths)])


def print_side_metrics(title: str, runs: list[dict[str, float]], targets: dict[str, list[Target]]) -> None:
    """Print each metric's mean over `runs`, with its standard deviation if there are several."""
    for key, (name, scale, unit) in _METRICS.items():
        values = [scale * run[key] for run in runs]
        deviation = f" ± {np.std(values, ddof=1):.2g} over {len(runs)} seeds" if len(runs) > 1 else ""
        print_metric(f"{title}: {name}", np.mean(values), unit + deviation, *targets.get(key, []))


def _evaluate_model(files: ModelFiles, dataset: Dataset) -> dict[str, float]:
    return json.loads(run_command("evaluate", files.onnx_path, dataset.test_directory, "--json", "--device", "cpu"))
