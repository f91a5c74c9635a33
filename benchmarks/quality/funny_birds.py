"""The FunnyBirds protocol (Hesse et al., ICCV 2023) on toy vehicles, for several methods on one SIDE model.

As in the protocol, half of the training images lack some parts, so that removing one causes no distribution shift. A
part's importance is the attribution within 5 pixels of it. A part is important if that exceeds a fraction of all
positive attribution, and each method gets the fraction that maximizes its completeness.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from scipy import ndimage, stats

import sdk
from benchmarks.baselines.attribution import compute_lime, create_predictor
from benchmarks.baselines.class_activation_maps import compute_class_activation_maps
from benchmarks.harness.caching import create_atomically, load_or_compute
from benchmarks.harness.concepts import create_eeac, create_quick_masks
from benchmarks.harness.datasets import Dataset
from benchmarks.harness.models import ModelFiles, load_torch_model, open_explainer, train_model, train_reference_model
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import print_heading, print_percentage
from benchmarks.harness.requirements import check_installed
from export import toy_vehicles
from export.toy_vehicles import CLASSES, PARTS

OBJECTS = (*PARTS, "clutter")
IMPORTANCE_FRACTIONS = np.linspace(0.01, 0.5, 50)
_PEER_MODULES = {"grad-cam": "pytorch_grad_cam", "lime": "lime"}
_MIN_SIDE_SCORE = 93
_DILATION_PIXELS = 5
_IRRELEVANT_LOGIT_FRACTION = 0.05

HeatmapFunction = Callable[[np.ndarray, list[int]], list[np.ndarray]]
"""From an image and class indices to one map of attribution per pixel for each class."""
LogitFunction = Callable[[frozenset[str]], np.ndarray]
"""From the objects that are removed from a scene to its logits."""


def run_benchmark(options: Options) -> None:
    if options.quick:
        files, _ = train_reference_model(options)  # the quick data sets are toy vehicles too
    else:
        files = train_model(options, generate_training_set(options))
    explainer = open_explainer(options, files.onnx_path)
    methods = {
        name: create_heatmap_function(options, files, explainer, name)
        for name in options.methods
        if name not in _PEER_MODULES or check_installed(_PEER_MODULES[name])
    }
    results = defaultdict(list)
    scenes = toy_vehicles.generate_scenes(options.scene_count, seed=3 if options.split == "test" else 4)
    for label, seed in itertools.islice(scenes, options.scene_count):
        compute_logits = functools.cache(functools.partial(compute_scene_logits, explainer, label, seed))
        for name, compute_heatmaps in methods.items():
            arguments = (explainer.card, label, seed, compute_heatmaps, compute_logits)
            results[name].append(
                load_or_compute(files.directory / f"scenes/{name}/{seed}.json", score_scene, *arguments)
            )
    for name, scene_results in results.items():
        print_scores(name, scene_results)


def generate_training_set(options: Options) -> Dataset:
    directory = options.work_directory / "datasets/funny_vehicles"
    if not directory.exists():
        rng = np.random.default_rng(0)
        with create_atomically(directory) as root:
            for index, (label, seed) in enumerate(toy_vehicles.generate_scenes(80, 0)):
                removed_count = rng.integers(1, 4) if rng.random() < 0.5 else 0
                removed = rng.permutation(OBJECTS)[:removed_count].tolist()
                (root / label).mkdir(parents=True, exist_ok=True)
                toy_vehicles.draw(label, seed, without=removed).image.save(root / label / f"{index:05}.png")
    return Dataset(directory.name, directory, directory)


def create_heatmap_function(
    options: Options, files: ModelFiles, explainer: sdk.Explainer, name: str
) -> HeatmapFunction:
    if name == "side":
        return lambda pixels, targets: [explainer.explain(pixels, target=target).heatmap() for target in targets]
    if name == "grad-cam":
        model = load_torch_model(files)
        return lambda pixels, targets: compute_class_activation_maps(model, pixels, targets, ["GradCAM"])["GradCAM"]
    if name == "lime":
        predict = create_predictor(files.onnx_path, options.threads)
        return functools.partial(compute_lime, predict, call_count=options.select(300, 20))
    settings = create_eeac(options, fill="blur" if name == "eeac-blur" else "black")

    def compute_eeac_heatmaps(pixels: np.ndarray, targets: list[int]) -> list[np.ndarray]:
        masks = create_quick_masks(options, pixels)
        heatmaps = []
        for target in targets:
            masks = explainer.explain(pixels, settings, target=target, masks=masks).concepts
            heatmaps.append(sum(concept.value / concept.area * concept.mask for concept in masks))
        return heatmaps

    return compute_eeac_heatmaps


def compute_scene_logits(explainer: sdk.Explainer, label: str, seed: int, removed: frozenset[str]) -> np.ndarray:
    return explainer.explain(toy_vehicles.draw(label, seed, explainer.card.preprocessing.size[0], removed).image).logits


def find_shared_parts(label: str, other_label: str) -> set[str]:
    return {part for part, own, other in zip(PARTS, CLASSES[label], CLASSES[other_label], strict=True) if own == other}


def find_sufficient_parts(label: str) -> list[set[str]]:
    """Return the minimal sets of parts that no other class has."""
    shared_sets = [find_shared_parts(label, other) for other in CLASSES if other != label]
    subsets = (set(parts) for size in range(1, len(PARTS) + 1) for parts in itertools.combinations(PARTS, size))
    sufficient_sets = [parts for parts in subsets if not any(parts <= shared for shared in shared_sets)]
    return [parts for parts in sufficient_sets if not any(other < parts for other in sufficient_sets)]


def find_contrast_labels(label: str) -> tuple[str, str]:
    """Return two classes that share disjoint sets of parts with this one, and as many parts as possible."""
    shared = {other: parts for other in CLASSES if other != label and (parts := find_shared_parts(label, other))}
    pairs = [
        (first, second) for first, second in itertools.combinations(shared, 2) if not shared[first] & shared[second]
    ]
    return max(pairs, key=lambda pair: len(shared[pair[0]] | shared[pair[1]]))


def score_scene(
    card: sdk.Card, label: str, seed: int, compute_heatmaps: HeatmapFunction, compute_logits: LogitFunction
) -> dict:
    """Return the protocol's scores. Those of completeness have a value for each of IMPORTANCE_FRACTIONS."""
    vehicle = toy_vehicles.draw(label, seed, card.preprocessing.size[0])
    contrast_labels = find_contrast_labels(label)
    targets = [card.labels.index(name) for name in (label, *contrast_labels)]
    heatmaps = compute_heatmaps(np.asarray(vehicle.image), targets)
    masks = {name: ndimage.binary_dilation(mask, iterations=_DILATION_PIXELS) for name, mask in vehicle.masks.items()}
    importance, *contrast_importances = ({name: values[masks[name]].sum() for name in OBJECTS} for values in heatmaps)

    logits = compute_logits(frozenset())
    prediction = logits.argmax()
    logit = logits[targets[0]]
    drops = {name: logit - compute_logits(frozenset([name]))[targets[0]] for name in OBJECTS}
    irrelevant = {name for name in OBJECTS if abs(drops[name]) < _IRRELEVANT_LOGIT_FRACTION * abs(logit)}
    sufficient_sets = find_sufficient_parts(label)
    scores = defaultdict(list)
    for threshold in IMPORTANCE_FRACTIONS * heatmaps[0].clip(0).sum():
        important = {name for name in OBJECTS if importance[name] > threshold}
        parts = frozenset(important) & frozenset(PARTS)
        scores["synthetic data check"].append(max(len(parts & subset) / len(subset) for subset in sufficient_sets))
        scores["preservation"].append(float(compute_logits(frozenset(PARTS) - parts).argmax() == prediction))
        scores["deletion"].append(float(compute_logits(parts).argmax() != prediction))
        scores["distractibility"].append(1 - len(important & irrelevant) / len(irrelevant) if irrelevant else 1.0)

    part_importances = [importance[part] for part in PARTS]
    part_drops = [drops[part] for part in PARTS]
    is_constant = not (np.ptp(part_importances) and np.ptp(part_drops))
    correlation = 0 if is_constant else stats.spearmanr(part_importances, part_drops).statistic
    # totals[i][j] is the importance, for contrast class j, of the parts that are shared with contrast class i.
    totals = [
        [sum(values[part] for part in find_shared_parts(label, other)) for values in contrast_importances]
        for other in contrast_labels
    ]
    return scores | {
        "correctness": (1 + correlation) / 2,
        "contrastivity": np.mean([totals[0][0] > totals[0][1], totals[1][1] > totals[1][0]]),
        "accuracy": float(prediction == targets[0]),
        "background independence": float("clutter" in irrelevant),
    }


def print_scores(method_name: str, scene_results: list[dict]) -> None:
    scores = {name: np.array([result[name] for result in scene_results]) for name in scene_results[0]}
    checks = (scores["synthetic data check"] + scores["preservation"] + scores["deletion"]) / 3
    scores["completeness"] = (checks + scores["distractibility"]) / 2
    best_index = scores["completeness"].mean(0).argmax()
    scores = {name: values[:, best_index] if values.ndim == 2 else values for name, values in scores.items()}
    print_heading(f"{method_name}, at an importance fraction of {IMPORTANCE_FRACTIONS[best_index]:.2f}")
    for name, values in scores.items():
        print_percentage(name, values)
    overall = (scores["completeness"] + scores["correctness"] + scores["contrastivity"]) / 3
    targets = [(">=", _MIN_SIDE_SCORE)] if method_name == "side" else []
    print_percentage("mean of completeness, correctness and contrastivity", overall, *targets)
