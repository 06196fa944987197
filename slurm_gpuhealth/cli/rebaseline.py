"""The `rebaseline` command."""

import click

from slurm_gpuhealth.cli.options import json_option, node_context
from slurm_gpuhealth.cli.remote import over_ssh
from slurm_gpuhealth.cli.render import finding_documents, print_findings, print_json
from slurm_gpuhealth.model.text import printable
from slurm_gpuhealth.recovery.rebaseline import rebaseline as rebaseline_node


@click.command()
@click.option("-n", "--dry-run", is_flag=True, help="Show what would be accepted; change nothing.")
@json_option
@over_ssh()
def rebaseline(dry_run: bool, as_json: bool) -> None:
    """Accept this node's GPUs, links and ports as they are now.

    Checks compare a node with the best state that it has shown. Run this as root,
    after you took out a GPU, a bridge or a cable on purpose. If the node was drained only for
    that, it returns to service. Exits 1 if a fault remains.

    \b
    Examples:
      gpuhealth rebaseline --dry-run
      gpuhealth rebaseline
    """
    accepted, faults, outcome = rebaseline_node(node_context(), dry_run)
    if as_json:
        documents = {"accepted": finding_documents(accepted), "faults": finding_documents(faults)}
        print_json({**documents, "dry_run": dry_run, "outcome": outcome})
    else:
        for finding in accepted:
            gpu = "" if finding.gpu is None else f" GPU{finding.gpu}"
            verb = "Would accept" if dry_run else "Accepted"
            click.echo(printable(f"{verb}: {finding.check}{gpu} {finding.message}"))
        if not accepted:
            click.echo("No finding ends with this.")
        if faults:
            click.echo("These remain. A baseline or Gres= that no longer fits must be changed too.")
            print_findings(faults)
        if outcome:
            click.echo(printable(outcome))
    click.get_current_context().exit(1 if faults else 0)
