"""Classify a job that failed, or that ran during a node fault, and act on the verdict."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Optional

from slurm_gpuhealth.checks.external import TPU_HALT
from slurm_gpuhealth.classify.run import ExitInfo, classify_job, load_signatures
from slurm_gpuhealth.hooks import job_rules
from slurm_gpuhealth.hooks.cuda_test import after_failure
from slurm_gpuhealth.hooks.job_output import read_output
from slurm_gpuhealth.hooks.requeue import finish_requeue, names_of, output_paths, requeue_and_notify
from slurm_gpuhealth.kernel.events import finding_of, gpu_of
from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import Finding
from slurm_gpuhealth.model.gpu_models import vendor_of
from slurm_gpuhealth.model.job import HookJob
from slurm_gpuhealth.model.slurm import Job
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.model.state import JobRecord
from slurm_gpuhealth.model.verdict import Signature, Verdict
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.drain import reconcile_drain
from slurm_gpuhealth.node.jobs import faults_affecting
from slurm_gpuhealth.recovery.request import request_diagnostic, request_diagnostic_for
from slurm_gpuhealth.util import log

_NVLS = "nccl-nvls"  # the signature
_MAX_STORED_RANKS = 64
_STORED_VERDICT_FIELDS = (
    "advice",
    "evidence",
    "xids",
    "signature",
    "proven",
    "suspect",
    "tpu_halt",
    "rank",
    "host",
)


def handle_failed_job(
    context: Context,
    snapshot: Snapshot,
    hook_job: HookJob,
    job: Optional[Job],
    job_record: JobRecord,
    faults: Sequence[Finding],
    details: Mapping[str, Any],
) -> str:
    """Record the verdict and act on it. Return a summary for the log."""
    status, signal = hook_job.exit_status, hook_job.exit_signal
    if not status and not signal:
        status, signal = hook_job.derived_status, hook_job.derived_signal
    exit_info = ExitInfo(status, signal, job.state if job else None)
    if job is None and context.slurm_conf().run_in_job:
        exit_info = ExitInfo(None, None, None)
    outputs, signatures = _read_outputs(context, hook_job, job), _load_signatures(context)
    # Without a job record, only the drain record has the lines that another hook has read.
    node_faults = [fault for fault in faults if fault.observable or not job_record.started_at]
    verdict = classify_job(outputs, job_record.events, node_faults, exit_info, signatures)
    lost_links = job_rules.links_that_explain(verdict, node_faults)
    if lost_links:
        verdict = classify_job(outputs, job_record.events, lost_links, exit_info, signatures)
    names = (context.config.node, os.uname().nodename)
    tested = None
    if job_rules.wants_cuda_test(verdict, signatures, hook_job, names):
        found, tested = after_failure(context, snapshot, hook_job.id, verdict.signature == _NVLS)
        if found := faults_affecting(found, job_record.gpus):
            verdict = classify_job(outputs, job_record.events, found, exit_info, signatures)
    if job and job.state in job_rules.ENDED_BY_OTHERS:
        verdict = verdict._replace(proven=False)
    watched, hung = context.state.watched(job_record), False
    if watched and (watched.fault or watched.hang):
        verdict = job_rules.with_notices(verdict, watched, hook_job, job)
        hung = bool(watched.hang and verdict is watched.hang.verdict)
    gpu = gpu_of(verdict.event, snapshot) if verdict.event else None
    gpu = verdict.finding.gpu if verdict.finding else gpu
    here = not hung and job_rules.points_here(verdict, hook_job, names)
    if verdict.category == "collective_timeout" and not hung:
        from slurm_gpuhealth.hooks.job_dumps import find_culprits

        texts = [block for output in outputs for block in output]
        verdict, nodes, gpus = find_culprits(context, hook_job, job, job_record, texts, verdict)
        if nodes:
            here = context.config.node in nodes
            gpu = gpus[0] if len(gpus) == 1 else gpu
            details = {**details, "waited_for": here}
        if verdict.culprit_ranks:
            details = {**details, "culprit_ranks": verdict.culprit_ranks[:_MAX_STORED_RANKS]}
    detail = {key: getattr(verdict, key) for key in _STORED_VERDICT_FIELDS} | {
        "points_here": here,
        "witnessed": job_rules.witnessed(verdict, job_record.events),
        "own_fault": any(each.own_fault for each in signatures if each.id == verdict.signature),
        **details,
    }
    detail["state"] = job and job.state
    if verdict.proven:
        detail |= job_rules.account_detail(hook_job.account or (job.account if job else ""))
    if watched and watched.fault and watched.fault.fatal:
        detail["under_fault"] = True  # so this verdict replaces the loss that the notice gave
    detail["fault_time"] = verdict.event and verdict.event.time
    context.record(
        context.event(
            "job",
            verdict.category,
            verdict.cause,
            gpu,
            snapshot,
            job=hook_job.id,
            uid=hook_job.uid,
            detail=detail,
        )
    )
    done = [tested]
    # An owner who has read of the fault hears again only of a requeue.
    notified = (
        watched
        and watched.fault
        and (not verdict.proven or (job and job.state in job_rules.ENDED_BY_OTHERS))
    )
    if job and job_rules.was_requeued_running(verdict, watched, hook_job, job):
        done.append(finish_requeue(context, hook_job, job, job_record.started_at))
    elif (verdict.proven or verdict.drain) and not notified:
        checks = job_rules.checks_behind(verdict, job_record.events, node_faults)
        done.append(requeue_and_notify(context, hook_job, job, verdict, gpu, checks))
    if tested and here and not verdict.drain:
        done.append(_if_it_repeats(context, hook_job, verdict, snapshot))
    if not verdict.drain:
        done.append(_follow_up(context, hook_job, job_record, verdict, here, snapshot))
    if verdict.category == "collective_timeout" and context.config.network.after_timeout != "off":
        from slurm_gpuhealth.network.automatic import start_after_timeout

        done.append(start_after_timeout(context, hook_job))
    comments = context.config.policy.admin_comment and not context.config.observe_mode
    if comments and verdict.category != "none":
        # A job that was requeued while it ran has the next count in the environment.
        context.start("comment", SLURM_JOB_RESTART_COUNT=str(hook_job.restarts))
    return "; ".join([f"ended: {verdict.category}, {verdict.cause}", *filter(None, done)])


def _read_outputs(context: Context, hook_job: HookJob, job: Optional[Job]) -> list[list[bytes]]:
    outputs = []
    for path in output_paths(hook_job, job):
        try:
            seconds = context.config.limits.file_seconds
            outputs.append(read_output(hook_job, names_of(path, hook_job), seconds))
        except OSError as error:
            log.info(
                f"job {hook_job.id}: cannot read an output file; classifying without it: {error}"
            )
    return outputs


def _load_signatures(context: Context) -> list[Signature]:
    try:
        return load_signatures(context.config.paths.signatures)
    except GpuHealthError as error:
        log.error(f"the site's signatures are unavailable, continuing: {error}")
        return load_signatures()


def _follow_up(
    context: Context,
    job: HookJob,
    job_record: JobRecord,
    verdict: Verdict,
    here: bool,
    snapshot: Snapshot,
) -> Optional[str]:
    """Request a diagnostic on an unproven suspicion, or drain for repeated TPU halts."""
    suspects = [event for event in job_record.events if event.effect == "diagnose"]
    if suspects:
        return request_diagnostic_for(context, snapshot, finding_of(suspects[0], snapshot), job.id)
    if not here or not (verdict.suspect or verdict.category == "collective_timeout"):
        return None
    now = context.clock.time()
    if verdict.tpu_halt and any(vendor_of(gpu.vendor).silent_halts for gpu in snapshot.gpus):
        past = context.past_events(("job",), now - job_rules.HISTORY_SECONDS)
        if job_rules.tpu_keeps_halting(past, verdict, context.state.persistent().returned_at or 0):
            return _drain_for_halts(context, verdict, snapshot)
        return None
    if verdict.suspect:
        return request_diagnostic(
            context, snapshot, None, f"job {job.id} reported {verdict.cause}", job.id
        )
    if job_rules.keeps_timing_out(
        context.past_events(("job",), now - job_rules.HISTORY_SECONDS), now
    ):
        return request_diagnostic(
            context, snapshot, None, "jobs keep timing out in collectives", job.id
        )
    return None


def _if_it_repeats(
    context: Context, job: HookJob, verdict: Verdict, snapshot: Snapshot
) -> Optional[str]:
    """Where our CUDA test cannot tell and several users fail alike, diagnose and tell people."""
    now, persistent = context.clock.time(), context.state.persistent()
    if persistent.cuda_test_result == "pass":
        return None
    past = context.past_events(("job", "action"), now - DAY)
    users = job_rules.users_who_failed_alike(past, verdict, persistent.returned_at or 0)
    if users < 2 or any(event.name == "jobs-failing" for event in past):
        return None
    what = f"jobs of {users} users reported that {verdict.cause}"
    summary = request_diagnostic(context, snapshot, None, what, job.id)
    message = f"{what}, and our CUDA test cannot tell why ({summary})"
    context.record_and_notify(
        context.event("action", "jobs-failing", message), context.config.observe_mode
    )
    return summary


def _drain_for_halts(context: Context, verdict: Verdict, snapshot: Snapshot) -> str:
    message = f"{verdict.cause}, in the jobs of two users"
    fault = TPU_HALT.finding(message)
    with context.state_lock():
        faults = [fault._replace(category=verdict.category)]
        return reconcile_drain(context, faults, snapshot).summary
