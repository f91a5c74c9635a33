"""Runs the Segment Anything graphs that `sidelight export-sam` writes: an image and points to mask candidates."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdk.core.files import get_cache_directory
from sdk.errors import ModelError
from sdk.imaging.geometry import Preprocessing
from sdk.kernels.resize import Crop
from sdk.models.card import CARD_VERSION, Precision, decode_card
from sdk.preprocessing.inputs import create_input_feed
from sdk.runtimes.reference import check_runtime
from sdk.runtimes.selection import load_model

POINTS_PER_CALL = 8
_STABILITY_OFFSET = 1  # logits


@dataclass(frozen=True)
class SegmenterCard:
    """The card that both graphs of a segmenter carry. The field names are stored JSON keys."""

    name: str
    fingerprint: str
    precision: Precision
    version: int = CARD_VERSION


class MaskCandidate(NamedTuple):
    """A mask that SAM proposes for a point.

    Attributes:
        mask: bool [edge_length, edge_length], over the region that was segmented.
        area: The fraction of the region that the mask covers.
        iou: SAM's prediction of the mask's IoU with the true object.
        stability: The mask's area at a logit threshold of +1, divided by its area at −1.
    """

    mask: NDArray[np.bool_]
    area: float
    iou: float
    stability: float

    @property
    def quality(self) -> float:
        """The predicted IoU times the stability."""
        return self.iou * self.stability


Prompter = Callable[[NDArray], list[MaskCandidate]]
"""Maps points [point_count, 2], x and y in [0, 1], to three candidates each: a whole, a part and a subpart."""


def get_default_segmenter_directory() -> Path:
    """Return the directory that `sidelight export-sam` writes by default."""
    return get_cache_directory() / "segmenter"


class Segmenter:
    """SAM's image encoder and mask decoder.

    Args:
        directory: Contains encoder.onnx and decoder.onnx.
        device: The device that runs both graphs.
        threads: The number of CPU threads, or None for the runtime's default.

    Attributes:
        card: Identifies the exported weights.

    Raises:
        ModelError: `directory` does not contain a segmenter.
    """

    def __init__(self, directory: Path, device: str, threads: int | None) -> None:
        encoder_path = directory / "encoder.onnx"
        decoder_path = directory / "decoder.onnx"
        if not (encoder_path.is_file() and decoder_path.is_file()):
            option = "" if directory == get_default_segmenter_directory() else f" -o {directory}"
            raise ModelError(
                f"There is no segmenter in {directory}. Run `sidelight export-sam{option}` once, or pass `masks=`."
            )
        self._directory = directory
        self._encoder = load_model(encoder_path, device, threads)
        self._decoder = load_model(decoder_path, device, threads)
        if "embedding" not in self._encoder.output_names or "masks" not in self._decoder.output_names:
            raise ModelError(f"The models in {directory} are not a segmenter. Run `sidelight export-sam` again.")
        edge_length = self._encoder.input_shapes["image"][1]
        self._preprocessing = Preprocessing((edge_length, edge_length))
        zero_feeds = {
            name: np.zeros([length or 1 for length in shape], np.float32)
            for name, shape in self._decoder.input_shapes.items()
        }
        self.card = decode_card(self._decoder.run(zero_feeds, ["card"])[0], SegmenterCard)

    def close(self) -> None:
        """Release the encoder's and the decoder's runtimes."""
        self._encoder.close()
        self._decoder.close()

    def list_reference_violations(self) -> list[str] | None:
        """Describe each output that differs from the reference outputs of export. None if the files have none."""
        violations = []
        for name, runtime in {"encoder": self._encoder, "decoder": self._decoder}.items():
            graph_violations = check_runtime(runtime, self._directory / f"{name}.onnx")
            if graph_violations is None:
                return None
            violations += [f"in the segmenter's {name}, {violation}" for violation in graph_violations]
        return violations

    def encode_image(self, crop: Crop) -> Prompter:
        """Run the encoder on the region of `crop`.

        Returns:
            A function that decodes any number of prompts from the one embedding.

        Raises:
            ModelError: The encoder and the decoder are from different exports.
        """
        feeds = {"image": create_input_feed([crop], self._preprocessing)}
        embedding, encoded_card = self._encoder.run(feeds, ["embedding", "card"])
        if decode_card(encoded_card, SegmenterCard) != self.card:
            raise ModelError(
                f"The encoder and the decoder in {self._directory} are from different exports. "
                "Run `sidelight export-sam` again."
            )
        return functools.partial(self._decode_points, embedding)

    def _decode_points(self, embedding: NDArray, points: NDArray) -> list[MaskCandidate]:
        batch_size = POINTS_PER_CALL if self._decoder.device_index is None else self._decoder.max_batch_size
        candidates: list[MaskCandidate] = []
        for start in range(0, len(points), batch_size):
            feeds = {"embedding": embedding, "points": points[start : start + batch_size].astype(np.float32)}
            logits, ious = self._decoder.run(feeds, ["masks", "iou"])
            if not np.isfinite(ious).all():
                raise ModelError(
                    f"The segmenter in {self._directory} returned NaN. "
                    "Export it in fp32 with `sidelight export-sam --for cpu`."
                )
            candidates += map(_create_candidate, logits.reshape(-1, *logits.shape[2:]), ious.ravel().tolist())
        return candidates


def _create_candidate(logits: NDArray, iou: float) -> MaskCandidate:
    mask = logits > 0
    area = np.count_nonzero(mask) / mask.size
    inner_pixel_count = np.count_nonzero(logits > _STABILITY_OFFSET)
    outer_pixel_count = np.count_nonzero(logits > -_STABILITY_OFFSET)
    return MaskCandidate(mask, float(area), iou, float(inner_pixel_count / (outer_pixel_count + 1e-9)))
