"""`sidelight build`: wraps `sdk.build_engine`."""

from argparse import Namespace
from pathlib import Path

import sdk
from sdk.cli import arguments
from sdk.errors import ModelError


def add_parser(commands: arguments.Subparsers) -> None:
    """Add the command and its options."""
    parser = arguments.add_command(commands, "build", run_build, "build a TensorRT engine, on the GPU that will run it")
    parser.add_argument("model", type=Path, help="an .onnx model file")
    parser.add_argument("-o", "--output", type=Path, help="the engine to write (default: the model's name + .engine)")
    arguments.add_overwrite_option(parser)
    parser.add_argument("--device", default="cuda:0", help="the GPU to build for (default: cuda:0)")
    parser.add_argument(
        "--max-batch",
        dest="max_batch_size",
        type=arguments.parse_positive_int,
        metavar="N",
        help="the maximum number of images in one call (default: 32)",
    )


def run_build(options: Namespace) -> None:
    """Build the engine, and print its path and GPU."""
    from sdk.core.gpu import describe_device
    from sdk.runtimes.selection import parse_device_index

    if not options.overwrite:
        _check_same_model(options.model, options.output or options.model.with_suffix(".engine"))
    path = sdk.build_engine(options.model, options.output, device=options.device, max_batch_size=options.max_batch_size)
    print(f"Wrote {path}, for {describe_device(parse_device_index(options.device))}.")


def _check_same_model(model_path: Path, engine_path: Path) -> None:
    """Reject an engine or companion of another model. The engine that has the model's own name belongs to it."""
    from sdk.core.outputs import check_replaceable
    from sdk.models.card import Card
    from sdk.models.card_search import find_card
    from sdk.models.companion import get_companion_path, read_companion

    if engine_path.resolve().with_suffix("") == model_path.resolve().with_suffix(""):
        return
    card = find_card(model_path, Card)
    if card is None:
        return  # `build_engine` reports the cause
    companion_path = get_companion_path(engine_path)
    try:
        read_companion(companion_path, card.fingerprint)
    except ModelError:
        check_replaceable([companion_path], job_id=None)
    engine_card = find_card(engine_path, Card)
    if engine_card is None or engine_card.fingerprint != card.fingerprint:
        check_replaceable([engine_path], job_id=None)
