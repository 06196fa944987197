"""Add up lost GPU-hours, by the same rules for `status` and `stats`."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Optional

from slurm_gpuhealth.model.clock import HOUR
from slurm_gpuhealth.model.finding import is_ours
from slurm_gpuhealth.model.report import Fleet, FleetNode, Loss


class Run(NamedTuple):
    """One attempt of a job that a node's fault ended."""

    start: float  # the end, if no prolog saw the start
    end: float
    gpus: int  # on all its nodes
    job: int
    attempt: Optional[int] = None
    uid: Optional[int] = None
    account: Optional[str] = None
    node: str = ""
    cause: str = ""

    @property
    def gpu_hours(self) -> float:
        return self.gpus * max(self.end - self.start, 0) / HOUR


def distinct_runs(runs: Iterable[Run]) -> Iterator[Run]:
    """Yield each run once, however many faulty nodes report it."""
    last = None
    for run in sorted(runs, key=lambda run: (run.job, run.start, run.end, run.node)):
        if last is None or not _is_same_run(last, run):
            last = run
            yield run


def hours_within(start: float, end: float, since: float, until: float) -> float:
    return max(min(end, until) - max(start, since), 0) / HOUR


def open_drain(node: FleetNode, fleet: Fleet) -> Optional[Loss]:
    """Return our drain that has not been seen to end, as far as it is known to have lasted."""
    report, slurm = node.report, node.slurm
    if report and report.out_since:
        end = known_until(node, fleet) if node.out else report.time
        return Loss(report.out_since, max(end, report.out_since), node.gpu_count)
    if slurm and node.out and slurm.reason_time and is_ours(slurm.reason):
        return Loss(slurm.reason_time, fleet.time, node.gpu_count)
    return None


def known_until(node: FleetNode, fleet: Fleet) -> float:
    """Return until when the node counts. One that is switched off in our drain is still out."""
    report = node.report
    if node.status != "stale" or report is None:
        return fleet.time
    retired = fleet.has_slurm and node.slurm is None
    return fleet.time if report.out_since and node.out and not retired else report.time


def _is_same_run(first: Run, second: Run) -> bool:
    if first.job != second.job:
        return False
    if second.start == second.end and first.attempt == second.attempt:
        return second.end - first.end < HOUR  # Slurm uses an id again, but not so soon
    return second.start < first.end
