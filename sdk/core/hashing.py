"""Hashes of values and of files."""

import hashlib
import zlib
from pathlib import Path

DIGEST_LENGTH = 32
"""The number of hexadecimal digits that are retained from a SHA-256 digest."""
_CHUNK_BYTES = 1 << 18


def hash_text(text: str) -> str:
    """Return the truncated SHA-256 digest of the UTF-8 encoding of `text`."""
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def compute_digest(*parts: object) -> str:
    """Return the digest of `repr(parts)`.

    The `repr` of a dataclass contains Python names, so pass only built-in values if the digest must survive a rename.
    """
    return hash_text(repr(parts))


def compute_crc32(path: Path) -> int:
    """Return the CRC-32 of a file.

    A name and a size do not identify an image: cameras reuse names, and uncompressed frames all have one size.
    """
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
