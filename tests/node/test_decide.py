"""The rules of docs/recovery.md that decide() holds, one to a row."""

import pytest

from slurm_gpuhealth.config.schema import Config, Policy
from slurm_gpuhealth.model.clock import DAY, HOUR, MINUTE
from slurm_gpuhealth.model.drain import DrainRecord
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.finding import Finding
from slurm_gpuhealth.model.slurm import NodeState
from slurm_gpuhealth.model.snapshot import Gpu, Host, Snapshot
from slurm_gpuhealth.model.state import JobRecord, PersistentState, Silence
from slurm_gpuhealth.node.decide import Situation, decide, opens_a_drain, strike_events

NOW = 1e9
CONFIG = Config(node="n1")
OBSERVE = CONFIG._replace(policy=Policy("observe"))
ONLY_REMAP = CONFIG._replace(policy=Policy("observe", enforce=("remap-pending",)))
SNAPSHOT = Snapshot(gpus=tuple(Gpu(i, uuid=f"GPU-{i}", bus_id=f"slot{i}") for i in range(4)))
JUST_BOOTED = SNAPSHOT._replace(host=Host(uptime_seconds=60))
JOB = JobRecord(7, NOW, gpus=(0,))


def fault(check, gpu, repair_action, **changes):
    return Finding(check, "fail", gpu, "seen", "repair it", repair_action, **changes)


REMAP = fault("remap-pending", 2, "reset")
LOST = fault("gpu-lost", 1, "reboot", critical=True)
SLOW = fault("pcie-width", 3, "inspect", degraded=True)
DRIVER = fault("driver", None, "reboot", category="system_software")
XID = fault("xid-48", 2, "reset", observable=False)
OTHER_XID = XID._replace(gpu=3)
FABRIC = fault("fabric-state", None, "wait", transient=True)
LINK = fault("nvlink-down", 3, "reset", transient=True)
PORT = fault("rdma-down", None, "wait", transient=True, degraded=True, category="network")
SUSPICION = Finding("diagnosing", "warn", 2, "job 7", "wait", "wait", observable=False)

REASON = "gpuhealth: remap-pending GPU2 seen; repair it"
WAITS = "gpuhealth: fabric-state seen; repair it [waiting for it to clear]"
FREE = NodeState("n1", partitions=("gpu",))
OURS = FREE._replace(drained=True, reason=REASON)
EDITED = OURS._replace(reason=REASON + " - asked Dana")
THEIRS = FREE._replace(drained=True, reason="new fans")


def cluster(drained, age=MINUTE, reason=REASON):
    """Of the 40 nodes in n1's partition, 5 may drain in an hour and 10 be drained at once."""
    out = OURS._replace(reason=reason, reason_time=NOW - age)
    others = [(out if i < drained else FREE)._replace(name=f"o{i}") for i in range(39)]
    return [FREE, *others, *(NodeState(f"c{i}", partitions=("cpu",)) for i in range(20))]


PAST_RATE, PAST_CAP = cluster(5), cluster(10, DAY)
MANY_WAIT = cluster(10, DAY, WAITS)


def unshown(*findings, **changes):
    """A drain that Slurm has not had yet."""
    latched = tuple(each for each in findings if not each.observable and each != SUSPICION)
    return DrainRecord(findings, NOW - HOUR, "boot", 3, latched_faults=latched)._replace(**changes)


def drain(*findings, **changes):
    shown = unshown(*findings, reasons=(REASON,), reason_set=True, shown=(findings[0].key,))
    return shown._replace(**changes)


def under_theirs(*findings, **changes):
    return unshown(*findings, last_event="other-reason", **changes)


def waiting(*findings, **changes):
    return drain(*findings, phase="waiting", **changes)


def faults_before(*days_ago, gpu=2):
    return [
        Event(NOW - days * DAY, "fault", "xid-48", "", gpu_uuid=f"GPU-{gpu}", slot=f"slot{gpu}")
        for days in days_ago
    ]


def given(*findings, **changes):
    """Changes are fields of the situation, or of its persistent state."""
    stored = {name: changes.pop(name) for name in PersistentState._fields & changes.keys()}
    situation = Situation(CONFIG, NOW, findings, SNAPSHOT, "boot", node=FREE)
    return situation._replace(persistent=PersistentState(**stored), **changes)


