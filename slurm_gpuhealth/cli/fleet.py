"""The `lemons` and `report` commands."""

from collections.abc import Sequence
from typing import Optional

import click

from slurm_gpuhealth.cli.options import (
    fleet_options,
    settings,
    since_option,
)
from slurm_gpuhealth.cli.render import (
    format_time,
    print_json,
    report_missing,
)
from slurm_gpuhealth.fleet import lemons as fleet_lemons
from slurm_gpuhealth.fleet.html.page import make_page
from slurm_gpuhealth.fleet.lemons import Lemon
from slurm_gpuhealth.model.codec import encode
from slurm_gpuhealth.model.text import pluralize, printable
from slurm_gpuhealth.slurm.hostlist import fold


@click.command()
@fleet_options
def lemons(nodes: Optional[Sequence[str]], live: bool, as_json: bool) -> None:
    """Find nodes and GPUs that fail more than chance explains.

    It weighs the last 13 weeks' faults and failed multi-node jobs against how much each ran, and
    says whether to return a GPU or repair a host.

    \b
    Examples:
      gpuhealth lemons
      gpuhealth lemons -w gpu[001-064] --json
    """
    fleet, found = fleet_lemons.lemons(settings(), nodes, live)
    missing = report_missing(fleet)
    if as_json:
        print_json(
            {"lemons": [encode(lemon) | {"action": lemon.action} for lemon in found]} | missing
        )
        return
    for lemon in found:
        click.echo("\n  ".join(map(printable, _lines(lemon))) + "\n")
    reported = [node.report for node in fleet.nodes if node.report]
    faults = pluralize(sum(len(report.faults) for report in reported), "fault")
    verdict = pluralize(len(found), "lemon") if found else "No lemons"
    click.echo(f"{verdict}, from {faults} on {pluralize(len(reported), 'node')}.")


@click.command()
@click.option(
    "-o", "--output", metavar="F.html", required=True, help="The page; - is standard output."
)
@since_option("30d")
@fleet_options
def report(
    output: str, since: float, nodes: Optional[Sequence[str]], live: bool, as_json: bool
) -> None:
    """Write the fleet's health as one self-contained HTML page.

    It shows a map of the nodes by block, what needs attention, faults over time and by cause,
    lemons, and the figures of stats. A click on a node shows its details. With -w, the page says
    that it is partial, and blocks and lemons are still judged with the whole fleet.

    \b
    Examples:
      gpuhealth report --output fleet.html
      gpuhealth report --output week.html --since 7d -w gpu[001-064]
    """
    piped = output == "-"
    if piped and as_json:
        raise click.UsageError("--output - cannot go with --json")
    fleet, page = make_page(settings(), None if piped else output, since, nodes, live)
    missing = report_missing(fleet)
    if piped:
        click.echo(page, nl=False)
    elif as_json:
        print_json({"output": output, "node_count": len(fleet.nodes), "bytes": len(page)} | missing)
    else:
        size = f"{pluralize(len(fleet.nodes), 'node')}, {len(page) / 1000:,.0f} kB"
        click.echo(printable(f"Wrote {output} ({size})."))


def _lines(lemon: Lemon) -> list[str]:
    place = fold(lemon.nodes) + ("" if lemon.gpu is None else f" GPU{lemon.gpu}")
    names = [f"serial {lemon.serial}" if lemon.serial else None, lemon.uuid]
    if lemon.kind == "gpu":
        home = f"now in {lemon.now_in}" if lemon.now_in else "now in no node"
        place = f"GPU that failed on {' and '.join(lemon.nodes)}, {home}"
    else:
        names.append(lemon.bus_id and f"slot {lemon.bus_id}")
    identity = ", ".join(filter(None, names))
    failures = pluralize(lemon.failures, "failed job" if lemon.kind == "jobs" else "fault")
    return [
        f"{place} ({identity})" if identity else place,
        f"{failures} in {lemon.gpu_hours:,.0f} GPU-hours, where {lemon.expected:.2f} are expected"
        f" (p = {lemon.p_value:.0e}): {', '.join(lemon.causes)};"
        f" last at {format_time(lemon.last_time)}",
        lemon.action,
    ]
