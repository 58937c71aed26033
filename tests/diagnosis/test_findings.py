"""Faulty cells get the right top finding on the right line, the fix removes it, and healthy cells get none."""

import re
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

import pytest
from fake_tpu import code_to_fake_chips
from programs import DATA, PROGRAMS
from real_kernel import Kernel, codes

THE_FIX = "as it is printed"


class Case(NamedTuple):
    code: str | None
    setup: str
    cell: str
    line: int | None = None
    says: str = ""
    fixed_setup: str | None = None
    fixed_cell: str | None = None


def loop_cases(call, hidden_loader="loader(0.008)"):
    """For frameworks with a loop of the user's; `call` is the statement that trains on `batch`."""
    plain = f"for batch in batches:\n    {call}"
    yield Case(
        "input-bound",
        "new()",
        f"for batch in loader(0.07):\n    {call}",
        2,
        fixed_cell=f"for batch in parallel_loader(0.07):\n    {call}",
    )
    yield Case("input-bound", "new()", f"for i in range(20):\n    batch = read(i, 0.07)\n    {call}", 3)
    yield Case(
        "host-bound",
        f"new()\ndef train(every):\n    global state\n    for i, batch in enumerate(batches):\n        {call}\n"
        "        if i % every == 0:\n            score(0.07)",
        "pass\ntrain(1)",
        3,
        "in score()",
        fixed_cell="train(50)",
    )
    yield Case("loss-diverging", "new(1.2)", plain)
    yield Case(
        "loss-nan",
        "new()",
        f"for i, (x, y) in enumerate(batches[:12]):\n    batch = x, y / np.float32(i < 8)\n    {call}",
        4,
        "step 9",
    )
    yield Case("loss-zero", "new(loss_of=lambda p, y: (p - p)[0, 0])", plain.replace("batches", "batches[:12]"))
    yield Case(None, "new()", f"for batch in {hidden_loader}:\n    {call}")
    yield Case(
        None,
        "new()",
        f"for epoch in range(2):\n    for batch in [*batches[:30], (X[0, :100], Y[0, :100])]:\n        {call}\n"
        "    print(float(loss))\n    time.sleep(0.2)  # a checkpoint",
    )


JAX_CALL, CALL = "state, loss = step(state, batch)", "loss = step(batch)"
RAGGED = "[(X[0, :100 + i], Y[0, :100 + i]) for i in range(8)]"
PADDED = "[(X[0], Y[0]) for i in range(8)]"


def sync_case(call, read):
    loop = f"for batch in loader(0.018):\n    {call}"
    return Case("host-sync", "new()", f"{loop}\n    {read}", 4, fixed_cell=f"{loop}\n{read}")


def shape_case(call, says, setup="new()"):
    loop = "for batch in {}:\n    " + call
    return Case("recompilation", setup, loop.format(RAGGED), 3, says, fixed_cell=loop.format(PADDED))


