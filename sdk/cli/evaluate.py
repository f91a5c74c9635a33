"""`sidelight evaluate`: wraps `sdk.evaluate_model`."""

from argparse import Namespace
from pathlib import Path

import sdk
from sdk.cli import arguments


def add_parser(commands: arguments.Subparsers) -> None:
    """Add the command and its options."""
    summary = "measure the papers' metrics on the exported model"
    parser = arguments.add_command(commands, "evaluate", run_evaluate, summary)
    arguments.add_model_options(parser)
    parser.add_argument("data", type=Path, help="class directories or a manifest; for EEAC, any directory")
    arguments.add_json_option(parser)
    arguments.add_method_options(parser)


def run_evaluate(options: Namespace) -> None:
    """Print the metrics."""
    import json

    with arguments.create_explainer(options) as explainer:
        method = arguments.get_method_spec(options)
        metrics = sdk.evaluate_model(explainer, options.data, method).to_dict()
    if options.json:
        print(json.dumps(metrics))
        return
    for name, value in metrics.items():
        if value is not None:
            print(f"{name.replace('_', ' '):<36}{value:.6g}")
