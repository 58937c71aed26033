"""The state of JAX's runtime. Private hook checked on jax 0.7.2, 0.10.2 and 0.12.1."""

import jax
from jax._src import xla_bridge


def is_started() -> bool:
    return bool(xla_bridge.backends_are_initialized())


def devices() -> tuple[str, int]:
    """Kind and number of devices. Starts the runtime if it is not running."""
    return jax.default_backend().upper(), jax.device_count()


def hosts_are_connected() -> bool:
    return bool(jax.distributed.is_initialized())
