"""`sidelight serve`: wraps `sdk.serve_model`."""

import os
from argparse import Namespace
from pathlib import Path

import sdk
from sdk.cli import arguments

_TOKEN_VARIABLE = "SIDELIGHT_TOKEN"


def add_parser(commands: arguments.Subparsers) -> None:
    """Add the command and its options."""
    parser = arguments.add_command(
        commands, "serve", run_serve, "serve explanations over HTTP", flag_aliases={"token": "--token-file"}
    )
    arguments.add_model_options(parser)
    parser.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, help="the port, or 0 for any free one (default: 8000)")
    parser.add_argument("--name", help="the model's name in /v2/models/NAME (default: the file's name, with no suffix)")

    access = parser.add_argument_group("access")
    access.add_argument(
        "--token-file",
        type=Path,
        metavar="FILE",
        help=f"a file with the bearer token that requests must have (default: the variable {_TOKEN_VARIABLE})",
    )
    access.add_argument(
        "--allow-unauthenticated",
        action="store_true",
        help="serve any address without a token",
    )
    access.add_argument("--gallery", action="store_true", help="include patches of the training images in figures")

    limits = parser.add_argument_group("limits")
    limits.add_argument(
        "--max-queue-size",
        type=arguments.parse_positive_int,
        metavar="N",
        help="images that may wait for each method (default: 64)",
    )
    limits.add_argument("--max-body-megabytes", type=float, metavar="MB", help="of one request (default: 32)")
    limits.add_argument("--read-timeout", type=float, metavar="SECONDS", help="to receive a body (default: 30)")
    limits.add_argument("--queue-timeout", type=float, metavar="SECONDS", help="to wait in the queue (default: 30)")
    arguments.add_method_options(parser)


def run_serve(options: Namespace) -> None:
    """Print the server's URL when it is ready, and serve until a signal arrives."""
    from dataclasses import fields

    values = {"name": options.model.stem, "token": _read_token(options.token_file)}
    for field in fields(sdk.ServerSettings):
        if (value := getattr(options, field.name, None)) is not None:
            values[field.name] = value
    settings = sdk.ServerSettings(**values)
    method = arguments.get_method_spec(options)
    with arguments.create_explainer(options) as explainer:
        sdk.serve_model(
            explainer, method, settings, on_ready=lambda url: print(f"Serving {settings.name} at {url}", flush=True)
        )


def _read_token(path: Path | None) -> str | None:
    """The token is never an argument, which other users could read in the process list."""
    token = path.read_text("utf-8-sig", "replace") if path else os.environ.get(_TOKEN_VARIABLE)
    return None if token is None else token.strip()
