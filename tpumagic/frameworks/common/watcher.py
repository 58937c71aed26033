"""Waits for device results on a thread of its own, so that the training thread never has to."""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from tpumagic.frameworks.common.shield import Shield

MOST_PENDING = 4096


class Watcher:
    def __init__(self, shield: Shield) -> None:
        self._shield = shield
        self._jobs: SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]] | None] = SimpleQueue()
        self._submit_times: deque[float] = deque()
        self._do = shield.guard("read a value from the device", lambda job, arguments: job(*arguments))
        self._abandoned = False
        self._thread = threading.Thread(target=self._work, name="tpumagic-watcher", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def put(self, submitted: float, job: Callable[..., object], *arguments: Any) -> None:
        if len(self._submit_times) >= MOST_PENDING:
            self._shield.note("Some samples were dropped, because results came faster than they could be read.")
            return
        self._submit_times.append(submitted)
        self._jobs.put((job, arguments))

    def oldest_pending(self) -> float | None:
        """When the work now being waited for was submitted. Nothing after that is known yet."""
        try:
            return self._submit_times[0]
        except IndexError:
            return None

    def finish(self, timeout_seconds: float | None) -> None:
        self._jobs.put(None)
        try:
            if self._thread.is_alive():
                self._thread.join(timeout_seconds)
        finally:
            self._abandoned = True

    def _work(self) -> None:
        while (item := self._jobs.get()) and not self._abandoned:
            self._do(*item)
            del item  # it holds one of the user's tensors
            self._submit_times.popleft()