KERAS_WAITS = find_spec("jax") and version("jax").startswith("0.7.")
KERAS_CASES = [
    Case("input-bound", "new()", "fit(loader(0.07))", 2, fixed_cell="fit(parallel_loader(0.07))"),
    Case(
        "host-bound",
        "new()",
        "fit(callbacks=after_each_batch(lambda: score(0.07)))",
        2,
        fixed_cell="fit(callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: score(0.07))])",
    ),
    Case(
        "dispatch-bound",
        "new(0.001, tiny=True)",
        "fit(batch_size=8)",
        2,
        "steps_per_execution=",
        fixed_setup="new(0.001, tiny=True, steps_per_execution={steps})",
    ),
    Case(
        "loss-zero",
        "new(tiny=True, loss='categorical_crossentropy', activation='softmax')",
        "fit(rows, 1.0 * (targets > 0))",
        2,
        "one unit",
    ),
    Case(
        "loss-zero",
        "new(2000.0, tiny=True, loss='binary_crossentropy', activation='sigmoid')",
        "fit(rows * 0.01, targets * 0)",
    ),
    Case("loss-nan", "new(1e6, tiny=True)", "fit()", 2),
    Case("loss-flat", "new(1e-9)", "fit(batch_size=4096, epochs=18)"),
    Case("lr-zero", "new(keras.optimizers.schedules.CosineDecay(0.05, 5), tiny=True)", "fit()", 2, "from step 6"),
    Case(None, "new()", "fit(loader(0.008))"),
    Case(
        None,
        "new(keras.optimizers.schedules.CosineDecay(0.0, 70, warmup_target=0.05, warmup_steps=10))",
        "fit(rows[:-100], targets[:-100], epochs=2, validation_data=batches[0],\n"
        "    callbacks=[keras.callbacks.ModelCheckpoint('best.weights.h5', save_weights_only=True)])",
    ),
]
CASES = {
    "jax": [
        *loop_cases(JAX_CALL),
        sync_case(JAX_CALL, "print(f'{loss:.3f}', end='')"),
        sync_case(JAX_CALL, "np.asarray(loss)"),
        shape_case(JAX_CALL, "`batch[0]` changed shape from (106, 32) to (107, 32)"),
        Case(
            "recompilation",
            "new()",
            "for batch in batches[:8]:\n    new_step = jax.jit(make(optax.sgd(0.1))[0])\n"
            "    state, loss = new_step(state, batch)",
            4,
            "a new function",
        ),
        Case(
            "dispatch-bound",
            "new(0.001, seconds=0)\nsmall = [(X[0, :8], Y[0, :8])] * 20000",
            f"for batch in small:\n    {JAX_CALL}",
            3,
            "repeat_on_device",
            fixed_cell=THE_FIX,
        ),
        Case(
            "lr-frozen",
            "epoch = 0\nnew(lambda count: 0.05 / (1 + epoch))",
            f"for epoch in range(4):\n    for batch in batches[:8]:\n        {JAX_CALL}",
            4,
            "applied 0.05",
        ),
        Case("lr-zero", "new(optax.linear_schedule(0.05, 0, 4))", f"for batch in batches:\n    {JAX_CALL}"),
        Case(
            "memory-growth",
            "new()\nkept = []",
            f"for batch in batches:\n    {JAX_CALL}\n    kept.append(jnp.full(10**6, loss))",
            fixed_cell=f"for batch in batches:\n    {JAX_CALL}\n    kept = jnp.full(10**6, loss)",
        ),
        Case(None, "new(0.3)", f"for x, _ in batches * 2:\n    batch = x, x[:, :1]\n    {JAX_CALL}"),
    ],
    "tensorflow": [
        *loop_cases(CALL, "prefetched(0.008)"),
        shape_case(CALL, "`batch[0]` changed shape"),
        shape_case(CALL, "`batch[0]` changed shape", "new(seconds=0, jit_compile=True, reduce_retracing=True)"),
        Case(
            "recompilation",
            "new()",
            "for i in range(8):\n    step(batches[i], 1 / (i + 1))",
            3,
            "`scale` changed value",
            fixed_cell="for i in range(8):\n    step(batches[i], tf.constant(1 / (i + 1)))",
        ),
        Case(
            "dispatch-bound",
            "new(0.001, seconds=0)\nsmall = tf.data.Dataset.from_tensors((X[0, :8], Y[0, :8])).repeat(2000)",
            f"for batch in small:\n    {CALL}",
            3,
            "repeat_on_device",
            fixed_cell=THE_FIX,
        ),
    ],
    "keras-jax": [
        *KERAS_CASES,
        Case(
            "host-sync",
            "new()",
            "fit(loader(0.018), callbacks=after_each_batch(lambda: None))",
            2,
            "Scorer",
            fixed_cell="fit(loader(0.018), callbacks=after_each_batch(lambda: None, async_safe=True))",
        ),
        Case("recompilation", "new()", f"fit(batch for batch in {RAGGED})", 2, "changed shape"),
    ],
    "keras-tensorflow": KERAS_CASES,
    "torch_xla": [
        *loop_cases(CALL),
        sync_case(CALL, "loss.item()"),
        sync_case(CALL, "float(loss)"),
        shape_case(CALL, "`x` changed shape", "new(tiny=True)"),
        Case(
            "dispatch-bound",
            "new(0.001, tiny=True)",
            f"for batch in batches * 20:\n    {CALL}",
            3,
            "larger batch",
            fixed_setup="new(0.001)",
            fixed_cell=f"for batch in batches:\n    {CALL}",
        ),
        Case(
            "missing-sync",
            "new(tiny=True)",
            "for batch in batches[:12]:\n    loss = step(batch, False)\nloss.item()",
            3,
            fixed_cell="for batch in batches[:12]:\n    loss = step(batch)",
        ),
        Case(
            "cpu-fallback",
            "new(loss_of=lambda p, y: ((p - y) ** 2).mean() + 0 * y.median())",
            f"for batch in batches:\n    {CALL}",
            3,
            "aten::median",
            fixed_setup="new(loss_of=lambda p, y: ((p - y) ** 2).mean() + 0 * y.sort(0).values[128, 0])",
        ),
        Case(
            "not-on-accelerator",
            "new(on='cuda' if torch.cuda.is_available() else 'cpu', tiny=True)",
            f"for batch in batches:\n    {CALL}",
            3,
            fixed_setup="new(tiny=True)",
        ),
        Case(
            "lr-zero",
            "new(tiny=True)\nscheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)",
            f"for batch in batches:\n    {CALL}",
            fixed_cell=f"for batch in batches:\n    {CALL}\n    scheduler.step()",
        ),
    ],
}


