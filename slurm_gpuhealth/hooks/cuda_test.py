"""Start the quick CUDA test when a job, the kernel or a missing daemon gives cause.

None of them proves anything: only the test drains. A job's hook runs it itself, for a short
time, since the next job's prolog would stop a detached one.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Optional

from slurm_gpuhealth.checks.overrides import enforces
from slurm_gpuhealth.model.clock import HOUR, MINUTE, within
from slurm_gpuhealth.model.finding import CheckReport, Finding, HealthReport
from slurm_gpuhealth.model.gpu_models import vendor_of
from slurm_gpuhealth.model.runs import FABRIC_CHECKS
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.model.state import DaemonSighting
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.util import log
from slurm_gpuhealth.util.files import read_small

if TYPE_CHECKING:
    from slurm_gpuhealth.node.evaluate import Evaluation

JOB_HOOK_SECONDS = 20
_TESTS_FOR_JOBS, _WINDOW_SECONDS = 3, 30 * MINUTE
_KERNEL_CHECK = "fabric-stopped"
_DAEMON = "nv-fabricmanage"  # as /proc shortens it


def with_retest(
    context: Context, health: HealthReport, job_id: Optional[int] = None
) -> HealthReport:
    """Test a stored fault again before it counts: an admin may have ended it."""
    known = [fault for fault in health.report.faults if fault.check in FABRIC_CHECKS]
    if not known or (job_id and not _stops_jobs(context)):
        return health
    from slurm_gpuhealth.diag.quick import retested
    from slurm_gpuhealth.util.child import Stopped

    try:
        return retested(context, health, known, job_id, _seconds(job_id))
    except Stopped:
        return health


def with_due_test(
    context: Context, evaluation: "Evaluation", job_id: Optional[int] = None
) -> "Evaluation":
    """Run the test if the node's own evidence calls for it, and drain if it fails."""
    due = context.state.persistent().cuda_test_due
    if any(event.check == _KERNEL_CHECK and event.effect != "note" for event in evaluation.events):
        due = "any-hook"
        _set_due(context, due)
    if not due or (job_id and (due == "periodic" or not _stops_jobs(context))):
        return evaluation
    snapshot, report = evaluation.health
    faults, summary = _test_and_drain(context, snapshot, True, job_id, is_due=True)
    if not faults:
        return evaluation
    health = HealthReport(snapshot, report.joined(CheckReport(tuple(faults))))
    return evaluation._replace(health=health, faults=(*evaluation.faults, *faults), summary=summary)


def after_failure(
    context: Context, snapshot: Snapshot, job_id: int, multicast: bool
) -> tuple[Sequence[Finding], str]:
    """Run the test for a job's output, at a limited rate. Return the faults and a summary."""
    now = context.clock.time()
    with context.state_lock():
        recent = [
            at for at in context.state.persistent().cuda_tests if within(at, now, _WINDOW_SECONDS)
        ]
        if len(recent) >= _TESTS_FOR_JOBS:
            context.state.update_persistent(cuda_test_due="periodic")
            return (), "the CUDA test waits for the periodic check"
        if not context.state.update_persistent(cuda_tests=(*recent, now)):
            return (), "no CUDA test: the state cannot be written"
    return _test_and_drain(context, snapshot, multicast, job_id)


def watch_fabric_manager(context: Context, snapshot: Snapshot) -> None:
    """Ask for the test if the daemon has ended or restarted. It may rightly run elsewhere."""
    if not any(link.peer == "switch" for gpu in snapshot.gpus for link in gpu.links or ()):
        return
    proc, now, boot_id = context.config.paths.proc, context.clock.time(), snapshot.host.boot_id
    last = context.state.persistent().fabric_manager
    last = last if last and last.boot_id == boot_id else None
    if last and last.pid and read_small(f"{proc}/{last.pid}/comm") == _DAEMON:
        return
    if last and not last.pid and within(last.time, now, HOUR):  # a search of /proc is slow
        return
    from slurm_gpuhealth.util.procfs import processes

    pid = next((process.pid for process in processes(proc) if process.name == _DAEMON), None)
    # From Hopper on, NVML tells whether the fabric has come up since the boot.
    due = bool(last.pid) if last else not any(gpu.fabric for gpu in snapshot.gpus)
    with context.state_lock():
        context.state.update_persistent(fabric_manager=DaemonSighting(boot_id, pid, now))
    if due:
        _set_due(context, "any-hook")


def _test_and_drain(
    context: Context,
    snapshot: Snapshot,
    multicast: bool,
    job_id: Optional[int],
    is_due: bool = False,
) -> tuple[Sequence[Finding], str]:
    from slurm_gpuhealth.diag.quick import OutOfTime, run_quick_test
    from slurm_gpuhealth.node.drain import reconcile_drain
    from slurm_gpuhealth.util.child import Stopped

    if not any(vendor_of(gpu.vendor).cuda for gpu in snapshot.gpus):
        return (), ""
    try:
        tested = run_quick_test(context, snapshot, multicast, job_id, _seconds(job_id))
    except Stopped as why:
        if not is_due or isinstance(why, OutOfTime):  # no other job is to wait for it
            _set_due(context, "periodic")
        return (), f"the CUDA test waits for the periodic check: {why}"
    if is_due:
        _set_due(context, "")
    if not tested.faults:
        summary = f"CUDA test {tested.result}: {tested.summary}"
        log.info(summary)
        return (), summary
    with context.state_lock():
        drain = reconcile_drain(context, tested.faults, snapshot)
    return drain.faults, drain.summary


def _stops_jobs(context: Context) -> bool:
    """Return whether the site enforces the test's checks. Else no job waits for it."""
    return any(enforces(context.config.policy, check) for check in FABRIC_CHECKS)


def _seconds(job_id: Optional[int]) -> float:
    return float("inf") if job_id is None else JOB_HOOK_SECONDS


def _set_due(context: Context, due: str) -> None:
    with context.state_lock():
        context.state.update_persistent(cuda_test_due=due)
