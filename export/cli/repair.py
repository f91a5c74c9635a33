"""`sidelight repair`: wraps `export.repair`."""

from argparse import ArgumentTypeError, Namespace
from itertools import chain
from pathlib import Path

from export.cli.arguments import add_editing_options, require_extra
from sdk.cli.arguments import Subparsers, add_command
from sdk.errors import InvalidArgumentError


def add_parser(commands: Subparsers) -> None:
    """Add the command and its options."""
    summary = "name prototypes, or switch them off and refit"
    parser = add_command(commands, "repair", run_repair, summary, {"names": "--name"})
    add_editing_options(parser)
    parser.add_argument(
        "--off",
        type=_parse_indices,
        nargs="+",
        action="extend",
        default=[],
        metavar="N",
        help="the prototypes to switch off",
    )
    parser.add_argument(
        "--name", type=_parse_name, action="append", default=[], metavar="N=TEXT", help="name a prototype (repeatable)"
    )
    parser.add_argument(
        "--erase",
        type=Path,
        metavar="IMAGES",
        help="the training images, to erase what those prototypes detect from all the others",
    )
    parser.add_argument(
        "--data", type=Path, help="class directories or a manifest to refit on (default: the stored activations)"
    )


def run_repair(options: Namespace) -> None:
    """Repair a checkpoint, and write the result to another directory."""
    with require_extra("train"):
        from export.cli.model_directory import open_model_for_editing, write_edited_model
        from export.editing.repairing import repair

    if not (options.off or options.name or options.data):
        raise InvalidArgumentError("Specify what to change, as in: --off 12 --name 12=watermark")
    indices = list(chain.from_iterable(options.off))
    with open_model_for_editing("repair", options.checkpoint, options.output, overwrite=options.overwrite) as (
        model,
        directory,
    ):
        repaired = repair(model, indices, dict(options.name), data=options.data, erase=options.erase)
        write_edited_model(repaired, directory, options.hardware)


def _parse_indices(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",") if part.strip()]
    except ValueError:
        raise ArgumentTypeError(f"expected prototype indices, as in 12 or 12,15, got {text!r}") from None


def _parse_name(text: str) -> tuple[int, str]:
    try:
        index, name = text.split("=", 1)
        return int(index), name
    except ValueError:
        raise ArgumentTypeError(f"expected an index and a name, as in 12=watermark, got {text!r}") from None
