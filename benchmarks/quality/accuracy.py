"""SIDE's accuracy and explanation size on the whole test set, beside dense heads on the same backbone."""

import numpy as np

from benchmarks.baselines.dense_heads import predict_with_dense_heads
from benchmarks.harness.datasets import load_dataset
from benchmarks.harness.evaluation import evaluate_recipe, print_side_metrics
from benchmarks.harness.models import get_backbone_name, train_model
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import print_heading, print_percentage

_MAX_LOCAL_SIZE = 5
_MIN_ACCURACY = {("cub50", "automatic"): 90, ("cub50", "accurate"): 90, ("cub50", "fast"): 84}


def run_benchmark(options: Options) -> None:
    backbone_name = get_backbone_name(options)
    for name in options.datasets:
        dataset = load_dataset(options, name)
        dense_results = predict_with_dense_heads(train_model(options, dataset), dataset)
        print_heading(f"{dataset.name}, {backbone_name}")
        for pooling, result in dense_results.items():
            print_percentage(f"dense head, {pooling} pooling: accuracy", result["is_correct"])
        accuracy_targets = [(">=", 100 * max(np.mean(result["is_correct"]) for result in dense_results.values()))]
        if (name, backbone_name) in _MIN_ACCURACY:
            accuracy_targets.append((">=", _MIN_ACCURACY[name, backbone_name]))
        targets = {"accuracy": accuracy_targets, "local_size": [("<=", _MAX_LOCAL_SIZE)]}
        print_side_metrics("SIDE", evaluate_recipe(options, dataset), targets)
