"""Choose the next recovery step from the drain record and the facts of the moment. It is pure."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, Optional

from slurm_gpuhealth.checks.external import CUDA_NOT_READY, GUARD_CHECKS, NETWORK_CHECKS
from slurm_gpuhealth.checks.overrides import enforces
from slurm_gpuhealth.config.schema import Policy, Recovery
from slurm_gpuhealth.model.clock import HOUR, MINUTE, within
from slurm_gpuhealth.model.drain import OPERATOR, DrainRecord
from slurm_gpuhealth.model.finding import (
    IF_INTENDED,
    REPAIR_ADVICE,
    CheckReport,
    Finding,
    RepairAction,
)
from slurm_gpuhealth.model.report import PlanStep
from slurm_gpuhealth.model.slurm import NodeState
from slurm_gpuhealth.node.drain_rules import undiagnosed

# `gpuhealth recover --json` shows these values.
Kind = Literal["wait", "evidence", "cure", "diagnose", "resume", "watch", "person", "hold"]
REPAIR: Kind = "cure"
MONITOR: Kind = "watch"  # until someone or something ends the fault; "wait" is for jobs or a boot
ESCALATE: Kind = "person"

MAX_DIAGNOSES = 3
_MAX_DIAGNOSING_SECONDS = 6 * HOUR
_MAX_BEGUN = 3  # of a reset that was cut short, or a reboot that Slurm missed
_REBOOT_REQUEST_SECONDS = MINUTE  # for Slurm to show the request, and to forget it afterwards
_ENDED_ONLY_BY_A_RESET = ("remap-pending", "retire-pending", "ecc-uncorrectable", "needs-reset")
_ENDS: dict[Optional[RepairAction], tuple[RepairAction, ...]] = {
    "power-cap": ("power-cap",),
    "reset": ("power-cap", "reset"),
}
_HIDE_GPUS = ("driver", "not-read", "gpu-missing")


class Facts(NamedTuple):
    now: float
    node: NodeState
    idle: bool  # Slurm shows no running, suspended or completing job
    faults: Sequence[Finding]  # what the checks see now
    readable: bool  # the checks could read the GPUs, so that no faults means none
    can_diagnose: bool
    allowed: Collection[RepairAction]
    has_dcgm: bool = True  # else the active tests are the diagnostic


class Step(NamedTuple):
    kind: Kind
    why: str
    repair_action: Optional[RepairAction] = None
    gpus: tuple[int, ...] = ()  # that the repair is for; none means all
    result: str = ""  # why a node may resume
    needs_person: bool = False
    soon: bool = False  # the wait may end at any moment, and jobs are kept away meanwhile
    # For the reason: its brackets, and its advice in place of the finding's own.
    bracket: str = ""
    advice: str = ""
    command: str = ""


def next_step(record: DrainRecord, facts: Facts, recovery: Recovery) -> Step:
    node = facts.node
    if record.phase == "rebooting" and not _reboot_was_missed(record, node):
        return _during_reboot(record, facts, recovery)
    if record.phase in (OPERATOR, "down"):
        return Step("hold", record.step, needs_person=True)
    passing = [fault for fault in facts.faults if fault.transient]
    if passing:
        return Step("wait", f"wait for {passing[0].check} to clear", soon=True)
    if record.phase == "waiting":
        return _after_transient(facts)
    if record.diag_only:
        return _while_diagnosing(record, facts)
    if node.in_maintenance:
        return Step(MONITOR, "wait for the end of the maintenance reservation")
    of_gpus = any(map(_points_at_gpus, record.findings))  # else there is nothing to repair or test
    to_reboot = any(fault.repair_action == "reboot" for fault in record.latched_faults)
    if (not facts.idle and (of_gpus or to_reboot or record.hold)) or node.rebooting:
        return _until_idle(record, facts, recovery)
    level = validation_level(record)
    if record.evidence is None and of_gpus:
        return Step("evidence", "keep the evidence")
    standing = [*facts.faults, *record.latched_faults]
    if record.hold:
        return _on_hold(record, facts, level)
    return (
        (facts.idle and _next_repair(record, standing, facts.allowed))
        or (standing and _while_faulty(record, standing, node.name))
        or _validation(record, facts, level)
    )


def faults_to_repair(
    record: DrainRecord, faults: Sequence[Finding], policy: Policy
) -> list[Finding]:
    """Leave out the faults of checks that are not enforced, unless they show that a repair failed.

    A GPU that was drained for Xid 79 may be missing or lost after the reboot.
    """
    gpus = {finding.gpu for finding in record.findings}
    return [
        fault
        for fault in faults
        if enforces(policy, fault.check)
        or fault.check in _HIDE_GPUS
        or (fault.critical and fault.gpu in gpus)
    ]


def preview_plan(record: DrainRecord, facts: Facts, recovery: Recovery) -> list[Step]:
    """Return the steps to come, if each of them succeeds."""
    steps: list[Step] = []
    while True:
        step = next_step(record, facts, recovery)
        steps.append(step)
        faulty = bool(facts.faults or record.latched_faults)
        if step.soon and any(fault.transient for fault in facts.faults):
            facts = facts._replace(faults=[fault for fault in facts.faults if not fault.transient])
        elif step.kind == "wait" or (step.kind == MONITOR and facts.node.in_maintenance):
            if record.phase == "rebooting":
                record, facts = _as_if_repaired(record, facts, None)
            facts = facts._replace(idle=True, node=NodeState(facts.node.name))
        elif step.kind == "evidence":
            record = record._replace(evidence="")
        elif step.kind == "diagnose":
            record = undiagnosed(record)._replace(diagnosed="pass")
        elif step.kind == REPAIR or (step.kind == MONITOR and faulty):
            record, facts = _as_if_repaired(record, facts, step.repair_action)
        else:
            return steps


def words_of(step: Step) -> PlanStep:
    return PlanStep(step.repair_action or "" if step.kind == REPAIR else step.kind, step.why)


def validation_level(record: DrainRecord) -> int:
    """Return the DCGM level that fits the faults: none for a mount, the quickest for a driver."""
    of_gpus = [finding for finding in record.findings if _points_at_gpus(finding)]
    if record.diag_only or any(f.category != "system_software" or f.unresponsive for f in of_gpus):
        return record.level
    return min(record.level, 1) if of_gpus else 0


def after_reset(record: DrainRecord, gpus: Collection[int]) -> DrainRecord:
    def repaired(fault: Finding) -> bool:
        return fault.repair_action in _ENDS["reset"] and (not gpus or fault.gpu in gpus)

    return record._replace(
        latched_faults=tuple(fault for fault in record.latched_faults if not repaired(fault))
    )


def after_check(record: DrainRecord, report: CheckReport) -> DrainRecord:
    """Take in what an admin has done by hand, and lead with a fault that still stands."""
    seen = {finding.key for finding in report.findings}
    unsure = {finding.gpu for finding in report.findings if finding.check == "gpu-lost"}
    reset = {
        finding.gpu
        for finding in record.findings
        if finding.check in _ENDED_ONLY_BY_A_RESET
        and finding.key not in seen
        and finding.gpu is not None
        and finding.gpu
        not in (*report.not_checked.get(finding.check, ()), *unsure, *record.reset_by_hand)
    }
    if reset and not any(key.check in _HIDE_GPUS for key in seen):
        record = after_reset(record, reset)._replace(reset_by_hand=(*record.reset_by_hand, *reset))
    standing = {fault.key for fault in (*report.faults, *record.latched_faults)}
    findings = sorted(record.findings, key=lambda finding: finding.key not in standing)
    return record if record.hold else record._replace(findings=tuple(findings))


def _as_if_repaired(
    record: DrainRecord, facts: Facts, repair: Optional[RepairAction]
) -> tuple[DrainRecord, Facts]:
    """Take out the faults that a repair can end. A reboot or a person can end any."""

    def left(faults: Sequence[Finding]) -> tuple[Finding, ...]:
        ends = _ENDS.get(repair)
        return tuple(fault for fault in faults if ends and fault.repair_action not in ends)

    record = undiagnosed(record)._replace(
        phase="drained" if record.phase == "rebooting" else record.phase,
        attempted_actions=(*record.attempted_actions, *filter(None, [repair])),
        latched_faults=left(record.latched_faults),
    )
    return record, facts._replace(faults=left(facts.faults), idle=True)


def _points_at_gpus(finding: Finding) -> bool:
    of_host = finding.category == "system_software" and finding.degraded  # a site's script, NUMA
    of_host |= finding.check == CUDA_NOT_READY.name
    of_host |= finding.category in ("network", "host_hardware")
    return not (of_host or finding.check in GUARD_CHECKS)


def _after_transient(facts: Facts) -> Step:
    if facts.node.rebooting:
        return Step("wait", "wait for the reboot")
    if not facts.idle:
        return Step("wait", "wait for the stopped job to end", soon=True)
    # A fault that has left the record in this phase is one that the breaker lets pass.
    if not facts.readable and not facts.faults:
        return Step(MONITOR, "wait until the GPUs can be read", needs_person=True)
    return _resume("the breaker is on" if facts.faults else "the wait is over")


def _while_diagnosing(record: DrainRecord, facts: Facts) -> Step:
    """Return the next step of a diagnostic. Whatever does not prove a fault resumes the node."""
    if record.diagnosed:
        result = "found no fault" if record.diagnosed == "pass" else "was inconclusive"
        return _resume(f"DCGM level {record.level} {result}")
    if not facts.can_diagnose or record.diagnoses >= MAX_DIAGNOSES or facts.node.in_maintenance:
        return _resume("the diagnostic could not be run")
    if not within(record.opened_at, facts.now, _MAX_DIAGNOSING_SECONDS):
        return _resume("it was not idle in time for a diagnostic")
    if not facts.idle or facts.node.rebooting:
        return Step("wait", "wait until the node is idle")
    return Step("diagnose", f"run DCGM level {record.level}")


def _reboot_was_missed(record: DrainRecord, node: NodeState) -> bool:
    """Return whether to ask again, since Slurm never answered our request and shows none."""
    unheard = record.reboot_unconfirmed and not node.rebooting and not node.down
    return unheard and record.attempted_actions.count("reboot") < _MAX_BEGUN


def _during_reboot(record: DrainRecord, facts: Facts, recovery: Recovery) -> Step:
    timeout = recovery.reboot_minutes * MINUTE if facts.node.rebooting else _REBOOT_REQUEST_SECONDS
    if within(record.reboot_asked_at, facts.now, timeout):
        return Step("wait", "wait for the reboot")
    return Step(ESCALATE, "the reboot did not happen", advice="power-cycle the node")


def _until_idle(record: DrainRecord, facts: Facts, recovery: Recovery) -> Step:
    """Wait for the jobs. One that cannot be killed would hold up Slurm's reboot too."""
    since, limit = record.completing_since, recovery.completing_minutes * MINUTE
    if since is None or facts.idle or within(since, facts.now, limit):
        return Step("wait", "wait until the node is idle")
    advice = "a job cannot be killed, so power-cycle the node"
    return Step(MONITOR, advice, needs_person=True, advice=advice)


