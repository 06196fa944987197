"""Test a drained node because an admin asked, and return it only if it passes.

The admin's reason stays in Slurm until then, and after a failure.
"""

from collections.abc import Callable, Sequence
from typing import Optional

from slurm_gpuhealth.checks.external import NETWORK_CHECKS
from slurm_gpuhealth.model.drain import DrainRecord
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import Finding, is_ours, words_for
from slurm_gpuhealth.model.request import Answer, Request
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
        raise _Failed("a crash or a boot cut its test short")  # and may do so each time
    if not request.is_in_force(context.clock.time()):
        raise _Failed("it was not ready for a test before the request expired")
    if node.rebooting:
        raise _NotYet("it is to reboot")
    if node.busy or context.slurm.jobs_on(config.node):
        raise _NotYet("jobs run on it")
    record = state.drain_record() or DrainRecord((), 0)
    usual = max(config.dcgm.hardware_drain, record.level)
    level = request.level or usual
    retested = FOUND_UNDER_LOAD if level and level >= record.level else ()
    snapshot = _require_no_fault(context, retested)
    record = state.drain_record() or record
    if node.invalid:
        raise _Failed("slurmd must register again; systemctl restart slurmd")
    if any(finding.check in NETWORK_CHECKS for finding in record.findings):
        raise _Failed("only a network test can clear it; gpuhealth network-test --resume")
    proof = "the checks pass"
    if level and (snapshot.gpus or snapshot.bus_gpus):
        report(f"{config.node}: the checks pass; testing its GPUs at level {level}")
        proof = _test(context, request, record, level, snapshot)
        _require_no_fault(context, retested, record.latched_faults)  # load may have shown one
    _return(context, request, node, proof)
    return f"back in service: {proof}"


def _require_same_drain(context: Context, request: Request, node: NodeState) -> None:
    """Refuse if someone has given the node another reason. Ours move on by themselves."""
    seen = request.reasons.get(node.name, "")
    ours = is_ours(seen) and owner_of(node, context.state.drain_record()) == "ours"
    if not ours and bare_reason(node) != seen:
        raise _Failed(f"its reason has changed since {request.by} asked", notified=True)


def _require_no_fault(
    context: Context, retested: Sequence[str], known: Optional[Sequence[Finding]] = None
) -> Snapshot:
    """Check the node. The admin's word ends what needed an inspection, but no reset or reboot."""

    def is_over(fault: Finding) -> bool:
        inspected = fault.repair_action == "inspect" and (
            fault.category != "host_hardware" or fault.check == DEAD_DISK
        )
        under_load = fault.check in FOUND_UNDER_LOAD
        ended = fault.check in retested if under_load else inspected
        return ended and not fault.observable and (known is None or fault in known)

    evaluation = evaluate_node(context, *collect_and_check(context), "recovery")
    snapshot, persistent = evaluation.health.snapshot, context.state.persistent()
    same_boot = persistent.observed_boot_id == snapshot.host.boot_id
    latched = (*evaluation.faults, *(persistent.observed_faults if same_boot else ()))
    standing = (*evaluation.health.report.faults, *(f for f in latched if not is_over(f)))
    faults = list({fault.key: fault for fault in standing}.values())
    if faults and all(fault.transient for fault in faults):
        raise _NotYet(f"{faults[0].check} may still clear")
    if faults:
        raise _Failed(words_for(faults))
    if snapshot.host.confined or (snapshot.driver.state != "ok" and snapshot.bus_gpus):
        raise _Failed("its GPUs cannot all be read; gpuhealth check says why")
    return snapshot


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


def _return(context: Context, request: Request, before: NodeState, proof: str) -> None:
    """Return the node, also from a DOWN that the admin saw or that their reboot caused."""
    with context.state_lock():
        node = context.slurm.node(before.name)
        if node.drained or node.down:
            _require_same_drain(context, request, node)
        if node.rebooting:
            raise _NotYet("it is to reboot")
        if node.down and not before.down:
            raise _Failed("it was set DOWN during its test")
        (context.slurm.resume if node.down or node.failing else context.slurm.undrain)(node.name)
        # No notification: an upgrade would send one from every node.
        context.record(context.event("action", "validated", f"{proof}, as {request.by} asked"))
        record = context.state.drain_record()
        if record:
            close_record(context, record, f"({proof})" if record.reason_set else None)
        if record and record.reason_set and record.proven:
            context.state.update_persistent(probation_since=context.clock.time())
        context.state.update_persistent(new_gpu="")
