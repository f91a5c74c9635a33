"""`sidelight bench`: wraps `sdk.measure_latency`."""

from argparse import Namespace
from pathlib import Path

import sdk
from sdk.cli import arguments

_LABEL_WIDTH = 30
_COLUMN_WIDTH = 10


def add_parser(commands: arguments.Subparsers) -> None:
    """Add the command and its options."""
    parser = arguments.add_command(commands, "bench", run_bench, "measure latency and throughput, by stage")
    arguments.add_model_options(parser)
    parser.add_argument("--image", type=Path, help="the image to time (default: a generated 1280x720 frame)")
    parser.add_argument(
        "--calls", type=arguments.parse_positive_int, default=200, help="timed calls per stage (default: 200)"
    )
    arguments.add_json_option(parser)
    arguments.add_method_options(parser)


def run_bench(options: Namespace) -> None:
    """Print the latency and throughput tables."""
    import json

    with arguments.create_explainer(options) as explainer:
        report = sdk.measure_latency(explainer, options.image, arguments.get_method_spec(options), options.calls)
    if options.json:
        print(json.dumps(report.to_dict()))
    else:
        _print_tables(report)


def _print_tables(report: "sdk.LatencyReport") -> None:
    width, height = report.size
    print(f"{report.runtime}, {report.precision}, an image of {width}×{height}\n")
    _print_row("latency, ms", ["p50", "p99", "worst"])
    for stage, latency in report.latency_ms.items():
        _print_row(stage, [f"{value:.3f}" for value in (latency.p50, latency.p99, latency.worst)])
    print()
    _print_row("images a second, at batch", list(report.throughput[1]))
    for batch_size, rates in report.throughput.items():
        _print_row(str(batch_size), [f"{rate:.1f}" for rate in rates.values()])


def _print_row(label: str, cells: list[str]) -> None:
    print(label.ljust(_LABEL_WIDTH) + "".join(cell.rjust(_COLUMN_WIDTH) for cell in cells))
