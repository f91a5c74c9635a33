"""Whether SIDE declines to decide images that are unlike its training data, and still decides ordinary ones.

Unseen classes are measured with a second model, trained without every fifth class.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

import sdk
from benchmarks.harness.caching import load_or_compute
from benchmarks.harness.datasets import Dataset, create_subset, list_images, load_dataset, sample_images
from benchmarks.harness.models import ModelFiles, get_backbone_name, open_explainer, train_model
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import Target, print_heading, print_metric, print_percentage

# Inclusive ranges of the WordNet IDs of ImageNet's birds, which are not unrelated to cub50.
_BIRD_ID_RANGES = (("n01514668", "n01622779"), ("n01795545", "n01860187"), ("n02002556", "n02058221"))
_CONSTANT_COLORS = ("black", "gray", "white", "red", "green", "blue", "yellow", "skyblue", "saddlebrown")


def run_benchmark(options: Options) -> None:
    for name in options.datasets:
        dataset = load_dataset(options, name)
        files = train_model(options, dataset)
        paths = sample_images(list_images(dataset.test_directory), options.image_count)
        print_heading(f"{dataset.name}, {get_backbone_name(options)}")
        ordinary = classify_group(options, files, "ordinary", paths)
        print_percentage("ordinary images: decided", [record["status"] == "decided" for record in ordinary], (">=", 90))
        print_percentage("  unknown", [record["status"] == "unknown" for record in ordinary])
        groups = {
            "unrelated": (sample_images(list_unrelated_images(options, name), options.image_count), 95),
            "constant": ([Image.new("RGB", (224, 224), color) for color in _CONSTANT_COLORS], 100),
            "noise": (list(generate_noise_images()), 100),
        }
        for title, (images, min_percentage) in groups.items():
            records = classify_group(options, files, title, images)
            print_rejections(f"{title} images", records, ordinary, (">=", min_percentage))
        report_unseen_classes(options, dataset)


def report_unseen_classes(options: Options, dataset: Dataset) -> None:
    train_paths = list_images(dataset.train_directory)
    test_paths = list_images(dataset.test_directory)
    unseen_labels = set(sorted({path.parent.name for path in train_paths})[2::5])
    subset = create_subset(
        options,
        f"{dataset.name}-seen",
        [path for path in train_paths if path.parent.name not in unseen_labels],
        [path for path in test_paths if path.parent.name not in unseen_labels],
    )
    files = train_model(options, subset)
    seen_paths = sample_images(list_images(subset.test_directory), options.image_count)
    unseen_paths = sample_images(
        [path for path in test_paths if path.parent.name in unseen_labels], options.image_count
    )
    seen = classify_group(options, files, "seen", seen_paths)
    title = f"unseen classes ({len(unseen_labels)})"
    print_rejections(title, classify_group(options, files, "unseen", unseen_paths), seen, (">=", 60))
    print_percentage("  that model's own classes: decided", [r["status"] == "decided" for r in seen], (">=", 90))


def list_unrelated_images(options: Options, dataset_name: str) -> list[Path]:
    """Return the ImageNet, COCO and road images, without ImageNet's birds for a data set of birds."""
    paths = [
        path for name in ("imagenet100", "coco40", "dashcam") for path in list_images(options.data_directory / name)
    ]
    if not dataset_name.startswith("cub"):
        return paths
    return [path for path in paths if not any(first <= path.name[:9] <= last for first, last in _BIRD_ID_RANGES)]


def generate_noise_images() -> Iterator[Image.Image]:
    """Yield uniform and Gaussian noise, in color and in gray, at three grain sizes."""
    rng = np.random.default_rng(0)
    for edge_length in (224, 112, 56):
        for shape in ((edge_length, edge_length, 3), (edge_length, edge_length)):
            for values in (rng.uniform(0, 256, shape), rng.normal(128, 40, shape), rng.normal(128, 10, shape)):
                image = Image.fromarray(values.clip(0, 255).astype(np.uint8)).convert("RGB")
                yield image.resize((224, 224), Image.Resampling.NEAREST)


def classify_group(options: Options, files: ModelFiles, name: str, images: Sequence[Path | Image.Image]) -> list[dict]:
    """Return each image's `status` and `novelty`, cached under the group's name and size."""

    def classify_images() -> list[dict]:
        explainer: sdk.Explainer = open_explainer(options, files.onnx_path)
        return [{"status": item.status, "novelty": item.novelty} for item in explainer.explain_many(images)]

    return load_or_compute(files.directory / f"novelty/{name}-{len(images)}.json", classify_images)


def print_rejections(title: str, records: list[dict], ordinary_records: list[dict], target: Target) -> None:
    print_percentage(f"{title}: not decided", [record["status"] != "decided" for record in records], target)
    print_percentage("  unknown", [record["status"] == "unknown" for record in records])
    is_novel = [True] * len(records) + [False] * len(ordinary_records)
    print_metric("  AUROC of novelty", roc_auc_score(is_novel, [r["novelty"] for r in records + ordinary_records]))
