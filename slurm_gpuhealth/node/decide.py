"""Decide whether findings drain the node. This is the only place that does, and it is pure."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Optional

from slurm_gpuhealth.checks.overrides import (
    Overrides,
    active_silences,
    apply_overrides,
    enforced,
    enforces,
)
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.clock import HOUR, MINUTE, within
from slurm_gpuhealth.model.drain import DrainRecord
from slurm_gpuhealth.model.event import Event, with_gpu_identity
from slurm_gpuhealth.model.finding import Finding
from slurm_gpuhealth.model.slurm import NodeState
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.model.state import JobRecord, PersistentState
from slurm_gpuhealth.node import drain_rules as rules
from slurm_gpuhealth.node.jobs import faults_affecting
from slurm_gpuhealth.node.limits import breaker_room, cap_room, only_ports
from slurm_gpuhealth.node.ownership import bare_reason, owner_of, predates_resume
from slurm_gpuhealth.node.strikes import count_faults, counts_as_strike, is_repeat_offender

Outcome = Literal[
    "in-service",  # no fault, and no drain of ours
    "would-drain",  # observe mode: no fault is of a check that the site enforces
    "breaker",  # faulty, but too many nodes have drained
    "drained",
    "other-reason",  # faulty, and already drained by someone else, whose reason stands
]
Limit = Literal["rate", "cap"]
_TRUST_SECONDS = 5 * MINUTE  # so that a held node does not ask about all nodes at every job


class Situation(NamedTuple):
    """All that the decision depends on."""

    config: Config
    now: float
    findings: Sequence[Finding]
    snapshot: Snapshot = Snapshot()
    boot_id: str = ""
    record: Optional[DrainRecord] = None
    node: Optional[NodeState] = None  # None: Slurm did not answer
    persistent: PersistentState = PersistentState()
    past: Sequence[Event] = ()  # the faults and actions of recovery.repeat_days
    cluster: Sequence[NodeState] = ()  # read only where the breaker may apply
    returns_after_boot: bool = False  # ReturnToService=2; read only where it matters
    starting: Optional[JobRecord] = None  # the job whose prolog asks
    manual: bool = False  # an admin asked, with --drain
    all_new: bool = False  # no fault can date from before an admin's resume
    strikes: int = 0  # where the caller has counted the fault itself, how many it makes


class Decision(NamedTuple):
    outcome: Outcome
    faults: Sequence[Finding] = ()  # that keep jobs away; those that are latched too
    record: Optional[DrainRecord] = None  # to store, and to show in Slurm
    ended: Optional[DrainRecord] = None  # a drain that turned out to be over
    strikes: Sequence[Finding] = ()  # faults that count toward a quarantine
    held: Sequence[Finding] = ()  # faults that the breaker lets pass
    limit: Optional[Limit] = None  # and by which limit
    observed: Sequence[Finding] = ()  # faults of checks that the site does not enforce


def decide(situation: Situation) -> Decision:
    # 1. The site's severities, silences and enforced checks, whichever way the findings came.
    config = situation.config
    silences = active_silences(situation.persistent.silences, situation.now)
    overrides = Overrides(config.checks, silences)
    findings = (*situation.findings, *_left_by_observe_mode(situation))
    faults = [
        f for f in apply_overrides(findings, overrides, situation.snapshot) if f.severity == "fail"
    ]
    observed = [fault for fault in faults if not enforces(config.policy, fault.check)]
    decision = Decision("in-service")
    if not config.observing:
        decision = _enforce(enforced(config.policy, faults), overrides, situation)
    only_observed = observed and decision.outcome == "in-service"
    outcome = "would-drain" if only_observed else decision.outcome
    return decision._replace(outcome=outcome, observed=observed)


def _enforce(faults: list[Finding], overrides: Overrides, situation: Situation) -> Decision:
    config, node, record = situation.config, situation.node, situation.record
    # 2. What has become of our earlier drain. A resume forgives only what the reason showed.
    ended = None
    carried: Sequence[Finding] = ()
    same_boot = record is not None and record.boot_id == situation.boot_id
    record = record and _brought_up_to_date(record, overrides, situation)
    if record and node and _is_over(record, node, faults, situation.snapshot):
        ended, record = record, None
        carried = [fault for fault in ended.latched_faults if fault.key not in ended.shown]
        if same_boot and not situation.all_new and not situation.manual:
            faults = [fault for fault in faults if not predates_resume(fault, ended)]
        faults += carried
    if record is None and node and node.drained and owner_of(node, None) == "ours":
        reason, boot_id = bare_reason(node), situation.boot_id
        record = rules.record_from_reason(reason, boot_id, config, situation.now, bool(faults))

    # 3. The breaker: one of our checks may be wrong on every node at once.
    lasting = [fault for fault in faults if not fault.transient]
    passing = [fault for fault in faults if fault.transient]
    limit = _limit_on(lasting, situation) if opens_a_drain(record, node) else None
    held, lasting = (lasting, []) if limit else ([], lasting)
    if record and node and _was_out_for_another_reason(record, node):
        exempt = situation.manual or any(fault.critical for fault in lasting)
        record = record._replace(limit_checked=exempt, within_limit=exempt)
        ended, record = (record, None) if limit else (None, record)
    blocks_job = situation.starting and faults_affecting(passing, situation.starting.gpus)
    if only_ports(passing) and not situation.snapshot.host.just_booted:
        blocks_job = None  # past the breaker, a job runs on the ports that are left
    only_waits = passing and not lasting and record is None
    if only_waits and not blocks_job and _waiting_is_capped(passing, situation):
        held, passing = [*held, *passing], []
    if record is None and not lasting and not passing:
        return Decision("breaker" if held else "in-service", ended=ended, held=held, limit=limit)

    # 4. A transient state only keeps jobs away. A fault opens a drain, or adds to it.
    if record and record.proven:
        record = _past_resets_by_hand(record, lasting, situation)
    fresh = rules.new_faults(record, lasting)
    strikes: Sequence[Finding] = ()
    if fresh:
        record, strikes = _with_fresh(record, fresh, carried, situation)
    elif record is None:
        record = rules.with_transients(None, passing, situation.boot_id, situation.now)
        record = record._replace(within_limit=bool(blocks_job) or situation.manual)
    elif record.phase == "waiting" and passing:
        record = rules.with_transients(record, passing, situation.boot_id, situation.now)
        record = record._replace(within_limit=record.within_limit or bool(blocks_job))
    theirs = node is not None and owner_of(node, record) == "theirs"
    faults = [*lasting, *passing, *(f for f in record.latched_faults if f not in lasting)]
    unvalidated = record.shown and (record.attempted_actions or record.boots)
    if situation.starting and unvalidated and not theirs:
        faults.append(record.findings[0]._replace(node_wide=True))
    outcome: Outcome = "other-reason" if theirs else "drained"
    return Decision(outcome, faults, record, ended, strikes, held, limit)


def opens_a_drain(record: Optional[DrainRecord], node: Optional[NodeState]) -> bool:
    """Return whether a fault would take out a node that is in service, or soon would be."""
    if node is None:
        return False
    owner = owner_of(node, record)
    if record is None or record.phase == "waiting":
        return owner != "theirs"
    return owner == "resumed" or _was_out_for_another_reason(record, node)


def recent_limit(faults: Sequence[Finding], situation: Situation) -> Optional[Limit]:
    """Return the limit that kept this node in service just now, if it holds for these faults."""
    persistent, now = situation.persistent, situation.now
    if within(persistent.cap_held_at, now, _TRUST_SECONDS):
        return "cap"
    degraded = all(fault.degraded for fault in faults)
    return "rate" if degraded and within(persistent.breaker_held_at, now, _TRUST_SECONDS) else None


def with_strikes(
    record: DrainRecord, faults: Sequence[Finding], situation: Situation
) -> tuple[DrainRecord, Sequence[Finding]]:
    """Weigh new faults with earlier ones. Return the record, and the faults that count."""
    config, persistent = situation.config, situation.persistent
    # A fault that has stood ever since it was counted, through any resumes, is still that one.
    strikes = [f for f in faults if counts_as_strike(f) and f.key not in persistent.counted]
    if not strikes or (situation.node and situation.node.in_maintenance):
        return record, ()
    events = strike_events(strikes, situation)
    most = max(count_faults(event, situation.past, config.recovery) for event in events)
    probation = config.recovery.probation_hours * HOUR
    if is_repeat_offender(most, config.recovery):
        record = rules.quarantined(record, most, config)
    elif within(persistent.probation_since, situation.now, probation):
        record = rules.escalated(record, config)
    return record, strikes


def strike_events(strikes: Sequence[Finding], situation: Situation) -> list[Event]:
    """Return the history's entries for these faults: one for each GPU."""
    firsts = {fault.gpu: fault for fault in reversed(strikes)}
    events = (
        Event(
            situation.now, "fault", f.check, f.message, gpu=f.gpu, detail={"category": f.category}
        )
        for f in firsts.values()
    )
    return [with_gpu_identity(event, situation.snapshot) for event in events]


