"""Joining intervals that overlap."""

import math
from collections.abc import Iterable

from tpumagic.events import Busy


def union(intervals: Iterable[tuple[float, float]], not_before: float = -math.inf) -> list[Busy]:
    merged: list[Busy] = []
    for start, end in sorted(intervals):
        start = max(start, not_before)
        if end < start:
            continue
        if not merged or start > merged[-1].end:
            merged.append(Busy(start, end))
        elif end > merged[-1].end:
            merged[-1] = Busy(merged[-1].start, end)
    return merged
