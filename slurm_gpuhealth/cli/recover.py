"""The `recover` command."""

from collections.abc import Sequence
from typing import Any, Optional, get_args

import click

from slurm_gpuhealth.cli.options import (
    ForgottenFlag,
    json_option,
    live_option,
    node_context,
    nodes_option,
)
from slurm_gpuhealth.cli.remote import require_node, run_on_nodes
from slurm_gpuhealth.cli.render import (
    finding_documents,
    format_time,
    print_findings,
    print_json,
    report_missing,
)
from slurm_gpuhealth.cli.requests import Result, address, finish, require_slurm
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet.load import load_fleet, load_reports
from slurm_gpuhealth.fleet.requests import about_drains
from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.model.finding import RepairAction, is_ours
from slurm_gpuhealth.model.report import FleetNode
from slurm_gpuhealth.model.request import Repair
from slurm_gpuhealth.model.text import printable
from slurm_gpuhealth.recovery.manual import Plan, make_plan, reported_plan, run_manually

_STATES = {"free": "in service", "resumed": "in service", "ours": "drained", "theirs": "not ours"}


@click.command(cls=ForgottenFlag)
@nodes_option("These nodes, through paths.fleet.")
@live_option
@click.option("--run", is_flag=True, help="Take the steps now; on the node, wait for them.")
@click.option(
    "--allow",
    "approved",
    type=click.Choice(get_args(Repair)),
    multiple=True,
    help="Allow this repair this once, though the config does not.",
)
@json_option
def recover(
    nodes: Optional[Sequence[str]],
    live: bool,
    run: bool,
    approved: Sequence[RepairAction],
    as_json: bool,
) -> None:
    """Show the plan for recovering a node, or run it.

    Only for a node that gpuhealth drained. --run also retries a node that needed a person,
    and exits 1 if the node is still drained afterwards; with -w, the nodes go on at their next
    check. `gpuhealth resume --validate` ends a quarantine.

    \b
    Examples:
      gpuhealth recover
      gpuhealth recover --run --allow reset -w gpu017
    """
    context = node_context()
    if nodes and (live or not context.config.paths.fleet):
        run_on_nodes(nodes, DAY if run else 0)
    if nodes and run:
        finish(_ask(context.config, nodes, approved), as_json)
    if nodes and approved:
        raise click.UsageError("with -w, --allow needs --run or --live")
    if nodes:
        _show_reported(context.config, nodes, as_json)
        return
    require_node(context)
    if run:
        run_manually(context, approved, lambda line: click.echo(printable(line), err=True))
    plan = make_plan(context, () if run else approved)
    if as_json:
        print_json(_document(plan))
    else:
        _show(plan)
    click.get_current_context().exit(1 if run and plan.owner in ("ours", "theirs") else 0)


def _ask(config: Config, nodes: Sequence[str], approved: Sequence[RepairAction]) -> list[Result]:
    def excuse(node: FleetNode) -> Optional[Result]:
        if not node.out:
            return Result(node.name, True, "in service already")
        ours = node.slurm and is_ours(node.slurm.reason)
        return None if ours else Result(node.name, False, "it was not drained by gpuhealth")

    allowed = f"with {' and '.join(approved)} allowed once" if approved else "as the config allows"
    return address(
        config,
        require_slurm(load_fleet(config, nodes, tables=())),
        lambda asked: about_drains("recover", (node.slurm for node in asked), allow=approved),
        f"its recovery goes on at its next check, {allowed}",
        excuse,
    )


def _show_reported(config: Config, nodes: Sequence[str], as_json: bool) -> None:
    fleet = require_slurm(load_reports(config, nodes, False, ("plan",)))
    stale = [f"{node.name}: {node.reason}" for node in fleet.nodes if node.status == "stale"]
    missing = report_missing(fleet._replace(notes=(*fleet.notes, *stale)))
    plans = [reported_plan(node.slurm, node.report) for node in fleet.nodes if node.slurm]
    if as_json:
        documents = list(map(_document, plans))
        print_json({**(documents[0] if len(documents) == 1 else {}), "nodes": documents} | missing)
        return
    for plan in plans:
        _show(plan)


def _document(plan: Plan) -> dict[str, Any]:
    return {
        "node": plan.node.name,
        "state": _STATES[plan.owner],
        "reason": plan.node.reason or None,
        "since": plan.since,
        "findings": finding_documents(plan.findings),
        "tried": plan.tried,
        "hold": plan.hold,
        "bundle": plan.bundle,
        "plan": [step._asdict() for step in plan.steps],
    }


def _show(plan: Plan) -> None:
    name, reason = plan.node.name, plan.node.reason
    if plan.owner == "theirs":
        click.echo(printable(f"{name} was not drained by gpuhealth (reason: {reason})"))
    elif plan.owner != "ours":
        click.echo(f"{name} is in service.")
    else:
        click.echo(printable(f"{name} is drained since {format_time(plan.since)}: {reason}"))
        if plan.findings:
            click.echo()
            print_findings(plan.findings)
        click.echo()
        print_steps(plan)


def print_steps(plan: Plan) -> None:
    if plan.tried:
        click.echo(printable(f"Tried: {', '.join(plan.tried)}"))
    if plan.bundle:
        click.echo(printable(f"Evidence: {plan.bundle}"))
    click.echo("Plan:" if plan.steps else "Plan: its report has none; --live asks the node.")
    for number, step in enumerate(plan.steps, 1):
        click.echo(printable(f"  {number}. {step.what}"))
