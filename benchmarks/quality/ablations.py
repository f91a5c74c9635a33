"""The effect of each part of the training recipe, on the first of the selected data sets."""

from typing import Any

from benchmarks.harness.datasets import load_dataset
from benchmarks.harness.evaluation import evaluate_recipe, print_side_metrics
from benchmarks.harness.models import create_recipe, get_backbone_name
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import print_heading

# Keyword arguments of export.Recipe. Quick mode trains the first two.
ABLATIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "the paper's head": {"pooling": "mxpool"},
    "no occlusion loss": {"occlusion_weight": 0.0},
    "no area loss": {"area_weight": 0.0},
    "no overlap loss": {"overlap_weight": 0.0},
    "no dropout": {"dropout": 0.0},
    "no cross-entropy": {"softmax_weight": 0.0},
    "no OCLA loss": {"ocla_weight": 0.0},
    "one learning rate": {"sheet_rate": 1.0},
    "A = 2": {"budget": 2},
    "A = 8": {"prototypes": 8, "budget": 8},
}


def run_benchmark(options: Options) -> None:
    for recipe_fields in ABLATIONS.values():
        create_recipe(options, **recipe_fields)  # rejects an invalid row before any training, in quick mode too
    dataset = load_dataset(options, options.datasets[0])
    print_heading(f"{dataset.name}, {get_backbone_name(options)}")
    for name, recipe_fields in list(ABLATIONS.items())[: options.select(None, 2)]:
        print_side_metrics(name, evaluate_recipe(options, dataset, **recipe_fields), {})
