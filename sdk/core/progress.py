"""Progress bars."""

import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

# In seconds. A log file retains every update, so it receives few.
_TERMINAL_DELAY = 1
_TERMINAL_UPDATE_INTERVAL = 0.2
_LOG_DELAY = 5
_LOG_UPDATE_INTERVAL = 30


def track_progress(items: Iterable[T], title: str, total: int | None = None, unit: str = "image") -> Iterable[T]:
    """Wrap `items` in a progress bar on stderr. The bar appears after a delay, so a short loop prints nothing.

    Args:
        items: The iterable to track.
        title: The text before the bar.
        total: The number of items, if `items` has no length.
        unit: The name of one item, for the rate.
    """
    from tqdm.auto import tqdm

    if sys.stderr.isatty():
        return tqdm(items, title, total, unit=unit, delay=_TERMINAL_DELAY, mininterval=_TERMINAL_UPDATE_INTERVAL)
    return tqdm(items, title, total, unit=unit, delay=_LOG_DELAY, mininterval=_LOG_UPDATE_INTERVAL)
