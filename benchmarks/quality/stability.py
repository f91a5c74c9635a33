"""How often the first prototype and the first concept are unchanged by JPEG compression, a small shift, and int8.

A prototype is unchanged if it is still first. A concept is unchanged if the new first concept has an IoU of 0.5 or more
with it. Both are for the class that was predicted for the original image.
"""

import io
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness.concepts import create_eeac, explain_concepts
from benchmarks.harness.datasets import list_images, read_pixels, sample_images
from benchmarks.harness.models import (
    export_classifier,
    export_precision,
    get_first_evidence,
    open_explainer,
    train_reference_model,
)
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import print_percentage

_JPEG_QUALITY = 75
_SHIFT_FRACTION = 0.02
_MIN_IOU = 0.5


def run_benchmark(options: Options) -> None:
    report_side(options)
    report_eeac(options)


def create_variants(path: Path) -> tuple[dict[str, np.ndarray], int]:
    """Return a crop, its JPEG and a crop shifted right and down; and the shift in pixels."""
    pixels = read_pixels(path)
    shift = max(1, round(_SHIFT_FRACTION * min(pixels.shape[:2])))
    original = pixels[:-shift, :-shift]
    buffer = io.BytesIO()
    Image.fromarray(original).save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return {"original": original, "JPEG": np.asarray(Image.open(buffer)), "shift": pixels[shift:, shift:]}, shift


def report_side(options: Options) -> None:
    files, dataset = train_reference_model(options)
    fp32_explainer = open_explainer(options, export_precision(options, files, "fp32"))
    explainer = open_explainer(options, export_precision(options, files, "int8"))
    is_unchanged = defaultdict(list)
    for path in sample_images(list_images(dataset.test_directory), options.image_count):
        images, _ = create_variants(path)
        original = get_first_evidence(explainer.explain(images["original"]))
        if original is None:
            continue
        explanations = {name: explainer.explain(images[name], target=original.label) for name in ("JPEG", "shift")}
        explanations["int8"] = fp32_explainer.explain(images["original"], target=original.label)
        for name, explanation in explanations.items():
            evidence = get_first_evidence(explanation)
            is_unchanged[name].append(evidence is not None and evidence.prototype == original.prototype)
    for name, values in is_unchanged.items():
        print_percentage(f"SIDE, {name}: the first prototype is unchanged", values)


def report_eeac(options: Options) -> None:
    fp32_explainer = open_explainer(options, export_classifier(options, options.classifier, "fp32"))
    explainer = open_explainer(options, export_classifier(options, options.classifier, "int8"))
    ious = defaultdict(list)
    for path in list_images(options.data_directory / "imagenet100")[1 :: options.select(4, 100)]:
        images, shift = create_variants(path)
        original = explain_concepts(options, explainer, images["original"])
        explanations = {
            name: explain_concepts(options, explainer, images[name], original.label) for name in ("JPEG", "shift")
        }
        # The classifier's precision does not affect the segmenter, so the concepts are reused.
        explanations["int8"] = fp32_explainer.explain(
            images["original"], create_eeac(options), target=original.label, masks=original.concepts
        )
        for name, explanation in explanations.items():
            original_mask = original.concepts[0].mask
            masks = np.stack([concept.mask for concept in explanation.concepts])
            if name == "shift":
                original_mask = original_mask[shift:, shift:]
                masks = masks[:, :-shift, :-shift]
            ious[name].append((original_mask & masks).sum((1, 2)) / (original_mask | masks).sum((1, 2)))
    for name, rows in ious.items():
        print_percentage(f"EEAC, {name}: the first concept is unchanged", [row[0] >= _MIN_IOU for row in rows])
        print_percentage("  it is found again at any rank", [row.max() >= _MIN_IOU for row in rows])
