"""Explaining every image in a directory. An unreadable file becomes an error record, and the job continues."""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdk.core.concurrency import map_in_threads
from sdk.core.files import PathLike, write_files
from sdk.core.hashing import compute_crc32
from sdk.core.progress import track_progress
from sdk.errors import DatasetError, ImageError
from sdk.explainer import Explainer, MethodSpec, Target
from sdk.imaging.decoding import Frame, read_image
from sdk.imaging.detections import Detection
from sdk.imaging.directories import describe_skipped_files, get_relative_name, list_images, resolve_relative_name
from sdk.jobs.base import StoredWindows, format_stored_error
from sdk.jobs.boxes import (
    BoxesSpec,
    BoxSource,
    build_box_records,
    describe_box_conflict,
    describe_box_source,
    explain_detections,
    list_explained_boxes,
    open_box_source,
)
from sdk.jobs.output import run_job
from sdk.results.paths import check_run_output, get_figure_path
from sdk.results.records import Record, RecordKey, get_record_key

ProduceRecords = Callable[[Iterable[str], Path | None], Iterator[Record]]
"""Takes image names and an optional directory for their figures, and yields their records in the same order."""
_BOX_DECODER_THREAD_COUNT = 2  # boxes need the full resolution, so few images are held in memory


def explain_folder(
    explainer: Explainer,
    folder: PathLike,
    output: PathLike,
    method: MethodSpec = None,
    *,
    target: Target = None,
    boxes: BoxesSpec = None,
    bit_depth: int | None = None,
    gallery: bool = True,
    overwrite: bool = False,
) -> Counter[str]:
    """Explain every image in a directory tree, skipping those that already have a record in `output`.

    Args:
        explainer: The explainer to use.
        folder: A directory, which is searched recursively, or one image.
        output: A `.jsonl` or `.parquet` file with one record for each image, an `.html` report, or a directory for
            one figure for each image.
        method: The explanation method, as in `Explainer.explain`.
        target: The label or index of the class to explain. Defaults to each image's top class.
        boxes: Explain a detector's boxes instead of whole images: a COCO `.json` file, a MOT CSV file, or a function
            that takes uint8 [height, width, 3] RGB pixels and returns any `boxes` of `Explainer.explain_regions`.
            The function is called on one thread, in order. Each box gets a record, and each image one figure.
        bit_depth: As in `Explainer.explain`.
        gallery: Whether figures and reports show training patches. If false, they contain no training image.
        overwrite: Replace an `output` that this run cannot resume, instead of raising `OutputError`.

    Returns:
        The number of images or boxes that were "explained", "failed" and "done before", and of the files that were
        "skipped" because they have no supported image format. An image that cannot be read gets a record with an
        `error` field, and is retried by the next run.

    Raises:
        DatasetError: `folder` contains no images, or the file of `boxes` is invalid.
        OutputError: `output` contains results of other images, settings or models, or another process is writing to it.
    """
    source = Path(folder)
    output_path = Path(output)
    check_run_output(source, output_path)
    job = create_directory_job(explainer.with_bit_depth(bit_depth), source, method, target, boxes, gallery)
    counts = run_job(job, output_path, overwrite, model_path=explainer.model_path, gallery=gallery)
    return counts + Counter(skipped=job.skipped_count)


