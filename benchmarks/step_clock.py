"""Timing the steps of a loop from inside it, so that the figure is a step's cost and not that of starting."""

import threading
import time
from statistics import median, quantiles

from known_work import LIBRARY_LOOPS, LOOPS, batches

WARM_UP_STEPS = 12


class ClockedLoop:
    """A call trains, and gives a step's wall time and its thread's processor time in seconds."""

    def __init__(self, framework, step_seconds, reads_loss=True):
        self._reads_loss = reads_loss
        # PyTorch has no kernel that sleeps, and real arithmetic would fill both cores. So its loader waits instead.
        self._wait_seconds = step_seconds if framework in ("torch_xla", "transformers", "lightning") else 0
        self._train, _ = (LOOPS | LIBRARY_LOOPS)[framework](step_seconds - self._wait_seconds)
        self._train(batches(5, 0), True)

    def __call__(self, steps, wrap=lambda batches: batches):
        thread_clock, stamps = time.pthread_getcpuclockid(threading.get_ident()), []

        def loader():  # tf.data runs it on a thread of its own
            for index, batch in enumerate(wrap(batches(WARM_UP_STEPS + steps + 1, self._wait_seconds))):
                if index in (WARM_UP_STEPS, WARM_UP_STEPS + steps):
                    stamps.append((time.perf_counter(), time.clock_gettime(thread_clock)))
                yield batch

        self._train(loader(), self._reads_loss)
        return [(end - start) / steps for start, end in zip(*stamps, strict=True)]


def row(name, values, target=None):
    """Prints the median and its standard error, and says whether the target is missed."""
    value, (low, _, high) = median(values), quantiles(values) if len(values) > 1 else values * 3
    error = f"+-{0.93 * (high - low) / len(values) ** 0.5:.2f}" if len(values) > 1 else ""
    missed = target is not None and value > target
    verdict = "" if target is None else f"target {target:g}" + ", MISSED" * missed
    print(f"{name:62}{value:9.2f} {error:9} {verdict}", flush=True)
    return missed


def costs(pairs):
    """From steps timed without and with profiling: slow-downs in percent, and processor time in microseconds."""
    slow_downs = [100 * (after[0] / before[0] - 1) for before, after in pairs]
    return slow_downs, [1e6 * (after[1] - before[1]) for before, after in pairs]
