"""Walks a run from start to end, giving each moment exactly one cause."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from tpumagic.curves import BusyShares
from tpumagic.events import Busy, Doubt, Pause, Sample, Site, TimeEvent
from tpumagic.report import TimeSeries
from tpumagic.report.model import breakdown_of
from tpumagic.timeline.gaps import MOST_ENTRIES, Gaps, IdleShare
from tpumagic.timeline.intervals import union
from tpumagic.timeline.marks import Marks
from tpumagic.timeline.replay import Replay

MOST_PENDING_SAMPLES = 20_000


@dataclass(frozen=True)
class Summary:
    wall_seconds: float
    breakdown: dict[str, float]
    idle_fraction: float | None
    shares: list[IdleShare]
    device_use: TimeSeries
    doubt: Doubt
    stretches: int  # of unbroken work
    unsettled_startup_seconds: float = 0.0  # in first compiles, which may follow a mark that is not yet passed

    @property
    def steady_seconds(self) -> float:
        return self.wall_seconds - self.breakdown["startup"]


class Timeline:
    """Events may come in any order. `settle` folds old ones into totals; later word about settled time is ignored."""

    def __init__(self, start: float) -> None:
        self._start = self._settled = start
        self._busy: list[Busy] = []
        self._pauses: list[Pause] = []
        self._samples: list[Sample] = []
        self._saw_work = False
        self._busy_seconds = self._startup_seconds = 0.0
        self._paused: dict[tuple[str, Site | None], tuple[float, int]] = {}
        self._gaps = Gaps()
        self._use = BusyShares()
        self._replay = Replay()
        self._less_seconds = self._more_seconds = 0.0
        self._stretches = 0
        self.marks = Marks()

    @property
    def settled(self) -> float:
        return self._settled

    def add(self, event: TimeEvent) -> None:
        if isinstance(event, Busy):
            self._busy.append(event)
        elif isinstance(event, Doubt):
            self._less_seconds += event.less_seconds
            self._more_seconds += event.more_seconds
        elif isinstance(event, Pause):
            self._pauses.append(event)
        elif not isinstance(event, Sample):
            self._replay.add(event)
        else:
            self._samples.append(event)
            if len(self._samples) > MOST_PENDING_SAMPLES:
                self._samples = [sample._replace(seconds=sample.seconds * 2) for sample in self._samples[::2]]

    def settle(self, until: float, final: bool = False) -> None:
        """Fold in all that is before `until`, short of a last gap whose end is not yet known."""
        for event in self._replay.release(until, final):
            self.add(event)
        if self._replay.held:
            until = min(until, self._replay.held[0].submitted)
        self._samples.sort(key=_time)
        self._pauses.sort(key=_start)
        stretches = union(self._busy, self._settled)
        self._busy = [stretch for stretch in stretches if stretch.end > until]
        for start, end in stretches:
            if start > until:
                break
            end = min(end, until)
            if not self._saw_work:
                self._startup_seconds, self._saw_work = start - self._start, True
                self.marks.count("startup", self._start, start)
            elif start > self._settled:
                self._add_gap(self._settled, start)
                self._stretches += 1
            self._busy_seconds += end - start
            self.marks.count("busy", start, end)
            self._use.add(start - self._start, end - self._start)
            self._gaps.add_busy_samples(self._samples_in(start, end))
            self._settled = end
        del self._samples[: bisect_left(self._samples, self._settled, key=_time)]
        self._pauses = [pause for pause in self._pauses if pause.end > self._settled]

    def finish(self, end: float) -> Summary:
        self.settle(end, final=True)
        if end > self._settled:
            self._add_gap(self._settled, end)
            self._settled = end
        return self.summary(end)

    def summary(self, now: float, busy_since: float | None = None) -> Summary:
        """The run up to `now`, with the device still at work from `busy_since`.

        Other time that is not settled is start-up before any device work or in a first compile, and else unexplained.
        """
        shares = self._gaps.shares()
        shares += [IdleShare(cause, site, seconds, count) for (cause, site), (seconds, count) in self._paused.items()]
        breakdown = breakdown_of(busy=self._busy_seconds, startup=self._startup_seconds)
        for share in shares:
            breakdown[share.cause] += share.seconds
        held = [(call.submitted, call.earliest) for call in self._replay.held]
        spans = [*self._busy, *held, *([] if busy_since is None else [(busy_since, now)])]
        unsettled = union(((start, min(end, now)) for start, end in spans), self._settled)
        work_from = self._settled if self._saw_work else unsettled[0].start if unsettled else now
        unsettled_seconds = sum(end - start for start, end in unsettled)
        startups = [(pause.start, min(pause.end, now)) for pause in self._pauses if pause.cause == "startup"]
        explained_seconds = sum(end - start for start, end in union([*unsettled, *startups], work_from))
        unsettled_startup_seconds = explained_seconds - unsettled_seconds
        breakdown["startup"] += work_from - self._settled + unsettled_startup_seconds
        breakdown["busy"] += unsettled_seconds
        breakdown["unexplained"] += max(0.0, now - work_from - explained_seconds)
        held_doubt_seconds = sum(
            end - start for start, end in union((c.earliest, min(c.latest, now)) for c in self._replay.held)
        )
        wall_seconds = now - self._start
        steady_seconds = wall_seconds - breakdown["startup"]
        known = (self._saw_work or bool(unsettled)) and steady_seconds > 1e-9
        return Summary(
            wall_seconds,
            breakdown,
            max(0.0, 1 - breakdown["busy"] / steady_seconds) if known else None,
            [share for share in shares if share.cause != "startup"],
            self._use.until(self._settled - self._start) if self._saw_work else TimeSeries(),
            Doubt(max(0.0, self._less_seconds), max(0.0, self._more_seconds) + held_doubt_seconds),
            self._stretches,
            unsettled_startup_seconds,
        )

    def _add_gap(self, start: float, end: float) -> None:
        seconds, samples = 0.0, []
        for open_start, open_end in self._charge_pauses(start, end):
            seconds += open_end - open_start
            samples += self._samples_in(open_start, open_end)
        if seconds > 0:
            self._gaps.add_gap(seconds, samples)

    def _charge_pauses(self, start: float, end: float) -> Iterator[tuple[float, float]]:
        """Charge the pauses within a gap, and yield what is left of it."""
        passed = 0
        for pause in self._pauses:
            if pause.start >= end:
                break
            passed += 1
            pause_start, pause_end = max(pause.start, start), min(pause.end, end)
            if pause_end > pause_start:
                yield start, pause_start
                key = pause.cause, pause.site if len(self._paused) < MOST_ENTRIES else None
                seconds, count = self._paused.get(key, (0.0, 0))
                self._paused[key] = seconds + pause_end - pause_start, count + 1
                self.marks.count(pause.cause, pause_start, pause_end)
                start = pause_end
        self._pauses[:passed] = [pause for pause in self._pauses[:passed] if pause.end > end]
        yield start, end

    def _samples_in(self, start: float, end: float) -> list[Sample]:
        return self._samples[bisect_left(self._samples, start, key=_time) : bisect_left(self._samples, end, key=_time)]


def _time(sample: Sample) -> float:
    return sample.time


def _start(pause: Pause) -> float:
    return pause.start
