"""Requeue a job that failed through a node fault, and tell its owner why."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.checks.overrides import enforces
from slurm_gpuhealth.config.schema import Policy
from slurm_gpuhealth.hooks.job_output import (
    SharedOutput,
    append_lines,
    attempt_names,
    keep_attempt,
    restore_attempt,
)
from slurm_gpuhealth.hooks.job_rules import (
    ENDED_BY_OTHERS,
    user_message,
    why_not_requeue,
    with_slurms_exit,
)
from slurm_gpuhealth.model.clock import HOUR, within
from slurm_gpuhealth.model.event import WOULD_REQUEUE
from slurm_gpuhealth.model.job import HookJob
from slurm_gpuhealth.model.slurm import Job, SlurmError, SlurmUnreachable, UnknownJob
from slurm_gpuhealth.model.verdict import Verdict
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.observed import record_would
from slurm_gpuhealth.state import documents
from slurm_gpuhealth.state.files import REQUEUES
from slurm_gpuhealth.util import log

_RETRY_SECONDS = 5  # Slurm forgets a job MinJobAge after its end
_GIVE_UP_SECONDS = HOUR  # by then its owner may have submitted it again
_NO_ANSWER = "Slurm did not answer"
_NOT_THE_CAUSE = "it did not fail through this fault"


class PendingRequeue(NamedTuple):
    """A job that ended during a fault, until Slurm has answered."""

    job: HookJob
    verdict: Verdict
    gpu: Optional[int]
    since: float


def requeue_and_notify(
    context: Context,
    hook_job: HookJob,
    job: Optional[Job],
    verdict: Verdict,
    gpu: Optional[int],
    checks: Sequence[str],
) -> str:
    """Requeue the job if allowed, append a message to its output, and return a summary.

    If Slurm does not answer, both are left to retry_requeues().
    """
    policy = context.config.policy
    if not any(enforces(policy, check) for check in checks):
        would = job and verdict.proven and not why_not_requeue(hook_job, job, policy)
        if would:
            record_would(context, WOULD_REQUEUE, checks, hook_job.id, hook_job.uid)
        return f"observe mode, would {'' if would else 'not '}requeue it"
    pending = PendingRequeue(hook_job, verdict, gpu, context.clock.time())
    if not verdict.proven:
        return _report(context, pending, job, _NOT_THE_CAUSE)
    try:
        if job:
            return _report(context, pending, job, requeue_attempt(context, hook_job, job))
    except SlurmError as error:
        log.warning(f"job {hook_job.id}: {error}")
    try:
        path = os.path.join(context.state.folder(REQUEUES), str(hook_job.id))
        documents.save(path, pending, durable=True, mode=0o600)
    except OSError as error:
        log.error(f"job {hook_job.id}: cannot store its requeue: {error}")
        return _report(context, pending, job, _NO_ANSWER)
    context.start("requeue")
    return "its requeue waits for Slurm to answer"


def retry_requeues(context: Context) -> None:
    """Make up the requeues that Slurm did not answer. End when none is left."""
    state = context.state
    with state.lock("requeue", 1) as held:
        while held and (names := state.pending_requeues()) and not context.config.observing:
            for name in names:
                pending = documents.load(state.path(REQUEUES, name), PendingRequeue)
                summary = pending and _retry(context, pending)
                if summary:
                    log.info(f"job {name}: {summary}")
                if summary or not pending:
                    documents.remove(state.path(REQUEUES, name))
                    if name in state.pending_requeues():  # as on a read-only disk
                        return
            context.flush()
            if state.pending_requeues():
                context.clock.sleep(_RETRY_SECONDS)


def finish_requeue(context: Context, hook_job: HookJob, job: Job, started_at: float) -> str:
    """Keep what a job wrote between its requeue and its end, and count the requeue."""
    try:
        paths = [] if _appends(context, job) else output_paths(hook_job, job)
        seconds, in_array = context.config.limits.file_seconds, job.array_id is not None
        keep_attempt(hook_job, paths, seconds, job.fixed_paths, in_array, started_at)
    except (OSError, SlurmError) as error:
        log.warning(f"job {job.id}: its last output could not be copied: {error}")
    requeue_attempt(context, hook_job, job)
    return "requeued while it ran"


def output_paths(hook_job: HookJob, job: Optional[Job]) -> list[str]:
    """Return the path of standard output, then of standard error if it is another file."""
    if job:
        paths = [job.stdout, job.stderr]
    else:  # the environment has the user's patterns; the commonest one we can fill in
        given = (hook_job.stdout or "slurm-%j.out", hook_job.stderr)
        filled = [name.replace("%j", str(hook_job.id)) for name in given if name]
        paths = [os.path.join(hook_job.work_dir, name) for name in filled if "%" not in name]
    return [path for path in dict.fromkeys(paths) if path and os.path.isabs(path)]


def names_of(path: str, job: HookJob) -> list[str]:
    """Return each name that the file may have: another of the job's nodes may have kept it."""
    return [path, *reversed(attempt_names(path, job))]


