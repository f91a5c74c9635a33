"""The agreement between a fine-tuned classifier and the SIDE model that is converted from it with no labels."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

import export
import sdk
from benchmarks.baselines.finetuned_classifier import train_classifier
from benchmarks.harness.caching import compute_key
from benchmarks.harness.datasets import Dataset, link_repeated_images, list_images, load_dataset
from benchmarks.harness.evaluation import predict_labels
from benchmarks.harness.models import TORCH_DEVICE, ModelFiles, create_recipe, open_explainer, save_model
from benchmarks.harness.options import RESNET18, TINY_RESNET, Options
from benchmarks.harness.reporting import print_heading, print_metric, print_percentage

_EDGE_LENGTHS = {"signs": 112, "cub50": 224}
_STEP_COUNT = 400
_QUICK_STEP_COUNT = 10
_MIN_AGREEMENT = 99
_MAX_POINTS_LOST = 0.3


def run_benchmark(options: Options) -> None:
    architecture = options.select(RESNET18, TINY_RESNET)
    first_seed = create_recipe(options).seed
    for name in (name for name in options.datasets if name in _EDGE_LENGTHS):
        dataset = load_dataset(options, name)
        edge_length = options.size or _EDGE_LENGTHS[name]
        directory = options.work_directory / "conversion" / f"{dataset.name}-{architecture}-{edge_length}"
        step_count = options.select(_STEP_COUNT, _QUICK_STEP_COUNT)
        classifier = train_classifier(architecture, dataset, edge_length, step_count, directory / "weights.pth")
        paths = list_images(dataset.test_directory)
        true_labels = np.array([path.parent.name for path in paths])
        original_labels = _predict_with_classifier(classifier, paths)
        is_original_correct = original_labels == true_labels
        for seed in range(first_seed, first_seed + options.seed_count):
            files = _convert_classifier(options, classifier, dataset, directory, seed)
            labels = predict_labels(options, files, paths)
            is_equal = labels == original_labels
            precision = open_explainer(options, files.onnx_path).card.precision
            print_heading(f"{dataset.name}, {architecture}, seed {seed}, {precision}")
            print_percentage("the original's accuracy", is_original_correct)
            print_percentage("agreement", is_equal)
            print_percentage(
                "agreement where the original is correct", is_equal[is_original_correct], (">=", _MIN_AGREEMENT)
            )
            points_lost = 100 * (is_original_correct.mean() - (labels == true_labels).mean())
            print_metric("accuracy below the original's", points_lost, "points", ("<=", _MAX_POINTS_LOST))


def _convert_classifier(
    options: Options, classifier: sdk.Classifier, dataset: Dataset, directory: Path, seed: int
) -> ModelFiles:
    recipe = create_recipe(options, seed=seed)
    files = ModelFiles(directory / compute_key(recipe, options.precision, options.training_hardware))
    if not files.directory.exists():
        paths = list_images(dataset.train_directory)
        link_repeated_images(directory / "unlabeled", paths, len(paths))
        model = export.convert_classifier(
            classifier,
            directory / "unlabeled",
            recipe,
            drop_missing_classes=options.quick,  # a barely trained classifier predicts few classes
            hardware=options.training_hardware,
            int8=options.precision != "fp32",
            work=directory / "features",
        )
        save_model(options, model, files.directory)
    return files


@torch.no_grad()
def _predict_with_classifier(classifier: sdk.Classifier, paths: list[Path]) -> np.ndarray:
    """Return the top label for each image, with torchvision's preprocessing."""
    steps = [
        transforms.Resize(classifier.resize),
        transforms.CenterCrop(classifier.size),
        transforms.ToTensor(),
        transforms.Normalize(classifier.mean, classifier.std),
    ]
    transform = transforms.Compose(steps)
    inputs = (transform(Image.open(path).convert("RGB"))[None].to(TORCH_DEVICE) for path in paths)
    return np.array(classifier.labels)[[int(classifier.model(batch).argmax()) for batch in inputs]]
