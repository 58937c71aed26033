"""The state of torch_xla's runtime. Private hooks checked on torch_xla 2.8 and 2.9."""

import torch_xla
import torch_xla.runtime as xr


def is_started() -> bool:
    return bool(torch_xla._XLAC._xla_runtime_is_initialized())


def devices() -> tuple[str, int]:
    """Kind and number of devices. Starts the runtime if it is not running."""
    return xr.device_type(), xr.global_runtime_device_count()


def uses_spmd() -> bool:
    return bool(xr.is_spmd())


def cache_is_fixed() -> bool:
    """Whether it is too late to choose a directory for compiled programs."""
    return bool(torch_xla._XLAC._xla_computation_cache_is_initialized())
