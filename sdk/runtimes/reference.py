"""Reference outputs: what a graph returned at export for generated inputs, to check another runtime against.

They are one `metadata_props` value of the ONNX file: `REFERENCE_PREFIX`, then Base64 of zlib-compressed JSON. It is
found by a byte search, because a device may have no ONNX library. The inputs are stored as seeds, so `generate_input`
is part of the file format.

The error of an output is the RMS difference from its reference, divided by the RMS variation of that reference between
the inputs. A runtime that ignores its input therefore has an error of at least 1.
"""

import base64
import logging
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from sdk.errors import ModelError, summarize_error
from sdk.runtimes.base import Runtime

logger = logging.getLogger("sidelight")

REFERENCE_PREFIX = b"sidelight-reference-1:"

_MAX_DOCUMENT_BYTES = 1 << 20
_RECTANGLE_COUNT = 96
_MIN_EDGE_DIVISOR = 2
_MAX_EDGE_DIVISOR = 12
_NOISE_AMPLITUDE = 8
_FLOAT_LEVEL_COUNT = 256
_GATHERED_OUTPUT_NAMES = {"top_maps": "maps", "top_boxes": "boxes"}

_Index = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]


class ReferenceOutput(msgspec.Struct):
    """A sample of one output. The field names are stored JSON keys.

    Attributes:
        indices: The sampled elements of one input's flattened output.
        values: [inputs][indices].
        tolerance: The maximum error.
    """

    indices: list[_Index]
    values: list[list[float]]
    tolerance: float


class Reference(msgspec.Struct):
    """The reference outputs of one graph. The field names are stored JSON keys.

    Attributes:
        input_name: The input that varies. Any other input is generated from seed 0.
        seeds: The seed of each value of that input.
        outputs: The samples, by output name.
    """

    input_name: str
    seeds: Annotated[list[_Index], msgspec.Meta(min_length=2, max_length=64)]
    outputs: dict[str, ReferenceOutput]


