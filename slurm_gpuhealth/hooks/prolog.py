"""The prolog: keep a job off a broken GPU."""

import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Optional

from slurm_gpuhealth.checks.overrides import enforced, enforces
from slurm_gpuhealth.collectors.live import LiveProbe
from slurm_gpuhealth.collectors.nvml import NvmlProbe
from slurm_gpuhealth.collectors.sysfs import read_boot_id
from slurm_gpuhealth.config.schema import Config, Notify
from slurm_gpuhealth.model.event import WOULD_STOP
from slurm_gpuhealth.model.finding import CheckReport, Finding, HealthReport
from slurm_gpuhealth.model.job import HookJob, JobGpus
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.model.state import JobRecord
from slurm_gpuhealth.node.busy import gpu_busy
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.counters import counters_of
from slurm_gpuhealth.node.jobs import faults_affecting, gpus_of, job_gpus
from slurm_gpuhealth.slurm.node_conf import job_holds_whole_node
from slurm_gpuhealth.state.files import DIAGNOSING, GPU_JOB_ENDED
from slurm_gpuhealth.util import log

if TYPE_CHECKING:
    from slurm_gpuhealth.checks.registry import CheckInput

_RECENT_SECONDS = 600
_POLL_SECONDS = 1


def prolog(
    context: Context, job: HookJob, stop: Callable[[], None], nvml: Optional[NvmlProbe] = None
) -> Optional[HealthReport]:
    """Check the node before a job starts.

    Call stop() as soon as the job must not start, so that a later error cannot let it.
    """
    config, state = context.config, context.state
    state.clear_flag(DIAGNOSING)  # any job preempts a diagnostic
    job_record = JobRecord(
        job.id, context.clock.time(), read_boot_id(config.paths.proc) or "", restarts=job.restarts
    )
    if not uses_gpus(context, job) and not has_unreported_gpus(context, job, job_record.boot_id):
        state.save_job(job_record)
        return None
    deadline = context.clock.monotonic() + (0 if config.observing else config.transient.prolog_wait)
    busy = _wait_for_our_own_work(context, deadline)
    if busy:  # reading a GPU would disturb its reset
        from slurm_gpuhealth.node.drain import reconcile_drain

        stop()
        with context.state_lock():
            drain = reconcile_drain(context, busy, Snapshot(), starting=job_record)
        decision = _stop_job(context, job, job_record, drain.slurm_answered)
        log.warning(f"prolog: job {job.id} {decision}; {drain.summary}")
        context.wake_worker()
        return None
    own_gpus = job_gpus(job, context.slurm_conf().gpu_minors)
    health, node = check_for_job(context, own_gpus, "prolog", nvml)
    from slurm_gpuhealth.node.collect import collect_and_check
    from slurm_gpuhealth.node.evaluate import evaluate_node, judge_transients

    held = gpus_of(own_gpus, health.snapshot)
    while _only_transient(config, health, held) and context.clock.monotonic() < deadline:
        with context.state_lock():
            if not _only_transient(config, judge_transients(context, health), held):
                break
        context.clock.sleep(_POLL_SECONDS)
        probe = LiveProbe(config, with_link_errors=False, first=own_gpus)
        health, node = collect_and_check(context, probe, "prolog")
        held = gpus_of(own_gpus, health.snapshot)
    if health.report.faults:
        from slurm_gpuhealth.hooks.cuda_test import with_retest

        health = with_retest(context, health, job.id)
    own = enforced(config.policy, faults_affecting(health.report.faults, held))
    if any(fault.critical for fault in own):
        stop()
    keys = {gpu.key for gpu in health.snapshot.gpus if gpu.index in held}
    totals = {key: value for key, value in counters_of(health.snapshot).items() if key in keys}
    job_record = job_record._replace(gpus=held, counters=totals)
    try:
        evaluation = evaluate_node(context, health, node, "prolog", starting=job_record)
        if evaluation.events or state.persistent().cuda_test_due:
            from slurm_gpuhealth.hooks.cuda_test import with_due_test

            evaluation = with_due_test(context, evaluation, job.id)
    except BaseException:  # only the breaker could have let the job start
        if not all(fault.degraded for fault in own):
            stop()
        raise

    affecting = faults_affecting(evaluation.faults, held)
    if not affecting:
        decision = "starts, on other GPUs" if evaluation.faults else "starts"
    elif not enforced(config.policy, affecting):
        from slurm_gpuhealth.node.observed import record_would

        record_would(context, WOULD_STOP, (fault.check for fault in affecting), job.id, job.uid)
        decision = "would be stopped"
    else:
        stop()
        decision = _stop_job(context, job, job_record, evaluation.slurm_answered)
    outcome = evaluation.summary or _warnings(evaluation.health)
    (log.warning if evaluation.faults else log.info)(f"prolog: job {job.id} {decision}; {outcome}")
    if state.has_drain_record():
        context.wake_worker()
    return evaluation.health


