"""Report a running job's fault or hang once, tell its owner, and requeue it if the site asks."""

import os
from collections.abc import Sequence
from typing import Optional

from slurm_gpuhealth.checks.overrides import enforces
from slurm_gpuhealth.hooks.job_rules import account_detail, why_not_requeue_running
from slurm_gpuhealth.hooks.requeue import output_paths, requeue_attempt, tell_owner
from slurm_gpuhealth.model.clock import MINUTE, within
from slurm_gpuhealth.model.event import HANG, WOULD_REQUEUE
from slurm_gpuhealth.model.finding import Category, Finding
from slurm_gpuhealth.model.job import HookJob
from slurm_gpuhealth.model.slurm import Job, UnknownJob
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.model.state import JobRecord
from slurm_gpuhealth.model.verdict import Verdict
from slurm_gpuhealth.model.watch import Notice, Poll, Quiet, Watched
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.observed import record_would
from slurm_gpuhealth.util import log
from slurm_gpuhealth.util.as_user import as_user
from slurm_gpuhealth.watch.faults import fault_under, gravity
from slurm_gpuhealth.watch.hang import Hang, judge
from slurm_gpuhealth.watch.peers import read_peers
from slurm_gpuhealth.watch.ras_port import ask_ras

_HANG_ADVICE = "See what its processes wait for, as with `py-spy dump`."
_CANCEL = "If it does not go on, cancel it and submit it again."


def on_fault(
    context: Context, record: JobRecord, faults: Sequence[Finding], snapshot: Snapshot
) -> None:
    """Act on a new or graver fault under the job, or make up a requeue. Raises SlurmError."""
    watched = context.state.watched(record) or Watched(record.started_at)
    policy = context.config.policy
    notice, earlier = fault_under(record, faults, snapshot, policy), watched.fault
    is_news = notice and (earlier is None or gravity(notice, policy) > gravity(earlier, policy))
    job = _running(context, record) if is_news or (earlier and earlier.requeue) else None
    if job and notice and is_news:
        wanted = notice.fatal and context.config.watch.on_fault == "requeue"
        obstacle = _obstacle(context, job) if wanted else None
        notice = notice._replace(requeue=wanted and not obstacle)
        watched = watched._replace(fault=notice)
        if not context.state.save_watched(record.id, watched):
            return  # else each run would tell of it again
        _report_fault(context, record, job, notice, obstacle, snapshot)
    if job and watched.fault and watched.fault.requeue:
        _requeue(context, job, watched, watched.fault)


def on_quiet(context: Context, record: JobRecord, watched: Watched, quiet: Quiet) -> None:
    """Judge a quiet job as a whole, if that is due, and act on a hang. Raises SlurmError."""
    config, state = context.config, context.state
    period, lasted = config.watch.hang_minutes * MINUTE, quiet.last.time - quiet.first.time
    settled = watched.hang and (config.watch.on_hang == "report" or watched.given_up)
    if settled or not _poll_is_due(quiet, period):
        return
    job = _running(context, record)
    if job is None or job.state != "RUNNING":
        state.save_watched(record.id, watched._replace(quiet=None))
        return
    if (job.batch_host or job.nodes[0]) != config.node or job.het_leader not in (None, job.id):
        state.save_watched(record.id, watched._replace(follows=True))
        return
    ras = ask_ras(config.paths.proc, job.id, job.uid) if quiet.last.listens else None
    poll, earlier = Poll(quiet.last.time, ras and ras.digest), quiet.poll
    # It takes two polls. A port that has just begun or ceased to answer gets another.
    comparable = earlier and (earlier.collectives is None) == (poll.collectives is None)
    moved = earlier and comparable and earlier.collectives != poll.collectives
    if moved or _wrote_within(context, job, min(lasted, period)):
        state.save_watched(record.id, watched._replace(quiet=None))
        return
    watched = watched._replace(quiet=quiet._replace(poll=poll))
    if state.save_watched(record.id, watched) and comparable:
        hang = judge(quiet, config.node, read_peers(context, job), ras, period, len(record.gpus))
        if hang:
            _on_hang(context, job, watched, hang)


def _on_hang(context: Context, job: Job, watched: Watched, hang: Hang) -> None:
    wanted = hang.certain and context.config.watch.on_hang == "requeue"
    obstacle = _obstacle(context, job) if wanted else None
    category: Category = "collective_timeout" if hang.collective else "unknown"
    verdict = Verdict(category, cause=f"it {hang.cause}", advice=_HANG_ADVICE)
    earlier, notice = watched.hang, Notice(verdict, requeue=wanted and not obstacle)
    watched = watched._replace(hang=notice, given_up=bool(obstacle))
    if not context.state.save_watched(job.id, watched):
        return
    if earlier is None or notice.requeue > earlier.requeue:
        message = f"job {job.id} {hang.cause}{_outcome(context, notice, obstacle)}"
        event = context.event("action", "job-hang", message, job=job.id, uid=job.uid)
        context.record_and_notify(event, _is_observed(context, notice))
        log.warning(f"periodic: {message}")
        lines = [f"This job {hang.cause}.", _next_step(notice, obstacle, _CANCEL)]
        _tell(context, job, notice, lines)
    if notice.requeue:
        _requeue(context, job, watched, notice)


