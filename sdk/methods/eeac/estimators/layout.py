"""The geometry that the Gaussian process's prior uses: large concepts matter more, and adjacent concepts interact."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sdk.methods.eeac.concepts import ConceptMasks

_REGION_PAIRS_PER_CHUNK = 8192  # bounds the memory when overlapping masks create many regions


@dataclass(frozen=True)
class ConceptLayout:
    """The areas and adjacency of concepts. Its length is the number of concepts.

    Attributes:
        areas: float64 [concept_count], as fractions of the image.
        border_lengths: Symmetric float64 [concept_count, concept_count], the shared boundaries in pixels.
    """

    areas: NDArray[np.float64]
    border_lengths: NDArray[np.float64]

    @staticmethod
    def from_concepts(concepts: ConceptMasks) -> "ConceptLayout":
        """Measure the layout of `concepts`."""
        labels = concepts.region_labels.astype(np.int64)
        membership = concepts.membership_matrix
        region_count = membership.shape[1]
        adjacent_labels = ((labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1]))
        pair_keys = [(first * region_count + second)[first != second] for first, second in adjacent_labels]
        region_pairs, pair_lengths = np.unique(np.concatenate(pair_keys), return_counts=True)
        border_lengths = np.zeros((len(concepts), len(concepts)))
        for start in range(0, len(region_pairs), _REGION_PAIRS_PER_CHUNK):
            chunk = slice(start, start + _REGION_PAIRS_PER_CHUNK)
            first_regions, second_regions = np.divmod(region_pairs[chunk], region_count)
            first_lengths = np.where(membership[:, first_regions], pair_lengths[chunk].astype(float), 0)
            border_lengths += first_lengths @ membership[:, second_regions].T
        return ConceptLayout(concepts.areas, border_lengths + border_lengths.T)

    def __len__(self) -> int:
        return len(self.areas)

    def select_concepts(self, indices: NDArray) -> "ConceptLayout":
        """Return the layout of only the concepts at `indices`."""
        return ConceptLayout(self.areas[indices], self.border_lengths[np.ix_(indices, indices)])
