"""The fields of a report. Unknown is always `None`, never 0."""

import json
import os
from dataclasses import dataclass, field
from typing import Any, Literal

# "running" marks the snapshots that feed the live panel.
Status = Literal["running", "finished", "failed", "interrupted", "stopped"]
Severity = Literal["error", "warning", "note"]
IdleSource = Literal["estimate", "counters", "trace"]

CAUSES = ("busy", "startup", "recompile", "input", "sync", "dispatch", "host", "unexplained")


@dataclass(frozen=True)
class Series:
    """A curve over optimizer steps. Long ones keep the lowest, highest and first non-finite value of each stretch."""

    steps: list[int]
    values: list[float]
    source: str = ""  # what was plotted, such as "the tensor given to backward()"


@dataclass(frozen=True)
class TimeSeries:
    """A share from 0 to 1; each value covers the stretch that ends at its `seconds` since the run began."""

    seconds: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str
    fix: str
    line: int | None = None
    seconds_lost: float | None = None


@dataclass(frozen=True)
class LineCost:
    """Idle time charged to one of the user's lines."""

    line: int | None  # of the profiled cell; for code defined elsewhere, the line that called it
    where: str  # "line 3", or "line 7 of train()"
    source: str
    cause: str
    seconds: float


@dataclass(frozen=True)
class DeviceUse:
    name: str
    busy_fraction: float | None = None  # the estimate
    duty_cycle_fraction: float | None = None  # the hardware's counter
    memory_bytes: int | None = None
    memory_limit_bytes: int | None = None


@dataclass(frozen=True)
class HostUse:
    cpu_fraction: float | None = None  # of all cores
    memory_bytes: int | None = None
    memory_limit_bytes: int | None = None


@dataclass(frozen=True)
class OpCost:
    name: str
    seconds: float
    count: int


@dataclass(frozen=True)
class TraceSummary:
    """A window recorded by the framework's own profiler."""

    path: str
    window_seconds: float
    idle_fraction: float | None
    ops: list[OpCost]  # the costliest first
    devices: list[DeviceUse] = field(default_factory=list)
    xprof_command: str = ""


@dataclass(frozen=True)
class Environment:
    platform: str | None = None  # "Kaggle", "Colab", ...
    chip: str | None = None  # the TPU that the host has, such as "v5e"
    device_kind: Literal["TPU", "GPU", "CPU"] | None = None  # where the work ran
    framework: str | None = None  # "Keras on JAX", "torch_xla", ...
    global_batch: int | None = None
    precision: str | None = None
    host_cores: int | None = None
    host_memory_bytes: int | None = None
    host_index: int = 0
    host_count: int = 1
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Report:
    """One run: where its time went, its curves, and what to do about it."""

    name: str
    status: Status
    wall_seconds: float
    breakdown: dict[str, float]  # seconds for each of CAUSES; sums to wall_seconds
    started_at: str | None = None  # ISO 8601, UTC
    steps: int | None = None
    total_steps: int | None = None  # planned, where the loop says so
    epochs: int | None = None  # completed, where the loop says so
    idle_fraction: float | None = None
    idle_source: IdleSource | None = None
    idle_bound: Literal["lower", "upper"] | None = None  # set when idle_fraction is only a bound
    counter_idle_fraction: float | None = None
    devices_used: int | None = None
    devices_available: int | None = None
    flops_per_step: float | None = None  # over all devices
    mxu_fraction: float | None = None  # an estimate
    # loss, val_loss, learning_rate (as applied), intended_learning_rate (where it differs), and logged ones
    series: dict[str, Series] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)  # most serious first
    lines: list[LineCost] = field(default_factory=list)  # costliest first
    device_use: TimeSeries = field(default_factory=TimeSeries)  # busy share over time
    devices: list[DeviceUse] = field(default_factory=list)
    host: HostUse = field(default_factory=HostUse)
    trace: TraceSummary | None = None
    environment: Environment = field(default_factory=Environment)
    error: str | None = None  # "TypeName: message" of what ended the run
    notes: list[str] = field(default_factory=list)  # what could not be measured, and why

    # The imports below are local because each of those modules is built on this one.

    def to_dict(self) -> dict[str, Any]:
        """The report as strict, versioned JSON data."""
        from tpumagic.report.schema import encode

        return encode(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.json`, which `load_report` opens, or `.html`, one self-contained page. The write is atomic."""
        from tpumagic.report.files import check_writable, write_atomically

        target = check_writable(path)
        if target.suffix.lower() == ".html":
            from tpumagic.display.pages import report_page

            write_atomically(target, report_page(self))
        else:
            write_atomically(target, json.dumps(self.to_dict(), allow_nan=False, separators=(",", ":")) + "\n")

    def figure(self) -> Any:
        """Every curve, with all its points, as a plotly `Figure`."""
        from tpumagic.display.figures import report_figure

        return report_figure(self)

    def __repr__(self) -> str:
        from tpumagic.display.text import report_text

        return report_text(self)

    def _repr_html_(self) -> str:
        from tpumagic.display.pages import report_html

        return report_html(self)
