"""SIDE's explanation: logit = bias + Σ_k weight_k · activation_k, with one item of evidence for each term."""

import functools
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from sdk.core.files import PathLike
from sdk.imaging.geometry import Box
from sdk.methods.base import Explanation, OverlayContent
from sdk.methods.records import ExplanationRecord, check_boxes_inside, convert_to_box
from sdk.methods.side.evidence import Evidence
from sdk.methods.side.maps import CellMap, decode_cells, encode_cells
from sdk.methods.side.records import EvidenceRecord, SideRecord, Status, get_status_for_count
from sdk.models.gallery import Gallery
from sdk.preprocessing.view import View

if TYPE_CHECKING:
    from sdk.rendering.figure import DisplayImage, Figure

_MAX_DISPLAYED_EVIDENCE = 8
_MAX_OVERLAY_EVIDENCE = 4  # more regions hide a moving image
_MIN_BADGED_EDGE_LENGTH = 100  # badges would crowd a smaller window of a video frame
_STATUS_TEXTS = {
    "decided": "decided",
    "none": "not decided: no class has enough evidence",
    "several": "not decided: several classes have enough evidence",
    "unknown": "unknown: unlike the training images",
}
PEAKS_ONLY_NOTE = (
    "This model file has no maps: a box shows only where a prototype peaks, and the amount can come from anywhere in "
    "the image. To see regions, export the checkpoint again: sidelight export side.safetensors -o side.onnx"
)


