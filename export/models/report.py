"""The results of training or conversion, as a checkpoint and report.json store them. Field names are their keys."""

from dataclasses import dataclass, field

from sdk.models.card import Precision


@dataclass(frozen=True)
class Proportion:
    """A fraction of validation images, with a 95% confidence interval that allows for groups of related images.

    Attributes:
        value: The fraction, or None if there is no image.
        lower: The lower bound of the interval.
        upper: Its upper bound.
        image_count: The number of images.
        group_count: The number of groups that they form.
    """

    value: float | None
    lower: float
    upper: float
    image_count: int
    group_count: int


@dataclass(frozen=True)
class Disagreement:
    """An image for which a converted model and its original predict different classes.

    Attributes:
        image: Its path, relative to the data set.
        original: The original classifier's top class.
        converted: The SIDE model's top class.
        label: The user's label, or None if it has none.
        is_held_out: Whether the image was excluded from distillation.
    """

    image: str
    original: str
    converted: str
    label: str | None
    is_held_out: bool


@dataclass(frozen=True)
class ConversionReport:
    """How closely a converted model follows its original.

    Attributes:
        agreement: The fraction of validation images for which both predict the same class.
        agreement_where_correct: The same among the images whose label the original predicts. None without labels.
        disagreements: Every image for which they differ, with the validation images first.
        dropped_labels: The original's classes that the converted model lacks.
    """

    agreement: Proportion
    agreement_where_correct: Proportion | None
    disagreements: tuple[Disagreement, ...]
    dropped_labels: tuple[str, ...]


@dataclass(frozen=True)
class TrainingReport:
    """The results of training. Accuracies are fractions of the validation images.

    For a converted model, the original classifier's predictions replace the true classes. `accuracy` and `recalls`
    then measure agreement with it, and not accuracy.

    Attributes:
        training_images: The number of training images.
        validation_images: The number of validation images.
        accuracy: The accuracy of the SIDE head. A multi-label prediction is correct if all of its labels are.
        dense_average: The accuracy of a dense head on average-pooled features. Its weight decay is tuned on the
            same validation images. None for a converted or multi-label model.
        dense_maximum: The same for max-pooled features.
        features: The precision of the backbone that computed the features, for training and for these accuracies.
        unreadable: The error message of each skipped image.
        backbone_choice: Which backbone and size were selected automatically, and why. Empty if the user selected them.
        accuracy_interval: `accuracy` with its interval. None for a model that release 0.2.0 or an earlier one trained.
        recalls: The recall of each class, by label. It is empty for such a model.
        conversion: The comparison with the original classifier, or None if the model was trained on labels.
        mean_average_precision: The mAP of a multi-label model, over the labels that have a validation image.
        average_precisions: Each label's average precision, or None if it has no such image. Empty for other models.
    """

    training_images: int
    validation_images: int
    accuracy: float
    dense_average: float | None
    dense_maximum: float | None
    features: Precision
    unreadable: tuple[str, ...]
    backbone_choice: str = ""
    accuracy_interval: Proportion | None = None
    recalls: dict[str, Proportion] = field(default_factory=dict)
    conversion: ConversionReport | None = None
    mean_average_precision: float | None = None
    average_precisions: dict[str, float | None] = field(default_factory=dict)
