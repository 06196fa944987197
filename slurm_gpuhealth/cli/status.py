"""The `status` command."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Optional

import click

from slurm_gpuhealth import __version__
from slurm_gpuhealth.cli.options import (
    ForgottenFlag,
    fleet_options,
    given_config,
    settings,
    since_option,
)
from slurm_gpuhealth.cli.render import (
    Cell,
    format_time,
    print_json,
    print_table,
    report_missing,
    status_text,
)
from slurm_gpuhealth.fleet.incidents import Incident
from slurm_gpuhealth.fleet.status import STATUSES, Group, Overview, overview
from slurm_gpuhealth.model.codec import encode
from slurm_gpuhealth.model.report import FleetNode
from slurm_gpuhealth.model.text import pluralize, shorten
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.settings import working_settings
from slurm_gpuhealth.slurm.hostlist import fold

_NODE_KEYS = ("name", "status", "reason", "cause", "step", "out", "since")
_MOST_SMALL_INCIDENTS = _MOST_STRAGGLERS = 10


@click.command(cls=ForgottenFlag)
@fleet_options
@since_option("24h")
@click.option("--own-report", is_flag=True, help="Print this node's report, as --live asks for it.")
def status(
    nodes: Optional[Sequence[str]], live: bool, as_json: bool, since: float, own_report: bool
) -> None:
    """Show which nodes are drained and why, and the scope of each incident.

    A node is ok, warn, fail (a fault, drained or not) or stale (no fresh report). --since bounds
    the incidents and the GPU-hours lost.

    \b
    Examples:
      gpuhealth status
      gpuhealth status --since 7d --json
      gpuhealth status --live -w gpu[001-016]
    """
    if own_report:
        from slurm_gpuhealth.fleet.live import current_report  # slow to import

        click.echo(current_report(Context(working_settings(given_config()))), nl=False)
        return
    summary = overview(settings(), nodes, live, since)
    missing = report_missing(summary.fleet)
    if as_json:
        print_json(_document(summary) | missing)
    elif summary.fleet.nodes:
        _show(summary, since)
    else:
        click.echo("No node is known: there is no report, and no node state from Slurm.")


def _document(summary: Overview) -> dict[str, Any]:
    return {
        "nodes": list(map(_node_document, summary.fleet.nodes)),
        "remarks": [{"nodes": names, "text": text} for text, names in summary.remarks.items()],
        "incidents": [
            {
                "scope": incident.scope,
                "block": incident.block,
                "nodes": sorted(incident.nodes),
                "gpu": incident.hits[0].gpu if incident.scope == "gpu" else None,
                "causes": incident.causes,
                "faults": len(incident.hits),
                "start": incident.hits[0].time,
                "end": incident.hits[-1].time,
                "shared": [encode(trait) for trait in incident.shared],
            }
            for incident in summary.incidents
        ],
        "stragglers": [straggler._asdict() for straggler in summary.stragglers],
        "gpu_hours_lost": {key: round(hours, 2) for key, hours in encode(summary.lost).items()},
    }


def _node_document(node: FleetNode) -> dict[str, Any]:
    report = node.report
    return {key: getattr(node, key) for key in _NODE_KEYS} | {
        "release": report and report.release,
        "observing": report and report.observing,
        "bad_config": report and report.has_bad_config,
    }


def _oddities(nodes: Sequence[FleetNode]) -> dict[str, list[str]]:
    """Return the nodes that observe, run another release or have a bad config, by their words."""
    found: dict[str, list[str]] = {}
    for report in (node.report for node in nodes if node.report):
        if report.observing:
            found.setdefault("in observe mode", []).append(report.node)
        if report.release != __version__:
            words = f"gpuhealth {report.release}, and this host has {__version__}"
            found.setdefault(words, []).append(report.node)
        if report.has_bad_config:
            found.setdefault("bad config; `gpuhealth config` checks it", []).append(report.node)
    return found


def _show(summary: Overview, since: float) -> None:
    columns = zip(*map(_row, summary.groups))
    print_table((), zip(*filter(any, columns)))
    nodes, lost = summary.fleet.nodes, summary.lost
    if remarks := summary.remarks | _oddities(nodes):
        click.echo()
        print_table((), ([fold(names), shorten(words, 300)] for words, names in remarks.items()))
    counts = Counter(node.status for node in nodes)
    states = ", ".join(f"{counts[name]} {name}" for name in reversed(STATUSES) if counts[name])
    out = sum(node.out for node in nodes)
    click.echo(f"\n{pluralize(len(nodes), 'node')}: {states}; {out} drained or down.")
    click.echo(
        f"GPU-hours lost since {format_time(since)}: {sum(lost):,.1f}"
        f" ({lost.drained:,.1f} drained, {lost.failed_jobs:,.1f} in failed jobs)."
    )
    if stragglers := summary.stragglers:
        click.echo()
        rows = ([node, str(job), how] for job, node, how in stragglers[:_MOST_STRAGGLERS])
        print_table(("Straggler", "Job", "Under load"), rows)
        if len(stragglers) > _MOST_STRAGGLERS:
            click.echo(f"{len(stragglers) - _MOST_STRAGGLERS} more; --json has all.")
    wide = sum(incident.scope in ("cluster", "block") for incident in summary.incidents)
    small = sorted(summary.incidents[wide:], key=lambda incident: -incident.hits[-1].time)
    shown = [*summary.incidents[:wide], *small[:_MOST_SMALL_INCIDENTS]]
    if shown:
        click.echo()
        print_table(
            ("Incident scope", "Nodes", "From", "Cause", "In common"), map(_incident, shown)
        )
    if len(shown) < len(summary.incidents):
        click.echo(
            f"{len(summary.incidents) - len(shown)} more of one node or GPU; --json has all."
        )


def _row(group: Group) -> list[Cell]:
    reason = group.reason
    if example := group.example:
        reason = f"{group.cause} on {len(group.nodes)} nodes, such as {example}: {group.detail}"
    where = "in service" if group.status != "ok" and group.nodes[0].slurm else ""
    if group.nodes[0].out:
        times = group.out_since
        where = f"out since {format_time(times[0])[:-3]}" if times else "out"
        where += " or later" if times and times[-1] - times[0] > 60 else ""
    return [
        fold(node.name for node in group.nodes),
        status_text(group.status),
        where,
        shorten(reason, 300),
    ]


def _incident(incident: Incident) -> list[str]:
    place = {"block": f"block {incident.block}", "gpu": f"GPU{incident.hits[0].gpu}"}
    nodes = incident.nodes
    shared = (
        f"{trait.name} {trait.value} ({trait.affected} of these {len(nodes)},"
        f" {trait.others} of {trait.others_total} others)"
        for trait in incident.shared
    )
    return [
        place.get(incident.scope, incident.scope),
        fold(nodes),
        format_time(incident.hits[0].time),
        ", ".join(incident.causes[:4]),
        "; ".join(shared),
    ]
