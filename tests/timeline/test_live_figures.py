"""What a run shows while its latest seconds are not yet settled."""

from pytest import approx  # noqa: PT013

from tpumagic.events import Busy, Finished, Pause, Plan, Progress, Steps
from tpumagic.probing.probe import Lane
from tpumagic.probing.shield import Shield
from tpumagic.probing.stacks import StackReader
from tpumagic.profiler.recorder import Recorder
from tpumagic.report import Report


def live(now, *events):
    recorder = Recorder(Lane(), 0.0, StackReader("cell", None), Shield())
    for event in events:
        recorder.add(event)
    recorder.collect(now, None)
    return recorder.record(Report("run", "running", 0, {}), now, None).report


def test_building_and_compiling_a_model_give_no_idle_figure():
    assert [live(now, Busy(0.1, 0.101)).idle_fraction for now in (1.0, 10.0)] == [None, None]


def test_calls_whose_ends_are_in_doubt_do_not_stop_the_clock_or_hide_a_compile():
    built, trained = Finished(0, 0.0, 0.08, 0.1), Finished(1, 1.1, 1.9, 2.0)
    report = live(2.0, built, Pause(0.1, 1.1, "startup"), trained)
    assert (report.wall_seconds, report.breakdown["startup"], report.idle_fraction) == approx((2.0, 1.0, 0.12))


def test_a_compile_that_is_not_settled_is_not_taken_off_the_steps_before_it():
    steps = [event for step in range(1, 5) for event in (Busy(step - 1, step - 0.001), Progress(time=step, steps=step))]
    report = live(60.0, Plan(100, 0, 10), Steps(4), *steps, Pause(4.5, 59.0, "startup"))
    assert report.projection.epoch_seconds == approx(10, rel=0.01)
