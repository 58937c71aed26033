"""One profiled run, from `profile()` to its report."""

import os
import sys
import traceback
from asyncio import CancelledError
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from time import perf_counter
from types import FrameType, TracebackType
from typing import Any

from tpumagic.diagnosis.merging import merge
from tpumagic.diagnosis.record import Record
from tpumagic.diagnosis.rules import RULES, diagnose, ranked
from tpumagic.display.panel import open_panel
from tpumagic.errors import TpumagicError
from tpumagic.frameworks.common.probe import Lane
from tpumagic.frameworks.common.stacks import StackReader
from tpumagic.profiler import history
from tpumagic.profiler.machine import Machine
from tpumagic.profiler.options import Options, checked_options
from tpumagic.profiler.session import Session
from tpumagic.profiler.stopping import Stopper, StopRun
from tpumagic.profiler.trace_window import TraceWindow
from tpumagic.profiler.workers import Worker, Workers
from tpumagic.report import CAUSES, Finding, Report
from tpumagic.report.files import PathLike
from tpumagic.report.model import Status

FIRST_SAVE_SECONDS, SAVE_EVERY_SECONDS = 2.0, 30.0
MOST_ERROR_CHARACTERS = 2000

_active: "Run | None" = None
_session: Session | None = None  # the active run's, or in a worker its own


