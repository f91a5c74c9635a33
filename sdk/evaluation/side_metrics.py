"""SIDE's metrics: accuracy, Global Size, Local Size and OCLA (One Correct Label Activation)."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from sdk.errors import DatasetError
from sdk.evaluation.average_precision import compute_mean_average_precision
from sdk.methods.side.explanation import SideExplanation
from sdk.models.card import SideCard


@dataclass(frozen=True)
class SideMetrics:
    """The metrics of a SIDE model on labelled images.

    For a multi-label model, an image is correct if its activated labels are exactly its true ones.

    Attributes:
        images: Number of images evaluated.
        accuracy: Fraction of images whose top class is the true one.
        global_size: Number of prototypes that any class uses.
        local_size: Mean number of prototypes in an explanation.
        ocla: Fraction of images on which the true class, and no other, is activated.
        decided: Fraction of images whose status is "decided".
        precision: Fraction of the decided images whose activated class is the true one. None if none is decided.
        negative_share: Fraction of the contributions to the predicted class that are negative.
        mean_average_precision: The mAP of a multi-label model, over the labels that occur. Otherwise None.
    """

    images: int
    accuracy: float
    global_size: int
    local_size: float
    ocla: float
    decided: float
    precision: float | None
    negative_share: float
    mean_average_precision: float | None = None

    def to_dict(self) -> dict[str, float | None]:
        """Return the mapping that `sidelight evaluate --json` prints."""
        return asdict(self)


def compute_side_metrics(
    head: SideCard, samples: Iterable[tuple[SideExplanation, str | Sequence[str]]], labels: Sequence[str] = ()
) -> SideMetrics:
    """Compute SIDE's metrics.

    Args:
        head: The SIDE section of the model's card.
        samples: Each image's explanation, and its true label or labels.
        labels: The model's labels, which a multi-label model needs.

    Raises:
        DatasetError: If `samples` is empty.
    """
    counts: Counter[str] = Counter()
    logits = []
    label_rows = []
    for explanation, truth in samples:
        true_labels = {truth} if isinstance(truth, str) else set(truth)
        contributions = [item.contribution for item in explanation.evidence if item.label == explanation.label]
        is_only_true_class = set(explanation.activated) == true_labels
        if head.label_thresholds is None:
            is_correct = explanation.label in true_labels
        else:
            is_correct = is_only_true_class
            logits.append(explanation.logits)
            label_rows.append([label in true_labels for label in labels])
        is_decided = explanation.status == "decided"
        counts.update(
            images=1,
            correct=int(is_correct),
            prototypes=len({item.prototype for item in explanation.evidence}),
            ocla=int(is_only_true_class),
            decided=int(is_decided),
            decided_correct=int(is_decided and is_only_true_class),
            contributions=len(contributions),
            negative_contributions=sum(contribution < 0 for contribution in contributions),
        )
    image_count = counts["images"]
    if not image_count:
        raise DatasetError("There is no readable image to evaluate.")
    return SideMetrics(
        images=image_count,
        accuracy=counts["correct"] / image_count,
        global_size=len({prototype for class_weights in head.sheet for prototype, _ in class_weights}),
        local_size=counts["prototypes"] / image_count,
        ocla=counts["ocla"] / image_count,
        decided=counts["decided"] / image_count,
        precision=counts["decided_correct"] / counts["decided"] if counts["decided"] else None,
        negative_share=counts["negative_contributions"] / max(counts["contributions"], 1),
        mean_average_precision=compute_mean_average_precision(np.array(logits), np.array(label_rows))
        if logits
        else None,
    )
