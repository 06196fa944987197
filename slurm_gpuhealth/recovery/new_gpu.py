"""Notice a GPU that was put into the node, and have it validated."""

from collections.abc import Collection, Sequence
from typing import Optional

from slurm_gpuhealth.checks.best_state import is_complete
from slurm_gpuhealth.model.drain import DrainRecord
from slurm_gpuhealth.model.snapshot import Gpu, Snapshot
from slurm_gpuhealth.model.state import KnownGpu
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.util import log


def notice_new_gpus(context: Context, snapshot: Snapshot) -> None:
    """Record each GPU that the node did not have, and end a hold that waited for it."""
    known = context.state.persistent().gpus
    present = [KnownGpu(gpu.key, gpu.bus_id, _serial(gpu)) for gpu in snapshot.gpus]
    if not is_complete(snapshot) or set(present) <= set(known):
        return
    taken = {name for gpu in present for name in (gpu.key, gpu.bus_id)}
    absent = (gpu for gpu in known if gpu.key not in taken and gpu.bus_id not in taken)
    new = [gpu for gpu in snapshot.gpus if known and _is_new(gpu, known)]
    with context.state_lock():
        if not context.state.update_persistent(gpus=(*present, *absent)) or not new:
            return
        for gpu in new:
            old = next((each for each in known if each.bus_id == gpu.bus_id), None)
            replaces = f", in place of {_name(old.serial, old.key)}" if old else ""
            message = f"GPU{gpu.index} is new: {_name(gpu.serial, gpu.key)}{replaces}"
            context.record(context.event("action", "new-gpu", message, gpu.index, snapshot))
        record = context.state.drain_record()
        if record and record.proven:
            _restart_recovery(context, record, snapshot, {gpu.index for gpu in new})
        if not snapshot.host.virtual:  # a VM gets other GPUs at each start
            context.state.update_persistent(new_gpu=f"GPU{new[0].index} is new and untested")
    diagnose_new_gpu(context, snapshot)


def diagnose_new_gpu(context: Context, snapshot: Snapshot) -> None:
    """Ask for a diagnostic, if a node in service has a GPU that no validation has seen."""
    what = context.state.persistent().new_gpu
    if what and not context.state.has_drain_record():
        from slurm_gpuhealth.recovery.request import request_diagnostic

        log.info(f"periodic: {what}: {request_diagnostic(context, snapshot, None, what)}")


def _is_new(gpu: Gpu, known: Sequence[KnownGpu]) -> bool:
    """A GPU that has only moved to another slot is not new."""
    return not any(
        each.key == gpu.key and (each.serial == _serial(gpu) or None in (each.serial, _serial(gpu)))
        for each in known
    )


def _serial(gpu: Gpu) -> Optional[str]:
    """Return None for the zeros of an InfoROM that cannot be read."""
    return gpu.serial if gpu.serial and gpu.serial.strip("0") else None


def _name(serial: Optional[str], key: str) -> str:
    return f"serial {serial}" if serial else key


def _restart_recovery(
    context: Context, record: DrainRecord, snapshot: Snapshot, new: Collection[int]
) -> None:
    """Have the node tested anew. If every GPU at fault is gone, its hold is over too.

    A latched fault stands, since no GPU is replaced without a boot.
    """
    from slurm_gpuhealth.node.drain_rules import undiagnosed

    at_fault = {finding.gpu for finding in record.findings} - {None}
    stayed = {gpu.key for gpu in snapshot.gpus if gpu.index not in new}
    if at_fault and at_fault.issubset(new) and stayed.isdisjoint(record.gpu_keys.values()):
        if record.phase == "quarantine":
            context.record(context.event("action", "release", "released, with its new GPU"))
        record = record._replace(
            phase="drained",
            step="GPU replaced",
            advice="",
            command="",
            level=record.level or context.config.dcgm.hardware_drain,
            last_event="drain" if record.reason_set else record.last_event,
            attempted_actions=(),
            reset_for=(),
            boots=0,
        )
    context.state.save_drain_record(undiagnosed(record))
