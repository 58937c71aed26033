"""A stopped run's functions return what they hold, whatever surrounds their loop."""

import textwrap

import pytest
from kernels import Kernel

pytestmark = pytest.mark.needs("jax")

STEP = "w = step(w)"
FUNCTIONS = {
    "a wrapped return": f"""
        for epoch in range(100):
            for batch in range(100):
                {STEP}
        return (w,
                log)
    """,
    "a wrapped call": f"""
        for epoch in range(100):
            for batch in range(100):
                {STEP}
        result = tuple(
            [w, log]
        )
        return result
    """,
    "a loop that ends a with": f"""
        with logged("exit"):
            for batch in range(100):
                {STEP}
        return w, log
    """,
    "a with between two loops": f"""
        for epoch in range(100):
            with logged("outer"), logged("exit"):
                for batch in range(100):
                    {STEP}
        return w, log[:1]
    """,
    "a loop that ends a try": f"""
        try:
            while True:
                {STEP}
        except KeyboardInterrupt:
            log.append("handler")
        return w, log
    """,
    "a finally": f"""
        for epoch in range(100):
            try:
                for batch in range(100):
                    {STEP}
            finally:
                log.append("exit")
        return w, log
    """,
    "a branch": f"""
        if log is not None:
            for batch in range(100):
                {STEP}
            else:
                log.append("else")
        else:
            log.append("other branch")
        if w is None:
            log.append("never")
        return w, log
    """,
}


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as started:
        started.run("""
            import contextlib, jax
            step = jax.jit(lambda w: w + 1, donate_argnums=0)

            @contextlib.contextmanager
            def logged(word):
                yield
                log.append(word)  # not reached if an exception passes through
        """)
        yield started


@pytest.mark.parametrize("shape", FUNCTIONS)
def test_donated_state_comes_back(kernel, shape):
    body = textwrap.indent(textwrap.dedent(FUNCTIONS[shape]), "    ")
    kernel.run(f"def train(w):\n    unused = 0{body}\nw, log, seen = jax.numpy.zeros((2, 2)), [], None")
    report = kernel.profile("w, seen = train(w)", "--steps 7")
    assert (report.status, report.steps) == ("stopped", 7)
    assert kernel.value("[float(w[0, 0]), seen]") == [7, ["exit"] * ('"exit"' in body)]
