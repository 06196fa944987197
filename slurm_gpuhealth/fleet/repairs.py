"""List the GPUs that wait for a replacement, and the admins' notes on nodes."""

from collections.abc import Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet.load import load_reports
from slurm_gpuhealth.fleet.requests import Addressed, with_requests
from slurm_gpuhealth.model.finding import ReportFinding
from slurm_gpuhealth.model.report import Fleet, FleetNode, Report
from slurm_gpuhealth.model.request import Request
from slurm_gpuhealth.node.drain_rules import hold_of
from slurm_gpuhealth.state.requests import NOTES


class Rma(NamedTuple):
    node: str
    hold: str  # "rma", or "quarantine", where the slot may be at fault instead
    since: Optional[float]
    gpu: Optional[int]
    model: Optional[str]
    serial: Optional[str]
    node_serial: Optional[str]
    check: str
    notes: list[str]


def notes_on(name: str, notes: Sequence[Addressed], since: Optional[float] = None) -> list[Request]:
    return [note for note, nodes in notes if name in nodes and note.time >= (since or 0)]


def open_rmas(
    config: Config, nodes: Optional[Sequence[str]], live: bool
) -> tuple[Fleet, list[Rma]]:
    """Return a row for each GPU at fault in a node that is held until its hardware is replaced."""
    fleet = load_reports(config, nodes, live, ("gpus", "faults"))
    fleet, notes = with_requests(config, fleet, NOTES)
    found = [rma for node in fleet.nodes for rma in _rmas(node, notes)]
    return fleet, sorted(found, key=lambda rma: rma.since or 0)


def _rmas(node: FleetNode, notes: Sequence[Addressed]) -> list[Rma]:
    report = node.report
    hold = report and (report.hold or hold_of(report.step))
    if not report or not node.out or hold not in ("rma", "quarantine"):
        return []
    texts = [note.text for note in notes_on(node.name, notes, node.since)]
    faults = {row.gpu: row for row in reversed(_faults(report))}
    # A fault of the whole node, as when the GPU is pulled for its RMA, is no second case.
    rows = [row for row in faults.values() if row.gpu is not None] or faults.values()
    model = report.setup.model
    return [
        Rma(
            node.name, hold, node.since, row.gpu, model, row.serial, report.serial, row.check, texts
        )
        for row in rows
    ]


def _faults(report: Report) -> list[ReportFinding]:
    if not report.is_of_first_release:
        return [row for row in report.findings if row.severity == "fail"]
    last = next((fault for fault in reversed(report.faults) if fault.name == report.cause), None)
    serial = next((gpu.serial for gpu in report.gpus if last and gpu.uuid == last.uuid), None)
    return [ReportFinding(report.cause, gpu=last.gpu if last else None, serial=serial)]
