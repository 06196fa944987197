"""gpuhealth recover: the plan for this node, and its steps run in the foreground."""

from collections.abc import Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import AnyFinding, RepairAction, check_of
from slurm_gpuhealth.model.report import PlanStep, Report
from slurm_gpuhealth.model.request import Request
from slurm_gpuhealth.model.slurm import NodeState
from slurm_gpuhealth.node import drain_rules
from slurm_gpuhealth.node.collect import collect_and_check
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.drain import reconcile_drain
from slurm_gpuhealth.node.drain_record import ReadOnlyState
from slurm_gpuhealth.node.drain_rules import after_boot
from slurm_gpuhealth.node.ownership import bare_reason, owner_of
from slurm_gpuhealth.recovery.admin import approve
from slurm_gpuhealth.recovery.plan import Facts, preview_plan, words_of
from slurm_gpuhealth.recovery.worker import ShowProgress, facts_of, work
from slurm_gpuhealth.state.files import WAKE

_OBSERVING = 'policy.mode is "observe", in which nothing is changed'


class Plan(NamedTuple):
    node: NodeState
    owner: str
    since: Optional[float] = None
    findings: Sequence[AnyFinding] = ()
    tried: Sequence[str] = ()
    hold: Optional[str] = None
    bundle: Optional[str] = None
    steps: Sequence[PlanStep] = ()  # if each of them succeeds


def make_plan(context: Context, approved: Sequence[RepairAction] = ()) -> Plan:
    config = context.config
    node, record = context.slurm.node(config.node), context.state.drain_record()
    owner = owner_of(node, record)
    if owner != "ours":
        return Plan(node, owner)
    health, _ = collect_and_check(context)
    boot_id = health.snapshot.host.boot_id or ""
    if record is None:
        faulty = bool(health.report.faults)
        record = drain_rules.record_from_reason(
            bare_reason(node), boot_id, config, context.clock.time(), faulty
        )
    record = after_boot(record, boot_id)
    supposed = drain_rules.with_approval(record, approved, config) if approved else record
    facts: Facts = facts_of(context, supposed, node, health)
    steps = list(map(words_of, preview_plan(supposed, facts, config.recovery)))
    tried, bundle = record.attempted_actions, record.evidence or None
    return Plan(node, owner, record.opened_at, record.findings, tried, record.hold, bundle, steps)


def reported_plan(node: NodeState, report: Optional[Report]) -> Plan:
    """Return another node's plan, as its report gives it."""
    owner = owner_of(node, None)
    if owner != "ours" or report is None:
        return Plan(node, owner, node.reason_time if owner == "ours" else None)
    faults = [row for row in report.findings if row.severity == "fail"]
    since, tried = report.out_since or node.reason_time, report.tried.split()
    hold, bundle = report.hold or None, report.bundle or None
    return Plan(node, owner, since, faults, tried, hold, bundle, report.plan)


def run_manually(context: Context, approved: Sequence[RepairAction], report: ShowProgress) -> None:
    """Run the recovery steps, until nothing more can be done now."""
    if context.config.observing:
        raise GpuHealthError(_OBSERVING)
    node = context.slurm.node(context.config.node)
    if owner_of(node, context.state.drain_record()) != "ours":
        return
    if not context.state.has_drain_record():
        health, _ = collect_and_check(context)
        with context.state_lock():
            reconcile_drain(context, health.report.faults, health.snapshot, manual=True)
    record = context.state.drain_record()
    if record is None:
        raise ReadOnlyState(context)
    approve(context, record, approved)
    context.state.set_flag(WAKE)
    if not work(context, report):
        report("recovery is already running; waiting for it")
        while not work(context, report):
            context.clock.sleep(0.5)


def run_on_request(context: Context, request: Request) -> None:
    """Let the worker go on with the repairs that the request allows, for the drain it was for."""
    node, record = context.slurm.node(context.config.node), context.state.drain_record()
    if context.config.observing:
        raise GpuHealthError(_OBSERVING)
    if record is None or owner_of(node, record) != "ours":
        raise GpuHealthError("gpuhealth does not have it drained")
    # A node that lost its state may have had its reboot already.
    lost_since = record.rebuilt_from and record.opened_at > request.time
    if lost_since or check_of(request.reasons.get(node.name, "")) != check_of(node.reason):
        raise GpuHealthError("its drain has changed; ask again")
    approve(context, record, request.allow)
    allowed = f", and allowed: {', '.join(request.allow)}" if request.allow else ""
    context.record(context.event("action", "recover", f"{request.by} asked to go on{allowed}"))
