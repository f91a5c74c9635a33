"""`sidelight report`: wraps `sdk.write_report`."""

from argparse import Namespace
from pathlib import Path

import sdk
from sdk.cli import arguments


def add_parser(commands: arguments.Subparsers) -> None:
    """Add the command and its options."""
    parser = arguments.add_command(commands, "report", run_report, "write a page for a run, an explanation or a model")
    parser.add_argument("source", type=Path, help="a run (.jsonl, .parquet), an explanation (.json) or a SIDE model")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help=".html; or .png for an explanation, or a directory for a run"
    )
    arguments.add_overwrite_option(parser)
    arguments.add_gallery_option(parser)
    parser.add_argument("--images", type=Path, help="the directory, video or image that was explained, to show it")
    parser.add_argument("--model", type=Path, help="the model that explained it, to show training patches")
    arguments.add_bit_depth_option(parser)


def run_report(options: Namespace) -> None:
    """Write the report, and print its path."""
    sdk.write_report(
        options.source,
        options.output,
        options.images,
        options.model,
        bit_depth=options.bit_depth,
        gallery=options.gallery,
        overwrite=options.overwrite,
    )
    print(f"Wrote {options.output}.")
