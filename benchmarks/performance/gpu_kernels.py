"""Each CUDA kernel beside the same work in PyTorch or CuPy operations.

This is the one benchmark that imports private modules: the kernels, and the frame type that they take.
"""

from functools import partial

import numpy as np
import torch

from benchmarks.harness.options import Options
from benchmarks.harness.reporting import print_metric
from benchmarks.harness.requirements import require_gpu
from benchmarks.harness.timing import Job, compare_latencies
from sdk.imaging.decoding import read_image
from sdk.kernels.compose import Composer
from sdk.kernels.permutations import Surrogate, compute_marginal_contributions
from sdk.kernels.resize import Crop, resize_crops

_EDGE_LENGTH = 224
_BATCH_SIZE = 32
_CONCEPT_COUNT = 24
_PERMUTATION_COUNT = 2048


def run_benchmark(options: Options) -> None:
    require_gpu()
    import cupy

    def run_synchronously(job: Job) -> None:
        job()
        cupy.cuda.Device().synchronize()

    rng = np.random.default_rng(0)
    cases = {
        "resizing a 1080p frame": create_resize_jobs(rng),
        f"composing {_BATCH_SIZE} coalitions": create_compose_jobs(rng),
        f"{_PERMUTATION_COUNT:,} permutations": create_permutation_jobs(rng),
    }
    for name, (kernel_job, library_job) in cases.items():
        jobs = {"kernel": partial(run_synchronously, kernel_job), "library": partial(run_synchronously, library_job)}
        latencies = compare_latencies(jobs, options.select(100, 2))
        speedup = latencies["library"] / latencies["kernel"]
        print_metric(f"{name}, {latencies['kernel']:.3f} ms: speedup over library operations", speedup, "×", (">=", 2))


def create_resize_jobs(rng: np.random.Generator) -> tuple[Job, Job]:
    import cupy

    pixels = cupy.asarray(rng.integers(256, size=(1080, 1920, 3), dtype=np.uint8))
    frame = read_image(pixels)
    tensor = torch.from_dlpack(pixels)
    output = cupy.empty((1, _EDGE_LENGTH, _EDGE_LENGTH, 3), np.uint8)

    def resize_with_torch() -> torch.Tensor:
        planes = tensor.permute(2, 0, 1)[None].float()
        planes = torch.nn.functional.interpolate(planes, _EDGE_LENGTH, mode="bilinear", antialias=True)
        return planes.round().byte().permute(0, 2, 3, 1).contiguous()

    return partial(resize_crops, [Crop(frame, frame.box, frame.box)], output), resize_with_torch


def create_compose_jobs(rng: np.random.Generator) -> tuple[Job, Job]:
    import cupy

    image = rng.integers(256, size=(_EDGE_LENGTH, _EDGE_LENGTH, 3), dtype=np.uint8)
    labels = np.indices(image.shape[:2]).sum(0) * _CONCEPT_COUNT // (2 * _EDGE_LENGTH)
    coalitions = rng.random((_BATCH_SIZE, _CONCEPT_COUNT)) < 0.5
    device_image, device_fill, device_labels = map(cupy.asarray, (image, image // 2, labels))
    output = cupy.empty((_BATCH_SIZE, *image.shape), np.uint8)

    def compose_with_cupy() -> object:
        return cupy.where(cupy.asarray(coalitions)[:, device_labels, None], device_image, device_fill)

    return partial(Composer(image, image // 2, labels), coalitions, output), compose_with_cupy


def create_permutation_jobs(rng: np.random.Generator) -> tuple[Job, Job]:
    import cupy

    shapes = (128, (_CONCEPT_COUNT, 128), (128, 1))
    bias, weights, readout = (rng.normal(0, 0.2, shape).astype(np.float32) for shape in shapes)
    surrogate = Surrogate(bias, weights, "decay", readout, np.zeros(1), "sigmoid")

    def evaluate_with_cupy() -> np.ndarray:
        ranks = cupy.random.random((_PERMUTATION_COUNT, _CONCEPT_COUNT), np.float32).argsort(1)
        coalitions = (ranks[:, None] < cupy.arange(_CONCEPT_COUNT + 1)[:, None]).astype(np.float32)
        logits = cupy.exp(-(coalitions @ cupy.asarray(weights) + cupy.asarray(bias))) @ cupy.asarray(readout)
        return cupy.take_along_axis(cupy.diff(1 / (1 + cupy.exp(-logits[..., 0]))), ranks, 1).get()

    return partial(compute_marginal_contributions, surrogate, 0, _PERMUTATION_COUNT, 0, 0), evaluate_with_cupy