def _on_hold(record: DrainRecord, facts: Facts, level: int) -> Step:
    """Run one diagnostic for the vendor, and then wait for an admin."""
    wanted = level and not record.diagnosed and record.diagnoses < MAX_DIAGNOSES
    if wanted and facts.can_diagnose and facts.readable:
        return Step("diagnose", f"run {_test(level, facts)}, for evidence")
    return Step("hold", record.step, needs_person=True)


def _next_repair(
    record: DrainRecord, standing: Sequence[Finding], allowed: Collection[RepairAction]
) -> Optional[Step]:
    """Return the least drastic repair that is allowed, untried, and enough for every fault."""
    attempted = record.attempted_actions
    # Heat goes away on an idle node, and comes back with the next job.
    hot = [fault for fault in record.findings if fault.repair_action == "power-cap"]
    if hot and "power-cap" in allowed and "power-cap" not in attempted:
        return Step(REPAIR, "cap the power", "power-cap", _gpus(hot))
    repairable = [fault for fault in standing if fault.repair_action in ("reset", "reboot")]
    if not repairable:
        return None
    may_reboot = "reboot" in allowed and ("reboot" not in attempted or record.phase == "rebooting")
    # Its worker died. A reset that took the whole node down has left this phase with the boot.
    cut_short = record.phase == "resetting" and attempted.count("reset") < _MAX_BEGUN
    untried = [fault for fault in repairable if cut_short or fault.gpu not in record.reset_for]
    reset_will_do = all(fault.repair_action == "reset" for fault in repairable)
    if untried and reset_will_do and "reset" in allowed and not (record.escalated and may_reboot):
        return Step(REPAIR, "reset the GPU", "reset", _gpus(untried))
    return Step(REPAIR, "reboot the node", "reboot") if may_reboot else None


