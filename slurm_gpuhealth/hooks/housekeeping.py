"""Expire power caps and silences, and bring the state in line with Slurm."""

from typing import Optional

from slurm_gpuhealth.model.clock import within
from slurm_gpuhealth.model.finding import HealthReport
from slurm_gpuhealth.model.slurm import SlurmError
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.drain import reconcile_drain
from slurm_gpuhealth.node.drain_record import CannotStore
from slurm_gpuhealth.node.ownership import PROLOG_FAILED, owner_of
from slurm_gpuhealth.recovery import silences
from slurm_gpuhealth.recovery.actions import set_power_limit
from slurm_gpuhealth.recovery.request import request_diagnostic
from slurm_gpuhealth.util import log

_REPEATS_SECONDS = 600  # twice the default MinJobAge


def expire(context: Context, health: HealthReport) -> None:
    """Lift the power caps and remove the silences whose time is up."""
    now = context.clock.time()
    indices = {gpu.key: gpu.index for gpu in health.snapshot.gpus}
    lifted = []
    for cap in context.state.persistent().power_caps:
        if within(cap.since, now, cap.seconds):
            continue
        failure = set_power_limit(context.config.paths, cap.gpu_key, cap.previous_watts)
        if failure and (cap.gpu_key in indices or not indices):  # else the GPU has been taken out
            log.error(f"cannot lift the power cap of {cap.gpu_key}: {failure}")
            continue
        lifted.append(cap)
        message = f"the power cap has expired; the limit is {cap.previous_watts:g} W again"
        context.record_and_notify(
            context.event("action", "power-uncap", message, indices.get(cap.gpu_key))
        )
    with context.state_lock():
        caps = tuple(cap for cap in context.state.persistent().power_caps if cap not in lifted)
        context.state.update_persistent(power_caps=caps)
    try:
        silences.expire(context)
    except CannotStore as error:
        log.error(f"periodic: {error}")


def compare_with_slurm(
    context: Context, health: HealthReport, boot_id: Optional[str], booted: bool
) -> None:
    """Recreate a missing drain record, and remove the records of jobs that Slurm no longer has.

    This runs after a boot, and then hourly.
    """
    state, config = context.state, context.config
    recorded = state.job_ids()
    try:
        if health.snapshot.gpus or health.snapshot.bus_gpus:
            node = context.slurm.node(config.node)
            with context.state_lock():
                if node.drained and owner_of(node, None) == "ours" and not state.has_drain_record():
                    log.warning(
                        f"periodic: {reconcile_drain(context, (), health.snapshot).summary}"
                    )
        for job_id in set(recorded).difference(
            context.slurm.jobs_on(config.node) if recorded else ()
        ):
            state.forget_job(job_id)
    except SlurmError as error:
        log.warning(f"periodic: {error}")
        return
    if booted and config.dcgm.after_boot and health.snapshot.gpus:
        summary = request_diagnostic(
            context, health.snapshot, None, "the node has booted", after_boot=True
        )
        log.info(f"periodic: {summary}")
    with context.state_lock():
        state.update_persistent(boot_id=boot_id, tidied_at=context.clock.time())


def lift_late_prolog_error(context: Context, failed_at: float) -> None:
    """Return a healthy node that Slurm has drained again for a job that our prolog stopped.

    If that job has ended and cannot be requeued, slurmd 22.05 reports the failure every 15 s until
    the controller forgets the job, and so also after our own drain is over.
    """
    try:
        with context.state_lock():
            node = context.slurm.node(context.config.node)
            ours = node.reason == PROLOG_FAILED and within(
                node.reason_time, failed_at, _REPEATS_SECONDS
            )
            if ours and not context.state.has_drain_record():
                context.slurm.undrain(node.name)
                log.warning("periodic: lifted a Prolog error that Slurm repeated for a stopped job")
    except SlurmError as error:
        log.warning(f"periodic: {error}")
