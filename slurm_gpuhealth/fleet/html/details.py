"""Pack what the page's script shows of each node into a limited number of bytes."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Optional

from slurm_gpuhealth.fleet.lemons import Lemon
from slurm_gpuhealth.model.clock import HOUR
from slurm_gpuhealth.model.finding import ReportFinding
from slurm_gpuhealth.model.report import Entry, FleetNode, Report, TemperaturePoint
from slurm_gpuhealth.model.text import pluralize, printable, shorten
from slurm_gpuhealth.node.drain_rules import RMA

_MAX_DETAIL_TEXT = 300
_MAX_HOURS = 7 * 24
_UNHEALTHY_WEIGHT = 8  # a lemon, or a node that is not ok, gets this many shares of the budget
_FRAME_BYTES = 60  # of a node whose lists are empty
_SEND_BACK = "send back (RMA)"
_LEMON_MARKS = {"gpu": _SEND_BACK, "slot": "bad slot", "gpu-or-slot": "bad GPU or slot"}

_Mark = tuple[Optional[int], str, str]  # a GPU of the node, a word for its row, and a line


def pack(
    nodes: Sequence[FleetNode], lemons: Sequence[Lemon], since: float, now: float, budget: int
) -> str:
    """Return JSON that is safe inside a script element. To fit the budget, drop old events first.

    panel.js reads it. Each text is stored once, and referred to by its index.
    """
    own_lemons = defaultdict(list)
    for lemon in lemons:
        for name in lemon_nodes(lemon):
            own_lemons[name].append(lemon)

    def weight(node: FleetNode) -> int:
        return 1 if node.status == "ok" and not own_lemons[node.name] else _UNHEALTHY_WEIGHT

    packer = _Packer(since, now)
    packed = {}
    budget -= _FRAME_BYTES * len(nodes)
    shares = sum(map(weight, nodes))
    for node in sorted(nodes, key=weight, reverse=True):
        allowance = (budget - packer.size) * weight(node) // shares
        packed[node.name] = packer.node(node, own_lemons[node.name], packer.size + allowance)
        shares -= weight(node)
    in_order = [packed[node.name] for node in nodes]
    return _json({"time": int(now), "texts": packer.texts, "nodes": in_order})


def out_since(node: FleetNode) -> Optional[float]:
    """Return when the node was drained or set down, if that is known."""
    return node.since if node.out else None


def lemon_nodes(lemon: Lemon) -> set[str]:
    """Return the nodes on which the lemon failed, and the one that holds it today."""
    return {*lemon.nodes, lemon.now_in} if lemon.now_in else set(lemon.nodes)


class _Packer:
    def __init__(self, since: float, now: float) -> None:
        self.texts: list[str] = []
        self.size = 0
        self._index: dict[str, int] = {}
        self._since, self._now = since, now

    def node(self, node: FleetNode, lemons: Sequence[Lemon], limit: int) -> list[Any]:
        report = node.report or Report(node.name, 0)
        events, hourly = _events(report, self._since), _hourly(report.temperatures)
        # These outlast the events, so that a search finds each node that the charts count.
        causes = {fault.name for fault in report.faults if self._since <= fault.time <= self._now}

        def rows(source: Iterator[Sequence[Any]]) -> list[list[Any]]:
            kept = []
            while self.size < limit and (row := next(source, None)):
                kept.append(
                    [self._text(value) if isinstance(value, str) else value for value in row]
                )
                self.size += len(str(kept[-1])) - len(row) + 2  # JSON has no spaces
            return kept

        facts = rows(iter([_facts(node, report, sorted(causes))]))
        marks = rows(chain(_lemon_marks(report, lemons), _finding_marks(node, report)))
        recent = rows(iter(events[:3]))
        gpus = rows(_gpus(report))
        temperatures = rows(iter([hourly]))
        older = rows(iter(events[3:]))
        unshown = (
            len(events) - len(recent) - len(older),
            len(report.gpus) - len(gpus),
            0 if temperatures else len(report.temperatures),
        )
        return [facts, marks, temperatures, gpus, recent + older, *unshown]

    def _text(self, text: str) -> int:
        if text not in self._index:
            self._index[text] = len(self.texts)
            self.texts.append(printable(text))
            self.size += len(_json(self.texts[-1])) + 1
        return self._index[text]


def _short(text: Optional[str]) -> str:
    return shorten(text or "", _MAX_DETAIL_TEXT)


def _facts(node: FleetNode, report: Report, causes: Sequence[str]) -> Sequence[Any]:
    setup = report.setup
    parts = (
        setup.model and f"{setup.gpus} \N{MULTIPLICATION SIGN} {setup.model}",
        setup.product,
        setup.driver and f"driver {setup.driver}",
        setup.vbios and f"VBIOS {setup.vbios}",
        setup.bios and f"BIOS {setup.bios}",
        setup.kernel and f"kernel {setup.kernel}",
        setup.nic_firmware and f"NIC firmware {setup.nic_firmware}",
        node.report and f"gpuhealth {report.release}{', observing' * report.observing}",
    )
    return (
        _short(node.reason),
        _short(node.step),
        node.slurm.state if node.slurm else "",
        _short(", ".join(filter(None, parts))),
        _short(report.serial),
        _short(node.cause),
        _short(", ".join(causes)),
        int(report.time),
        int(out_since(node) or 0),
    )


def _finding_marks(node: FleetNode, report: Report) -> Iterator[_Mark]:
    findings = report.findings
    if not findings and report.status == "fail":  # the first release lists none
        last = [fault for fault in report.faults if fault.name == report.cause][-1:]
        findings = tuple(ReportFinding(fault.name, gpu=fault.gpu) for fault in last)
    for finding in findings:
        # Once a GPU is replaced, another has its index.
        same = (
            gpu.gpu
            for gpu in report.gpus
            if (gpu.serial == finding.serial if finding.serial else gpu.gpu == finding.gpu)
        )
        send_back = report.step == RMA and finding.check == report.cause
        mark = _SEND_BACK if send_back else "" if finding.cleared else finding.check
        what = finding.check + ("" if finding.gpu is None else f" GPU{finding.gpu}")
        line = f"{what} {finding.message}; {finding.action}"
        if finding.cleared:
            line = f"No longer seen: {what} {finding.message}"
        elif (len(findings) == 1 and finding.check == node.cause) or not finding.message:
            line = ""  # the reason says it
        yield next(same, None), mark, _short(line)


def _lemon_marks(report: Report, lemons: Sequence[Lemon]) -> Iterator[_Mark]:
    for lemon in lemons:
        # A GPU that has moved has another index than where it failed.
        here = (
            gpu.gpu
            for gpu in report.gpus
            if (
                gpu.uuid == lemon.uuid
                if lemon.uuid
                else lemon.bus_id and gpu.bus_id == lemon.bus_id
            )
        )
        index, part = next(here, None), lemon.serial or lemon.uuid or lemon.bus_id or "the node"
        if lemon.uuid and index is None:
            part = f"GPU {part}, now in {lemon.now_in or 'no node'}"
        elif index is not None:
            part = f"GPU{index}, {part}"
        failures = f"{pluralize(lemon.failures, 'failure')} ({', '.join(lemon.causes[:4])})"
        line = f"Lemon: {part}: {failures}; {lemon.action}"
        yield index, _LEMON_MARKS.get(lemon.kind, ""), _short(line)


def _hourly(readings: Sequence[TemperaturePoint]) -> Sequence[Any]:
    """Return the last hour's number, and two hex digits for each hour up to it; 00 for none."""
    by_hour = {int(point.time // HOUR): min(point.celsius, 255) for point in readings}
    if not by_hour:
        return ()
    last = max(by_hour)
    hours = range(max(min(by_hour), last - _MAX_HOURS + 1), last + 1)
    return last, bytes(by_hour.get(hour, 0) for hour in hours).hex()


def _gpus(report: Report) -> Iterator[Sequence[Any]]:
    for gpu in report.gpus:
        place = f"{gpu.slot} ({gpu.bus_id})" if gpu.slot and gpu.bus_id else gpu.slot or gpu.bus_id
        place, identity = _short(place), _short(gpu.serial or gpu.uuid)
        yield gpu.gpu, place, identity, gpu.celsius, gpu.loaded_celsius, int(gpu.missing)


def _events(report: Report, since: float) -> list[Sequence[Any]]:
    """Return the node's events, newest first."""
    failures = [
        Entry(job.time, f"job failed: {job.category}", job.cause, job.gpu, job=job.id)
        for job in report.jobs
        if job.proven or job.may_be_node_fault
    ]
    kinds = ((1, report.faults), (0, failures), (0, report.actions))
    timed = [(entry, fault) for fault, entries in kinds for entry in entries if entry.time >= since]
    timed.sort(key=lambda pair: pair[0].time)
    return [
        (int(entry.time), fault, _short(entry.name), _short(entry.message), entry.gpu, entry.job)
        for entry, fault in reversed(timed)
    ]


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
