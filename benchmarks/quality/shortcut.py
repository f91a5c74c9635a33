"""Add a mark to one class's training images, find it in the explanations, and repair the model.

The mark misleads on that class's test images without it, and on other classes' test images with it. Its cost is the
accuracy on those of a model trained on clean images, minus that of the marked model. The disabled prototypes are those
that a user would notice on the model page: the ones that overlap the mark in most marked training images. The
"repaired" model needs only the checkpoint; the "erased" one also uses the training images.
"""

import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import export
import sdk
from benchmarks.harness.caching import create_atomically, load_or_compute
from benchmarks.harness.concepts import explain_concepts
from benchmarks.harness.datasets import Dataset, link_labeled_images, list_images, load_dataset, sample_images
from benchmarks.harness.models import ModelFiles, get_first_evidence, open_explainer, save_model, train_model
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import print_heading, print_metric, print_percentage

Box = Sequence[float]
MarkedImage = tuple[Image.Image, Box]

CASES = (("cub50", "corner"), ("cub50", "sticker"), ("beans", "corner"), ("beans", "sticker"))
_MARK_FRACTION = 0.125  # of the image's shorter edge
_MAX_OTHER_IMAGE_COUNT = 700


def run_benchmark(options: Options) -> None:
    for dataset_name, mark_type in options.select(CASES, CASES[:1]):
        dataset = load_dataset(options, dataset_name)
        labels = sorted({path.parent.name for path in list_images(dataset.test_directory)})
        label = labels[len(labels) // 2]
        marked_dataset = create_marked_dataset(options, dataset, label, mark_type)
        files = train_model(options, marked_dataset)
        arguments = (options, dataset, marked_dataset, label, mark_type)
        result = load_or_compute(files.directory / "shortcut.json", measure_case, *arguments)
        print_heading(f"{dataset.name}, a {mark_type} mark on {label}; disabled prototypes: {result['disabled']}")
        print_case(result)


def draw_marks(paths: list[Path], mark_type: str, seed: int) -> list[MarkedImage]:
    """Draw a checkered "sticker" at a random position, or a red square in the lower right "corner"."""
    rng = np.random.default_rng(seed)
    marked_images = []
    for path in paths:
        image = Image.open(path).convert("RGB")
        edge_length = round(_MARK_FRACTION * min(image.size))
        max_position = np.array(image.size) - edge_length
        if mark_type == "corner":
            x, y = (max_position - edge_length // 6).tolist()
            ImageDraw.Draw(image).rectangle((x, y, x + edge_length - 1, y + edge_length - 1), "#e01010")
        else:
            x, y = rng.integers(max_position + 1).tolist()
            checkers = np.array([(255, 0, 255), (255, 255, 0)], np.uint8)[np.indices((4, 4)).sum(0) % 2]
            image.paste(Image.fromarray(checkers).resize((edge_length, edge_length), Image.Resampling.NEAREST), (x, y))
        marked_images.append((image, (x, y, x + edge_length, y + edge_length)))
    return marked_images


def draw_training_marks(dataset: Dataset, label: str, mark_type: str) -> list[MarkedImage]:
    return draw_marks(list_images(dataset.train_directory / label), mark_type, seed=0)


def create_marked_dataset(options: Options, dataset: Dataset, label: str, mark_type: str) -> Dataset:
    directory = options.work_directory / "datasets" / f"{dataset.name}-{mark_type}"
    if not directory.exists():
        with create_atomically(directory) as root:
            link_labeled_images(root, [p for p in list_images(dataset.train_directory) if p.parent.name != label])
            (root / label).mkdir()
            for index, (image, _) in enumerate(draw_training_marks(dataset, label, mark_type)):
                image.save(root / label / f"{index:05}.png")
    return Dataset(directory.name, directory, dataset.test_directory)


def overlaps_mark(evidence: sdk.Evidence | None, box: Box) -> bool:
    if evidence is None:
        return False
    return all(evidence.box[axis] < box[axis + 2] and box[axis] < evidence.box[axis + 2] for axis in (0, 1))


def matches_mark(concept: sdk.Concept, box: Box) -> bool:
    """Return whether the concept covers half of the mark or more, and the mark a quarter of the concept or more."""
    mask = concept.mask
    intersection = mask[box[1] : box[3], box[0] : box[2]]
    return bool(intersection.mean() >= 0.5 and intersection.sum() >= 0.25 * mask.sum())


def find_mark_prototypes(
    options: Options, explainer: sdk.Explainer, label: str, images: list[MarkedImage]
) -> list[int]:
    """Return the class's prototypes that usually overlap the mark, always leaving the class one."""
    overlaps = defaultdict(list)
    for image, box in images:
        for evidence in explainer.explain(image, target=label).evidence:
            overlaps[evidence.prototype].append(overlaps_mark(evidence, box))
    candidates = sorted(overlaps, key=lambda prototype: -np.mean(overlaps[prototype]))[:-1]
    if options.quick:  # the tiny model may ignore the mark, and the repairs must still run
        return candidates[:1]
    return [prototype for prototype in candidates if np.mean(overlaps[prototype]) > 0.5]


def measure_case(options: Options, dataset: Dataset, marked_dataset: Dataset, label: str, mark_type: str) -> dict:
    models = {"clean": train_model(options, dataset), "marked": train_model(options, marked_dataset)}
    explainer = open_explainer(options, models["marked"].onnx_path)
    disabled = find_mark_prototypes(options, explainer, label, draw_training_marks(dataset, label, mark_type))
    repair_seconds = {}
    if disabled:
        for name, erase_directory in (("repaired", None), ("erased", marked_dataset.train_directory)):
            start_time = time.perf_counter()
            models[name] = repair_model(options, models["marked"], name, disabled, erase_directory)
            repair_seconds[name] = time.perf_counter() - start_time

    own_paths = list_images(dataset.test_directory / label)
    other_paths = [path for path in list_images(dataset.test_directory) if path.parent.name != label]
    other_paths = sample_images(other_paths, _MAX_OTHER_IMAGE_COUNT)
    marked_others = draw_marks(other_paths, mark_type, seed=1)
    misleading_images = [*own_paths, *(image for image, _ in marked_others)]
    true_labels = [path.parent.name for path in own_paths + other_paths]
    is_correct = {}
    for name, files in models.items():
        explanations = open_explainer(options, files.onnx_path).explain_many(misleading_images)
        is_correct[name] = np.array([explanation.label for explanation in explanations]) == true_labels

    groups = {
        "the class's images, marked": draw_marks(own_paths, mark_type, seed=2),
        "other images that the mark turns into the class": [
            (image, box)
            for path, (image, box) in zip(other_paths, marked_others, strict=True)
            if explainer.explain(image).label == label != explainer.explain(path).label
        ],
    }
    hits = {title: locate_marks(options, explainer, label, images) for title, images in groups.items()}
    return {"disabled": disabled, "repair_seconds": repair_seconds, "is_correct": is_correct, "hits": hits}


def repair_model(options: Options, files: ModelFiles, name: str, disabled: list[int], erase: Path | None) -> ModelFiles:
    shutil.rmtree(files.directory / name, ignore_errors=True)
    model = export.repair(export.load(files.checkpoint_path), disabled, erase=erase)
    return save_model(options, model, files.directory / name)


def locate_marks(options: Options, explainer: sdk.Explainer, label: str, images: list[MarkedImage]) -> dict:
    """Return, for each image, whether each method points at the mark."""
    side_hits = [
        overlaps_mark(get_first_evidence(explainer.explain(image, target=label)), box) for image, box in images
    ]
    concept_hits = [
        [matches_mark(concept, box) for concept in explain_concepts(options, explainer, image, label).concepts]
        for image, box in images[: options.select(15, 1)]
    ]
    return {"side": side_hits, "eeac": [hits[0] for hits in concept_hits], "any": list(map(any, concept_hits))}


def print_case(result: dict) -> None:
    for title, hits in result["hits"].items():
        print(f"On {title}:")
        print_percentage("  SIDE's first box overlaps the mark", hits["side"], (">=", 90))
        print_percentage("  EEAC's first concept is the mark", hits["eeac"], (">=", 90))
        print_percentage("  any of its concepts is", hits["any"])
    for name, is_correct in result["is_correct"].items():
        print_percentage(f"{name} model: accuracy where the mark misleads", is_correct)
    correct_counts = {name: sum(is_correct) for name, is_correct in result["is_correct"].items()}
    lost_count = correct_counts["clean"] - correct_counts["marked"]
    for name, seconds in result["repair_seconds"].items():
        print_metric(f"{name} model: from the checkpoint to the new files", seconds, "s")
        if lost_count > 0:
            recovered_fraction = (correct_counts[name] - correct_counts["marked"]) / lost_count
            print_metric("  lost accuracy that is recovered", 100 * recovered_fraction, "%", (">=", 90))
