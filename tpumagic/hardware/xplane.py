"""What an XPlane profile says about the devices: when they worked, and on what. Pure; runs in the reader's child."""

import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

from tpumagic.hardware.children import enter_child, publish
from tpumagic.timeline.intervals import union

RESULT_FILE = "trace.json"
COSTLIEST_OPS = 10
_STRETCHES = 100  # of the curve of device use

_PLANE_NAMES = ("/host:", "/device:", "Task Environment")
_TPU_PLANE = re.compile(r"/device:(TPU:\d+)")
# These span the ops that they run, so they are busy time but not a cost of their own.
_HLO_CONTAINER = re.compile(r"%?(while|call|cond|conditional)\b|.*? (while|call|conditional)\(")
# A program on the CPU goes on in worker threads after the events of its ops have closed; these spans wait for it.
_CPU_PROGRAM = ("ThunkExecutor::Execute", "CpuExecutable::Execute")
_TF_OP = re.compile(r"[^:\s]+:(?P<type>\w+)")
_TF_XLA_PROGRAM = re.compile(r"__inference|_?Xla(Run|Launch)")
# Fetching input is waiting, and a call or a loop may hold such a wait.
_TF_NO_WORK = re.compile(
    r"Iterator|Dataset|PartitionedCall|RemoteCall|^_?(Stateless)?(While|If|Case)$|Recv$|XlaCompile"
)


class Event(Protocol):
    """As `jax.profiler.ProfileEvent`."""

    name: str
    start_ns: float
    duration_ns: float
    stats: Iterable[tuple[str, Any]]


class Line(Protocol):
    name: str
    events: Iterable[Event]


class Plane(Protocol):
    name: str
    lines: Iterable[Line]
    stats: Iterable[tuple[str, Any]]


@dataclass(frozen=True)
class Span:
    start_ns: float
    end_ns: float
    op: str | None = None  # None for busy time that belongs to no single op


@dataclass
class Measurement:
    """Seconds and counts are means over the devices, each measured from its first op to its last."""

    window_seconds: float = 0.0
    busy_seconds: float = 0.0
    busy_fractions: dict[str, float] = field(default_factory=dict)  # by device
    ops: list[tuple[str, float, int]] = field(default_factory=list)  # name, seconds, count
    use: list[tuple[float, float]] = field(default_factory=list)  # the second at which a stretch ends, its busy share
    device_type: str | None = None  # such as "TPU v6 Lite"
    started_ns: int | None = None  # since 1970


def _tpu_spans(plane: Plane) -> Iterator[Span]:
    for line in plane.lines:
        if line.name == "XLA Ops":  # "Async XLA Ops" run beside these, and also while the core waits
            for event in line.events:
                op = None if _HLO_CONTAINER.match(event.name) else event.name.partition(" = ")[0].lstrip("%")
                yield Span(event.start_ns, event.start_ns + event.duration_ns, op)


def _cpu_spans(plane: Plane) -> Iterator[Span]:
    launched: list[tuple[object, Span]] = []
    end_marks: dict[object, tuple[float, list[float]]] = {}
    for line in plane.lines:
        if line.name.startswith("tf_data"):  # the input pipeline's threads
            continue
        op_starts_ns: list[float] = []
        for event in line.events:
            name, start_ns, end_ns = event.name, event.start_ns, event.start_ns + event.duration_ns
            if name.startswith(_CPU_PROGRAM):
                yield Span(start_ns, end_ns)
            elif name.startswith("end: "):
                # XLA marks an op's true end with a second event, linked by producer (_p) and consumer (_c) ids.
                end_marks[name.removeprefix("end: "), dict(event.stats).get("_c")] = end_ns, op_starts_ns
            elif tf_op := _TF_OP.fullmatch(name):
                if not _TF_NO_WORK.search(tf_op["type"]):
                    yield Span(start_ns, end_ns, None if _TF_XLA_PROGRAM.match(tf_op["type"]) else name)
            elif "hlo_op" in (stats := dict(event.stats)):
                op = None if _HLO_CONTAINER.match(name) else name
                launched.append(((name, stats.get("_p", "unlinked")), Span(start_ns, end_ns, op)))
                op_starts_ns.append(start_ns)
        op_starts_ns.sort()
    for link, span in launched:
        marked_ns, op_starts_ns = end_marks.get(link, (span.end_ns, []))
        yield Span(span.start_ns, marked_ns)
        # The thread that finishes an op runs the ops that waited for it before it leaves the mark.
        follower = bisect_right(op_starts_ns, span.start_ns)
        finished_ns = min([marked_ns, *op_starts_ns[follower : follower + 1]])
        yield Span(span.start_ns, max(span.end_ns, finished_ns), span.op)


