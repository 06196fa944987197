from itertools import count, product
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_gpuhealth.config.schema import Config, Policy
from slurm_gpuhealth.demo.node import simulated_node
from slurm_gpuhealth.model.clock import HOUR, MINUTE
from slurm_gpuhealth.model.drain import DrainRecord
from slurm_gpuhealth.model.finding import CheckReport, Finding
from slurm_gpuhealth.model.slurm import NodeState
from slurm_gpuhealth.node import drain_rules
from slurm_gpuhealth.node.drain_rules import after_boot
from slurm_gpuhealth.recovery.plan import (
    Facts,
    after_check,
    after_reset,
    faults_to_repair,
    next_step,
    preview_plan,
    words_of,
)

CONFIG = Config(node="n1")
ALL = {"power-cap", "reset", "reboot"}


def fault(repair_action="reset", observable=True, gpu=2):
    return Finding(
        f"needs-{repair_action}",
        "fail",
        gpu,
        "seen",
        "repair it",
        repair_action,
        observable=observable,
    )


def record_of(*faults):
    return drain_rules.with_faults(None, faults, simulated_node(), CONFIG, 0)


def facts_of(record, **changes):
    observable = [each for each in record.findings if each.observable]
    return Facts(0, NodeState("n1"), True, observable, True, True, ALL)._replace(**changes)


def plan(record, **changes):
    steps = preview_plan(record, facts_of(record, **changes), CONFIG.recovery)
    return [step.repair_action if step.kind == "cure" else step.kind for step in steps]


def test_the_least_drastic_repair_comes_after_the_evidence():
    for repair_action in ALL:
        assert plan(record_of(fault(repair_action)), idle=False) == [
            "wait",
            "evidence",
            repair_action,
            "diagnose",
            "resume",
        ]
    assert plan(record_of(fault(), fault("reboot", gpu=3)))[1] == "reboot"
    assert plan(record_of(fault("replace"))) == ["evidence", "diagnose", "hold"]


def test_a_repair_that_is_off_is_waited_for():
    assert plan(record_of(fault()), allowed=()) == [
        "evidence",
        "watch",
        "diagnose",
        "resume",
    ]


def test_a_fault_on_probation_skips_the_reset_and_gets_the_longest_diagnostic():
    record = drain_rules.escalated(record_of(fault()), CONFIG)
    assert (plan(record)[1], plan(record, allowed={"reset"})[1], record.level) == (
        "reboot",
        "reset",
        4,
    )


def test_without_proof_a_node_stays_out():
    assert plan(record_of(fault()), can_diagnose=False)[-1] == "watch"


def test_a_reset_ends_only_that_gpus_latched_faults_and_a_boot_ends_all():
    record = record_of(
        fault(observable=False), fault(observable=False, gpu=3), fault("reboot", False)
    )
    assert [(each.gpu, each.repair_action) for each in after_reset(record, [2]).latched_faults] == [
        (3, "reset"),
        (2, "reboot"),
    ]
    assert after_boot(record, "another").latched_faults == ()


def test_a_reason_whose_state_is_lost_reads_the_same():
    for record in (
        drain_rules.quarantined(record_of(fault()), 3, CONFIG),
        record_of(fault("replace", gpu=None)),
    ):
        reason = drain_rules.reason_of(record, CONFIG)
        again = drain_rules.record_from_reason(reason, "", CONFIG, 0, faulty=True)
        assert (drain_rules.reason_of(again, CONFIG), again.hold) == (reason, record.hold)


faults = st.builds(
    fault,
    st.sampled_from(["wait", "inspect", "replace", *sorted(ALL)]),
    st.booleans(),
    st.none() | st.integers(0, 3),
)


