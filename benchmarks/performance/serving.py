"""What a service depends on: start-up time, concurrent callers, and memory and tail latency over a long run."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import sdk
from benchmarks.harness.datasets import list_images, read_pixels
from benchmarks.harness.models import train_reference_model
from benchmarks.harness.options import Options
from benchmarks.harness.processes import get_resident_megabytes, run_command, run_python
from benchmarks.harness.reporting import print_metric
from benchmarks.harness.timing import compare_durations, measure_seconds

_THREAD_COUNT = 16


def run_benchmark(options: Options) -> None:
    files, dataset = train_reference_model(options)
    paths = list_images(dataset.test_directory)[:400]
    report_startup(options, files.onnx_path, paths[0])
    explainer = sdk.Explainer(files.onnx_path, "cpu")
    report_concurrency(options, explainer, paths)
    report_long_run(options, explainer)


def report_startup(options: Options, model_path: Path, image_path: Path) -> None:
    help_seconds = statistics.median(measure_seconds(run_command, "--help") for _ in range(options.select(15, 1)))
    print_metric("sidelight --help", 1000 * help_seconds, "ms", ("<", 150))
    durations = []
    for _ in range(options.select(5, 1)):
        start_time = time.perf_counter()
        _, megabytes = run_python("sdk.Explainer(sys.argv[1], 'cpu').explain(sys.argv[2])", model_path, image_path)
        durations.append(time.perf_counter() - start_time)
    print_metric("from a cold start to the first explanation", statistics.median(durations), "s", ("<", 1))
    print_metric("  peak memory", megabytes, "MB", ("<", 300))


def report_concurrency(options: Options, explainer: sdk.Explainer, paths: list[Path]) -> None:
    records = {}

    def explain_images(thread_count: int) -> None:
        with ThreadPoolExecutor(thread_count) as executor:
            records[thread_count] = [explanation.to_dict() for explanation in executor.map(explainer.explain, paths)]

    jobs = {"serial": partial(explain_images, 1), "concurrent": partial(explain_images, _THREAD_COUNT)}
    durations = compare_durations(jobs, options.select(3, 1))
    speedup = durations["serial"] / durations["concurrent"]
    mismatch_count = sum(first != second for first, second in zip(*records.values(), strict=True))
    print_metric(f"{_THREAD_COUNT} threads: throughput over one thread's", speedup, "×", (">=", 1))
    print_metric("  records that differ in any digit", mismatch_count, "", ("<=", 0))


def report_long_run(options: Options, explainer: sdk.Explainer) -> None:
    """Arrays and files alternate, so that a leak in either path shows. Only the arrays' latencies are reported."""
    paths = list_images(options.data_directory / "coco40")
    arrays = [read_pixels(path) for path in paths]
    durations = np.ones(options.select(50_000, 20))  # unlike zeros, ones are resident from the start
    for index in range(len(durations)):
        explainer.explain(paths[index % len(paths)])
        durations[index] = measure_seconds(explainer.explain, arrays[index % len(arrays)])
        if index == len(durations) // 100:
            initial_megabytes = get_resident_megabytes()
    growth = get_resident_megabytes() - initial_megabytes
    print_metric(f"{2 * len(durations):,} calls: memory growth", growth, "MB", ("<", 2))
    p50, p99 = np.percentile(durations, [50, 99])
    print_metric(f"  p99 over a p50 of {1000 * p50:.1f} ms", p99 / p50, "×", ("<=", 2))
