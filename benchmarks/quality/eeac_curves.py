"""The EEAC paper's table: insertion and deletion for its four surrogates and the default, beside other methods.

The default runs on every image, and the other methods on every tenth. Peers' maps are quantized to 32 levels, and all
curves are measured by the same code. Times are CPU seconds on one thread, so they hold on a busy machine.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import sdk
from benchmarks.baselines import attribution
from benchmarks.harness.caching import load_or_compute
from benchmarks.harness.concepts import create_eeac, create_quick_masks, explain_concepts, get_concept_masks
from benchmarks.harness.datasets import list_images
from benchmarks.harness.models import export_classifier
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import Target, print_heading, print_metric, print_percentage
from benchmarks.harness.requirements import check_installed
from benchmarks.harness.timing import call_with_cpu_time

Metrics = dict[str, float]

SURROGATES = ("linear", "tanh", "relu", "sigmoid")
_PAPER_TARGETS = {"insertion": [(">", 85.6)], "deletion": [("<", 22.1)]}
_COMPARISON_STRIDE = 10
_LEVEL_COUNT = 32


def run_benchmark(options: Options) -> None:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        comparison = Comparison(options)
        compared_results = []
        for name in options.select(("imagenet100", "coco40"), ("imagenet100",)):
            paths = list_images(options.data_directory / name)[: options.select(None, 1)]
            directory = options.work_directory / "eeac_curves" / options.classifier / name
            results = {p: load_or_compute(directory / f"{p.stem}.json", comparison.measure_default, p) for p in paths}
            print_results(f"{name}, all images", list(results.values()), _PAPER_TARGETS)
            for path in paths[::_COMPARISON_STRIDE]:
                cache_path = directory / f"{path.stem}-baselines.json"
                compared_results.append(results[path] | load_or_compute(cache_path, comparison.measure_baselines, path))
        print_results("Every tenth image", compared_results, {})
    finally:
        torch.set_num_threads(thread_count)


class Comparison:
    """Measures every method on one classifier."""

    def __init__(self, options: Options) -> None:
        model_path = export_classifier(options, options.classifier, "int8")
        self._options = options
        self._settings = create_eeac(options)
        self._explainer = sdk.Explainer(model_path, "cpu", threads=1)
        self._explainer.warmup(self._settings)
        self._predict = attribution.create_predictor(model_path, threads=1)
        self._network = timm.create_model(options.classifier, pretrained=True).eval()

    def measure_default(self, path: Path) -> dict[str, Metrics]:
        explanation, seconds = call_with_cpu_time(explain_concepts, self._options, self._explainer, path)
        areas = sdk.compute_curve_areas(self._explainer.game(path, masks=explanation.concepts), explanation.values)
        concept_count = len(explanation.concepts)
        costs = {"seconds": seconds, "calls": explanation.calls, "concepts": concept_count}
        return {"Sidelight": asdict(areas) | costs | {"max insertion": 1 - 1 / concept_count}}

    def measure_baselines(self, path: Path) -> dict[str, Metrics]:
        explainer = self._explainer
        explanation = explain_concepts(self._options, explainer, path)
        quick_masks = create_quick_masks(self._options, path)
        game, segmentation_seconds = call_with_cpu_time(explainer.game, path, self._settings, masks=quick_masks)
        masks = get_concept_masks(explanation)
        orders = {"random order": np.random.default_rng(0).random(len(masks)), "largest first": masks.mean((1, 2))}
        results = {name: asdict(sdk.compute_curve_areas(game, order, order)) for name, order in orders.items()}

        for surrogate in self._options.select(SURROGATES, SURROGATES[:2]):
            settings = sdk.EEAC(surrogate=surrogate, budget=self._options.select(None, 32))
            fitted, seconds = call_with_cpu_time(explainer.explain, path, settings, masks=explanation.concepts)
            costs = {"seconds": segmentation_seconds + seconds, "calls": fitted.calls}
            results[surrogate] = asdict(sdk.compute_curve_areas(game, fitted.values)) | costs

        for name, (compute_heatmap, call_count) in self._create_peers(path, explanation).items():
            input_heatmap, seconds = call_with_cpu_time(compute_heatmap)
            heatmap, levels = _map_to_image(input_heatmap, explanation.region, masks.shape[1:])
            ranks = np.arange(levels.max() + 1)
            by_pixels = sdk.compute_curve_areas(explainer.game(path, masks=levels), ranks, ranks)
            # The paper steps by concept, so each concept gets the attribution that lies in it.
            by_concepts = sdk.compute_curve_areas(game, np.array([heatmap[mask].sum() for mask in masks]))
            results[name] = asdict(by_pixels) | {"insertion": by_concepts.insertion, "deletion": by_concepts.deletion}
            results[name] |= {"seconds": seconds, "calls": call_count}
        return results

    def _create_peers(self, path: Path, explanation: sdk.ConceptExplanation) -> dict[str, tuple[Callable, int]]:
        """Return each installed peer's function and its number of classifier calls."""
        pixels = sdk.preprocess_image(path, self._explainer.card.preprocessing)
        target = int(explanation.logits.argmax())
        concept_count = len(explanation.concepts)
        call_count = 32 + 4 * concept_count  # EEAC's default budget
        step_count = self._options.select(20, 2)
        black_box = (self._predict, pixels, target, call_count)
        white_box = (self._network, pixels, target)
        peers: dict[str, tuple[Callable, int]] = {}
        if check_installed("lime"):
            peers["LIME"] = (
                lambda: attribution.compute_lime(self._predict, pixels, [target], call_count)[0],
                call_count,
            )
        if check_installed("captum"):
            peers["KernelSHAP"] = (partial(attribution.compute_kernel_shap, *black_box, concept_count), call_count)
            integrate_gradients = partial(attribution.compute_integrated_gradients, *white_box, step_count)
            peers["Integrated Gradients"] = (integrate_gradients, step_count)
        if check_installed("pytorch_grad_cam"):
            peers["Grad-CAM"] = (partial(attribution.compute_grad_cam, *white_box), 1)
        if not self._options.quick and check_installed("shap"):  # its import and JIT compilation are slow
            peers["shap's partition"] = (partial(attribution.compute_partition_shap, *black_box), call_count)
        return peers


