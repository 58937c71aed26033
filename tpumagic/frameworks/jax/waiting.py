"""Seeing JAX's calls finish, by waiting for one output of each on the watcher's thread."""

import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

from tpumagic.events import UNTIMED_CALL_SECONDS, Busy
from tpumagic.frameworks.common.probe import Lane
from tpumagic.frameworks.common.watcher import Watcher

Then = Callable[[Any], None]


class Waiter:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._unwatched_since: float | None = None
        self._previous: tuple[object, float, weakref.ref[Any]] | None = None

    def watch(self, lane: Lane, submitted: float, array: Any, program: object = None, then: Then | None = None) -> None:
        """Emit the call's interval once `array` is ready, and pass the array to `then`."""
        previous, self._previous = self._previous, (program, submitted, weakref.ref(array)) if program else None
        finished = perf_counter() if _is_ready(array) else None
        # The watcher's own delay would make a stream of tiny calls look like unbroken work. If this program's
        # previous run is over already, it was one of those.
        if previous and previous[0] is program and submitted - previous[1] < UNTIMED_CALL_SECONDS:
            earlier = previous[2]()
            finished = finished or (submitted if earlier is None or _is_ready(earlier) else None)
        if finished and not then:
            lane.emit(Busy(submitted, finished))
        else:
            self._watcher.put(submitted, self._wait, lane, submitted, finished, array, then)

    def _wait(self, lane: Lane, submitted: float, finished: float | None, array: Any, then: Then | None) -> None:
        start = self._unwatched_since or submitted
        try:
            array.block_until_ready()
        except RuntimeError:
            # Donated to a later step, whose end will stand for both. A failed step is the user's to see.
            self._unwatched_since = start if array.is_deleted() else None
            return
        self._unwatched_since = None
        lane.emit(Busy(start, finished or perf_counter()))
        if then:
            then(array)


def _is_ready(array: Any) -> bool:
    return not array.is_deleted() and bool(array.is_ready())
