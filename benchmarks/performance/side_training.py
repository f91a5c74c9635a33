"""The time from labeled images to a model file, with no cached features, beside one PyTorch pass over the images."""

import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import sdk
from benchmarks.harness.datasets import list_images, load_dataset
from benchmarks.harness.models import (
    ModelFiles,
    create_recipe,
    fit_model,
    load_torch_model,
    require_backbone,
    save_model,
)
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import print_metric
from benchmarks.harness.timing import measure_seconds


def run_benchmark(options: Options) -> None:
    dataset = load_dataset(options, "cub50")
    with tempfile.TemporaryDirectory(dir=options.work_directory) as directory:
        start_time = time.perf_counter()
        model = fit_model(require_backbone(options), dataset, create_recipe(options), work=Path(directory, "features"))
        files = save_model(options, model, Path(directory, "model"))
        training_seconds = time.perf_counter() - start_time
        pass_seconds = measure_pytorch_pass(options, files, list_images(dataset.train_directory))
    print_metric(f"{dataset.name}: training and export", training_seconds, "s")
    print_metric("one PyTorch fp32 pass", pass_seconds, "s")
    print_metric("training over that pass", training_seconds / pass_seconds, "×", ("<=", 1.5))


def measure_pytorch_pass(options: Options, files: ModelFiles, paths: list[Path]) -> float:
    """Return the seconds, with decoding, at the batch size and memory format that are fastest on a sample."""
    backbone = load_torch_model(files, "cpu").backbone
    preprocessing = sdk.Explainer(files.onnx_path, "cpu").card.preprocessing

    @torch.no_grad()
    def run_pass(paths: list[Path], batch_size: int, memory_format: torch.memory_format) -> None:
        backbone.to(memory_format=memory_format)
        for start in range(0, len(paths), batch_size):
            pixels = np.stack([sdk.preprocess_image(path, preprocessing) for path in paths[start : start + batch_size]])
            backbone((torch.from_numpy(pixels).permute(0, 3, 1, 2) / 64 - 2).contiguous(memory_format=memory_format))

    sample = paths[: options.select(32, 2)]
    configurations = itertools.product((1, 4, 16), (torch.contiguous_format, torch.channels_last))
    fastest = min(configurations, key=lambda configuration: measure_seconds(run_pass, sample, *configuration))
    return measure_seconds(run_pass, paths, *fastest)
