"""A classifier in an ONNX file as a graph with the `image` input and one output.

What the file does not declare is established by running it: the input's layout, the output that holds the class
scores, and whether the graph is correct at other batch sizes.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from export.exporters.onnx_metadata import apply_onnx_metadata
from export.graph.batching import make_batch_dynamic, repeat_input
from export.graph.builder import GraphBuilder, get_dimensions, set_tensor_type
from export.graph.card_output import CARD_NAME
from export.graph.data_types import convert_to_fp32, convert_uint8_input
from export.graph.external import LOGITS_NAME, find_activation_input, is_close, upgrade_opset
from export.graph.image_input import CHANNEL_COUNTS, add_image_input, get_input_size
from export.graph.serialization import serialize_graph
from sdk.errors import InvalidArgumentError, ModelError, summarize_error
from sdk.models.classifier import Classifier, Normalisation
from sdk.models.labels import list_labels
from sdk.runtimes.onnxruntime.session import Session

_HALF_DTYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_INPUT_DTYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE, *_HALF_DTYPES, ir.DataType.UINT8)
_RAW_PIXELS = Normalisation(mean=(0.0,), std=(1 / 255,))
_STD_TOLERANCE = 1e-3  # A user types 1 / 255 with a few digits.


def read_onnx_classifier(classifier: Classifier) -> tuple[Classifier, GraphBuilder]:
    """Return the classifier with the metadata that its file states, and its graph.

    The graph is correct for one image. It may not be for a batch, which the caller must check.

    Raises:
        ModelError: The file is corrupt, cannot be run, or is not an image classifier.
        InvalidArgumentError: A field of `classifier` is missing, or contradicts the file.
    """
    path = Path(classifier.model)
    model, metadata = _load_model(path)
    builder = _create_builder(model, path)
    is_layout_declared = _has_declared_layout(builder)
    if is_layout_declared:
        classifier = _apply_input_size(classifier, builder)
    classifier = apply_onnx_metadata(classifier, metadata)
    if _has_uint8_input(model):
        classifier = _apply_raw_pixels(classifier)
    preprocessing, normalization = classifier.get_preprocessing()

    session = _create_session(builder, path)
    inputs, outputs = _probe_input_shape(session, builder, preprocessing.size, path)
    output_name = _select_output(classifier, builder, outputs, batch_size=len(inputs))
    del session

    def select_tensors(builder: GraphBuilder) -> GraphBuilder:
        set_tensor_type(builder.graph.inputs[0], np.float32, inputs.shape)
        builder.set_outputs(set_tensor_type(builder.find_value(output_name), np.float32, None))
        return builder

    has_fixed_batch = get_dimensions(builder.graph.inputs[0])[0] > 0
    select_tensors(builder)
    if has_fixed_batch:
        make_batch_dynamic(builder)
        if not _reproduces_outputs(builder, inputs, outputs[output_name]):
            builder = select_tensors(_create_builder(model, path))
            if len(inputs) > 1:
                repeat_input(builder, len(inputs))
    add_image_input(builder, preprocessing.size, normalization)
    return classifier, builder


def _load_model(path: Path) -> tuple[onnx.ModelProto, dict[str, str]]:
    """Return the model with all its weights, at a supported opset, and its metadata."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ModelError(f"{path} is corrupt or is not an ONNX model ({summarize_error(error)}).") from error
    if not model.graph.node:
        raise ModelError(f"{path} is corrupt or is not an ONNX model (it has no graph).")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    try:
        model = upgrade_opset(model)  # This serializes the model, so it precedes loading any external weights.
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(
            f"{path} has an old opset that cannot be upgraded ({summarize_error(error)}). "
            "Export it at opset 13 or later."
        ) from error
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"{path} keeps its weights in another file, which cannot be read ({summarize_error(error)}). "
            "Copy that file, whole, into the same directory."
        ) from error
    return model, metadata


def _create_builder(model: onnx.ModelProto, path: Path) -> GraphBuilder:
    """Return an editable copy of `model` in float32."""
    builder = GraphBuilder(model)
    inputs = builder.graph.inputs
    if any(value.name == CARD_NAME for value in builder.graph.outputs):
        raise ModelError(f"{path} has a card already. Export again from the model that it was made from.")
    if len(inputs) != 1 or inputs[0].dtype not in _INPUT_DTYPES or len(get_dimensions(inputs[0])) != 4:
        signatures = [f"{value.name}: {value.dtype} {value.shape}" for value in inputs]
        raise ModelError(
            f"{path} must have one input: floating-point or uint8 images with four axes. Its inputs are {signatures}."
        )
    is_double = inputs[0].dtype == ir.DataType.DOUBLE
    convert_to_fp32(builder, (*_HALF_DTYPES, ir.DataType.DOUBLE) if is_double else _HALF_DTYPES)
    if inputs[0].dtype == ir.DataType.UINT8:
        convert_uint8_input(builder)
    return builder


def _create_session(builder: GraphBuilder, path: Path) -> Session:
    try:
        return serialize_graph(builder).create_session()
    except ModelError as error:
        raise ModelError(
            f"ONNX Runtime cannot load the graph in {path} ({summarize_error(error.__cause__ or error)}). "
            "Export it with standard operators, or upgrade onnxruntime."
        ) from error


def _has_uint8_input(model: onnx.ModelProto) -> bool:
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    image = next(value for value in model.graph.input if value.name not in initializer_names)
    return image.type.tensor_type.elem_type == onnx.TensorProto.UINT8


