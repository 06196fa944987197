"""Record what a check that is not enforced would have done, and keep its latched faults."""

from collections.abc import Collection, Iterable, Sequence
from typing import Optional

from slurm_gpuhealth.checks.overrides import enforces
from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.model.event import WOULD_DRAIN, Event
from slurm_gpuhealth.model.finding import Finding, reason_for
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.node import drain_rules as rules
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.decide import Situation

_MAX_LATCHED = 64
_JOBS_A_DAY = 10  # for each check: a node that stays faulty may start thousands


def record_would_drain(context: Context, faults: Sequence[Finding], snapshot: Snapshot) -> None:
    """Record each check's drain once a day, not at every job."""
    today = _last_day(context, WOULD_DRAIN) if faults else ()
    recorded = {(event.detail.get("check"), event.gpu) for event in today}
    for check in dict.fromkeys(fault.check for fault in faults):
        own = [fault for fault in faults if fault.check == check]
        if (check, own[0].gpu) not in recorded:
            transient = all(fault.transient for fault in own)
            reason, detail = reason_for(own), {"check": check, "transient": transient}
            context.record(
                context.event("action", WOULD_DRAIN, reason, own[0].gpu, snapshot, detail=detail)
            )


def record_would(
    context: Context, name: str, checks: Iterable[str], job: int, uid: Optional[int]
) -> None:
    """Record that each of the checks would have stopped the job, or requeued it."""
    today = _last_day(context, name)
    for check in dict.fromkeys(checks):
        jobs = [event.job for event in today if event.detail.get("check") == check]
        if job not in jobs and len(jobs) < _JOBS_A_DAY:
            at_limit = len(jobs) + 1 == _JOBS_A_DAY
            message = f"observe mode, {name.replace('-', ' ')} job {job} for {check}"
            message += "; further jobs are not recorded today" if at_limit else ""
            detail = {"check": check, "at_limit": at_limit}
            context.record(context.event("action", name, message, job=job, uid=uid, detail=detail))


def latch_observed(
    context: Context, faults: Sequence[Finding], situation: Situation, drain_is_stored: bool
) -> None:
    """Keep faults that no check sees again, until their check is enforced and has drained."""
    persistent, policy = situation.persistent, context.config.policy
    same_boot = persistent.observed_boot_id == situation.boot_id
    earlier = [
        fault
        for fault in persistent.observed_in(situation.boot_id)
        if not (drain_is_stored and enforces(policy, fault.check))
    ]
    logged = (fault for fault in faults if rules.latches(fault) and not fault.degraded)
    kept = tuple(rules.new_faults(None, [*earlier, *logged]))[:_MAX_LATCHED]
    if kept != persistent.observed_faults or (kept and not same_boot):
        context.state.update_persistent(observed_faults=kept, observed_boot_id=situation.boot_id)


def unlatch_after_reset(context: Context, gpus: Collection[int]) -> None:
    """Forget the faults that a reset for another check has ended too."""
    with context.state_lock():
        latched = context.state.persistent().observed_faults
        kept = tuple(f for f in latched if f.repair_action != "reset" or f.gpu not in gpus)
        if kept != latched:
            context.state.update_persistent(observed_faults=kept)


def _last_day(context: Context, name: str) -> list[Event]:
    past = context.past_events(("action",), context.clock.time() - DAY)
    return [event for event in past if event.name == name]
