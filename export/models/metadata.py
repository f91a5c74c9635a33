"""The metadata of a trained SIDE model. `checkpoint.py` defines how it is stored."""

from dataclasses import dataclass, field

from export.models.backbones import BackboneSpec
from export.models.recipe import Recipe
from export.models.report import TrainingReport
from export.models.thresholds import Thresholds
from export.quantization.precision import PrecisionChoice
from sdk.imaging.geometry import Preprocessing
from sdk.models.card import Hardware, Precision


@dataclass
class CheckpointMetadata:
    """The contents of a checkpoint other than arrays.

    Attributes:
        backbone: The name, input size and normalization of the backbone.
        backbone_fingerprint: The hash of the backbone's `state_dict`.
        labels: The class names, in the order of the logits.
        grid: The height and width of the feature map, in cells.
        recipe: The training settings.
        report: The training results.
        offset: The (x, y) shift from the center of a cell to the center of its receptive field, in cells.
        thresholds: The rule that gives a prediction the status "decided".
        names: User-assigned names by prototype index.
        switched_off: The indices of the prototypes that a repair disabled.
        checked: For each hardware type, the precision that export last selected on validation images.
        asked: The precision that was requested of `sidelight train`, and the requested or detected hardware.
        preprocessing: The resize, crop and bit depth of the input. It is None for versions 1 and 2.
        has_true_labels: Whether the classes of the held-out images are labels, and not a classifier's predictions.
    """

    backbone: BackboneSpec
    backbone_fingerprint: str
    labels: tuple[str, ...]
    grid: tuple[int, int]
    recipe: Recipe
    report: TrainingReport
    offset: tuple[float, float] = (0.0, 0.0)
    thresholds: Thresholds = field(default_factory=Thresholds)
    names: dict[int, str] = field(default_factory=dict)
    switched_off: tuple[int, ...] = ()
    checked: dict[Hardware, PrecisionChoice] = field(default_factory=dict)
    asked: tuple[Precision | None, Hardware | None] = (None, None)
    preprocessing: Preprocessing | None = None
    has_true_labels: bool = True

    def get_preprocessing(self) -> Preprocessing:
        """Return `preprocessing`, or that of earlier versions, which stretch the whole image to the input size."""
        return self.preprocessing or Preprocessing(self.backbone.size)
