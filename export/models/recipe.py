"""The settings of training. docs/training.md gives the reason for each default."""

from dataclasses import dataclass
from typing import Literal, get_args

from sdk.errors import InvalidArgumentError

Pooling = Literal["l2", "mxpool"]

_MAX_DEFAULT_PROTOTYPES_PER_CLASS = 4
_MAX_DEFAULT_PROTOTYPE_COUNT = 1024


@dataclass(frozen=True)
class Recipe:
    """The settings of a SIDE head and its training. The field names are keys of stored checkpoints.

    Attributes:
        seed: Determines the validation split, the initialization and the order of the images.
        prototypes: The number of prototypes per class before pruning. The default is 4, and fewer past 256 classes.
        budget: The paper's A: hard pruning keeps at most this many weights per class, on average.
        steps: The number of optimizer steps over all stages. The default is 1,000, or four epochs if that is more.
        rate: The learning rate of the expansion.
        sheet_rate: The learning rate of the scores sheet, as a multiple of `rate`.
        ocla_weight: The weight of the OCLA loss in the calibration stage.
        softmax_weight: The weight of a cross-entropy term, which ranks classes better than sigmoid losses alone.
        negative_weight: For mxpool, the weight of a penalty on contributions against the true class.
        context: For mxpool, the multiple of the image's mean cell that is added to every cell.
        centring: For mxpool, the fraction of the data set's mean cell that is subtracted from every cell.
        bias: The logit of a class that has no evidence, before calibration.
        dropout: The fraction of channels, and of cells, that each step omits.
        pooling: "l2" for rectified maps with L2 pooling, whose evidence is local, or "mxpool" for the paper's head.
        area_weight: For L2 pooling, the weight of a penalty on maps that cover much of the image.
        overlap_weight: For L2 pooling, the weight of a penalty on prototypes of a class that cover the same cells.
        occlusion_weight: For L2 pooling, the weight of the occlusion loss. With 0, no occluded images are computed.
        finetune: Whether the backbone is fine-tuned before it is frozen. With None, a backbone that was passed to
            `fit` stays as it is, and an automatic one is fine-tuned if validation shows a gain.
        mirror: Whether fine-tuning may flip images horizontally, which turns a left arrow into a right one.
        finetune_steps: The number of fine-tuning steps. The default follows from the time budget and the image count.

    Raises:
        InvalidArgumentError: A value is out of range.
    """

    seed: int = 0
    prototypes: int | None = None
    budget: int = 4
    steps: int | None = None
    rate: float = 0.015
    sheet_rate: float = 3.0
    ocla_weight: float = 1.0
    softmax_weight: float = 1.0
    negative_weight: float = 0.5
    context: float = 10.0
    centring: float = 0.85
    bias: float = -4.0
    dropout: float = 0.3
    pooling: Pooling = "l2"
    area_weight: float = 12.0
    overlap_weight: float = 0.5
    occlusion_weight: float = 2.0
    finetune: bool | None = None
    mirror: bool = False
    finetune_steps: int | None = None

    def __post_init__(self) -> None:
        for name in ("prototypes", "budget", "steps", "finetune_steps"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise InvalidArgumentError(f"`{name}=` must be at least 1, got {count}.")
        for name in ("seed", "area_weight", "overlap_weight", "occlusion_weight"):
            if not (value := getattr(self, name)) >= 0:
                raise InvalidArgumentError(f"`{name}=` must be at least 0, got {value}.")
        if not 0 <= self.dropout < 1:
            raise InvalidArgumentError(f"`dropout=` must be in [0, 1), got {self.dropout}.")
        if self.pooling not in get_args(Pooling):
            raise InvalidArgumentError(f"`pooling=` must be 'l2' or 'mxpool', got {self.pooling!r}.")

    def count_prototypes_per_class(self, class_count: int) -> int:
        """Return the number of prototypes that each class starts with."""
        affordable_count = max(_MAX_DEFAULT_PROTOTYPE_COUNT // class_count, 1)
        return self.prototypes or min(affordable_count, _MAX_DEFAULT_PROTOTYPES_PER_CLASS)
