"""Writing a model file: one ONNX graph with its card, and the companion beside it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import get_args

import onnx

from export.exporters.side_head.outputs import add_side_head
from export.exporters.sources import ExportSource, load_export_source
from export.graph.batching import loop_over_batch
from export.graph.builder import GraphBuilder
from export.graph.card_output import add_card, replace_card
from export.graph.reference_outputs import add_reference_outputs
from export.graph.serialization import SerializedGraph, serialize_graph
from export.quantization.portability import convert_saturating_weights, has_integer_operators
from export.quantization.precision import CalibrationSamples, PrecisionChoice, convert_precision, select_precision
from sdk.core.files import PathLike, write_files
from sdk.errors import InvalidArgumentError, OutputError
from sdk.models.card import Card, Hardware, Precision
from sdk.models.classifier import Classifier
from sdk.models.companion import encode_companion, get_companion_path
from sdk.runtimes.base import CPU_ONLY_MARKER
from sdk.runtimes.selection import detect_hardware

logger = logging.getLogger("sidelight")


def to_onnx(
    model: object,
    path: PathLike,
    *,
    precision: Precision | None = None,
    hardware: Hardware | None = None,
    calibration: PathLike | None = None,
) -> Card:
    """Write a model file and its companion. If writing fails, existing files are left intact.

    Args:
        model: A `SideModel`, the path of its checkpoint, an `sdk.Classifier`, or anything that `sdk.Classifier`
            accepts as its model.
        path: The output path, which ends in `.onnx`. The companion is written beside it.
        precision: "fp32", "fp16" or "int8". The default is the fastest that passes a check on held-out images: those
            of training, or a part of `calibration`. With no images, it is the precision checked before, or fp32.
        hardware: "cpu" or "gpu": where the model will run. The default is this machine's hardware.
        calibration: A directory of representative images, to calibrate and check a precision on.

    Returns:
        The card of the written model.

    Raises:
        InvalidArgumentError: An argument is invalid, or int8 is requested with no images to calibrate on.
        OutputError: `path` is the file that `model` is read from.
        DatasetError: `calibration` has too few readable images.
        ModelError: `model` cannot be loaded or exported.
    """
    card, files = serialize_model_files(model, Path(path), precision, hardware, calibration)
    write_files(files)
    return card


def serialize_model_files(
    model: object, path: Path, precision: Precision | None, hardware: Hardware | None, calibration: PathLike | None
) -> tuple[Card, dict[Path, bytes]]:
    """Return the card, and the contents by path of the files that `to_onnx` writes for the same arguments."""
    _check_arguments(model, path, precision, hardware)
    source = load_export_source(model)
    card = replace(source.card, hardware=hardware or detect_hardware())
    companion = {get_companion_path(path): encode_companion(source.companion_arrays, card.fingerprint)}
    if source.inconvertible_graph is not None:
        return card, _serialize_inconvertible(source, source.inconvertible_graph, card, path, precision) | companion
    if calibration:
        source = source.with_samples(CalibrationSamples.from_directory(Path(calibration), source.card.labels))
    if precision is None and card.hardware == "gpu" and not source.supports_batches:
        logger.info("Using fp32, because TensorRT's compiler can fail on a loop over the batch in fp16.")
        precision = "fp32"
    serializer = _ModelSerializer(source, card)
    choice = _resolve_precision(source, serializer, precision)
    logger.info("Chose %s for the %s: %s.", choice.precision, card.hardware.upper(), choice.reason)
    card = replace(card, precision=choice.precision, accuracy=choice.accuracy)
    graph = SerializedGraph(serializer.serialize(choice.precision, choice.accuracy), b"", "")
    return card, _add_engine_reference(graph, card).get_files(path) | companion


class _ModelSerializer:
    """Assembles the complete graph at most once for each precision. Afterwards only its card changes."""

    def __init__(self, source: ExportSource, card: Card) -> None:
        self.card = card
        self._source = source
        self._models: dict[Precision, onnx.ModelProto] = {}

    def serialize(self, precision: Precision, accuracy: float | None = None) -> bytes:
        if precision not in self._models:
            self._models[precision] = self._assemble_model(precision)
        model = self._models[precision]
        replace_card(model, replace(self.card, precision=precision, accuracy=accuracy))
        return model.SerializeToString()

    def _assemble_model(self, precision: Precision) -> onnx.ModelProto:
        is_cpu_only = precision == "int8" and self.card.hardware == "cpu"
        builder = GraphBuilder(self._load_network(precision))
        if self._source.head_arrays and self.card.side:
            add_side_head(builder, self.card.side, self._source.head_arrays, self._source.detector_arrays, is_cpu_only)
        _finalize_graph(builder, replace(self.card, precision=precision), self._source.supports_batches)
        return builder.to_proto()

    def _load_network(self, precision: Precision) -> onnx.ModelProto:
        """Return the source's graph at `precision`. A new conversion is stored in the source, for its checkpoint."""
        graphs = self._source.graphs
        key = "fp32" if precision == "fp32" else f"{precision}-{self.card.hardware}"
        if key in graphs:
            return onnx.load_from_string(graphs[key])
        images = self._source.samples.calibration if self._source.samples else None
        network = convert_precision(
            onnx.load_from_string(graphs["fp32"]), precision, self.card.hardware, self.card.preprocessing, images
        )
        graphs[key] = network.SerializeToString()
        return network


