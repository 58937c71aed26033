"""Flax NNX in each way that its guides write a loop, against a replay that reads every loss."""

import re

import pytest
from pytest import approx  # noqa: PT013
from real_kernel import Kernel, codes

pytestmark = pytest.mark.needs("jax", "optax", "flax")

PRELUDE = """
    import time, jax, numpy as np, optax
    from flax import nnx

    X = np.random.default_rng(0).normal(size=(24, 32, 16)).astype("float32")
    Y = X[..., :4].argmax(-1).astype("int32")
    batches = list(zip(X, Y))
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.1, 5, 40)
    rates = np.asarray(schedule(np.arange(48))).tolist()
    adam = optax.adam(schedule)

    def fresh(tx=adam):
        global model, optimizer, metrics
        model = nnx.Linear(16, 4, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        metrics = nnx.MultiMetric(accuracy=nnx.metrics.Accuracy(), loss=nnx.metrics.Average("loss"))

    def loss_fn(model, x, y):
        logits = model(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), logits

    def step(model, optimizer, metrics, x, y):
        (loss, logits), grads = nnx.value_and_grad(loss_fn, has_aux=True)(model, x, y)
        metrics.update(loss=loss, logits=logits, labels=y)
        optimizer.update(model, grads)

    @nnx.jit
    def eval_step(model, metrics, x, y):
        loss, logits = loss_fn(model, x, y)
        metrics.update(loss=loss, logits=logits, labels=y)

    train_step = nnx.jit(step)

    def replay(tx=adam):
        fresh(tx)
        losses = []
        for x, y in batches:
            train_step(model, optimizer, metrics, x, y)
            losses.append(float(metrics.compute()["loss"]))
            metrics.reset()
        return losses, np.asarray(model.kernel[...]).tobytes()

    losses, weights = replay()
"""
LOOP = "for x, y in batches:\n    train_step(model, optimizer, metrics, x, y)"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(cwd=tmp_path_factory.mktemp("nnx")) as started:
        started.run(PRELUDE)
        yield started


def assert_followed(kernel, report):
    assert (report.steps, report.environment.global_batch) == (24, 32)
    assert report.series["loss"].steps == list(range(1, 25))
    assert report.series["loss"].values == approx(kernel.value("losses"), rel=1e-4)
    assert report.series["learning_rate"].values == approx(kernel.value("rates[:24]"), rel=1e-5)


@pytest.mark.parametrize("bind", ["functools.partial", "nnx.cached_partial"])
def test_the_tutorials_loop_whose_step_returns_nothing(kernel, bind):
    kernel.run(f"import functools\nfresh()\nlog, bound = {{}}, {bind}(train_step, model, optimizer, metrics)")
    report = kernel.profile("""
        for number, (x, y) in enumerate(batches):
            if number == 0:
                for x_test, y_test in batches[:5]:
                    eval_step(model, metrics, x_test, y_test)
                metrics.reset()
            bound(x, y)
            if number % 8 == 7:
                for prefix in "", "val_":
                    for x, y in batches[:12] if prefix else ():
                        eval_step(model, metrics, x, y)
                    for name, value in metrics.compute().items():
                        log.setdefault(prefix + name, []).append(float(value))
                    metrics.reset()
    """)
    assert_followed(kernel, report)
    assert kernel.value("np.asarray(model.kernel[...]).tobytes() == weights")
    for name in "accuracy", "val_accuracy", "val_loss":
        assert (report.series[name].steps, report.series[name].values) == ([8, 16, 24], kernel.value(f"log[{name!r}]"))
    assert (report.environment.framework, report.guessed) == ("Flax NNX", ["batch"])
    assert kernel.value("'tpumagic' not in type(train_step).__call__.__code__.co_filename")


def test_a_later_cell_goes_on_from_the_optimizers_count_and_the_metrics_total(kernel):
    kernel.run("fresh()\nfor x, y in batches[:10]:\n    train_step(model, optimizer, metrics, x, y)")
    report = kernel.profile(LOOP.replace("batches", "batches[10:]"))
    assert report.series["learning_rate"].values == approx(kernel.value("rates[10:24]"), rel=1e-5)
    assert report.series["loss"].steps == list(range(2, 15))  # the first would be mixed with the earlier cell's
    assert report.series["loss"].values == approx(kernel.value("losses[11:]"), rel=1e-4)


