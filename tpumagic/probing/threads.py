"""Our background threads."""

import contextvars
import threading
from collections.abc import Callable


def cell_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """What it shows goes to the cell that is running now, which ipykernel 7 finds through the context."""
    return threading.Thread(target=contextvars.copy_context().run, args=(work,), name=f"tpumagic-{name}", daemon=True)