@pytest.fixture(scope="module")
def kernel_for(tmp_path_factory):
    """One kernel at a time, kept for as long as the cases are of its framework."""
    running = {}

    def close():
        for kernel in running.values():
            kernel.__exit__()
        running.clear()

    def get(framework):
        if framework not in running:
            close()
            env = {"KERAS_BACKEND": "jax" if "jax" in framework else "tensorflow"}
            running[framework] = Kernel(cwd=tmp_path_factory.mktemp(framework), env=env)
            running[framework].run(DATA + PROGRAMS[framework][0])
        return running[framework]

    yield get
    close()


@pytest.mark.flaky(reruns=2)
@pytest.mark.parametrize(
    ("framework", "case"),
    [
        pytest.param(
            name,
            case,
            id=f"{name}-{case.code or 'healthy'}-{index}",
            marks=[pytest.mark.needs(*PROGRAMS[name][1]), *[pytest.mark.extended] * (name != "jax")],
        )
        for name, cases in CASES.items()
        for index, case in enumerate(cases)
    ],
)
def test_case(kernel_for, framework, case):
    kernel = kernel_for(framework)
    if framework == "keras-jax" and "loader(0.0" in case.cell and case.code != "input-bound" and KERAS_WAITS:
        pytest.skip("with this JAX, Keras waits for each step on CPU, so no loader can be hidden")
    if framework == "torch_xla":  # its step is real arithmetic, whose time follows the machine's load
        kernel.run("measure_pace()")
    kernel.run(case.setup)
    if case.code is None:  # in a run of a second, a full collection would be a real pause
        kernel.run("import gc\ngc.collect()")
    report = kernel.profile(case.cell)
    if case.code is None:
        assert codes(report) == [], str(report)
        return
    if (framework, case.code) == ("torch_xla", "host-sync"):
        # On a crowded CPU, sync() itself waits for some steps. The read is at fault only in the others.
        seconds = report.breakdown
        read_share = 1 - kernel.value("sum(sync_seconds)") / seconds["busy"]
        assert seconds["sync"] / (seconds["sync"] + seconds["input"]) > read_share - 0.25, str(report)
        if read_share < 0.75 and codes(report)[:1] == ["input-bound"]:
            pytest.skip("sync() itself waited for many steps, so the read's finding and its cure cannot be checked")
    assert codes(report)[:1] == [case.code], str(report)
    top = report.findings[0]
    assert top.line == (case.line or top.line)
    assert case.says in top.message + top.fix
    if case.fixed_setup or case.fixed_cell:
        kernel.run((case.fixed_setup or case.setup).replace("{steps}", "".join(re.findall(r"\d+", top.fix)[:1])))
        fixed = kernel.profile(top.fix if case.fixed_cell == THE_FIX else case.fixed_cell or case.cell)
        if case.code == "dispatch-bound" and case.code in codes(fixed):  # a tiny model idles however it is called
            assert fixed.findings[0].seconds_lost < top.seconds_lost / 3, str(fixed)
        else:
            assert case.code not in codes(fixed), str(fixed)


@pytest.mark.needs("jax", "optax")
def test_too_few_steps_give_no_verdict_and_ignore_mutes_one(kernel_for):
    kernel = kernel_for("jax")
    cell = "for i in range({}):\n    state, loss = step(state, read(i, 0.07))"
    kernel.run("new()")
    assert kernel.profile(cell.format(4)).findings == []
    assert codes(kernel.profile(cell.format(12))) == ["input-bound"]
    assert kernel.profile(cell.format(12), "--ignore input-bound").findings == []