def _is_observed(context: Context, notice: Notice) -> bool:
    """Return whether this is only recorded. A hang has no check that policy.enforce could list."""
    return not enforces(context.config.policy, notice.verdict.check)


def _poll_is_due(quiet: Quiet, period: float) -> bool:
    """The first poll comes early, for NCCL's counts. Later ones grow rarer, as for a notebook."""
    now, lasted = quiet.last.time, quiet.last.time - quiet.first.time
    if quiet.poll is None:
        return lasted >= period / 4
    return lasted >= period and now - quiet.poll.time >= lasted / 4


def _running(context: Context, record: JobRecord) -> Optional[Job]:
    """Return the job if it still has this node. What has ended is the epilog's."""
    try:
        job = context.slurm.job(record.id)
    except UnknownJob:
        return None
    return (
        job if job.state in ("RUNNING", "SUSPENDED") and context.config.node in job.nodes else None
    )


def _obstacle(context: Context, job: Job) -> Optional[str]:
    return why_not_requeue_running(_hook_job(job), job, context.config.policy)


def _report_fault(
    context: Context,
    record: JobRecord,
    job: Job,
    notice: Notice,
    obstacle: Optional[str],
    snapshot: Snapshot,
) -> None:
    node, verdict = context.config.node, notice.verdict
    gpu = "" if notice.gpu is None else f"GPU{notice.gpu}"
    message = f"{gpu or 'the node'} has a fault under job {job.id}: {verdict.cause}"
    lost = {"started_at": record.started_at, "gpus_lost": len(record.gpus) * len(job.nodes)}
    event = context.event(
        "action",
        "job-fault",
        message + _outcome(context, notice, obstacle),
        notice.gpu,
        snapshot,
        job=job.id,
        uid=job.uid,
        detail=lost | account_detail(job.account) if notice.fatal else {},
    )
    drain = context.state.drain_record()
    named = drain and drain.alert_sent and drain.findings[0].gpu in (None, notice.gpu)
    notify = notice.fatal and not named and not _is_observed(context, notice)
    (context.record_and_notify if notify else context.record)(event)
    log.warning(f"periodic: {event.message}")
    place = f"{gpu} on {node}" if gpu else f"node {node}"
    advice = (
        "The job has probably failed or hangs. " + _CANCEL
        if notice.fatal
        else "Check the job's results."
    )
    lines = [
        f"While this job runs, {place} has a fault, not your code: {verdict.cause}.",
        _next_step(notice, obstacle, advice),
    ]
    _tell(
        context,
        job,
        notice,
        [*lines, f"{node} is drained until it is repaired."] if drain else lines,
    )


def _outcome(context: Context, notice: Notice, obstacle: Optional[str]) -> str:
    if notice.requeue:
        return (
            "; observe mode, would requeue it"
            if _is_observed(context, notice)
            else "; requeueing it"
        )
    return f"; not requeued: {obstacle}" if obstacle else ""


def _next_step(notice: Notice, obstacle: Optional[str], advice: str) -> str:
    if notice.requeue:
        return "The job is being requeued."
    return f"The job is not requeued: {obstacle}. {advice}" if obstacle else advice


def _requeue(context: Context, job: Job, watched: Watched, notice: Notice) -> None:
    """Requeue the job. Its owner was told before, so that the kept output holds the message."""
    if _is_observed(context, notice):
        record_would(context, WOULD_REQUEUE, [notice.verdict.check or HANG], job.id, job.uid)
    else:
        obstacle = requeue_attempt(context, _hook_job(job), job, why_not_requeue_running)
        if obstacle is None:
            return
        message = f"not requeued: {obstacle}"
        context.record_and_notify(
            context.event(
                "action", "no-requeue", f"job {job.id} is {message}", job=job.id, uid=job.uid
            )
        )
        _tell(context, job, notice, [f"The job was {message}. {_CANCEL}"])
    fault, hang = (each and each._replace(requeue=False) for each in (watched.fault, watched.hang))
    context.state.save_watched(job.id, watched._replace(fault=fault, hang=hang, given_up=True))


def _wrote_within(context: Context, job: Job, seconds: float) -> bool:
    """Return whether the output is that new. A file that this node cannot see tells nothing."""
    paths = output_paths(_hook_job(job), job)

    def times() -> list[float]:
        return [os.path.getmtime(path) for path in paths if os.path.isfile(path)]

    try:
        written = as_user(job.uid, None, times, context.config.limits.file_seconds) if paths else []
    except OSError:
        return True  # its file system may be what it waits for
    return any(within(moment, context.clock.time(), seconds) for moment in written)


def _tell(context: Context, job: Job, notice: Notice, lines: Sequence[str]) -> None:
    if not _is_observed(context, notice):
        hook_job, marked = _hook_job(job), [f"gpuhealth: {line}" for line in lines]
        tell_owner(context, hook_job, output_paths(hook_job, job), marked)


def _hook_job(job: Job) -> HookJob:
    return HookJob(job.id, job.uid, restarts=job.restarts)
