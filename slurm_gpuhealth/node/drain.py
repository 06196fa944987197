"""Bring the drain record and Slurm in line with the findings: read, decide(), then act."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

from slurm_gpuhealth.checks.overrides import enforced
from slurm_gpuhealth.collectors.sysfs import read_boot_id
from slurm_gpuhealth.model.clock import DAY, MINUTE, within
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import PREFIX, Finding, HealthReport, reason_for
from slurm_gpuhealth.model.slurm import NodeState, SlurmError
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.node import drain_rules as rules
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.decide import (
    Decision,
    Limit,
    Situation,
    decide,
    opens_a_drain,
    recent_limit,
    strike_events,
)
from slurm_gpuhealth.node.drain_record import close_record, set_reason
from slurm_gpuhealth.node.observed import latch_observed, record_would_drain
from slurm_gpuhealth.node.ownership import owner_of
from slurm_gpuhealth.slurm.site_conf import read_site_conf
from slurm_gpuhealth.state.files import DIAGNOSING


class DrainResult(NamedTuple):
    faults: Sequence[Finding] = ()  # that keep jobs away, or would in observe mode
    summary: str = ""  # what became of the node, for the log; "" if nothing
    slurm_answered: bool = True
    kept: bool = True  # the faults are on disk or in Slurm's reason, or need not be


def reconcile_drain(
    context: Context,
    findings: Sequence[Finding],
    snapshot: Snapshot,
    resumed_by: str = "an admin",
    **known: Any,
) -> DrainResult:
    """Decide, and act on the decision. The caller holds the state lock.

    The keywords are the last fields of Situation.
    """
    config = context.config
    node, error = None, None
    try:
        node = None if _only_observes(context, findings) else context.slurm.node(config.node)
    except SlurmError as failure:
        error = failure
    situation = read_situation(context, findings, snapshot, node)._replace(**known)
    decision = decide(situation)

    record, ended, observed = decision.record, decision.ended, decision.observed
    faults = [*decision.faults, *observed]
    record_would_drain(context, observed, snapshot)
    if ended:
        how = f"by {resumed_by}" if ended.reason_set else None
        close_record(context, ended, how, record is None, unrepaired=ended.latched_faults)
    if decision.limit and situation.cluster and record is None:
        record_breaker_hold(context, decision.held, decision.limit)
    stored = _store(context, decision, situation)
    latch_observed(context, observed, situation, stored)
    if decision.outcome == "would-drain":
        return DrainResult(faults, f"observe mode, would drain: {reason_for(faults)}")
    if record is None:
        held = decision.held and f"kept in service by the breaker: {reason_for(decision.held)}"
        return DrainResult(faults, held or "")

    try:
        record = set_reason(context, record, node) if node else record
    except SlurmError as failure:
        error = failure
    if error:
        summary = f"cannot drain yet ({error}): {reason_for(record.findings)}"
        return DrainResult(faults, summary, slurm_answered=False, kept=stored)
    if decision.outcome == "other-reason":
        summary = f"already drained for another reason: {reason_for(record.findings)}"
        return DrainResult(faults, summary, kept=stored)
    return DrainResult(faults, f"drained: {rules.reason_of(record, config)}")


def read_situation(
    context: Context, findings: Sequence[Finding], snapshot: Snapshot, node: Optional[NodeState]
) -> Situation:
    """Gather what decide() needs. What is costly is read only where it can matter."""
    config, state, now = context.config, context.state, context.clock.time()
    boot_id = read_boot_id(config.paths.proc) or ""
    record, persistent = state.drain_record(), state.persistent()
    situation = Situation(config, now, findings, snapshot, boot_id, record, node, persistent)
    if config.observing:
        return situation
    resumed = record if node and owner_of(node, record) == "resumed" else None
    if resumed and resumed.boot_id != boot_id:
        situation = situation._replace(returns_after_boot=_returns_after_boot(context))
    faults = enforced(config.policy, (*findings, *persistent.observed_faults))
    faults += resumed.latched_faults if resumed else ()
    lasting = [fault for fault in faults if not fault.transient]
    if rules.new_faults(None if resumed else record, lasting):
        since = now - config.recovery.repeat_days * DAY
        situation = situation._replace(past=context.past_events(("fault", "action"), since))
    if lasting:
        counts = not any(fault.critical for fault in lasting) and not recent_limit(
            lasting, situation
        )
    else:
        counts = bool(faults) and (record is None or resumed is not None)
    if counts and opens_a_drain(record, node):
        try:
            situation = situation._replace(cluster=context.slurm.nodes())
        except SlurmError:
            pass  # the recovery worker asks again
    return situation


def record_breaker_hold(context: Context, faults: Sequence[Finding], limit: Limit) -> None:
    """Note that the node stays in service. Where jobs may fail there, tell people once a day."""
    now, persistent = context.clock.time(), context.state.persistent()
    if not within(persistent.breaker_held_at, now, context.config.breaker.minutes * MINUTE):
        message = "faulty, but kept in service: too many nodes have drained"
        context.record(context.event("action", "breaker-hold", message))
    cap_held_at = now if limit == "cap" else persistent.cap_held_at
    stored = context.state.update_persistent(breaker_held_at=now, cap_held_at=cap_held_at)
    if not stored or all(fault.degraded for fault in faults):
        return
    if not any(
        event.name == "breaker-cap" for event in context.past_events(("action",), now - DAY)
    ):
        message = "not drained, since too many nodes are, so jobs may fail here: " + reason_for(
            faults
        ).removeprefix(PREFIX)
        context.record_and_notify(context.event("action", "breaker-cap", message))


def drain_manually(
    context: Context, findings: Sequence[Finding], health: Optional[HealthReport] = None
) -> str:
    """Act on --drain, and return a line to print. Without health, the findings are a file's."""
    if health:
        context.state.save_health(health)
    else:  # no check of this node can see them again
        findings = [finding._replace(observable=False, transient=False) for finding in findings]
    with context.state_lock():
        snapshot = health.snapshot if health else Snapshot()
        result = reconcile_drain(context, findings, snapshot, manual=True)
    context.wake_worker()
    context.flush()
    summary = result.summary or "not drained: the check is silenced, or set to warn or off"
    if not result.slurm_answered:
        raise SlurmError(f"{context.config.node}: {summary}")
    return f"{context.config.node}: {summary}"


