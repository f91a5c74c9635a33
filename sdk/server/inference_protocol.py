"""The messages of the Open Inference Protocol (KServe V2), with its binary tensor data extension.

With the extension, a body is JSON followed by the tensors' bytes, and a header gives the JSON's length. Each element
of a BYTES tensor is preceded by its length, as a little-endian uint32.
"""

import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from starlette.exceptions import HTTPException
from starlette.responses import Response

from sdk.errors import InvalidArgumentError, summarize_error
from sdk.models.card import Card
from sdk.server.batching import RequestImage, Result
from sdk.server.responses import create_json_response
from sdk.server.settings import MEGABYTE

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
MODEL_VERSION = "1"
_MAX_JSON_BYTES = 4 * MEGABYTE  # parsing blocks the event loop; this admits one 512 × 512 image as JSON numbers
_ELEMENT_LENGTH = struct.Struct("<I")
_PIXEL_RANK = 4

_OutputName = Literal["label", "score", "logits", "explanation"]
_OUTPUT_DATATYPES: dict[_OutputName, str] = {
    "label": "BYTES",
    "score": "FP32",
    "logits": "FP32",
    "explanation": "BYTES",
}


class _InputParameters(msgspec.Struct, forbid_unknown_fields=True):
    binary_data_size: int | None = None


class _Input(msgspec.Struct):
    name: Literal["image"]
    datatype: Literal["UINT8", "BYTES"]
    shape: Annotated[list[Annotated[int, msgspec.Meta(ge=1)]], msgspec.Meta(min_length=1, max_length=_PIXEL_RANK)]
    parameters: _InputParameters = msgspec.field(default_factory=_InputParameters)
    data: list[Any] | None = None


class _OutputParameters(msgspec.Struct, forbid_unknown_fields=True):
    binary_data: bool | None = None


class _Output(msgspec.Struct):
    name: _OutputName
    parameters: _OutputParameters = msgspec.field(default_factory=_OutputParameters)


class _Request(msgspec.Struct):
    inputs: tuple[_Input]
    outputs: list[_Output] = []
    parameters: dict[str, str | int | float | bool] = {}
    id: str | None = None


@dataclass(frozen=True)
class InferenceRequest:
    """A decoded request.

    Attributes:
        images: The rows of the input tensor. They share memory with the body.
        parameters: The request's parameters, without those of the protocol itself.
        is_binary_by_output: The requested outputs, and whether each is to be returned as binary data.
        request_id: The identifier to repeat in the response, if any.
    """

    images: Sequence[RequestImage]
    parameters: dict[str, Any]
    is_binary_by_output: dict[_OutputName, bool]
    request_id: str | None


def describe_model(name: str, card: Card) -> dict[str, Any]:
    """Return the model metadata response."""
    outputs = [
        {"name": output, "datatype": datatype, "shape": [-1, card.logit_count] if output == "logits" else [-1]}
        for output, datatype in _OUTPUT_DATATYPES.items()
    ]
    return {
        "name": name,
        "versions": [MODEL_VERSION],
        "platform": "sidelight",
        "inputs": [{"name": "image", "datatype": "UINT8", "shape": [-1, -1, -1, 3]}],
        "outputs": outputs,
        "parameters": {"labels": card.labels, "fingerprint": card.fingerprint, "precision": card.precision},
    }


def decode_request(body: memoryview, json_length_header: str | None, max_image_count: int) -> InferenceRequest:
    """Decode the body of an inference request.

    Raises:
        InvalidArgumentError: The request is malformed.
        HTTPException: 413 if its JSON is too long, or it has more than `max_image_count` images.
    """
    json_length = _parse_json_length(json_length_header, len(body))
    try:
        request = msgspec.json.decode(body[:json_length], type=_Request)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidArgumentError(
            f"The inference request is invalid: {summarize_error(error)}. The one input is 'image', and the outputs "
            f"are {', '.join(_OUTPUT_DATATYPES)}."
        ) from None
    (tensor,) = request.inputs
    if tensor.shape[0] > max_image_count:
        message = f"A request may have at most {max_image_count} images, got {tensor.shape[0]}."
        raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
    data = _get_tensor_data(tensor, body[json_length:])
    images = _split_files(data, tensor.shape) if tensor.datatype == "BYTES" else _split_pixels(data, tensor.shape)

    is_binary_default = request.parameters.pop("binary_data_output", False) is True
    is_binary_by_output = {}
    for output in request.outputs or [_Output(name) for name in _OUTPUT_DATATYPES]:
        is_binary = output.parameters.binary_data
        is_binary_by_output[output.name] = is_binary_default if is_binary is None else is_binary
    return InferenceRequest(images, request.parameters, is_binary_by_output, request.id)


