"""Waits for device results on a thread of its own, so that the training thread never has to."""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from tpumagic.frameworks.common.shield import Shield

MOST_PENDING = 4096
READS_AT_ONCE = 256

Job = tuple[Callable[..., object], tuple[Any, ...]]


class Watcher:
    def __init__(self, shield: Shield) -> None:
        self._shield = shield
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._reads: deque[Job] = deque()
        self._starting_reads = threading.Lock()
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

    def read_later(self, read: Callable[..., object], *arguments: Any) -> None:
        """For a job that times nothing. Waking this thread at every step would cost more than all else that we do."""
        self._reads.append((read, arguments))
        if len(self._reads) % READS_AT_ONCE == 0:
            self.start_reads()

    def start_reads(self) -> None:
        with self._starting_reads:  # they must stay in order
            if reads := [self._reads.popleft() for _ in range(len(self._reads))]:
                self.put(perf_counter(), self._read_all, reads)

    def _read_all(self, reads: list[Job]) -> None:
        for read in reads:
            self._do(*read)

    def oldest_pending(self) -> float | None:
        """When the work now being waited for was submitted. Nothing after that is known yet."""
        try:
            return self._submit_times[0]
        except IndexError:
            return None

    def finish(self, timeout_seconds: float | None) -> None:
        self.start_reads()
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
