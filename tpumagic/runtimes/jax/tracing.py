"""Recording a trace with JAX's profiler.

Private, checked in jax 0.7.2, 0.10.2 and 0.12.1: `_profile_state` and `_profiler.ProfilerSession`.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from jax._src import profiler

from tpumagic.probing.trace_session import StopTrace, giving_way

_SESSION_NAMES = ("profile_session", "session")  # the second from jax 0.12


@contextmanager
def _tensorflow_hidden() -> Iterator[None]:
    """jaxlib 0.7.2 imports TensorFlow as a session starts and stops. That takes seconds, and breaks torch_xla."""
    thread = threading.get_ident()

    def find_spec(name: str, *_: object) -> None:
        if name == "tensorflow" and threading.get_ident() == thread:
            raise ModuleNotFoundError(name, name=name)

    finder = SimpleNamespace(find_spec=find_spec)
    sys.meta_path = [finder, *sys.meta_path]  # a new list, since another thread may be walking the old one
    try:
        yield
    finally:
        sys.meta_path = [other for other in sys.meta_path if other is not finder]


def start(folder: Path) -> StopTrace | None:
    """A TPU is traced once JAX holds it."""
    options = profiler.ProfileOptions()
    options.python_tracer_level = 0
    with profiler._profile_state.lock, _tensorflow_hidden():
        if any(getattr(profiler._profile_state, name, None) for name in _SESSION_NAMES):
            return None
        session = profiler._profiler.ProfilerSession(options)
        export = _tensorflow_hidden()(lambda: session.stop_and_export(str(folder)))
        return giving_way(profiler._profiler, "ProfilerSession", export)