@settings(max_examples=300)
@given(st.lists(faults, min_size=1, max_size=3), st.sets(st.sampled_from(sorted(ALL))), st.data())
def test_whatever_happens_recovery_ends_and_keeps_its_promises(found, allowed, data):
    record = record_of(*found)
    facts = facts_of(record, allowed=allowed)
    for _ in range(20):
        facts = facts._replace(idle=data.draw(st.booleans()))
        assert facts.idle or next_step(record, facts, CONFIG.recovery).kind == "wait"
        facts = facts._replace(idle=True)
        step = next_step(record, facts, CONFIG.recovery)
        if step.kind == "evidence":
            record = record._replace(evidence="kept")
        elif step.kind == "cure":
            assert (
                step.repair_action in allowed
                and step.repair_action not in record.attempted_actions
                and record.evidence
                and not record.hold
            )
            record = drain_rules.undiagnosed(record)._replace(
                attempted_actions=(*record.attempted_actions, step.repair_action),
                reset_for=tuple(f.gpu for f in found),
            )
            if data.draw(st.booleans()):
                record, facts = record._replace(latched_faults=()), facts._replace(faults=())
        elif step.kind == "diagnose":
            result = data.draw(st.sampled_from(["pass", "inconclusive"]))
            faulty = bool(facts.faults or record.latched_faults or record.hold)
            record = record._replace(
                diagnoses=record.diagnoses + 1, diagnosed=result, diagnosed_while_faulty=faulty
            )
        else:
            break
    assert step.kind in ("resume", "watch", "person", "hold")
    if step.kind == "resume":
        assert (
            not (facts.faults or record.latched_faults or record.hold)
            and record.diagnosed == "pass"
        )


def test_a_reset_that_was_cut_short_is_repeated_but_not_for_ever_nor_after_a_crash():
    record = record_of(fault())._replace(
        evidence="", attempted_actions=("reset",), reset_for=(2,), phase="resetting", boot_id="a"
    )
    assert plan(record)[0] == "reset"
    assert plan(record._replace(phase="drained"))[0] == "reboot"
    assert plan(record._replace(attempted_actions=("reset",) * 3))[0] == "reboot"
    assert plan(after_boot(record, "b"))[0] == "reboot"


# The rules of docs/recovery.md, one to a row.

NOW = 1e9
NODE = NodeState("n1")
REBOOTING = NODE._replace(rebooting=True)
IN_MAINTENANCE = NODE._replace(state="IDLE+MAINTENANCE")


def named(check, gpu, repair_action, **changes):
    return Finding(check, "fail", gpu, "seen", "repair it", repair_action, **changes)


REMAP = named("remap-pending", 2, "reset")
LOST = named("gpu-lost", 1, "reboot", critical=True)
XID = named("xid-48", 2, "reset", observable=False)
HOT = named("gpu-hot", 3, "power-cap", degraded=True, category="power_thermal")
WORN = named("remap-failed", 2, "replace")
DRIVER = named("driver", None, "reboot", category="system_software")
HUNG_DRIVER = DRIVER._replace(unresponsive=True)
SCRIPT = named("script-mounts", None, "wait", category="system_software", degraded=True)
ADAPTER = named("rdma-fatal", None, "reboot", category="network", observable=False)
GUARD = named("thermal-hold", None, "wait", category="power_thermal")
FABRIC = named("fabric-state", None, "wait", transient=True)


def drain(*findings, **changes):
    """A drain whose evidence is kept."""
    latched = tuple(each for each in findings if not each.observable)
    return DrainRecord(findings, NOW, level=3, evidence="", latched_faults=latched)._replace(
        **changes
    )


def seeing(*faults, **changes):
    return Facts(NOW, NODE, True, faults, True, True, ALL)._replace(**changes)


def then(kind, **fields):
    return {"kind": kind, "needs_person": False, "soon": False, **fields}


def repair(repair_action, *gpus):
    return then("cure", repair_action=repair_action, gpus=gpus)


def rebooting(seconds_ago, **changes):
    asked = drain(LOST, phase="rebooting", attempted_actions=("reboot",))
    return asked._replace(reboot_asked_at=NOW - seconds_ago, **changes)


def rebooted(finding, boots=1):
    return drain(finding, attempted_actions=("reboot",), reset_for=(finding.gpu,), boots=boots)


def diagnosing(**changes):
    return drain(REMAP, phase="diagnosing", level=2, **changes)


WAITING = drain(FABRIC, phase="waiting")
WAS_RESET = drain(REMAP, attempted_actions=("reset",), reset_for=(2,))
RMA = drain(WORN, phase="rma", step="RMA")
WAIT, HOLD = then("wait"), then("hold", needs_person=True)
ASK = then("watch", needs_person=True)

