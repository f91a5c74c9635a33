"""Time measurement."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

Job = Callable[[], object]

_CALLS_PER_ROUND = 5  # consecutive calls keep the CPU's caches as warm as in production


def measure_seconds(function: Callable[..., object], *arguments: Any) -> float:
    """Return the wall time of one call."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def call_with_cpu_time(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    """Return a call's result and its CPU seconds, which do not depend on the machine's load."""
    start_time = time.process_time()
    result = function(*arguments, **keywords)
    return result, time.process_time() - start_time


def compare_latencies(jobs: Mapping[str, Job], call_count: int, pause_seconds: float = 0) -> dict[str, float]:
    """Return each short job's median milliseconds.

    The jobs are interleaved, so a drift in the machine's speed affects all alike. `pause_seconds` lets one library's
    idle threads stop spinning before the next is timed.
    """
    durations: dict[str, list[float]] = {name: [] for name in jobs}
    for completed_count in range(0, call_count, _CALLS_PER_ROUND):
        for name, job in jobs.items():
            time.sleep(pause_seconds)
            job()
            durations[name] += [
                measure_seconds(job) for _ in range(min(_CALLS_PER_ROUND, call_count - completed_count))
            ]
    return {name: 1000 * statistics.median(values) for name, values in durations.items()}


def compare_durations(jobs: Mapping[str, Job], round_count: int) -> dict[str, float]:
    """Return each long job's median seconds over interleaved rounds, with no warm-up."""
    rounds = [{name: measure_seconds(job) for name, job in jobs.items()} for _ in range(round_count)]
    return {name: statistics.median(durations[name] for durations in rounds) for name in jobs}
