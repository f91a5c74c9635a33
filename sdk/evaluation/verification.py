"""Verification that a deployed model gives the same predictions and explanations as a reference."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from sdk.core.files import PathLike
from sdk.core.progress import track_progress
from sdk.errors import InvalidArgumentError
from sdk.evaluation.agreement import (
    TOLERANCES,
    Agreement,
    Prediction,
    compare_predictions,
    generate_predictions,
    select_compared_fields,
)
from sdk.explainer import Explainer
from sdk.imaging.directories import filter_readable_images, get_relative_name, list_images
from sdk.methods.eeac.segmentation.segmenter import get_default_segmenter_directory
from sdk.methods.eeac.settings import EEAC
from sdk.models.card import Precision
from sdk.results.records import read_rows
from sdk.runtimes.selection import ENGINE_SUFFIXES

if TYPE_CHECKING:
    from sdk.methods.eeac.method import EeacMethod

_RECORD_SUFFIXES = (".jsonl", ".parquet")


@dataclass(frozen=True)
class VerificationResult:
    """The result of `verify_model`.

    Attributes:
        images: Number of images compared.
        agreement: The measured agreement, with the images in batches.
        tolerance: The precision whose tolerance was applied.
        violations: A description of each failed check.
        single_frame_agreement: The agreement with one image in each call, for which TensorRT runs other kernels.
        is_segmenter_checked: Whether EEAC's segmenter was compared with its reference outputs.
    """

    images: int
    agreement: Agreement
    tolerance: Precision
    violations: tuple[str, ...]
    single_frame_agreement: Agreement
    is_segmenter_checked: bool

    @property
    def passed(self) -> bool:
        """Whether the model matches the reference."""
        return not self.violations

    def to_dict(self) -> dict[str, object]:
        """Return the mapping that `sidelight verify --json` prints."""
        outcome = {"tolerance": self.tolerance, "faults": list(self.violations)}
        details = {"single_frames": asdict(self.single_frame_agreement), "segmenter_checked": self.is_segmenter_checked}
        return {"images": self.images, **asdict(self.agreement), **details, **outcome}

    def __str__(self) -> str:
        summary = f"On {self.images} images: {self.agreement}.\nAs single frames: {self.single_frame_agreement}."
        if self.is_segmenter_checked:
            summary += "\nThe segmenter was compared with the reference outputs of its export."
        if self.passed:
            return f"{summary}\nThey match, by the {self.tolerance} tolerance."
        return f"{summary}\nThey differ, by the {self.tolerance} tolerance: {'; '.join(self.violations)}."


def verify_model(
    explainer: Explainer,
    reference: Explainer | PathLike,
    images: PathLike,
    *,
    tolerance: Precision | None = None,
    reference_device: str | None = None,
    threads: int | None = None,
    bit_depth: int | None = None,
    segmenter: PathLike | None = None,
) -> VerificationResult:
    """Check that a deployed model gives the predictions and explanations of a reference.

    Each image is run twice: in a batch, and as a single frame.

    Args:
        explainer: The model to check.
        reference: Another explainer, a model file, or the `.jsonl` or `.parquet` records that `explain_folder` wrote
            for `images`.
        images: An image, or a directory of images. Unreadable images in a directory are logged and skipped.
        tolerance: The precision whose tolerance applies. Defaults to the lower of the two models' precisions.
        reference_device: The device for a reference model file. Defaults to the CPU, except for a TensorRT engine.
        threads: Number of CPU threads for a reference model file. Defaults to all cores.
        bit_depth: As in `Explainer.explain`. It applies to both models.
        segmenter: The directory of a segmenter to check on `explainer`'s device. For a model with no SIDE head, it
            defaults to the segmenter in the cache, if there is one.

    Returns:
        The measured agreement and any violations. A mismatch is a result, not an exception: check `passed`.

    Raises:
        InvalidArgumentError: If `tolerance` is unknown, or the records explain a target class or lack an image.
        DatasetError: If `images` has no readable image.
        ModelError: If `segmenter` contains no segmenter.
    """
    if tolerance is not None and tolerance not in TOLERANCES:
        raise InvalidArgumentError(f"`tolerance=` must be one of {', '.join(TOLERANCES)}, got {tolerance!r}.")
    explainer = explainer.with_bit_depth(bit_depth)
    if not isinstance(reference, Explainer) and Path(reference).suffix.lower() not in _RECORD_SUFFIXES:
        default_device = "auto" if Path(reference).suffix.lower() in ENGINE_SUFFIXES else "cpu"
        with Explainer(reference, reference_device or default_device, threads) as reference_explainer:
            return verify_model(explainer, reference_explainer, images, tolerance=tolerance, segmenter=segmenter)

    root = Path(images)
    paths = filter_readable_images(list_images(root)) if root.is_dir() else [root]
    if isinstance(reference, Explainer):
        if reference.card.preprocessing.bit_depth is None:
            reference = reference.with_bit_depth(explainer.card.preprocessing.bit_depth)
        expected = list(track_progress(generate_predictions(reference, paths), "Running the reference", len(paths)))
        fingerprints = {reference.card.fingerprint}
        precisions = {reference.card.precision}
    else:
        expected = _read_predictions(Path(reference), [get_relative_name(root, path) for path in paths])
        fingerprints = {prediction["fingerprint"] for prediction in expected}
        precisions = {prediction["precision"] for prediction in expected}

    # These run first, on the context that has a CUDA graph. Concurrent batches may add contexts that have none.
    single_pairs = zip((next(generate_predictions(explainer, [path])) for path in paths), expected, strict=True)
    single_agreement = compare_predictions(track_progress(single_pairs, "Comparing single frames", len(paths)))
    batch_pairs = zip(generate_predictions(explainer, paths), expected, strict=True)
    if len(paths) == 1:  # one image would not form a batch
        batch_pairs = zip(generate_predictions(explainer, paths * 2), expected * 2, strict=True)
    agreement = compare_predictions(track_progress(batch_pairs, "Comparing batches", len(paths)))

    tolerance = tolerance or max(precisions | {explainer.card.precision}, key=list(TOLERANCES).index)
    batch_violations = agreement.list_violations(TOLERANCES[tolerance])
    single_violations = single_agreement.list_violations(TOLERANCES[tolerance])
    violations = [text if text in single_violations else f"in batches, {text}" for text in batch_violations]
    violations += [f"as single frames, {text}" for text in single_violations if text not in batch_violations]
    segmenter_violations = _check_segmenter(explainer, segmenter)
    violations += segmenter_violations or []
    if fingerprints != {explainer.card.fingerprint}:
        violations.append("the reference has other weights, labels or preprocessing")
    is_segmenter_checked = segmenter_violations is not None
    return VerificationResult(
        len(paths), agreement, tolerance, tuple(violations), single_agreement, is_segmenter_checked
    )


def _check_segmenter(explainer: Explainer, directory: PathLike | None) -> list[str] | None:
    """Return the violations of the segmenter that `explainer` would run, or None if there is none to check."""
    if directory is None and (explainer.card.side or not get_default_segmenter_directory().exists()):
        return None
    method = cast("EeacMethod", explainer.resolve_method(EEAC(segmenter=directory)))
    return method.open_segmenter().list_reference_violations()


def _read_predictions(path: Path, image_names: Sequence[str]) -> list[Prediction]:
    """Return the record of each named image, reduced to the compared fields to bound the memory use."""
    predictions = {}
    for record in read_rows(path):
        if record["settings"]["target"] is not None:
            raise InvalidArgumentError(f"{path} explains a target, not the top class. Write it again with no target.")
        if "error" not in record:
            predictions[record["path"]] = select_compared_fields(record)
    for name in image_names:
        if name not in predictions:
            raise InvalidArgumentError(
                f"{path} has no prediction for {name}. Set `images=` to the directory that it was written from."
            )
    return [predictions[name] for name in image_names]
