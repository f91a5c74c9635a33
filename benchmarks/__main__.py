"""The table of benchmarks, and the command that runs them."""

import argparse
import importlib
import sys
import time
import traceback
from pathlib import Path

from benchmarks.harness.datasets import generate_quick_data
from benchmarks.harness.options import Options, add_option_arguments, create_options
from benchmarks.harness.requirements import BenchmarkSkipped, check_installed

# Each group's modules, which have a `run_benchmark(options)` function. A benchmark is named after its module.
GROUPS = {
    "performance": (
        "performance.side_training",
        "performance.side_speed",
        "performance.side_scale",
        "performance.eeac_speed",
        "performance.cam_speed",
        "performance.directories",
        "performance.video",
        "performance.reports",
        "performance.serving",
        "performance.server",
    ),
    "quality": (
        "quality.accuracy",
        "quality.finetuning",
        "quality.conversion",
        "quality.faithfulness",
        "quality.novelty",
        "quality.drift",
        "quality.ablations",
        "quality.trust",
        "quality.funny_birds",
        "quality.shortcut",
        "quality.stability",
        "quality.randomization",
        "quality.eeac_curves",
        "quality.shapley_error",
    ),
    "gpu": (
        "performance.gpu_kernels",
        "performance.gpu_side",
        "performance.gpu_eeac",
    ),
}
MODULES = {module.rpartition(".")[2]: module for modules in GROUPS.values() for module in modules}


def parse_arguments() -> tuple[list[str], Options]:
    """Return the selected modules and the options."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        usage="%(prog)s [NAME ...] (DATA | --quick) [options]",
        description="DATA is the directory of data sets that docs/benchmarks.md describes. The gpu group needs none.",
    )
    choices = [*GROUPS, *MODULES]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"one of {', '.join(choices)} (default: all)")
    add_option_arguments(parser)
    arguments = parser.parse_args()
    names = arguments.names
    data_directory = Path(names.pop()) if names and names[-1] not in choices else None
    if unknown_names := [name for name in names if name not in choices]:
        parser.error(f"NAME must be one of {', '.join(choices)}, got {unknown_names[0]!r}")
    if data_directory and not data_directory.is_dir():
        parser.error(f"{str(data_directory)!r} is neither a benchmark's NAME nor a DATA directory")
    modules = [module for name in names or GROUPS for module in GROUPS.get(name) or [MODULES[name]]]
    if data_directory and arguments.quick:
        parser.error("--quick generates its own data: omit DATA")
    if not data_directory and not arguments.quick and not set(modules) <= set(GROUPS["gpu"]):
        parser.error("DATA or --quick is required")
    return modules, create_options(arguments, data_directory)


def main() -> int:
    modules, options = parse_arguments()
    options.work_directory.mkdir(parents=True, exist_ok=True)
    if options.quick:
        generate_quick_data(options.data_directory)
    failed_names = []
    for module in modules:
        name = module.rpartition(".")[2]
        print(f"\n## {name}", flush=True)
        check_installed.cache_clear()  # each benchmark reports its own missing peers
        start_time = time.perf_counter()
        try:
            importlib.import_module(f"benchmarks.{module}").run_benchmark(options)
        except BenchmarkSkipped as reason:
            print(f"Skipped: {reason}", flush=True)
        except Exception:  # one failure must not discard the rest of a run of several hours
            traceback.print_exc()
            failed_names.append(name)
        print(f"{name} took {time.perf_counter() - start_time:.0f} s", file=sys.stderr)
    if failed_names:
        print(f"\nFAILED: {', '.join(failed_names)}")
    return 1 if failed_names else 0


if __name__ == "__main__":
    sys.exit(main())
