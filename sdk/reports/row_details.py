"""What an opened row of a run's page shows besides its values: the image, the regions' outlines, and notes."""

import math
from collections.abc import Callable
from typing import Any

from PIL import Image

from sdk.imaging.geometry import Box, map_box_to_crop
from sdk.methods.eeac.explanation import ConceptExplanation
from sdk.methods.side.explanation import PEAKS_ONLY_NOTE, SideExplanation
from sdk.methods.side.figure import MAX_PATCH_COUNT, locate_evidence, locate_patch_region
from sdk.methods.side.framing import compute_patch_box
from sdk.models.gallery import Patch
from sdk.rendering.figure import DISPLAY_EDGE_LENGTH, format_label, format_percent, format_signed
from sdk.rendering.regions import Region, position_badges
from sdk.rendering.templating import encode_data_url
from sdk.reports.record_items import ItemFormat, RecordItem
from sdk.reports.run_summary import MAX_ITEM_COUNT
from sdk.results.loading import load
from sdk.results.records import Record

_PATCH_EDGE_LENGTH = 96
_JPEG_QUALITY = 70
_MAX_MASK_EDGE_LENGTH = 80  # bounds the number of corners in a concept's outline

_LocateItem = Callable[[RecordItem], tuple[Region, Box]]


def build_row_details(record: Record, item_format: ItemFormat, image: Image.Image, edge_length: int) -> dict[str, Any]:
    """Build the details of one row, as run_page.js reads them. Coordinates are pixels of a figure's image.

    Args:
        record: The row.
        item_format: The format of its items.
        image: Its image. If the row has no window, the resolution may be reduced.
        edge_length: The maximum edge length of the embedded image.
    """
    window = record.get("window") or (0, 0, *record["size"])
    embedded = image.crop(window) if "window" in record else image.copy()
    embedded.thumbnail((edge_length, edge_length))
    scale = DISPLAY_EDGE_LENGTH / max(embedded.size)
    size = (max(1, round(scale * embedded.width)), max(1, round(scale * embedded.height)))
    bounds = map_box_to_crop(record["region"], window, size)
    labels = (record["label"], *item_format.read_other_scores(record))
    items = [item for label in labels for item in item_format.read_items(record, label)[:MAX_ITEM_COUNT]]
    locations = list(map(_create_locator(record), items))
    regions = [region.map_to_crop(window, size) for region, _ in locations]
    boxes = [map_box_to_crop(box, window, size) for _, box in locations]

    shapes = []
    for item, region, box, badge in zip(items, regions, boxes, position_badges(regions, boxes, size), strict=True):
        crop_box = compute_patch_box(box, bounds, size) if box[0] < box[2] and box[1] < box[3] else bounds
        shapes.append(
            {
                "outline": _encode_outline(region),
                "crop": [round(edge) for edge in crop_box],
                "badge": [round(value) for point in badge for value in point],
                "error": round(item.error or 0, 2),
            }
        )
    url = encode_data_url(embedded, _JPEG_QUALITY)
    return {"url": url, "size": size, "shapes": shapes, "notes": _format_notes(record, item_format)}


def build_patch_strip(patches: list[Patch]) -> dict[str, Any]:
    """Return a prototype's patches side by side in one image, and the outline of the region in each."""
    patches = patches[:MAX_PATCH_COUNT]
    size = (_PATCH_EDGE_LENGTH, _PATCH_EDGE_LENGTH)
    strip = Image.new("RGB", (_PATCH_EDGE_LENGTH * len(patches), _PATCH_EDGE_LENGTH))
    for index, patch in enumerate(patches):
        strip.paste(patch.image().resize(size), (_PATCH_EDGE_LENGTH * index, 0))
    outlines = [_encode_outline(locate_patch_region(patch).map_to_crop((0, 0, 1, 1), size)) for patch in patches]
    return {"url": encode_data_url(strip, _JPEG_QUALITY), "size": strip.size, "outlines": outlines}


def _encode_outline(region: Region) -> list[list[int]]:
    """Return each polygon as [x0, y0, x1, y1, ...]."""
    return [[round(value) for corner in polygon for value in corner] for polygon in region.trace_polygons()]


def _create_locator(record: Record) -> _LocateItem:
    """Return a function that gives an item's region and the box to frame. Without masks, both are the item's box."""
    explanation = load(record) if record["method"] in ("side", "eeac") else None

    def locate_item(item: RecordItem) -> tuple[Region, Box]:
        if isinstance(explanation, SideExplanation):
            return locate_evidence(next(each for each in explanation.evidence if each.prototype == item.identifier))
        if isinstance(explanation, ConceptExplanation):
            mask = explanation.concepts[0].concepts.get_mask(item.identifier)
            step = math.ceil(max(mask.shape) / _MAX_MASK_EDGE_LENGTH)
            if (subsampled := mask[step // 2 :: step, step // 2 :: step]).any():
                return Region.from_mask(subsampled, explanation.region), item.box
        return Region.from_box(item.box), item.box

    return locate_item


def _format_notes(record: Record, item_format: ItemFormat) -> list[str]:
    label = format_label(record["label"])
    items = item_format.read_items(record, record["label"])
    score = format_percent(record["score"])
    notes = []
    if record["label"] != record["predicted"]:
        notes.append(f"This is the requested class. The top class is {format_label(record['predicted'])}.")
    if "logit" in record:
        notes.append(
            f"For {label}, the bias is {format_signed(record['bias'])} and the evidence adds "
            f"{format_signed(record['logit'] - record['bias'])}. "
            f"The sum, {format_signed(record['logit'])}, gives a score of {score}."
        )
    elif "baseline" in record:
        notes.append(
            f"With every concept hidden, the score is {format_percent(record['baseline'])}. "
            f"The concepts add {format_signed(100 * (record['score'] - record['baseline']), 1)} points, to {score}."
        )
    if omitted := items[MAX_ITEM_COUNT:]:
        total = format_signed(sum(item.value for item in omitted))
        notes.append(f"Not listed: {len(omitted)} weaker item(s), which add {total} together.")
    if record.get("novelty") is not None:
        notes.append(f"Novelty: {record['novelty']:.0%}.")
    if item_format.has_peaks_only(record):
        notes.append(PEAKS_ONLY_NOTE)
    if record.get("note"):
        notes.append(record["note"])
    return notes