def _map_to_image(input_heatmap: np.ndarray, region: tuple, shape: tuple) -> tuple[np.ndarray, np.ndarray]:
    """Return a map of the model's input at the image's size, and its levels from 0, with −1 outside the region."""
    x0, y0, x1, y1 = map(round, region)
    values = Image.fromarray(input_heatmap.astype(np.float32)).resize((x1 - x0, y1 - y0), Image.Resampling.NEAREST)
    distinct_values = np.unique(values)
    upper_bounds = [group[-1] for group in np.array_split(distinct_values, min(len(distinct_values), _LEVEL_COUNT))]
    heatmap = np.zeros(shape)
    heatmap[y0:y1, x0:x1] = values
    levels = np.full(shape, -1)
    levels[y0:y1, x0:x1] = np.searchsorted(upper_bounds, values)
    return heatmap, levels


def print_results(title: str, results: list[dict[str, Metrics]], targets: dict[str, list[Target]]) -> None:
    print_heading(title)
    columns = defaultdict(list)
    for result in results:
        for method, metrics in result.items():
            for name, value in metrics.items():
                columns[method, name].append(value)
    for (method, name), values in columns.items():
        if name in ("seconds", "calls", "concepts"):
            print_metric(f"{method}: median {name}", np.median(values))
        else:
            print_percentage(f"{method}: {name}", values, *targets.get(name, []))
    if "tanh" in results[0]:
        for first, second in (("tanh", "linear"), ("Sidelight", "tanh")):
            for name in ("insertion", "deletion"):
                differences = np.subtract(columns[first, name], columns[second, name])
                print_percentage(f"{first} minus {second}: {name}", differences)
