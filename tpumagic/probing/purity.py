"""Proving that one more call of a user's function changes nothing. Whatever is not known to be harmless is not."""

import builtins
import functools
import math
import sys
from numbers import Number
from types import FunctionType, MethodType
from typing import Any

from tpumagic.probing.captures import Capture, closure, member, reads
from tpumagic.probing.source import is_library_module, is_user_file

MOST_VALUES = 5000
_BUILTINS = "abs bool divmod enumerate float int isinstance len max min pow range reversed round sorted sum tuple zip"
# By these names, array libraries offer plain arithmetic and its constants.
_MATH = (
    "abs add arange array asarray cast ceil clip concatenate cond constant convert_to_tensor cos cosh divide e equal "
    "exp expm1 float32 float64 floor floor_divide floordiv full greater greater_equal inf int32 int64 interp less "
    "less_equal linspace log log10 log1p log2 logical_and logical_or max maximum min minimum mod multiply ones pi pow "
    "power round rsqrt searchsorted select sign sin sqrt square stack subtract sum take tanh where zeros"
)
_TAKE_NO_OUT = {"array", "asarray", "float32", "float64", "interp", "searchsorted", "select", "where"}
_READING_ATTRIBUTES = {"astype", "dtype", "get", "item", "numpy", "shape"}
_EFFECTS = ("STORE_ATTR", "STORE_GLOBAL", "STORE_S", "DELETE_", "IMPORT_", "LOAD_BUILD", "LOAD_SUPER")


def is_pure(value: Any, schedule_modules: tuple[str, ...]) -> bool:
    """`schedule_modules` start the names of a library's modules whose own code keeps no state."""
    pending, seen = [value], {}
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            if len(seen) > MOST_VALUES or (parts := _parts(value, schedule_modules)) is None:
                return False
            pending += parts
    return True


def _parts(value: Any, schedule_modules: tuple[str, ...]) -> list[Any] | None:
    """What else must be pure for `value` to be; None if it may not be itself."""
    if _is_immutable(value) or _is_array(value):
        return []
    if type(value) in (tuple, list, dict):
        return list(value.values() if type(value) is dict else value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    function, owner = (value.__func__, value.__self__) if isinstance(value, MethodType) else (value, None)
    if not isinstance(function, FunctionType):
        call = None if isinstance(value, type) else member(value, "__call__")
        return [call] if isinstance(call, MethodType) else None
    if is_user_file(function.__code__.co_filename):
        return _read_by(function, owner, schedule_modules)
    if function.__module__.startswith(schedule_modules):
        return [*closure(function).values(), *getattr(owner, "__dict__", {}).values()]
    return None


def _read_by(function: FunctionType, owner: Any, schedule_modules: tuple[str, ...]) -> list[Any] | None:
    if (loaded := _loaded_by(function, owner)) is None:
        return None
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    may_fill_an_array = False
    for capture in loaded:
        root, last, value = capture.label.partition(".")[0], capture.label.rpartition(".")[2], capture.read()
        module = closure(function).get(root, function.__globals__.get(root))
        if module is math or getattr(value, "__self__", None) is math:
            continue
        if is_library_module(module):
            is_schedule = (getattr(value, "__module__", None) or "").startswith(schedule_modules)
            if not (is_schedule or (last in _MATH.split() and "random" not in capture.label)):
                return None
            may_fill_an_array |= module.__name__ == "numpy" and callable(value) and last not in _TAKE_NO_OUT
        elif root not in function.__globals__ and hasattr(builtins, root):
            if capture.label not in _BUILTINS.split():
                return None
        elif value is None and "." in capture.label:  # its owner may make it up, by running code
            return None
        else:
            values.append(value)
    changes_in_place = any(i.opname == "BINARY_OP" and i.argrepr.endswith("=") for i, _ in reads(function, owner))
    changeable = [value for value in values if not (_is_immutable(value) or callable(value))]
    is_exposed = bool(changeable) if changes_in_place else may_fill_an_array and any(map(_is_array, changeable))
    return None if is_exposed else values


def _loaded_by(function: FunctionType, owner: Any) -> list[Capture] | None:
    """The outside values that it uses; None if it stores to any, or calls a method of something that it made."""
    loaded: list[Capture] = []
    for instruction, capture in reads(function, owner):
        operation, name = instruction.opname, instruction.argval
        is_attribute = "LOAD_ATTR" in operation or "LOAD_METHOD" in operation
        only_reads = is_attribute and name in _READING_ATTRIBUTES
        if operation.startswith(_EFFECTS) or (operation == "STORE_DEREF" and name in function.__code__.co_freevars):
            return None
        if not capture:
            if is_attribute and not only_reads:
                return None
        elif not (is_attribute or capture.label.endswith("]")):
            loaded.append(capture)
        elif not (only_reads and _is_data(loaded[-1].read())) and (
            is_attribute or type(loaded[-1].read()) in (tuple, list, dict)
        ):
            loaded[-1] = capture  # only this part is used, and it was reached without running code
    return loaded


def _is_immutable(value: Any) -> bool:
    return value is None or isinstance(value, Number | str | range)


def _is_array(value: Any) -> bool:
    """Or a library's variable."""
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None) or "<frozen "
    return hasattr(type(value), "__array__") and not is_user_file(file) and type(value).__module__ != "__main__"


def _is_data(value: Any) -> bool:
    return type(value) is dict or _is_array(value)