STEP_RULES = {
    "nothing is done under a job": (drain(REMAP, evidence=None), seeing(REMAP, idle=False), WAIT),
    "nothing is done before an admin's reboot": (drain(REMAP), seeing(node=REBOOTING), WAIT),
    "nothing is done in maintenance": (
        drain(REMAP),
        seeing(REMAP, node=IN_MAINTENANCE),
        then("watch"),
    ),
    "a job may be COMPLETING for 30 minutes": (
        drain(REMAP, completing_since=NOW - 30 * MINUTE + 1),
        seeing(idle=False),
        WAIT,
    ),
    "a job that cannot be killed asks for a power cycle": (
        drain(REMAP, completing_since=NOW - 30 * MINUTE),
        seeing(idle=False),
        {**ASK, "advice": "a job cannot be killed, so power-cycle the node"},
    ),
    "the evidence comes first": (drain(REMAP, evidence=None), seeing(REMAP), then("evidence")),
    "heat gets a power cap, though an idle GPU is cool": (
        drain(HOT, REMAP),
        seeing(REMAP),
        repair("power-cap", 3),
    ),
    "one power cap is enough": (
        drain(HOT, attempted_actions=("power-cap",)),
        seeing(),
        then("diagnose"),
    ),
    "only the GPUs at fault are reset": (
        drain(REMAP._replace(gpu=3), XID),
        seeing(REMAP._replace(gpu=3)),
        repair("reset", 2, 3),
    ),
    "a fault of no one GPU resets all": (
        drain(XID._replace(gpu=None), XID),
        seeing(),
        repair("reset"),
    ),
    "a repair must be enough for every fault": (drain(XID, LOST), seeing(LOST), repair("reboot")),
    "each GPU gets one reset": (WAS_RESET, seeing(REMAP), repair("reboot")),
    "another GPU gets its own reset": (
        WAS_RESET,
        seeing(REMAP, REMAP._replace(gpu=3)),
        repair("reset", 3),
    ),
    "a reset whose worker died is begun a third time": (
        WAS_RESET._replace(phase="resetting", attempted_actions=("reset",) * 2),
        seeing(REMAP),
        repair("reset", 2),
    ),
    "a reset is not begun a fourth time": (
        WAS_RESET._replace(phase="resetting", attempted_actions=("reset",) * 3),
        seeing(REMAP),
        repair("reboot"),
    ),
    "a fault on probation gets a reboot for a reset": (
        drain(XID, escalated=True),
        seeing(),
        repair("reboot"),
    ),
    "a fault on probation gets a reset if reboots are off": (
        drain(XID, escalated=True),
        seeing(allowed={"reset"}),
        repair("reset", 2),
    ),
    "a repair that is off is left to a person": (drain(HOT, XID), seeing(allowed=()), ASK),
    "after a reset the advice is a reboot": (
        WAS_RESET,
        seeing(REMAP, allowed={"reset"}),
        {
            **ASK,
            "repair_action": "reboot",
            "advice": "reboot the node",
            "bracket": "a reset did not fix it: scontrol reboot n1",
        },
    ),
    "after a reboot the advice is to reseat": (
        rebooted(REMAP),
        seeing(REMAP),
        then("person", advice="reseat the GPU"),
    ),
    "after a second boot the advice is to replace": (
        rebooted(LOST, 2),
        seeing(LOST),
        then("person", advice="replace the GPU (RMA)"),
    ),
    "an admin's reboot moves the advice on too": (
        drain(LOST, boots=1),
        seeing(LOST, allowed=()),
        then("person", advice="reseat the GPU"),
    ),
    "a change that may be intended says so first": (
        rebooted(LOST),
        seeing(LOST._replace(maybe_intended=True)),
        then("person", advice="run gpuhealth rebaseline if intended, else reseat the GPU"),
    ),
    "a missing driver is no fault of a GPU": (
        rebooted(DRIVER),
        seeing(DRIVER),
        then("person", advice="install the driver again, and read dmesg"),
    ),
    "a hung driver may be": (
        rebooted(HUNG_DRIVER),
        seeing(HUNG_DRIVER),
        then("person", advice="reseat the GPU"),
    ),
    "an adapter's fault is no fault of a GPU": (
        rebooted(ADAPTER),
        seeing(),
        then("person", advice="power-cycle the node, or replace the adapter"),
    ),
    "the node gets one reboot, and a later fault keeps its own advice": (
        rebooted(LOST, 0),
        seeing(LOST),
        then("person", advice=""),
    ),
    "a reboot may take 60 minutes": (rebooting(HOUR - 1), seeing(node=REBOOTING), WAIT),
    "a reboot that takes longer asks for a power cycle": (
        rebooting(HOUR),
        seeing(node=REBOOTING),
        then("person", advice="power-cycle the node"),
    ),
    "Slurm has a minute to show the reboot": (rebooting(59), seeing(LOST), WAIT),
    "a reboot that an admin cancelled is not repeated": (
        rebooting(60),
        seeing(LOST),
        then("person"),
    ),
    "a request that Slurm missed is made a third time": (
        rebooting(60, reboot_unconfirmed=True, attempted_actions=("reboot",) * 2),
        seeing(LOST),
        repair("reboot"),
    ),
    "a request is not made a fourth time": (
        rebooting(60, reboot_unconfirmed=True, attempted_actions=("reboot",) * 3),
        seeing(LOST),
        then("person"),
    ),
    "a node that waits for a person stays": (drain(REMAP, phase="person"), seeing(REMAP), HOLD),
    "a DOWN node stays": (drain(REMAP, phase="down"), seeing(FABRIC), HOLD),
    "an RMA gets no repair, and one diagnostic": (
        RMA,
        seeing(WORN, REMAP),
        then("diagnose", why="run DCGM level 3, for evidence"),
    ),
    "an RMA gets no second diagnostic": (RMA._replace(diagnosed="fail"), seeing(), HOLD),
    "an RMA's diagnostic is begun three times at most": (RMA._replace(diagnoses=3), seeing(), HOLD),
    "an RMA needs no DCGM": (RMA, seeing(can_diagnose=False), HOLD),
    "an RMA gets no diagnostic of GPUs that cannot be read": (RMA, seeing(readable=False), HOLD),
    "a repaired GPU gets dcgm.hardware_drain": (
        WAS_RESET,
        seeing(),
        then("diagnose", why="run DCGM level 3"),
    ),
    "without DCGM the active tests validate": (
        WAS_RESET,
        seeing(has_dcgm=False),
        then("diagnose", why="run the active tests"),
    ),
    "a missing driver gets level 1": (
        drain(DRIVER),
        seeing(),
        then("diagnose", why="run DCGM level 1"),
    ),
    "a hung driver gets the full level": (
        drain(HUNG_DRIVER),
        seeing(),
        then("diagnose", why="run DCGM level 3"),
    ),
    "a pass returns the node": (
        drain(REMAP, diagnosed="pass"),
        seeing(),
        then("resume", result="the checks and DCGM level 3 pass"),
    ),
    "a pass before the repair proves nothing, and uses up no try": (
        drain(REMAP, diagnosed="pass", diagnosed_while_faulty=True, diagnoses=3),
        seeing(),
        then("diagnose"),
    ),
    "an inconclusive diagnostic is run again": (
        drain(REMAP, diagnosed="inconclusive", diagnoses=2),
        seeing(),
        then("diagnose"),
    ),
    "three inconclusive diagnostics ask for a person": (
        drain(REMAP, diagnosed="inconclusive", diagnoses=3),
        seeing(),
        then("person", advice="find out why", command="gpuhealth diag --level 3"),
    ),
    "with no diagnostic a person must resume": (
        drain(REMAP),
        seeing(can_diagnose=False),
        {
            **ASK,
            "advice": "resume it",
            "command": "gpuhealth resume n1",
            "bracket": "checks pass, but no DCGM can prove it: gpuhealth resume",
        },
    ),
    "not known is not fine": (drain(REMAP, diagnosed="pass"), seeing(readable=False), ASK),
    "Slurm resumes no node whose registration is invalid": (
        drain(REMAP, diagnosed="pass"),
        seeing(node=NODE._replace(state="IDLE+DRAIN+INVALID_REG")),
        {
            **ASK,
            "advice": "it is repaired, but slurmd must register again",
            "command": "systemctl restart slurmd",
        },
    ),
    "only the network test returns a node that failed it": (
        drain(named("network-slow", None, "inspect", category="network")),
        seeing(),
        ASK,
    ),
    **{
        f"{finding.check} gets no diagnostic, and returns under its jobs": (
            drain(finding, evidence=None, latched_faults=()),
            seeing(idle=False),
            then("resume", result="the checks pass"),
        )
        for finding in (
            SCRIPT,
            ADAPTER,
            GUARD,
            named("host-memory", None, "inspect", category="host_hardware"),
            named("cuda-not-ready", None, "wait", category="system_software"),
        )
    },
    "an adapter's reboot waits for the jobs": (drain(ADAPTER), seeing(idle=False), WAIT),
    "the guard's hold ends by itself": (drain(GUARD), seeing(GUARD), then("watch")),
    "a script's fault needs a person": (drain(GUARD, SCRIPT), seeing(GUARD, SCRIPT), ASK),
    "a passing state is waited for": (drain(REMAP), seeing(REMAP, FABRIC), then("wait", soon=True)),
    "when it has passed the node returns with no diagnostic": (
        WAITING,
        seeing(),
        then("resume", result="the wait is over"),
    ),
    "a waiting node returns with a fault that the breaker lets pass": (
        WAITING,
        seeing(DRIVER, readable=False),
        then("resume", result="the breaker is on"),
    ),
    "a waiting node does not return unread": (WAITING, seeing(readable=False), ASK),
    "a waiting node outwaits the job that it stopped": (
        WAITING,
        seeing(idle=False),
        then("wait", soon=True),
    ),
    "a waiting node outwaits a reboot": (WAITING, seeing(node=REBOOTING), WAIT),
    "a suspect gets its diagnostic": (
        diagnosing(diagnoses=2),
        seeing(),
        then("diagnose", why="run DCGM level 2"),
    ),
    "a suspect that passes returns": (
        diagnosing(diagnosed="pass"),
        seeing(),
        then("resume", result="DCGM level 2 found no fault"),
    ),
    "a suspect returns if nothing is proven": (
        diagnosing(diagnosed="inconclusive"),
        seeing(),
        then("resume", result="DCGM level 2 was inconclusive"),
    ),
    "a suspect returns without DCGM": (diagnosing(), seeing(can_diagnose=False), then("resume")),
    "a suspect returns after three tries": (diagnosing(diagnoses=3), seeing(), then("resume")),
    "a suspect returns in maintenance": (diagnosing(), seeing(node=IN_MAINTENANCE), then("resume")),
    "a suspect waits for its jobs": (
        diagnosing(opened_at=NOW - 6 * HOUR + 1),
        seeing(idle=False),
        WAIT,
    ),
    "a suspect waits for a reboot": (diagnosing(), seeing(node=REBOOTING), WAIT),
    "a suspect that is not idle in 6 hours returns": (
        diagnosing(opened_at=NOW - 6 * HOUR),
        seeing(idle=False),
        then("resume"),
    ),
}