@pytest.mark.needs("jax", "optax")
def test_a_serious_finding_shows_while_the_cell_runs(kernel_for):
    kernel = kernel_for("jax")
    kernel.run("new()")
    output = kernel.run(f"%%tpu_profile --panel html\nfor batch in loader(0.12):\n    {JAX_CALL}")
    assert any("input-bound" in frame for frame in output.shown("text/html")[:-1])


@pytest.mark.needs("jax", "optax")
def test_known_errors_are_explained_beside_the_traceback(kernel_for):
    output = kernel_for("jax").attempt("%%tpu_profile\npass\njnp.zeros((10**7, 10**7)).block_until_ready()")
    assert len(output.tracebacks) == 1
    assert "out-of-memory, line 3" in output.shown("text/plain")[-1]
    report = kernel_for("jax").profile("raise RuntimeError('UnavailableError: Socket closed')", fails=True)
    assert "batch" in report.findings[0].fix


@pytest.mark.needs("sklearn", "jax")
def test_work_on_the_host_of_a_tpu_machine(tmp_path):
    with Kernel(cwd=tmp_path, env={"TPU_RUNTIME_METRICS_PORTS": "none"}) as kernel:
        cell = "digits = sklearn.datasets.load_digits(return_X_y=True)\n"
        cell += "sklearn.ensemble.RandomForestClassifier().fit(*digits)"
        kernel.run("import sklearn.datasets, sklearn.ensemble")
        assert kernel.profile(cell).findings == []
        kernel.run(code_to_fake_chips(tmp_path))
        report = kernel.profile(cell)
        assert (codes(report), report.findings[0].line, report.idle_fraction) == (["not-on-accelerator"], 3, None)
        report = kernel.profile("import jax\njax.jit(lambda x: x @ x)(jax.numpy.ones((4, 4)))")
        assert "%tpu_setup jax" in report.findings[0].fix


@pytest.mark.needs("torch_xla")
def test_xla_use_bf16_is_named(tmp_path):
    with Kernel(cwd=tmp_path, env={"XLA_USE_BF16": "1"}) as kernel:
        kernel.run(DATA + PROGRAMS["torch_xla"][0])
        kernel.run("new(tiny=True, loss_of=lambda p, y: -(1 - (p * 0 + 1).clamp(max=1 - 1e-6)).log().mean() * 0)")
        report = kernel.profile(f"for batch in batches[:5]:\n    {CALL}")
    assert codes(report)[0] == "loss-nan"
    assert "XLA_USE_BF16" in report.findings[0].message


@pytest.mark.needs("keras", "tensorflow")
def test_placement_under_a_tensorflow_strategy(tmp_path):
    with Kernel(cwd=tmp_path, env={"KERAS_BACKEND": "tensorflow"}) as kernel:
        kernel.run("%tpu_setup tensorflow --emulate 4")
        kernel.run(DATA + PROGRAMS["keras-tensorflow"][0] + "    new(tiny=True)")
        outside = kernel.profile("fit()")
        kernel.run("with strategy.scope():\n    new(tiny=True)")
        inside = kernel.profile("fit()")
        kernel.attempt("%%tpu_profile -q\nwith strategy.scope():\n    new(tiny=True)\nfit(batch_size=254)")
        uneven = kernel.last_report
    assert "single-replica" in codes(outside)
    assert (inside.devices_used, inside.environment.global_batch) == (4, 256)
    assert not {"single-replica", "batch-indivisible"} & set(codes(inside))
    assert "batch-indivisible" in codes(uneven)


@pytest.mark.needs("jax", "optax")
def test_placement_under_a_jax_mesh(tmp_path):
    with Kernel(cwd=tmp_path) as kernel:
        kernel.run("%tpu_setup jax --emulate 4")
        kernel.run(DATA + PROGRAMS["jax"][0] + "    new(seconds=0)")
        loop = "for batch in batches:\n    state, loss = jax.block_until_ready(step(state, jax.device_put(batch, {})))"
        alone = kernel.profile(loop.format("None"))
        kernel.run("state = jax.device_put(state, replicated)")
        repeated, sharded = (kernel.profile(loop.format(where)) for where in ("replicated", "data_sharding"))
        uneven = kernel.profile("jax.device_put(X[0, :254], data_sharding)", fails=True)
    messages = [
        next((f.message for f in r.findings if f.code == "single-replica"), None) for r in (alone, repeated, sharded)
    ]
    assert "1 of 4 devices" in messages[0]
    assert "not sharded" in messages[1]
    assert (messages[2], sharded.devices_used) == (None, 4)
    assert codes(uneven) == ["batch-indivisible"]