def rebooted(record, *findings, **changes):
    return given(*findings, record=record._replace(boot_id="earlier"), **changes)


def then(outcome, **fields):
    """Fields are those of the decision, or of its record. `ended` says only whether one did."""
    usual = {"held": [], "limit": None, "observed": [], "ended": False}
    if outcome not in ("drained", "other-reason"):
        usual.update(faults=[], record=None, strikes=[])
    return {"outcome": outcome, **usual, **fields}


def silence(check):
    return (Silence(check, None, NOW + HOUR, "known", since=NOW - HOUR),)


SITE_RULES = {
    "a healthy node stays in service": (given(), then("in-service")),
    "a warning drains nothing": (given(REMAP._replace(severity="warn")), then("in-service")),
    "a fault opens a drain, and is a strike": (
        given(REMAP),
        then(
            "drained",
            faults=[REMAP],
            findings=[REMAP],
            strikes=[REMAP],
            phase="drained",
            level=3,
            opened_at=NOW,
            boot_id="boot",
            gpu_keys={"2": "GPU-2"},
        ),
    ),
    "a fault drains while Slurm is silent": (given(REMAP, node=None), then("drained")),
    "[checks] lowers a fault": (
        given(REMAP, config=CONFIG._replace(checks={"remap-pending": "warn"})),
        then("in-service"),
    ),
    "a silenced fault drains nothing": (
        given(REMAP, silences=silence("remap-pending")),
        then("in-service"),
    ),
    "a silence ends a latched fault": (
        given(record=drain(XID), node=OURS, silences=silence("xid-48")),
        then("drained", faults=[], latched_faults=[]),
    ),
    "observe mode only says what it would do": (
        given(REMAP, config=OBSERVE),
        then("would-drain", observed=[REMAP]),
    ),
    "observe mode leaves a healthy node alone": (given(config=OBSERVE), then("in-service")),
    "only the enforced checks drain": (
        given(REMAP, SLOW, config=ONLY_REMAP),
        then("drained", faults=[REMAP], observed=[SLOW]),
    ),
    "a fault latched in observe mode drains once it is enforced": (
        given(observed_faults=(XID,), observed_boot_id="boot"),
        then("drained", faults=[XID]),
    ),
    "a fault latched in observe mode ends with a reboot": (
        given(observed_faults=(XID,), observed_boot_id="earlier"),
        then("in-service"),
    ),
}

