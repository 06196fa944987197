"""Decide what a verdict calls for besides a drain: a requeue, a message or a diagnostic."""

from collections.abc import Sequence
from typing import Optional

from slurm_gpuhealth.config.schema import Policy
from slurm_gpuhealth.model.clock import DAY, within
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.finding import Finding
from slurm_gpuhealth.model.job import HookJob
from slurm_gpuhealth.model.kernel import KernelEvent
from slurm_gpuhealth.model.slurm import Job
from slurm_gpuhealth.model.text import pluralize, shorten
from slurm_gpuhealth.model.verdict import Signature, Verdict
from slurm_gpuhealth.model.watch import Watched

HISTORY_SECONDS = 7 * DAY  # the longest that any rule here looks back
_TIMEOUTS_A_DAY = 3
_MAX_ACCOUNT = 64  # without accounting, Slurm takes any text
_LOST_LINKS = ("nvlink-down", "nvlink-peers", "peer-access", "rdma-down")
ENDED_BY_OTHERS = ("CANCELLED", "TIMEOUT", "DEADLINE", "PREEMPTED")


def links_that_explain(verdict: Verdict, faults: Sequence[Finding]) -> list[Finding]:
    """Return the link faults that can explain the failure.

    A job can start on fewer links, only slower, but it dies if a link goes down while it runs.
    """
    stalled = verdict.category in ("collective_timeout", "interconnect", "network", "unknown")
    lost = [fault for fault in faults if fault.check in _LOST_LINKS]
    return [link._replace(degraded=False) for link in lost if stalled and not verdict.proven]


def checks_behind(
    verdict: Verdict, events: Sequence[KernelEvent], faults: Sequence[Finding]
) -> list[str]:
    """Return every check that saw the node break under the job. The verdict names only one."""
    logged = (event.check for event in events if event.effect == "drain")
    return [verdict.check, *logged, *(fault.check for fault in faults if not fault.degraded)]


def why_not_requeue(hook_job: HookJob, job: Job, policy: Policy) -> Optional[str]:
    """Return why a job that failed through a proven fault is not requeued, or None if it is."""
    if policy.requeue and not job.requeue_obstacle:
        if job.state in ENDED_BY_OTHERS:
            return "it was cancelled or ran out of time"
        if not hook_job.exit_status and not hook_job.exit_signal:
            return "its exit code is 0:0"
    return why_not_requeue_running(hook_job, job, policy)


def why_not_requeue_running(hook_job: HookJob, job: Job, policy: Policy) -> Optional[str]:
    """Return why a job is not requeued however it ends, or None."""
    if not policy.requeue:
        return "this site does not requeue"
    if job.requeue_obstacle:
        return job.requeue_obstacle
    # Slurm's count includes preemptions, failed nodes and the job's own requeues.
    count = hook_job.restarts if job.requeued_attempts is None else len(job.requeued_attempts)
    if count >= policy.max_requeues:
        return f"it has been requeued {pluralize(count, 'time')}"
    return None


def was_requeued_running(
    verdict: Verdict, watched: Optional[Watched], hook_job: HookJob, job: Job
) -> bool:
    """Return whether the periodic hook, here or on another node, has requeued this run."""
    by_another = not verdict.proven and hook_job.restarts + 1 in (job.requeued_attempts or ())
    return job.restarts > hook_job.restarts and (by_another or bool(watched and watched.requeued))


def with_notices(
    verdict: Verdict, watched: Watched, hook_job: HookJob, job: Optional[Job]
) -> Verdict:
    """Return the verdict on a job that was cut short after a fatal fault or in a hang."""
    cut_short = job and (job.state in ENDED_BY_OTHERS or job.restarts > hook_job.restarts)
    if not cut_short and not hook_job.failed:
        return verdict
    fault, hang = watched.fault, watched.hang
    if fault and fault.fatal:
        return fault.verdict if cut_short else verdict
    unexplained = not verdict.drain and verdict.category in ("none", "unknown", "scheduler")
    return hang.verdict if hang and not hang.over and unexplained else verdict


