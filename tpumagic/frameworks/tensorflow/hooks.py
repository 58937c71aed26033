"""TensorFlow's private hooks, each named here and nowhere else. Checked with TensorFlow 2.20 and 2.22."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import model_pb2
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import concrete_function, polymorphic_function
from tensorflow.python.util import nest

from tpumagic.frameworks.common.shield import Shield


def around_function_calls(shield: Shield, before: Callable[..., Any], after: Callable[..., None]) -> None:
    """The user's call of a `tf.function`, which may trace before it runs."""
    shield.observe(polymorphic_function.Function, "__call__", "see tf.function tracing", before=before, after=after)


def around_executions(shield: Shield, before: Callable[..., Any], after: Callable[..., None]) -> None:
    """Running a traced graph: `(concrete function, flat inputs, captured inputs)`."""
    shield.observe(
        concrete_function.ConcreteFunction, "_call_flat", "see TensorFlow's calls", before=before, after=after
    )


def is_async() -> bool:
    return bool(context.is_async())


def compiles_with_xla(function: Any) -> bool:
    return bool(function._jit_compile)


def with_paths(structure: Any) -> list[tuple[tuple[object, ...], Any]]:
    return list(nest.flatten_with_tuple_paths(structure))


def nodes(concrete: Any) -> Iterator[Any]:
    """The graph's nodes, with those of the functions and loop bodies that it calls."""
    yield from concrete.function_def.node_def
    pending, seen = list(concrete.graph._functions.values()), set()
    while pending:
        if (function := pending.pop()).name not in seen:
            seen.add(function.name)
            pending += function.children
            yield from function.cached_definition.node_def


def seconds_between_fetches(iterator: Any) -> list[float]:
    """tf.data's own record of the latest pauses between one batch's arrival and the request for the next."""
    if isinstance(iterator, tf.distribute.DistributedIterator):
        iterator = iterator._iterators[0]._iterator
        iterator = getattr(iterator, "_device_iterators", [iterator])[0]
    model = tf.raw_ops.IteratorGetModelProto(iterator=iterator._iterator_resource)
    return [microseconds / 1e6 for microseconds in model_pb2.ModelProto.FromString(model.numpy()).gap_times]