OWNERSHIP_RULES = {
    "a fault that is known is not counted again": (
        given(REMAP, record=drain(REMAP), node=OURS),
        then("drained", faults=[REMAP], record=drain(REMAP), strikes=[]),
    ),
    "a latched fault stands though no check sees it": (
        given(record=drain(XID), node=OURS),
        then("drained", faults=[XID]),
    ),
    "a reboot ends a latched fault, but not the drain": (
        rebooted(drain(XID), node=OURS),
        then("drained", faults=[], boots=1, boot_id="boot", reason_set=True),
    ),
    "a resume forgives the fault that the reason named": (
        given(record=drain(XID)),
        then("in-service", ended=True),
    ),
    "a resume forgives the log lines that repeat it": (
        given(XID, record=drain(XID)),
        then("in-service", ended=True),
    ),
    "a resume forgives no line that came after it": (
        given(XID, record=drain(XID), all_new=True),
        then("drained", ended=True, faults=[XID]),
    ),
    "a resume forgives no line of a later boot": (
        rebooted(drain(XID), XID),
        then("drained", ended=True, faults=[XID]),
    ),
    "a resume does not outweigh --drain": (
        given(XID, record=drain(XID), manual=True),
        then("drained", ended=True, faults=[XID]),
    ),
    "a resume forgives no other fault, which is not counted twice": (
        given(record=drain(XID, OTHER_XID)),
        then("drained", ended=True, findings=[OTHER_XID], strikes=[]),
    ),
    "a resume forgives nothing that the checks still see": (
        given(REMAP, record=drain(REMAP), counted=(REMAP.key,)),
        then("drained", ended=True, faults=[REMAP], strikes=[]),
    ),
    "a fault that cleared before Slurm showed it is over": (
        given(record=unshown(REMAP)),
        then("in-service", ended=True),
    ),
    "a fault has not cleared if the GPUs were not read": (
        given(record=unshown(REMAP), snapshot=Snapshot()),
        then("drained"),
    ),
    "a fault that Slurm has not shown yet stands": (
        given(REMAP, record=unshown(REMAP)),
        then("drained", strikes=[]),
    ),
    "a latched fault that Slurm has not shown yet stands": (
        given(record=unshown(XID)),
        then("drained", faults=[XID]),
    ),
    "a fault under an admin's drain leaves the reason, and is counted": (
        given(REMAP, node=THEIRS),
        then("other-reason", faults=[REMAP], strikes=[REMAP]),
    ),
    "each fault under an admin's drain is notified": (
        given(REMAP, LOST, node=THEIRS, record=under_theirs(REMAP)),
        then("other-reason", last_event=None, strikes=[LOST]),
    ),
    "a reason of ours that an admin edited is theirs": (
        given(REMAP, record=drain(REMAP), node=EDITED),
        then("other-reason"),
    ),
    "each fault under a reason that an admin edited is notified": (
        given(LOST, record=drain(REMAP, last_event="other-reason"), node=EDITED),
        then("other-reason", last_event=None),
    ),
    "an admin's drain of a healthy node is none of ours": (given(node=THEIRS), then("in-service")),
    "a fault under an admin's drain drains the node at the resume": (
        given(REMAP, record=under_theirs(REMAP), cluster=cluster(0)),
        then("drained", strikes=[], within_limit=False, limit_checked=False),
    ),
    "a node that lost its state asks for a person": (
        given(node=OURS),
        then("drained", phase="person", boot_id="boot", opened_at=NOW, rebuilt_from=REASON),
    ),
    "a node that lost its state goes on if the fault is there to see": (
        given(REMAP, node=OURS),
        then("drained", phase="drained", strikes=[]),
    ),
    "a node that Slurm returned after our slow reboot is drained again": (
        rebooted(drain(REMAP, phase="rebooting", limit_checked=True)),
        then("drained", reason_set=False, limit_checked=True, within_limit=True),
    ),
    "ReturnToService=2 is no resume, but the limits count anew": (
        rebooted(drain(REMAP, limit_checked=True), returns_after_boot=True),
        then("drained", reason_set=False, limit_checked=False, within_limit=False),
    ),
    "ReturnToService=2 keeps a lost GPU's place past the limits": (
        rebooted(drain(LOST), returns_after_boot=True),
        then("drained", limit_checked=True, within_limit=True),
    ),
    "without ReturnToService=2, a node in service after a boot was resumed": (
        rebooted(drain(REMAP)),
        then("in-service", ended=True),
    ),
    "a resume before our reboot is an admin's": (
        given(record=drain(REMAP, phase="rebooting")),
        then("in-service", ended=True),
    ),
    "before any repair, a fault stops only the jobs on its GPU": (
        given(REMAP, record=drain(REMAP), node=OURS, starting=JOB),
        then("drained", faults=[REMAP]),
    ),
    "no job starts on a node that is repaired but not validated": (
        given(record=drain(REMAP, attempted_actions=("reset",)), node=OURS, starting=JOB),
        then("drained", faults=[REMAP._replace(node_wide=True)]),
    ),
    "no job starts on a node that is rebooted but not validated": (
        rebooted(drain(REMAP), node=OURS, starting=JOB),
        then("drained", faults=[REMAP._replace(node_wide=True)]),
    ),
}

