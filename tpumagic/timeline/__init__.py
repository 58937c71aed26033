"""From intervals to a breakdown of wall time. Pure, and bounded in memory."""

from tpumagic.timeline.gaps import IdleShare
from tpumagic.timeline.timeline import Summary, Timeline

__all__ = ["IdleShare", "Summary", "Timeline"]
