"""Choosing the framework, its runtime and its devices. Nothing is imported or changed here."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from tpumagic.bootstrap.reach import obstacle
from tpumagic.bootstrap.request import FRAMEWORKS, Request
from tpumagic.bootstrap.runtimes import TITLES, ask, is_installed, keras_backend
from tpumagic.errors import TpumagicError
from tpumagic.hardware.host import Host


@dataclass(frozen=True)
class Plan:
    request: Request
    host: Host
    versions: Mapping[str, str]
    framework: str
    runtime: str  # "jax", "tensorflow" or "torch"
    emulate: int | None
    obstacle: str | None  # why the TPU is out of reach
    precision: str | None  # None leaves Keras's policy as it is
    notes: tuple[str, ...]  # the choices that were made for the user
    has_torch_xla: bool
    tpu_is_initialised: bool  # by TensorFlow, through the user's own code

    @property
    def on_tpu(self) -> bool:
        return not self.emulate and not self.obstacle

    @property
    def title(self) -> str:
        return f"Keras on {TITLES[self.runtime]}" if self.framework == "keras" else TITLES[self.framework]


def make_plan(request: Request, host: Host, versions: Mapping[str, str], earlier: list[Plan]) -> Plan:
    """`earlier` holds the plans that this process has carried out."""
    notes = []
    framework = "torch" if request.spawn else request.framework
    if framework is None:
        framework, reason = _choose_framework(host, versions, earlier)
        notes.append(f"Chose {framework}, {reason}.")
    runtime = _runtime_of(framework, host, versions, emulated=bool(request.emulate))
    asked_backend = os.environ.get("KERAS_BACKEND")
    if framework == "keras" and asked_backend and asked_backend != runtime:
        notes.append(f"KERAS_BACKEND was {asked_backend!r}; {runtime} is the backend that can use all devices here.")

    before = next((plan for plan in reversed(earlier) if plan.runtime == runtime), None)
    emulate = request.emulate
    if before and before.emulate and not (emulate or host.chips or request.require_tpu):
        emulate = before.emulate
        notes.append(f"Kept the {emulate} emulated devices of the earlier set-up.")
    return Plan(
        request=request,
        host=host,
        versions=versions,
        framework=framework,
        runtime=runtime,
        emulate=emulate,
        obstacle=None if emulate else obstacle(runtime, host, versions),
        precision=request.precision or ("fp32" if before and before.precision == "bf16" else None),
        notes=tuple(notes),
        has_torch_xla=runtime == "torch" and is_installed("torch_xla"),
        tpu_is_initialised=before.tpu_is_initialised if before else ask("tensorflow", "tpu_is_initialised"),
    )


def _choose_framework(host: Host, versions: Mapping[str, str], earlier: list[Plan]) -> tuple[str, str]:
    if earlier:
        return earlier[-1].framework, "which was set up before"
    if keras_backend() == "jax":
        return "keras", "which is already imported"
    # The frameworks import each other. Python lists a module when its import ends, so the user's own comes last.
    if imported := [name for name in list(sys.modules) if name in FRAMEWORKS and sys.modules[name]]:
        return "torch" if keras_backend() == "torch" else imported[-1], "which is already imported"

    runtimes = {name: _runtime_of(name, host, versions, emulated=False) for name in FRAMEWORKS if is_installed(name)}
    usable = [name for name, runtime in runtimes.items() if is_installed(runtime)]
    if not usable:
        raise TpumagicError("No framework is installed. Run %pip install keras jax, then try again.")
    best = min(usable, key=lambda name: obstacle(runtimes[name], host, versions) is not None)
    return best, f"the best for this host of those installed ({', '.join(usable)})"


def _runtime_of(framework: str, host: Host, versions: Mapping[str, str], *, emulated: bool) -> str:
    if framework != "keras":
        return framework
    # Keras imports TensorFlow on any backend, and a TPU build of it would compete with JAX for the chips.
    order = ["tensorflow", "jax"] if "tensorflow-tpu" in versions else ["jax", "tensorflow"]
    backends = [name for name in order if is_installed(name)] or ["jax"]
    reaching = [] if emulated else [name for name in backends if not obstacle(name, host, versions)]
    candidates = reaching or backends
    current = keras_backend() or os.environ.get("KERAS_BACKEND")
    return current if current in candidates else candidates[0]
