"""Whether the work ran where it should."""

from tpumagic.diagnosis.fixes import fix
from tpumagic.diagnosis.record import Record, line_of
from tpumagic.report import Finding


def not_on_accelerator(record: Record) -> Finding | None:
    facts, report = record.facts, record.report
    if facts.device_kind == "CPU" and (record.chip or facts.unused_xla_device):
        unused = f"This machine has a TPU {record.chip.name}" if record.chip else "torch_xla offers an XLA device"
        message = f"{unused}, but {'the model' if facts.steps else 'the work'} ran on the host's CPU."
        if facts.framework == "torch":
            message += ' A line such as `"cuda" if torch.cuda.is_available() else "cpu"` never picks a TPU.'
        site = facts.step_site
    elif record.chip and facts.framework is None and report.status == "finished" and not record.has_unseen_workers:
        if report.idle_source == "counters" and report.idle_fraction != 1:
            return None
        message = (
            f"This machine has a TPU {record.chip.name}, but the cell gave it no work. Libraries such as LightGBM, "
            "XGBoost and scikit-learn run on the CPU only."
        )
        site = max(record.sampled_seconds, key=record.sampled_seconds.__getitem__, default=None)
    else:
        return None
    return Finding("not-on-accelerator", "error", message, fix("not-on-accelerator", facts), line_of(site))


def single_replica(record: Record) -> Finding | None:
    facts = record.facts
    available = facts.devices_available or 1
    if record.is_worker or not facts.steps or facts.devices_used != 1 or available == 1:
        return None
    if facts.batch_unsharded:
        message = f"The batch is not sharded, so all {available} devices repeat the same work."
    else:
        message = f"The model trained on 1 of {available} devices."
        if facts.runtime == "tensorflow":
            message += " Its variables were made outside the strategy's scope."
    seconds = record.steady_seconds * (1 - 1 / available)
    message += (
        f" With each taking a share, and a batch {available} times as large, it could be up to {available}x faster."
    )
    return Finding("single-replica", "warning", message, fix("single-replica", facts), record.step_line, seconds)


def batch_indivisible(record: Record) -> Finding | None:
    batch, replicas = record.facts.global_batch, record.facts.devices_used or 1
    # Only TensorFlow accepts such a batch; the others raise, and the error is explained instead.
    if record.facts.runtime != "tensorflow" or not batch or batch % replicas == 0:
        return None
    message = f"A batch of {batch} does not divide among {replicas} replicas, so they get unequal parts."
    return Finding("batch-indivisible", "warning", message, fix("batch-indivisible", record.facts), record.step_line)
