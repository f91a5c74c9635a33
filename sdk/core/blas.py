"""A temporary limit of one thread for the BLAS of NumPy and SciPy.

On small matrices more threads gain nothing, and they keep spinning afterwards on cores that the classifier needs.
The setting is process-wide, so it is reference-counted: it holds until the last concurrent caller exits.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import threadpoolctl

_get_controller = functools.cache(threadpoolctl.ThreadpoolController)
_lock = threading.Lock()
_active_limit = ExitStack()
_caller_count = 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread inside the block. It is thread-safe and reentrant."""
    global _caller_count
    with _lock:
        if _caller_count == 0:
            _active_limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _caller_count += 1
    try:
        yield
    finally:
        with _lock:
            _caller_count -= 1
            if _caller_count == 0:
                _active_limit.close()