def _while_faulty(record: DrainRecord, standing: Sequence[Finding], node: str) -> Step:
    """Wait for a person. The advice moves on as steps fail: reboot, then reseat, then replace."""
    first = next((fault for fault in standing if fault.repair_action in ("reset", "reboot")), None)
    accept = IF_INTENDED if first and first.maybe_intended else ""
    if first and (record.boots or "reboot" in record.attempted_actions):
        advice = "reseat the GPU" if record.boots < 2 else REPAIR_ADVICE["replace"]
        if first.category == "system_software" and not first.unresponsive:
            advice = "install the driver again, and read dmesg"
        elif first.category == "network" and record.boots:
            advice = "power-cycle the node, or replace the adapter"
        elif record.boots == 0:  # the reboot was for an earlier fault
            return Step(ESCALATE, "another fault after the reboot")
        return Step(ESCALATE, "a reboot did not fix it", advice=accept + advice)
    if first and first.gpu in record.reset_for:
        outcome = "the reset failed" if record.reset_failed else "a reset did not fix it"
        bracket = f"{outcome}: scontrol reboot {node}"
        advice = accept + REPAIR_ADVICE["reboot"]
        return Step(
            MONITOR,
            "wait for a reboot",
            "reboot",
            needs_person=True,
            bracket=bracket,
            advice=advice,
        )
    by_itself = all(fault.check in GUARD_CHECKS for fault in standing)
    why = f"wait until the fault is gone: {standing[0].action}"
    return Step(MONITOR, why, needs_person=not by_itself)