def _left_by_observe_mode(situation: Situation) -> Sequence[Finding]:
    persistent = situation.persistent
    return enforced(situation.config.policy, persistent.observed_in(situation.boot_id))


def _brought_up_to_date(
    record: DrainRecord, overrides: Overrides, situation: Situation
) -> DrainRecord:
    """Take in a boot, new silences, and a drain that Slurm dropped and must be given again."""
    if situation.node and _slurm_dropped_the_drain(record, situation.node, situation):
        record = record._replace(reason_set=False)
        if record.phase != "rebooting":
            # An admin may have resumed it before the boot, and another node taken its place.
            critical = any(finding.critical for finding in record.findings)
            record = record._replace(limit_checked=critical, within_limit=critical)
    record = rules.after_boot(record, situation.boot_id)
    return record._replace(
        latched_faults=rules.still_latched(record, overrides, situation.snapshot)
    )


def _slurm_dropped_the_drain(record: DrainRecord, node: NodeState, situation: Situation) -> bool:
    """Return whether Slurm, not an admin, returned the node: it does after a slow reboot."""
    booted = record.boot_id != situation.boot_id and record.proven
    by_slurm = record.phase == "rebooting" or situation.returns_after_boot
    return booted and by_slurm and owner_of(node, record) == "resumed"


