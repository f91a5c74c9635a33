"""The items of a record (prototypes, concepts or cells), in one form that reports can show for any method.

The format is selected by the field that a record has, not by the name of its method. A new method's items are shown
if it stores one of these fields; otherwise its records are listed without items.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sdk.imaging.geometry import Box
from sdk.methods.cam.explanation import list_strongest_cells
from sdk.methods.side.evidence import format_prototype_title
from sdk.results.records import Record


class RecordItem(NamedTuple):
    """A region of an image, with its signed effect on a class, and that value's 95% interval if it is an estimate."""

    identifier: int
    title: str
    value: float
    box: Box
    error: float | None = None


@dataclass(frozen=True)
class ItemFormat:
    """How the items of a run's records are stored.

    Attributes:
        read_items: Returns a record's items for one of its classes, in descending order of magnitude.
        unit: Unit of the values, or None if the records have no items.
        has_prototypes: Whether identifiers are prototype indices, which mean the same in every record.
        read_other_scores: Returns the score of each class, besides its own, that a record explains.
        has_peaks_only: Returns whether a record's boxes are only peaks, which do not carry the values.
    """

    read_items: Callable[[Record, str], list[RecordItem]]
    unit: str | None
    has_prototypes: bool = False
    read_other_scores: Callable[[Record], dict[str, float]] = lambda record: {}
    has_peaks_only: Callable[[Record], bool] = lambda record: False


def _read_evidence(record: Record, label: str) -> list[RecordItem]:
    items = []
    for evidence in record["evidence"]:
        if evidence["label"] == label:
            title = format_prototype_title(evidence["prototype"], evidence.get("name"))
            items.append(RecordItem(evidence["prototype"], title, evidence["contribution"], evidence["box"]))
    return items


def _read_other_activated_scores(record: Record) -> dict[str, float]:
    if record["settings"].get("target") is not None:  # the evidence is for the target only
        return {}
    scores = {}
    for label in record["activated"]:
        if label != record["label"]:
            logit = record["bias"] + sum(item.value for item in _read_evidence(record, label))
            scores[label] = (1 + math.tanh(logit / 2)) / 2  # the sigmoid, in a form that cannot overflow
    return scores


def _has_evidence_without_maps(record: Record) -> bool:
    return any(evidence.get("map") is None for evidence in record["evidence"])


def _read_cells(record: Record, label: str) -> list[RecordItem]:
    cells = list_strongest_cells(np.array(record["cells"]), record["region"])
    return [RecordItem(cell.cell_index, cell.title, cell.contribution, cell.box) for cell in cells]


def _read_concepts(record: Record, label: str) -> list[RecordItem]:
    items = []
    for concept in record["concepts"]:
        index = concept["index"]
        error = 100 * (concept.get("error") or 0)
        items.append(RecordItem(index, f"concept {index}", 100 * concept["value"], concept["box"], error))
    return sorted(items, key=lambda item: -abs(item.value))


NO_ITEMS = ItemFormat(lambda record, label: [], unit=None)
_FORMATS_BY_FIELD = {
    "evidence": ItemFormat(
        _read_evidence,
        unit="logits",
        has_prototypes=True,
        read_other_scores=_read_other_activated_scores,
        has_peaks_only=_has_evidence_without_maps,
    ),
    "cells": ItemFormat(_read_cells, unit="logits"),
    "concepts": ItemFormat(_read_concepts, unit="points of the score"),
}


def select_item_format(record: Record) -> ItemFormat:
    """Return the format of a record's items, or `NO_ITEMS` if it has no known item field."""
    return next((item_format for name, item_format in _FORMATS_BY_FIELD.items() if name in record), NO_ITEMS)
