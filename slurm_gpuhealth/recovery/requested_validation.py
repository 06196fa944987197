"""Test a drained node because an admin asked, and return it only if it passes.

The admin's reason stays in Slurm until then, and after a failure.
"""

from collections.abc import Callable, Sequence

from slurm_gpuhealth.checks.external import NETWORK_CHECKS
from slurm_gpuhealth.checks.overrides import apply_overrides
from slurm_gpuhealth.model.drain import DrainRecord
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import Finding, is_ours, words_for
from slurm_gpuhealth.model.request import CUT_SHORT, Answer, Request
from slurm_gpuhealth.model.slurm import NodeState, SlurmError
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.node.collect import collect_and_check
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.drain import reconcile_drain
from slurm_gpuhealth.node.drain_record import close_record
from slurm_gpuhealth.node.drain_rules import DEAD_DISK
from slurm_gpuhealth.node.evaluate import evaluate_node
from slurm_gpuhealth.node.ownership import bare_reason, owner_of
from slurm_gpuhealth.recovery.fleet_requests import begin_validation, store_answer
from slurm_gpuhealth.recovery.validate import FOUND_UNDER_LOAD, can_validate, run_test
from slurm_gpuhealth.util import log

_WORKER_SECONDS = 10
_BY_HAND = " with gpuhealth recover --run --allow reset, or reboot: a reset by hand leaves no trace"


class _NotYet(GpuHealthError):
    """The next periodic check tries again."""


class _Failed(GpuHealthError):
    def __init__(self, why: str, notified: bool = False) -> None:
        super().__init__(why)
        self.notified = notified  # of the fault, as it was entered


def run_validation(context: Context, report: Callable[[str], None] = log.info) -> None:
    """Take the stored request as far as it goes now, unless another process is at it."""
    state = context.state
    with state.lock("validation") as alone:
        request = state.requests().validation
        if not alone or request is None:
            return
        try:
            with state.lock("worker", _WORKER_SECONDS) as free:
                if not free:
                    raise _NotYet("its recovery is running")
                answer = Answer(request.id, "done", _validate(context, request, report))
        except (_NotYet, SlurmError) as why:
            answer = Answer(request.id, "waiting", f"it waits, since {why}")
        except _Failed as why:
            answer = Answer(request.id, "refused", f"it stays drained: {why}")
            event = context.event("action", "validation-failed", str(why))
            (context.record if why.notified else context.record_and_notify)(event)
        store_answer(context, answer)
    if state.has_drain_record():
        context.wake_worker()


def validate_here(
    context: Context, request: Request, report: Callable[[str], None], wait: bool
) -> Answer:
    """Validate in the foreground. What must wait goes on at the periodic checks, unless we wait."""
    request = request._replace(id=f"{request.time:.6f}-own")
    store_answer(context, begin_validation(context, request))
    said = None
    while True:
        run_validation(context, report)
        context.flush()
        answers = context.state.requests().answers
        answer = next((each for each in answers if each.request == request.id), None)
        if answer is None:
            raise GpuHealthError("its result is lost; `gpuhealth history` has it")
        if answer.is_final or not wait:
            return answer
        if answer != said:
            report(f"{context.config.node}: {answer.message}")
        said = answer
        context.clock.sleep(_WORKER_SECONDS)


def _validate(context: Context, request: Request, report: Callable[[str], None]) -> str:
    config, state = context.config, context.state
    node = context.slurm.node(config.node)
    if not node.drained and not node.down:
        return "in service already"
    _require_same_drain(context, request, node)
    if any(answer[:2] == (request.id, "testing") for answer in state.requests().answers):
        raise _Failed(CUT_SHORT)  # and may do so each time
    if not request.is_in_force(context.clock.time()):
        raise _Failed("it was not ready for a test before the request expired")
    if node.rebooting:
        raise _NotYet("it is to reboot")
    if node.busy or context.slurm.jobs_on(config.node):
        raise _NotYet("jobs run on it")
    record = state.drain_record() or DrainRecord((), 0)
    usual = max(config.dcgm.hardware_drain, record.level)
    level = max(request.level or usual, record.level if record.hold else 0)
    deep_enough = level >= max(record.level, 1)
    snapshot, forgiven = _check(context, lambda fault: _may_be_over(fault, deep_enough))
    record = state.drain_record() or record
    if node.invalid:
        raise _Failed("slurmd must register again; systemctl restart slurmd")
    if any(finding.check in NETWORK_CHECKS for finding in record.findings):
        raise _Failed("only a network test can clear it; gpuhealth network-test --resume")
    proof = "the checks pass"
    try:
        if level and (snapshot.gpus or snapshot.bus_gpus):
            report(f"{config.node}: the checks pass; testing its GPUs at level {level}")
            proof = _test(context, request, record, level, snapshot)
            _check(context, forgiven.__contains__)  # the load may have shown a fault
        _return(context, request, node, proof, snapshot, forgiven)
    except (_NotYet, SlurmError) as why:  # final, or every periodic check would run DCGM again
        raise _Failed(f"it could not be returned after its test, since {why}") from None
    return f"back in service: {proof}"