def account_detail(account: str) -> dict[str, str]:
    """Return an event's detail for a refund. Every user can read it, so no other job has one."""
    return {"account": shorten(account, _MAX_ACCOUNT)} if account else {}


def with_slurms_exit(hook_job: HookJob, job: Job) -> HookJob:
    """Return the job with the exit codes that an epilog is told without PrologFlags=RunInJob."""
    status, signal = (0, 0) if job.state in ENDED_BY_OTHERS else (job.exit_status, job.exit_signal)
    return hook_job._replace(
        exit_status=status,
        exit_signal=signal,
        derived_status=job.derived_status,
        derived_signal=job.derived_signal,
    )


def user_message(
    verdict: Verdict, node: str, gpu: Optional[int], not_requeued: Optional[str], drained: bool
) -> list[str]:
    place = f"node {node}" if gpu is None else f"GPU{gpu} on {node}"
    if verdict.proven:
        rerun = f"not requeued: {not_requeued}" if not_requeued else "requeued"
        lines = [
            f"This job failed through a fault of {place}, not your code: {verdict.cause}.",
            f"The job was {rerun}.",
        ]
    else:
        finding = (
            verdict.finding.message if verdict.finding else verdict.event and verdict.event.meaning
        )
        lines = [f"While this job ran, {place} had a fault: {finding}.", "Check the job's results."]
    if drained:
        lines.append(f"{node} is drained until it is repaired.")
    return [f"gpuhealth: {line}" for line in lines]


def points_here(verdict: Verdict, job: HookJob, names: Sequence[str]) -> bool:
    """Return whether the output singles out this node. Every node of a job sees the same output."""
    if job.node_count == 1:
        return True
    host = (verdict.host or "").partition(".")[0].lower()
    return host in (name.partition(".")[0].lower() for name in names)


def witnessed(verdict: Verdict, events: Sequence[KernelEvent]) -> bool:
    """Return whether the node's own evidence shows the cause, even if that proves nothing."""
    if verdict.signature:  # the output decided
        logged = (event.category for event in events if event.effect != "note")
        return verdict.suspect and verdict.category in logged
    nodes_own = verdict.drain or verdict.category not in ("application", "out_of_memory")
    return bool(verdict.event or verdict.finding) and nodes_own


def wants_cuda_test(
    verdict: Verdict, signatures: Sequence[Signature], job: HookJob, names: Sequence[str]
) -> bool:
    """Return whether this node's driver or fabric may have failed the job.

    CUDA's errors name no host, so then each node of the job tests itself.
    """
    marked = any(each.id == verdict.signature and each.cuda_test for each in signatures)
    return marked and not verdict.drain and (not verdict.host or points_here(verdict, job, names))


def users_who_failed_alike(past: Sequence[Event], verdict: Verdict, since: float) -> int:
    """Count the users whose jobs ended here with this verdict's signature."""
    alike = (event for event in past if event.detail.get("signature") == verdict.signature)
    return len({each.uid for each in alike if each.detail.get("points_here") and each.time > since})


def keeps_timing_out(past: Sequence[Event], now: float) -> bool:
    """Return whether collectives time out here too often. `past` includes this job."""
    timeouts = [
        event
        for event in past
        if event.name == "collective_timeout"
        and event.detail.get("points_here")
        and within(event.time, now, DAY)
    ]
    return len(timeouts) >= _TIMEOUTS_A_DAY


def tpu_keeps_halting(past: Sequence[Event], verdict: Verdict, since: float) -> bool:
    """Return whether the jobs of two users met the same TPU halt, which no kernel log shows."""
    users = {
        event.uid
        for event in past
        if event.detail.get("tpu_halt")
        and event.detail.get("points_here")
        and event.name == verdict.category
        and event.time > since
    }
    return len(users - {None}) >= 2
