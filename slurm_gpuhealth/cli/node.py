"""The `check` and `snapshot` commands."""

from collections.abc import Sequence
from typing import Optional

import click

from slurm_gpuhealth.checks.overrides import Overrides
from slurm_gpuhealth.cli.options import json_option, node_context, settings
from slurm_gpuhealth.cli.remote import over_ssh
from slurm_gpuhealth.cli.render import (
    fold_numbers,
    health_document,
    print_health,
    print_json,
)
from slurm_gpuhealth.collectors.live import take_snapshot
from slurm_gpuhealth.collectors.saved import snapshot_document
from slurm_gpuhealth.model.finding import HealthReport
from slurm_gpuhealth.model.text import printable
from slurm_gpuhealth.node.check import check_node
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.drain import drain_manually
from slurm_gpuhealth.node.ticket import KERNEL_LOG, TicketReport, check_files


@click.command()
@click.option(
    "--from",
    "sources",
    metavar="FILE...",
    multiple=True,
    help="Check one node's files: bug reports, snapshots, kernel logs, or the output of "
    "nvidia-smi, lspci or ibstat. - is standard input.",
)
@click.argument("more_sources", nargs=-1, metavar="")
@click.option("--baseline", metavar="FILE", help="The snapshot of a good node of this kind.")
@click.option("--active", is_flag=True, help="Also make a CUDA context on each free GPU.")
@click.option("--drain", is_flag=True, help="Drain this node if a check fails.")
@click.option("-v", "--verbose", is_flag=True, help="Name the checks that could not be run.")
@json_option
@over_ssh(instead=("sources", "more_sources"))
def check(
    sources: tuple[str, ...],
    more_sources: tuple[str, ...],
    baseline: Optional[str],
    active: bool,
    drain: bool,
    verbose: bool,
    as_json: bool,
) -> None:
    """Check this node's GPUs, or the files of a ticket.

    Exits 1 if the node should be drained. Changes nothing in Slurm without --drain.

    \b
    Examples:
      gpuhealth check
      gpuhealth check --active -w gpu017
      gpuhealth check --baseline good-node.json --drain
      ssh gpu017 nvidia-smi -q -x | gpuhealth check --from -
    """
    if more_sources and not sources:
        raise click.UsageError(f"files go after --from, as in --from {printable(more_sources[0])}")
    if active and sources:
        raise click.UsageError("--active tests this node, so it cannot go with --from")
    context = node_context()
    if sources:
        overrides = context.overrides() if drain else Overrides(context.config.checks)
        ticket = check_files(sources + more_sources, baseline, overrides)
        health = ticket.health
        _show_ticket(ticket, sources + more_sources, verbose, as_json)
    else:
        health = check_node(context, baseline)
        if active:
            health = _with_active_test(context, health)
        if as_json:
            print_json(health_document(health))
        else:
            print_health(health, context.config.node, verbose)
    faults = health.report.faults
    if drain and faults:
        click.echo(drain_manually(context, faults, None if sources else health), err=as_json)
    click.get_current_context().exit(1 if faults else 0)


@click.command()
@json_option
@over_ssh()
def snapshot(as_json: bool) -> None:
    """Print all that can be read of this node, as JSON.

    A good node's snapshot is a baseline for every node of its kind.

    \b
    Examples:
      gpuhealth snapshot > /etc/slurm/h100-baseline.json
      gpuhealth check --from /etc/slurm/h100-baseline.json
    """
    print_json(snapshot_document(take_snapshot(settings())))


def _show_ticket(ticket: TicketReport, paths: Sequence[str], verbose: bool, as_json: bool) -> None:
    if as_json:
        parts = {"judged": ticket.judged, "not_found": ticket.not_found}
        print_json({**health_document(ticket.health), **parts})
        return
    xids = ", ".join(map(str, ticket.job_xids))
    notes = (
        ("Judged", ", ".join(ticket.judged)),
        ("Not found", ", ".join(ticket.not_found).replace(KERNEL_LOG, "any kernel record")),
        ("Also seen", xids and f"Xid {xids}, which can explain a failed job and drains nothing"),
    )
    title = paths[0] if len(paths) == 1 else f"{len(paths)} files"
    print_health(ticket.health, title, verbose, [f"{name}: {text}" for name, text in notes if text])


def _with_active_test(context: Context, health: HealthReport) -> HealthReport:
    from slurm_gpuhealth.diag.run import with_active_test  # slow to import

    health, results = with_active_test(context, health)
    skipped: dict[str, list[Optional[int]]] = {}
    for result in results:
        if result.outcome == "skipped":
            skipped.setdefault(result.detail, []).append(result.gpu)
    for why, gpus in skipped.items():
        which = "" if None in gpus else f" on GPU {fold_numbers([gpu or 0 for gpu in gpus])}"
        click.echo(printable(f"gpuhealth: no active test{which}: {why}"), err=True)
    return health