def _require_same_drain(context: Context, request: Request, node: NodeState) -> None:
    """Refuse if someone has drained the node anew. Our own reasons move on by themselves."""
    seen = request.reasons.get(node.name, "")
    if is_ours(seen) and owner_of(node, context.state.drain_record()) == "ours":
        return
    # Slurm dates the reason anew when it appends to it, as for a reboot.
    as_written = node.reason == seen and not node.rebooting
    later = as_written and (node.reason_time or 0) > request.reason_times.get(node.name, 0)
    if later or bare_reason(node) != seen:
        raise _Failed(f"it was drained anew after {request.by} asked", notified=True)


def _may_be_over(latched: Finding, deep_enough: bool) -> bool:
    """The admin's word ends what needed an inspection, but nothing that needs a reset or reboot."""
    if latched.check in FOUND_UNDER_LOAD:
        return deep_enough
    inspected = latched.category != "host_hardware" or latched.check == DEAD_DISK
    return inspected and latched.repair_action == "inspect"


def _check(context: Context, forgive: Callable[[Finding], bool]) -> tuple[Snapshot, list[Finding]]:
    """Fail if the node has a fault. Return it, and the latched faults that are forgiven."""
    health = evaluate_node(context, *collect_and_check(context), "recovery").health
    snapshot = health.snapshot
    latched = _latched(context, snapshot)
    standing = (*health.report.faults, *(fault for fault in latched if not forgive(fault)))
    faults = list({fault.key: fault for fault in standing}.values())
    if faults and all(fault.transient for fault in faults):
        raise _NotYet(f"{faults[0].check} may still clear")
    if faults:
        unseen = faults[0] in latched and faults[0].repair_action == "reset"
        raise _Failed(words_for(faults) + (_BY_HAND if unseen else ""))
    if snapshot.host.confined or (snapshot.driver.state != "ok" and snapshot.bus_gpus):
        raise _Failed("its GPUs cannot all be read; gpuhealth check says why")
    return snapshot, latched


def _latched(context: Context, snapshot: Snapshot) -> list[Finding]:
    record, persistent = context.state.drain_record(), context.state.persistent()
    found = (
        *(record.latched_faults if record else ()),
        *persistent.observed_in(snapshot.host.boot_id),
    )
    findings = apply_overrides(found, context.overrides(), snapshot)
    return [finding for finding in findings if finding.severity == "fail"]


def _test(
    context: Context, request: Request, record: DrainRecord, level: int, snapshot: Snapshot
) -> str:
    """Return words for what has passed."""
    if not can_validate(context.config, snapshot, record):
        raise _Failed("the checks pass, but there is no DCGM to test it; --force resumes it")
    store_answer(context, Answer(request.id, "testing", f"its GPUs are tested at level {level}"))
    context.flush()
    tested, proof = run_test(context, record, level, snapshot)
    if tested.result == "fail":
        with context.state_lock():
            reconcile_drain(context, tested.faults, snapshot, manual=True)
        now = context.state.drain_record()
        notified = bool(now and now.last_event == "other-reason" and now != record)
        raise _Failed(words_for(tested.faults), notified)
    if tested.result != "pass":
        raise _Failed(f"its test was inconclusive: {tested.summary}")
    return proof or f"the checks and DCGM level {level} pass"


def _return(
    context: Context,
    request: Request,
    before: NodeState,
    proof: str,
    snapshot: Snapshot,
    forgiven: Sequence[Finding],
) -> None:
    """Return the node, also from a DOWN that the admin saw or that their reboot caused."""
    with context.state_lock():
        node = context.slurm.node(before.name)
        if node.drained or node.down:
            _require_same_drain(context, request, node)
        if node.rebooting:
            raise _NotYet("it is to reboot")
        if node.down and not before.down:
            raise _Failed("it was set DOWN during its test")
        if new := [fault for fault in _latched(context, snapshot) if fault not in forgiven]:
            raise _Failed(words_for(new))  # another hook has just read it
        (context.slurm.resume if node.down or node.failing else context.slurm.undrain)(node.name)
        # No notification: an upgrade would send one from every node.
        context.record(context.event("action", "validated", f"{proof}, as {request.by} asked"))
        record = context.state.drain_record()
        if record:
            close_record(context, record, f"({proof})" if record.reason_set else None)
        if record and record.reason_set and record.proven:
            context.state.update_persistent(probation_since=context.clock.time())
        context.state.update_persistent(new_gpu="", observed_faults=())
