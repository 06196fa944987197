"""The `node` command: one node on one screen."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import click

from slurm_gpuhealth.cli.options import (
    json_option,
    live_option,
    named_nodes,
    node_context,
    nodes_option,
)
from slurm_gpuhealth.cli.recover import print_steps
from slurm_gpuhealth.cli.remote import require_node
from slurm_gpuhealth.cli.render import (
    cell,
    format_time,
    print_findings,
    print_json,
    print_table,
    report_missing,
    status_text,
)
from slurm_gpuhealth.cli.repairs import note_document, print_notes
from slurm_gpuhealth.cli.silence import print_silences
from slurm_gpuhealth.fleet import requests
from slurm_gpuhealth.fleet.events import report_events
from slurm_gpuhealth.fleet.load import load_fleet
from slurm_gpuhealth.fleet.repairs import notes_on
from slurm_gpuhealth.fleet.requests import Asked, FleetSilence
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.finding import PREFIX
from slurm_gpuhealth.model.report import FleetNode, Report
from slurm_gpuhealth.model.request import Request
from slurm_gpuhealth.model.text import pluralize, printable
from slurm_gpuhealth.recovery.manual import reported_plan
from slurm_gpuhealth.slurm.hostlist import fold
from slurm_gpuhealth.state.requests import NOTES, REQUESTS

_EVENTS, _JOBS, _NOTES = 8, 5, 3  # the newest, so that it stays one screen


class _View(NamedTuple):
    node: FleetNode
    report: Report
    silences: Sequence[FleetSilence]
    asked: Optional[Asked]
    notes: Sequence[Request]
    jobs: Sequence[Event]  # that a fault of the node ended or stopped
    events: Sequence[Event]


@click.command("node")
@click.argument("sets", nargs=-1, metavar="[NAME]")
@nodes_option("The same as NAME.")
@live_option
@json_option
def node_view(
    sets: Sequence[str], nodes: Optional[Sequence[str]], live: bool, as_json: bool
) -> None:
    """Show one node: its state, findings, plan, jobs hit, serials, notes and recent events.

    It reads the node's report in paths.fleet, and so works while the node is off.

    \b
    Examples:
      gpuhealth node gpu017
      gpuhealth node gpu017 --json
    """
    context = node_context()
    config = context.config
    names = named_nodes(sets, nodes) or [require_node(context).config.node]
    if len(names) > 1:
        raise click.UsageError(f"name one node; `gpuhealth status -w {fold(names)}` shows several")
    fleet = load_fleet(config, names, live)
    (node,) = fleet.nodes
    if not node.report and not node.slurm and not fleet.skipped:
        why = "Slurm has no such node" if fleet.has_slurm else fleet.slurm_error
        raise GpuHealthError(f"{node.name}: no report, and {why}")
    fleet, addressed = requests.with_requests(config, fleet, REQUESTS)
    fleet, notes = requests.with_requests(config, fleet, NOTES)
    report = node.report or Report(node.name, 0)
    events = report_events(report)
    view = _View(
        node,
        report,
        requests.silences_of(fleet, addressed),
        requests.last_asked(node, addressed),
        notes_on(node.name, notes),
        [event for event in events if event.detail.get("proven") or event.name == "stop-job"],
        [event for event in events if event.kind != "job"],
    )
    missing = report_missing(fleet)
    if as_json:
        print_json(_document(view) | {"skipped": missing["skipped"]})
    else:
        _show(view)


def _document(view: _View) -> dict[str, Any]:
    node, report, asked = view.node, view.report, view.asked
    return {
        **{key: getattr(node, key) for key in ("name", "status", "reason", "out", "since")},
        "state": node.slurm and node.slurm.state,
        "reported_at": node.report and report.time,
        "release": node.report and report.release,
        "observing": report.observing,
        "serial": report.serial,
        **{
            table: [row._asdict() for row in getattr(report, table)]
            for table in ("findings", "plan", "gpus")
        },
        "silences": [entry.silence._asdict() for entry in view.silences],
        "request": asked and {"kind": asked.request.kind, **asked.answer._asdict()},
        "notes": list(map(note_document, view.notes)),
        "jobs": [event._asdict() for event in view.jobs],
        "events": [event._asdict() for event in view.events],
    }


def _show(view: _View) -> None:
    node, report = view.node, view.report
    state = f"out since {format_time(node.since)}" if node.out else "in service"
    if node.slurm:
        state += f" ({node.slurm.state})"
    print_table((), [(node.name, status_text(node.status), state)])
    reason = node.slurm.reason if node.slurm and node.status != "stale" else ""
    for line in filter(None, (reason or node.reason, view.asked and view.asked.words)):
        click.echo(printable(line.removeprefix(PREFIX)))
    if node.report:
        click.echo(printable(_setup(report)))
    if report.standing:
        click.echo()
        print_findings([row._replace(serial=None) for row in report.standing])
    if node.slurm and (plan := reported_plan(node.slurm, node.report)).steps:
        click.echo()
        print_steps(plan)
    if report.gpus:
        click.echo()
        print_table(("GPU", "Serial", "Address", "Slot", "At fault"), _gpu_rows(report))
    for rows, show in ((view.silences, print_silences), (view.notes[-_NOTES:], print_notes)):
        if rows:
            click.echo()
            show(rows)  # type: ignore[arg-type]
    _print_events("Job hit at", view.jobs, _JOBS, node.name)
    _print_events("Event at", view.events, _EVENTS, node.name)


def _setup(report: Report) -> str:
    setup = report.setup
    parts = (
        f"{pluralize(setup.gpus, 'GPU')} {setup.model or ''}".strip(),
        setup.driver and f"driver {setup.driver}",
        report.serial and f"node serial {report.serial}",
        f"gpuhealth {report.release}" + (", observing" if report.observing else ""),
    )
    return f"Checked at {format_time(report.time)}: {', '.join(filter(None, parts))}"


def _gpu_rows(report: Report) -> list[list[str]]:
    faults = [row for row in report.findings if row.severity == "fail" and row.gpu is not None]
    rows = []
    for gpu in report.gpus:
        own = [row.check for row in faults if (row.gpu, row.serial) == (gpu.gpu, gpu.serial)]
        marks = ", ".join((*own, *(["missing"] if gpu.missing else [])))
        rows.append([*map(cell, (gpu.gpu, gpu.serial, gpu.bus_id, gpu.slot)), marks])
    return rows


def _print_events(heading: str, events: Sequence[Event], limit: int, node: str) -> None:
    if not events:
        return
    click.echo()
    rows = (
        (format_time(each.time), each.name, cell(each.job), each.message.removeprefix(PREFIX))
        for each in events[-limit:]
    )
    print_table((heading, "What", "Job", "Message"), rows)
    if len(events) > limit:
        click.echo(printable(f"These are the newest; `gpuhealth history -w {node}` has all."))
