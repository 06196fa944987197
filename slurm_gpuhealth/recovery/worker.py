"""The recovery worker: take a drained node through its plan, one stored step at a time."""

from collections.abc import Callable
from contextlib import suppress
from typing import Optional

from slurm_gpuhealth.collectors.sysfs import read_boot_id, read_device_access
from slurm_gpuhealth.diag.dcgm import has_dcgm
from slurm_gpuhealth.diag.quick import retested
from slurm_gpuhealth.export.bundle import keep_bundle
from slurm_gpuhealth.model.clock import HOUR, MINUTE, within
from slurm_gpuhealth.model.drain import DrainRecord, StoredPlan
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import HealthReport
from slurm_gpuhealth.model.runs import FABRIC_CHECKS
from slurm_gpuhealth.model.slurm import NodeState, SlurmError
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.node.busy import gpu_busy
from slurm_gpuhealth.node.collect import collect_and_check
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.drain_record import (
    CannotStore,
    DrainSuperseded,
    current_record,
    notify_if_stuck,
    set_reason,
    update_record,
)
from slurm_gpuhealth.node.drain_rules import after_boot, allowed_repairs, needing_person
from slurm_gpuhealth.node.evaluate import evaluate_node
from slurm_gpuhealth.node.ownership import owner_of
from slurm_gpuhealth.node.stopped_jobs import release_stopped, stopped_job_is_ending
from slurm_gpuhealth.recovery import actions
from slurm_gpuhealth.recovery.plan import (
    ESCALATE,
    MONITOR,
    REPAIR,
    Facts,
    Step,
    after_check,
    faults_to_repair,
    next_step,
    preview_plan,
    words_of,
)
from slurm_gpuhealth.recovery.resume import abandon_diagnostic, check_limit, resume
from slurm_gpuhealth.recovery.validate import can_validate, validate_node
from slurm_gpuhealth.state import documents
from slurm_gpuhealth.state.files import PLAN, WAKE
from slurm_gpuhealth.util import log
from slurm_gpuhealth.util.child import Stopped

ShowProgress = Callable[[str], None]

_FIRST_POLL_SECONDS, _SOON_POLL_SECONDS, _LAST_POLL_SECONDS = 0.5, 5, MINUTE
_SILENT_SLURM_SECONDS = 10 * MINUTE  # after which the next hook starts a new worker
_LONG_WAIT_SECONDS = 6 * HOUR  # after which people are told, whatever the wait is for
_WAIT = Step("wait", "wait for Slurm to answer")


def work(context: Context, report: ShowProgress = log.info) -> bool:
    """Recover until nothing more can be done now. Return False if a worker is already running."""
    while not context.config.observing:
        with context.state.lock("worker", 0.5) as held:
            if not held:
                return False
            actions.undo_leftovers(context)
            try:
                run_plan(context, report)
            finally:
                context.flush()
        if not context.state.has(WAKE):
            break
    return True


def run_plan(context: Context, report: ShowProgress) -> None:
    pause, answered, reported = _FIRST_POLL_SECONDS, context.clock.monotonic(), ""

    def announce(step: Step) -> None:
        nonlocal reported
        if step.why != reported and step.kind not in (MONITOR, "hold"):
            report(f"recovery: {step.why}")
        reported = step.why

    while True:
        context.state.clear_flag(WAKE)
        try:
            step = _take_step(context, announce)
            answered = context.clock.monotonic()
        except DrainSuperseded:
            step = _WAIT  # the next turn sees what became of the drain
        except CannotStore as error:
            log.error(f"recovery stops: {error}")
            abandon_diagnostic(context)
            return
        except SlurmError as error:
            if context.clock.monotonic() - answered > _SILENT_SLURM_SECONDS:
                log.error(f"recovery stops: {error}")
                notify_if_stuck(context)
                return
            step = _WAIT
        context.flush()
        if step is None:
            return
        waiting = step.kind == "wait" and not _woken(context, pause)
        longest = _SOON_POLL_SECONDS if step.soon else _LAST_POLL_SECONDS
        pause = min(pause * 1.3, longest) if waiting else _FIRST_POLL_SECONDS


def facts_of(
    context: Context, record: DrainRecord, node: NodeState, health: Optional[HealthReport]
) -> Facts:
    config = context.config
    snapshot = health.snapshot if health else Snapshot()
    faults = faults_to_repair(record, health.report.faults, config.policy) if health else []
    waiting = record.phase == "waiting"
    if waiting:  # other jobs may run on
        busy = stopped_job_is_ending(context, record.boot_id)
    else:
        busy = node.busy or bool(context.slurm.jobs_on(config.node))
    return Facts(
        now=context.clock.time(),
        node=node,
        idle=not busy,
        faults=(*faults, *gpu_busy(context, in_worker=True)) if waiting else faults,
        readable=snapshot.driver.state == "ok" and not snapshot.host.confined,
        can_diagnose=can_validate(config, snapshot, record),
        allowed=allowed_repairs(config.recovery).union(record.approved_actions),
        has_dcgm=has_dcgm(config, snapshot),
    )


