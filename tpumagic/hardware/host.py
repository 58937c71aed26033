"""Which machine this is, judged from its variables and its PCI bus. No runtime is started and no network is used."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from tpumagic.hardware.chips import LocalChips, local_chips

# Version 2 and version 1 of control groups. A container sees the whole machine's memory, and is killed at this limit.
MEMORY_LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Host:
    platform: str  # "Kaggle", "Colab", "GKE", "Cloud TPU VM", "TPU node" or "local"
    chips: LocalChips | None
    cores: int | None
    memory_bytes: int | None
    index: int = 0  # of this host in its pod
    count: int = 1  # hosts in the pod, as far as the variables tell
    node_address: str | None = None  # a legacy TPU node, which is another machine


def detect_host() -> Host:
    chips, node_address = local_chips(), _node_address()
    if chips:
        node_address = None
    count = _host_count() if chips else 1
    return Host(
        platform=_platform(chips, node_address),
        chips=chips,
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        memory_bytes=_memory_bytes(),
        index=(_whole_number(os.environ.get("TPU_WORKER_ID", "")) or 0) if count > 1 else 0,
        count=count,
        node_address=node_address,
    )


def bf16_variables() -> list[str]:
    """Those that are set, of the variables that make torch_xla keep every float in bfloat16."""
    names = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
    return [name for name in names if os.environ.get(name, "").lower() not in ("", "0", "false")]


def _platform(chips: LocalChips | None, node_address: str | None) -> str:
    if node_address:
        return "TPU node"
    # Kaggle's CPU and GPU images are built on Colab's and keep its variables, so Kaggle is tested first.
    if _any_set("KAGGLE_KERNEL_RUN_TYPE", "KAGGLE_URL_BASE"):
        return "Kaggle"
    # Without a TPU, Colab sets COLAB_TPU_1VM to the empty string.
    if "COLAB_TPU_1VM" in os.environ or _any_set("COLAB_RELEASE_TAG", "COLAB_BACKEND_VERSION"):
        return "Colab"
    if chips:
        return "GKE" if _any_set("KUBERNETES_SERVICE_HOST") else "Cloud TPU VM"
    return "local"


def _any_set(*names: str) -> bool:
    return any(os.environ.get(name) for name in names)


def _node_address() -> str | None:
    if address := os.environ.get("COLAB_TPU_ADDR"):
        return "grpc://" + address.removeprefix("grpc://")
    addresses = (os.environ.get(name, "") for name in ("TPU_NAME", "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS"))
    return next((address for address in addresses if address.startswith("grpc://")), None)


def _host_count() -> int:
    if names := [name for name in os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",") if name.strip()]:
        return len(names)
    return math.prod(_whole_number(bound) or 1 for bound in os.environ.get("TPU_HOST_BOUNDS", "").split(","))


def _memory_bytes() -> int:
    limits = (_whole_number(file.read_text()) for file in MEMORY_LIMIT_FILES if os.access(file, os.R_OK))
    return min([psutil.virtual_memory().total, *filter(None, limits)])


def _whole_number(text: str) -> int | None:
    return int(text) if text.strip().isdecimal() else None
