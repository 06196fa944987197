"""Pure rules of the drain record: how it changes, and the reason it gives."""

from collections.abc import Sequence
from typing import Optional

from slurm_gpuhealth.checks.overrides import Overrides, apply_overrides
from slurm_gpuhealth.config.schema import Config, Recovery
from slurm_gpuhealth.model.drain import OPERATOR, DrainRecord, Phase
from slurm_gpuhealth.model.finding import (
    DIAGNOSING,
    PREFIX,
    Finding,
    FindingKey,
    RepairAction,
    check_of,
    reason_for,
    step_of,
)
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.node.limits import WAITING
from slurm_gpuhealth.node.reset_rules import needs_its_peers

# Words in a reason's brackets. Other nodes and older releases read them.
NEEDS_PERSON = "needs a person"
QUARANTINED = "quarantined"
RMA = "RMA"
_HOLD_WORDS: dict[str, Phase] = {QUARANTINED: "quarantine", RMA: "rma", NEEDS_PERSON: OPERATOR}
_MAX_FINDINGS = 64
_REASONS_KEPT = 4
DEAD_DISK = "host-disk"  # after a boot it is only missing, and no line says so


def new_faults(record: Optional[DrainRecord], faults: Sequence[Finding]) -> list[Finding]:
    """Return the faults that the record lacks. A log line is new again after its repair."""
    known = set()
    if record and record.proven and record.phase != "down":  # which follows a validation
        standing = (f for f in record.findings if f.observable or f.repair_action == "wait")
        known = {fault.key for fault in (*standing, *record.latched_faults)}
    return [fault for key, fault in _by_key(faults).items() if key not in known]


def with_faults(
    record: Optional[DrainRecord],
    faults: Sequence[Finding],
    snapshot: Snapshot,
    config: Config,
    now: float,
) -> DrainRecord:
    """Open a record for the faults, or add them. Any earlier diagnostic is then stale."""
    if record is None:
        record = DrainRecord((), now, snapshot.host.boot_id or "")
    if not record.proven or not record.findings:
        level = config.dcgm.hardware_drain
        record = record._replace(findings=(), phase="drained", step="", level=level)
    elif record.phase == "down" or (record.phase == "drained" and record.advice):
        record = record._replace(phase="drained", step="", advice="", command="")
    at_fault = {fault.gpu for fault in faults}
    record = _before_any_repair_of(faults, record)
    again = {fault.key for fault in faults}
    # A node that was left DOWN after a diagnostic or a wait still lists why it was drained.
    earlier = (f for f in record.findings if f.check != DIAGNOSING and not f.transient)
    kept = [finding for finding in earlier if finding.key not in again]
    findings = sorted([*kept, *faults], key=lambda f: (f.repair_action != "replace", f.degraded))
    keys = {str(gpu.index): gpu.key for gpu in snapshot.gpus if gpu.index in at_fault}
    linked = any(needs_its_peers(gpu, True) for gpu in snapshot.gpus if gpu.index in at_fault)
    record = undiagnosed(record)._replace(
        findings=tuple(findings[:_MAX_FINDINGS]),
        gpu_keys={**keys, **record.gpu_keys},
        latched_faults=(*record.latched_faults, *filter(latches, faults))[:_MAX_FINDINGS],
        shown=tuple(key for key in record.shown if key not in again),
        reset_together=record.reset_together or linked,
    )
    if findings[0].repair_action == "replace" and record.phase != "quarantine":
        return record._replace(phase="rma", step=RMA, advice="", command="")
    return record


def with_transients(
    record: Optional[DrainRecord], faults: Sequence[Finding], boot_id: str, now: float
) -> DrainRecord:
    """Open a record that only keeps jobs away, or have it name the present states."""
    record = record or DrainRecord((), now, boot_id, phase="waiting", step=WAITING)
    return record._replace(findings=tuple(_by_key(faults).values())[:_MAX_FINDINGS])


def latches(fault: Finding) -> bool:
    """Return whether a fault stands until a repair, though no check sees it again."""
    return not fault.observable and fault.repair_action != "wait"


