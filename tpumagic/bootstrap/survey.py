"""Describing this machine without starting a runtime."""

import os

from tpumagic.bootstrap.reach import obstacle
from tpumagic.bootstrap.runtimes import (
    RUNTIME_MODULES,
    TITLES,
    is_imported,
    is_installed,
    keras_backend,
    started_devices,
)
from tpumagic.display.cards import Card, Notice, Tone
from tpumagic.hardware.chips import GIB
from tpumagic.hardware.clashes import find_clashes
from tpumagic.hardware.holders import chip_holders
from tpumagic.hardware.host import Host, bf16_variables, detect_host
from tpumagic.hardware.versions import package_versions

# The status is meant to be posted in public. So only these are read, and none holds a path, an address or a key.
PUBLIC_VARIABLES = (
    "TPU_ACCELERATOR_TYPE",
    "TPU_CHIPS_PER_HOST_BOUNDS",
    "TPU_HOST_BOUNDS",
    "TPU_SKIP_MDS_QUERY",
    "PJRT_DEVICE",
    "CPU_NUM_DEVICES",
    "JAX_PLATFORMS",
    "KERAS_BACKEND",
    "XLA_USE_SPMD",
    "XLA_USE_BF16",
    "XLA_DOWNCAST_BF16",
)


def status() -> Card:
    """Platform, chips, memory, who holds the TPU, versions and known bad combinations. Starts no runtime.

    The result displays itself in a notebook, `print` gives it as text, and its `markdown()` is for a forum post.
    """
    host, versions = detect_host(), package_versions()
    rows = host_rows(host)
    notices = precision_variable_notices()
    if host.chips:
        holders = chip_holders()
        rows["Held by"] = ", ".join(map(str, holders)) or "no process that this user can see"
        if holders and not any(holder.is_this_process for holder in holders):
            notices.append(Notice("warning", "Another process holds the TPU. This kernel can use it once that ends."))
    rows["This kernel"] = "; ".join(_imported_frameworks()) or "no framework imported"
    rows["Versions"] = ", ".join(f"{package} {version}" for package, version in versions.items())
    if variables := _public_variables():
        rows["Variables"] = " ".join(variables)

    reasons = [obstacle(runtime, host, versions) for runtime in RUNTIME_MODULES if is_installed(runtime)]
    has_tpu = bool(host.chips or host.node_address)
    notices += [Notice("warning" if has_tpu else "note", reason) for reason in dict.fromkeys(reasons) if reason]
    for clash in find_clashes(versions, has_chips=host.chips is not None):
        notices.append(Notice("warning" if clash.runtimes else "note", clash.describe(versions)))
    tone: Tone = "warning" if any(notice.tone == "warning" for notice in notices) else "good" if has_tpu else "note"
    tpu = f"TPU {host.chips.chip.name}" if host.chips else "a remote TPU" if has_tpu else "no TPU"
    return Card(f"TPU status: {host.platform}, {tpu}", tone, rows, notices)


def host_rows(host: Host) -> dict[str, str]:
    where = host.platform + (f", host {host.index} of a pod of {host.count}" if host.count > 1 else "")
    memory = f"{host.memory_bytes / GIB:.1f} GiB" if host.memory_bytes else "unknown"
    rows = {"Host": f"{where}, {host.cores or 'unknown'} CPU cores, {memory} RAM"}
    if chips := host.chips:
        rows["Chips"] = f"{chips.count} x TPU {chips.chip.name}"
        if chips.devices != chips.count:
            rows["Chips"] += f" ({chips.devices} devices)"
        rows["TPU memory"] = f"{chips.chip.hbm_bytes // GIB} GiB HBM per chip"
    else:
        rows["Chips"] = "unknown: on a remote TPU node" if host.node_address else "no TPU"
    return rows


def precision_variable_notices() -> list[Notice]:
    return [
        Notice(
            "warning",
            f"{name} is set. It makes torch_xla keep weights and sums in bfloat16 too, which can turn the loss to NaN. "
            "Unset it, restart the kernel, and use %tpu_setup --precision bf16.",
        )
        for name in bf16_variables()
    ]


def _imported_frameworks() -> list[str]:
    states = [f"Keras on its {backend} backend"] if (backend := keras_backend()) else []
    for runtime in filter(is_imported, RUNTIME_MODULES):
        devices = started_devices(runtime)
        states.append(f"{TITLES[runtime]} running on {devices}" if devices else f"{TITLES[runtime]} imported")
    return states


def _public_variables() -> list[str]:
    variables = [f"{name}={os.environ[name]}" for name in PUBLIC_VARIABLES if name in os.environ]
    if os.environ.get("TPU_PROCESS_ADDRESSES") == "local":  # any other value lists host names
        variables.append("TPU_PROCESS_ADDRESSES=local")
    return variables