def record_strikes(context: Context, strikes: Sequence[Finding], situation: Situation) -> None:
    if strikes:
        keys = (fault.key for fault in strikes if fault.observable)
        context.state.update_persistent(counted=(*situation.persistent.counted, *keys))
        context.record(*strike_events(strikes, situation))


def _only_observes(context: Context, findings: Sequence[Finding]) -> bool:
    """Return whether Slurm need not be asked. A check on trial may fail at every job."""
    config, state = context.config, context.state
    if config.observing or not config.observe_mode:
        return config.observing
    acts = enforced(config.policy, (*findings, *state.persistent().observed_faults))
    return bool(findings) and not acts and not state.has_drain_record()


def _store(context: Context, decision: Decision, situation: Situation) -> bool:
    """Store the record and the strikes. Return whether the record is on disk."""
    record, before = decision.record, None if decision.ended else situation.record
    record_strikes(context, decision.strikes, situation)
    if record and record.proven and not (before and before.proven):
        context.state.clear_flag(DIAGNOSING)  # a proven fault ends a running diagnostic
    stored = record is None or record == before or context.state.save_drain_record(record)
    if decision.ended and not stored:
        context.state.remove_drain_record()
    return stored


def _returns_after_boot(context: Context) -> bool:
    try:
        settings = read_site_conf(context.config.slurm.bin_dir).settings
    except GpuHealthError:
        return False
    return settings.get("returntoservice", [])[-1:] == ["2"]
