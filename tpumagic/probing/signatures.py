"""Saying what differed between two compiles of one program."""

from collections.abc import Mapping
from typing import Any, Literal

from tpumagic.events import Change
from tpumagic.probing.source import is_user_file

# For each argument: what about it selects a compiled program (its "shape", "dtype" or "value", or the id of an
# "optimizer" or a "function" in it).
Signature = Mapping[str, Mapping[str, object]]
NEW_FUNCTION = Change("function", "a new function was compiled each time")


def identity(function: Any) -> object:
    """The same for two closures of one definition of the user's, so that compiling inside a loop shows."""
    inner = function
    while wrapped := getattr(inner, "__wrapped__", None) or getattr(inner, "func", None):
        inner = wrapped
    code = getattr(inner, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code and is_user_file(code.co_filename) else id(function)


def describe(value: Any) -> dict[str, object]:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return {"shape": tuple(value.shape), "dtype": value.dtype}
    if type(value) in (bool, int, str, type(None)):
        return {"value": repr(value)[:40]}
    if callable(value):
        return {"function": id(value)}
    # Any other repr may be the user's own code.
    return {"value": f"{value:.6g}" if isinstance(value, float) else f"a {type(value).__name__} at {id(value):#x}"}


def difference(before: Signature, after: Signature) -> Change | None:
    """A new optimizer also brings new functions, so only the first of these aspects that differs is told."""
    for aspect in ("shape", "dtype", "optimizer", "value", "function"):
        for name, aspects in after.items():
            if aspect in aspects and (old := before.get(name, {}).get(aspect, new := aspects[aspect])) != new:
                if aspect == "optimizer":
                    return Change(
                        "optimizer",
                        f"`{name}` held a new optimizer each time, which counts as different even with equal settings",
                    )
                if aspect == "function":
                    return Change("function", f"`{name}` held a new function object each time")
                kind: Literal["shape", "value"] = "shape" if aspect == "shape" else "value"
                return Change(kind, f"`{name}` changed {aspect} from {old} to {new}", _has_fewer_rows(old, new))
    added = [name for name in after if name not in before]
    return Change("shape", f"`{added[0]}` is a new argument") if added else None


def _has_fewer_rows(old: Any, new: Any) -> bool:
    is_shape = all(type(shape) is tuple and shape and type(shape[0]) is int for shape in (old, new))
    return is_shape and old[1:] == new[1:] and new[0] < old[0]