def _has_declared_layout(builder: GraphBuilder) -> bool:
    _, first, _, third = get_dimensions(builder.graph.inputs[0])
    return first in CHANNEL_COUNTS or third in CHANNEL_COUNTS


def _apply_input_size(classifier: Classifier, builder: GraphBuilder) -> Classifier:
    fixed_size = get_input_size(builder)
    if fixed_size and classifier.size and fixed_size != classifier.size:
        raise InvalidArgumentError(
            f"{classifier.model} takes images of {fixed_size}, but `size=` is {classifier.size}."
        )
    return classifier.with_defaults(size=fixed_size)


def _apply_raw_pixels(classifier: Classifier) -> Classifier:
    """Set the normalization of a graph with a uint8 input, which normalizes the pixels itself."""
    classifier = classifier.with_defaults(mean=_RAW_PIXELS.mean, std=_RAW_PIXELS.std)
    _, normalization = classifier.get_preprocessing()
    if any(normalization.mean) or not np.allclose(normalization.std, _RAW_PIXELS.std, rtol=_STD_TOLERANCE):
        raise InvalidArgumentError(
            f"{classifier.model} takes uint8 pixels and normalizes them itself. Omit `mean=` and `std=`."
        )
    return classifier


def _probe_input_shape(
    session: Session, builder: GraphBuilder, size: tuple[int, int], path: Path
) -> tuple[NDArray, dict[str, NDArray]]:
    """Find the one layout that the graph accepts, and return random inputs in that layout, and their outputs."""
    network_input = builder.graph.inputs[0]
    declared_shape = get_dimensions(network_input)
    batch_size = declared_shape[0] or 1
    output_names = [str(value.name) for value in builder.graph.outputs]
    reason = f"its input is {network_input.shape}"
    for channel_count in sorted(CHANNEL_COUNTS, reverse=True):
        results = []
        for shape in dict.fromkeys([(batch_size, channel_count, *size), (batch_size, *size, channel_count)]):
            if any(declared not in (0, length) for declared, length in zip(declared_shape, shape, strict=True)):
                continue
            inputs = np.random.default_rng(0).uniform(0, 2, shape).astype(np.float32)
            try:
                outputs = session.run(None, {network_input.name: inputs})
            except Exception as error:  # The library's exceptions have no narrower base class.
                reason = summarize_error(error)
            else:
                results.append((inputs, dict(zip(output_names, outputs, strict=True))))
        if len(results) > 1:
            raise ModelError(
                f"{path} accepts both channels-first and channels-last images, because its input is "
                f"{network_input.shape}. Export it with a fixed channel axis."
            )
        if results:
            return results[0]
    raise ModelError(f"{path} cannot take images of `size={size}` with 1 or 3 channels ({reason}).")


def _select_output(classifier: Classifier, builder: GraphBuilder, outputs: dict[str, NDArray], batch_size: int) -> str:
    """Return the name of the output that holds the class scores."""
    names = list(outputs)
    class_counts = {name: _count_scores(values, batch_size) for name, values in outputs.items()}
    candidates = [name for name in names if class_counts[name]]
    descriptions = ", ".join(f"{name!r} {list(getattr(values, 'shape', ()))}" for name, values in outputs.items())
    if classifier.output_name is not None:
        requested = str(classifier.output_name)
        name = ({str(index): name for index, name in enumerate(names)} | {name: name for name in names}).get(requested)
        if name is None or name not in candidates:
            raise InvalidArgumentError(
                f"`output_name={classifier.output_name!r}` is not an output of {classifier.model} with floating-point "
                f"scores [batch, classes]. Its outputs are {descriptions}."
            )
        return name
    if not candidates:
        raise ModelError(
            f"{classifier.model} is not a classifier: no output has floating-point scores of shape [batch, classes]. "
            f"Its outputs are {descriptions}."
        )
    if LOGITS_NAME in candidates:
        return LOGITS_NAME

    # Logits and their own softmax are one result, and the softmax also states the type of the scores.
    activation_inputs = [find_activation_input(builder.find_value(name)) for name in candidates]
    candidates = [name for name in candidates if builder.find_value(name) not in activation_inputs]
    if len(candidates) > 1 and classifier.labels is not None:
        labels = list_labels(classifier.labels)
        candidates = [name for name in candidates if max(class_counts[name], 2) == max(len(labels), 2)]
    if len(candidates) != 1:
        raise InvalidArgumentError(
            f"{classifier.model} has several outputs: {descriptions}. Select the class scores with `output_name=`."
        )
    return candidates[0]


def _count_scores(values: object, batch_size: int) -> int:
    """Return the length of an output that is one floating-point vector for each image, and otherwise 0."""
    if not isinstance(values, np.ndarray) or values.dtype != np.float32 or values.size % batch_size:
        return 0
    score_count = values.size // batch_size
    return score_count if score_count in (1, *values.shape) else 0


def _reproduces_outputs(builder: GraphBuilder, inputs: NDArray, expected: NDArray) -> bool:
    """Return whether a graph gives the `expected` rows for one of the `inputs`, and for twice as many as all."""
    network_input = builder.graph.inputs[0]
    set_tensor_type(network_input, np.float32, ("batch", *inputs.shape[1:]))
    rows = expected.reshape(len(inputs), -1)
    with suppress(Exception):  # A remaining fixed shape fails on loading or on running.
        session = serialize_graph(builder).create_session()
        (single,) = session.run(None, {network_input.name: inputs[:1]})
        (doubled,) = session.run(None, {network_input.name: np.concatenate([inputs, inputs])})
        return is_close(single, rows[:1]) and is_close(doubled, np.concatenate([rows, rows]))
    return False
