"""The class activation map of a classifier that ends in global average pooling and a linear layer.

With features F [channels, cells], logit_c = bias_c + Σ_cell map_c[cell], where map_c = weight_c · F / cells.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdk.core.files import PathLike
from sdk.imaging.geometry import Box, compute_cell_box
from sdk.methods.base import Explanation, OverlayContent
from sdk.methods.cam.records import CamRecord
from sdk.methods.records import ExplanationRecord
from sdk.preprocessing.view import View

if TYPE_CHECKING:
    from sdk.rendering.figure import DisplayImage, Figure

_MAX_LISTED_CELL_COUNT = 6


class Cell(NamedTuple):
    """One cell of a map: its row-major index, its name for display, its contribution to the logit, and its box."""

    cell_index: int
    title: str
    contribution: float
    box: Box


@dataclass(frozen=True, eq=False)
class CamExplanation(Explanation):
    """A prediction, with the contribution of each cell of the classifier's last feature map.

    Attributes:
        logit: The logit of `label`: `bias` plus the sum of `cells`.
        bias: The last layer's bias for `label`.
        cells: float32 [grid_height, grid_width], the contributions. The grid covers `region`.
    """

    method: ClassVar[str] = "cam"
    record_type: ClassVar[type[ExplanationRecord]] = CamRecord

    logit: float
    bias: float
    cells: NDArray[np.float32] = field(repr=False)

    def heatmap(self) -> NDArray[np.float32]:
        """Return a float32 [height, width] map that sums to `logit - bias`. Each cell is spread evenly over its box."""
        width, height = self.view.size
        x0, y0, x1, y1 = self.region
        row_fractions = _compute_pixel_fractions(y0, y1, self.cells.shape[0], height)
        column_fractions = _compute_pixel_fractions(x0, x1, self.cells.shape[1], width)
        return row_fractions @ self.cells @ column_fractions.T

    def build_overlay(self, pixels: NDArray[np.uint8]) -> OverlayContent:
        """Build the title, and the tint that the map gives the frame."""
        from sdk.methods.cam.figure import create_tint_painter

        return OverlayContent(self._format_title(), [], draw=create_tint_painter(self.cells, self.region))

    def _format_lines(self) -> list[str]:
        strongest = list_strongest_cells(self.cells, self.region)
        lines = super()._format_lines()
        for cell in strongest:
            lines.append(f"{cell.contribution:+8.2f}  {cell.title} at {[round(edge) for edge in cell.box]}")
        if other_count := self.cells.size - len(strongest):
            remainder = self.cells.sum() - sum(cell.contribution for cell in strongest)
            lines.append(f"{remainder:+8.2f}  {other_count} other cells")
        return [*lines, f"{self.bias:+8.2f}  bias"]

    def _build_figure(self, display: "DisplayImage") -> "Figure":
        from sdk.methods.cam.figure import build_cell_row, render_map
        from sdk.rendering.figure import Figure, format_label

        strongest = list_strongest_cells(self.cells, self.region)
        cell_boxes = [display.map_box(cell.box) for cell in strongest]
        rows = [
            build_cell_row(display.image, cell.title, cell.contribution, box)
            for cell, box in zip(strongest, cell_boxes, strict=True)
        ]
        image = render_map(display, self.cells, rows, cell_boxes)
        subtitle = "Class activation map: green raises this class's logit, and red lowers it."
        if self.label != self.predicted:
            subtitle += f" The model predicts {format_label(self.predicted)}."
        notes = [
            f"The bias is {self.bias:+.2f}, and the {self.cells.size} cells add {self.cells.sum():+.2f}. "
            f"The logit is {self.logit:+.2f}.",
            "A cell's features also depend on the pixels around its box.",
        ]
        return Figure(self._format_title(), subtitle, [("", image)], ("This cell", "", "adds"), rows, notes)

    def _encode_fields(self) -> dict[str, Any]:
        return {"logit": self.logit, "bias": self.bias, "cells": self.cells.tolist()}

    @classmethod
    def _decode_fields(cls, record: Any, view: View, model_path: PathLike | None) -> dict[str, Any]:
        if len({len(row) for row in record.cells}) != 1:
            raise ValueError("the rows of its cells differ in length")
        return {"logit": record.logit, "bias": record.bias, "cells": np.array(record.cells, np.float32)}


def list_strongest_cells(cells: NDArray, region: Box) -> list[Cell]:
    """Return the cells of a map [grid_height, grid_width] over `region` with the largest absolute contributions."""
    grid_height, grid_width = cells.shape
    strongest = []
    for index in np.argsort(-np.abs(cells), axis=None, kind="stable")[:_MAX_LISTED_CELL_COUNT].tolist():
        row, column = divmod(index, grid_width)
        box = compute_cell_box(index, (grid_height, grid_width), region, (0.0, 0.0))
        strongest.append(Cell(index, f"row {row}, column {column}", cells.item(index), box))
    return strongest


def _compute_pixel_fractions(start: float, end: float, cell_count: int, pixel_count: int) -> NDArray[np.float32]:
    """Return [pixels, cells]: the fraction of each cell, of those that divide [start, end], that lies in each pixel."""
    pixel_edges = (np.arange(pixel_count + 1) - start) * cell_count / (end - start)
    cumulative_fractions = np.clip(pixel_edges[:, None] - np.arange(cell_count), 0, 1)
    return np.diff(cumulative_fractions, axis=0).astype(np.float32)
