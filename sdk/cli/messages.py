"""Adapts the library's messages to the command line.

The library names Python arguments, as in `calibration=` or `device="cpu"`. A command prints its own flags instead, as
in --calibration and --device cpu.
"""

import argparse
import ast
import logging
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_PYTHON_ARGUMENT = re.compile(r"`(?P<name>[a-z_][a-z0-9_]*)=(?P<value>[^`\n]*)`")


class FlagRewriter:
    """Replaces the Python arguments in a message with the flags of one command.

    Args:
        parser: The command's parser. An argument corresponds to the option whose `dest` is its name.
        flag_aliases: The flag for each argument whose name is not its option's `dest`.
    """

    def __init__(self, parser: argparse.ArgumentParser, flag_aliases: Mapping[str, str]) -> None:
        actions = parser._actions  # argparse has no public accessor
        actions_by_flag = {flag: action for action in actions for flag in action.option_strings}
        self._actions = {action.dest: action for action in actions}
        self._actions |= {name: actions_by_flag[flag] for name, flag in flag_aliases.items()}

    def rewrite_message(self, message: str) -> str:
        """Return `message` with flags in place of arguments. An argument with no flag in this command is retained."""
        return _PYTHON_ARGUMENT.sub(self._format_argument, message)

    def _format_argument(self, match: re.Match[str]) -> str:
        action = self._actions.get(match["name"])
        if action is None:
            return match[0]
        if not action.option_strings:
            return action.dest.upper()
        flag = action.option_strings[0]
        if not match["value"]:
            return flag
        try:
            value = ast.literal_eval(match["value"])
        except (ValueError, SyntaxError):  # a placeholder, as in `calibration=DIRECTORY`
            return f"{flag} {match['value']}"
        return _format_option(action, value)


@contextmanager
def log_to_stderr(rewriter: FlagRewriter) -> Iterator[None]:
    """Print the library's log lines to stderr, with flags in place of arguments, while the context is active."""
    handler = logging.StreamHandler()
    handler.setFormatter(_FlagFormatter(rewriter))
    logger = logging.getLogger("sidelight")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


class _FlagFormatter(logging.Formatter):
    def __init__(self, rewriter: FlagRewriter) -> None:
        super().__init__()
        self._rewriter = rewriter

    def format(self, record: logging.LogRecord) -> str:
        return self._rewriter.rewrite_message(super().format(record))


def _format_option(action: argparse.Action, value: object) -> str:
    """Return what a user types to give this option the Python value `value`."""
    flag = action.option_strings[0]
    if value is True:
        return flag
    if value is False and isinstance(action, argparse.BooleanOptionalAction):
        return action.option_strings[1]
    if value is False or value is None:
        return f"no {flag}"
    if isinstance(value, tuple | list):
        separator = " " if action.nargs == "+" else "x"  # a list of numbers, or a size
        return f"{flag} {separator.join(map(str, value))}"
    return f"{flag} {shlex.quote(str(value))}"
