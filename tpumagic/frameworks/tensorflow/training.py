"""Steps, losses and rates of a TensorFlow custom loop, from what each call leaves behind."""

import functools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tpumagic.events import Points
from tpumagic.frameworks.common.attachments import Attachments
from tpumagic.frameworks.common.captures import RATE_NAME
from tpumagic.frameworks.common.probe import Lane, Sink
from tpumagic.frameworks.common.rates import Constant
from tpumagic.frameworks.tensorflow.graphs import components, snapshot
from tpumagic.frameworks.tensorflow.programs import Program


class Readings(NamedTuple):
    """Tensors taken as a call is submitted. Reading them waits for it."""

    counter: Any = None
    rate: Any = None
    loss: tuple[Any, ...] = ()
    metric: tuple[Any, ...] = ()


@dataclass
class _Tally:
    count: int
    rate: Any = None


class Training:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._tallies: Attachments[_Tally] = Attachments(sink.shield)  # on each optimizer's counter
        self._metric_before = 0.0, 0.0
        self._record_rate = sink.shield.guard("follow the learning rate", self._follow_rate)

    def prepare(self, lane: Lane, optimizer: Any, counter: Any) -> None:
        """Call before an optimizer's first step."""
        if counter is not None and not self._tallies.get(counter):
            tally = self._tallies.put(counter, _Tally(int(snapshot(counter).numpy())))
            if optimizer and not lane.trainer:
                from tpumagic.frameworks.keras.rates import OptimizerRate

                tally.rate = OptimizerRate(self._sink, optimizer, tally.count, lane.facts.steps or 0)

    def take(self, program: Program | None, counter: Any, result: Any, wants_loss: bool, is_done: bool) -> Readings:
        """Unless the call `is_done`, the counter is always taken, since it may be all that can be waited for."""
        rate = (self._tallies.get(counter) or _Tally(0)).rate
        variable = rate.variable_to_read(always=program is None or program.sets_rate) if rate else None
        must_count = counter is not None and (not is_done or program is None or program.batches_per_call is None)
        readings = Readings(
            snapshot(counter) if must_count else None, None if variable is None else snapshot(variable.value)
        )
        if program is None or self._sink.loss_is_given or not wants_loss:
            return readings
        if program.loss:
            return readings._replace(
                loss=components(
                    result if isinstance(result, tf.Tensor) else tf.nest.flatten(result)[program.loss.position]
                )
            )
        if program.loss_metric:
            metric = program.loss_metric.read()
            return readings._replace(metric=(snapshot(metric.total.value), snapshot(metric.count.value)))
        return readings

    def batches(self, program: Program | None, counter: Any, readings: Readings) -> int | None:
        """How many batches the call trained on."""
        if not (tally := self._tallies.get(counter)):
            return 0 if not (program and program.trains) else None if program.has_loop else 1
        before = tally.count
        if program and program.batches_per_call is not None:
            tally.count = before + program.batches_per_call
            return program.batches_per_call
        tally.count = count = int(readings.counter.numpy())
        if program and program.always_same_steps:
            program.batches_per_call = max(0, count - before)
        return max(0, count - before)

    def record(
        self, lane: Lane, program: Program | None, counter: Any, readings: Readings, batches: int | None
    ) -> None:
        tally = self._tallies.get(counter) or _Tally(batches or 0)
        facts, rate = lane.facts, tally.rate
        first = (facts.steps or 0) + 1
        if batches is None:
            self._sink.shield.note("Steps are unknown: the graph loops, and has no optimizer whose count can be read.")
            first = last = facts.calls
        elif batches:
            count, per_step = tally.count, rate.batches_per_step if rate else 1
            facts.steps = last = first - 1 + count // per_step - (count - batches) // per_step
            facts.steps_per_call = max(facts.steps_per_call, batches)
            if last >= first:
                self._record_rate(lane, first, last, program, rate, readings)
        else:
            last = first  # gradients only; the update is still to come
        if program:
            self._plot_loss(lane, program, readings, max(first, last), batches or 1)

    def _follow_rate(
        self, lane: Lane, first: int, last: int, program: Program | None, rate: Any, readings: Readings
    ) -> None:
        if rate:
            rate.record(
                lane, first, last, program, None if readings.rate is None else Constant(float(readings.rate.numpy()))
            )
        if program is None or (rate and rate.variable() is None):
            return
        for capture, traced in program.frozen_numbers:
            is_rate = RATE_NAME.search(capture.label)
            if is_rate and not rate:
                lane.rates.applied.extend(first, last, Constant(traced), f"`{capture.label}`, as it was when traced")
            if (now := capture.read()) != traced and (rate or is_rate):
                lane.facts.frozen_rate = (
                    f"`{capture.label}` went from {traced:.3g} to {now:.3g} after the step was traced"
                )

    def _plot_loss(self, lane: Lane, program: Program, readings: Readings, last: int, batches: int) -> None:
        if readings.loss and program.loss:
            total = functools.reduce(operator.add, [part.numpy() for part in readings.loss])
            values = total.astype(float).ravel().tolist() if total.ndim else [float(total)]
            source = program.loss.source + (", summed over replicas" if len(readings.loss) > 1 else "")
            if len(values) in (1, batches) and len(values) <= last:
                lane.emit(Points("loss", list(range(last - len(values) + 1, last + 1)), values, source))
        elif readings.metric and program.loss_metric:
            total, count = (float(part.numpy()) for part in readings.metric)
            total_before, count_before = self._metric_before if count > self._metric_before[1] else (0.0, 0.0)
            self._metric_before = total, count
            if count:
                source = f"what each call added to `{program.loss_metric.label}`"
                lane.point("loss", last, (total - total_before) / (count - count_before), source)