@dataclass(frozen=True)
class DirectoryJob:
    """A `Job` over image files.

    Attributes:
        source: A directory, or one image.
        image_names: Paths of the images, relative to `source`.
        provenance: The fields that all records share.
        produce_records: Explains the images, in this process or on a cluster.
        box_source: The source of the boxes that `produce_records` explains, or None for whole images.
        bit_depth: The bit depth at which it reads an image that states none.
        skipped_count: The number of files in `source` that have no supported image format.
    """

    source: Path
    image_names: list[str]
    provenance: Record
    produce_records: ProduceRecords
    box_source: BoxSource | None = None
    bit_depth: int | None = None
    skipped_count: int = 0

    def describe_conflict(self, record: Record) -> str | None:
        """Report a conflict if the record's image has changed, or the record has other boxes or another bit depth."""
        if "frame" in record:
            return None
        if conflict := describe_box_conflict(self.box_source, record):
            return conflict
        if self.bit_depth and record.get("bit_depth", self.bit_depth) != self.bit_depth:
            return f"another `bit_depth=` ({record['bit_depth']}, not {self.bit_depth})"
        if "crc32" not in record or record.get("box_index"):  # the first box of an image stands for the others
            return None
        image_path = resolve_relative_name(self.source, record["path"])
        if image_path.is_file() and record["crc32"] != compute_crc32(image_path):
            return f"another image than today's {image_path}"
        return None

    def describe_source_conflict(self, windows: StoredWindows) -> str | None:
        """Report a conflict if the directory has none of the explained images, or the detector finds other boxes."""
        explained_names = {key for key in windows if isinstance(key, str)}
        explained_names.update(key[0] for key in windows if isinstance(key, tuple) and key[1] is None)
        if self.source.is_dir() and explained_names and self._image_name_set.isdisjoint(explained_names):
            return f"another input directory ({self.source} has none of their {len(explained_names)} images)"
        if self.box_source is None:
            return None
        box_windows = [
            (key[0], key[2], window)
            for key, window in windows.items()
            if window and isinstance(key, tuple) and len(key) == 3 and key[1] is None and key[0] in self._image_name_set
        ]
        return self.box_source.describe_detector_conflict(self._iterate_images(), box_windows)

    def list_figure_paths(self, figure_directory: Path, completed_keys: Container[RecordKey]) -> Iterable[Path]:
        """Return the figure path of each image that is not in `completed_keys`."""
        pending_names = self._list_pending_names(completed_keys)
        return (get_figure_path(figure_directory, {"path": name}) for name in pending_names)

    def should_retry(self, record: Record) -> bool:
        """Return whether the error record is for one of this job's images."""
        return "frame" not in record and record["path"] in self._image_name_set

    def iterate_records(
        self, completed_keys: Container[RecordKey] = (), figure_directory: Path | None = None
    ) -> Iterator[Record]:
        """Yield a record for each image or box that is not in `completed_keys`."""
        pending_names = self._list_pending_names(completed_keys)
        if not pending_names:
            return
        records = self.produce_records(pending_names, figure_directory)
        if self.box_source is None:
            yield from track_progress(records, "Explaining", len(pending_names))
        else:
            records = (record for record in records if get_record_key(record) not in completed_keys)
            yield from track_progress(records, "Explaining", None, "box")

    def _iterate_images(self) -> Iterator[tuple[str, NDArray[np.uint8]]]:
        for name in self.image_names:
            with suppress(ImageError):  # the run reports it
                yield name, read_image(resolve_relative_name(self.source, name), bit_depth=self.bit_depth).pixels

    def _list_pending_names(self, completed_keys: Container[RecordKey]) -> list[str]:
        if self.box_source is None:
            return [name for name in self.image_names if name not in completed_keys]
        if self.box_source.detector:  # only the function knows an image's boxes, and a tracker needs every image
            return self.image_names
        box_counts = {name: len(self.box_source.get_stored_detections(name)) for name in self.image_names}
        return [
            name
            for name, box_count in box_counts.items()
            if any((name, None, box_index) not in completed_keys for box_index in range(box_count))
        ]

    @functools.cached_property
    def _image_name_set(self) -> set[str]:
        return set(self.image_names)


class _DecodedImage(NamedTuple):
    """An image and the fields that locate its records, or its error record and None."""

    fields: Record
    frame: Frame | None


