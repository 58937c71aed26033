"""Folds one lane's events into totals of bounded size, and turns those into a record."""

import math
from collections.abc import Callable
from dataclasses import replace

from tpumagic.adapters import RUNTIMES, TRAINERS
from tpumagic.curves import Curve
from tpumagic.diagnosis.projection import Course, with_projection
from tpumagic.diagnosis.record import Recompiles, Record
from tpumagic.events import (
    Activity,
    Busy,
    Compile,
    Event,
    Fact,
    Facts,
    Finished,
    Memory,
    Pause,
    PhaseBegan,
    PhaseEnded,
    Points,
    Progress,
    Sample,
    Schedule,
    Scores,
    Site,
    WeightCheck,
    WeightSample,
)
from tpumagic.hardware.chips import Chip
from tpumagic.probing.probe import Lane
from tpumagic.probing.shield import Shield
from tpumagic.probing.stacks import StackReader
from tpumagic.profiler.figures import with_figures
from tpumagic.profiler.phase_log import MERGED_NOTE, PhaseLog
from tpumagic.profiler.progress import ProgressLog
from tpumagic.report import Phase, Report
from tpumagic.report.outlook import Stall
from tpumagic.report.parts import Score
from tpumagic.timeline import Summary, Timeline
from tpumagic.timeline.marks import Mark, Totals

MAIN_CURVES = ("loss", "learning_rate")
MAIN_POINTS, OTHER_POINTS, LIVE_POINTS = 10_000, 2000, 600
MOST_CURVES, MOST_SITES, MOST_MEMORY_POINTS = 18, 1000, 200
MOST_MODELS, MOST_WEIGHT_SAMPLES = 16, 4
LIVE_LAG_SECONDS, LONG_CALL_SECONDS = 3.0, 0.4
FIRST_IDLE_FIGURE_SECONDS = 0.05  # less is the blip of a model being built
_FACT_NAMES = {type(fact): name for name, fact in Facts()._asdict().items()}


class _Plot:
    def __init__(self, first: Points) -> None:
        self.origin, self.source, self.requested = first.origin, first.source, first.requested
        self.whole = Curve(MAIN_POINTS if first.name in MAIN_CURVES else OTHER_POINTS)
        self.live = Curve(LIVE_POINTS)
        self.arrived: list[tuple[int, float]] = []  # curves take points far more cheaply in bulk


