"""Run a trace of node faults through the rules for repeat offenders, probation and the breaker.

The trace is InfiniteHBD-Trace's fault_trace.json, or one of its form. docs/performance.md has
the method and what follows from the figures.
"""

import argparse
import json
import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

from slurm_gpuhealth.config.schema import Breaker, Recovery
from slurm_gpuhealth.model.clock import DAY, HOUR, MINUTE, within
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.finding import PREFIX
from slurm_gpuhealth.model.slurm import NodeState
from slurm_gpuhealth.node.limits import breaker_limit, breaker_room
from slurm_gpuhealth.node.strikes import count_faults, is_repeat_offender
from slurm_gpuhealth.util.textfile import read_text

REPEAT_SECONDS = 30 * DAY  # a fault this soon after the node's last repair is a repeat
DEGRADED_WORDS = ("width low", "speed low", "bandwidth low", "temperature high", "link down")


class Outage(NamedTuple):
    node: str
    start: float  # seconds
    end: float
    part: str  # "GPU", "FAN", ...
    degraded: bool = False


class Trace(NamedTuple):
    nodes: dict[str, list[Outage]]  # each in order; a node that never failed is absent
    size: int
    end: float

    @property
    def outages(self) -> list[Outage]:
        found = (fault for own in self.nodes.values() for fault in own)
        return sorted(found, key=lambda fault: fault.start)


class Quarantines(NamedTuple):
    begun: int
    avoided: int  # faults that began while the node was held
    avoided_if_repaired: int
    node_days: float  # held, when the trace has the node in service
    node_days_if_repaired: float


class Trips(NamedTuple):
    trips: int
    faults: int  # that met a breaker which was on
    degraded: int  # of those, the ones that would have stayed in service


def read_trace(path: str, size: int) -> Trace:
    """Load a trace. Overlapping faults of one node are one outage, as they are one drain."""
    try:
        records = json.loads(read_text(path))
        marks = [
            (
                float(record["event_time"]) * DAY,
                str(record["node_id"]),
                {"fault_start": 1, "fault_end": -1}[record["event_type"]],
                _word(record["fault_type"]["Class"]),
                any(words in record["fault_type"]["Desc"].lower() for words in DEGRADED_WORDS),
            )
            for record in records
        ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise GpuHealthError(f"{path}: not a fault trace: {error!r:.100}") from None
    if not marks or not all(math.isfinite(mark[0]) for mark in marks):
        raise GpuHealthError(f"{path}: not a fault trace: no events, or a time that is no number")
    end = max(mark[0] for mark in marks)
    nodes: dict[str, list[Outage]] = {}
    open_faults: dict[str, int] = defaultdict(int)
    for time, node, change, part, degraded in sorted(marks, key=lambda mark: mark[0]):
        before, open_faults[node] = open_faults[node], max(open_faults[node] + change, 0)
        if open_faults[node] and not before:
            nodes.setdefault(node, []).append(Outage(node, time, end, part, degraded))
        elif before and not open_faults[node]:
            nodes[node][-1] = nodes[node][-1]._replace(end=time)
    if not nodes or len(nodes) > size:
        raise GpuHealthError(f"{path}: {len(nodes)} nodes fail in it, and --nodes is {size}")
    return Trace(nodes, size, end)


def _word(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip(" .\t").upper()


def only(trace: Trace, part: str) -> Trace:
    nodes = {
        name: [fault for fault in own if fault.part == part] for name, own in trace.nodes.items()
    }
    return trace._replace(nodes={name: own for name, own in nodes.items() if own})


def gaps(trace: Trace) -> list[float]:
    """Return the time from each repair to the same node's next fault."""
    return [b.start - a.end for own in trace.nodes.values() for a, b in zip(own, own[1:])]


def quarantines(trace: Trace, recovery: Recovery, hold_days: float) -> Quarantines:
    def total(repairs: bool) -> list[float]:
        runs = (
            _hold(own, recovery, hold_days * DAY, repairs, trace.end)
            for own in trace.nodes.values()
        )
        return [sum(column) for column in zip((0, 0, 0), *runs)]

    (count, avoided, seconds), (_, repaired, repaired_seconds) = total(False), total(True)
    return Quarantines(
        int(count), int(avoided), int(repaired), seconds / DAY, repaired_seconds / DAY
    )


def _hold(
    outages: Sequence[Outage], recovery: Recovery, seconds: float, repairs: bool, end: float
) -> tuple[int, int, float]:
    """Return one node's quarantines, faults avoided and seconds lost.

    The trace does not say which GPU failed, so all of a node's faults count as one slot's.
    """
    past: list[Event] = []
    count, avoided, lost = 0, 0, 0.0
    held_until = last_repair = -math.inf
    repaired = False
    for outage in outages:
        repaired = repaired and outage.start - last_repair < REPEAT_SECONDS
        last_repair = outage.end
        if outage.start < held_until or repaired:
            avoided += 1
            continue
        fault = Event(outage.start, "fault", outage.part, "", slot="node")
        offender = is_repeat_offender(count_faults(fault, past, recovery), recovery)
        past.append(fault)
        if offender:
            held_until, repaired = min(outage.end + seconds, end), repairs
            past.append(Event(held_until, "action", "release", ""))
            down = (min(fault.end, held_until) - max(fault.start, outage.end) for fault in outages)
            count, lost = count + 1, lost + held_until - outage.end - sum(max(d, 0) for d in down)
    return count, avoided, lost


def trips(trace: Trace, breaker: Breaker) -> Trips:
    """Replay each fault as a drain in one partition, unless the breaker holds it back."""
    healthy = [NodeState(f"spare{number}") for number in range(trace.size)]
    drained: list[Outage] = []
    count = faults = degraded = 0
    last_met = None
    for outage in trace.outages:
        drained = [fault for fault in drained if fault.end > outage.start]
        nodes = [
            NodeState(fault.node, drained=True, reason=f"{PREFIX}fault", reason_time=fault.start)
            for fault in drained
        ]
        is_on = breaker_room(nodes + healthy[len(nodes) :], outage.node, breaker, outage.start) <= 0
        if is_on:
            count += not within(last_met, outage.start, breaker.minutes * MINUTE)
            faults, degraded, last_met = faults + 1, degraded + outage.degraded, outage.start
        if not (is_on and outage.degraded):
            drained.append(outage)
    return Trips(count, faults, degraded)


def days_in_service(trace: Trace) -> float:
    return (trace.size * trace.end - sum(fault.end - fault.start for fault in trace.outages)) / DAY


def probation(trace: Trace, after_hours: float, hours: float) -> tuple[int, float]:
    """Return the faults and the node-days in service in this period after a repair."""
    faults, seconds = 0, 0.0
    for own in trace.nodes.values():
        for outage, following in zip(own, [*own[1:], None]):
            gap = (following.start if following else trace.end) - outage.end
            faults += following is not None and after_hours * HOUR <= gap < hours * HOUR
            seconds += max(min(gap, hours * HOUR) - after_hours * HOUR, 0)
    return faults, seconds / DAY


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n## {title}\n")
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, row))} |")


