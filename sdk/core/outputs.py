"""The rule for replacing an existing output: only the earlier result of the same job is replaced unless requested.

Each output carries a marker with its job's identifier, in the place that its format has for metadata.

- A *rendering* (a figure, a page or an annotated video) can be made again from its inputs, so all renderings share
  one identifier, and any rendering may replace any other.
- A model's identifier is a digest of the command and its source, from `compute_job_id`.

A file with no marker belongs to the user. Files of records are compared row by row, in `sdk.jobs.resuming`, and
engines and segmenters by their cards.
"""

import json
import os
import re
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from sdk.core.files import PathLike
from sdk.core.hashing import compute_digest
from sdk.errors import OutputError

RENDERING_JOB_ID = "rendering"
OVERWRITE_ADVICE = "Choose another output path, or pass `overwrite=True` to replace it."

_MARKER_PATTERN = re.compile(rb"sidelight-job:([0-9a-f]{32}|rendering)")
_MARKER_KEY = "generator"
_SEARCH_BYTES = 1024  # a marker is this close to the start or the end of its file
_SAFETENSORS_HEADER_LENGTH = struct.Struct("<Q")
_MAX_EXPLANATION_BYTES = 1 << 26
_EXPLANATION_KEYS = {"version", "method", "fingerprint", "label", "score", "region"}


def compute_job_id(command: str, source: PathLike, output: Path, settings: Mapping[str, object] | None = None) -> str:
    """Return the identifier of a job that writes a model.

    Args:
        command: The command's name.
        source: The input's path, or a model's name on a hub. A path is taken relative to `output`, so the identifier
            does not change when a project is moved.
        output: The file or directory to write.
        settings: The options that distinguish two jobs with one source. Values must have a stable `repr`.
    """
    if Path(source).exists():
        source = os.path.relpath(Path(source).resolve(), output.resolve())
    return compute_digest(command, str(source), sorted((settings or {}).items()))


def format_marker(job_id: str = RENDERING_JOB_ID) -> str:
    """Return the text that an output of this job stores in its metadata."""
    return f"sidelight-job:{job_id}"


def read_job_id(path: Path) -> str | None:
    """Return the identifier of the job that wrote a file, or None if the file is missing or has no marker."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        data = file.read(_SEARCH_BYTES)
        file.seek(max(0, path.stat().st_size - _SEARCH_BYTES))
        data += file.read()
    if match := _MARKER_PATTERN.search(data):
        return match[1].decode()
    return RENDERING_JOB_ID if _is_saved_explanation(path) else None


def check_replaceable(paths: Iterable[Path], job_id: str | None = RENDERING_JOB_ID, *, overwrite: bool = False) -> None:
    """Check that a job may write `paths`. Call it before any long computation.

    Args:
        paths: The files that the job will write.
        job_id: The job's identifier, or None if the caller has established that no existing file is its result.
        overwrite: Whether the user has asked to replace existing files.

    Raises:
        OutputError: A path is a directory; or it is a file that is not empty and was not written by this job, and
            `overwrite` is false.
    """
    for path in paths:
        if path.is_dir():
            raise OutputError(f"The output {path} is a directory. Choose another output path.")
        if overwrite or not path.exists() or (path.is_file() and path.stat().st_size == 0):
            continue
        if job_id is None or read_job_id(path) != job_id:
            raise OutputError(f"{path} exists, and is not an earlier result of the same job. {OVERWRITE_ADVICE}")


def check_not_input(output: Path, inputs: Iterable[PathLike | None]) -> None:
    """Raise OutputError if `output` is one of the input files, under any name. `overwrite` never permits that."""
    for path in inputs:
        if path and output.is_file() and Path(path).is_file() and output.samefile(path):
            raise OutputError(f"Writing {output} would overwrite its input, {path}. Choose another output path.")


def mark_model_files(contents: Mapping[Path, bytes], job_id: str) -> dict[Path, bytes]:
    """Return `contents` with the job's marker in each ONNX file, checkpoint and companion."""
    markers = {".onnx": _mark_onnx, ".safetensors": _mark_safetensors, ".companion": _mark_safetensors}
    return {
        path: markers[path.suffix](data, format_marker(job_id)) if path.suffix in markers else data
        for path, data in contents.items()
    }


def mark_mp4_file(path: Path) -> None:
    """Append the marker of a rendering to an MP4 file, as a `free` box, which players skip."""
    marker = format_marker().encode()
    box_header = struct.Struct(">I4s")
    with path.open("ab") as file:
        file.write(box_header.pack(box_header.size + len(marker), b"free") + marker)


def _mark_onnx(data: bytes, marker: str) -> bytes:
    """Append an entry to `metadata_props`. Concatenated protobuf messages merge, so the weights are not parsed."""

    def encode_field(field_number: int, value: bytes) -> bytes:  # length-delimited, and shorter than 128 bytes
        return bytes([field_number << 3 | 2, len(value)]) + value

    return data + encode_field(14, encode_field(1, b"sidelight_job") + encode_field(2, marker.encode()))


def _mark_safetensors(data: bytes, marker: str) -> bytes:
    """Make the marker the header's first entry. The library writes metadata in an arbitrary order."""
    start = _SAFETENSORS_HEADER_LENGTH.size
    end = start + _SAFETENSORS_HEADER_LENGTH.unpack_from(data)[0]
    header = json.loads(data[start:end])
    metadata = {_MARKER_KEY: marker} | header.pop("__metadata__", {})
    metadata[_MARKER_KEY] = marker
    text = json.dumps({"__metadata__": metadata} | header).encode()
    text += b" " * (-len(text) % start)  # keeps the arrays aligned
    return b"".join((_SAFETENSORS_HEADER_LENGTH.pack(len(text)), text, memoryview(data)[end:]))


def _is_saved_explanation(path: Path) -> bool:
    """A `.json` explanation is exactly `to_dict()`, so it is recognized by its keys."""
    if path.suffix.lower() == ".json" and path.stat().st_size <= _MAX_EXPLANATION_BYTES:
        with suppress(ValueError, RecursionError):
            document = json.loads(path.read_bytes())
            return isinstance(document, dict) and document.keys() >= _EXPLANATION_KEYS
    return False
