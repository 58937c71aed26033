"""Many steps in one call, as one `jax.jit` around `lax.scan`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpumagic.errors import InvalidValue

_STACKED_ON_DEVICE = (jax.Array, bool, int, float, complex)


@dataclass
class _Stack:
    """Consecutive batches that are alike, with one column for each of their arrays.

    Host arrays are copied into one array as they arrive, which costs one transfer and lets a loader reuse its buffer.
    Device arrays stay in a list, and are stacked inside the program, which keeps their sharding.
    """

    structure: Any
    kinds: list[Any]  # each array's type, shape and dtype
    columns: list[Any]
    length: int = 0

    def rows(self, start: int, stop: int) -> tuple[Any, list[Any]]:
        return self.structure, [column[start:stop] for column in self.columns]


def _take(iterator: Iterator[Any], steps: int) -> list[_Stack]:
    stacks: list[_Stack] = []
    stack = None
    for index, batch in enumerate(islice(iterator, steps)):
        leaves, structure = jax.tree_util.tree_flatten(batch)
        try:
            kinds = [(type(leaf), leaf.shape, leaf.dtype) for leaf in leaves]
        except AttributeError:  # a Python number among the arrays
            kinds = [(type(leaf), np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves]
        if stack is None or kinds != stack.kinds or structure != stack.structure:
            stack = _Stack(structure, kinds, [_empty_column(leaf, steps - index) for leaf in leaves])
            stacks.append(stack)
        for column, leaf in zip(stack.columns, leaves):  # noqa: B905 (strict= is slow, and the kinds are equal)
            column[stack.length] = leaf
        stack.length += 1
    return stacks


def _empty_column(leaf: Any, rows: int) -> Any:
    if isinstance(leaf, _STACKED_ON_DEVICE) and not isinstance(leaf, np.generic):
        return [None] * rows
    array = np.asarray(leaf)
    return np.empty((rows, *array.shape), array.dtype)


def _joined(*parts: Any) -> Any:
    if len({part.shape[1:] for part in parts}) == 1:
        return jnp.concatenate(parts)
    return [row for part in parts for row in part]  # one result per example, and the last batch was smaller


class Loop:
    def __init__(self, step: Callable[[Any, Any], Any], steps: int, donate: bool) -> None:
        def checked_step(state: Any, batch: Any) -> Any:
            result = step(state, batch)
            if not (isinstance(result, tuple | list) and len(result) == 2):
                found = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
                raise InvalidValue(f"The step must return (state, output), such as (state, loss); it returned {found}.")
            return result[0], jnp.zeros(0) if result[1] is None else result[1]  # so that len() counts the steps

        def repeat_on_device(state: Any, structure: Any, columns: list[Any]) -> Any:
            stacked = [jnp.stack(column) if isinstance(column, list) else column for column in columns]
            return jax.lax.scan(checked_step, state, jax.tree.unflatten(structure, stacked))

        self._scan = jax.jit(repeat_on_device, static_argnums=1, donate_argnums=0 if donate else ())
        self._steps = steps
        self._no_outputs: Any = None

    def __call__(self, state: Any, iterator: Iterator[Any]) -> tuple[Any, Any]:
        stacks = _take(iterator, self._steps)
        if not stacks:
            return state, np.zeros(0) if self._no_outputs is None else self._no_outputs
        if len(stacks) <= 2:  # whole batches, and perhaps a smaller last one
            calls = [stack.rows(0, stack.length) for stack in stacks]
        else:  # each length would be compiled for each shape, so these go one at a time
            calls = [stack.rows(row, row + 1) for stack in stacks for row in range(stack.length)]
        parts = []
        for structure, columns in calls:
            state, outputs = self._scan(state, structure, columns)
            parts.append(outputs)
        if self._no_outputs is None:
            self._no_outputs = jax.tree.map(lambda rows: np.zeros((0, *rows.shape[1:]), rows.dtype), outputs)
        return state, parts[0] if len(parts) == 1 else jax.tree.map(_joined, *parts)
