"""Conversion of a SIDE graph's outputs to an explanation. docs/formats.md lists the outputs."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from sdk.imaging.geometry import Box, compute_cell_box, map_box_to_image
from sdk.methods.base import describe_target
from sdk.methods.side.evidence import Evidence
from sdk.methods.side.explanation import SideExplanation
from sdk.methods.side.maps import CellMap
from sdk.methods.side.records import STATUSES, get_status_for_count
from sdk.models.card import Card, SideCard
from sdk.models.gallery import Gallery
from sdk.preprocessing.view import View

ImageOutputs = Mapping[str, NDArray]
"""One image's row of each output, by name."""

_MAXIMUM, _MINIMUM = 0, 1  # rows of the `peaks` and `places` outputs


class MapsNotFetchedError(LookupError):
    """The explanation needs a class that `top_maps` does not include, so it needs the `maps` output."""


def find_activated_classes(side: SideCard, logits: NDArray) -> list[int]:
    """Return the indices of the classes above the threshold and within the margin of the top one, highest first."""
    if side.label_thresholds is None:
        min_logit: float | NDArray = math.log(side.threshold / (1 - side.threshold))
    else:
        thresholds = np.array(side.label_thresholds)
        min_logit = np.log(thresholds / (1 - thresholds))
    indices = (logits > min_logit).nonzero()[0].tolist()
    indices.sort(key=lambda index: -logits[index])
    return [index for index in indices if side.margin is None or logits[indices[0]] - logits[index] <= side.margin]


def build_side_explanation(
    card: Card, gallery: Gallery, view: View, outputs: ImageOutputs, target_index: int | None
) -> SideExplanation:
    """Build one image's explanation. It shares no memory with `outputs`.

    Args:
        card: The card of a model that has a SIDE head.
        gallery: The model's training patches.
        view: The image's geometry and preview.
        outputs: The image's outputs.
        target_index: The class to explain, or None for the top class.

    Raises:
        MapsNotFetchedError: `outputs` lacks the maps of a class that has evidence.
    """
    side = card.side
    assert side
    logits = outputs["logits"]
    activated_indices = find_activated_classes(side, logits)
    # In a multi-label model, the largest logit can be under its own label's threshold.
    top_index = activated_indices[0] if activated_indices else int(logits.argmax())
    explained_index = top_index if target_index is None else target_index
    class_indices = activated_indices if activated_indices and target_index is None else [explained_index]
    evidence = [item for index in class_indices for item in _generate_evidence(card, side, view, outputs, index)]
    evidence.sort(key=lambda item: -abs(item.contribution))
    logit = logits.item(explained_index)
    return SideExplanation(
        label=card.labels[explained_index],
        score=float(card.compute_scores(logit)),
        predicted=card.labels[top_index],
        logits=logits.copy(),
        view=view,
        fingerprint=card.fingerprint,
        precision=card.precision,
        settings=describe_target(card, target_index),
        logit=logit,
        bias=side.bias,
        status=STATUSES[outputs["status"].item()] if "status" in outputs else get_status_for_count(activated_indices),
        novelty=outputs["novelty"].item() if "novelty" in outputs else None,
        activated=[card.labels[index] for index in activated_indices],
        evidence=evidence,
        prototypes=outputs["prototypes"].copy(),
        gallery=gallery,
    )


def _generate_evidence(
    card: Card, side: SideCard, view: View, outputs: ImageOutputs, class_index: int
) -> Iterator[Evidence]:
    maps = _select_class_maps(side, outputs, class_index)
    for slot, (prototype, weight) in enumerate(side.sheet[class_index]):
        activation = outputs["prototypes"].item(prototype)
        if maps is None:
            cell_map = None
            box = _compute_peak_box(side, view, outputs, _MINIMUM if activation < 0 else _MAXIMUM, prototype)
        else:
            box = map_box_to_image(outputs["boxes"][prototype].tolist(), (1, 1), view.region)
            if box[0] >= box[2]:
                continue  # The prototype responds nowhere, so it adds nothing and has no region.
            cell_map = CellMap(maps[slot] * np.float32(weight), side.offset, view.region, view.size)
        counter_box, counter_activation = _find_counter_peak(side, view, outputs, prototype, activation)
        yield Evidence(
            prototype=prototype,
            label=card.labels[class_index],
            activation=activation,
            weight=weight,
            contribution=weight * activation,
            box=box,
            counter_box=counter_box,
            counter_activation=counter_activation,
            name=side.names.get(prototype),
            cell_map=cell_map,
        )


def _select_class_maps(side: SideCard, outputs: ImageOutputs, class_index: int) -> NDArray[np.float32] | None:
    """Return the maps of a class's prototypes in the order of the scores sheet, or None if the model has no maps."""
    if "maps" in outputs:
        return outputs["maps"][[prototype for prototype, _ in side.sheet[class_index]]]
    if "top_maps" not in outputs:
        return None
    top_classes = outputs["top_classes"].tolist()
    if class_index not in top_classes:
        raise MapsNotFetchedError(class_index)
    return outputs["top_maps"][top_classes.index(class_index)]


def _find_counter_peak(
    side: SideCard, view: View, outputs: ImageOutputs, prototype: int, activation: float
) -> tuple[Box | None, float]:
    """Return the cell and the value of the mxpool term whose sign is opposite to the activation's."""
    if "peaks" not in outputs:
        return None, 0.0
    if activation < 0:
        row = _MAXIMUM
        value = max(outputs["peaks"].item(row, prototype), 0.0)
    else:
        row = _MINIMUM
        value = min(outputs["peaks"].item(row, prototype), 0.0)
    return _compute_peak_box(side, view, outputs, row, prototype) if value else None, value


def _compute_peak_box(side: SideCard, view: View, outputs: ImageOutputs, row: int, prototype: int) -> Box:
    return compute_cell_box(outputs["places"].item(row, prototype), side.grid, view.region, side.offset)