def _validation(record: DrainRecord, facts: Facts, level: int) -> Step:
    name = facts.node.name
    if any(finding.check in NETWORK_CHECKS for finding in record.findings):
        return Step(MONITOR, "wait for gpuhealth network-test --resume", needs_person=True)
    if not facts.readable:
        return Step(MONITOR, "wait until the GPUs can be read", needs_person=True)
    if not level or (record.diagnosed == "pass" and not record.diagnosed_while_faulty):
        if facts.node.invalid:
            advice = "it is repaired, but slurmd must register again"
            return Step(
                MONITOR,
                advice,
                needs_person=True,
                advice=advice,
                command="systemctl restart slurmd",
            )
        proof = record.proof or f"the checks and {_test(level, facts)} pass"
        return _resume(proof if level else "the checks pass")
    if not facts.can_diagnose:
        why, bracket = (
            "waiting for DCGM or a manual resume",
            "checks pass, but no DCGM can prove it",
        )
        command = f"gpuhealth resume {name}"
        return Step(
            MONITOR,
            why,
            needs_person=True,
            bracket=f"{bracket}: gpuhealth resume",
            advice="resume it",
            command=command,
        )
    if record.diagnoses >= MAX_DIAGNOSES and not record.diagnosed_while_faulty:
        advice, command = "find out why", f"gpuhealth diag --level {level}"
        return Step(ESCALATE, "the diagnostic stays inconclusive", advice=advice, command=command)
    return Step("diagnose", f"run {_test(level, facts)}")


def _resume(result: str) -> Step:
    return Step("resume", f"return the node: {result}", result=result)


def _test(level: int, facts: Facts) -> str:
    return f"DCGM level {level}" if facts.has_dcgm else "the active tests"


def _gpus(faults: Sequence[Finding]) -> tuple[int, ...]:
    indices = {fault.gpu for fault in faults}
    return () if None in indices else tuple(sorted(i for i in indices if i is not None))
