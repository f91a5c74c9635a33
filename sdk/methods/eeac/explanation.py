"""EEAC's explanation: a Shapley value for each concept. The values sum to score − baseline."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from sdk.core.files import PathLike
from sdk.methods.base import Explanation, OverlayContent
from sdk.methods.eeac.concepts import Concept
from sdk.methods.eeac.records import ConceptRecord, EeacRecord
from sdk.methods.eeac.run_lengths import decode_run_lengths, encode_run_lengths
from sdk.methods.records import ExplanationRecord, check_boxes_inside, convert_to_box
from sdk.preprocessing.view import View

if TYPE_CHECKING:
    from sdk.rendering.figure import DisplayImage, Figure

_MAX_DISPLAYED_CONCEPTS = 10
_MAX_LEGEND_LINES = 4


@dataclass(frozen=True, eq=False)
class ConceptExplanation(Explanation):
    """A classifier's score, divided among the concepts of an image.

    Attributes:
        baseline: The score with every concept hidden.
        concepts: The concepts, sorted by decreasing Shapley value.
        calls: The number of images that the classifier was run on.
        note: A message if the image has too little content to explain, otherwise None.
    """

    method: ClassVar[str] = "eeac"
    record_type: ClassVar[type[ExplanationRecord]] = EeacRecord

    baseline: float
    concepts: list[Concept]
    calls: int
    note: str | None

    @property
    def values(self) -> NDArray[np.float64]:
        """The Shapley values, float64 [concepts], in the order of the masks."""
        return np.array([concept.value for concept in sorted(self.concepts, key=lambda concept: concept.index)])

    def _format_lines(self) -> list[str]:
        lines = [f"{self.label}: {self.score:.1%}, from {self.baseline:.1%} with every concept hidden"]
        for concept in self.concepts:
            value = round(concept.value, 3) or 0.0  # not -0.0
            error = f" ± {concept.error:.3f}" if round(concept.error or 0, 3) else ""
            box = [round(coordinate) for coordinate in concept.box]
            lines.append(f"{value:+8.3f}{error}  concept {concept.index} at {box}, {concept.area:.1%} of the area")
        if self.note:
            lines.append(self.note)
        return lines

    def heatmap(self) -> NDArray[np.float32]:
        """Return a float32 [height, width] map: at each pixel, the sum of the values of the concepts that cover it."""
        masks = self.concepts[0].concepts
        region_values = self.values.astype(np.float32) @ masks.membership_matrix
        return self.view.upsample(region_values[masks.region_labels])

    def build_overlay(self, pixels: NDArray[np.uint8]) -> OverlayContent:
        """Build a legend with the explained frame as an inset, because its masks would not fit later frames."""
        figure = self.build_figure(pixels)
        legend_lines = [(row.color, f"{row.value_text} · {row.title}") for row in figure.rows[:_MAX_LEGEND_LINES]]
        _, annotated = figure.images[0]
        return OverlayContent(figure.title, legend_lines, inset=annotated)

    def _build_figure(self, display: "DisplayImage") -> "Figure":
        from sdk.methods.eeac.figure import ConceptPainter
        from sdk.rendering.figure import Figure

        strongest = sorted(self.concepts, key=lambda concept: -abs(concept.value))[:_MAX_DISPLAYED_CONCEPTS]
        displayed = sorted(strongest, key=lambda concept: -concept.value)
        painter = ConceptPainter(display, self.concepts[0].concepts, self.values)
        images = [
            ("", painter.render_values(displayed)),
            ("Only the parts that raised the score", painter.render_positive_concepts()),
        ]
        headings = ("This part", "", "adds, in points")
        rows = [painter.build_row(concept) for concept in displayed]
        notes = self._format_concept_notes(displayed)
        return Figure(self._format_title(), self._format_subtitle(), images, headings, rows, notes)

    def _format_subtitle(self) -> str:
        from sdk.rendering.figure import format_label

        subtitle = self.note or "Green parts raised the score and red parts lowered it."
        if self.label != self.predicted:
            return f"Not the model's answer, which is {format_label(self.predicted)}. {subtitle}"
        return subtitle

    def _format_concept_notes(self, displayed: list[Concept]) -> list[str]:
        from sdk.rendering.figure import format_signed

        total_value = self.score - self.baseline
        notes = [
            f"With every part hidden the score is {self.baseline:.1%}. "
            f"The parts add {format_signed(100 * total_value, 1)} points, which makes {self.score:.1%}."
        ]
        if omitted_count := len(self.concepts) - len(displayed):
            omitted_value = total_value - sum(concept.value for concept in displayed)
            omitted_points = format_signed(100 * omitted_value, 1)
            notes.append(f"Not listed: {omitted_count} weaker parts, {omitted_points} points together.")
        if any(concept.error for concept in displayed):
            notes.append(f"Black lines are 95% intervals, after {self.calls} runs of the classifier.")
        return notes

    def _encode_fields(self) -> dict[str, Any]:
        encoded_masks = encode_run_lengths(self.concepts[0].concepts, self.view)
        concepts = [
            ConceptRecord(
                index=concept.index,
                value=concept.value,
                error=concept.error,
                area=concept.area,
                box=list(concept.box),
                mask=encoded_masks[concept.index],
            )
            for concept in self.concepts
        ]
        return {"baseline": self.baseline, "calls": self.calls, "note": self.note, "concepts": concepts}

    @classmethod
    def _decode_fields(cls, record: Any, view: View, model_path: PathLike | None) -> dict[str, Any]:
        ordered: list[ConceptRecord] = sorted(record.concepts, key=lambda item: item.index)
        if [item.index for item in ordered] != list(range(len(ordered))):
            raise ValueError("its concept indices are not consecutive from 0")
        check_boxes_inside([item.box for item in ordered if item.area], view.region)
        masks = decode_run_lengths([item.mask for item in ordered], view)
        concepts = [
            Concept(item.index, item.value, item.error, item.area, convert_to_box(item.box), masks, view)
            for item in record.concepts
        ]
        return {"baseline": record.baseline, "concepts": concepts, "calls": record.calls, "note": record.note}
