"""`sidelight package`: wraps `sdk.package_for_triton`."""

from argparse import Namespace
from pathlib import Path

import sdk
from sdk.cli import arguments


def add_parser(commands: arguments.Subparsers) -> None:
    """Add the command and its options."""
    parser = arguments.add_command(commands, "package", run_package, "write a model repository for Triton")
    parser.add_argument("model", type=Path, help="an .onnx or .engine model file")
    parser.add_argument("--for", dest="server", choices=["triton"], required=True, help="the inference server")
    parser.add_argument(
        "-o", "--output", dest="repository", type=Path, required=True, metavar="DIR", help="the model repository"
    )
    parser.add_argument("--name", help="the model's name in the repository (default: the file's name, with no suffix)")
    parser.add_argument("--device", default="cuda:0", help="the GPU that an engine was built for (default: cuda:0)")
    parser.add_argument(
        "--max-batch",
        dest="max_batch_size",
        type=arguments.parse_positive_int,
        metavar="N",
        help="the largest batch that Triton forms (default: an engine's own limit, or 32)",
    )


def run_package(options: Namespace) -> None:
    """Write the model's directory, and print its path."""
    directory = sdk.package_for_triton(
        options.model,
        options.repository,
        name=options.name,
        max_batch_size=options.max_batch_size,
        device=options.device,
    )
    print(f"Wrote {directory}. Serve it with: tritonserver --model-repository {options.repository}")