@pytest.mark.parametrize(
    ("needs", "loop"),
    [
        ("jit", "bound = nnx.cached_partial(train_step, model, optimizer, metrics)\nfor x, y in batches: bound(x, y)"),
        (
            "jit_partial",
            "bound = nnx.jit_partial(step, model, optimizer, metrics, graph=False)\nfor x, y in batches: bound(x, y)",
        ),
        (
            "jit_partial",
            "as_trees = nnx.jit(step, graph=False)\nfor x, y in batches: as_trees(model, optimizer, metrics, x, y)",
        ),
        (
            "jit",
            """
            structure, state = nnx.split((model, optimizer, metrics))
            @jax.jit
            def functional(state, x, y):
                step(*(parts := nnx.merge(structure, state)), x, y)
                return nnx.state(parts)
            for x, y in batches:
                state = functional(state, x, y)
            """,
        ),
        (
            "jit",
            """
            gradient = nnx.jit(nnx.value_and_grad(lambda model, x, y: loss_fn(model, x, y)[0]))
            apply = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))
            for x, y in batches:
                loss, grads = gradient(model, x, y)
                apply(model, optimizer, grads)
            """,
        ),
        (
            "jit",
            """
            for x, y in batches:
                (loss, _), grads = nnx.value_and_grad(loss_fn, has_aux=True)(model, x, y)
                optimizer.update(model, grads)
            """,
        ),
    ],
    ids=["cached_partial", "jit_partial", "tree mode", "split and merge", "gradients apart", "not jitted"],
)
def test_other_ways_to_call_the_step(kernel, needs, loop):
    if not kernel.value(f"hasattr(nnx, {needs!r})"):
        pytest.skip(f"this Flax has no nnx.{needs}")
    kernel.run("state = None\nfresh()")
    report = kernel.profile(loop)
    assert report.steps == 24
    assert report.environment.global_batch in (32, None)
    assert report.series["loss"].values == approx(kernel.value("losses"), rel=1e-4)
    assert report.series["learning_rate"].values == approx(kernel.value("rates[:24]"), rel=1e-5)


def test_the_fix_for_dispatch_runs_as_printed_and_is_not_given_twice(kernel):
    kernel.run("fresh()\nnet, rngs = model, nnx.Rngs(0)\nnoisy = nnx.jit(lambda m, o, s, _, x, y: step(m, o, s, x, y))")

    def fix_after(call):
        report = kernel.profile(f"for x, y in batches * 60:\n    {call}")
        assert report.steps == 24 * 60
        return next((finding.fix for finding in report.findings if finding.code == "dispatch-bound"), "")

    fix = fix_after("noisy(net, optimizer, metrics, rngs, x, y=y)")
    assert "nnx.cached_partial(noisy, net, optimizer, metrics, rngs)" in fix
    kernel.run(fix)
    assert "cached_partial" not in fix_after(re.search(r"call (cached_step\(.*?\))", fix)[1])


def test_accumulation(kernel):
    kernel.run("multi = optax.MultiSteps(adam, 3)\nparts = replay(multi)[0]\nfresh(multi)")
    report = kernel.profile(LOOP)
    assert (report.steps, report.environment.global_batch) == (8, 96)
    assert report.series["loss"].values == approx(kernel.value("np.reshape(parts, (8, 3)).mean(1).tolist()"), rel=1e-4)
    assert report.series["learning_rate"].values == approx(kernel.value("rates[:8]"), rel=1e-5)


def test_a_rate_that_the_loop_sets(kernel):
    kernel.run("fresh(optax.inject_hyperparams(optax.sgd)(learning_rate=0.5))")
    report = kernel.profile(LOOP + "\n    optimizer.opt_state.hyperparams['learning_rate'][...] *= 0.5")
    assert report.series["learning_rate"].values == approx([0.5**step for step in range(1, 25)])


def test_nan_in_a_metric_stops_the_run(kernel):
    kernel.run("fresh()")
    loop = "for i in range(3000):\n    train_step(model, optimizer, metrics, X[0] * (np.nan if i > 3 else 1), Y[0])"
    report = kernel.profile(loop + "\n    time.sleep(0.005)", "--stop-on-nan", fails=True)
    assert (report.status, codes(report)[0]) == ("stopped", "loss-nan")
    assert "at step 5" in report.findings[0].message
    assert report.steps == kernel.value("int(optimizer.step[...])") < 3000


def test_evaluating_alone_is_inference(kernel):
    kernel.run("fresh()")
    report = kernel.profile("for x, y in batches:\n    eval_step(model, metrics, x, y)")
    assert (report.steps, report.batches) == (None, 24)
    assert report.examples_per_second * report.step_seconds == approx(32)


def test_a_new_optimizer_for_each_round_is_named_and_one_shared_cures_it(kernel):
    rounds = "for _ in range(6):\n    fresh({})\n    " + LOOP.replace("\n", "\n    ")
    report = kernel.profile(rounds.format("optax.adam(0.01)"))
    finding = next(finding for finding in report.findings if finding.code == "recompilation")
    assert report.steps == 144
    assert "`optimizer` held a new optimizer" in finding.message
    assert "Pad" not in finding.fix
    assert "recompilation" not in codes(kernel.profile(rounds.format("adam")))
