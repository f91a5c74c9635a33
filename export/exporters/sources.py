"""One representation for everything that can be exported: SIDE models, their checkpoints, and classifiers."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from numpy.typing import NDArray

from export.exporters.classifiers import read_classifier
from export.graph.builder import GraphBuilder
from export.graph.serialization import needs_external_weights
from export.quantization.precision import CalibrationSamples, PrecisionChoice
from sdk.core.dependencies import import_optional
from sdk.models.card import Card, Hardware
from sdk.models.gallery import Patch, encode_patches

if TYPE_CHECKING:
    from export.models.side_model import CheckpointMetadata


@runtime_checkable
class SideModelLike(Protocol):
    """What export reads from a `SideModel`. That class needs PyTorch, and exporting an ONNX classifier must not."""

    graphs: dict[str, bytes]
    patches: list[Patch]
    samples: CalibrationSamples | None
    metadata: "CheckpointMetadata"

    def build_card(self) -> Card: ...

    def get_head_arrays(self) -> dict[str, NDArray]: ...

    def get_detector_arrays(self) -> dict[str, NDArray]: ...


@dataclass(frozen=True)
class ExportSource:
    """A model that is ready to be written at any precision.

    Attributes:
        card: The card, before the hardware and the precision are selected.
        graphs: Serialized graphs that take `image`, under "fp32" and each "<precision>-<hardware>" converted so far.
            For a SIDE model they end at the backbone's features, and export adds conversions to the model's own dict.
        companion_arrays: The contents of the companion.
        head_arrays: The folded state dict of a SIDE head, or None for a plain classifier.
        detector_arrays: The state dict of its novelty detector, if it has one.
        samples: Images to calibrate and check a precision on.
        precision_choices: The last checked choice for each type of hardware. It is shared with a SIDE model too.
        supports_batches: Whether the graphs are correct for more than one image at a time.
        inconvertible_graph: In place of `graphs`, a graph that must keep the card's precision, because it is quantized
            already or is too large to convert.
    """

    card: Card
    graphs: dict[str, bytes]
    companion_arrays: dict[str, NDArray]
    head_arrays: dict[str, NDArray] | None = None
    detector_arrays: dict[str, NDArray] | None = None
    samples: CalibrationSamples | None = None
    precision_choices: dict[Hardware, PrecisionChoice] = field(default_factory=dict)
    supports_batches: bool = True
    inconvertible_graph: GraphBuilder | None = None

    def with_samples(self, samples: CalibrationSamples) -> "ExportSource":
        """Return a copy that uses `samples`, without the conversions and choices that other images gave."""
        return replace(self, samples=samples, graphs={"fp32": self.graphs["fp32"]}, precision_choices={})


def load_export_source(model: object) -> ExportSource:
    """Convert the `model` argument of `to_onnx` to an `ExportSource`."""
    if isinstance(model, str | Path) and Path(model).suffix == ".safetensors":
        model = import_optional("export.models.side_model", "train").load(model)
    if isinstance(model, SideModelLike):
        return ExportSource(
            card=model.build_card(),
            graphs=model.graphs,
            companion_arrays=encode_patches(model.patches),
            head_arrays=model.get_head_arrays(),
            detector_arrays=model.get_detector_arrays(),
            samples=model.samples,
            precision_choices=model.metadata.checked,
        )
    classifier = read_classifier(model)
    source = ExportSource(
        classifier.card, {}, classifier.companion_arrays, supports_batches=classifier.supports_batches
    )
    if classifier.card.precision != "fp32" or needs_external_weights(classifier.builder):
        return replace(source, inconvertible_graph=classifier.builder)
    return replace(source, graphs={"fp32": classifier.builder.to_proto().SerializeToString()})
