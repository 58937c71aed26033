"""What to tell the user after a set-up."""

import sys
from typing import Any

from tpumagic.bootstrap.plan import Plan
from tpumagic.bootstrap.runtimes import Devices, is_imported, keras_backend, started_devices
from tpumagic.bootstrap.survey import host_rows, precision_variable_notices
from tpumagic.diagnosis.known_errors import explain
from tpumagic.display.cards import Card, Notice, Tone
from tpumagic.hardware.clashes import find_clashes


def setup_card(plan: Plan, values: dict[str, Any], code: str, *, was_started: bool) -> Card:
    devices = Devices(_device_kind(plan, values), values["REPLICAS"])
    fell_back = devices.kind != "TPU" and not plan.emulate
    remark = " (emulated)" if plan.emulate else ", not on a TPU" if fell_back else ""
    rows = host_rows(plan.host)
    rows["Devices"] = f"{devices}{' (emulated)' if plan.emulate else ''}"
    if was_started:
        rows["Devices"] += ", already running"
    elif plan.request.spawn:
        rows["Devices"] += ", untouched until launch(fn, *args) calls fn(index, *args) on each"
    if plan.request.batch:
        rows["Global batch"] = f"{values['BATCH_SIZE']} = {plan.request.batch} per replica x {devices.number}"
    rows["Precision"] = _precision(plan)
    if plan.request.seed is not None:
        rows["Seed"] = str(plan.request.seed)
    if plan.request.cache:
        rows["Cache"] = plan.request.cache
    rows["Defined"] = ", ".join(values)

    notices = []
    if fell_back:
        reason = plan.obstacle or "The runtime started without the TPU; its own messages say why. See %tpu_status."
        notices.append(Notice("warning", f"Falling back to the {devices.kind}. {reason}"))
    notices += [*precision_variable_notices(), *_clash_notices(plan), *_limits(plan, devices)]
    tone: Tone = "warning" if any(notice.tone == "warning" for notice in notices) else "good"
    notices += [Notice("note", note) for note in plan.notes]
    return Card(f"{plan.title} is ready on {devices}{remark}", tone, rows, notices, code)


def failure_card(plan: Plan, error: Exception) -> Card:
    known = explain(f"{type(error).__name__}: {error}")
    advice = f"{known.meaning} {known.fix}" if known else "The traceback says why. %tpu_status may add to it."
    notices = [Notice("error", advice), *_clash_notices(plan)]
    if plan.has_torch_xla:
        notices.append(Notice("warning", "Restart the kernel before using torch_xla: a second attempt can crash."))
    return Card(f"{plan.title} failed to start", "error", host_rows(plan.host), notices)


def _device_kind(plan: Plan, values: dict[str, Any]) -> str:
    if plan.runtime == "torch" and not plan.has_torch_xla:
        return "CPU" if values["device"].type == "cpu" else "GPU"
    started = None if plan.emulate else started_devices(plan.runtime)
    return started.kind if started else "TPU" if plan.on_tpu else "CPU"


def _precision(plan: Plan) -> str:
    precision = plan.precision
    if plan.framework in ("keras", "tensorflow") and is_imported("keras"):
        policy = str(sys.modules["keras"].mixed_precision.global_policy().name)  # the user may have set their own
        if precision is None and policy != "float32":
            return policy
    if precision != "bf16":
        return "float32"
    usage = {"jax": "; cast to compute_dtype in the step", "torch": ", inside `with autocast():`"}
    return f"bf16 (bfloat16 compute, float32 weights){usage.get(plan.framework, '')}"


def _clash_notices(plan: Plan) -> list[Notice]:
    clashes = find_clashes(plan.versions, has_chips=plan.on_tpu)
    return [Notice("warning", clash.describe(plan.versions)) for clash in clashes if plan.runtime in clash.runtimes]


def _limits(plan: Plan, devices: Devices) -> list[Notice]:
    notes = []
    if plan.request.spawn and plan.request.batch:
        notes.append(f"Give each worker's DataLoader batch_size={plan.request.batch}, which is BATCH_SIZE // REPLICAS.")
    if plan.request.spawn and devices.kind == "CPU" and devices.number > 1:
        notes.append(
            "Emulated workers are threads of one process, where an all-reduce such as xm.optimizer_step aborts them. "
            "Rehearse with optimizer.step(), or without --spawn."
        )
    if plan.emulate and keras_backend() == "tensorflow" == plan.runtime and "tensorflow-tpu" not in plan.versions:
        notes.append("On Kaggle's and Colab's TPUs, Keras runs on JAX. %tpu_setup keras, run first, rehearses that.")
    if plan.request.cache and plan.runtime == "torch" and not plan.has_torch_xla:
        notes.append("The cache is unused: without torch_xla nothing is compiled.")
    if plan.request.cache and plan.runtime == "tensorflow":
        notes.append("TensorFlow caches only functions compiled with jit_compile=True.")
    return [Notice("note", note) for note in notes]
