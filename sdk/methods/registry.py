"""The table of explanation methods.

To add a method, implement `ExplanationMethod` and a subclass of `Explanation`, and add a row to `METHODS`.
"""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sdk.errors import InvalidArgumentError
from sdk.methods.base import EmptySettings, Explanation, ExplanationMethod
from sdk.methods.context import ModelContext
from sdk.methods.eeac.settings import EEAC
from sdk.models.card import Card

MethodSpec = str | EEAC | None
"""A method's name ("side", "eeac" or "cam"), a method's settings, or None for the model's default method."""

if TYPE_CHECKING:
    from sdk.methods.eeac.explanation import ConceptExplanation
    from sdk.methods.side.explanation import SideExplanation

    class AnyExplanation(SideExplanation, ConceptExplanation):
        """The static type of an explanation whose method depends on a file's content.

        It has the attributes of both classes, because a union would reject `explanation.evidence` from a caller who
        knows that the model has a SIDE head.
        """
else:
    AnyExplanation = Explanation


@dataclass(frozen=True)
class MethodEntry:
    """One row of `METHODS`. Classes are imported on first use, so SIDE never loads EEAC's SciPy.

    Attributes:
        method_path: The `ExplanationMethod` implementation, as "module:class".
        explanation_path: The `Explanation` subclass, as "module:class".
        settings_type: An instance of it selects the method. Called with no arguments, it gives the default settings.
        supports_model: Whether the method can be the default for the model that has this card.
        accepts_masks: Whether the method uses `masks=`.
    """

    method_path: str
    explanation_path: str
    settings_type: type = EmptySettings
    supports_model: Callable[[Card], bool] = lambda card: True
    accepts_masks: bool = False

    @functools.cached_property
    def method_type(self) -> Callable[[ModelContext, Any], ExplanationMethod]:
        return pkgutil.resolve_name(self.method_path)

    @functools.cached_property
    def explanation_type(self) -> type[Explanation]:
        return pkgutil.resolve_name(self.explanation_path)


METHODS = {
    "side": MethodEntry(
        "sdk.methods.side.method:SideMethod",
        "sdk.methods.side.explanation:SideExplanation",
        supports_model=lambda card: card.side is not None,
    ),
    "eeac": MethodEntry(
        "sdk.methods.eeac.method:EeacMethod",
        "sdk.methods.eeac.explanation:ConceptExplanation",
        settings_type=EEAC,
        accepts_masks=True,
    ),
    "cam": MethodEntry("sdk.methods.cam.method:CamMethod", "sdk.methods.cam.explanation:CamExplanation"),
}
"""In order of preference: the default is the first method that supports the model and the call's arguments."""


def create_method(context: ModelContext, spec: MethodSpec, has_masks: bool = False) -> ExplanationMethod:
    """Create the method that `spec` selects for a model.

    Args:
        context: The model.
        spec: A method's name, a method's settings, or None for the default method.
        has_masks: Whether the caller supplies `masks=`.

    Raises:
        InvalidArgumentError: If `spec` is unknown, or the method does not support the model or masks.
    """
    name = _select_default_name(context.card, has_masks) if spec is None else _find_name(spec)
    entry = METHODS[name]
    if has_masks and not entry.accepts_masks:
        raise InvalidArgumentError(f'`method="{name}"` does not use `masks=`. Omit one of the two arguments.')
    settings = spec if isinstance(spec, entry.settings_type) else entry.settings_type()
    return entry.method_type(context, settings)


def _select_default_name(card: Card, has_masks: bool) -> str:
    return next(
        name for name, entry in METHODS.items() if entry.supports_model(card) and (entry.accepts_masks or not has_masks)
    )


def _find_name(spec: object) -> str:
    for name, entry in METHODS.items():
        if isinstance(spec, entry.settings_type) or (isinstance(spec, str) and spec == name):
            return name
    names = " or ".join(map(repr, METHODS))
    raise InvalidArgumentError(f"method must be {names}, or settings such as sdk.EEAC(...), got {spec!r}.")
