"""What profiling costs, in real kernels with the panel on. Exits with 1 if a target is missed.

python benchmarks/overhead.py [load | memory | FRAMEWORK ...]
"""

import sys
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from kernels import Kernel
from known_work import LOOPS

STEPS, PAIRS, STEP_SECONDS = 80, 5, 0.02
EVENTS = 10_000_000

PREPARE = """
    import sys, time
    sys.path.insert(0, {tests!r})
    from known_work import LOOPS, batches
    train, _ = LOOPS[{framework!r}]({step_seconds})
    train(batches(5, 0), True)
    steps = {steps}

    def clocked(wrap=lambda batches: batches):
        # Timed from the tenth batch on, inside the loop, so that this is the cost of a step and not of starting.
        global seconds
        def loader():
            global start
            for index, batch in enumerate(wrap(batches(steps + 10, 0))):
                if index == 10:
                    start = time.perf_counter(), thread_seconds()
                yield batch
            global seconds
            seconds = time.perf_counter() - start[0], thread_seconds() - start[1]
        train(loader(), True)

    import threading
    main_clock = time.pthread_getcpuclockid(threading.get_ident())
    thread_seconds = lambda: time.clock_gettime(main_clock)
"""
PEERS = """
    import tempfile, pathlib
    from livelossplot import PlotLosses
    from tqdm.notebook import tqdm
    from tpumagic.frameworks.jax import tracing

    def with_tqdm(batches):
        for index, batch in enumerate(bar := tqdm(batches)):
            bar.set_postfix(loss=1 / (index + 1))
            yield batch

    def with_livelossplot(batches):
        plot = PlotLosses()
        for index, batch in enumerate(batches):
            plot.update({"loss": 1 / (index + 1)})
            if index % 50 == 49:  # once a second, as the panel does
                plot.send()
            yield batch

    def with_jax_profiler():
        with tempfile.TemporaryDirectory() as folder:
            tracing.start(pathlib.Path(folder))
            clocked()
            tracing.stop()
"""
FLOOD = f"""
    %%tpu_profile
    for step in range({EVENTS}):
        x = double(x)
        tpumagic.log(loss=1 / (step + 1))
        if step == 100_000:
            before = rss()
        if step % 100_000 == 0:
            peak = max(peak, rss())
        if 2 * step >= {EVENTS}:  # each turn is two events: a device call and a point
            break
"""


def row(name, value, target=None):
    verdict = "" if target is None else f"target {target:g}" + (", MISSED" if value > target else "")
    print(f"{name:62}{value:9.2f}  {verdict}", flush=True)
    return target is not None and value > target


def paired(kernel, cell):
    """The slow-down in percent, and the training thread's extra processor time in microseconds a step."""
    pairs = []
    for turn in range(PAIRS):
        times = {}
        for code in ("clocked()", cell)[:: 1 if turn % 2 else -1]:
            kernel.run(code)
            times[code] = kernel.value("seconds")
        pairs.append((times["clocked()"], times[cell]))
    slower = median(100 * (after[0] / before[0] - 1) for before, after in pairs)
    return slower, median(1e6 * (after[1] - before[1]) / kernel.value("steps") for before, after in pairs)


def slow_down(framework):
    with Kernel(env={"KERAS_BACKEND": "jax" if "jax" in framework else "tensorflow"}) as kernel:
        kernel.run(PREPARE.format(tests=sys.path[0], framework=framework, step_seconds=STEP_SECONDS, steps=STEPS))
        slower, microseconds = paired(kernel, "%%tpu_profile\nclocked()")
        missed = row(f"{framework}: slow-down (%)", slower, 1)
        missed |= row(f"{framework}: training thread (us a step)", microseconds, 50)
        if framework == "jax":
            kernel.run(PEERS)
            peers = {
                "tqdm with a postfix": "clocked(with_tqdm)",
                "livelossplot": "clocked(with_livelossplot)",
                "jax.profiler": "with_jax_profiler()",
            }
            for name, cell in peers.items():
                slower, microseconds = paired(kernel, cell)
                row(f"  {name}: slow-down (%)", slower)
                row(f"  {name}: training thread (us a step)", microseconds)
        # After 20 ms asleep the processor's caches are cold, and the same code takes several times as long.
        kernel.run(PREPARE.format(tests=sys.path[0], framework=framework, step_seconds=0, steps=3 * STEPS))
        microseconds = paired(kernel, "%%tpu_profile\nclocked()")[1]
        missed |= row(f"{framework}: training thread, steps back to back (us a step)", microseconds, 50)
    return missed


def load_time():
    times = []
    for _ in range(5):
        with Kernel(load=False) as kernel:
            kernel.run("import time\nstart = time.perf_counter()\n%load_ext tpumagic\nend = time.perf_counter()")
            times.append(kernel.value("end - start"))
    return row("%load_ext tpumagic (ms)", 1e3 * median(times), 100)


def memory():
    with Kernel() as kernel:
        kernel.run("""
            import jax, psutil
            double, x, peak = jax.jit(lambda x: x * 1), jax.numpy.ones(()), 0
            rss = lambda: psutil.Process().memory_info().rss
        """)
        kernel.run(FLOOD, timeout=1800)
        return row(f"growth over {EVENTS:,} events, at its peak (MB)", kernel.value("peak - before") / 1e6, 50)


if __name__ == "__main__":
    special = {"load": load_time, "memory": memory}
    names = sys.argv[1:] or [*special, *LOOPS]
    sys.exit(any([special[name]() if name in special else slow_down(name) for name in names]))  # noqa: C419
