"""Change the stored drain record, and keep Slurm's reason and the notifications in step with it."""

from collections.abc import Callable, Sequence
from typing import Any, Optional

from slurm_gpuhealth.model.drain import OPERATOR, DrainRecord
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import Finding, is_ours, words_for
from slurm_gpuhealth.model.slurm import NodeState
from slurm_gpuhealth.model.text import shorten
from slurm_gpuhealth.node import drain_rules as rules
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.jobs import faults_affecting
from slurm_gpuhealth.node.ownership import bare_reason, owner_of, reboot_timed_out, shown_by_reason
from slurm_gpuhealth.node.strikes import counts_as_strike
from slurm_gpuhealth.state.files import DIAGNOSING, WAKE


class DrainSuperseded(GpuHealthError):
    """The drain is over, or is no longer ours to work on."""


class CannotStore(GpuHealthError):
    """A step that cannot be stored is not taken: a crash would repeat it."""


class ReadOnlyState(CannotStore):
    """What an admin asked for cannot be stored."""

    def __init__(self, context: Context) -> None:
        super().__init__(f"{context.state.directory} cannot be written; run this as root")


def update_record(
    context: Context, known: DrainRecord, change: Callable[[DrainRecord], DrainRecord]
) -> DrainRecord:
    """Store the change, then give Slurm the reason that follows from it. Raises SlurmError."""
    with context.state_lock() as locked:
        record = current_record(context, known)
        changed = change(record)
        if not locked or (changed != record and not context.state.save_drain_record(changed)):
            raise CannotStore(f"{context.state.directory} cannot be written")
        node = context.slurm.node(context.config.node)
        if owner_of(node, changed) != "ours":
            raise DrainSuperseded("the drain is no longer ours")
        return set_reason(context, changed, node)


def current_record(context: Context, known: DrainRecord) -> DrainRecord:
    record = context.state.drain_record()
    if record is None or record.opened_at != known.opened_at:
        raise DrainSuperseded("the node was resumed meanwhile")
    return record


def set_reason(context: Context, record: DrainRecord, node: NodeState) -> DrainRecord:
    """Drain with the record's reason, unless Slurm has it or another's. Raises SlurmError.

    Every drain that gpuhealth decides on reaches Slurm here.
    """
    if owner_of(node, record) == "theirs":
        return _report_under_other_drain(context, record, node)
    present, reason = bare_reason(node), rules.reason_of(record, context.config)
    if node.rebooting and present and not is_ours(present):
        reason = present  # of an admin's `scontrol reboot reason=`, until the reboot is over
    elif node.rebooting and node.drained and not record.hold:
        reason = present or reason  # Slurm is appending to it
    updated = record._replace(slow_boot=record.slow_boot or reboot_timed_out(node))
    if node.drained and not is_ours(present) and not record.failed_prolog:
        updated = updated._replace(within_limit=True)  # no limit of ours may undo Slurm's own drain
    if present != reason or not (node.drained or record.phase == "down"):
        context.state.save_drain_record(rules.about_to_write(updated, reason))
        context.slurm.drain(node.name, reason)
        updated = updated._replace(reasons=(reason,), failed_prolog=False)
    if reason == rules.reason_of(record, context.config):
        shown = dict.fromkeys((*record.shown, *shown_by_reason(record)))
        updated = updated._replace(shown=tuple(shown))
    updated = updated._replace(reason_set=True)
    if updated != record:
        context.state.save_drain_record(updated)
    return _report_drain(context, updated, node)


