"""What passes between torch_xla's probe and a trainer as a graph is about to run."""

from typing import NamedTuple

from tpumagic.probing.signatures import Signature

# As findings and fixes name them.
NO_UPDATE, READ = "a graph for validation, logging or inference", "a graph run to read a value"


class Call(NamedTuple):
    """A sync. The trainer hears of it first, and may answer with a `Graph`."""

    may_compile: bool


class Graph(NamedTuple):
    trains: bool
    inputs: Signature | None = None  # wanted where it may compile, to say what changed
