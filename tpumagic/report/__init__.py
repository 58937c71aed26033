"""What one run measured, as plain data."""

from tpumagic.report.model import (
    CAUSES,
    DeviceUse,
    Environment,
    Finding,
    HostUse,
    LineCost,
    OpCost,
    Report,
    Series,
    TimeSeries,
    TraceSummary,
)

__all__ = [
    "CAUSES",
    "DeviceUse",
    "Environment",
    "Finding",
    "HostUse",
    "LineCost",
    "OpCost",
    "Report",
    "Series",
    "TimeSeries",
    "TraceSummary",
]