def _finalize_graph(builder: GraphBuilder, card: Card, supports_batches: bool) -> None:
    """Make a graph correct on any CPU and at any batch size, and add its card."""
    if card.precision == "int8" and card.hardware == "cpu":
        builder.set_doc_string(CPU_ONLY_MARKER)
        if convert_saturating_weights(builder):
            logger.info(
                "The 8-bit weights are stored as uint8, which is exact on every CPU. Exporting the fp32 model with "
                "`calibration=` gives 7-bit weights, which are faster."
            )
    if not supports_batches:
        logger.info("The graph is correct only for one image at a time, so the model file loops over each batch.")
        loop_over_batch(builder)
    add_card(builder, card, is_batched=True)


def _serialize_inconvertible(
    source: ExportSource, builder: GraphBuilder, card: Card, path: Path, precision: Precision | None
) -> dict[Path, bytes]:
    """Return the contents by path of the model file, and of its external weights if it needs them."""
    reason = "the source is quantized already" if card.precision == "int8" else "a graph over 2 GB is not converted"
    if precision not in (None, card.precision):
        raise InvalidArgumentError(
            f'`precision="{precision}"` is not available, because {reason}. Omit it, to keep {card.precision}.'
        )
    if card.hardware == "gpu" and has_integer_operators(builder):
        raise InvalidArgumentError(
            'The source is quantized with integer operators that run only on a CPU. Pass `hardware="cpu"`, or export '
            "the model that it was quantized from."
        )
    logger.info("Chose %s for the %s: %s.", card.precision, card.hardware.upper(), reason)
    _finalize_graph(builder, card, source.supports_batches)
    graph = serialize_graph(builder, f"{path.stem}-{card.fingerprint}.weights")
    return _add_engine_reference(graph, card).get_files(path)


def _add_engine_reference(graph: SerializedGraph, card: Card) -> SerializedGraph:
    """Add the outputs that an engine is checked against, unless no engine can be built from the graph."""
    if card.precision == "int8" and card.hardware == "cpu":
        return graph
    return add_reference_outputs(graph, card.precision)


def _check_arguments(model: object, path: Path, precision: Precision | None, hardware: Hardware | None) -> None:
    if path.suffix != ".onnx":
        raise InvalidArgumentError(f"The output path must end in .onnx, got {path}.")
    if precision not in (None, *get_args(Precision)):
        raise InvalidArgumentError(f"`precision=` must be 'fp32', 'fp16' or 'int8', got {precision!r}.")
    if hardware not in (None, *get_args(Hardware)):
        raise InvalidArgumentError(f"`hardware=` must be 'cpu' or 'gpu', got {hardware!r}.")
    origin = model.model if isinstance(model, Classifier) else model
    if isinstance(origin, str | Path) and Path(origin).resolve() == path.resolve():
        raise OutputError(f"The export would overwrite its source, {origin}. Choose another output path.")


def _resolve_precision(
    source: ExportSource, serializer: _ModelSerializer, requested: Precision | None
) -> PrecisionChoice:
    hardware = serializer.card.hardware
    if source.samples:
        choice = select_precision(serializer.serialize, serializer.card, requested, source.samples)
        if not requested:
            source.precision_choices[hardware] = choice
        return choice
    if requested:
        return PrecisionChoice(requested, None, "it was asked for; with no `calibration=` directory it is not checked")
    if hardware in source.precision_choices:
        return source.precision_choices[hardware]
    return PrecisionChoice("fp32", None, "a faster precision needs images to be checked on: add `calibration=`")
