"""How much of the host's processors and memory is in use."""

import psutil

from tpumagic.report import HostUse

# The kernel counts processor time in ticks of 10 ms, so a shorter stretch says nothing.
_SHORTEST_SECONDS_PER_CORE = 0.1


def _cpu_seconds() -> tuple[float, float]:
    """Idle and total seconds since boot, over all cores."""
    times = psutil.cpu_times()._asdict()
    guests = times.get("guest", 0) + times.get("guest_nice", 0)  # Linux counts these in user time as well
    return times["idle"] + times.get("iowait", 0), sum(times.values()) - guests


class HostMeter:
    """Each `read()` covers the time since the one before, whichever thread makes it.

    `psutil.cpu_percent` keeps its baseline per thread and shares it with the user's own calls.
    """

    def __init__(self) -> None:
        self._baseline = _cpu_seconds()
        self._cpu_fraction: float | None = None

    def read(self) -> HostUse:
        now = _cpu_seconds()
        idle_seconds, total_seconds = now[0] - self._baseline[0], now[1] - self._baseline[1]
        if total_seconds >= _SHORTEST_SECONDS_PER_CORE * (psutil.cpu_count() or 1):
            self._baseline, self._cpu_fraction = now, min(1.0, max(0.0, 1 - idle_seconds / total_seconds))
        memory = psutil.virtual_memory()
        return HostUse(self._cpu_fraction, memory.total - memory.available, memory.total)
