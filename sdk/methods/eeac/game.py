"""EEAC's cooperative game. The players are concepts, and for a coalition S

v(S) = score of the target class on the image in which every concept outside S is replaced by the fill
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from sdk.core.progress import track_progress
from sdk.errors import ModelError
from sdk.kernels.compose import Composer
from sdk.methods.eeac.concepts import ConceptMasks
from sdk.models.card import Card
from sdk.models.classifier import check_finite
from sdk.runtimes.base import PixelFeed, Runtime

Fill = Literal["black", "blur", "mean"]
_BLUR_RADIUS_FRACTION = 1 / 16  # of the image's longer edge
_MIN_CALLS_FOR_PROGRESS = 256


class Game:
    """A callable that maps coalitions of one image's concepts to their values. `Explainer.game` creates it.

    Args:
        runtime: Runs the classifier.
        card: The classifier's card.
        pixels: RGB uint8 [height, width, 3], at the classifier's input size.
        concepts: The players, at the size of `pixels[content]`.
        fill: What replaces a hidden concept.
        target: The index of the class to score, or None for the predicted class.
        content: The rows and columns of `pixels` that show the image. The padding around them is never hidden.

    Attributes:
        card: The classifier's card.
        concepts: The players.
        calls: The number of images that the classifier has been run on.
        logits: float32 [logit_count], on the unmasked image.
        predicted: The index of the class with the highest score on the unmasked image.
        target: The index of the class that is scored.
        score: The target's score on the unmasked image.
    """

    def __init__(
        self,
        runtime: Runtime,
        card: Card,
        pixels: NDArray[np.uint8],
        concepts: ConceptMasks,
        fill: Fill,
        target: int | None,
        content: tuple[slice, slice] = np.s_[:, :],
    ) -> None:
        self.card = card
        self.concepts = concepts
        self.calls = 0
        self._runtime = runtime
        self._image_shape = pixels.shape
        fill_image = pixels.copy()
        fill_image[content] = _create_fill_image(pixels[content], fill)
        region_labels = np.zeros(pixels.shape[:2], concepts.region_labels.dtype)
        region_labels[content] = concepts.region_labels
        self._composer = Composer(pixels, fill_image, region_labels)
        self.logits = self._compute_logits(np.ones((1, len(concepts)), bool))[0]
        scores = card.compute_scores(self.logits)
        self.predicted = int(scores.argmax())
        self.target = self.predicted if target is None else target
        self.score = float(scores[self.target])

    def __call__(self, coalitions: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Return the values, float64 [coalition_count], of `coalitions`, bool [coalition_count, concept_count]."""
        return self.compute_scores(coalitions, self.target)

    def compute_scores(self, coalitions: NDArray[np.bool_], labels: int | slice = slice(None)) -> NDArray[np.float64]:
        """Run the classifier on each coalition's masked image. The full coalition costs no call.

        Args:
            coalitions: bool [coalition_count, concept_count], True where a concept is visible.
            labels: The class indices to score; by default all.

        Returns:
            float64 in [0, 1]: [coalition_count, label_count] for a slice, or [coalition_count] for one index.

        Raises:
            ModelError: The classifier's output has the wrong shape or is not finite.
        """
        coalitions = np.asarray(coalitions, bool)
        unmasked_scores = self.card.compute_scores(self.logits)[labels]
        scores = np.full((len(coalitions), *unmasked_scores.shape), unmasked_scores)
        masked_indices = np.flatnonzero(~coalitions.all(1))
        batch_size = self._runtime.max_batch_size
        batches = [masked_indices[start : start + batch_size] for start in range(0, len(masked_indices), batch_size)]
        show_progress = len(masked_indices) >= _MIN_CALLS_FOR_PROGRESS
        for indices in track_progress(batches, "Coalitions", unit="batch") if show_progress else batches:
            scores[indices] = self.card.compute_scores(self._compute_logits(coalitions[indices]))[:, labels]
        return scores

    def _compute_logits(self, coalitions: NDArray[np.bool_]) -> NDArray[np.float32]:
        visible = self.concepts.get_visible_regions(coalitions)
        batch_shape = (len(coalitions), *self._image_shape)
        feed = PixelFeed(batch_shape, lambda out: self._composer(visible, out), self._runtime.device_index)
        logits = self._runtime.run({"image": feed}, ["logits"])[0]
        expected_shape = (len(coalitions), self.card.logit_count)
        if logits.shape != expected_shape:
            raise ModelError(f"The classifier returned shape {logits.shape}, not {expected_shape}.")
        check_finite(logits)
        self.calls += len(coalitions)
        return logits


def _create_fill_image(pixels: NDArray[np.uint8], fill: Fill) -> NDArray[np.uint8]:
    if fill == "blur":
        blur = ImageFilter.GaussianBlur(max(pixels.shape) * _BLUR_RADIUS_FRACTION)
        return np.asarray(Image.fromarray(pixels).filter(blur))
    if fill == "mean":
        return np.full(pixels.shape, pixels.mean((0, 1)).round(), np.uint8)
    return np.zeros(pixels.shape, np.uint8)