def encode_response(model_name: str, request: InferenceRequest, results: Sequence[Result]) -> Response:
    """Return the inference response, with one row for each of `results`, whose content must be JSON."""
    outputs = []
    binary_parts = []
    for name, is_binary in request.is_binary_by_output.items():
        values = _collect_output(name, results)
        shape = values.shape if isinstance(values, np.ndarray) else [len(values)]
        output: dict[str, Any] = {"name": name, "datatype": _OUTPUT_DATATYPES[name], "shape": shape}
        if is_binary:
            binary_parts.append(_encode_binary_data(values))
            output["parameters"] = {"binary_data_size": len(binary_parts[-1])}
        else:
            output["data"] = values.ravel().tolist() if isinstance(values, np.ndarray) else values
        outputs.append(output)
    document = {"model_name": model_name, "model_version": MODEL_VERSION, "outputs": outputs}
    if request.request_id is not None:
        document["id"] = request.request_id
    if not binary_parts:
        return create_json_response(document)
    header = msgspec.json.encode(document)
    headers = {JSON_LENGTH_HEADER: str(len(header))}
    return Response(b"".join([header, *binary_parts]), headers=headers, media_type="application/octet-stream")


def _parse_json_length(header: str | None, body_length: int) -> int:
    try:
        length = body_length if header is None else int(header)
    except ValueError:
        length = -1
    if not 0 <= length <= body_length:
        raise InvalidArgumentError(f"{JSON_LENGTH_HEADER} must be from 0 to the body's {body_length}, got {header!r}.")
    if length > _MAX_JSON_BYTES:
        message = f"The request's JSON exceeds {_MAX_JSON_BYTES:,} bytes. Send the tensor as binary data."
        raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
    return length


def _get_tensor_data(tensor: _Input, binary_data: memoryview) -> memoryview:
    size = tensor.parameters.binary_data_size
    if (size or 0) != len(binary_data):
        raise InvalidArgumentError(f"binary_data_size is {size}, but {len(binary_data)} bytes follow the JSON.")
    if size is not None:
        return binary_data
    if tensor.datatype == "BYTES":
        raise InvalidArgumentError("Image files must be sent as binary data. A path, URL or base64 string is not read.")
    values = tensor.data or []
    try:
        while values and isinstance(values[0], list):  # the protocol allows nested and flat data
            values = list(itertools.chain.from_iterable(values))
        return memoryview(bytes(values))
    except (TypeError, ValueError):
        raise InvalidArgumentError("The data of a UINT8 tensor must be integers from 0 to 255.") from None


def _split_pixels(data: memoryview, shape: list[int]) -> list[RequestImage]:
    if len(shape) != _PIXEL_RANK or shape[-1] != 3:
        raise InvalidArgumentError(f"The shape of a UINT8 image must be [batch, height, width, 3], got {shape}.")
    if math.prod(shape) != len(data):
        raise InvalidArgumentError(f"The shape {shape} does not match the tensor's {len(data)} elements.")
    return list(np.frombuffer(data, np.uint8).reshape(shape))


def _split_files(data: memoryview, shape: list[int]) -> list[RequestImage]:
    if shape[1:] not in ([], [1]):
        raise InvalidArgumentError(f"The shape of a BYTES image must be [batch] or [batch, 1], got {shape}.")
    files: list[RequestImage] = []
    end = 0
    while len(files) < shape[0] and end + _ELEMENT_LENGTH.size <= len(data):
        start = end + _ELEMENT_LENGTH.size
        end = start + _ELEMENT_LENGTH.unpack_from(data, end)[0]
        files.append(data[start:end])
    if len(files) != shape[0] or end != len(data):
        raise InvalidArgumentError(f"The tensor's {len(data)} bytes are not {shape[0]} length-prefixed elements.")
    return files


def _collect_output(name: _OutputName, results: Sequence[Result]) -> np.ndarray | list[str]:
    if name == "explanation":
        return [result.content.decode().rstrip() for result in results]
    values = [getattr(result.explanation, name) for result in results]
    return values if _OUTPUT_DATATYPES[name] == "BYTES" else np.array(values, "<f4")


def _encode_binary_data(values: np.ndarray | list[str]) -> bytes:
    if isinstance(values, np.ndarray):
        return values.tobytes()
    return b"".join(_ELEMENT_LENGTH.pack(len(element)) + element for element in map(str.encode, values))
