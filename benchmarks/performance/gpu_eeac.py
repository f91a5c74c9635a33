"""EEAC's latency on a GPU: a live module beside Captum's KernelSHAP, and a model file with the segmenter.

The classifier's weights are random, which does not affect the time.
"""

from functools import partial

import numpy as np
import timm
import torch

import export
import sdk
from benchmarks.baselines.attribution import normalize_pixels
from benchmarks.harness.concepts import create_grid_masks
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import print_metric
from benchmarks.harness.requirements import check_gpu_runtime, check_installed, require_gpu
from benchmarks.harness.timing import compare_latencies, measure_seconds
from export import toy_vehicles


def run_benchmark(options: Options) -> None:
    require_gpu()
    report_module(options)
    if check_gpu_runtime():
        report_model_file(options)


def report_module(options: Options) -> None:
    import cupy

    network = timm.create_model("resnet50").eval().cuda().half()
    explainer = sdk.Explainer(sdk.Classifier(network, resize="stretch"))
    pixels = np.asarray(toy_vehicles.draw("tanker", 0).image)
    masks = create_grid_masks(*pixels.shape[:2], (4, 6))
    explain = partial(explainer.explain, cupy.asarray(pixels), masks=masks)
    call_count = explain().calls
    jobs = {f"a module on CUDA, 24 given masks, {call_count} calls": explain}
    if check_installed("captum"):
        from captum.attr import KernelShap

        attribute = partial(
            KernelShap(lambda images: network(images).float().softmax(1)).attribute,
            normalize_pixels(network, pixels).cuda().half(),
            target=0,
            feature_mask=torch.tensor(masks[None, None]).cuda(),
            perturbations_per_eval=32,
        )
        for sample_count in (call_count, 10 * call_count):
            jobs[f"  Captum's KernelSHAP, {sample_count} calls"] = partial(attribute, n_samples=sample_count)
    for name, latency in compare_latencies(jobs, options.select(10, 1)).items():
        print_metric(name, latency, "ms")


def report_model_file(options: Options) -> None:
    """This uses the segmenter that `sidelight export-sam` wrote to the cache."""
    import cupy

    model_path = options.work_directory / "gpu_resnet50.onnx"
    export.to_onnx(timm.create_model("resnet50"), model_path, precision="fp16", hardware="gpu")
    explainer = sdk.Explainer(model_path, "cuda")
    try:
        explainer.get_provenance("eeac")
    except sdk.ModelError as error:
        print(f"Not run: the measurements that need a segmenter. {error}")
        return
    explainer.warmup()
    frames = [
        cupy.asarray(np.asarray(toy_vehicles.draw(*scene, size=512).image))
        for scene in toy_vehicles.generate_scenes(2, 0)
    ]
    seconds = np.median([measure_seconds(explainer.explain, frame) for frame in frames])
    print_metric(f"{explainer.runtime}, with segmentation", 1000 * seconds, "ms", ("<", 100))
