"""The epilog: check the node after every GPU job, however it ended."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Optional

from slurm_gpuhealth.collectors.nvml import NvmlProbe
from slurm_gpuhealth.hooks.prolog import check_for_job, uses_gpus
from slurm_gpuhealth.model.finding import HealthReport
from slurm_gpuhealth.model.job import HookJob
from slurm_gpuhealth.model.kernel import KernelEvent
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.model.state import CounterSample, JobRecord
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.counters import counters_of, growth_since
from slurm_gpuhealth.node.jobs import faults_affecting, gpus_of, job_gpus
from slurm_gpuhealth.state.files import GPU_JOB_ENDED
from slurm_gpuhealth.util import log

if TYPE_CHECKING:
    from slurm_gpuhealth.checks.registry import CheckInput
    from slurm_gpuhealth.model.slurm import Job


def epilog(
    context: Context, job: HookJob, nvml: Optional[NvmlProbe] = None
) -> Optional[HealthReport]:
    """Check the node after a GPU job, and record the job's verdict."""
    try:
        record = context.state.job(job.id)
        # A controller that restarted may have named the job's GPUs to one hook alone.
        if ((record and record.gpus) or uses_gpus(context, job)) and not (
            record and record.stopped
        ):
            own_gpus = job_gpus(job, context.slurm_conf().gpu_minors)
            context.state.set_flag(GPU_JOB_ENDED)
            if record and job.gpus and not record.gpus:
                context.state.forget_job(job.id)  # it holds nothing about those GPUs
            # The verdict on a job that may have failed needs the whole node.
            uneventful = not (
                job.failed or context.slurm_conf().run_in_job or (record and record.events)
            )
            checked = check_for_job(context, own_gpus, "epilog", nvml, own_only=uneventful)
            return _after_gpu_job(context, job, *checked)
        return None
    finally:
        context.state.forget_job(job.id)
        if context.state.has_drain_record():
            context.wake_worker()


def _after_gpu_job(
    context: Context, job: HookJob, health: HealthReport, node: "CheckInput"
) -> HealthReport:
    from slurm_gpuhealth.hooks.cuda_test import with_due_test, with_retest
    from slurm_gpuhealth.node.evaluate import evaluate_node

    health = with_retest(context, health, job.id)
    # Without a prolog, this is the first health check since a resume, so all events are new.
    evaluation = evaluate_node(
        context, health, node, "epilog", all_new=job.failed and not context.state.job(job.id)
    )
    evaluation = with_due_test(context, evaluation, job.id)
    record = context.state.job(job.id) or _record_without_prolog(
        context, job, health.snapshot, evaluation.events
    )
    faults = faults_affecting(evaluation.faults, record.gpus)
    found = bool(faults) or any(event.effect != "note" for event in record.events)
    watched = context.state.watched(record)
    found |= bool(watched and (watched.fault or watched.hang))
    if record.restarts is not None:  # a job that was requeued while it ran shows the next count
        job = job._replace(restarts=record.restarts)
    in_slurm = None
    if found or job.failed or context.slurm_conf().run_in_job:
        job, in_slurm = _ask_slurm(context, job)
    details = _job_details(job, record, health.snapshot) | _other_ids(job, in_slurm)
    if found or (job.failed and not (in_slurm and in_slurm.is_our_test)):
        from slurm_gpuhealth.hooks.failed_job import handle_failed_job

        summary = handle_failed_job(
            context, health.snapshot, job, in_slurm, record, faults, details
        )
    else:
        summary = "ended, and nothing was found"
        event = context.event("job", "none", summary, job=job.id, uid=job.uid, detail=details)
        context.record(event, routine=True)
    if evaluation.suspects:
        from slurm_gpuhealth.recovery.request import request_diagnostic_for

        request_diagnostic_for(context, health.snapshot, evaluation.suspects[0], job.id)
    line = f"epilog: job {job.id} {summary}" + (
        f"; {evaluation.summary}" if evaluation.summary else ""
    )
    (log.warning if evaluation.faults else log.info)(line)
    if context.dirty:
        context.state.save_health(evaluation.health)
    log.lap("verdict")
    return evaluation.health


def _ask_slurm(context: Context, job: HookJob) -> "tuple[HookJob, Optional[Job]]":
    """Return the job with its true exit codes, and Slurm's record of it if Slurm answers."""
    from slurm_gpuhealth.hooks.job_rules import with_slurms_exit
    from slurm_gpuhealth.model.slurm import SlurmError

    try:
        in_slurm = context.slurm.job(job.id)
    except SlurmError as error:
        log.warning(f"job {job.id}: cannot query Slurm; going on without the job's state: {error}")
        return job, None
    return with_slurms_exit(job, in_slurm) if context.slurm_conf().run_in_job else job, in_slurm


def _record_without_prolog(
    context: Context, job: HookJob, snapshot: Snapshot, events: Sequence[KernelEvent]
) -> JobRecord:
    """Build the job record that no prolog wrote.

    Slurm runs no prolog on a node where the job had no step, unless PrologFlags has Alloc.
    """
    from slurm_gpuhealth.node.kernel_events import add_events, affects_job

    held = gpus_of(job_gpus(job, context.slurm_conf().gpu_minors), snapshot)
    record = JobRecord(job.id, 0, gpus=held)
    alone = not context.state.job_ids()
    return add_events(
        record, (event for event in events if affects_job(event, record, snapshot, alone))
    )


def _other_ids(job: HookJob, in_slurm: "Optional[Job]") -> dict[str, Any]:
    """Return what gives the job its id of the form 8_1 or 8+1, if it has one."""
    if in_slurm and in_slurm.array_task is not None:
        return {"array_id": in_slurm.array_id, "array_task": in_slurm.array_task}
    return {"het_leader": job.het_leader} if job.het_leader else {}


def _job_details(job: HookJob, record: JobRecord, snapshot: Snapshot) -> dict[str, Any]:
    """Return what the history keeps of every job."""
    indices = {gpu.key: gpu.index for gpu in snapshot.gpus}
    grew: dict[str, dict[str, float]] = {}
    for delta in growth_since(CounterSample(0, record.counters), counters_of(snapshot), 0):
        grew.setdefault(f"GPU{indices[delta.subject]}", {})[delta.counter] = delta.amount
    started_at: Optional[float] = record.started_at or None
    return {
        "started_at": started_at,
        "exit_code": f"{job.exit_status}:{job.exit_signal}",
        "attempt": job.restarts + 1,
        "node_count": job.node_count,
        "gpus": list(record.gpus),
        "grew": grew,
    }
