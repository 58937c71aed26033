"""Waits for device results on a thread of its own, so that the training thread never has to."""

import math
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from tpumagic.frameworks.common.shield import Shield

MOST_PENDING = 4096
READS_AT_ONCE = 256

Read = tuple[Callable[..., object], tuple[Any, ...]]


class Watcher:
    """Waking its thread costs the training thread more than all else that we do, so the sampler does that if it can."""

    def __init__(self, shield: Shield) -> None:
        self._shield = shield
        self._jobs: deque[tuple[float, Callable[..., object], tuple[Any, ...]]] = deque()
        self._reads: deque[Read] = deque()
        self._starting_reads = threading.Lock()
        self._bell: SimpleQueue[bool] = SimpleQueue()  # False ends the thread
        self._is_asleep = self._abandoned = False
        self._do = shield.guard("read a value from the device", lambda job, arguments: job(*arguments))
        self._thread = threading.Thread(target=self._work, name="tpumagic-watcher", daemon=True)
        self.woken_within_seconds = math.inf  # set by the thread that promises to call `wake` that often

    def start(self) -> None:
        self._thread.start()

    def put(self, submitted: float, job: Callable[..., object], *arguments: Any, lasts_seconds: float = 0) -> None:
        """`lasts_seconds` is the least time for which the job is expected to wait for the device."""
        if len(self._jobs) >= MOST_PENDING:
            self._shield.note("Some samples were dropped, because results came faster than they could be read.")
            return
        self._jobs.append((submitted, job, arguments))
        if lasts_seconds <= self.woken_within_seconds:
            self.wake()

    def wake(self) -> None:
        if self._is_asleep and self._jobs:
            self._is_asleep = False
            self._bell.put(True)

    def read_later(self, read: Callable[..., object], *arguments: Any) -> None:
        """For a job that times nothing. These are done several times a second, in order."""
        self._reads.append((read, arguments))
        if len(self._reads) % READS_AT_ONCE == 0:
            self.start_reads()

    def start_reads(self) -> None:
        with self._starting_reads:
            if reads := [self._reads.popleft() for _ in range(len(self._reads))]:
                self.put(perf_counter(), self._read_all, reads)

    def _read_all(self, reads: list[Read]) -> None:
        for read in reads:
            self._do(*read)

    def oldest_pending(self) -> float | None:
        """When the work now being waited for was submitted. Nothing after that is known yet."""
        try:
            return self._jobs[0][0]
        except IndexError:
            return None

    def finish(self, timeout_seconds: float | None) -> None:
        try:
            if self._thread.is_alive():
                self.put(perf_counter(), self.start_reads)  # behind the jobs, which may add reads of their own
                self._bell.put(False)
                self._thread.join(timeout_seconds)
        finally:
            self._abandoned = True
            with self._starting_reads:
                self._reads.clear()

    def _work(self) -> None:
        goes_on = True
        while goes_on:
            self._is_asleep = True
            goes_on = bool(self._jobs) or self._bell.get()
            self._is_asleep = False
            while self._jobs and not self._abandoned:
                self._do(*self._jobs[0][1:])
                self._jobs.popleft()
            if self._abandoned:
                goes_on = False
                self._jobs.clear()  # they hold the user's tensors
