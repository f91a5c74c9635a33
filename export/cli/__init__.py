"""The training and export commands. `sidelight` finds them through the entry point `export.cli:add_commands`."""

from export.cli import convert, export, export_sam, repair, thresholds, train
from sdk.cli.arguments import Subparsers

_COMMAND_MODULES = (train, convert, repair, thresholds, export, export_sam)


def add_commands(commands: Subparsers) -> None:
    """Add each command of this package to the subparsers of `sidelight`."""
    for module in _COMMAND_MODULES:
        module.add_parser(commands)
