"""The `history` and `timeline` commands."""

from collections.abc import Callable, Sequence
from typing import Any, Optional

import click

from slurm_gpuhealth.cli.options import (
    Command,
    ForgottenFlag,
    json_option,
    live_option,
    node_context,
    nodes_option,
    since_option,
)
from slurm_gpuhealth.cli.remote import require_node, run_on_nodes
from slurm_gpuhealth.cli.render import cell, format_time, print_json, print_table, report_missing
from slurm_gpuhealth.fleet.events import events_of
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.node import timeline as node_timeline
from slurm_gpuhealth.node.timeline import Past, own_past


def _selection(command: Command) -> Command:
    job = click.option(
        "--job", type=click.IntRange(1, 1 << 32), metavar="ID", help="Only this job."
    )
    limit = click.option(
        "--limit",
        type=click.IntRange(0, 1 << 32),
        default=1000,
        show_default=True,
        metavar="N",
        help="The newest N events; 0 for all.",
    )
    nodes = nodes_option("Of these nodes, from paths.fleet.")
    return nodes(live_option(job(since_option()(limit(json_option(command))))))


@click.command(cls=ForgottenFlag)
@_selection
def history(**options: Any) -> None:
    """List a node's verdicts on jobs, and what was done to it.

    \b
    Examples:
      gpuhealth history --since 7d
      gpuhealth history -w 'gpu[017-020]' --job 4242 --json
    """
    _show(node_timeline.decisions, **options)


@click.command(cls=ForgottenFlag)
@_selection
def timeline(**options: Any) -> None:
    """Show kernel, counter, check, DCGM and job events in one order.

    With -w, the counters' growth and the kernel's own lines take --live.

    \b
    Examples:
      gpuhealth timeline --since 2h -w gpu017
      gpuhealth timeline --job 4242
    """
    _show(node_timeline.timeline, **options)


def _show(
    choose: Callable[[Past, Optional[float], Optional[int], int], list[Event]],
    nodes: Optional[Sequence[str]],
    live: bool,
    job: Optional[int],
    since: Optional[float],
    limit: int,
    as_json: bool,
) -> None:
    context = node_context()
    config, missing = context.config, {}
    if nodes and (live or not config.paths.fleet):
        run_on_nodes(nodes)
    if nodes:
        fleet, found = events_of(config, nodes, lambda past: choose(past, since, job, limit), limit)
        missing = report_missing(fleet)
    else:
        past = own_past(require_node(context, gpus_will_do=True))
        found = [(config.node, event) for event in choose(past, since, job, limit)]
    if as_json:
        print_json(
            {"events": [event._asdict() | {"node": node} for node, event in found]} | missing
        )
    elif found:
        first = 0 if nodes and len(nodes) > 1 else 1
        headings = ("Node", "Time", "Kind", "What", "Job", "GPU", "Message")
        print_table(headings[first:], ([node, *_row(event)][first:] for node, event in found))
    else:
        click.echo("No events.")
    if found and len(found) == limit:
        click.echo(f"These are the newest {limit}; --limit 0 shows all.", err=True)


def _row(event: Event) -> list[str]:
    numbers = [cell(event.job), cell(event.gpu)]
    repeats = f" ({event.repeats} times)" if event.repeats > 1 else ""
    return [format_time(event.time), event.kind, event.name, *numbers, event.message + repeats]
