"""--gpuhealth=deep: test the job's GPUs after a prolog that found nothing."""

import time
from collections.abc import Callable, Sequence
from typing import Optional

from slurm_gpuhealth.checks.overrides import apply_overrides, enforced
from slurm_gpuhealth.diag import run
from slurm_gpuhealth.diag.dcgm import diagnose, has_dcgm
from slurm_gpuhealth.model.clock import MINUTE
from slurm_gpuhealth.model.event import WOULD_STOP
from slurm_gpuhealth.model.finding import CheckReport, Finding, HealthReport
from slurm_gpuhealth.model.job import HookJob
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.drain import reconcile_drain
from slurm_gpuhealth.node.jobs import faults_affecting
from slurm_gpuhealth.node.observed import record_would
from slurm_gpuhealth.node.stopped_jobs import requeue_blocked_job
from slurm_gpuhealth.util import log


def run_deep_tests(
    context: Context, job: HookJob, health: Optional[HealthReport], stop: Callable[[], None]
) -> str:
    """Run the tests, drain on a fault, and return a summary for the job's owner."""
    config, record = context.config, context.state.job(job.id)
    if not config.spank.allow_deep:
        return "no deep tests were run: they are not allowed on this node"
    if health is None or record is None or not record.gpus:
        return "no deep tests were run: no GPU here is known to be the job's"
    faults, summary = _run_tests(context, health.snapshot, record.gpus)
    if not faults:
        log.info(f"prolog: job {job.id}: {summary}")
        return summary
    affecting = faults_affecting(faults, record.gpus)
    stopping = bool(enforced(config.policy, affecting))
    if stopping:
        stop()
        context.state.save_job(record._replace(stopped=True))
    else:
        record_would(context, WOULD_STOP, (fault.check for fault in affecting), job.id, job.uid)
    report = health.report._replace(findings=(*faults, *health.report.findings))
    context.state.save_health(HealthReport(health.snapshot, report))
    with context.state_lock():
        drain = reconcile_drain(context, report.faults, health.snapshot)
    decision = requeue_blocked_job(context, job, drain.slurm_answered) if stopping else "starts"
    log.warning(f"prolog: job {job.id} {decision} after its deep tests; {drain.summary}")
    context.wake_worker()
    return f"{summary}; {faults[0].message}"


def _run_tests(
    context: Context, snapshot: Snapshot, gpus: Sequence[int]
) -> tuple[Sequence[Finding], str]:
    config = context.config
    deadline = time.monotonic() + config.spank.deep_seconds
    report = run.test_actively(context, snapshot, gpus)
    faults: Sequence[Finding] = report.faults
    results = [f"CUDA context {'not checked' if report.not_checked else report.status}"]
    minutes = (deadline - time.monotonic()) / MINUTE
    if faults or minutes <= 0 or not has_dcgm(config, snapshot):
        results.append("DCGM level 1 not run")
    else:
        context.config = config._replace(dcgm=config.dcgm._replace(timeout_minutes=minutes))
        diagnosis = diagnose(context, 1, snapshot, gpus)
        results.append(f"DCGM level 1 {diagnosis.result.replace('pass', 'ok')}")
        if diagnosis.result == "fail":
            faults = CheckReport(
                apply_overrides(diagnosis.faults, context.overrides(), snapshot)
            ).faults
    return faults, f"deep tests of GPU{','.join(map(str, gpus))}: {', '.join(results)}"