class Run:
    """A context manager. Once it has ended, `report` holds what it measured."""

    def __init__(self, settings: Options) -> None:
        self._options = settings
        self._report: Report | None = None
        self._shows_report = not settings.quiet

    @property
    def report(self) -> Report:
        """While the run is going, the figures so far."""
        if _active is self:
            return self._snapshot()
        if self._report is None:
            raise TpumagicError("This run has not started. Use it as `with tpumagic.profile() as run:`.")
        return self._report

    def _scope(self, caller: FrameType) -> tuple[StackReader, dict[str, Any], Stopper]:
        """What line numbers refer to, the variables there, and what ends the run there."""
        code = caller.f_code
        return (
            StackReader(code.co_filename, caller.f_back),
            caller.f_globals,
            Stopper(lambda frame: frame.f_code is code, caller.f_lineno),
        )

    def __enter__(self) -> "Run":
        global _active, _session
        if _session:
            raise TpumagicError("A run is already being profiled. Remove the inner %%tpu_profile or profile().")
        settings = self._options
        stacks, variables, stopper = self._scope(sys._getframe(1))
        self._machine = Machine()
        self._session = session = Session(settings, stacks, stopper, variables)
        guard = session.shield.guard
        name = settings.name or history.next_name()
        started_at = datetime.now(UTC).isoformat(timespec="seconds")
        self._base = Report(
            name, "running", 0.0, dict.fromkeys(CAUSES, 0.0), started_at, environment=self._machine.environment
        )
        self._panel = guard("show the panel", open_panel)(settings.panel) or open_panel("off")
        self._trace = TraceWindow(name, session.shield) if settings.trace else None
        self._workers = Workers(session)
        self._process = os.getpid()
        guard("start reading the TPU's counters", self._machine.start)()
        session.on_step = guard("show the panel or record a trace", self._on_step)
        session.on_tick = self._on_tick
        self._next_save = perf_counter() + FIRST_SAVE_SECONDS
        session.begin()
        _active, _session = self, session
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> bool:
        global _active, _session
        __tracebackhide__ = True
        if os.getpid() != self._process:
            return False
        session, guard = self._session, self._session.shield.guard
        interrupt = None
        try:
            end = session.finish(wait_for_device=error is None or isinstance(error, StopRun))
        except KeyboardInterrupt as caught:  # while waiting for the device; the report is still owed
            error = interrupt = caught
            end = perf_counter()
        finally:
            _active = _session = None
            guard("stop reading the TPU's counters", self._machine.stop)()
            if self._trace:
                guard("record a trace", self._trace.close)()
        try:
            self._conclude(end, error)
        finally:
            self._workers.close()
            guard("show the report", self._panel.close)(self._report if self._shows_report else None)
        if interrupt:
            raise interrupt
        self._raise_if_nan()
        return isinstance(error, StopRun)

    def _conclude(self, end: float, error: BaseException | None) -> None:
        guard = self._session.shield.guard
        status = _status(error, self._session.stopper.was_armed)
        base = replace(self._base, status=status)
        if status == "failed" and error:
            base = replace(
                base, error=f"{type(error).__name__}: {guard('read the error', str)(error)}"[:MOST_ERROR_CHARACTERS]
            )
        if self._trace and status != "interrupted":
            base = replace(base, trace=guard("read the trace", self._trace.summary)())
        seconds = end - self._session.start
        report = guard("build the report", self._assemble)(base, end, error if status == "failed" else None)
        report = report or replace(base, wall_seconds=seconds, breakdown=base.breakdown | {"unexplained": seconds})
        if self._options.stop_on_nan and report.status == "finished" and _first_nan_step(report):
            report = replace(report, status="stopped")
        self._save(self._with_notes(report))
        self._report = self._with_notes(report)
        history.remember(self._report)

    def _raise_if_nan(self) -> None:
        __tracebackhide__ = True
        if self._options.stop_on_nan and self.report.status == "stopped" and (step := _first_nan_step(self.report)):
            raise TpumagicError(f"Stopped, because the loss was not finite at step {step:,}.") from None

    def _assemble(self, base: Report, now: float, error: BaseException | None = None, whole: bool = False) -> Report:
        session, workers, chip = self._session, self._workers, self._machine.chip
        with session.lock:
            (recorder,) = session.recorders.values()
            record = recorder.record(base, now, chip, whole)
            parts = {} if record.facts.steps else session.shield.guard("read the workers' reports", workers.reports)()
        report, extra = record.report, []
        if parts:
            job = merge(parts, now - session.start if base.status != "running" else 0.0)
            status = "stopped" if (base.status, job.status) == ("finished", "stopped") else base.status
            batch = job.environment.global_batch
            environment = replace(job.environment, global_batch=batch and batch * len(parts))
            available = max(job.devices_available or 0, job.devices_used or 0) or None
            report = replace(job, status=status, error=base.error, environment=environment, devices_available=available)
            extra = list(job.findings)
            if base.status != "running" and (deaths := workers.deaths()):
                report = replace(report, notes=[*deaths, *report.notes])
                if base.status != "interrupted":
                    extra.insert(0, Finding("known-error", "error", deaths[0], _WORKER_DIED))
            record = Record(report, chip=chip)
        elif workers.any_unseen and report.idle_fraction is None:
            report = replace(report, notes=[*report.notes, workers.unseen_note()])
        record = replace(
            record, report=self._machine.add_readings(report), has_workers=bool(parts) or workers.any_unseen
        )
        if error:
            frames = [
                line
                for frame, line in traceback.walk_tb(error.__traceback__)
                if frame.f_code.co_filename == session.stacks.cell_file
            ]
            record = replace(record, error_text=_error_text(error), error_line=frames[-1] if frames else None)
        return self._judge(record, extra)

    def _judge(self, record: Record, from_workers: Iterable[Finding] = ()) -> Report:
        guard = (_session or self._session).shield.guard
        rules = RULES[:1] if record.has_workers and record.report.steps and not record.facts.steps else RULES
        found = {f.code: f for f in diagnose(record, [guard(f"check for {rule.__name__}", rule) for rule in rules])}
        found |= {finding.code: finding for finding in from_workers}
        return replace(record.report, findings=ranked(found.values(), self._options.ignore))

    def _with_notes(self, report: Report) -> Report:
        notes = [*report.notes, *self._session.shield.notes.values()]
        if self._options.loss and "loss" not in report.series and report.status != "running":
            notes.append(f"No loss was plotted: `{self._options.loss_text}` had no value at any step.")
        return replace(report, notes=list(dict.fromkeys(notes)))

    def _snapshot(self, whole: bool = False) -> Report:
        return self._with_notes(self._assemble(self._base, perf_counter(), whole=whole))

    def _on_step(self, lane: Lane) -> None:
        if self._trace:
            self._trace.on_step(lane)
        self._panel.refresh_if_overdue(self._snapshot)

    def _on_tick(self) -> None:
        guard = self._session.shield.guard
        guard("refresh the panel", self._panel.refresh)(self._snapshot)
        if self._trace:
            guard("record a trace", self._trace.on_tick)()
        # Until a framework has been seen, this may be any host of a pod, and its file's name is not known.
        patience_seconds = (
            0 if self._session.lane().facts.device_kind or self._workers.folder else SAVE_EVERY_SECONDS / 2
        )
        if self._options.save and (now := perf_counter()) >= self._next_save + patience_seconds:
            self._next_save = now + SAVE_EVERY_SECONDS
            guard("save the report", self._save_partial)()

    def _save_partial(self) -> None:
        report = self._snapshot(whole=True)
        note = "This file was saved while the run was going, and the run did not live to replace it."
        self._save(replace(report, status="interrupted", notes=[note, *report.notes]))

    def _save(self, report: Report) -> None:
        if self._options.save:
            self._session.shield.guard("save the report", report.save)(_host_path(self._options.save, report))

    def _become_worker(self) -> Session | None:
        self._session.shield.undo()
        if not (self._workers.child_may_train and self._workers.folder and os.getppid() == self._process):
            return None
        return Worker(self._session, self._workers.folder, self._base, self._machine.chip, self._judge).session


