"""Work out the fleet's reliability figures for a period. docs/fleet.md defines them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Optional, TypeVar, Union

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.export.report_past import window_start
from slurm_gpuhealth.fleet.groups import grouped
from slurm_gpuhealth.fleet.load import load_fleet, read_in_time
from slurm_gpuhealth.fleet.losses import Run, distinct_runs, hours_within, known_until, open_drain
from slurm_gpuhealth.fleet.outages import NodePast, past_of_history, past_of_report
from slurm_gpuhealth.model.clock import HOUR
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.report import Fleet, FleetNode, Report, Skipped
from slurm_gpuhealth.model.text import shorten
from slurm_gpuhealth.slurm.hostlist import fold
from slurm_gpuhealth.state import fleet_history, reports
from slurm_gpuhealth.state.fleet_history import NodeHistory

K = TypeVar("K")

_REPORT_TABLES = ("faults", "actions", "jobs", "losses")
_FEWEST_HOURS = 12  # for each node, on average; a new site finds all its old faults at once


class Figures(NamedTuple):
    """A figure is None where there is nothing to divide by."""

    faults: int
    node_days: float
    faults_per_1000_node_days: Optional[float]
    mtbf_hours: Optional[float]  # of one node
    repairs: int
    mttr_hours: Optional[float]
    unrepaired: int  # faults that still had their node out at the period's end
    availability: Optional[float]  # from 0 to 1
    jobs_interrupted: int
    gpu_hours_lost: float
    gpu_hours_drained: float
    gpu_hours_in_jobs: float


class JobsLost(NamedTuple):
    jobs_interrupted: int
    gpu_hours_lost: float


class Stats(NamedTuple):
    since: float
    until: float
    node_count: int
    total: Figures
    by_cause: dict[str, Figures]  # each of these has the largest loss first
    by_user: dict[Optional[int], JobsLost]  # by uid; None: not recorded
    by_account: dict[Optional[str], JobsLost]
    runs: list[Run]  # in the order of their ends
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...]  # about sources that are unavailable
    caveats: tuple[str, ...]  # about nodes that are counted in part
    has_rates: bool  # the nodes were seen for long enough to show people a rate


def fleet_stats(
    config: Config,
    nodes: Optional[Sequence[str]],
    since: float,
    until: Optional[float] = None,
    fleet: Optional[Fleet] = None,
) -> Stats:
    """Return the figures of these nodes, or all, until now at the latest. Raises GpuHealthError.

    A caller that has loaded the fleet with all its tables may give it, and needs no paths.fleet.
    """
    if fleet is None and not config.paths.fleet:
        raise GpuHealthError("this needs the nodes' histories: set paths.fleet")
    reader = _Reader(config, fleet or load_fleet(config, nodes, tables=()), fleet is not None)
    until = reader.fleet.time if until is None else min(until, reader.fleet.time)
    tally = _Tally(since, until)
    for member in reader.members(nodes):
        tally.add(member)
    notes = list(dict.fromkeys(reader.notes))
    if not tally.seen:
        why = [f"{each.source}: {each.why}" for each in reader.skipped[:1]] or notes[-1:]
        whose = "" if nodes is None else f" of {_folded(nodes)}"
        raise GpuHealthError("; ".join([f"{config.paths.fleet}: no report{whose}", *why]))
    unseen = [node.name for node in reader.fleet.nodes if node.name not in tally.seen]
    caveats = [f"{_folded(names)}: {what}" for what, names in tally.caveats.items()]
    caveats += [f"{_folded(unseen)}: no report or history, so not counted"] if unseen else []
    has_rates = tally.hours >= _FEWEST_HOURS * tally.node_count > 0
    if tally.hours and not has_rates:
        caveats.append(f"under {_FEWEST_HOURS} hours a node are too few to tell a rate of faults")
    ended = (run for run in distinct_runs(tally.runs) if since <= run.end < until)
    runs = sorted(ended, key=lambda run: run.end)
    of_cause = grouped(runs, lambda run: run.cause)
    by_cause = {
        cause: _figures([tally.sums.get(cause, _Sums())], of_cause.get(cause, ()), tally.hours)
        for cause in sorted(tally.sums.keys() | of_cause.keys())
    }
    return Stats(
        since,
        until,
        tally.node_count,
        _figures(list(tally.sums.values()), runs, tally.hours),
        dict(sorted(by_cause.items(), key=lambda item: -item[1].gpu_hours_lost)),
        _jobs_lost(runs, lambda run: run.uid),
        _jobs_lost(runs, lambda run: run.account),
        runs,
        tuple(dict.fromkeys(reader.skipped)),
        tuple(notes),
        tuple(caveats),
        has_rates,
    )


class _Member(NamedTuple):
    """A node, for the time in which it is known."""

    node: FleetNode
    gpus: int
    first: float
    last: float
    past: NodePast
    has_history: bool = True


class _Reader:
    """Reads one node at a time, so that no more than a few histories are in memory."""

    def __init__(self, config: Config, fleet: Fleet, has_tables: bool) -> None:
        self._config, self.fleet, self._has_tables = config, fleet, has_tables
        self.notes, self.skipped = list(fleet.notes), list(fleet.skipped)
        self._nodes = {node.name: node for node in fleet.nodes}
        counts = Counter(node.gpu_count for node in fleet.nodes if node.gpu_count)
        self._usual_gpus = max(counts, key=counts.__getitem__, default=0)

    def members(self, nodes: Optional[Sequence[str]]) -> Iterator[_Member]:
        left = {node.name: node for node in self.fleet.nodes if node.report}
        for found in read_in_time(self._config, self._histories(nodes), self.notes):
            if isinstance(found, Skipped):
                self.skipped.append(found)
            else:
                left.pop(found.node.name, None)
                yield found
        for report in self._reports(left):
            node = left[report.node]
            past = past_of_report(node, report, open_drain(node, self.fleet))
            last = known_until(node, self.fleet)
            yield _Member(node, node.gpu_count, window_start(report.time), last, past, False)

    def _histories(self, nodes: Optional[Sequence[str]]) -> Iterator[Union[_Member, Skipped]]:
        directory = self._config.paths.fleet
        for found in fleet_history.read_all(directory, nodes, ("faults",)) if directory else ():
            yield found if isinstance(found, Skipped) else self._member(found)

    def _member(self, history: NodeHistory) -> _Member:
        node = self._nodes.get(history.node) or FleetNode(history.node, "stale")
        gpus, still_open = node.gpu_count or self._usual_gpus, open_drain(node, self.fleet)
        past = past_of_history(node, history.events, still_open, gpus)
        if node.report or still_open:
            last = known_until(node, self.fleet)
        else:  # it was retired, and its report deleted
            last = fleet_history.last_written(self._config.paths.fleet or "", node.name)
        first = min([history.since, *(drain.start for drain in past.drains)])
        last = max([last, *(event.time for event in history.events[-1:])])
        return _Member(node, gpus, first, last, past)

    def _reports(self, nodes: dict[str, FleetNode]) -> Iterator[Report]:
        found: Iterable[object] = (node.report for node in nodes.values())
        if nodes and not self._has_tables:
            again = reports.read_all(self._config.paths.fleet or "", nodes, _REPORT_TABLES)
            found = read_in_time(self._config, again, self.notes)
        for each in found:
            if isinstance(each, Skipped):
                self.skipped.append(each)
            elif isinstance(each, Report):
                yield each


class _Sums:
    """Of one cause."""

    def __init__(self) -> None:
        self.faults = self.repairs = self.unrepaired = 0
        self.repair_hours = self.node_hours = self.gpu_hours = 0.0


class _Tally:
    def __init__(self, since: float, until: float) -> None:
        self._since, self._until = since, until
        self.seen: set[str] = set()
        self.node_count, self.hours = 0, 0.0
        self.sums: dict[str, _Sums] = {}
        self.runs: list[Run] = []
        self.caveats: dict[str, list[str]] = {}  # the nodes that each is about

    def add(self, member: _Member) -> None:
        node, gpus, first, last, past, has_history = member
        since, until = self._since, self._until
        hours = hours_within(first, last, since, until)
        self.seen.add(node.name)
        self.node_count += hours > 0
        self.hours += hours
        self.runs += past.runs
        for drain in past.drains:
            if out := hours_within(drain.start, drain.end, since, until):
                self._of(drain.cause).node_hours += out
                self._of(drain.cause).gpu_hours += gpus * out
        observed = False
        for fault in past.faults:
            if since <= fault.time < until:
                self._of(fault.cause).faults += 1
                observed |= fault.observed
            if not fault.drains or fault.time >= until:
                continue
            _, end, _, closed = fault.drains[-1]
            if closed and since <= end < until:
                seconds = sum(drain.end - drain.start for drain in fault.drains)
                self._of(fault.cause).repairs += 1
                self._of(fault.cause).repair_hours += seconds / HOUR
            elif end >= until:
                self._of(fault.cause).unrepaired += 1
        caveats = {
            "no history, so counted from its report, for 13 weeks and no further": not has_history,
            "silent or retired, so counted until its last report": since < last < until,
            "in observe mode, faults count but drain nothing": (
                observed or (hours and node.report and node.report.observing)
            ),
        }
        for what in filter(caveats.__getitem__, caveats):
            self.caveats.setdefault(what, []).append(node.name)

    def _of(self, cause: str) -> _Sums:
        return self.sums.setdefault(cause, _Sums())


def _figures(sums: Sequence[_Sums], runs: Sequence[Run], hours: float) -> Figures:
    faults, repairs = sum(each.faults for each in sums), sum(each.repairs for each in sums)
    drained, in_jobs = sum(each.gpu_hours for each in sums), sum(run.gpu_hours for run in runs)
    return Figures(
        faults=faults,
        node_days=hours / 24,
        faults_per_1000_node_days=faults * 24_000 / hours if hours else None,
        mtbf_hours=hours / faults if faults else None,
        repairs=repairs,
        mttr_hours=sum(each.repair_hours for each in sums) / repairs if repairs else None,
        unrepaired=sum(each.unrepaired for each in sums),
        availability=max(1 - sum(each.node_hours for each in sums) / hours, 0) if hours else None,
        jobs_interrupted=len(runs),
        gpu_hours_lost=drained + in_jobs,
        gpu_hours_drained=drained,
        gpu_hours_in_jobs=in_jobs,
    )


def _jobs_lost(runs: Iterable[Run], key: Callable[[Run], K]) -> dict[K, JobsLost]:
    totals = {
        name: JobsLost(len(own), sum(run.gpu_hours for run in own))
        for name, own in grouped(runs, key).items()
    }
    return dict(sorted(totals.items(), key=lambda item: -item[1].gpu_hours_lost))


def _folded(names: Iterable[str]) -> str:
    return shorten(fold(names), 200)