@dataclass(frozen=True, eq=False)
class SideExplanation(Explanation):
    """A prediction of a SIDE model, with the evidence whose contributions sum to it.

    Attributes:
        logit: The logit of `label`: `bias` plus the contributions for `label`.
        bias: The logit of a class that has no evidence.
        status: "unknown" if the image is unlike the training data. Otherwise "decided" if exactly one class is
            activated, or "none", or "several". For a multi-label model, one label or more is "decided".
        novelty: The fraction of held-out images that are more familiar to the model than this one, in [0, 1]. None for
            a model that release 0.2.0 or an earlier one trained.
        activated: The classes above the threshold and within the margin of the top class, highest first.
        evidence: The evidence for the target if one was requested, otherwise for all activated classes, otherwise for
            the top class. It is sorted by decreasing absolute contribution, and omits prototypes that respond
            nowhere.
        prototypes: float32 [prototypes], every prototype's activation. None in a loaded explanation.
        gallery: The training patches of each prototype.
    """

    method: ClassVar[str] = "side"
    record_type: ClassVar[type[ExplanationRecord]] = SideRecord

    logit: float
    bias: float
    status: Status
    novelty: float | None
    activated: list[str]
    evidence: list[Evidence]
    prototypes: NDArray[np.float32] | None = field(repr=False)
    gallery: Gallery = field(repr=False)

    def _format_lines(self) -> list[str]:
        novelty_text = "" if self.novelty is None else f", novelty {self.novelty:.2f}"
        lines = [f"{self.label}: {self.score:.1%} ({_STATUS_TEXTS[self.status]}){novelty_text}"]
        for item in self.evidence:
            box = [round(coordinate) for coordinate in item.box]
            location = f"at {box}" if item.cell_map else f"peaks at {box}"
            lines.append(f"{item.contribution:+8.2f}  {item.title} {location}, for {item.label}")
        if not self.evidence:
            lines.append(f"{0:+8.2f}  no prototype of {self.label} responds")
        lines.append(f"{self.bias:+8.2f}  bias")
        return lines

    def heatmap(self) -> NDArray[np.float32]:
        """Return a float32 [height, width] map that sums to `logit - bias`: the heat maps of `label`'s evidence.

        For a model file with no maps, each contribution instead fills the boxes of its peaks.
        """
        own_evidence = [item for item in self.evidence if item.label == self.label]
        width, height = self.view.size
        heatmap = np.zeros((height, width), np.float32)
        for item in own_evidence:
            if item.cell_map:
                heatmap += item.cell_map.compute_heatmap()
                continue
            counter_contribution = item.weight * item.counter_activation
            _add_to_box(heatmap, item.box, item.contribution - counter_contribution)
            if item.counter_box:
                _add_to_box(heatmap, item.counter_box, counter_contribution)
        return heatmap

    def build_overlay(self, pixels: NDArray[np.uint8]) -> OverlayContent:
        """Build a legend of the strongest evidence, whose regions are drawn on the frame."""
        from sdk.methods.side.figure import create_markers, draw_markers, format_evidence_title
        from sdk.rendering.figure import format_signed

        displayed = self.evidence[:_MAX_OVERLAY_EVIDENCE]
        markers = create_markers(displayed)
        legend_lines = [
            (marker.color, f"{format_signed(item.contribution)} · {format_evidence_title(item)}")
            for item, marker in zip(displayed, markers, strict=True)
        ]
        note = ""
        if not displayed:
            note = "No prototype of this class responds."
        elif markers[0].is_peak:
            note = "Boxes are peaks only. Export the model again."
        x0, y0, x1, y1 = self.view.window
        has_badges = min(x1 - x0, y1 - y0) >= _MIN_BADGED_EDGE_LENGTH
        draw = functools.partial(draw_markers, markers=markers, badges=has_badges)
        return OverlayContent(self._format_title(), legend_lines, draw=draw, note=note, is_warning=self._is_warning)

    @property
    def _is_warning(self) -> bool:
        return self.status != "decided" or not self.evidence

    def _remove_gallery(self) -> "SideExplanation":
        return replace(self, gallery=Gallery(None, self.fingerprint))

    def _build_figure(self, display: "DisplayImage") -> "Figure":
        from sdk.methods.side.figure import build_evidence_row, create_markers, draw_markers
        from sdk.rendering.figure import Figure

        displayed = self._select_displayed_evidence()
        markers = [marker.map_to_crop(self.view.window, display.image.size) for marker in create_markers(displayed)]
        annotated = display.image.copy()
        draw_markers(annotated, markers)
        rows = [
            build_evidence_row(display, item, marker, self.gallery[item.prototype])
            for item, marker in zip(displayed, markers, strict=True)
        ]
        notes = self._format_evidence_notes(displayed)
        if any(marker.is_peak for marker in markers):
            headings = ["Its peak", "Its peaks in training images", "The prototype adds, over the whole image"]
            notes.append(PEAKS_ONLY_NOTE)
        else:
            headings = ["This region", "looks like these training images", "and adds"]
        patch_heading = headings[1] if any(row.patches for row in rows) else ""
        return Figure(
            title=self._format_title(),
            subtitle=self._format_subtitle(),
            images=[("", annotated)],
            headings=(headings[0], patch_heading, headings[2]),
            rows=rows,
            notes=notes,
            is_warning=self._is_warning,
        )

    def _select_displayed_evidence(self) -> list[Evidence]:
        """Return the strongest items, including each class's strongest, grouped by class with `label` first."""
        strongest_by_label = {item.label: item for item in reversed(self.evidence)}
        candidates = sorted(self.evidence, key=lambda item: item is not strongest_by_label[item.label])
        label_order = [self.label, *self.activated]
        return sorted(candidates[:_MAX_DISPLAYED_EVIDENCE], key=lambda item: label_order.index(item.label))

    def _format_title(self) -> str:
        title = super()._format_title()
        if self.status == "decided":
            return title
        return f"{'Unknown' if self.status == 'unknown' else 'Not decided'} ({title})"

    def _format_subtitle(self) -> str:
        from sdk.rendering.figure import format_label

        is_top_class = self.label == self.predicted
        sentences = []
        if self.status == "unknown":
            sentences.append("This image is unlike the training images, so its score is not reliable.")
        elif self.status == "none":
            sentences.append("No class has enough evidence.")
        elif len(self.activated) > 1:  # also a decided prediction of a multi-label model
            sentences.append(f"Several classes have enough evidence: {', '.join(map(format_label, self.activated))}.")
        elif is_top_class:
            sentences.append("Decided: this class, and no other, has enough evidence.")
        if not is_top_class:
            sentences.append(f"This is the requested class. The top class is {format_label(self.predicted)}.")
        if not self.evidence:
            sentences.append(f"There is no evidence: no prototype of {format_label(self.label)} responds anywhere.")
        return " ".join(sentences)

    def _format_evidence_notes(self, displayed: list[Evidence]) -> list[str]:
        from sdk.rendering.figure import format_label, format_percent, format_signed

        notes = [
            "A prototype is a visual pattern that the model learned. What a class's prototypes add is summed, and the "
            "sum gives its score: 0 is 50%, and +2 is 88%.",
            f"Every class starts at {format_signed(self.bias)}. The prototypes of {format_label(self.label)} add "
            f"{format_signed(self.logit - self.bias)}, which makes {format_signed(self.logit)}: a score of "
            f"{format_percent(self.score)}.",
        ]
        if self.novelty is not None:
            notes.append(
                f"Novelty: {self.novelty:.0%} of held-out images are more familiar to the model than this one."
            )
        if omitted_count := len(self.evidence) - len(displayed):
            notes.append(f"Not shown: {omitted_count} weaker item(s) of evidence.")
        return notes

    def _encode_fields(self) -> dict[str, Any]:
        cell_map = self.evidence[0].cell_map if self.evidence else None
        return {
            "status": self.status,
            "novelty": self.novelty,
            "grid": list(cell_map.values.shape) if cell_map else None,
            "offset": list(cell_map.offset) if cell_map else None,
            "activated": self.activated,
            "logit": self.logit,
            "bias": self.bias,
            "evidence": [_encode_evidence(item) for item in self.evidence],
        }

    @classmethod
    def _decode_fields(cls, record: Any, view: View, model_path: PathLike | None) -> dict[str, Any]:
        evidence = [_decode_evidence(item, record, view) for item in record.evidence]
        check_boxes_inside([box for item in evidence for box in (item.box, item.counter_box) if box], view.region)
        if unexpected_labels := {item.label for item in evidence} - {record.label, *record.activated}:
            raise ValueError(f"it has evidence for {min(unexpected_labels)!r}, which is not an activated class")
        return {
            "logit": record.logit,
            "bias": record.bias,
            "status": record.status or get_status_for_count(record.activated),
            "novelty": record.novelty,
            "activated": record.activated,
            "evidence": evidence,
            "prototypes": None,
            "gallery": Gallery.from_model_path(model_path, record.fingerprint),
        }


