"""What an admin does by hand: drain, resume, and approve a repair."""

import getpass
from collections.abc import Sequence
from typing import Optional

from slurm_gpuhealth.kernel.events import finding_of
from slurm_gpuhealth.model.drain import DrainRecord
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import (
    MAX_LENGTH,
    PREFIX,
    CheckReport,
    RepairAction,
    check_of,
    is_ours,
    step_of,
    words_for,
)
from slurm_gpuhealth.model.report import FleetNode
from slurm_gpuhealth.model.slurm import NodeState
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.model.text import printable, shorten
from slurm_gpuhealth.node import drain_rules
from slurm_gpuhealth.node.busy import is_resetting
from slurm_gpuhealth.node.check import logged_findings
from slurm_gpuhealth.node.collect import collect_and_check
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.drain import reconcile_drain
from slurm_gpuhealth.node.drain_record import update_record
from slurm_gpuhealth.node.kernel_events import findings_in, only_warning, record_kernel_events
from slurm_gpuhealth.node.kernel_log import read_kernel_log
from slurm_gpuhealth.node.limits import RESETTING
from slurm_gpuhealth.node.ownership import predates_resume
from slurm_gpuhealth.state.files import DIAGNOSING
from slurm_gpuhealth.util import log


class Refused(GpuHealthError):
    """Doing it would do harm. --force overrides."""


def drain_node(context: Context, name: str, reason: str, force: bool) -> str:
    """Drain with the admin's own reason. It lacks our prefix, so we never lift it."""
    reason = shorten(printable(" ".join(reason.split()).removeprefix(PREFIX)), MAX_LENGTH)
    node = context.slurm.node(name)
    if node.reason and node.reason != reason and not is_ours(node.reason) and not force:
        raise Refused(
            f"{name} is already drained (reason: {node.reason}); --force replaces that reason"
        )
    context.slurm.drain(name, reason)
    return f"{name}: drained: {reason}"


def resume_node(
    context: Context, name: str, force: bool, reported: Optional[FleetNode] = None
) -> str:
    """Return a node. Another node is judged by its report, and this one is checked now."""
    node = context.slurm.node(name)
    if not node.drained and not node.down:
        return f"{name}: in service already"
    if not force and not is_ours(node.reason):
        raise Refused(
            f"{name} was not drained by gpuhealth (reason: {node.reason}); --validate tests and"
            " returns it, and --force returns it untested"
        )
    here = name == context.config.node
    if is_resetting(context) if here else (step_of(node.reason) == RESETTING and not force):
        raise Refused(f"{name} is in the middle of a GPU reset; try again when that has ended")
    if not force and (why := _own_fault(context) if here else _reported_fault(node, reported)):
        raise Refused(
            f"{name} {why}; `gpuhealth node {name}` shows more, and --force returns it untested"
        )
    with context.state_lock():
        (context.slurm.resume if force else context.slurm.undrain)(name)
        record = context.state.drain_record() if here else None
        if record and not record.reason_set:  # a fault that another's reason hid
            health = collect_and_check(context)[0]
            reconcile_drain(context, health.report.faults, health.snapshot)
        elif record:
            handle_admin_resume(context, record, getpass.getuser())
    context.flush()
    if record and context.state.has_drain_record():
        context.wake_worker()
        raise Refused(f"{name} is drained again: {context.slurm.node(name).reason}")
    if node.down and not force:
        return f"{name}: no longer drained, but DOWN; --force lifts that too"
    unchecked = "" if here or force or reported else ", unchecked, since paths.fleet is not set"
    return f"{name}: back in service{unchecked}"


def _own_fault(context: Context) -> str:
    health = collect_and_check(context)[0]
    context.state.save_health(health)
    faults = CheckReport(
        (*health.report.findings, *logged_findings(context, health.snapshot))
    ).faults
    return f"is still faulty ({words_for(faults)})" if faults else ""


def _reported_fault(node: NodeState, reported: Optional[FleetNode]) -> str:
    """Return why the node's report does not show that its fault is over, or ""."""
    if reported is None:
        return ""
    report = reported.report
    if report and report.is_of_first_release and report.status == "fail":
        return f"is still faulty ({report.reason.removeprefix(PREFIX)})"
    if faults := [row for row in (report.standing if report else ()) if row.severity == "fail"]:
        return f"is still faulty ({words_for(faults)})"
    if report is None or reported.status == "stale":
        return f"may still be faulty ({reported.reason})"
    knows = check_of(node.reason) in (report.cause, *(row.check for row in report.findings))
    return "" if knows and report.out_since else "has a report that is older than its drain"


def handle_admin_resume(context: Context, record: DrainRecord, who: str) -> None:
    """End the drain, with the unread kernel lines that it covers. Needs the state lock."""
    health = context.state.last_health()
    snapshot = health.snapshot if health else Snapshot()
    batch = read_kernel_log(context, snapshot)
    same_boot = batch.cursor is not None and batch.cursor.boot_id == record.boot_id
    events = [
        only_warning(event)
        if same_boot and predates_resume(finding_of(event, snapshot), record)
        else event
        for event in batch.events
    ]
    record_kernel_events(context, events, snapshot, batch.old)
    faults = CheckReport(findings_in(events, context.overrides(), snapshot)).faults
    drain = reconcile_drain(context, faults, snapshot, resumed_by=who)
    if drain.summary:
        log.warning(drain.summary)
    if batch.cursor and drain.kept:
        context.state.save_cursor(batch.cursor)


def approve(context: Context, record: DrainRecord, repairs: Sequence[RepairAction]) -> DrainRecord:
    record = update_record(
        context, record, lambda record: drain_rules.with_approval(record, repairs, context.config)
    )
    if repairs and not record.diag_only:
        context.state.clear_flag(DIAGNOSING)  # one run for evidence need not be waited for
    return record
