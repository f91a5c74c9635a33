"""SIDE's training time and latency on a GPU. It needs no data or network, since the weights are random."""

import json
import time

import timm

import export
from benchmarks.harness.options import Options
from benchmarks.harness.processes import run_command
from benchmarks.harness.reporting import print_metric
from benchmarks.harness.requirements import check_gpu_runtime, require_gpu
from export import toy_vehicles


def run_benchmark(options: Options) -> None:
    require_gpu()
    directory = options.work_directory / "gpu_vehicles"
    images_per_class = options.select(250, 6)
    toy_vehicles.write_folders(directory, images_per_class, seed=0)
    recipe = export.Recipe(steps=options.select(None, 40))
    start_time = time.perf_counter()
    model = export.fit(timm.create_model("resnet50"), directory, recipe, hardware="gpu")
    image_count = images_per_class * len(toy_vehicles.CLASSES)
    print_metric(f"training on {image_count:,} images", time.perf_counter() - start_time, "s")
    if not check_gpu_runtime():
        return
    model_path = options.work_directory / "gpu_side.onnx"
    for precision in ("fp16", "int8"):
        export.to_onnx(model, model_path, precision=precision, hardware="gpu")
        arguments = ("bench", model_path, "--device", "cuda", "--calls", options.select(2000, 10), "--json")
        print_latencies(json.loads(run_command(*arguments)))


def print_latencies(result: dict) -> None:
    """Print the output of `sidelight bench --json` beside the targets."""
    latencies = result["latency_ms"]
    explain_p50 = latencies["explain"]["p50"]
    engine_p50 = latencies["model"]["p50"]
    print_metric(f"{result['runtime']}, {result['precision']}: explain, p50", explain_p50, "ms")
    print_metric("  outside the engine", explain_p50 - engine_p50, "ms")
    print_metric("  with the frame on the host", latencies["explain, frame on the host"]["p50"], "ms")
    print_metric("  over the bare engine", explain_p50 / engine_p50, "×", ("<=", 1.1))
    print_metric("  p99 over p50", latencies["explain"]["p99"] / explain_p50, "×", ("<=", 1.5))
    *_, largest_batch = result["throughput"].values()
    percentage = 100 * largest_batch["explain"] / largest_batch["model"]
    print_metric("  batch throughput, of the bare engine's", percentage, "%", (">=", 90))
