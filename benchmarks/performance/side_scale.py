"""SIDE with 1,000 classes: training time and memory by image count, and the latency of the head.

The backbone is one convolution, so nearly all of the cost is SIDE's own.
"""

import json
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import export
import sdk
from benchmarks.harness.caching import load_or_compute
from benchmarks.harness.options import Options
from benchmarks.harness.processes import run_python
from benchmarks.harness.reporting import print_metric
from benchmarks.harness.timing import compare_latencies

_GRID_LENGTH = 7
_CELL_LENGTH = 8
_EDGE_LENGTH = _GRID_LENGTH * _CELL_LENGTH
_TEST_IMAGE_COUNT = 200


class PatternDataset(torch.utils.data.Dataset):
    """Noise images in which three cells each show one of the class's two patterns."""

    def __init__(self, image_count: int, class_count: int) -> None:
        self._image_count = image_count
        shape = (class_count, 2, _CELL_LENGTH, _CELL_LENGTH, 3)
        self._patterns = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)

    def __len__(self) -> int:
        return self._image_count

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        """Any index gives an image, so those past the length serve as test images."""
        rng = np.random.default_rng([1, index])
        class_index = index % len(self._patterns)
        pixels = rng.integers(96, 160, (_EDGE_LENGTH, _EDGE_LENGTH, 3), np.uint8)
        for y, x in _CELL_LENGTH * rng.integers(_GRID_LENGTH, size=(3, 2)):
            pixels[y : y + _CELL_LENGTH, x : x + _CELL_LENGTH] = self._patterns[class_index, rng.integers(2)]
        return pixels, class_index


def run_benchmark(options: Options) -> None:
    class_count, channel_count = options.select((1000, 384), (10, 16))
    cpu_seconds = []
    for image_count in options.select((10_000, 100_000), (40, 400)):
        # The step count is proportional to the image count, so that both sizes make as many passes.
        arguments = (str(options.work_directory), image_count, class_count, channel_count, image_count // 20)
        measure = measure_training if options.quick else measure_training_in_subprocess
        result = load_or_compute(options.work_directory / f"side_scale/{image_count}.json", measure, *arguments)
        cpu_seconds.append(result["cpu_seconds"])
        print_metric(f"{image_count} images, {class_count} classes: training", result["cpu_seconds"], "CPU seconds")
        print_metric("  peak memory", result["peak_megabytes"], "MB", ("<", 4000))
        print_metric("  accuracy", 100 * result["accuracy"], "%")
        print_metric("  explain, with a backbone of one convolution", result["latency_ms"], "ms")
    print_metric("ten times the images: training time", cpu_seconds[1] / cpu_seconds[0], "×", ("<=", 11))


def measure_training_in_subprocess(*arguments: object) -> dict[str, float]:
    """A new process gives each run its own peak memory."""
    code = f"import json, {__name__} as module\nprint(json.dumps(module.measure_training(*{arguments!r})))"
    output, peak_megabytes = run_python(code)
    return json.loads(output.splitlines()[-1]) | {"peak_megabytes": peak_megabytes}


def measure_training(
    work_directory: str, image_count: int, class_count: int, channel_count: int, step_count: int
) -> dict[str, float]:
    torch.manual_seed(0)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, channel_count, _CELL_LENGTH, _CELL_LENGTH), torch.nn.ReLU())
    dataset = PatternDataset(image_count, class_count)
    recipe = export.Recipe(steps=step_count)
    size = (_EDGE_LENGTH, _EDGE_LENGTH)
    with tempfile.TemporaryDirectory(dir=work_directory) as directory:
        start_time = time.process_time()
        model = export.fit(backbone, dataset, recipe, size=size, hardware="cpu", int8=False, work=directory)
        cpu_seconds = time.process_time() - start_time
        export.to_onnx(model, Path(directory, "side.onnx"), precision="fp32", hardware="cpu")
        explainer = sdk.Explainer(Path(directory, "side.onnx"), "cpu")
    samples = [dataset[image_count + index] for index in range(_TEST_IMAGE_COUNT)]
    return {
        "cpu_seconds": cpu_seconds,
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000,
        "accuracy": float(np.mean([explainer.explain(pixels).label == str(index) for pixels, index in samples])),
        "latency_ms": compare_latencies({"explain": partial(explainer.explain, samples[0][0])}, 100)["explain"],
    }
