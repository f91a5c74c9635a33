"""`sidelight verify`: wraps `sdk.verify_model`."""

from argparse import Namespace
from pathlib import Path

import sdk
from sdk.cli import arguments


def add_parser(commands: arguments.Subparsers) -> None:
    """Add the command and its options."""
    summary = "check that a deployed model gives the predictions of a reference"
    flag_aliases = {"reference": "--against", "reference_device": "--against-device"}
    parser = arguments.add_command(commands, "verify", run_verify, summary, flag_aliases)
    arguments.add_model_options(parser)
    parser.add_argument("images", type=Path, help="an image or a directory")
    parser.add_argument("--against", type=Path, required=True, help="a model, or the records that `explain` wrote")
    parser.add_argument("--against-device", help="the device of a reference model (default: cpu for an .onnx file)")
    parser.add_argument(
        "--tolerance",
        choices=arguments.PRECISIONS,
        help="the precision whose tolerance applies (default: the lower of the two)",
    )
    parser.add_argument(
        "--segmenter",
        type=Path,
        help="a segmenter to check too (default: the cached one, for a model with no SIDE head)",
    )
    arguments.add_json_option(parser)


def run_verify(options: Namespace) -> int:
    """Print the comparison, and return 1 if the models differ."""
    import json

    with arguments.create_explainer(options) as explainer:
        result = sdk.verify_model(
            explainer,
            options.against,
            options.images,
            tolerance=options.tolerance,
            reference_device=options.against_device,
            threads=options.threads,
            segmenter=options.segmenter,
        )
    print(json.dumps(result.to_dict()) if options.json else result)
    return 0 if result.passed else 1