TRANSIENT_RULES = {
    "a passing state keeps jobs away, with no strike": (
        given(FABRIC),
        then(
            "drained",
            faults=[FABRIC],
            findings=[FABRIC],
            phase="waiting",
            strikes=[],
            boot_id="boot",
            opened_at=NOW,
            within_limit=False,
        ),
    ),
    "the reason names the present state": (
        given(LINK, record=waiting(FABRIC, within_limit=False), node=OURS),
        then("drained", findings=[LINK], within_limit=False, opened_at=NOW - HOUR),
    ),
    "a passing state does not replace a fault": (
        given(FABRIC, record=drain(REMAP), node=OURS),
        then("drained", faults=[FABRIC], findings=[REMAP]),
    ),
    "a fault ends the wait": (
        given(REMAP, record=waiting(FABRIC), node=OURS),
        then("drained", findings=[REMAP], phase="drained", strikes=[REMAP]),
    ),
    "a place among the waiting is none among the faulty": (
        given(REMAP, record=waiting(FABRIC, limit_checked=True), node=OURS),
        then("drained", within_limit=False, limit_checked=False),
    ),
    "waiting nodes have a cap of their own": (
        given(FABRIC, cluster=MANY_WAIT),
        then("breaker", held=[FABRIC]),
    ),
    "the last waiting node under the cap drains": (
        given(FABRIC, cluster=cluster(9, reason=WAITS)),
        then("drained"),
    ),
    "past that cap a job's start drains the node": (
        given(FABRIC, cluster=MANY_WAIT, starting=JOB),
        then("drained", within_limit=True),
    ),
    "past that cap a job on other GPUs starts": (
        given(LINK, cluster=MANY_WAIT, starting=JOB),
        then("breaker", held=[LINK]),
    ),
    "a job's start keeps a waiting node out past the cap": (
        given(FABRIC, record=waiting(FABRIC, within_limit=False), node=OURS, starting=JOB),
        then("drained", within_limit=True),
    ),
    "that cap is not for a node with a fault": (
        given(REMAP, FABRIC, cluster=MANY_WAIT),
        then("drained", faults=[REMAP, FABRIC]),
    ),
    "--drain knows no cap on waiting": (
        given(FABRIC, cluster=MANY_WAIT, manual=True),
        then("drained", within_limit=True),
    ),
    "a lost port meets the hourly limit too, and jobs run on the rest": (
        given(PORT, cluster=cluster(5, reason=WAITS), starting=JOB),
        then("breaker", held=[PORT]),
    ),
    "a lost port drains under the hourly limit": (
        given(PORT, cluster=cluster(4, reason=WAITS)),
        then("drained"),
    ),
    "just after a boot a job waits for a port": (
        given(PORT, cluster=MANY_WAIT, starting=JOB, snapshot=JUST_BOOTED),
        then("drained", faults=[PORT]),
    ),
    "waiting nodes do not keep a faulty one in service": (
        given(REMAP, cluster=MANY_WAIT),
        then("drained"),
    ),
}

BREAKER_RULES = {
    "the fifth degraded node of an hour drains, and counts again": (
        given(SLOW, cluster=cluster(4)),
        then("drained", within_limit=False, limit_checked=False),
    ),
    "the sixth degraded node of an hour stays": (
        given(SLOW, cluster=PAST_RATE),
        then("breaker", held=[SLOW], limit="rate"),
    ),
    "the hourly limit is only for nodes that are only degraded": (
        given(SLOW, REMAP, cluster=PAST_RATE),
        then("drained"),
    ),
    "the tenth node drains": (given(REMAP, cluster=cluster(9, DAY)), then("drained")),
    "the eleventh node stays, however long ago the others drained": (
        given(REMAP, cluster=PAST_CAP),
        then("breaker", held=[REMAP], limit="cap"),
    ),
    "a lost GPU drains past the cap": (
        given(SLOW, LOST, cluster=PAST_CAP),
        then("drained", within_limit=True),
    ),
    "--drain knows no limit": (
        given(SLOW, cluster=PAST_CAP, manual=True),
        then("drained", within_limit=True),
    ),
    "a drained node has its place, also for another fault": (
        given(SLOW, record=drain(REMAP, limit_checked=True), node=OURS, cluster=PAST_CAP),
        then("drained", findings=[REMAP, SLOW], within_limit=True, limit_checked=True),
    ),
    "a node that an admin has drained needs no place": (
        given(REMAP, node=THEIRS, cluster=PAST_CAP),
        then("other-reason"),
    ),
    "a waiting node's fault meets the limits": (
        given(REMAP, record=waiting(FABRIC), node=OURS, cluster=PAST_CAP),
        then("drained", phase="waiting", faults=[], held=[REMAP], limit="cap"),
    ),
    "a fault under an admin's drain meets the limits when that ends": (
        given(REMAP, record=under_theirs(REMAP), cluster=PAST_CAP),
        then("breaker", held=[REMAP], limit="cap", ended=True),
    ),
    "a lost GPU under an admin's drain meets no limit when that ends": (
        given(LOST, record=under_theirs(LOST), cluster=PAST_CAP),
        then("drained", within_limit=True, limit_checked=True),
    ),
    "a quarantine under an admin's drain meets no limit when that ends": (
        given(REMAP, record=under_theirs(REMAP, phase="quarantine"), cluster=PAST_CAP),
        then("drained", phase="quarantine"),
    ),
    "the cap is trusted for five minutes": (
        given(REMAP, cap_held_at=NOW - 299),
        then("breaker", held=[REMAP], limit="cap"),
    ),
    "the hourly limit is trusted for five minutes": (
        given(SLOW, breaker_held_at=NOW - 299),
        then("breaker", held=[SLOW], limit="rate"),
    ),
    "no limit is trusted for longer": (
        given(SLOW, cap_held_at=NOW - 300, breaker_held_at=NOW - 300),
        then("drained"),
    ),
    "no limit is trusted while Slurm is silent": (
        given(REMAP, cap_held_at=NOW, node=None),
        then("drained", within_limit=False),
    ),
    "a trusted hourly limit is only for degraded nodes": (
        given(SLOW, REMAP, breaker_held_at=NOW),
        then("drained"),
    ),
}

