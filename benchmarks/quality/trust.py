"""How well `status` separates correct predictions from errors, and whether a requested precision is reached.

The baseline is a threshold on a dense head's softmax score that accepts as many images as `status` does.
"""

import tempfile
from pathlib import Path

import numpy as np

import export
import sdk
from benchmarks.baselines.dense_heads import predict_with_dense_heads
from benchmarks.harness.caching import load_or_compute
from benchmarks.harness.datasets import link_labeled_images, list_images, load_dataset, sample_images
from benchmarks.harness.models import ModelFiles, open_explainer, save_model, train_model
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import print_heading, print_percentage


def run_benchmark(options: Options) -> None:
    for name in options.datasets:
        dataset = load_dataset(options, name)
        files = train_model(options, dataset)
        paths = list_images(dataset.test_directory)
        result = load_or_compute(files.directory / "trust/default.json", classify_images, options, files, paths)
        dense_result = predict_with_dense_heads(files, dataset)["average"]
        is_decided = np.array(result["is_decided"])
        confidence_ranks = np.argsort(np.argsort(-np.array(dense_result["confidence"])))
        print_heading(dataset.name)
        print_percentage("decided", is_decided, (">=", 90))
        print_rejections("status", is_decided, np.array(result["is_correct"]))
        print_rejections("softmax", confidence_ranks < is_decided.sum(), np.array(dense_result["is_correct"]))
        for precision in options.select((0.9, 0.95), (0.05, 0.95)):
            cache_path = files.directory / f"trust/{precision}.json"
            result = load_or_compute(cache_path, evaluate_requested_precision, options, files, paths, precision)
            if "rejection" in result:
                print(f"precision={precision} was rejected: {result['rejection']}")
                continue
            decided_correct = np.array(result["is_correct"])[result["is_decided"]]
            print_percentage(f"precision={precision}: reached", decided_correct, (">=", 100 * precision))
            print_percentage("  decided", result["is_decided"])


def classify_images(options: Options, files: ModelFiles, paths: list[Path]) -> dict[str, list[bool]]:
    """Return each image's `is_decided` and `is_correct`."""
    result: dict[str, list[bool]] = {"is_decided": [], "is_correct": []}
    for path, explanation in zip(paths, open_explainer(options, files.onnx_path).explain_many(paths), strict=True):
        result["is_decided"].append(explanation.status == "decided")
        result["is_correct"].append(explanation.label == path.parent.name)
    return result


def evaluate_requested_precision(options: Options, files: ModelFiles, paths: list[Path], precision: float) -> dict:
    """Set the thresholds on a random half of the images, and classify the other half."""
    shuffled_paths = sample_images(paths, len(paths))
    model = export.load(files.checkpoint_path)
    with tempfile.TemporaryDirectory(dir=options.work_directory) as directory:
        link_labeled_images(Path(directory, "held_out"), shuffled_paths[::2])
        try:
            model = export.set_thresholds(model, precision, held_out=Path(directory, "held_out"))
        except sdk.SidelightError as error:
            return {"rejection": str(error)}
        return classify_images(options, save_model(options, model, Path(directory, "model")), shuffled_paths[1::2])


def print_rejections(title: str, is_accepted: np.ndarray, is_correct: np.ndarray) -> None:
    print_percentage(f"{title}: correct predictions rejected", ~is_accepted[is_correct])
    print_percentage(f"{title}: errors rejected", ~is_accepted[~is_correct])
    print_percentage(f"{title}: precision of the accepted predictions", is_correct[is_accepted])
