"""The options and value parsers that several commands share."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import sdk
from sdk.errors import InvalidArgumentError

if TYPE_CHECKING:
    from sdk.explainer import MethodSpec

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

PRECISIONS = ("fp32", "fp16", "int8")


def add_command(
    commands: Subparsers,
    name: str,
    run: Callable[[argparse.Namespace], int | None],
    summary: str,
    flag_aliases: Mapping[str, str] | None = None,
) -> argparse.ArgumentParser:
    """Add a command.

    Args:
        commands: The subparsers of `sidelight`.
        name: The command's name.
        run: Runs the command and returns its exit status, or None for 0.
        summary: One line for `--help`.
        flag_aliases: For messages, the flag of each library argument whose name is not that option's `dest`.

    Returns:
        The command's parser, to which the caller adds the options.
    """
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run, parser=parser, flag_aliases=flag_aliases or {})
    return parser


def parse_positive_int(text: str) -> int:
    """Parse an integer of 1 or more."""
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def add_json_option(parser: argparse.ArgumentParser) -> None:
    """Add `--json`."""
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_overwrite_option(parser: argparse.ArgumentParser) -> None:
    """Add `--overwrite`. `sdk.core.outputs` has the rule for what a command replaces without it."""
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an output that is not an earlier result of the same job"
    )


def add_gallery_option(parser: argparse.ArgumentParser) -> None:
    """Add `--no-gallery`."""
    parser.add_argument(
        "--no-gallery", dest="gallery", action="store_false", help="leave training images out of figures and pages"
    )


def add_bit_depth_option(parser: argparse.ArgumentParser) -> None:
    """Add `--bit-depth`."""
    parser.add_argument(
        "--bit-depth",
        type=parse_positive_int,
        metavar="N",
        help="the significant bits of 16-bit images, from 8 to 16, where neither the file nor the model states them",
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Add the model file and the options that `create_explainer` reads."""
    parser.add_argument("model", type=Path, help="an .onnx or .engine model file")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda:N (default: auto)")
    parser.add_argument("--runtime", help="the inference library (default: the fastest installed one for the device)")
    parser.add_argument("--threads", type=parse_positive_int, help="CPU threads (default: all cores)")
    add_bit_depth_option(parser)


def create_explainer(options: argparse.Namespace) -> "sdk.Explainer":
    """Load the model that the options of `add_model_options` describe."""
    return sdk.Explainer(
        options.model, options.device, options.threads, runtime=options.runtime, bit_depth=options.bit_depth
    )


def add_method_options(parser: argparse.ArgumentParser) -> None:
    """Add `--method`, and one option for each field of `sdk.EEAC`."""
    parser.add_argument(
        "--method",
        choices=["side", "eeac", "cam"],
        help="the explanation method (default: side if the model has a SIDE head)",
    )
    group = parser.add_argument_group("EEAC")
    group.add_argument(
        "--budget", type=parse_positive_int, help="classifier calls per image (default: 32 + 4 per concept)"
    )
    group.add_argument(
        "--surrogate",
        choices=["gp", "linear", "tanh", "relu", "sigmoid"],
        help="the Gaussian process, or one of the paper's surrogates (default: gp)",
    )
    group.add_argument(
        "--permutations", type=parse_positive_int, help="permutations sampled on one of the paper's surrogates"
    )
    group.add_argument("--fill", choices=["black", "blur", "mean"], help="how concepts are hidden (default: black)")
    group.add_argument("--prompts", choices=["coverage", "grid"], help="how concepts are found (default: coverage)")
    group.add_argument("--segmenter", type=Path, help="a directory from `export-sam -o` (default: the cached one)")
    group.add_argument("--seed", type=int, help="the random seed (default: 0)")


def get_method_spec(options: argparse.Namespace) -> "MethodSpec":
    """Return the `method` argument for the options of `add_method_options`. Any EEAC option selects EEAC.

    Raises:
        InvalidArgumentError: If an EEAC option is combined with another `--method`.
    """
    from dataclasses import fields  # slow to import, and `--help` does not need it

    values = {field.name: getattr(options, field.name) for field in fields(sdk.EEAC)}
    settings = {name: value for name, value in values.items() if value is not None}
    if not settings:
        return options.method
    if options.method not in (None, "eeac"):
        raise InvalidArgumentError(f"--{next(iter(settings))} is an option of EEAC, not of {options.method.upper()}.")
    return sdk.EEAC(**settings)