REPEAT_RULES = {
    "the second fault in 30 days is like the first": (
        given(REMAP, past=faults_before(2, 31)),
        then("drained", phase="drained", escalated=False),
    ),
    "the third fault in 30 days quarantines": (
        given(SLOW, REMAP, past=faults_before(2, 29)),
        then("drained", phase="quarantine", step="quarantined: 3 faults in 30 days"),
    ),
    "another GPU's faults do not count": (
        given(REMAP, past=faults_before(2, 3, gpu=0)),
        then("drained", phase="drained"),
    ),
    "a fault within 24 hours of a return gets level 4": (
        given(REMAP, probation_since=NOW - 23 * HOUR),
        then("drained", escalated=True, level=4),
    ),
    "probation ends after 24 hours": (
        given(REMAP, probation_since=NOW - 24 * HOUR),
        then("drained", escalated=False, level=3),
    ),
    "a driver in mid-upgrade is not counted": (
        given(DRIVER, probation_since=NOW),
        then("drained", strikes=[], escalated=False),
    ),
    "there is no strike in maintenance": (
        given(REMAP, node=FREE._replace(state="IDLE+MAINTENANCE"), past=faults_before(2, 3)),
        then("drained", strikes=[], phase="drained"),
    ),
    "a GPU gets one strike in one drain": (
        given(REMAP, XID, LOST, record=drain(REMAP), node=OURS),
        then("drained", strikes=[LOST], reset_by_hand=[]),
    ),
    "a caller's own count quarantines": (
        given(REMAP, strikes=4),
        then("drained", step="quarantined: 4 faults in 30 days", strikes=[]),
    ),
    "a reset by hand does not end a fault that came after it": (
        given(XID, OTHER_XID, record=drain(REMAP), node=OURS),
        then("drained", reset_by_hand=[2]),
    ),
}

RULES = {**SITE_RULES, **OWNERSHIP_RULES, **TRANSIENT_RULES, **BREAKER_RULES, **REPEAT_RULES}


@pytest.mark.parametrize("rule", RULES)
def test_the_decision(rule):
    situation, expected = RULES[rule]
    decision = decide(situation)
    fields = {**(decision.record._asdict() if decision.record else {}), **decision._asdict()}
    fields["ended"] = decision.ended is not None
    lists = {name: list(value) for name, value in fields.items() if type(value) is tuple}
    assert {name: lists.get(name, fields[name]) for name in expected} == expected


OPENING_RULES = {
    "a fault after a resume meets the limits anew": (FREE, True),
    "a fault under our drain does not": (OURS, False),
}


@pytest.mark.parametrize("rule", OPENING_RULES)
def test_when_the_clusters_drains_must_be_read(rule):
    node, expected = OPENING_RULES[rule]
    assert opens_a_drain(drain(REMAP), node) is expected


HISTORY_RULES = {
    "a GPU's first fault stands for all, with its UUID and slot": (
        [REMAP, XID],
        {"name": "remap-pending", "gpu": 2, "gpu_uuid": "GPU-2", "slot": "slot2"},
    ),
    "a node-wide fault has neither": (
        [REMAP._replace(gpu=None)],
        {"name": "remap-pending"},
    ),
}


@pytest.mark.parametrize("rule", HISTORY_RULES)
def test_the_history_of_strikes(rule):
    strikes, fields = HISTORY_RULES[rule]
    event = Event(NOW, "fault", message="seen", detail={"category": "gpu_hardware"}, **fields)
    assert strike_events(strikes, given()) == [event]
