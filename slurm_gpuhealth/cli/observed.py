"""The `observed` command."""

from collections.abc import Sequence
from typing import Optional

import click

from slurm_gpuhealth.cli.options import json_option, nodes_option, settings, since_option
from slurm_gpuhealth.cli.render import format_time, print_json, print_table, report_missing
from slurm_gpuhealth.fleet.observed import CheckSummary, Summary, summarize
from slurm_gpuhealth.model.codec import encode
from slurm_gpuhealth.model.text import pluralize, printable, shorten
from slurm_gpuhealth.slurm.hostlist import fold


@click.command()
@since_option("14d")
@nodes_option()
@json_option
def observed(since: float, nodes: Optional[Sequence[str]], as_json: bool) -> None:
    """Show what observe mode would have drained, stopped and requeued.

    It sums up the fleet by check. Then it gives the settings that silence each of those checks,
    and the settings that enforce the quiet ones.

    \b
    Examples:
      gpuhealth observed
      gpuhealth observed --since 7d -w gpu[001-064] --json
    """
    fleet, summary = summarize(settings(), nodes, since)
    missing = report_missing(fleet)
    if as_json:
        print_json(encode(summary) | missing)
        return
    _print_coverage(summary)
    if summary.checks:
        headings = ("Check", "Nodes", "Now", "Drains", "Stops", "Requeues", "Last", "Which")
        print_table(headings, map(_row, summary.checks))
        click.echo()
        print_table(("Check", "Example"), ((each.check, each.example) for each in summary.checks))
        click.echo("\n# Only for a check that was wrong, add its line to the end of the config:")
        click.echo(summary.silence_config, nl=False)
    elif summary.quiet:
        click.echo("They would have drained no node, and stopped or requeued no job.")
    if summary.quiet:
        click.echo("\n# To enforce the checks that were quiet, add this to the end of the config:")
        click.echo(summary.enforce_config, nl=False)
    elif summary.observing:
        click.echo("\n# No check is known to have been quiet.")


def _print_coverage(summary: Summary) -> None:
    count = pluralize(len(summary.observing), "node")
    click.echo(f"Since {format_time(summary.since)}, with {count} now in observe mode.")
    for what, names in (
        ("In enforce mode", summary.enforcing),
        ("With no fresh report that names their mode", summary.unknown),
    ):
        if names:
            click.echo(printable(f"{what}: {shorten(fold(names), 200)}"))
    click.echo()


def _row(summary: CheckSummary) -> list[str]:
    jobs = (summary.stops, summary.requeues)
    return [
        summary.check,
        *map(str, (len(summary.nodes), len(summary.now), summary.drains)),
        *(f"{count}+" if count and summary.at_least else str(count) for count in jobs),
        format_time(summary.last),
        shorten(fold(summary.nodes), 60),
    ]
