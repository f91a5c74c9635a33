"""Cooperative games with known Shapley values, from real images, SAM's concepts and real classifiers.

An exact game stores the value of every coalition. A larger one stores a long run of paired KernelSHAP, which shares
no code with Sidelight's estimator.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

import sdk
from benchmarks.baselines.shapley import compute_exact_values, enumerate_coalitions, estimate_paired_kernel_shap
from benchmarks.harness.caching import create_atomically
from benchmarks.harness.concepts import explain_concepts, get_concept_masks
from benchmarks.harness.datasets import list_images
from benchmarks.harness.models import export_classifier, open_explainer
from benchmarks.harness.options import Options

MAX_EXACT_CONCEPT_COUNT = 12
_REFERENCE_PAIR_COUNT = 5000


@dataclass(frozen=True)
class ReferenceGame:
    path: Path
    evaluate: Callable[[np.ndarray], np.ndarray]
    """From bool [coalitions, concepts] to the class's scores."""
    masks: np.ndarray
    """bool [concepts, height, width] of the classifier's input."""
    true_values: np.ndarray
    tanh_values: np.ndarray
    """The estimate of the paper's tanh surrogate."""


def load_games(options: Options, specifications: list[tuple[str, int]], seed: int) -> Iterator[ReferenceGame]:
    """Yield a game for each (classifier name, concept count), which is created on first use."""
    imagenet = list_images(options.data_directory / "imagenet100")
    coco = list_images(options.data_directory / "coco40")
    # The Gaussian process's priors were tuned on the other halves of the two directories.
    candidates = imagenet[1::4] + imagenet[2::4] + coco[2::4] + coco[3::4]
    candidates = [candidates[index] for index in np.random.default_rng(seed).permutation(len(candidates))]
    for index, (classifier_name, concept_count) in enumerate(specifications):
        explainer = open_explainer(options, export_classifier(options, classifier_name, "int8"))
        path = options.work_directory / "games" / f"{classifier_name}-{concept_count}-{seed}-{index}.npz"
        if not path.exists():
            arrays = _create_game(options, explainer, candidates[index :: len(specifications)], concept_count)
            with create_atomically(path) as temporary_path:
                np.savez_compressed(temporary_path, **arrays)
        yield _load_game(options, explainer, path)


def _load_game(options: Options, explainer: sdk.Explainer, path: Path) -> ReferenceGame:
    arrays = dict(np.load(path))
    concept_count = len(arrays["true_values"])
    masks = arrays["input_labels"] == np.arange(concept_count)[:, None, None]

    def look_up_scores(coalitions: np.ndarray) -> np.ndarray:
        return arrays["scores"][coalitions @ 2 ** np.arange(concept_count)]

    evaluate = look_up_scores
    if "scores" not in arrays:
        evaluate = explainer.game(options.data_directory / str(arrays["image"]), masks=arrays["labels"])
    return ReferenceGame(path, evaluate, masks, arrays["true_values"], arrays["tanh_values"])


def _create_game(options: Options, explainer: sdk.Explainer, candidates: list[Path], concept_count: int) -> dict:
    """Use the first image that has nearly `concept_count` concepts, or else the last one."""
    for image_path in candidates:
        explanation = explain_concepts(options, explainer, image_path)
        if len(explanation.concepts) >= min(concept_count - 2, 20):
            break
    masks = get_concept_masks(explanation)
    labels = _adjust_concept_count(np.where(masks.any(0), masks.argmax(0), -1), concept_count).astype(np.int32)
    input_size = explainer.card.preprocessing.size[::-1]
    paper_settings = sdk.EEAC(surrogate="tanh", budget=options.select(None, 32))
    arrays = {
        "image": str(image_path.relative_to(options.data_directory)),
        "labels": labels,
        "input_labels": Image.fromarray(labels).resize(input_size, Image.Resampling.NEAREST, explanation.region),
        "tanh_values": explainer.explain(image_path, paper_settings, masks=labels).values,
    }
    game = explainer.game(image_path, masks=labels)
    if concept_count > MAX_EXACT_CONCEPT_COUNT:
        pair_count = options.select(_REFERENCE_PAIR_COUNT, 32)
        return arrays | {"true_values": estimate_paired_kernel_shap(game, concept_count, pair_count, seed=2**31)}
    scores = game(enumerate_coalitions(concept_count))
    return arrays | {"scores": scores, "true_values": compute_exact_values(scores)}


def _adjust_concept_count(labels: np.ndarray, concept_count: int) -> np.ndarray:
    """Merge the smallest concepts into their neighbors, or halve the largest. Label −1 is outside the model's crop."""
    while (areas := np.bincount(labels[labels >= 0])).size != concept_count:
        if areas.size < concept_count:
            rows, columns = np.nonzero(labels == areas.argmax())
            coordinates = rows if np.ptp(rows) > np.ptp(columns) else columns
            is_second_half = coordinates > np.median(coordinates)
            labels[rows[is_second_half], columns[is_second_half]] = areas.size
        else:
            removed = labels == areas.argmin()
            _, nearest = ndimage.distance_transform_edt(removed | (labels < 0), return_indices=True)
            labels[removed] = labels[tuple(nearest)][removed]
            labels[labels > areas.argmin()] -= 1
    return labels