def _ratio(amount: float, per: float, digits: int = 1) -> str:
    return f"{amount / per:.{digits}f}" if per else "-"


def _quarantine_table(title: str, trace: Trace, grid: Iterable[tuple[int, float, float]]) -> None:
    def row(faults: int, days: float, hold: float) -> Sequence[object]:
        got = quarantines(trace, Recovery(repeat_faults=faults, repeat_days=days), hold)
        plain = (got.avoided, f"{got.node_days:.0f}", _ratio(got.node_days, got.avoided))
        repaired = (got.avoided_if_repaired, f"{got.node_days_if_repaired:.0f}")
        return (f"{faults} in {days:g} days", f"{hold:g}", got.begun, *plain, *repaired)

    headings = ("Rule", "Days held", "Quarantines", "Avoided", "Node-days", "Node-days each")
    if_repaired = ("Avoided if repaired", "Node-days if repaired")
    repeats = sum(gap < REPEAT_SECONDS for gap in gaps(trace))
    title = f"{title} ({len(trace.outages)} faults, {repeats} repeats)"
    table(title, headings + if_repaired, (row(*settings) for settings in grid))


def report(trace: Trace, hold_days: float) -> None:
    total, served = len(trace.outages), days_in_service(trace)
    print(f"{total} faults on {len(trace.nodes)} of {trace.size} nodes", end=" ")
    print(f"in {trace.end / DAY:.0f} days; one in {served / total:.0f} node-days of service")

    default = Recovery()
    rules = list(product((2, 3, 4, 5), (7, 30, 90), [hold_days]))
    _quarantine_table("Repeat offenders", trace, rules)
    _quarantine_table("Repeat offenders, GPU faults only", only(trace, "GPU"), rules)
    holds = product([default.repeat_faults], [default.repeat_days], (1, 3, 7, 14))
    _quarantine_table("How long a quarantine lasts", trace, holds)

    rows: list[Sequence[object]] = []
    edges = (0, 1, 6, 24, 72, 168, 720)
    for after, hours in zip(edges, edges[1:]):
        faults, days = probation(trace, after, hours)
        share = probation(trace, 0, hours)[0] / total
        risk = _ratio(faults * served, days * total)
        rows.append((f"{after} to {hours}", faults, risk, f"{share:.0%}"))
    risks = ("Hours after a repair", "Faults", "Times the mean rate", "Share of all, so far")
    table("Probation", risks, rows)

    rows = []
    for percent, minutes in product((0, 2, 3, 5, 10, 20), (60, 360, 1440)):
        breaker = Breaker(percent=percent, minutes=minutes)
        rows.append((percent, breaker_limit(breaker, trace.size), minutes, *trips(trace, breaker)))
    headings = ("Per cent", "Nodes", "Minutes", "Trips", "Faults while on", "Kept in service")
    table("The breaker", headings, rows)

    rows = []
    for size, floor in product((20, 50), (2, 3, 5)):
        breaker = Breaker(min_nodes=floor, percent=0)
        counts = [trips(part, breaker) for part in partitions(trace, size)]
        rows.append((size, floor, *map(sum, zip(*counts))))
    table("The breaker's floor", ("Partition", "Nodes", "Trips", *headings[-2:]), rows)


def partitions(trace: Trace, size: int) -> list[Trace]:
    """Deal the nodes out in turn, by name. The trace does not say which are neighbours."""
    count, names = math.ceil(trace.size / size), sorted(trace.nodes)
    return [
        Trace({name: trace.nodes[name] for name in names[first::count]}, size, trace.end)
        for first in range(count)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", metavar="TRACE.json")
    parser.add_argument("--nodes", type=int, default=400, help="in the cluster (default: 400)")
    parser.add_argument(
        "--hold-days", type=float, default=3, help="a quarantine adds to a repair (default: 3)"
    )
    arguments = parser.parse_args()
    if not arguments.hold_days >= 0:
        parser.error("--hold-days: expected 0 or more")
    try:
        report(read_trace(arguments.trace, arguments.nodes), arguments.hold_days)
    except GpuHealthError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