def _retry(context: Context, pending: PendingRequeue) -> Optional[str]:
    """Return a summary, or None to be called again."""
    if not within(pending.since, context.clock.time(), _GIVE_UP_SECONDS):
        return _report(context, pending, None, _NO_ANSWER)
    try:
        job = context.slurm.job(pending.job.id)
        hook_job = with_slurms_exit(pending.job, job)
        if job.restarts == hook_job.restarts and (
            job.state in ENDED_BY_OTHERS or not hook_job.failed
        ):
            pending = pending._replace(verdict=pending.verdict._replace(proven=False))
            return _report(context, pending, job, _NOT_THE_CAUSE)
        return _report(context, pending, job, requeue_attempt(context, hook_job, job))
    except UnknownJob:
        return _report(context, pending, None, "Slurm has forgotten it")
    except SlurmError:
        return None


def _report(
    context: Context, pending: PendingRequeue, job: Optional[Job], skip_reason: Optional[str]
) -> str:
    """Tell the history and the job's owner what became of the job, and return a summary."""
    config, hook_job = context.config, pending.job
    summary = f"not requeued: {skip_reason}" if skip_reason else "requeued"
    if skip_reason:
        event = context.event("action", "no-requeue", summary, job=hook_job.id, uid=hook_job.uid)
        context.record(event)
    drained = context.state.has_drain_record()
    lines = user_message(pending.verdict, config.node, pending.gpu, skip_reason, drained)
    tell_owner(context, hook_job, output_paths(hook_job, job), lines)
    return summary


def tell_owner(context: Context, job: HookJob, paths: Sequence[str], lines: Sequence[str]) -> None:
    """Append the lines to the last of the job's output files, if the site wants that."""
    config = context.config
    if paths and config.policy.tell_owner:
        try:
            append_lines(job, names_of(paths[-1], job), lines, config.limits.file_seconds)
        except OSError as error:
            log.info(f"job {job.id}: cannot append the message for its owner: {error}")


def requeue_attempt(
    context: Context,
    hook_job: HookJob,
    job: Job,
    why_not: Callable[[HookJob, Job, Policy], Optional[str]] = why_not_requeue,
) -> Optional[str]:
    """Return None if the job is requeued, by us or by another of its nodes; else the reason.

    Raise SlurmError if that is not known yet.
    """
    attempt = hook_job.restarts + 1
    if job.restarts < attempt:
        skip_reason = why_not(hook_job, job, context.config.policy)
        skip_reason = skip_reason or _keep_output_and_requeue(context, hook_job, job)
        if skip_reason:
            return skip_reason
    try:
        context.slurm.mark_requeued(job.id, attempt)
    except SlurmError as error:
        log.warning(f"job {job.id}: this requeue does not count toward max_requeues: {error}")
    return None


def _keep_output_and_requeue(context: Context, hook_job: HookJob, job: Job) -> Optional[str]:
    seconds = context.config.limits.file_seconds
    paths = [] if _appends(context, job) else output_paths(hook_job, job)
    try:
        kept = keep_attempt(
            hook_job, paths, seconds, job.fixed_paths, job.array_id is not None, job.start_time
        )
    except SharedOutput:
        return "a rerun would overwrite the output of other tasks; use #SBATCH --open-mode=append"
    except OSError as error:
        log.warning(f"job {job.id}: its output could not be copied: {error}")
        return "a rerun would overwrite its output, which could not be copied"
    try:
        if context.slurm.requeue(job.id):
            message = f"requeued after attempt {hook_job.restarts + 1}"
            context.record(context.event("action", "requeue", message, job=job.id, uid=job.uid))
            return None
        if context.slurm.job(job.id).restarts > hook_job.restarts:
            return None
    except SlurmUnreachable:
        raise  # it may have requeued, so the copy stays
    except SlurmError as error:
        log.warning(f"job {job.id}: {error}")
    try:
        restore_attempt(hook_job, kept, seconds)
    except OSError as error:
        log.warning(f"job {job.id}: the copy of its output stays: {error}")
    return "Slurm refused"


def _appends(context: Context, job: Job) -> bool:
    """Return whether a rerun is known to append to the job's output."""
    try:
        mode = context.slurm.open_mode(job.het_leader or job.id)
    except SlurmUnreachable:
        raise
    except SlurmError:
        return False
    return mode == "append" if mode else context.slurm_conf().job_file_append
