"""An image's concepts, at the classifier's input size.

Masks may overlap, so they are stored as a label map of *regions*: sets of pixels that belong to the same concepts.

    mask[concept][y, x] = membership_matrix[concept, region_labels[y, x]]

In a partition, each region is one concept.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sdk.errors import InvalidArgumentError
from sdk.imaging.geometry import Box, map_box_to_image
from sdk.kernels.permutations import MAX_CONCEPTS
from sdk.preprocessing.view import View


@dataclass(frozen=True, eq=False)
class ConceptMasks:
    """The masks of all concepts of an image. Its length is the number of concepts.

    Attributes:
        region_labels: Unsigned integers [height, width], over the part of the image that the classifier sees.
        membership_matrix: bool [concept_count, region_count], True where a concept contains a region.
    """

    region_labels: NDArray[np.unsignedinteger]
    membership_matrix: NDArray[np.bool_]

    @staticmethod
    def from_masks(masks: Iterable[NDArray[np.bool_]]) -> "ConceptMasks":
        """Build the regions from bool masks [height, width] of one size.

        Raises:
            InvalidArgumentError: There is no mask, or there are more than `MAX_CONCEPTS`.
        """
        region_labels = np.zeros((), np.intp)
        membership_matrix = np.zeros((0, 1), bool)
        for mask in masks:
            check_concept_count(len(membership_matrix) + 1)
            # Region r splits into 2r outside the mask and 2r + 1 inside it. Empty halves are dropped.
            split_labels = 2 * region_labels + mask
            is_present = np.bincount(split_labels.ravel()) > 0
            parent_regions, is_inside = np.divmod(np.flatnonzero(is_present), 2)
            region_labels = (np.cumsum(is_present) - 1)[split_labels]
            membership_matrix = np.vstack([membership_matrix[:, parent_regions], is_inside == 1])
        if not len(membership_matrix):
            raise InvalidArgumentError(
                "`masks=` contains no masks. Pass at least one, or omit it to use the segmenter."
            )
        return ConceptMasks(region_labels.astype(np.min_scalar_type(region_labels.max())), membership_matrix)

    def __len__(self) -> int:
        return len(self.membership_matrix)

    @property
    def areas(self) -> NDArray[np.float64]:
        """float64 [concept_count]: the fraction of the pixels that each concept covers."""
        return self.compute_area_fraction(self.membership_matrix)

    def get_mask(self, index: int) -> NDArray[np.bool_]:
        """Return the mask of concept `index`, bool [height, width]."""
        return self.membership_matrix[index][self.region_labels]

    def compute_box(self, index: int, region: Box) -> Box:
        """Return a concept's bounding box in the image's coordinates, or all zeros if its mask is empty.

        Args:
            index: The concept's index.
            region: The box of the image that `region_labels` covers.
        """
        mask = self.get_mask(index)
        columns = np.flatnonzero(mask.any(0)).tolist()
        rows = np.flatnonzero(mask.any(1)).tolist()
        if not rows:
            return (0.0, 0.0, 0.0, 0.0)
        return map_box_to_image((columns[0], rows[0], columns[-1] + 1, rows[-1] + 1), mask.shape, region)

    def compute_area_fraction(self, region_sets: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Return the fraction of the pixels that each of `region_sets`, bool [..., region_count], covers."""
        pixel_counts = np.bincount(self.region_labels.ravel(), minlength=self.membership_matrix.shape[1])
        return region_sets @ pixel_counts / self.region_labels.size

    def get_visible_regions(self, coalitions: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return the regions that each coalition shows: those of its concepts, and those of no concept.

        Args:
            coalitions: bool [coalition_count, concept_count].

        Returns:
            bool [coalition_count, region_count].
        """
        return (coalitions @ self.membership_matrix) | ~self.membership_matrix.any(0)


@dataclass(frozen=True, eq=False)
class Concept:
    """One concept of an EEAC explanation.

    Attributes:
        index: Its index among the masks, in the order in which they were given or segmented.
        value: Its Shapley value, in units of the target's score.
        error: The half-width of the value's 95% interval. None for the paper's surrogates, which provide none.
        area: The fraction of the classifier's input that it covers.
        box: Its bounding box (x0, y0, x1, y1) in the upright image.
        concepts: The masks of all concepts of the explanation.
        view: Maps the classifier's input to the image.
    """

    index: int
    value: float
    error: float | None
    area: float
    box: Box
    concepts: ConceptMasks = field(repr=False)
    view: View = field(repr=False)

    @property
    def mask(self) -> NDArray[np.bool_]:
        """bool [height, width] of the upright image, computed on each access."""
        return self.view.upsample(self.concepts.get_mask(self.index))


def check_concept_count(concept_count: int) -> None:
    """Raise InvalidArgumentError if `concept_count` exceeds `MAX_CONCEPTS`."""
    if concept_count > MAX_CONCEPTS:
        raise InvalidArgumentError(
            f"There are more than {MAX_CONCEPTS} concepts, the limit. Merge or drop the small masks."
        )


def resize_masks(masks: Iterable[NDArray[np.bool_]], size: tuple[int, int]) -> Iterator[NDArray[np.uint8]]:
    """Yield each bool mask resized bicubically to `size`, which is (height, width), as uint8 from 0 to 255."""
    for mask in masks:
        image = Image.fromarray(mask).convert("L")
        yield np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC))


def convert_partition(labels: NDArray, size: tuple[int, int]) -> ConceptMasks:
    """Resize a partition with smooth boundaries: each pixel gets the label whose resized mask is strongest there.

    Args:
        labels: A label map with consecutive labels from 0, at most 256 of them.
        size: The classifier's input (height, width).

    Returns:
        One concept for each label that still has a pixel.
    """
    max_weights = np.zeros(size, np.uint8)
    resized_labels = np.zeros(size, np.uint8)
    masks = (labels == label for label in range(labels.max() + 1))
    for label, weights in enumerate(resize_masks(masks, size)):
        resized_labels[weights > max_weights] = label
        max_weights = np.maximum(max_weights, weights)
    present_labels = np.flatnonzero(np.bincount(resized_labels.ravel()))
    return ConceptMasks.from_masks(resized_labels == label for label in present_labels)


def binarize_mask(mask: NDArray) -> NDArray[np.bool_]:
    """Convert a mask whose values are 0, 1 or 255 to bool.

    Raises:
        InvalidArgumentError: The mask has any other value.
    """
    if mask.dtype != bool:
        invalid_values = mask[~np.isin(mask, (0, 1, 255))]
        if len(invalid_values):
            raise InvalidArgumentError(
                f"A mask's values must be 0 or 1, got {invalid_values[0]!s}. Threshold it, or pass a label map."
            )
    return mask != 0
