"""`sidelight convert`: wraps `export.convert_classifier`."""

from argparse import Namespace
from pathlib import Path

from export.cli.arguments import (
    add_classifier_options,
    add_model_file_options,
    get_classifier_description,
    require_extra,
)
from sdk.cli.arguments import Subparsers, add_bit_depth_option, add_command, add_overwrite_option

_FLAG_ALIASES = {"output": "--scores"}  # the field of `sdk.Classifier`


def add_parser(commands: Subparsers) -> None:
    """Add the command and its options."""
    parser = add_command(commands, "convert", run_convert, "distill a classifier into a SIDE model", _FLAG_ALIASES)
    parser.add_argument("model", help="a timm or Hugging Face name, or torchvision:NAME")
    parser.add_argument(
        "data", type=Path, metavar="images", help="a directory of images, labeled or not, or a manifest"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="the directory for the model and its report")
    add_overwrite_option(parser)
    parser.add_argument(
        "--weights", type=Path, metavar="FILE", help="a .pth or .safetensors file for that architecture"
    )
    parser.add_argument("--drop-missing-classes", action="store_true", help="remove classes that have under two images")
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")
    add_bit_depth_option(parser)
    add_model_file_options(parser)
    add_classifier_options(parser)


def run_convert(options: Namespace) -> None:
    """Convert a classifier, and write the SIDE model's directory."""
    with require_extra("train"):
        from export.cli.model_directory import write_trained_model
        from export.conversion.distillation import convert_classifier
        from export.models.recipe import Recipe
        from sdk.models.classifier import Classifier

    description = get_classifier_description(options)
    classifier = Classifier(options.model, output=description.pop("scores", None), **description)
    write_trained_model(
        "convert",
        options,
        lambda work_directory: convert_classifier(
            classifier,
            options.data,
            Recipe(seed=options.seed),
            weights=options.weights,
            drop_missing_classes=options.drop_missing_classes,
            hardware=options.hardware,
            int8=options.precision in (None, "int8"),
            work=work_directory,
        ),
    )
