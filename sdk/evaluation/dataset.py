"""Evaluation of a model on a set of images, with the metrics of the explanation method's paper."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from sdk.core.files import PathLike
from sdk.core.progress import track_progress
from sdk.errors import DatasetError, ImageError, InvalidArgumentError
from sdk.evaluation.eeac_metrics import EeacMetrics, compute_eeac_metrics
from sdk.evaluation.side_metrics import SideMetrics, compute_side_metrics
from sdk.explainer import Explainer, MethodSpec
from sdk.imaging.labeled_files import list_evaluation_images, read_evaluation_files
from sdk.methods.eeac.settings import EEAC

logger = logging.getLogger("sidelight")


@overload
def evaluate_model(
    explainer: Explainer, data: PathLike, method: Literal["side"], *, bit_depth: int | None = ...
) -> SideMetrics: ...
@overload
def evaluate_model(
    explainer: Explainer, data: PathLike, method: Literal["eeac"] | EEAC, *, bit_depth: int | None = ...
) -> EeacMetrics: ...
@overload
def evaluate_model(
    explainer: Explainer, data: PathLike, method: MethodSpec = None, *, bit_depth: int | None = ...
) -> SideMetrics | EeacMetrics: ...
def evaluate_model(
    explainer: Explainer, data: PathLike, method: MethodSpec = None, *, bit_depth: int | None = None
) -> SideMetrics | EeacMetrics:
    """Explain every image of a data set and compute the method's metrics. Unreadable images are logged and skipped.

    Args:
        explainer: The model to evaluate.
        data: A CSV or TSV manifest, or a directory: for SIDE, one with a subdirectory per class; for EEAC, any. If it
            has `test`, `val` or `train` splits, the first of these that exists is used.
        method: As in `Explainer.explain`.
        bit_depth: As in `Explainer.explain`.

    Returns:
        `SideMetrics` for SIDE, and `EeacMetrics` for EEAC.

    Raises:
        DatasetError: If `data` is invalid or has no readable image or, for SIDE, has a label that the model lacks.
    """
    explainer = explainer.with_bit_depth(bit_depth)
    resolved_method = explainer.resolve_method(method)
    if resolved_method.name == "side":
        return _evaluate_side(explainer, Path(data))
    if isinstance(resolved_method.settings, EEAC):
        return _evaluate_eeac(explainer, Path(data), resolved_method.settings)
    raise InvalidArgumentError(f"No metrics are defined for `method={resolved_method.name!r}`.")


def _evaluate_side(explainer: Explainer, source: Path) -> SideMetrics:
    dataset = read_evaluation_files(source, explainer.card.labels)
    side = explainer.card.side
    assert side is not None
    if dataset.is_multi_label and side.label_thresholds is None:
        raise DatasetError(f"This model predicts exactly one label for each image, and {source} is multi-label.")
    true_labels = {file.path: file.labels for file in dataset.files}
    explained = _explain_readable_images(explainer, list(true_labels), "side")
    samples = ((explanation, true_labels[path]) for explanation, path in explained)
    return compute_side_metrics(side, samples, explainer.card.labels)


def _evaluate_eeac(explainer: Explainer, source: Path, settings: EEAC) -> EeacMetrics:
    samples = (
        (explanation, explainer.game(path, settings, masks=explanation.concepts))
        for explanation, path in _explain_readable_images(explainer, list_evaluation_images(source), settings)
    )
    return compute_eeac_metrics(samples, settings.seed)


def _explain_readable_images(
    explainer: Explainer, paths: Sequence[Path], method: MethodSpec
) -> Iterator[tuple[Any, Path]]:
    """Yield each readable image's explanation, of the type that `method` produces, and its path."""
    results = explainer.explain_many(paths, method, errors="yield")
    for result, path in zip(track_progress(results, "Evaluating", len(paths)), paths, strict=True):
        if isinstance(result, ImageError):
            logger.warning("Skipped: %s", result)
        else:
            yield result, path