def check_for_job(
    context: Context, own: JobGpus, hook: str, nvml: Optional[NvmlProbe], own_only: bool = True
) -> "tuple[HealthReport, CheckInput]":
    """Read the node, the job's GPUs first, and run the checks."""
    if own_only and context.after_answer is not None:
        from slurm_gpuhealth.hooks.own_gpus import check_own_gpus

        return check_own_gpus(context, own, hook, nvml)
    probe = LiveProbe(context.config, with_link_errors=hook != "prolog", nvml=nvml, first=own)
    # Imported while the probe's children work.
    from slurm_gpuhealth.node import collect, evaluate  # noqa: F401

    return collect.collect_and_check(context, probe, hook)


def uses_gpus(context: Context, job: HookJob) -> bool:
    """Return whether the job can use GPUs here.

    One that has the whole node can, without asking for any. Slurm tells a hook nothing of TPUs,
    so on their hosts any job may hold one.
    """
    if job.gpus or job.gpu_uuids:
        return True
    conf = context.slurm_conf()
    return conf.has_tpus or job_holds_whole_node(job, conf)


def has_unreported_gpus(context: Context, job: HookJob, boot_id: str) -> bool:
    """Return whether the job has GPUs that Slurm did not name to the hook.

    slurmctld names none from its start until a first node registers. Only a node that was busy
    gets jobs in those seconds, and only one with a fault asks Slurm.
    """
    if context.config.observing:
        return False
    if not context.state.has_drain_record() and not (
        _ran_gpu_jobs_recently(context, boot_id) and _has_fault(context)
    ):
        return False
    from slurm_gpuhealth.model.slurm import SlurmError

    try:
        return context.slurm.asks_for_gpus(job.id)
    except SlurmError:
        return False


def dry_run_config(config: Config, scratch_directory: str) -> Config:
    """Return a config under which a prolog reads everything and changes nothing.

    The site's scripts are left out, since we cannot know what they change.
    """
    log.send_to(os.devnull)
    return config.only_observing()._replace(
        paths=config.paths._replace(state=scratch_directory, fleet=None, textfile=None),
        notify=Notify(),
        scripts={},
    )


def _wait_for_our_own_work(context: Context, deadline: float) -> Sequence[Finding]:
    """Wait for a reset to end or a diagnostic to stop. Return a fault if it does not in time."""
    while not context.config.observing and (busy := gpu_busy(context)):
        if context.clock.monotonic() >= deadline:
            return busy
        context.clock.sleep(0.1)
        context.state.clear_flag(DIAGNOSING)  # it may have been just starting
    return ()


def _only_transient(config: Config, health: HealthReport, held: Sequence[int]) -> bool:
    faults = enforced(config.policy, faults_affecting(health.report.faults, held))
    return bool(faults) and all(fault.transient for fault in faults)


def _stop_job(context: Context, job: HookJob, job_record: JobRecord, slurm_answered: bool) -> str:
    from slurm_gpuhealth.node.stopped_jobs import requeue_blocked_job

    context.state.save_job(job_record._replace(stopped=True))
    return requeue_blocked_job(context, job, slurm_answered)


def _ran_gpu_jobs_recently(context: Context, boot_id: str) -> bool:
    if time.time() - context.state.flag_time(GPU_JOB_ENDED) < _RECENT_SECONDS:
        return True
    return any(job_record.gpus for job_record in context.state.jobs(boot_id))


def _has_fault(context: Context) -> bool:
    """Check the node read-only, without the site's scripts: the job most likely has no GPUs."""
    probe = LiveProbe(context.config, with_link_errors=False)
    from slurm_gpuhealth.node.collect import run_node_checks, usable_baseline
    from slurm_gpuhealth.node.kernel_log import read_kernel_log

    snapshot = probe.result()
    health, _ = run_node_checks(
        context, snapshot, usable_baseline(context, snapshot), CheckReport()
    )
    unread = read_kernel_log(context, snapshot).events
    checks = [fault.check for fault in health.report.faults]
    checks += [event.check for event in unread if event.effect == "drain"]
    return any(enforces(context.config.policy, check) for check in checks)


def _warnings(health: HealthReport) -> str:
    names = dict.fromkeys(finding.check for finding in health.report.findings)
    return f"warnings: {', '.join(names)}" if names else "the node is healthy"