def still_latched(
    record: DrainRecord, overrides: Overrides, snapshot: Snapshot
) -> tuple[Finding, ...]:
    """Return the latched faults that no silence or lower severity has ended."""
    findings = apply_overrides(record.latched_faults, overrides, snapshot)
    return tuple(finding for finding in findings if finding.severity == "fail")


def undiagnosed(record: DrainRecord) -> DrainRecord:
    return record._replace(diagnoses=0, diagnosed=None, diagnosed_while_faulty=False)


def escalated(record: DrainRecord, config: Config) -> DrainRecord:
    return record._replace(escalated=True, level=config.dcgm.repeat_offender or record.level)


def quarantined(record: DrainRecord, faults: int, config: Config) -> DrainRecord:
    step = f"{QUARANTINED}: {faults} faults in {config.recovery.repeat_days:g} days"
    return escalated(record, config)._replace(phase="quarantine", step=step, advice="", command="")


def needing_person(record: DrainRecord, why: str) -> DrainRecord:
    return in_phase(record, OPERATOR, f"{NEEDS_PERSON}: {why}")._replace(reboot_asked_at=None)


def with_approval(
    record: DrainRecord, repairs: Sequence[RepairAction], config: Config
) -> DrainRecord:
    """Let recovery try again after an admin's work, with these repairs for this once."""
    if record.phase == OPERATOR:
        level = record.level or config.dcgm.hardware_drain
        record = undiagnosed(record)._replace(
            phase="drained",
            step="",
            level=level,
            attempted_actions=(),
            reset_for=(),
            advice="",
            command="",
        )
    return record._replace(
        approved_actions=tuple(dict.fromkeys((*record.approved_actions, *repairs))),
        attempted_actions=tuple(
            repair_action
            for repair_action in record.attempted_actions
            if repair_action not in repairs
        ),
        reset_for=() if "reset" in repairs else record.reset_for,
        latched_faults=tuple(
            fault
            for fault in record.latched_faults
            if fault.repair_action != "inspect" or fault.category == "host_hardware"
        ),
    )


def diagnostic_record(
    gpu: Optional[int], what: str, level: int, boot_id: str, now: float
) -> DrainRecord:
    action = f"wait for DCGM level {level}"
    finding = Finding(DIAGNOSING, "warn", gpu, what, action, "wait", observable=False)
    return DrainRecord((finding,), now, boot_id, level, phase="diagnosing")


def record_from_reason(
    reason: str, boot_id: str, config: Config, now: float, faulty: bool
) -> DrainRecord:
    """Rebuild a lost record from our reason, as on a diskless node after a reboot."""
    check, step = check_of(reason) or "", step_of(reason)
    body = (reason.rpartition(" [")[0] if step else reason)[len(PREFIX + check) + 1 :]
    seen, _, action = body.partition("; ")
    device, _, rest = seen.partition(" ")
    gpu = int(device[3:]) if device.startswith("GPU") and device[3:].isdecimal() else None
    message = seen if gpu is None else rest
    if check == DIAGNOSING:
        record = diagnostic_record(gpu, message, config.dcgm.suspected, boot_id, now)
    elif step == WAITING:
        finding = Finding(check, "fail", gpu, message, action, "wait", transient=True)
        record = with_transients(None, [finding], boot_id, now)
    elif check == DEAD_DISK and not step:
        finding = Finding(check, "fail", gpu, message, action, observable=False)
        findings = (finding._replace(category="host_hardware"),)
        record = DrainRecord(findings, now, boot_id, latched_faults=findings)
    else:
        finding = Finding(check, "fail", gpu, message, action)
        record = DrainRecord((finding,), now, boot_id, config.dcgm.hardware_drain, evidence="")
        if hold := hold_of(step):
            record = record._replace(phase=hold, step=step)
        elif step or not faulty:  # else no repair was begun, and the checks can tell when it ends
            record = needing_person(
                record, "the node lost its state" + (f" while {step}" if step else "")
            )
    shown = (record.findings[0].key,)
    return record._replace(
        reasons=(reason,), rebuilt_from=reason, reason_set=True, shown=shown, limit_checked=True
    )


