"""Weighing idle time: which of it comes at every step, and from how much on it is a fault."""

import math
from collections import defaultdict

from tpumagic.diagnosis.record import Record
from tpumagic.events import Site
from tpumagic.report.parts import Severity
from tpumagic.timeline import IdleShare

# Shares of the time after start-up. XProf suggests a fix from 10% and calls launch overhead high from 15%;
# TraceML calls overhead critical from 20%. Some cost per call is unavoidable, so dispatch gets the last.
NOTE_SHARE, WARNING_SHARE, DISPATCH_WARNING_SHARE = 0.10, 0.15, 0.20
# Checkpoints and validation are rare and long. They are a fault only when they take most of the run.
OCCASIONAL_WARNING_SHARE, FEWEST_PAUSES = 0.5, 3
FEWEST_NOTE_SECONDS, FEWEST_WARNING_SECONDS = 1.0, 0.05
# Even a cached batch or an empty loop body costs this much Python. No faster loader helps; fewer calls do.
PER_CALL_FLOOR_SECONDS = 0.0005
SMALL_PER_CALL_SECONDS = 0.002
ALWAYS_REGULAR_GAPS = 100  # tiny steps run in bursts, so most have no gap of their own
FEWEST_EAGER_GAPS = 1000
SLOW_SHARE, VERY_SLOW_SHARE = 0.25, 0.5  # idle, from which a run always gets a finding, and a warning
MOST_SHARE = 0.8  # of a finding's seconds, from which one line or program is named for them all
CHORES = ("saving", "validation", "logging", "plotting", "collecting garbage")


def turns_of(record: Record) -> int:
    """Turns of the training loop."""
    return min(filter(None, (record.calls, record.steps)), default=0)


def chore_of(record: Record, share: IdleShare) -> str | None:
    """In a run that only evaluates, validation is the job itself."""
    task = share.site.task if share.site and share.cause != "recompile" else None
    return task if task in CHORES and (record.steps or task != "validation") else None


def _is_regular(record: Record, share: IdleShare) -> bool:
    """Whether it comes back step after step. A loader with several workers stalls only every few batches."""
    calls, epochs = turns_of(record), record.facts.plan.epochs_done or 0
    if share.cause == "input":
        fewest = min(5, max(2, calls / 2)) if record.facts.steps.per_call > 1 else 5
        return share.gaps >= max(fewest, calls / 20, min(3 * epochs, calls / 2))
    return share.gaps >= max(5, min(calls / 4, ALWAYS_REGULAR_GAPS))


def shares_of(record: Record, cause: str) -> list[IdleShare]:
    return [share for share in record.shares if share.cause == cause and not chore_of(record, share)]


def regular(record: Record, cause: str) -> list[IdleShare]:
    return [share for share in shares_of(record, cause) if _is_regular(record, share)]


def occasional(record: Record, cause: str) -> list[IdleShare]:
    return [share for share in shares_of(record, cause) if not _is_regular(record, share)]


def total(shares: list[IdleShare]) -> float:
    return sum(share.seconds for share in shares)


def is_call_cost(record: Record, cause: str) -> bool:
    if record.facts.placement.runs_on_host:
        return False
    seconds = total(regular(record, cause))
    per_call = seconds / (record.steps or record.calls or math.inf)
    fetch_seconds = record.runtime.fetch_seconds if record.runtime and cause == "input" else 0.0
    # A ready batch is fetched once for each replica. On any machine, that costs about what the rest of the call does.
    is_small = per_call < SMALL_PER_CALL_SECONDS or (fetch_seconds > 0 and (record.facts.placement.used or 1) > 1)
    is_like_a_call = is_small and seconds < 2 * record.report.breakdown["dispatch"]
    return is_like_a_call or per_call < max(fetch_seconds, PER_CALL_FLOOR_SECONDS)


def can_judge_idle_time(record: Record) -> bool:
    has_enough = record.has_enough_steps or any(share.gaps >= FEWEST_EAGER_GAPS for share in record.shares)
    return has_enough and record.report.idle_source == "estimate"


def is_worth_a_note(record: Record, seconds: float) -> bool:
    is_slow = (record.report.idle_fraction or 0) > SLOW_SHARE
    return seconds >= max(NOTE_SHARE * record.steady_seconds, 0 if is_slow else FEWEST_NOTE_SECONDS)


def severity_of(
    record: Record, seconds: float, warning_share: float, sure_share: float | None = None
) -> Severity | None:
    """A warning rests on the safe end of the idle time's range."""
    sure_seconds = seconds * (record.sure_share if sure_share is None else sure_share)
    if not can_judge_idle_time(record):
        return None
    if sure_seconds >= max(warning_share * record.steady_seconds, FEWEST_WARNING_SECONDS):
        return "warning"
    return "note" if is_worth_a_note(record, seconds) else None


def costliest(shares: list[IdleShare]) -> Site | None:
    seconds: dict[Site, float] = defaultdict(float)
    for share in shares:
        if share.site:
            seconds[share.site] += share.seconds
    return max(seconds, key=seconds.__getitem__, default=None)


def judge(
    record: Record, own: list[IdleShare], is_of_calls: bool = False
) -> tuple[Severity, float, Site | None] | None:
    shares = [] if is_of_calls else [share for share in own if _is_regular(record, share)]
    severity = severity_of(record, total(shares), WARNING_SHARE)
    rare = [share for share in own if not _is_regular(record, share)]
    if severity is None or (severity == "note" and total(rare) > total(shares)):
        shares = rare
        repeated = [share for share in shares if share.gaps >= FEWEST_PAUSES]
        is_fault = (
            severity_of(record, total(repeated), OCCASIONAL_WARNING_SHARE) == "warning" and total(repeated) >= 0.5
        )
        severity = "warning" if is_fault else "note" if severity_of(record, total(shares), math.inf) else None
    return (severity, total(shares), costliest(shares)) if severity else None