def close_record(
    context: Context,
    record: DrainRecord,
    how: Optional[str],
    in_service: bool = True,
    unrepaired: Sequence[Finding] = (),
) -> None:
    """End the drain. how says in what way the node came back; None if it never was drained."""
    if in_service:  # else the next record replaces it, so that a kill loses no fault between them
        context.state.remove_drain_record()
    context.state.clear_flag(DIAGNOSING)
    context.state.set_flag(WAKE)  # a worker that waits can end
    if how is None:
        return
    if record.phase != "waiting":
        # What grew or flapped before the return is forgiven.
        states = context.state.persistent().transients
        standing = tuple(state for state in states if state.since is not None)
        context.state.update_persistent(returned_at=context.clock.time(), transients=standing)
    if record.phase == "quarantine":
        context.record(context.event("action", "release", f"released from quarantine {how}"))
    first = record.findings[0]
    message = f"{'back in service' if in_service else 'resumed'} {how}, after {first.check}"
    detail: dict[str, Any] = {"out_seconds": max(context.clock.time() - record.opened_at, 0)}
    if unrepaired:
        detail["unrepaired"] = unrepaired[0].action
    event = context.event("action", "resume", message, first.gpu, detail=detail)
    notify = in_service and (record.alert_sent or (record.last_event and record.proven))
    (context.record_and_notify if notify else context.record)(event)


def notify_if_stuck(context: Context) -> None:
    """Tell people that recovery cannot go on, unless they know all that there is to know."""
    with context.state_lock():
        record = context.state.drain_record()
        if record is None or record.last_event in (None, "other-reason") or record.diag_only:
            return
        if record.alert_sent and not record.alert_due:
            return
        name = "needs-person" if record.alert_sent else "stuck"
        reason = rules.reason_of(record, context.config)
        context.record_and_notify(context.event("action", name, reason, record.findings[0].gpu))
        context.state.save_drain_record(record._replace(alert_sent=True, alert_due=False))


def _report_drain(context: Context, record: DrainRecord, node: NodeState) -> DrainRecord:
    """Record a drain once, and once more if it comes to a hold."""
    unproven = {"diagnosing": "diagnose", "waiting": "transient"}
    event_name = unproven.get(record.phase) or record.hold or "drain"
    if event_name == record.last_event or not record.within_limit:
        return record
    needs_person = not rules.is_auto_repairable(record, context.config.recovery)
    # An upgrade would otherwise send a notification from every node.
    expected = node.in_maintenance and not any(fault.critical for fault in record.findings)
    notify = needs_person and not expected
    record = record._replace(
        last_event=event_name,
        needs_person=needs_person,
        alert_sent=record.alert_sent or notify,
        alert_due=record.alert_due and not notify,
    )
    name = "needs-person" if event_name in (OPERATOR, "down") else event_name
    reason = rules.reason_of(record, context.config)
    detail = _affected_jobs(context, record)
    event = context.event("action", name, reason, record.findings[0].gpu, detail=detail)
    (context.record_and_notify if notify else context.record)(event)
    context.state.save_drain_record(record)  # last, so that a kill cannot lose the notification
    return record


def _affected_jobs(context: Context, record: DrainRecord) -> dict[str, list[int]]:
    """Return an event's detail: the GPU jobs that run on the faults."""
    running = (job for job in context.state.jobs(record.boot_id) if job.gpus and not job.stopped)
    jobs = [job.id for job in running if faults_affecting(record.findings, job.gpus)]
    return {"jobs": jobs} if jobs else {}


def _report_under_other_drain(
    context: Context, record: DrainRecord, node: NodeState
) -> DrainRecord:
    """Tell people of a fault that Slurm's reason hides. What an upgrade causes is only recorded."""
    if record.last_event or not record.proven:
        return record
    record = record._replace(last_event="other-reason")
    if context.state.save_drain_record(record):
        reason = words_for(record.findings)
        message = f"{reason} (the node is already drained: {shorten(node.reason, 80)})"
        gpu, detail = record.findings[0].gpu, _affected_jobs(context, record)
        event = context.event("action", "hidden-fault", message, gpu, detail=detail)
        matters = any(
            f.critical if node.in_maintenance else counts_as_strike(f) for f in record.findings
        )
        (context.record_and_notify if matters else context.record)(event)
    return record
