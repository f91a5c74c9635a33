"""Optional dependencies."""

import importlib
import importlib.metadata
from types import ModuleType

from sdk.errors import MissingDependencyError


def import_optional(module_name: str, extra: str) -> ModuleType:
    """Import a module that is, or that imports, an optional dependency.

    Args:
        module_name: The module's absolute name.
        extra: The Sidelight extra that installs the dependency.

    Raises:
        MissingDependencyError: The dependency is not installed.
    """
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            f"This needs {error.name}, which is not installed. Install Sidelight with its [{extra}] extra."
        ) from error


def is_installed(distribution: str) -> bool:
    """Return whether a distribution, named as for pip, is installed. It is not imported."""
    return any(True for _ in importlib.metadata.distributions(name=distribution))