class RecordProducer:
    """A `ProduceRecords` function that explains the images in this process.

    Attributes:
        provenance: The fields that all of its records share.
    """

    def __init__(
        self,
        explainer: Explainer,
        source: Path,
        method: MethodSpec,
        target: Target,
        box_source: BoxSource | None = None,
        gallery: bool = True,
    ) -> None:
        self.provenance = explainer.get_provenance(method, target)
        self._explainer = explainer
        self._source = source
        self._method = method
        self._target = target
        self._box_source = box_source
        self._gallery = gallery

    def __call__(self, image_names: Iterable[str], figure_directory: Path | None) -> Iterator[Record]:
        if self._box_source:
            return self._produce_box_records(image_names, figure_directory, self._box_source)
        return self._produce_image_records(image_names, figure_directory)

    def _produce_image_records(self, image_names: Iterable[str], figure_directory: Path | None) -> Iterator[Record]:
        # explain_many reads ahead of its results, so it needs its own iterator.
        files, queued_files = itertools.tee((name, resolve_relative_name(self._source, name)) for name in image_names)
        paths = (path for _, path in queued_files)
        results = self._explainer.explain_many(paths, self._method, target=self._target, errors="yield")
        for result, (name, path) in zip(results, files, strict=True):
            if isinstance(result, ImageError):
                yield self._build_error_record(name, path, result)
                continue
            try:
                checksum = compute_crc32(path)
            except OSError as error:  # a camera may delete a file as soon as it has been read
                yield self._build_error_record(name, path, error)
                continue
            record = {"path": name, "crc32": checksum} | result.to_dict()
            if figure_directory:
                write_files({get_figure_path(figure_directory, record): result.encode(".png", gallery=self._gallery)})
            yield record

    def _produce_box_records(
        self, image_names: Iterable[str], figure_directory: Path | None, box_source: BoxSource
    ) -> Iterator[Record]:
        def detect(image: _DecodedImage) -> tuple[_DecodedImage, list[Detection]]:
            frame = image.frame
            return image, box_source.find_detections(image.fields["path"], lambda: frame.pixels) if frame else []

        def explain(item: tuple[_DecodedImage, list[Detection]]) -> list[Record]:
            (fields, frame), detections = item
            if frame is None:
                return [fields]
            results = explain_detections(self._explainer, frame, detections, self._method, self._target)
            if figure_directory and results:
                from sdk.reports.box_overlay import encode_annotated_frame  # deferred: only figures need drawing code

                figure = encode_annotated_frame(list_explained_boxes(results), frame.pixels)
                write_files({get_figure_path(figure_directory, fields): figure})
            return build_box_records(fields, self.provenance, results)

        images = map_in_threads(self._decode_image, image_names, _BOX_DECODER_THREAD_COUNT)
        worker_count = self._explainer.resolve_method(self._method).worker_count
        return itertools.chain.from_iterable(map_in_threads(explain, map(detect, images), worker_count))

    def _decode_image(self, name: str) -> _DecodedImage:
        path = resolve_relative_name(self._source, name)
        try:
            frame = read_image(path, bit_depth=self._explainer.card.preprocessing.bit_depth)
            fields = {"path": name, "crc32": compute_crc32(path)} | describe_box_source(self._box_source)
        except (ImageError, OSError) as error:
            return _DecodedImage(self._build_error_record(name, path, error), None)
        return _DecodedImage(fields, frame)

    def _build_error_record(self, name: str, path: Path, error: Exception) -> Record:
        fields = {"path": name} | describe_box_source(self._box_source)
        return fields | self.provenance | {"error": format_stored_error(error, path, name)}


def create_directory_job(
    explainer: Explainer,
    source: Path,
    method: MethodSpec,
    target: Target,
    boxes: BoxesSpec = None,
    gallery: bool = True,
) -> DirectoryJob:
    """Create a job that explains the images of `source` in this process."""
    image_names, skipped_count = scan_source(source)
    box_source = open_box_source(boxes, image_names)
    producer = RecordProducer(explainer, source, method, target, box_source, gallery)
    bit_depth = explainer.card.preprocessing.bit_depth
    return DirectoryJob(source, image_names, producer.provenance, producer, box_source, bit_depth, skipped_count)


def scan_source(source: Path) -> tuple[list[str], int]:
    """Return the relative paths of the images in a directory, and the number of its other files.

    If `source` is a file, its name is the only path.

    Raises:
        DatasetError: The directory contains no images.
    """
    skipped_counts: Counter[str] = Counter()
    paths = [source] if source.is_file() else list_images(source, skipped_counts)
    names = [get_relative_name(source, path) for path in paths]
    if skipped_counts:
        logging.getLogger("sidelight").warning("%s", describe_skipped_files(skipped_counts))
    if not names:
        raise DatasetError(f"There are no images in {source}. Explain videos one at a time.")
    return names, skipped_counts.total()