def _add_to_box(heatmap: NDArray[np.float32], box: Box, value: float) -> None:
    x0, y0, x1, y1 = (round(coordinate) for coordinate in box)
    heatmap[y0:y1, x0:x1] += value


def _encode_evidence(item: Evidence) -> EvidenceRecord:
    return EvidenceRecord(
        prototype=item.prototype,
        label=item.label,
        activation=item.activation,
        weight=item.weight,
        contribution=item.contribution,
        box=list(item.box),
        counter_box=list(item.counter_box) if item.counter_box else None,
        counter_activation=item.counter_activation,
        name=item.name or None,
        map=encode_cells(item.cell_map) if item.cell_map else None,
    )


def _decode_evidence(item: EvidenceRecord, record: SideRecord, view: View) -> Evidence:
    cell_map = None
    if item.map is not None:
        if record.grid is None or record.offset is None:
            raise ValueError("it has maps, but no grid")
        values, region = decode_cells(item.map, (record.grid[0], record.grid[1]), item.contribution)
        cell_map = CellMap(values, (record.offset[0], record.offset[1]), view.region, view.size, region, item.map)
    return Evidence(
        prototype=item.prototype,
        label=item.label,
        activation=item.activation,
        weight=item.weight,
        contribution=item.contribution,
        box=convert_to_box(item.box),
        counter_box=convert_to_box(item.counter_box) if item.counter_box else None,
        counter_activation=item.counter_activation,
        name=item.name,
        cell_map=cell_map,
    )
