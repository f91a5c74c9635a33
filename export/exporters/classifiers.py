"""Any classifier as a graph from `image` to `logits`, with its card, its last layer and its class activation map."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from export.exporters.modules import trace_classifier
from export.exporters.onnx_files import read_onnx_classifier
from export.exporters.pretrained import load_pretrained_classifier
from export.graph.builder import GraphBuilder, set_tensor_type
from export.graph.class_map import add_class_map
from export.graph.external import LOGITS_NAME, add_inverse_activation, find_last_layer, is_close, strip_activation
from export.graph.hashing import serialize_and_hash
from export.graph.image_input import IMAGE_NAME
from export.graph.serialization import SerializedGraph
from export.quantization.portability import has_dynamic_quantization, is_quantized
from sdk.errors import ModelError, summarize_error
from sdk.models.card import Card
from sdk.models.classifier import Classifier, generate_probe_images


@dataclass(frozen=True)
class ClassifierGraph:
    """A classifier with the model file's input and outputs, except for the card.

    Attributes:
        card: The card. Its precision is "int8" if the source is quantized, and otherwise "fp32".
        builder: The graph.
        companion_arrays: The last linear layer, or nothing if the graph does not end in one.
        supports_batches: Whether the graph gives each image of a batch the result that it gives that image alone.
    """

    card: Card
    builder: GraphBuilder
    companion_arrays: dict[str, NDArray]
    supports_batches: bool


def read_classifier(source: object) -> ClassifierGraph:
    """Convert a `Classifier`, or anything that `Classifier` accepts as its model, to a graph.

    Raises:
        ModelError: The model cannot be loaded or exported, or is not an image classifier.
        InvalidArgumentError: A field of the `Classifier` contradicts the model.
    """
    classifier, builder = _load_graph(source if isinstance(source, Classifier) else Classifier(source))
    if activation := strip_activation(builder):
        classifier = replace(classifier, output=classifier.output or activation, probabilities=False)
    last_layer = find_last_layer(builder)

    serialized_graph, graph_hash = serialize_and_hash(builder)
    preprocessing, _ = classifier.get_preprocessing()
    probe_outputs, supports_batches = _run_probe_images(serialized_graph, preprocessing.size)
    del serialized_graph  # It is as large as the weights.
    card, returns_probabilities = classifier.build_card(probe_outputs, graph_hash)

    output_count = probe_outputs.shape[1]
    outputs = builder.add_node("Reshape", builder.graph.outputs[0], builder.add_indices(-1, output_count))
    if returns_probabilities:
        outputs = add_inverse_activation(builder, outputs, card.output)
    logits = builder.add_node("Identity", outputs, output_name=builder.reserve_name(LOGITS_NAME))
    builder.set_outputs(set_tensor_type(logits, np.float32, ("batch", output_count)))
    companion_arrays = {}
    if last_layer:
        add_class_map(builder, last_layer)
        companion_arrays = {"last_layer.weight": last_layer.weight, "last_layer.bias": last_layer.bias}
    return ClassifierGraph(
        card=replace(card, precision="int8" if is_quantized(builder) else "fp32"),
        builder=builder,
        companion_arrays=companion_arrays,
        supports_batches=supports_batches and not has_dynamic_quantization(builder),
    )


def _load_graph(classifier: Classifier) -> tuple[Classifier, GraphBuilder]:
    """Return the classifier with the metadata that its model states, and its graph with the `image` input."""
    if not isinstance(classifier.model, str | os.PathLike):
        return trace_classifier(classifier)
    if Path(classifier.model).suffix.lower() == ".onnx":
        return read_onnx_classifier(classifier)
    return trace_classifier(load_pretrained_classifier(classifier))


def _run_probe_images(graph: SerializedGraph, size: tuple[int, int]) -> tuple[NDArray, bool]:
    """Return the outputs on each probe image alone, and whether they are the same in a batch."""
    session = graph.create_session()
    images = generate_probe_images(size)
    try:
        single_outputs = np.stack([np.squeeze(session.run(None, {IMAGE_NAME: image[None]})[0]) for image in images])
    except Exception as error:
        raise ModelError(f"The classifier cannot take RGB images of {size} ({summarize_error(error)}).") from error
    supports_batches = False
    with suppress(Exception):  # A graph with a fixed shape inside fails on a batch.
        supports_batches = is_close(session.run(None, {IMAGE_NAME: images})[0], single_outputs)
    return single_outputs[:, None] if single_outputs.ndim == 1 else single_outputs, supports_batches
