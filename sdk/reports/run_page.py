"""The report for a run. Entries are embedded as compact JSON, which `templates/run_page.js` filters and paginates."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from sdk.core.concurrency import count_available_cores, map_in_threads
from sdk.core.files import PathLike
from sdk.errors import RecordError
from sdk.evaluation.run_drift import RunDrift
from sdk.imaging.decoding import ImageLike, read_image
from sdk.methods.side.explanation import PEAKS_ONLY_NOTE
from sdk.methods.side.figure import MIN_FULL_STRENGTH_VALUE
from sdk.methods.terms import TERMS_BY_METHOD
from sdk.models.gallery import Gallery
from sdk.rendering.figure import DISPLAY_EDGE_LENGTH, NEGATIVE_COLOR, POSITIVE_COLOR, format_label, format_source
from sdk.rendering.regions import PALETTE
from sdk.rendering.templating import render_page
from sdk.reports.row_details import build_patch_strip, build_row_details
from sdk.reports.run_summary import STATUS_DISPLAYS, UNDECIDED_RANK, RunEntry, RunSummary
from sdk.reports.source_images import pair_with_images
from sdk.results.records import Record, RecordKey, get_record_key, read_rows

MAX_IMAGE_COUNT = 1000
MAX_PATCH_STRIP_COUNT = 400

_TEMPLATE_PATH = Path(__file__).with_name("templates") / "run_page.html"
_SCRIPT_NAMES = ("run_drawing.js", "run_page.js")
_MAX_TOTAL_PIXEL_COUNT = MAX_IMAGE_COUNT * 256**2  # fewer images are embedded at a higher resolution
_COLOR_LIMIT_PERCENTILE = 99  # a few outliers must not make all other chips pale
_MIN_COLOR_LIMIT = 0.01
_STATUS_INDICES = {status: index for index, status in enumerate(STATUS_DISPLAYS)}
_MISSING_IMAGE_NOTE = (
    f"This page does not contain this row's image. It contains at most {MAX_IMAGE_COUNT:,} images, and none unless the "
    "report is written with --images. To draw every row: sidelight report RUN -o figures/ --images DIRECTORY"
)


def render_run_page(
    run_path: Path, images_path: Path | None, model: PathLike | None, bit_depth: int | None = None, gallery: bool = True
) -> str:
    """Render the report for a run.

    Args:
        run_path: The run's `.jsonl` or `.parquet` file, or its output directory.
        images_path: The directory, video or image that was explained, for up to `MAX_IMAGE_COUNT` rows.
        model: The model file whose companion provides the training patches.
        bit_depth: The bit depth of 16-bit images whose records state none.
        gallery: Whether to include training patches.

    Returns:
        The HTML document.

    Raises:
        RecordError: The run is empty, or its records come from more than one model or method.
        ImageError: `images_path` contains none of the explained images.
    """
    drift = RunDrift(model)
    summary = RunSummary(drift.observe_records(read_rows(run_path)))
    if not summary.entries:
        raise RecordError(f"{run_path} contains no records.")
    details = _build_details(summary, run_path, images_path, bit_depth) if images_path else {}
    top_prototypes = summary.compute_top_prototypes()
    provenance = summary.provenance
    patch_strips = {}
    if gallery and summary.item_format.has_prototypes:
        patch_strips = _build_patch_strips(summary, Gallery.from_model_path(model, provenance["fingerprint"]))

    labels = sorted({result.label for entry in summary.entries for result in entry.classes})
    label_indices = {label: index for index, label in enumerate(labels)}
    page_data = {
        "labels": [format_label(label) for label in labels],
        "statuses": [
            {"key": key, "text": display.text, "isUndecided": display.rank == UNDECIDED_RANK}
            for key, display in STATUS_DISPLAYS.items()
        ],
        "unit": summary.item_format.unit,
        "itemHeading": _format_item_heading(summary, bool(patch_strips)),
        "itemTitles": summary.item_titles,
        "hasPeaksOnly": summary.has_peaks_only,
        "missingImageNote": _MISSING_IMAGE_NOTE,
        "topPrototypes": [top_prototypes.get(label, []) for label in labels],
        "patchStrips": patch_strips,
        "minFullStrengthValue": MIN_FULL_STRENGTH_VALUE,
        "palette": PALETTE,
        "positiveColor": POSITIVE_COLOR,
        "negativeColor": NEGATIVE_COLOR,
        "colorLimit": _compute_color_limit(summary.entries),
        "entries": [_pack_entry(entry, label_indices, details.get(entry.key)) for entry in summary.entries],
    }
    return render_page(
        _TEMPLATE_PATH,
        title=f"Explanations in {run_path.name}",
        script="\n".join(_TEMPLATE_PATH.with_name(name).read_text(encoding="utf-8") for name in _SCRIPT_NAMES),
        run=page_data,
        source=format_source(
            images_path.absolute().name if images_path else run_path.name,
            Path(model).name if model else None,
            **provenance,
        ),
        terms=TERMS_BY_METHOD.get(provenance["method"], {}),
        has_prototypes=summary.item_format.has_prototypes,
        has_peaks_only=summary.has_peaks_only,
        peaks_only_note=PEAKS_ONLY_NOTE,
        image_count=len(details),
        drift_lines=drift.format_lines(),
    )


def _format_item_heading(summary: RunSummary, has_patches: bool) -> str:
    unit = summary.item_format.unit
    if summary.has_peaks_only:
        return f"Where each prototype peaks, and what it adds over the whole image, in {unit}"
    if has_patches:
        return f"Each region, the training images that it looks like, and what it adds, in {unit}"
    return f"Each region and what it adds, in {unit}"


def _build_details(
    summary: RunSummary, run_path: Path, images_path: Path, bit_depth: int | None
) -> dict[RecordKey, dict[str, Any]]:
    selected_keys = summary.select_representative_keys(MAX_IMAGE_COUNT)
    edge_length = min(math.isqrt(_MAX_TOTAL_PIXEL_COUNT // max(len(selected_keys), 1)), DISPLAY_EDGE_LENGTH)

    def build_image_details(pair: tuple[list[Record], ImageLike]) -> list[tuple[RecordKey, dict[str, Any]]]:
        records, source = pair
        min_edge_length = None if "window" in records[0] else edge_length
        image = Image.fromarray(
            read_image(source, "rgb", min_edge_length, records[0].get("bit_depth", bit_depth)).pixels
        )
        return [
            (get_record_key(row), build_row_details(row, summary.item_format, image, edge_length)) for row in records
        ]

    records = (row for row in read_rows(run_path) if "error" not in row and get_record_key(row) in selected_keys)
    pairs = pair_with_images(records, images_path)
    return dict(itertools.chain.from_iterable(map_in_threads(build_image_details, pairs, count_available_cores())))


def _build_patch_strips(summary: RunSummary, gallery: Gallery) -> dict[int, dict[str, Any]]:
    """Return the patches of the prototypes that contribute most over the whole run."""
    totals: dict[int, float] = defaultdict(float)
    for prototype, value in _iterate_items(summary.entries):
        totals[prototype] += abs(value)
    prototypes = heapq.nlargest(MAX_PATCH_STRIP_COUNT, totals, key=totals.__getitem__)
    return {prototype: build_patch_strip(gallery[prototype]) for prototype in prototypes if gallery[prototype]}


def _iterate_items(entries: list[RunEntry]) -> Iterator[tuple[int, float]]:
    return (item for entry in entries for result in entry.classes for item in result.items)


def _compute_color_limit(entries: list[RunEntry]) -> float:
    """Return the magnitude at which the page's color scale saturates."""
    magnitudes = sorted(abs(value) for _, value in _iterate_items(entries))
    if not magnitudes:
        return _MIN_COLOR_LIMIT
    return max(magnitudes[len(magnitudes) * _COLOR_LIMIT_PERCENTILE // 100], _MIN_COLOR_LIMIT)


def _pack_entry(entry: RunEntry, label_indices: dict[str, int], details: dict[str, Any] | None) -> list[object]:
    """Return the array that run_page.js unpacks. Without field names, 100,000 entries take under 10 MB."""
    classes = [[label_indices[result.label], round(result.score, 3), result.items] for result in entry.classes]
    packed = [entry.name, _STATUS_INDICES[entry.status], classes or entry.error]
    return [*packed, details] if details else packed