@pytest.mark.parametrize("rule", STEP_RULES)
def test_the_next_step(rule):
    record, facts, expected = STEP_RULES[rule]
    step = next_step(record, facts, CONFIG.recovery)
    assert {name: getattr(step, name) for name in expected} == expected
    assert step.why == record.step if step.kind == "hold" else step.why
    assert bool(step.result) == (step.kind == "resume")


PREVIEW_RULES = {
    "the five steps": (
        drain(XID, evidence=None),
        seeing(idle=False),
        "wait evidence reset diagnose resume",
    ),
    "a cap and then a reboot": (drain(HOT, LOST), seeing(LOST), "power-cap reboot diagnose resume"),
    "a person's repair": (drain(REMAP), seeing(REMAP, allowed=()), "watch diagnose resume"),
    "a person's repair of a latched fault": (
        drain(XID),
        seeing(allowed=()),
        "watch diagnose resume",
    ),
    "a passing state first": (drain(REMAP), seeing(FABRIC, REMAP), "wait reset diagnose resume"),
    "maintenance first": (drain(XID), seeing(node=IN_MAINTENANCE), "watch reset diagnose resume"),
    "a reboot under way": (rebooting(1), seeing(node=REBOOTING), "wait diagnose resume"),
    "a reboot under way ends the faults": (
        rebooting(1, latched_faults=(XID,)),
        seeing(LOST, node=REBOOTING),
        "wait diagnose resume",
    ),
    "a reboot that Slurm missed": (
        rebooting(HOUR, reboot_unconfirmed=True),
        seeing(LOST),
        "reboot diagnose resume",
    ),
    "a cap ends heat, and no other latched fault": (
        drain(HOT._replace(observable=False), XID),
        seeing(),
        "power-cap reset diagnose resume",
    ),
    "a cap is enough for heat": (drain(HOT), seeing(HOT), "power-cap diagnose resume"),
    "a reset ends heat too": (
        drain(HOT, XID),
        seeing(HOT, allowed={"reset"}),
        "reset diagnose resume",
    ),
    "a reset ends no script's fault": (
        drain(XID, SCRIPT),
        seeing(SCRIPT),
        "reset watch diagnose resume",
    ),
    "a diagnostic before the repair proves nothing": (
        drain(REMAP, diagnosed="pass", diagnosed_while_faulty=True),
        seeing(),
        "diagnose resume",
    ),
    "a waiting node with a job, and a fault that the breaker lets pass": (
        WAITING,
        seeing(REMAP, idle=False),
        "wait resume",
    ),
    "an RMA under a job": (RMA, seeing(WORN, idle=False), "wait diagnose hold"),
    "an RMA under a job that cannot be killed": (
        RMA._replace(completing_since=NOW - HOUR),
        seeing(WORN, idle=False),
        "watch diagnose hold",
    ),
    "an RMA": (RMA, seeing(WORN), "diagnose hold"),
    "no proof": (drain(REMAP), seeing(can_diagnose=False), "watch"),
}


