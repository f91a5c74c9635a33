"""Finding the card in the bytes of a model file, with no runtime. ONNX files and TensorRT plans store it verbatim."""

import mmap
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from sdk.errors import ModelError
from sdk.models.card import _HEADER, _MAGIC, MAX_CARD_BYTES, decode_card

_CardT = TypeVar("_CardT")
_MAX_CANDIDATE_COUNT = 16  # weights contain the four-byte signature by chance about once in 4 GB


def find_card(path: Path, card_type: type[_CardT]) -> _CardT | None:
    """Return a file's card, or None if the file is missing or has no readable card of this type."""
    if not path.is_file() or not path.stat().st_size:
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = len(data)
        for _ in range(_MAX_CANDIDATE_COUNT):
            start = data.rfind(_MAGIC, 0, start)
            if start < 0:
                break
            with suppress(ModelError):
                candidate = data[start : start + _HEADER.size + MAX_CARD_BYTES]
                return decode_card(np.frombuffer(candidate, np.uint8), card_type)
    return None