def hold_of(step: str) -> Optional[Phase]:
    """Return the hold that a reason's brackets show, for whoever lacks the record."""
    return _HOLD_WORDS.get(step.partition(":")[0])


def reason_of(record: DrainRecord, config: Config) -> str:
    first, *rest = record.findings
    command = record.command if record.advice else _command_for(record, config)
    return reason_for(
        (first._replace(action=record.advice or first.action), *rest), record.step, command
    )


def about_to_write(record: DrainRecord, reason: str) -> DrainRecord:
    """Add a reason that may or may not reach Slurm. The one that Slurm last showed stays."""
    if record.reasons[-1:] == (reason,):
        return record
    later = [each for each in record.reasons[1:] if each != reason]
    return record._replace(reasons=(*record.reasons[:1], *later[-_REASONS_KEPT:], reason))


def allowed_repairs(recovery: Recovery) -> set[RepairAction]:
    switches: dict[RepairAction, bool] = {
        "power-cap": recovery.power_cap,
        "reset": recovery.reset,
        "reboot": recovery.reboot,
    }
    return {repair for repair, allowed in switches.items() if allowed}


def is_auto_repairable(record: DrainRecord, recovery: Recovery) -> bool:
    """Return whether nobody need be woken; one message then says when the node is back."""
    repairs = {fault.repair_action for fault in record.findings}
    return not record.proven or (not record.hold and repairs <= allowed_repairs(recovery))


def after_boot(record: DrainRecord, boot_id: str) -> DrainRecord:
    """Take in a reboot, by whomever. It ends latched faults, but for a dead disk.

    A person may have been at work.
    """
    if not boot_id or boot_id == record.boot_id:
        return record
    if record.phase == "down" and all(finding.transient for finding in record.findings):
        record = record._replace(phase="waiting", step=WAITING, advice="", command="")
    elif record.phase in (OPERATOR, "down"):
        record = record._replace(phase="drained", last_event="drain")
    if record.proven and not record.hold:
        step = "rebooted" if record.phase == "rebooting" else ""
        record = record._replace(phase="drained", step=step, advice="", command="")
    record = record if record.hold else undiagnosed(record)
    dead = tuple(fault for fault in record.latched_faults if fault.check == DEAD_DISK)
    return record._replace(
        boot_id=boot_id, boots=record.boots + 1, latched_faults=dead, reboot_asked_at=None
    )


def in_phase(record: DrainRecord, phase: Phase, step: str) -> DrainRecord:
    """Move on in recovery, unless a hook has put a hold on the node meanwhile."""
    return record if record.hold else record._replace(phase=phase, step=step)


def _before_any_repair_of(faults: Sequence[Finding], record: DrainRecord) -> DrainRecord:
    """Keep an earlier reboot from counting as a failed repair of a fault that came after it.

    A GPU that fell off the bus and is now missing is still the same fault.
    """
    gpus, keys = ({f.gpu for f in record.findings}, {f.key for f in record.findings})
    new = [
        fault.gpu
        for fault in faults
        if fault.gpu is not None
        and (fault.gpu not in gpus or (fault.key not in keys and fault.repair_action == "reset"))
    ]
    if not new or not record.boots:
        return record
    return record._replace(boots=0, reset_for=tuple(g for g in record.reset_for if g not in new))


def _command_for(record: DrainRecord, config: Config) -> str:
    """Return what an admin types for a repair that the site does not let us try."""
    finding = record.findings[0]
    repair = finding.repair_action
    if record.hold or not record.proven or repair in allowed_repairs(config.recovery):
        return ""
    if repair == "reboot":
        return f"scontrol reboot {config.node}"
    # After a reset by hand, only a fault that the checks can see is known to be over.
    if (
        repair == "reset"
        and finding.observable
        and finding.gpu is not None
        and not record.reset_together
    ):
        return f"nvidia-smi -r -i {finding.gpu}"
    return f"gpuhealth recover --run --allow {repair}" if repair in ("reset", "power-cap") else ""


def _by_key(faults: Sequence[Finding]) -> dict[FindingKey, Finding]:
    firsts: dict[FindingKey, Finding] = {}
    for fault in faults:
        firsts.setdefault(fault.key, fault)
    return firsts
