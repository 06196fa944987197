"""Do what every hook does: add the kernel log and the counters, and reconcile the drain.

A healthy node passes through with a few small files read and written, and none of the imports
that stand inside the functions.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Optional

from slurm_gpuhealth.checks.best_state import applicable, improved, is_complete
from slurm_gpuhealth.checks.overrides import enforced
from slurm_gpuhealth.checks.registry import CheckInput
from slurm_gpuhealth.model.finding import (
    CheckReport,
    Finding,
    FindingKey,
    HealthReport,
    faults_first,
)
from slurm_gpuhealth.model.kernel import KernelEvent
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.model.state import CounterSample, JobRecord
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.counters import counters_of, growth_since, loads_of, next_sample
from slurm_gpuhealth.node.kernel_log import read_kernel_log
from slurm_gpuhealth.util import log

Trigger = Literal["prolog", "epilog", "periodic", "recovery"]


class Evaluation(NamedTuple):
    health: HealthReport  # with the findings of the kernel log and the rates
    faults: Sequence[Finding] = ()  # that keep jobs away, or would in observe mode
    summary: str = ""  # what became of the node, for the log; "" if nothing
    slurm_answered: bool = True
    events: Sequence[KernelEvent] = ()  # new since the last evaluation
    suspects: Sequence[Finding] = ()  # of the rates, asking for a diagnostic


def evaluate_node(
    context: Context,
    health: HealthReport,
    node: CheckInput,
    trigger: Trigger,
    starting: Optional[JobRecord] = None,
    all_new: bool = False,
) -> Evaluation:
    """Evaluate the node under the state lock. Without it, as on a read-only disk, still drain."""
    state, snapshot = context.state, health.snapshot
    lock = context.state_lock()
    with lock as locked:
        log.lap("lock")
        health = judge_transients(context, health)
        batch = read_kernel_log(context, snapshot)
        findings = list(health.report.findings)
        if batch.events:
            from slurm_gpuhealth.node.kernel_events import findings_in, record_kernel_events

            findings[:0] = findings_in(batch.events, context.overrides(), snapshot)
            if locked or lock.error:
                record_kernel_events(context, batch.events, snapshot, batch.old)
        log.lap("kernel log")
        suspects: Sequence[Finding] = ()
        if locked:
            _record_changes(context, health.report, snapshot, "seen")
            _remember_best_state(context, node)
            grew = _sample_counters(context, snapshot, trigger) or any(batch.events)
            # A drained node would be judged by the very counts that a repair is to end.
            due = trigger == "periodic" or (trigger == "epilog" and grew)
            if due and not state.has_drain_record():
                of_rates, suspects = _check_rates(context, node)
                findings += of_rates
        log.lap("counters")
        health = health._replace(report=health.report._replace(findings=faults_first(findings)))
        result = Evaluation(health, events=() if batch.old else batch.events, suspects=suspects)
        kept = True
        if health.report.faults or state.has_drain_record() or _observe_mode_has_ended(context):
            from slurm_gpuhealth.node.drain import reconcile_drain

            state.save_health(health)
            drain = reconcile_drain(
                context, health.report.faults, snapshot, all_new=all_new, starting=starting
            )
            result = result._replace(
                faults=drain.faults, summary=drain.summary, slurm_answered=drain.slurm_answered
            )
            kept = drain.kept
            log.lap("drain")
        elif context.dirty or trigger == "periodic":
            state.save_health(health)
        # Unless the fault of a line is in Slurm or on disk, the next check must read it again.
        if batch.cursor and kept and (locked or lock.error):
            state.save_cursor(batch.cursor)
        if starting:  # under the lock, so that the job gets every later event and no earlier one
            state.save_job(starting)
    return result


def judge_transients(context: Context, health: HealthReport) -> HealthReport:
    """Store how long transient states have lasted, and make faults of those past a limit.

    The caller holds the state lock.
    """
    before = context.state.persistent().transients
    if not before and not any(fault.transient for fault in health.report.faults):
        return health
    from slurm_gpuhealth.node.transient import track, with_lasting_as_faults

    now = context.clock.time()
    states = track(before, health, now)
    if states != before:
        context.state.update_persistent(transients=states)
    return with_lasting_as_faults(health, states, context.config.transient, now)


def _observe_mode_has_ended(context: Context) -> bool:
    """Return whether a fault that observe mode has latched is now of an enforced check."""
    config, state = context.config, context.state
    return not config.observing and bool(
        enforced(config.policy, state.persistent().observed_faults)
    )


def _remember_best_state(context: Context, node: CheckInput) -> None:
    snapshot, name = node.snapshot, context.config.node
    if not snapshot.gpus or not is_complete(snapshot):
        return
    if improved(node.best, snapshot, name) != node.best:
        # Read again under the lock: an admin may just have accepted a change.
        best = applicable(context.state.best_state(), snapshot, name)
        context.state.save_best_state(improved(best, snapshot, name))


def _sample_counters(context: Context, snapshot: Snapshot, trigger: Trigger) -> bool:
    """Store the counters' totals and their growth. Return whether any grew."""
    now = context.clock.time()
    before = context.state.sample() or CounterSample(now)
    growth = growth_since(before, counters_of(snapshot), now)
    loads = loads_of(snapshot, now) if trigger == "periodic" else ()
    # Unless the new totals are stored, the same growth would be counted at every check.
    if not context.state.save_sample(next_sample(before, snapshot, now)):
        return False
    context.record(growth=growth, loads=loads, routine=True)
    return bool(growth)


def _check_rates(context: Context, node: CheckInput) -> tuple[Sequence[Finding], Sequence[Finding]]:
    from slurm_gpuhealth.node.trends import check_trends
    from slurm_gpuhealth.state.history import HistoryError

    try:
        report = check_trends(context, node)
    except HistoryError as error:
        log.error(f"error rates not checked: {error}")
        return (), ()
    _record_changes(context, CheckReport(report.findings), node.snapshot, "seen_rates")
    return report


def _record_changes(
    context: Context, report: CheckReport, snapshot: Snapshot, field: Literal["seen", "seen_rates"]
) -> None:
    """Put a finding in the history when it appears and when it clears, not at every check."""
    persistent = context.state.persistent()
    before = getattr(persistent, field)
    now = {finding.key._replace(severity=finding.severity): finding for finding in report.findings}
    not_run = [key for key in before if _was_not_read(key, report, snapshot)]
    keys = tuple(dict.fromkeys((*now, *not_run)))
    changes: dict[str, tuple[FindingKey, ...]] = {field: keys}
    if field == "seen":
        present = {key._replace(severity="") for key in keys}
        changes["counted"] = tuple(key for key in persistent.counted if key in present)
    if set(keys) == set(before) or not context.state.update_persistent(**changes):
        return
    cleared = [key for key in before if key not in keys]
    context.record(
        *(context.event("cleared", key.check, "cleared", key.gpu, snapshot) for key in cleared),
        *(
            context.event(
                "finding",
                new.check,
                new.message,
                new.gpu,
                snapshot,
                detail={"severity": key.severity},
            )
            for key, new in now.items()
            if key not in before
        ),
    )


def _was_not_read(key: FindingKey, report: CheckReport, snapshot: Snapshot) -> bool:
    """Return whether a finding may still stand, though the report lacks it."""
    lost = any(gpu.lost and gpu.index == key.gpu for gpu in snapshot.gpus)
    hidden = key.gpu is not None and (lost or not snapshot.shows_gpus)
    return hidden or snapshot.partial or report.not_checked.get(key.check) == ()
