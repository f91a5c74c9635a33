"""`sidelight train`: wraps `export.fit`."""

from argparse import BooleanOptionalAction, Namespace
from pathlib import Path

from export.cli.arguments import add_model_file_options, require_extra
from sdk.cli.arguments import Subparsers, add_bit_depth_option, add_command, add_overwrite_option


def add_parser(commands: Subparsers) -> None:
    """Add the command and its options."""
    parser = add_command(commands, "train", run_train, "train a SIDE model on class directories")
    parser.add_argument("data", type=Path, help="class directories, train/ and val/ of them, or a CSV manifest")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the directory for the model and its report")
    add_overwrite_option(parser)
    parser.add_argument("--backbone", help="fast, accurate, or a timm or Hugging Face name (default: automatic)")
    parser.add_argument(
        "--finetune",
        action=BooleanOptionalAction,
        help="fine-tune the backbone (default: with no --backbone, if validation shows a gain)",
    )
    parser.add_argument("--mirror", action="store_true", help="let fine-tuning flip images horizontally")
    add_bit_depth_option(parser)
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")
    add_model_file_options(parser)


def run_train(options: Namespace) -> None:
    """Train a model, and write its directory."""
    with require_extra("train"):
        from export.cli.model_directory import write_trained_model
        from export.models.recipe import Recipe
        from export.training.fitting import fit

    write_trained_model(
        "train",
        options,
        lambda work_directory: fit(
            options.backbone,
            options.data,
            Recipe(seed=options.seed, finetune=options.finetune, mirror=options.mirror),
            size=options.size,
            hardware=options.hardware,
            int8=options.precision in (None, "int8"),
            bit_depth=options.bit_depth,
            work=work_directory,
        ),
    )