_WORKER_DIED = (
    "SIGKILL usually means that the host ran out of RAM, as each worker holds its own copy of the data. For "
    "other causes, look above the traceback."
)


def _status(error: BaseException | None, was_stopped: bool) -> Status:
    if error is None or isinstance(error, StopRun):
        return "stopped" if was_stopped or error else "finished"
    return "interrupted" if isinstance(error, KeyboardInterrupt | SystemExit | CancelledError) else "failed"


def _error_text(error: BaseException | None) -> str:
    chain: list[BaseException] = []
    while error and len(chain) < 5:
        chain.append(error)
        error = error.__cause__
    return "\n".join(line for cause in chain for line in traceback.format_exception_only(cause))


def _first_nan_step(report: Report) -> int | None:
    loss = report.series.get("loss")
    return next((s for s, value in zip(loss.steps, loss.values, strict=True) if value - value), None) if loss else None


def _host_path(path: Path, report: Report) -> Path:
    host = report.environment
    return path.with_suffix(f".host{host.host_index}{path.suffix}") if host.host_count > 1 else path


def _before_fork() -> None:
    if _active:
        _active._session.shield.guard("prepare for workers", _active._workers.before_fork)()


def _after_fork_in_child() -> None:
    """Our threads are not in the child, and any lock of theirs may be held for ever. So none of it is used again."""
    global _active, _session
    run, session, _active, _session = _active, _session, None, None
    if run:
        _session = run._session.shield.guard("measure a worker", run._become_worker)()
    elif session:
        session.shield.undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


def profile(
    name: str | None = None,
    *,
    loss: str | None = None,
    steps: int | None = None,
    stop_on_nan: bool = False,
    ignore: str | Iterable[str] = (),
    save: PathLike | None = None,
    trace: bool = False,
    panel: str = "auto",
    quiet: bool = False,
) -> Run:
    """Profile the body of a `with` statement, as `%%tpu_profile` does a cell. The arguments are that magic's options.

    with tpumagic.profile(name="base") as run:
        model.fit(train, epochs=12)
    run.report.idle_fraction
    """
    return Run(
        checked_options(
            name=name,
            loss=loss,
            steps=steps,
            stop_on_nan=stop_on_nan,
            ignore=ignore,
            save=save,
            trace=trace,
            panel=panel,
            quiet=quiet,
        )
    )


def log(**values: Any) -> None:
    """Add a point to each named curve at the current step, as in `log(loss=loss, accuracy=accuracy)`.

    Device values are read in the background, never waited for. Outside a profiled run this does nothing.
    """
    if session := _session:
        session.shield.guard("plot a logged value", session.log)(values)
