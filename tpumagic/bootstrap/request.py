"""What the user asked of set-up, checked before anything is touched."""

import os
from dataclasses import dataclass

from tpumagic.errors import InvalidValue, whole_number

FRAMEWORKS = ("keras", "jax", "torch", "tensorflow")  # in order of preference
MAX_BATCH = 2**31 - 1
MAX_SEED = 2**32 - 1  # NumPy's limit
MAX_EMULATED_DEVICES = 256  # each takes threads
_BOUNDS = {"batch": (1, MAX_BATCH), "seed": (0, MAX_SEED), "emulate": (1, MAX_EMULATED_DEVICES)}


@dataclass(frozen=True)
class Request:
    framework: str | None
    batch: int | None
    precision: str | None
    seed: int | None
    cache: str | None
    require_tpu: bool
    emulate: int | None
    spawn: bool

    def __post_init__(self) -> None:
        if self.framework not in (None, *FRAMEWORKS):
            raise InvalidValue(f"framework must be one of {', '.join(FRAMEWORKS)}; got {self.framework!r}.")
        if self.precision not in (None, "bf16", "fp32"):
            raise InvalidValue(f"precision must be 'bf16' or 'fp32'; got {self.precision!r}.")
        for name, bounds in _BOUNDS.items():
            if (value := getattr(self, name)) is not None:
                whole_number(name, value, *bounds)
        if self.emulate and self.require_tpu:
            raise InvalidValue(f"--emulate {self.emulate} runs on the CPU, which --require-tpu forbids. Drop one.")
        if self.spawn and self.framework not in (None, "torch"):
            raise InvalidValue(f"--spawn is for torch; {self.framework} drives all chips from one process. Drop it.")


def cache_location(cache: object) -> str | None:
    """An absolute path, so that changing directory does not move the cache. A bucket's address stays as it is."""
    if cache is None:
        return None
    path = os.fspath(cache) if isinstance(cache, os.PathLike) else cache
    if not isinstance(path, str) or not path or "\0" in path:
        raise InvalidValue(f"cache must name a directory; got {cache!r}.")
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def make_cache_directory(path: str) -> None:
    if "://" in path:
        return
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as problem:
        raise InvalidValue(f"Cannot keep the cache in {path!r}: {problem.strerror}. Name another directory.") from None
    if not os.access(path, os.W_OK):
        raise InvalidValue(f"Cannot keep the cache in {path!r}: it is read-only. Name another directory.")
