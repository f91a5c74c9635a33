"""The options and value parsers that the training and export commands share."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sdk.cli.arguments import PRECISIONS, add_overwrite_option, parse_positive_int

_DESCRIPTION_OPTIONS = (
    "labels",
    "size",
    "resize",
    "resize_mode",
    "bit_depth",
    "pad_color",
    "interpolation",
    "mean",
    "std",
    "bgr",
    "scores",
    "probabilities",
    "output_name",
)


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the context into a `MissingDependencyError` that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        from sdk.core.dependencies import import_optional

        import_optional(str(error.name), extra)  # fails again, with the standard message
        raise


def parse_size(text: str) -> tuple[int, int]:
    """Parse "HxW", or one number for a square, as (height, width)."""
    height, _, width = text.lower().replace("×", "x").partition("x")
    return parse_positive_int(height), parse_positive_int(width or height)


def add_hardware_option(parser: ArgumentParser, default_description: str = "what this machine has") -> None:
    """Add `--for`, which the library calls `hardware`."""
    parser.add_argument(
        "--for", dest="hardware", choices=["cpu", "gpu"], help=f"the target hardware (default: {default_description})"
    )


def add_model_file_options(parser: ArgumentParser) -> None:
    """Add the input size, precision and hardware of a new model file."""
    parser.add_argument("--size", type=parse_size, metavar="HxW", help="the input size (default: the model's own)")
    parser.add_argument(
        "--precision", choices=PRECISIONS, help="the numeric precision (default: the fastest that passes verification)"
    )
    add_hardware_option(parser)


def add_classifier_options(parser: ArgumentParser) -> None:
    """Add the options that describe a classifier."""
    group = parser.add_argument_group("classifier description, where the model does not state it")
    group.add_argument("--labels", type=Path, help="a text file with one label per line, or a .json file")
    group.add_argument(
        "--resize", type=_parse_resize, help="the shorter edge, or HxW, before the centre crop; or 'stretch'"
    )
    group.add_argument("--resize-mode", choices=["exact", "cover", "contain"], help="how an image is fitted to HxW")
    group.add_argument("--pad-color", type=int, nargs=3, metavar="LEVEL", help="the RGB color of padding, 0 to 255")
    group.add_argument(
        "--interpolation", choices=["bilinear", "bicubic", "nearest", "lanczos"], help="the resize filter"
    )
    group.add_argument("--mean", type=float, nargs="+", help="the input is (pixel / 255 - mean) / std")
    group.add_argument("--std", type=float, nargs="+", help="one number or three, like --mean")
    group.add_argument("--bgr", action="store_true", default=None, help="the channel order is blue, green, red")
    group.add_argument("--scores", choices=["softmax", "sigmoid"], help="the function from logits to scores")
    group.add_argument("--probabilities", action=BooleanOptionalAction, help="the model returns scores, not logits")
    group.add_argument("--output-name", metavar="NAME", help="which of several outputs holds the class scores")


def get_classifier_description(options: Namespace) -> dict[str, Any]:
    """Return the given options that describe a classifier. All but "scores" are fields of `sdk.Classifier`."""
    return {name: value for name in _DESCRIPTION_OPTIONS if (value := getattr(options, name)) is not None}


def add_editing_options(parser: ArgumentParser) -> None:
    """Add the source and destination of a command that edits a checkpoint."""
    parser.add_argument("checkpoint", type=Path, help="the directory that `train` wrote, or its side.safetensors")
    parser.add_argument("-o", "--output", type=Path, required=True, help="another directory, for the new model")
    add_overwrite_option(parser)
    add_hardware_option(parser, "that of the last export")


def _parse_resize(text: str) -> int | tuple[int, int] | str:
    if text == "stretch":
        return text
    if text.isdigit():
        return parse_positive_int(text)
    return parse_size(text)