def previewed(record, facts):
    """A plan that never ends fails, and does not hang."""
    turns = count()

    def counted(*arguments):
        assert next(turns) < 10, (record, facts)
        return next_step(*arguments)

    with patch("slurm_gpuhealth.recovery.plan.next_step", counted):
        return preview_plan(record, facts, CONFIG.recovery)


@pytest.mark.parametrize("rule", PREVIEW_RULES)
def test_the_plan_that_recover_shows(rule):
    record, facts, expected = PREVIEW_RULES[rule]
    steps = previewed(record, facts)
    assert list(map(words_of, steps)) == list(zip(expected.split(), (s.why for s in steps)))
    assert len(steps) == len(expected.split())


def test_every_plan_ends():
    records, all_facts, _ = zip(*STEP_RULES.values(), *PREVIEW_RULES.values())
    distinct = ({repr(value): value for value in each}.values() for each in (records, all_facts))
    for record, facts in product(*distinct):
        assert previewed(record, facts)[-1].kind in ("resume", "watch", "person", "hold")


def report(*findings, **changes):
    return CheckReport(findings, **changes)


BY_HAND = drain(REMAP, XID)
CHECK_RULES = {
    "the GPU's state shows a reset by hand": (
        drain(REMAP, XID, XID._replace(repair_action="power-cap")),
        report(),
        {"latched_faults": (), "reset_by_hand": (2,)},
    ),
    "a reset by hand ends no other GPU's fault, nor one that needs a reboot": (
        drain(REMAP, XID._replace(gpu=3), XID._replace(repair_action="reboot")),
        report(),
        {"latched_faults": (XID._replace(gpu=3), XID._replace(repair_action="reboot"))},
    ),
    **{
        f"no reset is shown {when}": (record, seen, {"latched_faults": (XID,)})
        for when, record, seen in (
            ("while the state stands", BY_HAND, report(REMAP)),
            ("by a GPU that is lost", BY_HAND, report(LOST._replace(gpu=2))),
            ("without a driver", BY_HAND, report(DRIVER)),
            ("by a check that did not run", BY_HAND, report(not_checked={"remap-pending": (2,)})),
            ("a second time", BY_HAND._replace(reset_by_hand=(2,)), report()),
            ("by a state that can clear without one", drain(HOT._replace(gpu=2), XID), report()),
        )
    },
    "the reason leads with a fault that still stands": (
        drain(HOT, LOST, XID),
        report(LOST),
        {"findings": (LOST, XID, HOT)},
    ),
    "a hold keeps its reason": (
        drain(WORN, LOST, phase="rma"),
        report(LOST),
        {"findings": (WORN, LOST)},
    ),
}


@pytest.mark.parametrize("rule", CHECK_RULES)
def test_what_a_check_changes(rule):
    record, seen, expected = CHECK_RULES[rule]
    record = after_check(record, seen)
    assert {name: getattr(record, name) for name in expected} == expected


ENFORCED_RULES = {
    "an enforced check's fault is repaired": (XID._replace(gpu=0), True),
    "another check's fault is not": (REMAP, False),
    "nor is another GPU that is lost": (LOST, False),
    "the drained GPU, now lost, shows that the repair failed": (LOST._replace(gpu=2), True),
    "so does a driver that hides the GPUs": (DRIVER, True),
}


@pytest.mark.parametrize("rule", ENFORCED_RULES)
def test_what_is_repaired_while_only_some_checks_are_enforced(rule):
    seen, repaired = ENFORCED_RULES[rule]
    policy = Policy("observe", enforce=("xid-48",))
    assert faults_to_repair(drain(XID), [seen], policy) == [seen] * repaired
