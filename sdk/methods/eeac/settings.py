"""EEAC's settings."""

from dataclasses import dataclass, fields
from numbers import Integral
from typing import Literal, get_args, get_origin

from sdk.core.files import PathLike
from sdk.errors import InvalidArgumentError

MAX_BUDGET = 1 << 20
MAX_PAPER_BUDGET = 20_000  # fitting a paper surrogate holds every class's score for every call in memory
MAX_PERMUTATIONS = 1 << 20


@dataclass(frozen=True)
class EEAC:
    """The settings of EEAC. Pass an instance as `method=`.

    Attributes:
        budget: The maximum number of classifier calls. The default is 32 plus 4 per concept, or the paper's 2,500 for
            its surrogates.
        surrogate: The model of the game: "gp" for the Gaussian process, or one of the paper's networks.
        seed: The seed of all random sampling.
        fill: What replaces the pixels of a hidden concept.
        prompts: "coverage" gives concepts that partition the image. "grid" gives the paper's overlapping masks, from
            a 32 × 32 grid of points.
        segmenter: A directory that `sidelight export-sam -o` wrote. The default is the segmenter in the cache.
        permutations: The number of permutations that are sampled to estimate the Shapley values of a paper surrogate,
            or None for the default. It does not apply to "gp".

    Raises:
        InvalidArgumentError: If a value is out of range.
    """

    budget: int | None = None
    surrogate: Literal["gp", "linear", "tanh", "relu", "sigmoid"] = "gp"
    seed: int = 0
    fill: Literal["black", "blur", "mean"] = "black"
    prompts: Literal["coverage", "grid"] = "coverage"
    segmenter: PathLike | None = None
    permutations: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            choices = get_args(field.type)
            if get_origin(field.type) is Literal and value not in choices:
                raise InvalidArgumentError(f"{field.name} must be one of {', '.join(choices)}; got {value!r}.")
        check_budget(self.budget, MAX_BUDGET if self.surrogate == "gp" else MAX_PAPER_BUDGET, self.seed)
        _check_optional_count("permutations", self.permutations, 1, MAX_PERMUTATIONS)
        if self.permutations is not None and self.surrogate == "gp":
            raise InvalidArgumentError(
                f"`permutations={self.permutations}` applies only to the paper's surrogates. "
                'Omit it, or select one, such as `surrogate="linear"`.'
            )


def check_budget(budget: int | None, max_budget: int, seed: int) -> None:
    """Raise InvalidArgumentError unless `budget` is None or in [2, `max_budget`], and `seed` is non-negative."""
    _check_optional_count("budget", budget, 2, max_budget)
    if not isinstance(seed, Integral) or seed < 0:
        raise InvalidArgumentError(f"seed must be a non-negative integer, got {seed!r}.")


def _check_optional_count(name: str, value: int | None, min_value: int, max_value: int) -> None:
    if value is not None and not (isinstance(value, Integral) and min_value <= value <= max_value):
        raise InvalidArgumentError(f"{name} must be an integer from {min_value} to {max_value:,}, got {value!r}.")
