"""Stopping before a set-up that cannot work, or that would kill the kernel."""

import os

from tpumagic.bootstrap.plan import Plan
from tpumagic.bootstrap.runtimes import (
    RUNTIME_MODULES,
    TITLES,
    Devices,
    ask,
    is_imported,
    is_installed,
    keras_backend,
    started_devices,
)
from tpumagic.errors import TpumagicError
from tpumagic.hardware.clashes import find_clashes
from tpumagic.hardware.holders import chip_holders, libtpu_is_loaded

# torch_xla declares no dependency on torch, and works only with the torch of its own minor version.
_REQUIREMENTS = dict.fromkeys(("torch", "torch_xla"), '"torch==2.9.*" "torch_xla==2.9.*"')


def check(plan: Plan, started: Devices | None, earlier: list[Plan]) -> None:
    """Raises TpumagicError unless the plan can be carried out. `started` describes its runtime, if that runs."""
    runs_on_tpu = started is not None and started.kind == "TPU"
    if plan.request.require_tpu and plan.obstacle and not runs_on_tpu:
        raise TpumagicError(f"--require-tpu: {plan.obstacle}")
    _check_packages(plan)
    if reason := _import_conflict(plan) or _runtime_conflict(plan, started, earlier):
        raise _restart_needed(reason)
    if plan.on_tpu and plan.host.chips and not runs_on_tpu:
        _check_chips_are_free(plan)


def _restart_needed(reason: str) -> TpumagicError:
    return TpumagicError(f"{reason} Please restart the kernel, then run %tpu_setup before importing any framework.")


def _check_packages(plan: Plan) -> None:
    needed = [plan.framework, plan.runtime]
    if plan.runtime == "torch" and (plan.emulate or plan.request.spawn):
        needed.append("torch_xla")
    if missing := next((module for module in needed if not is_installed(module)), None):
        if missing == "tensorflow" and plan.host.chips:  # the extra's build of it cannot reach them
            raise TpumagicError("tensorflow is not installed. Use %tpu_setup keras, which reaches the TPU through JAX.")
        raise TpumagicError(f"{missing} is not installed. Run %pip install {_REQUIREMENTS.get(missing, missing)}.")
    for clash in find_clashes(plan.versions, has_chips=plan.on_tpu):
        if clash.kills_kernel and (plan.runtime in clash.runtimes or plan.framework == "keras"):
            raise TpumagicError(clash.describe(plan.versions))


def _import_conflict(plan: Plan) -> str | None:
    if plan.has_torch_xla and is_imported("tensorflow") and not is_imported("torch_xla"):
        return "tensorflow is already imported (Keras imports it too), and importing torch_xla now would crash."
    backend = keras_backend()
    if plan.framework in ("keras", "tensorflow") and backend not in (None, plan.runtime):
        hint = " (importing tensorflow imports it too)" if backend == "tensorflow" else ""
        return f"Keras is already imported on its {backend} backend{hint}, and here it needs {plan.runtime}."
    opens_chips = plan.on_tpu and plan.host.chips is not None
    if opens_chips and plan.runtime == "tensorflow" and is_imported("tensorflow") and not libtpu_is_loaded():
        return "tensorflow was imported before libtpu, so it cannot see the TPU."
    if plan.runtime == "torch" and (ask("torch", "start_failed") or (opens_chips and _libtpu_failed_before())):
        return "Starting the runtime failed earlier in this kernel, and a second attempt by torch_xla can crash."
    return None


def _libtpu_failed_before() -> bool:
    return libtpu_is_loaded() and not any(started_devices(runtime) for runtime in RUNTIME_MODULES)


def _runtime_conflict(plan: Plan, started: Devices | None, earlier: list[Plan]) -> str | None:
    title = TITLES[plan.runtime]
    before = [done for done in earlier if done.runtime == plan.runtime]
    if plan.host.chips and not plan.emulate and any(done.emulate for done in before):
        return f"{title} was set up with emulated devices, so it cannot move to the TPU."
    if reason := _late_cache(plan, before):
        return reason
    if started is None:
        return None
    if plan.request.spawn:
        return "torch_xla's runtime has already started in this kernel, so worker processes cannot have the devices."
    # use_spmd() accepts a running runtime, but the next training step then never returns.
    if plan.runtime == "torch" and not ask("torch", "uses_spmd"):
        return "torch_xla has already started without SPMD, and switching to it now can crash."
    if plan.emulate and started != ("CPU", plan.emulate):
        return f"{title} has already started with {started}, so it cannot emulate {plan.emulate}."
    if plan.on_tpu and plan.host.chips and started.kind != "TPU":
        return f"{title} has already started with {started}, so it cannot move to the TPU."
    if plan.on_tpu and plan.runtime == "jax" and plan.host.count > 1 and not ask("jax", "hosts_are_connected"):
        return f"JAX has already started without connecting the {plan.host.count} hosts of this pod."
    return None


def _late_cache(plan: Plan, before: list[Plan]) -> str | None:
    cache = plan.request.cache
    if cache is None or any(done.request.cache == cache and not done.request.spawn for done in before):
        return None
    if plan.runtime == "torch" and ask("torch", "cache_is_fixed"):
        if os.environ.get("XLA_PERSISTENT_CACHE_PATH") != cache:
            return f"torch_xla has already compiled, so its cache cannot move to {cache!r}."
    elif plan.runtime == "tensorflow" and is_imported("tensorflow"):
        return f"TensorFlow reads its cache setting when it is imported, so it cannot use {cache!r} now."
    return None


def _check_chips_are_free(plan: Plan) -> None:
    for runtime in RUNTIME_MODULES:
        if runtime != plan.runtime and (devices := started_devices(runtime)) and devices.kind == "TPU":
            raise _restart_needed(f"{TITLES[runtime]} owns the TPU in this kernel, and a chip has one owner.")
    holders = chip_holders()
    if others := [holder for holder in holders if not holder.is_this_process]:
        raise TpumagicError(
            f"The TPU is held by {', '.join(map(str, others))}, and a chip has one owner. Stop that process or its "
            "notebook, allow up to 30 s for the chip to be released, and run this again."
        )
    if holders and plan.runtime != "tensorflow":  # which may open the chips as it is imported
        raise _restart_needed("Another library in this kernel has opened the TPU, and a chip has one owner.")
