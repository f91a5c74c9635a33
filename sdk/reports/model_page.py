"""The report for a SIDE model: the prototypes of every class, with their training patches."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sdk.errors import ModelError
from sdk.explainer import Explainer
from sdk.methods.side.evidence import format_prototype_title
from sdk.methods.side.figure import get_prototype_color, render_patch
from sdk.methods.terms import SIDE_TERMS
from sdk.models.card import Card
from sdk.models.gallery import Patch
from sdk.rendering.templating import encode_data_url, render_page

_TEMPLATE_PATH = Path(__file__).with_name("templates") / "model_page.html"
_JPEG_QUALITY = 85
_TERMS = ("Prototype", "Region", "Training patch", "Contribution", "Logit")


@dataclass(frozen=True)
class _WeightedPrototype:
    """A prototype of one class. Each patch is a (label of its source image, data URL) pair."""

    title: str
    weight: float
    patches: list[tuple[str, str]]


def render_model_page(card: Card, patches: Iterable[Patch], summary: Mapping[str, str]) -> str:
    """Render the report for a SIDE model.

    Args:
        card: The card of a model with a SIDE head.
        patches: Training patches of all prototypes.
        summary: Names and values for the table at the top of the page.

    Returns:
        The HTML document.
    """
    side = card.side
    assert side
    encoded_patches: dict[int, list[tuple[str, str]]] = defaultdict(list)
    has_peaks_only = False
    for patch in patches:
        url = encode_data_url(render_patch(patch, get_prototype_color(patch.prototype)), _JPEG_QUALITY)
        encoded_patches[patch.prototype].append((card.labels[patch.label], url))
        has_peaks_only |= patch.packed_mask is None

    classes = []
    for label, class_weights in zip(card.labels, side.sheet, strict=True):
        prototypes = [
            _WeightedPrototype(format_prototype_title(index, side.names.get(index)), weight, encoded_patches[index])
            for index, weight in class_weights
        ]
        prototypes.sort(key=lambda prototype: -prototype.weight)
        classes.append((label, prototypes))
    return render_page(
        _TEMPLATE_PATH,
        title="What the model looks for",
        card=card,
        summary=summary,
        classes=classes,
        has_peaks_only=has_peaks_only,
        terms={term: SIDE_TERMS[term] for term in _TERMS},
    )


def render_model_file_page(model_path: Path, gallery: bool = True) -> str:
    """Render the report for a SIDE model file, with the patches of its companion if that exists and `gallery` is true.

    Raises:
        ModelError: The file cannot be loaded, or has no SIDE head.
    """
    with Explainer(model_path) as explainer:
        card = explainer.card
        if not card.side:
            raise ModelError(f"{model_path} has no SIDE head, so it has no prototypes to show.")
        summary = {"Model file": model_path.name}
        if card.accuracy is not None:
            summary["Accuracy on held-out images"] = f"{card.accuracy:.1%}"
        patches = (patch for prototype in range(card.side.prototypes) for patch in explainer.gallery[prototype])
        return render_model_page(card, patches if gallery else (), summary)
