"""`sidelight thresholds`: wraps `export.set_thresholds`."""

from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from export.cli.arguments import add_editing_options, require_extra
from sdk.cli.arguments import Subparsers, add_command


def add_parser(commands: Subparsers) -> None:
    """Add the command and its options."""
    summary = 'set when a prediction is "decided", for a target precision'
    parser = add_command(commands, "thresholds", run_thresholds, summary)
    add_editing_options(parser)
    parser.add_argument(
        "--precision", type=_parse_fraction, help="the fraction of decided predictions that must be correct, as 0.95"
    )
    parser.add_argument(
        "--held-out",
        type=Path,
        help="class directories or a manifest not trained on (default: the validation images of training)",
    )


def run_thresholds(options: Namespace) -> None:
    """Set a checkpoint's thresholds, and write the result to another directory."""
    with require_extra("train"):
        from export.cli.model_directory import open_model_for_editing, write_edited_model
        from export.editing.repairing import set_thresholds

    with open_model_for_editing("thresholds", options.checkpoint, options.output, overwrite=options.overwrite) as (
        model,
        directory,
    ):
        write_edited_model(set_thresholds(model, options.precision, options.held_out), directory, options.hardware)


def _parse_fraction(text: str) -> float:
    try:
        if text.endswith("%"):
            return float(text.removesuffix("%")) / 100
        return float(text)
    except ValueError:
        raise ArgumentTypeError(f"expected a fraction, as in 0.95 or 95%, got {text!r}") from None
