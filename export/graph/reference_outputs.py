"""Computing the reference outputs that `sdk.runtimes.reference` checks an engine against."""

from collections.abc import Sequence

import numpy as np
import onnx
from numpy.typing import NDArray

from export.graph.image_input import IMAGE_NAME
from export.graph.serialization import SerializedGraph
from sdk.models.card import Precision
from sdk.runtimes.onnxruntime.session import Session, get_input_shapes, get_output_names
from sdk.runtimes.reference import (
    Reference,
    ReferenceOutput,
    compute_errors,
    compute_variation,
    encode_reference,
    generate_feeds,
)

_METADATA_KEY = "sidelight_reference"
# These are continuous functions of the input. The others depend on a maximum or a threshold, which rounding may change.
_CONTINUOUS_OUTPUT_NAMES = ("logits", "prototypes", "maps", "peaks", "features", "embedding", "masks")
_SAMPLE_COUNT = 64  # of each kind: evenly spaced elements, and those that vary most
_SIGNIFICANT_DIGIT_COUNT = 7
_MIN_RELATIVE_VARIATION = 1e-3  # An output that varies less, relative to its magnitude, would measure only rounding.
_MIN_TOLERANCES: dict[Precision, float] = {"fp32": 0.01, "fp16": 0.1, "int8": 0.25}
# Changing the input by one gray level changes the rounding of every layer, as another runtime's kernels do.
_PERTURBATION_ERROR_FACTOR = 2


def add_reference_outputs(
    graph: SerializedGraph,
    precision: Precision,
    input_name: str = IMAGE_NAME,
    input_count: int = 4,
    candidate_count: int = 16,
) -> SerializedGraph:
    """Run a graph on generated inputs, and return it with a sample of its outputs in `metadata_props`.

    Args:
        graph: The finished graph.
        precision: Its precision, which sets the tolerance.
        input_name: The input to vary.
        input_count: The number of its values, at least 2.
        candidate_count: The number of generated values from which those with the most distinct outputs are selected.
            A SIDE head barely responds to most generated images.
    """
    session = graph.create_session()
    feeds = [generate_feeds(get_input_shapes(session), input_name, [seed]) for seed in range(candidate_count)]
    outputs = _compute_outputs(session, feeds)
    first_output = next(iter(outputs.values()))
    distances = np.linalg.norm(first_output - np.median(first_output, 0), axis=1)
    seeds = sorted(distances.argsort(kind="stable")[-input_count:].tolist())
    feeds = [feeds[seed] for seed in seeds]
    outputs = {name: values[seeds] for name, values in outputs.items()}
    perturbed_outputs = outputs
    if precision != "fp32" and input_name == IMAGE_NAME:
        perturbed_outputs = _compute_outputs(session, [{IMAGE_NAME: feed[IMAGE_NAME] ^ 1} for feed in feeds])

    samples = {}
    for name, values in outputs.items():
        indices = _select_indices(values)
        expected = values[:, indices]
        variation = compute_variation(expected)
        if not variation > _MIN_RELATIVE_VARIATION * np.abs(expected).mean():
            continue
        perturbation_error = compute_errors(perturbed_outputs[name][:, indices], expected, variation).max()
        tolerance = max(_MIN_TOLERANCES[precision], _PERTURBATION_ERROR_FACTOR * float(perturbation_error))
        rounded = [[float(f"{value:.{_SIGNIFICANT_DIGIT_COUNT}g}") for value in row] for row in expected]
        samples[name] = ReferenceOutput(indices.tolist(), rounded, tolerance)

    # Concatenated protobuf messages merge, so the weights are not parsed again.
    metadata = onnx.ModelProto()
    metadata.metadata_props.add(key=_METADATA_KEY, value=encode_reference(Reference(input_name, seeds, samples)))
    return graph._replace(model=graph.model + metadata.SerializeToString())


def _compute_outputs(session: Session, feeds: Sequence[dict[str, NDArray]]) -> dict[str, NDArray]:
    """Return each continuous output as [len(feeds), elements]."""
    names = [name for name in get_output_names(session) if name in _CONTINUOUS_OUTPUT_NAMES]
    results = [session.run(names, feed) for feed in feeds]
    return {name: np.stack([result[index].ravel() for result in results]) for index, name in enumerate(names)}


def _select_indices(values: NDArray) -> NDArray[np.intp]:
    """Select columns of `values` [inputs, elements]. Most of a SIDE map is 0, so even spacing alone is not enough."""
    evenly_spaced = np.linspace(0, values.shape[1] - 1, _SAMPLE_COUNT).astype(np.intp)
    return np.union1d(evenly_spaced, values.var(0).argsort(kind="stable")[-_SAMPLE_COUNT:])
