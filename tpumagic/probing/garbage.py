"""Pausing the garbage collector, and making its work visible.

Python 3.11 collects garbage in the middle of C calls, and a finalizer can then let another thread run.
That crashes a read of that thread's frames (python/cpython#106883), and breaks `ast.parse` (python/cpython#106905).
"""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_is_paused = False


@contextmanager
def collection_paused() -> Iterator[None]:
    global _is_paused
    if sys.version_info >= (3, 12) or not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        gc.enable()
        _is_paused = False


def resume_collection() -> None:
    """For a child that was forked in the middle of another thread's pause."""
    global _is_paused
    if _is_paused:
        gc.enable()
        _is_paused = False


def with_a_frame(collect: Callable[..., int]) -> Callable[..., int]:
    """`gc.collect` is written in C. A landmark needs a frame, or a library's finalizer would pass for its real work."""

    def collect_garbage(*args: Any, **kwargs: Any) -> int:
        __tracebackhide__ = True
        return collect(*args, **kwargs)

    return collect_garbage
