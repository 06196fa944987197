"""Test a drained node, and enter the result in its drain record."""

from collections.abc import Sequence

from slurm_gpuhealth.checks.external import DCGM, GHOST_GPU, STRESS_ERROR, STRESS_SLOW, WRONG_RESULT
from slurm_gpuhealth.checks.overrides import apply_overrides
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.diag.dcgm import diagnose, has_dcgm
from slurm_gpuhealth.diag.preempt import preemptible
from slurm_gpuhealth.diag.result import DiagResult
from slurm_gpuhealth.diag.run import can_stress, can_test, run_all, run_context_tests
from slurm_gpuhealth.model.drain import DrainRecord
from slurm_gpuhealth.model.finding import Finding, HealthReport
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.node import drain_rules
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.decide import with_strikes
from slurm_gpuhealth.node.drain import read_situation, record_strikes
from slurm_gpuhealth.node.drain_record import update_record
from slurm_gpuhealth.recovery.plan import MAX_DIAGNOSES, faults_to_repair, validation_level
from slurm_gpuhealth.util.child import Stopped

FOUND_UNDER_LOAD = (DCGM.name, STRESS_ERROR.name, STRESS_SLOW.name, WRONG_RESULT.name)


def can_validate(config: Config, snapshot: Snapshot, record: DrainRecord) -> bool:
    """Return whether a fitting test is there. Only load can clear what load has found."""
    if has_dcgm(config, snapshot):
        return True
    if record.diag_only:
        return False
    return _has_own_test(snapshot, record)


def validate_node(context: Context, record: DrainRecord, health: HealthReport) -> bool:
    """Run the test, and return whether to go on at once. An unclear one is tried again later."""
    standing = faults_to_repair(record, health.report.faults, context.config.policy)
    faulty = bool(standing or record.latched_faults or record.hold)

    def begin(record: DrainRecord) -> DrainRecord:
        if record.diagnosed_while_faulty and not faulty:
            record = drain_rules.undiagnosed(record)
        if record.phase == "resetting":  # its worker died, yet the fault is gone
            record = record._replace(phase="drained", step="reset")
        return record._replace(diagnoses=record.diagnoses + 1, diagnosed=None)

    begun = update_record(context, record, begin)
    tested, proof = run_test(context, begun, validation_level(begun), health.snapshot)

    def conclude(record: DrainRecord) -> DrainRecord:
        if record.diagnoses != begun.diagnoses:  # a new fault came meanwhile
            return record
        if tested.result != "fail":
            record = record._replace(
                diagnosed=tested.result, diagnosed_while_faulty=faulty, proof=proof
            )
        else:
            record = _failed(context, record, tested, health.snapshot, faulty)
        # A held node's bundle goes to the vendor, who will want this result in it.
        return record._replace(evidence=None) if record.hold else record

    record = update_record(context, record, conclude)
    with context.state_lock():
        if context.state.persistent().new_gpu:
            context.state.update_persistent(new_gpu="")
    unclear = record.diagnosed == "inconclusive" and record.diagnoses < MAX_DIAGNOSES
    return not unclear or record.diag_only or faulty


def _has_own_test(snapshot: Snapshot, record: DrainRecord) -> bool:
    checks = {finding.check for finding in record.findings}
    if checks.intersection(FOUND_UNDER_LOAD):
        return can_stress(snapshot)
    # No test reaches a GPU in MIG mode, so there the checks clear what the checks have found.
    return can_test(snapshot) or (_has_mig(snapshot) and GHOST_GPU.name not in checks)


def _has_mig(snapshot: Snapshot) -> bool:
    return any(gpu.mig_enabled for gpu in snapshot.gpus)


def run_test(
    context: Context, record: DrainRecord, level: int, snapshot: Snapshot
) -> tuple[DiagResult, str]:
    """Run DCGM, or our own tests where it cannot test the node. Say what passed, if not DCGM."""
    if has_dcgm(context.config, snapshot):
        tested = diagnose(context, level, snapshot)
        if tested.result == "fail":
            findings = apply_overrides(tested.findings, context.overrides(), snapshot)
            tested = tested._replace(findings=findings)
            return tested if tested.faults else tested._replace(result="pass"), ""
        if not tested.unsupported or record.diag_only or not _has_own_test(snapshot, record):
            return tested, ""
    try:
        with preemptible(context) as stop:
            if not _has_mig(snapshot):
                return run_all(context, snapshot, stop), "the checks and the active tests pass"
            faults = run_context_tests(context, snapshot, stop=stop)[0].faults
    except Stopped as why:
        return DiagResult("inconclusive", str(why)), ""
    if faults:
        return DiagResult("fail", faults[0].message, faults), ""
    return DiagResult("pass"), "the checks pass, and no test can run in MIG mode"


def _unexplained(faults: Sequence[Finding], record: DrainRecord) -> Sequence[Finding]:
    """Return the errors that a held node's test found on GPUs that its reason does not name."""
    named = record.findings[0].gpu
    if not record.hold or named is None:
        return ()
    return [fault for fault in faults if fault.critical and fault.gpu not in (None, named)]


def _failed(
    context: Context, record: DrainRecord, tested: DiagResult, snapshot: Snapshot, faulty: bool
) -> DrainRecord:
    """Enter a failure. A proven fault keeps its own reason; "diagnosing" gives way to it."""
    diag_only = record.diag_only
    if not diag_only and not record.hold:
        source = "DCGM" if tested.dcgm.level else "active test"
        record = record._replace(step=f"{source}: {tested.summary}")
    faults = _unexplained(tested.faults, record) if faulty else tested.faults
    if faults or not faulty:
        now = context.clock.time()
        record = drain_rules.with_faults(record, faults, snapshot, context.config, now)
    if diag_only and not faulty:
        situation = read_situation(context, tested.faults, snapshot, None)
        record, strikes = with_strikes(record, tested.faults, situation)
        record_strikes(context, strikes, situation)
        # DCGM too may be wrong on every node at once.
        critical = any(fault.critical for fault in tested.faults)
        record = record._replace(within_limit=critical, limit_checked=False)
    due = not diag_only and not record.hold
    return record._replace(diagnosed="fail", diagnosed_while_faulty=True, alert_due=due)