def _use_curve(busy: Sequence[Sequence[tuple[float, float]]]) -> list[tuple[float, float]]:
    first_ns, last_ns = min(device[0][0] for device in busy), max(device[-1][1] for device in busy)
    stretch_ns = (last_ns - first_ns) / _STRETCHES
    shares = [0.0] * _STRETCHES
    for device in busy:
        for start_ns, end_ns in device:
            start, end = (start_ns - first_ns) / stretch_ns, (end_ns - first_ns) / stretch_ns
            for left, right in pairwise([start, *range(int(start) + 1, int(end) + 1), end]):
                shares[min(int(left), _STRETCHES - 1)] += (right - left) / len(busy)
    return [((index + 1) * stretch_ns / 1e9, min(share, 1.0)) for index, share in enumerate(shares)]


def measure(planes: list[Plane]) -> Measurement:
    """The TPU's cores if any of them ran an op; otherwise the CPU, as one device."""
    stats = {name: value for plane in planes for name, value in plane.stats}
    result = Measurement(started_ns=int(stats.get("profile_start_time", 0)) or None)
    cores = {name[1]: _tpu_spans(plane) for plane in planes if (name := _TPU_PLANE.fullmatch(plane.name))}
    host = {"CPU": (span for plane in planes if plane.name == "/host:CPU" for span in _cpu_spans(plane))}
    for candidates in (cores, host):
        timed = {name: [span for span in spans if span.end_ns > span.start_ns] for name, spans in candidates.items()}
        if devices := {name: spans for name, spans in timed.items() if spans}:
            break
    else:
        return result
    if candidates is cores:
        result.device_type = stats.get("device_type_string")

    busy = {name: union((span.start_ns, span.end_ns) for span in spans) for name, spans in devices.items()}
    for device, intervals in busy.items():
        window_ns, busy_ns = intervals[-1][1] - intervals[0][0], sum(end - start for start, end in intervals)
        result.busy_fractions[device] = busy_ns / window_ns
        result.window_seconds += window_ns / 1e9 / len(busy)
        result.busy_seconds += busy_ns / 1e9 / len(busy)
    result.use = _use_curve(list(busy.values()))

    op_ns: dict[str, float] = {}
    op_counts: Counter[str] = Counter()
    for span in (span for spans in devices.values() for span in spans):
        if span.op:
            op_ns[span.op] = op_ns.get(span.op, 0) + span.end_ns - span.start_ns
            op_counts[span.op] += 1
    costliest = sorted(op_ns, key=op_ns.__getitem__, reverse=True)[:COSTLIEST_OPS]
    result.ops = [(op, op_ns[op] / 1e9 / len(busy), max(1, round(op_counts[op] / len(busy)))) for op in costliest]
    return result


def serve(read_planes: Callable[[Path], list[Any]]) -> None:
    """The body of a reader's child process. `read_planes` gives no planes for a file that is not a profile."""
    folder, (path,) = enter_child()
    planes = [plane for plane in read_planes(Path(path)) if plane.name.startswith(_PLANE_NAMES)]
    publish(folder / RESULT_FILE, json.dumps(asdict(measure(planes)) if planes else None))