def _is_over(
    record: DrainRecord, node: NodeState, faults: Sequence[Finding], snapshot: Snapshot
) -> bool:
    """Return whether an admin resumed the node, or the fault cleared before Slurm showed it."""
    owner = owner_of(node, record)
    lasting = any(not fault.transient for fault in faults)
    cleared = not lasting and not record.latched_faults and snapshot.shows_gpus
    never_shown = owner == "free" and not record.shown and not record.diag_only
    return owner == "resumed" or (never_shown and cleared)


def _was_out_for_another_reason(record: DrainRecord, node: NodeState) -> bool:
    """Return whether someone else's drain has ended, so that ours must pass the breaker."""
    binding = record.latched_faults or record.hold or not record.proven
    return not binding and record.last_event == "other-reason" and owner_of(node, record) == "free"


def _limit_on(faults: Sequence[Finding], situation: Situation) -> Optional[Limit]:
    """Return the limit that keeps a node with these faults in service, if one does."""
    if not faults or situation.manual or any(fault.critical for fault in faults):
        return None
    config, cluster = situation.config, situation.cluster
    if not cluster:
        return recent_limit(faults, situation)
    if cap_room(cluster, config.node, config.breaker) <= 0:
        return "cap"
    full = breaker_room(cluster, config.node, config.breaker, situation.now) <= 0
    return "rate" if full and all(fault.degraded for fault in faults) else None


def _waiting_is_capped(passing: Sequence[Finding], situation: Situation) -> bool:
    """Past the cap, a node in a transient state stays in service until a job comes to it."""
    config, cluster = situation.config, situation.cluster
    if situation.manual or not cluster:
        return False
    cap = cap_room(cluster, config.node, config.breaker, waiting=True)
    rate = breaker_room(cluster, config.node, config.breaker, situation.now, waiting=True)
    return cap <= 0 or (rate <= 0 and only_ports(passing))


def _past_resets_by_hand(
    record: DrainRecord, faults: Sequence[Finding], situation: Situation
) -> DrainRecord:
    """Note the GPUs whose manual reset came before these logged faults, and so cannot end them."""
    present = {finding.key for finding in situation.findings}
    cleared = {f.gpu for f in record.findings if f.observable and f.key not in present}
    logged = {f.gpu for f in faults if rules.latches(f) and f.gpu is not None and f.gpu in cleared}
    return record._replace(reset_by_hand=tuple(sorted({*record.reset_by_hand, *logged})))


def _with_fresh(
    before: Optional[DrainRecord],
    fresh: Sequence[Finding],
    carried: Sequence[Finding],
    situation: Situation,
) -> tuple[DrainRecord, Sequence[Finding]]:
    """Add faults to the drain, and count them. Those carried over were counted before."""
    config = situation.config
    proven = before if before and before.proven else None
    record = rules.with_faults(before, fresh, situation.snapshot, config, situation.now)
    exempt = situation.manual or any(fault.critical for fault in fresh)
    record = record._replace(
        boot_id=situation.boot_id,
        # The worker counts again, since nodes that drain in the same second all see room.
        within_limit=exempt or bool(proven and proven.within_limit),
        limit_checked=bool(proven and proven.limit_checked),
    )
    if situation.node and owner_of(situation.node, record) == "theirs":
        record = record._replace(last_event=None)  # so that people hear of this fault too
    if situation.strikes:
        return rules.quarantined(record, situation.strikes, config), ()
    known_gpus = {finding.gpu for finding in (*(proven.findings if proven else ()), *carried)}
    return with_strikes(
        record, [fault for fault in fresh if fault.gpu not in known_gpus], situation
    )
