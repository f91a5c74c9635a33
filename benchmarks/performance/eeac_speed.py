"""EEAC's time and memory with default settings, beside the paper's recipe on the same cores."""

import cProfile
import pstats
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import timm
from PIL import Image
from scipy.special import expit

import sdk
from benchmarks.baselines.bare_model import BareSession
from benchmarks.harness.concepts import create_eeac, create_quick_masks, explain_concepts, export_segmenter
from benchmarks.harness.datasets import list_images
from benchmarks.harness.models import export_classifier
from benchmarks.harness.options import Options
from benchmarks.harness.processes import measure_command_memory, run_command
from benchmarks.harness.reporting import print_metric
from benchmarks.harness.timing import compare_latencies, measure_seconds

_PAPER_PERMUTATION_COUNT = 50_000


def run_benchmark(options: Options) -> None:
    paths = list_images(options.data_directory / "imagenet100")[::16]
    paths += list_images(options.data_directory / "coco40")[::10]
    paths = [*paths[: options.select(None, 1)], options.data_directory / "dashcam/test5.jpg"]
    median_seconds = {precision: report_latency(options, precision, paths) for precision in ("int8", "fp32")}
    report_memory(options, paths[-1])
    report_estimator_scaling(options)
    paper_seconds = measure_paper_recipe(options, paths[-2])
    print_metric("the paper's recipe, one image", paper_seconds, "s")
    for precision, seconds in median_seconds.items():
        print_metric(f"  over the default in {precision}", paper_seconds / seconds, "×", (">=", 50))


def create_command_arguments(options: Options, precision: str, image_path: Path) -> list[object]:
    """Return the arguments of `sidelight` that explain an image as a PNG file."""
    model_path = export_classifier(options, options.classifier, precision)
    arguments = ["explain", model_path, image_path, "-o", options.work_directory / "explanation.png", "--device", "cpu"]
    if not options.quick:
        return [*arguments, "--segmenter", create_eeac(options).segmenter]
    np.save(options.work_directory / "masks.npy", create_quick_masks(options, image_path))
    return [*arguments, "--masks", options.work_directory / "masks.npy"]


def report_latency(options: Options, precision: str, paths: list[Path]) -> float:
    """Return the median seconds for an image."""
    explainer = sdk.Explainer(export_classifier(options, options.classifier, precision), "cpu")
    explainer.warmup(create_eeac(options))
    session = BareSession(export_classifier(options, options.classifier, "int8"))
    bare_job = partial(session.compute_logits, sdk.preprocess_image(paths[0], explainer.card.preprocessing)[None])
    durations = []
    equivalent_calls = []
    for path in paths:
        bare_seconds = compare_latencies({"bare": bare_job}, options.select(20, 1))["bare"] / 1000
        durations.append(measure_seconds(explain_concepts, options, explainer, path))
        equivalent_calls.append(durations[-1] / bare_seconds)
    print_metric(f"{precision}: median of {len(paths)} images", np.median(durations), "s")
    print_metric("  maximum", max(durations), "s")
    print_metric("  in bare int8 calls", np.median(equivalent_calls), "", ("<=", 400))
    overheads = [measure_overhead_fraction(options, explainer, path) for path in paths]
    print_metric("  time outside ONNX Runtime", 100 * np.median(overheads), "%", ("<", 15))
    command_seconds = measure_seconds(run_command, *create_command_arguments(options, precision, paths[-2]))
    print_metric("  the command, from a cold start to a PNG file", command_seconds, "s")
    return float(np.median(durations))


def measure_overhead_fraction(options: Options, explainer: sdk.Explainer, path: Path) -> float:
    """Return the fraction of time outside ONNX Runtime's `run`. It includes the profiler's own overhead."""
    profiler = cProfile.Profile()
    total_seconds = measure_seconds(profiler.runcall, explain_concepts, options, explainer, path)
    runtime_seconds = sum(
        cumulative_seconds
        for (file_name, _, function_name), (*_, cumulative_seconds, _) in pstats.Stats(profiler).stats.items()
        if file_name.endswith("onnxruntime_inference_collection.py") and function_name.startswith("run")
    )
    if not runtime_seconds:
        raise RuntimeError("The profile has no call of ONNX Runtime's `run`.")
    return 1 - runtime_seconds / total_seconds


def report_memory(options: Options, image_path: Path) -> None:
    width, height = options.select((8000, 6000), (320, 240))
    large_path = options.work_directory / "large.jpg"
    Image.open(image_path).resize((width, height)).save(large_path)
    cases = {"a road frame": (image_path, 128), f"{width}×{height}": (large_path, options.select(2048, 32))}
    for name, (path, budget) in cases.items():
        megabytes = measure_command_memory(*create_command_arguments(options, "int8", path), "--budget", budget)
        print_metric(f"peak memory: {name}, budget={budget}", megabytes, "MB", ("<", 1500))


def report_estimator_scaling(options: Options) -> None:
    for concept_count in options.select((20, 40, 80, 128), (10,)):
        weights = np.random.default_rng(0).normal(size=concept_count)
        tracemalloc.start()
        start_time = time.perf_counter()
        sdk.shapley(lambda coalitions, weights=weights: expit(coalitions @ weights), concept_count)
        seconds = time.perf_counter() - start_time
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        print_metric(f"the estimator alone, {concept_count} concepts, in {megabytes:.0f} MB", seconds, "s")


def measure_paper_recipe(options: Options, path: Path) -> float:
    """Return the seconds for SAM ViT-H on a 32 × 32 grid, 2,500 PyTorch calls, the tanh surrogate and 50,000 draws.

    Sidelight's ONNX segmenter, fit and Monte Carlo kernel replace the authors' code, which favors the paper.
    """
    segmenter = None if options.quick else export_segmenter(options.work_directory / "vit-h", "facebook/sam-vit-huge")
    settings = sdk.EEAC(
        budget=options.select(None, 32),
        surrogate="tanh",
        prompts="grid",
        segmenter=segmenter,
        permutations=_PAPER_PERMUTATION_COUNT,
    )
    explainer = sdk.Explainer(timm.create_model(options.classifier, pretrained=True), "cpu")
    explainer.warmup(settings)
    return measure_seconds(partial(explainer.explain, path, settings, masks=create_quick_masks(options, path)))
