"""The gallery: the training patches that activate each prototype most, stored as small JPEG files in the companion."""

import functools
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sdk.core.files import PathLike
from sdk.imaging.geometry import Box
from sdk.models.companion import get_companion_path, read_companion

PATCH_EDGE_LENGTH = 128
MASK_EDGE_LENGTH = 64

_MASK_BYTE_COUNT = MASK_EDGE_LENGTH**2 // 8


@dataclass(frozen=True)
class Patch:
    """A crop of a training image that activates a prototype.

    Attributes:
        prototype: The prototype's index.
        label: The class index of the training image.
        box: The bounding box of the framed part of the region, as fractions of the patch's width and height. In a patch
            with no mask, it is the cell of the peak activation.
        jpeg: The encoded pixels.
        packed_mask: The prototype's region in the patch, with one bit per element. None in the gallery of a model that
            release 0.2.0 or an earlier one trained.
    """

    prototype: int
    label: int
    box: Box
    jpeg: bytes
    packed_mask: bytes | None = None

    def image(self) -> Image.Image:
        """Decode the patch as an RGB image."""
        return Image.open(io.BytesIO(self.jpeg), formats=["JPEG"]).convert("RGB")

    def decode_mask(self) -> NDArray[np.bool_] | None:
        """Return the region as bool [MASK_EDGE_LENGTH, MASK_EDGE_LENGTH], or None if the patch has no mask."""
        if self.packed_mask is None:
            return None
        bits = np.unpackbits(np.frombuffer(self.packed_mask, np.uint8), count=MASK_EDGE_LENGTH**2)
        return bits.reshape(MASK_EDGE_LENGTH, MASK_EDGE_LENGTH) == 1


def encode_patches(patches: Sequence[Patch]) -> dict[str, NDArray]:
    """Convert patches to the `gallery.*` arrays of a companion or checkpoint. The JPEG files are concatenated."""
    arrays: dict[str, NDArray] = {
        "gallery.prototype": np.array([patch.prototype for patch in patches], np.int32),
        "gallery.label": np.array([patch.label for patch in patches], np.int32),
        "gallery.box": np.array([patch.box for patch in patches], np.float32).reshape(-1, 4),
        "gallery.end": np.cumsum([len(patch.jpeg) for patch in patches], dtype=np.int64),
        "gallery.jpeg": np.frombuffer(b"".join(patch.jpeg for patch in patches), np.uint8),
    }
    masks = [patch.packed_mask for patch in patches if patch.packed_mask is not None]
    if masks and len(masks) == len(patches):
        arrays["gallery.mask"] = np.frombuffer(b"".join(masks), np.uint8).reshape(-1, _MASK_BYTE_COUNT)
    return arrays


def decode_patches(arrays: dict[str, NDArray]) -> list[Patch]:
    """Invert `encode_patches`. The result is empty if `arrays` contains no gallery."""
    if "gallery.jpeg" not in arrays:
        return []
    prototypes = arrays["gallery.prototype"].tolist()
    labels = arrays["gallery.label"].tolist()
    boxes = arrays["gallery.box"].tolist()
    jpegs = np.split(arrays["gallery.jpeg"], arrays["gallery.end"].tolist())  # with an empty last part
    masks = [mask.tobytes() for mask in arrays["gallery.mask"]] if "gallery.mask" in arrays else [None] * len(labels)
    return [
        Patch(prototype, label, tuple(box), jpeg.tobytes(), mask)
        for prototype, label, box, jpeg, mask in zip(prototypes, labels, boxes, jpegs, masks, strict=False)
    ]


class Gallery:
    """A model's patches, indexed by prototype.

    The companion is read on first use. A gallery pickles as its arguments, so that explanations stay small.

    Args:
        path: The companion's path, or None for an empty gallery.
        fingerprint: The model's fingerprint.
    """

    def __init__(self, path: Path | None, fingerprint: str) -> None:
        self._path = path
        self._fingerprint = fingerprint

    @staticmethod
    def from_model_path(model_path: PathLike | None, fingerprint: str) -> "Gallery":
        """Return the gallery in the companion of a model file, or an empty gallery if `model_path` is None."""
        path = None if model_path is None else get_companion_path(Path(model_path).absolute())
        return Gallery(path, fingerprint)

    def __reduce__(self) -> tuple:
        return Gallery, (self._path, self._fingerprint)

    def __getitem__(self, prototype: int) -> list[Patch]:
        """Return a prototype's patches, the most typical first, or none if there is no companion."""
        return self._patches_by_prototype.get(prototype, [])

    @functools.cached_property
    def _patches_by_prototype(self) -> dict[int, list[Patch]]:
        arrays = read_companion(self._path, self._fingerprint) if self._path else {}
        patches: dict[int, list[Patch]] = {}
        for patch in decode_patches(arrays):
            patches.setdefault(patch.prototype, []).append(patch)
        return patches
