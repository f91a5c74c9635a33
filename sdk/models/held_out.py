"""The statistics of a SIDE model's held-out images, which its card stores for `DriftMonitor`.

The field names and the values of `Signal` are stored JSON keys.
"""

from dataclasses import dataclass
from typing import Annotated, Literal, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

Signal = Literal["novelty", "unknown", "undecided", "evidence", "prototype_use"]
"""A value of one image: its novelty; 1 if its status is "unknown"; 1 if it is not "decided"; the sum of the top class's
contributions; and the result of `compute_profile_distance`."""
SIGNALS: tuple[Signal, ...] = get_args(Signal)


@dataclass(frozen=True)
class SignalStatistics:
    """The distribution of one signal.

    Attributes:
        image_count: The number of images that it was estimated from.
        mean: Its mean.
        variance: Its variance.
        class_means: Its mean for each predicted class, or None if those are not known.
    """

    image_count: Annotated[int, msgspec.Meta(ge=1)]
    mean: float
    variance: Annotated[float, msgspec.Meta(ge=0)]
    class_means: tuple[float, ...] | None


@dataclass(frozen=True)
class HeldOutStatistics:
    """What a SIDE model returns for ordinary images.

    Attributes:
        class_counts: The number of images that were predicted as each class.
        profiles: For each class, the mean fraction of its evidence that each of its prototypes supplies, in the order
            of the scores sheet.
        signals: The distribution of each signal.
    """

    class_counts: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    profiles: tuple[tuple[float, ...], ...]
    signals: dict[Signal, SignalStatistics]

    def matches_sheet(self, row_lengths: list[int]) -> bool:
        """Return whether the statistics are complete for a scores sheet with these numbers of prototypes by class."""
        tables = [self.class_counts, *(statistics.class_means for statistics in self.signals.values())]
        return (
            self.signals.keys() == set(SIGNALS)
            and any(self.class_counts)
            and [len(profile) for profile in self.profiles] == row_lengths
            and all(table is None or len(table) == len(row_lengths) for table in tables)
        )


def compute_evidence_fractions(contributions: NDArray) -> NDArray[np.float64]:
    """Return the fraction of the evidence that each of `contributions` [..., prototypes] supplies, or 0 if none."""
    magnitudes = np.abs(contributions, dtype=np.float64)
    return magnitudes / np.maximum(magnitudes.sum(-1, keepdims=True), np.finfo(np.float32).tiny)


def compute_profile_distance(fractions: NDArray, profile: NDArray) -> NDArray[np.float64]:
    """Return the fraction of a class's usual evidence, `profile`, that `fractions` [..., prototypes] lacks."""
    return np.maximum(profile - fractions, 0).sum(-1)
