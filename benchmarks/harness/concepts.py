"""EEAC's concepts. Quick mode replaces the segmenter with a grid, since exporting SAM would take most of its time."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import export
import sdk
from benchmarks.harness.options import Options

_GRID_SHAPE = (2, 3)


@functools.cache
def export_segmenter(directory: Path, *source: str) -> Path:
    """Return `directory`, after exporting a segmenter there if it has none. Without `source`, it is the default."""
    if not (directory / "decoder.onnx").exists():
        export.export_sam(*source, folder=directory, hardware="cpu")
    return directory


def create_eeac(options: Options, **settings: Any) -> sdk.EEAC:
    """Return EEAC's settings, with the default segmenter unless in quick mode."""
    segmenter = None if options.quick else export_segmenter(options.work_directory / "segmenter")
    return sdk.EEAC(segmenter=segmenter, **settings)


def create_grid_masks(height: int, width: int, grid_shape: tuple[int, int] = _GRID_SHAPE) -> np.ndarray:
    """Return an integer label map [height, width] of equal rectangles."""
    rows, columns = np.indices((height, width))
    return rows * grid_shape[0] // height * grid_shape[1] + columns * grid_shape[1] // width


def create_quick_masks(options: Options, image: Path | Image.Image | np.ndarray) -> np.ndarray | None:
    """Return the `masks` argument for an image: a grid in quick mode, and otherwise None."""
    if not options.quick:
        return None
    pixels = np.asarray(Image.open(image) if isinstance(image, Path) else image)
    return create_grid_masks(*pixels.shape[:2])


def explain_concepts(
    options: Options, explainer: sdk.Explainer, image: Path | Image.Image | np.ndarray, target: str | int | None = None
) -> sdk.ConceptExplanation:
    """Explain an image with EEAC's default settings."""
    return explainer.explain(image, create_eeac(options), target=target, masks=create_quick_masks(options, image))


def get_concept_masks(explanation: sdk.ConceptExplanation) -> np.ndarray:
    """Return bool [concepts, height, width], in the order of `explanation.values`."""
    return np.stack([concept.mask for concept in sorted(explanation.concepts, key=lambda concept: concept.index)])