class Recorder:
    def __init__(
        self, lane: Lane, start: float, stacks: StackReader, shield: Shield, given_total_steps: int | None = None
    ) -> None:
        self.lane = lane
        self._stacks, self._shield = stacks, shield
        self._timeline = Timeline(start)
        self._plots: dict[str, _Plot] = {}
        self._recompiles: dict[str, Recompiles] = {}
        self._memory: list[Memory] = []
        self._sampled_seconds: dict[Site, float] = {}
        self._phases = PhaseLog()
        self._start = start
        self._compiles, self._compile_seconds = 0, 0.0
        self._schedule: Schedule | None = None
        self._weight_checks: dict[int, WeightCheck] = {}
        self._weight_samples: dict[str, list[Score]] = {}
        self._epochs_by_step: dict[int, int] = {}
        self._given_total_steps = given_total_steps
        self.progress = ProgressLog(start)
        self.stall: Stall | None = None
        self._facts = Facts()
        self._busy_since: float | None = None
        self.listener: Callable[[Event], None] | None = None
        self.saw_nan = False
        self.last_work: float | None = None

    def collect(self, settle_until: float, busy_since: float | None) -> None:
        looks, events, self._busy_since = self.lane.looks, self.lane.events, busy_since
        for _ in range(len(events)):
            self.add(events.popleft())
        for _ in range(len(looks)):
            time, seconds, seen = looks.popleft()
            self._add_sample(Sample(time, seconds, seen if isinstance(seen, Activity) else self._stacks.activity(seen)))
        for name, plot in self._plots.items():
            arrived, plot.arrived = plot.arrived, []
            plot.whole.extend(arrived)
            plot.live.extend(arrived)
            self.saw_nan = self.saw_nan or (name == "loss" and not all(math.isfinite(value) for _, value in arrived))
        self._timeline.settle(settle_until)

    def _add_sample(self, sample: Sample) -> None:
        time, seconds, activity = sample
        if activity.site and (activity.site in self._sampled_seconds or len(self._sampled_seconds) < MOST_SITES):
            self._sampled_seconds[activity.site] = self._sampled_seconds.get(activity.site, 0.0) + seconds
        if not self._facts.placement.runs_on_host:
            self._timeline.add(sample)
        elif activity.cause == "dispatch":  # the thread is the device, and is busy whenever it is in the framework
            self.add(Busy(time - seconds - 1e-9, time))
        else:
            self._timeline.add(sample._replace(time=time - seconds / 2))

    def add(self, event: Event) -> None:
        if self.listener:
            self.listener(event)
        if isinstance(event, Busy | Finished):
            self._timeline.add(event)
            self.last_work = max(self.last_work or 0.0, event.end if isinstance(event, Busy) else event.earliest)
        elif isinstance(event, Fact):
            self._facts = self._facts._replace(**{_FACT_NAMES[type(event)]: event})  # type: ignore[arg-type]
            if event is self._facts.plan:
                self._phases.plan(self._facts.plan.total_steps)
        elif isinstance(event, Points):
            self._add_points(event)
        elif isinstance(event, Compile):
            self._add_compile(event)
        elif isinstance(event, PhaseBegan):
            self._phases.begin(event, self._timeline.marks.add(event.time))
        elif isinstance(event, PhaseEnded):
            self._phases.end(event, self._timeline.marks.add(event.time))
        elif isinstance(event, Scores):
            self._add_scores(event)
        elif isinstance(event, Progress):
            self.progress.add(event.steps, self._timeline.marks.add(event.time))
        elif isinstance(event, Schedule):
            self._schedule = event
        elif isinstance(event, WeightCheck):
            self._weight_checks = dict([*self._weight_checks.items()][-MOST_MODELS:]) | {event.model: event}
        elif isinstance(event, WeightSample):
            if len(self._weight_samples) < MOST_WEIGHT_SAMPLES and all(map(math.isfinite, event.values)):
                self._weight_samples.setdefault(str(event.updates), list(map(Score, event.values)))
        elif isinstance(event, Memory):
            self._memory = [point for point in self._memory if point.step < event.step and point.origin == event.origin]
            self._memory = [*self._memory[:: 1 + (len(self._memory) > MOST_MEMORY_POINTS)], event]
        else:
            self._timeline.add(event)

    def _add_scores(self, scores: Scores) -> None:
        self._phases.score(scores)
        if scores.epoch and len(self._epochs_by_step) < OTHER_POINTS:
            self._epochs_by_step[scores.step] = scores.epoch
        for name, value in () if self._phases.is_inferring else scores.metrics.items():
            if name not in MAIN_CURVES:  # those have a point for each step
                self._add_points(Points(name, [scores.step], [value], scores.origin))

    def _add_points(self, points: Points) -> None:
        plot = self._plots.get(points.name)
        if plot is None and len(self._plots) >= MOST_CURVES - len(set(MAIN_CURVES) - {points.name, *self._plots}):
            self._shield.note(f"Only {MOST_CURVES} curves are kept, so {points.name!r} was left out.", "curves")
            return
        if plot is None or points.requested > plot.requested:
            self._plots[points.name] = plot = _Plot(points)
        if points.requested == plot.requested:
            plot.arrived += zip(points.steps, points.values, strict=True)

    def _add_compile(self, event: Compile) -> None:
        self._timeline.add(Pause(event.start, event.end, "startup" if event.first else "recompile", event.site))
        self._compiles += 1
        self._compile_seconds += (event.end - event.start) * event.first
        if not event.first and (event.program in self._recompiles or len(self._recompiles) < MOST_SITES):
            found = self._recompiles.setdefault(event.program, Recompiles(event.program))
            found.count += 1
            found.seconds += event.end - event.start
            found.steps += event.step != found.last_step or not event.step
            found.last_step = event.step
            found.site, found.change = event.site or found.site, event.change or found.change

    def record(self, base: Report, now: float, chip: Chip | None, whole: bool = False) -> Record:
        """`base` with this lane's figures filled in. Unless its status is "running", the lane is closed at `now`."""
        facts, timeline, busy_since = self._facts, self._timeline, self._busy_since
        unsettled_work_seconds = max(now - (busy_since or now), (self.last_work or 0.0) - timeline.settled)
        if base.status != "running":
            summary, whole = timeline.finish(now), True
        elif now - timeline.settled > LIVE_LAG_SECONDS or unsettled_work_seconds > LONG_CALL_SECONDS:
            summary = timeline.summary(now, busy_since)
        else:  # stop at what is settled, since that does not make the panel's clock stand still
            summary = timeline.summary(timeline.settled)
        may_be_compiling = not facts.steps.count and summary.breakdown["unexplained"] > summary.steady_seconds / 2
        if base.status == "running" and (may_be_compiling or summary.steady_seconds < FIRST_IDLE_FIGURE_SECONDS):
            summary = replace(summary, idle_fraction=None)
        plots = dict(sorted(self._plots.items(), key=lambda item: item[0] != "loss"))
        series = {name: (plot.whole if whole else plot.live).series(plot.origin) for name, plot in plots.items()}
        base = replace(base, series=series, guessed=[name for name, plot in plots.items() if plot.source == "guessed"])
        has_other_processes = (facts.placement.available or 1) > len(facts.placement.names)
        base = replace(
            base,
            phases=self._phase_rows(summary),
            stall=self.stall if base.status in ("running", "interrupted") else None,
            weight_samples=dict(self._weight_samples) if has_other_processes else {},
        )
        runtime = next((runtime for runtime in RUNTIMES if runtime.name == facts.placement.runtime), None)
        trainer = next((trainer for trainer in TRAINERS if trainer.name == facts.loop.trainer), None)
        recompiles, sampled = list(self._recompiles.values()), dict(self._sampled_seconds)
        record = Record(
            base,
            facts,
            summary.shares,
            recompiles,
            self._compiles,
            self._memory,
            sampled,
            chip,
            runtime,
            trainer,
            compile_seconds=min(self._compile_seconds, summary.breakdown["startup"]),
            schedule=self._schedule,
            weight_checks=list(self._weight_checks.values()),
            epochs_by_step=dict(self._epochs_by_step),
        )
        work_seconds = min(summary.wall_seconds, (now if busy_since else self.last_work or now) - self._start)
        record = replace(record, report=with_figures(record, summary, work_seconds))
        milestones = self.progress.milestones(summary.breakdown["startup"] - summary.unsettled_startup_seconds)
        course = Course(milestones, self._given_total_steps, *self._phases.later())
        return replace(record, report=with_projection(record, course))

    def _phase_rows(self, summary: Summary) -> list[Phase]:
        now = Mark(self._start + summary.wall_seconds)
        now.totals = Totals(summary.breakdown["busy"], summary.breakdown["startup"])
        if self._phases.has_merged:
            self._shield.note(MERGED_NOTE)
        return self._phases.phases(
            now, self._facts.done.work, self._facts.batch.whole, summary.idle_fraction is not None
        )
