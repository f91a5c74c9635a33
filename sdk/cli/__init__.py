"""The `sidelight` command.

Each command is one module with an `add_parser` function, which declares its options, and a `run_<command>` function.
`sidelight --help` imports all of these modules, so they load the library only when their command runs.
"""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence
from typing import NoReturn

from sdk.cli import bench, build, evaluate, explain, package, report, serve, verify
from sdk.errors import SidelightError
from sdk.escaping import escape_control_characters

_COMMAND_MODULES = (build, explain, report, evaluate, verify, bench, serve, package)

_EXIT_ERROR = 1
_EXIT_INTERRUPTED = 130  # 128 + SIGINT, as a shell reports it
_EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escape_control_characters(message))  # it can quote file names that the shell expanded


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of all commands. `export` adds its own through an entry point, since `sdk` cannot import it."""
    parser = _ArgumentParser("sidelight", description="Make an image classifier say why.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    distribution = importlib.metadata.distribution("sidelight")
    parser.add_argument("--version", action="version", version=distribution.version)
    for entry_point in distribution.entry_points.select(group="sidelight.commands"):
        add_commands = entry_point.load()
        add_commands(commands)
    for module in _COMMAND_MODULES:
        module.add_parser(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Results go to stdout; progress, log lines and errors go to stderr.

    Args:
        argv: The arguments after the program name. Defaults to those of the process.

    Returns:
        The exit status.
    """
    options = build_parser().parse_args(argv)

    from sdk.cli.messages import FlagRewriter, log_to_stderr  # `--help` has exited by now, without loading logging
    from sdk.cli.process import guard_standard_streams, unwind_on_sigterm

    rewriter = FlagRewriter(options.parser, options.flag_aliases)
    try:
        with guard_standard_streams(), unwind_on_sigterm(), log_to_stderr(rewriter):
            return options.run(options) or 0
    except BrokenPipeError:  # the reader, such as `head`, has exited
        return _EXIT_BROKEN_PIPE
    except (SidelightError, OSError) as error:
        print(f"sidelight: {rewriter.rewrite_message(escape_control_characters(str(error)))}", file=sys.stderr)
        return _EXIT_ERROR
    except KeyboardInterrupt:
        print("sidelight: interrupted.", file=sys.stderr)
        return _EXIT_INTERRUPTED
