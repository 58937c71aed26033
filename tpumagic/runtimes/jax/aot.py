"""Lowering a JAX step for TPU devices that this machine need not have. Only shapes are used; the step never runs."""

import io
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import jax
import jax.extend
import numpy as np

from tpumagic.errors import InvalidValue, TpumagicError
from tpumagic.probing.lowered import LoweredStep
from tpumagic.runtimes.jax.optax_objects import is_from_optax
from tpumagic.runtimes.jax.runtime import is_started

MAX_CAPTURED_BYTES = 512 * 2**20
_OPTIMIZER_KEY = re.compile(r"\bopt(imi[sz]er)?(_?state)?\b")


class JaxStep:
    """`batched`, `donate` and `optimizer` hold argument positions."""

    def __init__(
        self,
        step: Callable[..., Any],
        arguments: Sequence[Any],
        batched: Sequence[int],
        donate: Sequence[int],
        optimizer: Sequence[int] = (),
    ) -> None:
        if not arguments:
            raise InvalidValue("Give the step's example arguments after it, as arrays or jax.ShapeDtypeStruct.")
        self._arguments, self._batched, self._optimizer = arguments, batched, optimizer
        # A jitted step keeps its own static and donated arguments.
        self._may_have_static_arguments = as_it_is = isinstance(step, jax.stages.Wrapped) and not donate
        self._jitted: Any = step if as_it_is else jax.jit(step, donate_argnums=donate, keep_unused=True)
        shapes = [np.shape(leaf) for position in batched for leaf in jax.tree.leaves(arguments[position])]
        if batched and (not shapes or () in shapes or len({shape[0] for shape in shapes}) > 1):
            raise InvalidValue(
                f"Every array of a batch must have the same leading size, but the shapes are {shapes[:8]}. "
                "Pass what is not part of the batch as another argument."
            )
        self.example_batch: int | None = shapes[0][0] if batched else None

    def require_compiler(self) -> None:
        if not (find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
            raise TpumagicError(
                f'The TPU compiler, libtpu, is not installed. Run %pip install "jax[tpu]=={jax.__version__}", which '
                "keeps your JAX and needs Linux on x86-64. Where torch_xla uses a TPU, as on Kaggle, that libtpu can "
                'break it: install "torch_xla[tpu]" there instead.'
            )

    def lower(self, devices: int, batch: int | None) -> LoweredStep:
        with _runtime_left_as_found():
            mesh = self._mesh(devices)
            arguments = [self._abstract(position, mesh, batch) for position in range(len(self._arguments))]
            no_mesh = jax.sharding.Mesh(np.empty((), object), ())  # hides one that the user has set
            with jax.set_mesh(no_mesh), jax.sharding.use_abstract_mesh(mesh):
                traced = self._jitted.trace(*arguments)
                _refuse_large_constants(traced)
                module = traced.lower(lowering_platforms=("tpu",)).compiler_ir()
            if (partitions := module.operation.attributes["mhlo.num_partitions"].value) != devices:
                raise InvalidValue(
                    f"The step is bound to {partitions} device(s), and this TPU has {devices}. "
                    "Pass its arrays as arguments, and leave the shardings out of its jax.jit."
                )
        bytecode = io.BytesIO()
        module.operation.write_bytecode(bytecode)
        batch_bytes = _bytes_per_device([arguments[position] for position in self._batched])
        state = {position: tree for position, tree in enumerate(arguments) if position not in self._batched}
        optimizer_bytes = _bytes_per_device(
            [tree if position in self._optimizer else _optimizer_state(tree) for position, tree in state.items()]
        )
        return LoweredStep(
            stablehlo=bytecode.getvalue(),
            compiler="tpumagic.runtimes.jax.aot_child",
            uses_shardy=jax.config.jax_use_shardy_partitioner,
            weight_bytes=_bytes_per_device(state) - optimizer_bytes,
            optimizer_bytes=optimizer_bytes,
            batch_bytes=batch_bytes,
            has_loop=b"while\0" in bytecode.getvalue(),  # the bytecode lists the names of the ops that it uses
        )

    def _mesh(self, devices: int) -> Any:
        """The mesh that the example arrays are on, resized if it has one axis; or else a plain data-parallel one."""
        shardings = [leaf.sharding for leaf in jax.tree.leaves(self._arguments) if _split_over(leaf) is not None]
        if not shardings:
            return jax.sharding.AbstractMesh((devices,), ("data",), (jax.sharding.AxisType.Auto,))
        mesh = shardings[0].mesh
        if len(mesh.axis_names) > 1 and mesh.size != devices:
            raise InvalidValue(
                f"The arguments are split over a mesh of {dict(mesh.shape)}, which does not map onto {devices} "
                f"device(s). Choose a TPU with {mesh.size}, or shard them over another mesh."
            )
        sizes = mesh.axis_sizes if len(mesh.axis_names) > 1 else (devices,)
        return jax.sharding.AbstractMesh(sizes, mesh.axis_names, mesh.axis_types)

    def _abstract(self, position: int, mesh: Any, batch: int | None) -> Any:
        def describe(leaf: Any) -> Any:
            if isinstance(leaf, int | float) and not self._may_have_static_arguments:
                leaf = jax.typeof(leaf)
            if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
                return leaf
            shape, spec = tuple(leaf.shape), _split_over(leaf)
            if position in self._batched:
                shape, spec = (batch, *shape[1:]), spec or jax.P(mesh.axis_names[0])
            sharding = jax.NamedSharding(mesh, spec or jax.P())
            try:
                sharding.shard_shape(shape)
            except ValueError:
                raise InvalidValue(
                    f"An array of shape {shape} in argument {position} cannot be split evenly as {spec} over "
                    f"{dict(mesh.shape)}. Change that size, or the TPU."
                ) from None
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding, weak_type=getattr(leaf, "weak_type", False))

        return jax.tree.map(describe, self._arguments[position])


@contextmanager
def _runtime_left_as_found() -> Iterator[None]:
    """Lowering starts JAX's runtime, which would take the TPU. If none runs yet, it gets the CPU for a moment."""
    if is_started():
        yield
        return
    platforms = jax.config.jax_platforms
    jax.config.update("jax_platforms", "cpu")
    try:
        yield
    finally:
        jax.extend.backend.clear_backends()
        jax.config.update("jax_platforms", platforms)


def _split_over(leaf: Any) -> Any:
    """An example array's own PartitionSpec, if it splits any axis."""
    sharding = getattr(leaf, "sharding", None)
    return sharding.spec if isinstance(sharding, jax.NamedSharding) and any(sharding.spec) else None


def _refuse_large_constants(traced: Any) -> None:
    captured_bytes = sum(constant.aval.size * constant.aval.dtype.itemsize for constant in traced.jaxpr.jaxpr.constvars)
    if captured_bytes > MAX_CAPTURED_BYTES:
        raise InvalidValue(
            f"The step closes over {captured_bytes:,} bytes of arrays, which would be copied into the program; "
            f"the limit is {MAX_CAPTURED_BYTES:,}. Pass them as arguments."
        )


def _optimizer_state(tree: Any) -> list[Any]:
    """The parts that are optax states, or that sit under a name such as `opt_state`."""

    parts = jax.tree.leaves_with_path(tree, is_leaf=is_from_optax)
    return [part for path, part in parts if is_from_optax(part) or _OPTIMIZER_KEY.search(jax.tree_util.keystr(path))]


def _bytes_per_device(tree: Any) -> int:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.ShapeDtypeStruct))
    return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)