def _take_step(context: Context, announce: Callable[[Step], None]) -> Optional[Step]:
    """Take one step and return it, or None when the worker has no more to do."""
    record, node = _our_drain(context)
    if not release_stopped(context):
        return _WAIT
    if record is None or node is None:
        return None
    if not all(read_device_access(context.config.paths.sysfs).values()):
        return None  # started inside a job; the periodic check starts one that sees all GPUs
    if not record.limit_checked:
        check_limit(context, record)
        return Step("evidence", "")
    overdue = not within(record.opened_at, context.clock.time(), _LONG_WAIT_SECONDS)
    if overdue and not node.in_maintenance:
        notify_if_stuck(context)
    step = _plan(context, record, node, None)
    if step.kind == "wait":
        announce(step)
        return step
    health, checked = collect_and_check(context)
    if any(finding.check in FABRIC_CHECKS for finding in record.findings):
        try:
            health = retested(context, health, record.findings)
        except Stopped:
            return _WAIT
    update_record(context, record, lambda record: after_check(record, health.report))
    health = evaluate_node(context, health, checked, "recovery").health
    record = current_record(context, record)
    if not record.limit_checked:  # a transient state has just become a fault
        return Step("evidence", "")
    # Read again, since an admin may have begun to work during the health check.
    node = context.slurm.node(context.config.node)
    if owner_of(node, record) != "ours":
        return _WAIT
    step = _plan(context, record, node, health)
    announce(step)
    _advise(context, record, step)
    return step if _act(context, record, step, health) else None


def _our_drain(context: Context) -> tuple[Optional[DrainRecord], Optional[NodeState]]:
    """Return the drain record and the node, if the drain is ours to work on."""
    with context.state_lock():
        record = context.state.drain_record()
        if record is None:
            return None, None
        node = context.slurm.node(context.config.node)
        owner = owner_of(node, record)
        if owner != "resumed" and (owner != "free" or record.last_event != "other-reason"):
            record = _with_completing_since(context, set_reason(context, record, node), node)
            return (None, None) if owner == "theirs" else (record, node)
    # The node is in service again, and only a health check can tell whether it should be.
    evaluate_node(context, *collect_and_check(context), "recovery")
    record = context.state.drain_record()
    if record and record.reason_set:
        raise DrainSuperseded("the node is drained again")
    return None, None


def _with_completing_since(context: Context, record: DrainRecord, node: NodeState) -> DrainRecord:
    since = (record.completing_since or context.clock.time()) if node.only_completing else None
    if since != record.completing_since:
        record = record._replace(completing_since=since)
        context.state.save_drain_record(record)
    return record


def _plan(
    context: Context, record: DrainRecord, node: NodeState, health: Optional[HealthReport]
) -> Step:
    """Return the next step. Without a health check, only "wait" can be trusted."""
    record = after_boot(record, read_boot_id(context.config.paths.proc) or "")
    facts = facts_of(context, record, node, health)
    step = next_step(record, facts, context.config.recovery)
    if context.config.paths.fleet and (health or step.kind == "wait"):
        last = health or context.state.last_health()
        _store_plan(context, record, facts if health else facts_of(context, record, node, last))
    return step


def _store_plan(context: Context, record: DrainRecord, facts: Facts) -> None:
    steps = preview_plan(record, facts, context.config.recovery)
    plan, path = StoredPlan(record.opened_at, tuple(map(words_of, steps))), context.state.path(PLAN)
    if documents.load(path, StoredPlan) != plan:
        with suppress(OSError):  # it is only shown
            documents.save(path, plan)
            context.dirty = True


def _advise(context: Context, known: DrainRecord, step: Step) -> None:
    """Put the step's advice in the reason, and note whether people should hear of it."""

    def advised(record: DrainRecord) -> DrainRecord:
        if record.findings != known.findings:
            raise DrainSuperseded("another fault has come")
        if step.kind == ESCALATE:
            record = needing_person(record, step.why)
        kept = "" if record.advice and not record.hold else record.step  # it went with the advice
        words = (step.bracket or kept, step.advice, step.command)
        changed = words != (record.step, record.advice, record.command)
        return record._replace(
            step=words[0],
            advice=step.advice,
            command=step.command,
            needs_person=step.needs_person or step.kind == ESCALATE,
            alert_due=record.alert_due or (changed and step.needs_person and bool(step.advice)),
        )

    if step.kind not in ("hold", "evidence", "wait") and advised(known) != known:
        update_record(context, known, advised)


def _act(context: Context, record: DrainRecord, step: Step, health: HealthReport) -> bool:
    """Take the step, and return whether to go on."""
    goes_on = step.kind not in (MONITOR, "hold")
    if step.kind == "evidence":
        _keep_evidence(context, record, health)
    elif step.kind == REPAIR:
        goes_on = actions.repair(context, record, step, health.snapshot)
    elif step.kind == "diagnose":
        goes_on = validate_node(context, record, health)
    elif step.kind == "resume":
        resume(context, record, step.result)
    if step.needs_person:
        notify_if_stuck(context)
    return goes_on


def _woken(context: Context, seconds: float) -> bool:
    deadline = context.clock.monotonic() + seconds
    while context.clock.monotonic() < deadline:
        if context.state.has(WAKE):
            return True
        context.clock.sleep(0.2)
    return False


def _keep_evidence(context: Context, record: DrainRecord, health: HealthReport) -> None:
    """Write a bundle before a repair wipes the evidence. A full disk stops no repair."""
    try:
        path = keep_bundle(context, health)
    except (GpuHealthError, OSError) as error:
        log.error(f"no evidence could be kept: {error}")
        path = ""
    update_record(context, record, lambda record: record._replace(evidence=path))
    if path:
        context.record(context.event("action", "evidence", f"kept in {path}"))
