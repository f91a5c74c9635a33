"""Output: one line for each metric, beside its targets."""

import math
import operator
import statistics
from collections.abc import Iterable

Target = tuple[str, float]
"""A comparison and its limit, such as ("<=", 7)."""

_COMPARISONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}
_NORMAL_QUANTILE_95 = 1.96


def print_heading(title: str) -> None:
    print(f"\n{title}", flush=True)


def print_metric(name: str, value: float, unit: str = "", *targets: Target) -> None:
    """Print a value, and whether it meets all `targets`."""
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}.")
    line = f"{name:<72}{value:>10.4g} {unit}"
    if targets:
        is_met = all(_COMPARISONS[comparison](value, limit) for comparison, limit in targets)
        description = " and ".join(f"{comparison} {limit:.4g}" for comparison, limit in targets)
        line += f"   target {description}: {'met' if is_met else 'MISSED'}"
    print(line, flush=True)


def print_percentage(name: str, fractions: Iterable[float], *targets: Target) -> None:
    """Print the mean of `fractions` in percent, with their count and the half-width of its 95% interval."""
    percentages = [100 * float(fraction) for fraction in fractions]
    if not percentages:
        print(f"{name}: no samples", flush=True)
        return
    unit = "%"
    if len(percentages) > 1:
        unit += f" ± {_NORMAL_QUANTILE_95 * statistics.stdev(percentages) / math.sqrt(len(percentages)):.1f}"
    print_metric(f"{name} (n={len(percentages)})", statistics.fmean(percentages), unit, *targets)
