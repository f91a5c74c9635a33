"""The sanity check of Adebayo et al.: when a model's weights are randomized, its explanations must change.

The weights of the last layer, or of every layer, are shuffled in the model file. The class and EEAC's concepts stay the
same. The control is a change that should not matter: int8 for SIDE, and another seed for EEAC.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from scipy import stats

import sdk
from benchmarks.harness.concepts import create_eeac, explain_concepts
from benchmarks.harness.datasets import list_images, sample_images
from benchmarks.harness.models import (
    export_classifier,
    export_precision,
    get_first_evidence,
    open_explainer,
    train_reference_model,
)
from benchmarks.harness.options import RESNET18, Options
from benchmarks.harness.reporting import print_percentage

_HEATMAP_STRIDE = 8


def run_benchmark(options: Options) -> None:
    report_side(options)
    report_eeac(options)


def find_logit_weights(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """Return the weights of the convolutions and matrix products that `logits` depends on, last layer first."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    required_names = {"logits"}
    weights = []
    for node in reversed(graph.node):
        if required_names.intersection(node.output):
            required_names.update(node.input)
            if node.op_type in ("Conv", "MatMul", "Gemm") and node.input[1] in initializers:
                weights.append(initializers[node.input[1]])
    return weights


def create_randomized_explainers(options: Options, path: Path) -> dict[str, sdk.Explainer]:
    model = onnx.load(path)
    rng = np.random.default_rng(0)
    weights = find_logit_weights(model.graph)
    explainers = {}
    for name, tensors in (("last layer", weights[:1]), ("all layers", weights[1:])):  # cumulative
        for tensor in tensors:
            values = numpy_helper.to_array(tensor)
            tensor.CopyFrom(numpy_helper.from_array(rng.permuted(values), tensor.name))
        onnx.save(model, options.work_directory / "randomized.onnx")
        explainers[f"{name} randomized"] = open_explainer(options, options.work_directory / "randomized.onnx")
    return explainers


def compute_rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return stats.spearmanr(first.ravel(), second.ravel()).statistic if np.ptp(first) and np.ptp(second) else 0.0


def print_results(method_name: str, results: dict[str, list[tuple[bool, float]]]) -> None:
    for name, pairs in results.items():
        is_unchanged, correlations = zip(*pairs, strict=True)
        print_percentage(f"{method_name}, {name}: the first region is unchanged", is_unchanged)
        print_percentage("  rank correlation", correlations, (">", 70) if name == "control" else ("<", 30))


def report_side(options: Options) -> None:
    files, dataset = train_reference_model(options)
    model_path = export_precision(options, files, "fp32")
    explainer = open_explainer(options, model_path)
    variants = {"control": open_explainer(options, export_precision(options, files, "int8"))}
    variants |= create_randomized_explainers(options, model_path)
    results = defaultdict(list)
    for path in sample_images(list_images(dataset.test_directory), options.image_count):
        original = explainer.explain(path)
        for name, variant in variants.items():
            explanation = variant.explain(path, target=original.label)
            first, second = get_first_evidence(original), get_first_evidence(explanation)
            heatmaps = [item.heatmap()[::_HEATMAP_STRIDE, ::_HEATMAP_STRIDE] for item in (original, explanation)]
            results[name].append(
                (bool(first and second and first.box == second.box), compute_rank_correlation(*heatmaps))
            )
    print_results("SIDE", results)


def report_eeac(options: Options) -> None:
    model_path = export_classifier(options, options.select(RESNET18, options.classifier), "fp32")
    explainer = open_explainer(options, model_path)
    variants = {"control": explainer} | create_randomized_explainers(options, model_path)
    results = defaultdict(list)
    for path in list_images(options.data_directory / "imagenet100")[:: options.select(5, 100)]:
        original = explain_concepts(options, explainer, path)
        for name, variant in variants.items():
            settings = create_eeac(options, seed=1)
            explanation = variant.explain(path, settings, target=original.label, masks=original.concepts)
            is_unchanged = original.concepts[0].index == explanation.concepts[0].index
            results[name].append((is_unchanged, compute_rank_correlation(original.values, explanation.values)))
    print_results("EEAC", results)