def generate_input(name: str, shape: Sequence[int], seed: int) -> NDArray:
    """Return one row of an input: uint8 rectangles for "image", and otherwise float32 in [0, 1).

    It uses only integers from `RandomState`, whose stream NumPy guarantees, so it is identical on every machine.
    """
    rng = np.random.RandomState(seed)
    if name != "image":
        return rng.randint(_FLOAT_LEVEL_COUNT, size=shape, dtype=np.int32).astype(np.float32) / _FLOAT_LEVEL_COUNT
    size = np.array(shape[:2])
    pixels = np.full(shape, rng.randint(256, size=3, dtype=np.int32))
    for divisor in np.sort(rng.randint(_MIN_EDGE_DIVISOR, _MAX_EDGE_DIVISOR, _RECTANGLE_COUNT, np.int32)):
        top, left = rng.randint(size, dtype=np.int32)
        height, width = 1 + rng.randint(1 + size // divisor, dtype=np.int32)
        pixels[top : top + height, left : left + width] = rng.randint(256, size=3, dtype=np.int32)
    pixels += rng.randint(-_NOISE_AMPLITUDE, _NOISE_AMPLITUDE, shape, np.int32)
    return pixels.clip(0, 255).astype(np.uint8)


def generate_feeds(
    input_shapes: Mapping[str, Sequence[int]], input_name: str, seeds: Sequence[int]
) -> dict[str, NDArray]:
    """Return a batch with one row of `input_name` for each of `seeds`, and one row of each other input."""
    return {
        name: np.stack([generate_input(name, shape[1:], seed) for seed in (seeds if name == input_name else [0])])
        for name, shape in input_shapes.items()
    }


def compute_errors(actual: NDArray, expected: NDArray, variation: float) -> NDArray[np.float64]:
    """Return the error of each row of `actual` [rows, samples], given the result of `compute_variation`."""
    return np.sqrt(np.square(actual.astype(np.float64) - expected).mean(1)) / variation


def compute_variation(values: NDArray) -> float:
    """Return the RMS difference of `values` [inputs, samples] from their mean over the inputs."""
    return float(np.sqrt(values.var(0, dtype=np.float64).mean()))


def encode_reference(reference: Reference) -> str:
    """Return the value to store in `metadata_props`."""
    return (REFERENCE_PREFIX + base64.b64encode(zlib.compress(msgspec.json.encode(reference))) + b";").decode()


def read_reference(path: Path) -> Reference | None:
    """Return the reference outputs of an ONNX file, or None if it has none.

    Raises:
        ModelError: They are corrupt.
    """
    match = re.search(re.escape(REFERENCE_PREFIX) + rb"([^;]*)", path.read_bytes())
    if match is None:
        return None
    try:
        document = zlib.decompressobj().decompress(base64.b64decode(match[1]), _MAX_DOCUMENT_BYTES)
        return msgspec.json.decode(document, type=Reference)
    except (ValueError, zlib.error, msgspec.DecodeError) as error:
        raise ModelError(
            f"The reference outputs in {path} are corrupt ({summarize_error(error)}). Copy or export it again."
        ) from error


def check_runtime(runtime: Runtime, path: Path) -> list[str] | None:
    """Run the reference inputs of the ONNX file at `path`, one at a time and in batches.

    Returns:
        A description of each output that differs at some batch size. None, with a warning, if the file has no
        reference outputs.

    Raises:
        ModelError: The reference outputs are corrupt.
    """
    reference = read_reference(path)
    if reference is None or not reference.outputs:
        logger.warning(
            "Warning: %s has no reference outputs, so its results on this device are not checked. Export it again if "
            "it is from release 0.2.0 or earlier, or compare it with `sidelight verify`.",
            path,
        )
        return None
    if min(sample.tolerance for sample in reference.outputs.values()) >= 1:
        logger.warning(
            "Warning: the outputs of %s for generated inputs are mostly rounding noise, so the check on this device "
            "finds only gross faults. Compare it on real images with `sidelight verify`.",
            path,
        )
    violations: dict[str, str] = {}
    for rows in _generate_batches(runtime, reference):
        feeds = generate_feeds(runtime.input_shapes, reference.input_name, [reference.seeds[row] for row in rows])
        outputs = dict(zip(runtime.output_names, runtime.run(feeds, runtime.output_names), strict=True))
        for name, sample in reference.outputs.items():
            expected = np.array(sample.values)
            actual = outputs[name].reshape(len(rows), -1)[:, sample.indices]
            error = compute_errors(actual, expected[rows], compute_variation(expected)).max()
            if not error <= sample.tolerance:  # negated, so that NaN is a violation
                description = f"{name} has error {error:.3g} at batch size {len(rows)}, over {sample.tolerance:.3g}"
                violations.setdefault(name, description)
        for name in _list_wrongly_gathered_outputs(outputs):
            violations.setdefault(name, f"{name} disagrees with the other outputs at batch size {len(rows)}")
    return list(violations.values())


def _generate_batches(runtime: Runtime, reference: Reference) -> Iterator[list[int]]:
    """Yield the indices into `reference.seeds` of each batch. TensorRT selects other kernels for a single image."""
    input_count = len(reference.seeds)
    for index in range(input_count):
        yield [index]
    if runtime.input_shapes[reference.input_name][0] == 0:
        for batch_size in sorted({min(input_count, runtime.max_batch_size), runtime.max_batch_size} - {1}):
            yield [row % input_count for row in range(batch_size)]


def _list_wrongly_gathered_outputs(outputs: Mapping[str, NDArray]) -> list[str]:
    """Check SIDE's `top_*` outputs against those that they copy. A tie may change them, so they have no reference."""
    if "top_prototypes" not in outputs:
        return []
    logits = outputs["logits"]
    rows = np.arange(len(logits))[:, None]
    prototypes = outputs["top_prototypes"].clip(0, outputs["prototypes"].shape[1] - 1)
    top_logits = logits[rows, outputs["top_classes"].clip(0, logits.shape[1] - 1)]
    names = [] if np.array_equal(top_logits[:, 0], logits.max(1)) else ["top_classes"]
    for name, source_name in _GATHERED_OUTPUT_NAMES.items():
        if not np.allclose(outputs[name], outputs[source_name][rows[..., None], prototypes], rtol=1e-3, atol=1e-4):
            names.append(name)
    return names
