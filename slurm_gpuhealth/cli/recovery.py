"""The `drain` and `resume` commands."""

from collections.abc import Callable, Sequence
from typing import Optional

import click

from slurm_gpuhealth.cli.options import json_option, named_nodes, node_context, nodes_option
from slurm_gpuhealth.cli.remote import require_node
from slurm_gpuhealth.cli.render import print_json, report_missing
from slurm_gpuhealth.cli.requests import Result, address, finish, require_slurm
from slurm_gpuhealth.fleet.load import load_fleet
from slurm_gpuhealth.fleet.requests import about_drains, not_meant
from slurm_gpuhealth.model.report import FleetNode
from slurm_gpuhealth.model.slurm import SlurmError, SlurmUnreachable
from slurm_gpuhealth.model.text import printable
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.recovery.admin import Refused, drain_node, resume_node
from slurm_gpuhealth.recovery.requested_validation import validate_here


@click.command()
@click.argument("sets", nargs=-1, metavar="[NODES]...")
@nodes_option("The same as NODES.")
@click.option("-r", "--reason", required=True, metavar="TEXT", help="Why, for sinfo -R.")
@click.option("--force", is_flag=True, help="Replace another admin's reason.")
@json_option
def drain(
    sets: Sequence[str], nodes: Optional[Sequence[str]], reason: str, force: bool, as_json: bool
) -> None:
    """Drain nodes; this node if none is named.

    The drain is yours: gpuhealth never lifts it or replaces its reason. `gpuhealth resume
    --validate` is the way back. Exits 1 if a node was left as it was.

    \b
    Examples:
      gpuhealth drain --reason "fan noise, ticket 4711"
      gpuhealth drain 'gpu[017-020]' --reason "firmware update"
    """
    context = node_context()
    names = named_nodes(sets, nodes) or [require_node(context).config.node]
    _change_nodes(names, lambda name: drain_node(context, name, reason, force), as_json)


@click.command()
@click.argument("sets", nargs=-1, metavar="[NODES]...")
@nodes_option("The same as NODES.")
@click.option("--validate", is_flag=True, help="Have each run its checks and DCGM first.")
@click.option(
    "--level", type=click.IntRange(1, 4), help="DCGM's level. [default: dcgm.hardware_drain]"
)
@click.option("--wait", is_flag=True, help="Wait for the results of --validate.")
@click.option("--force", is_flag=True, help="Untested, also if faulty, DOWN or another's drain.")
@json_option
def resume(
    sets: Sequence[str],
    nodes: Optional[Sequence[str]],
    validate: bool,
    level: Optional[int],
    wait: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Return nodes to service; this node if none is named.

    By itself it returns a node that gpuhealth drained and that shows no fault now. --validate is
    the way back from any drain, an upgrade or a repair: once idle, each node tests itself, and
    returns only if it passes. It needs no ssh. Exits 1 if a node was left as it was.

    \b
    Examples:
      gpuhealth resume --validate 'gpu[017-020]'
      gpuhealth resume --validate --level 1 --wait -w 'gpu[001-256]'
      gpuhealth resume gpu017 --force
    """
    if validate and force:
        raise click.UsageError("--force skips what --validate asks for; give one of them")
    if not validate and (wait or level):
        raise click.UsageError("--level and --wait go with --validate")
    context = node_context()
    names = named_nodes(sets, nodes) or [require_node(context).config.node]
    if validate:
        finish(_validate(context, names, level or 0, wait), as_json)
    _change_nodes(names, _resumer(context, names, force), as_json)


def _resumer(context: Context, names: Sequence[str], force: bool) -> Callable[[str], str]:
    others = [name for name in names if name != context.config.node]
    if force or not others or not context.config.paths.fleet:
        return lambda name: resume_node(context, name, force)
    fleet = load_fleet(context.config, others, tables=(), with_slurm=False)
    report_missing(fleet)
    reported = {node.name: node for node in fleet.nodes}
    return lambda name: resume_node(context, name, force, reported.get(name))


def _validate(context: Context, names: Sequence[str], level: int, wait: bool) -> list[Result]:
    config = context.config

    if list(names) == [config.node]:
        request = about_drains("validate", [context.slurm.node(config.node)], level=level)
        answer = validate_here(context, request, lambda line: click.echo(line, err=True), wait)
        return [Result(config.node, answer.result != "refused", answer.message)]
    fleet = require_slurm(load_fleet(config, names, tables=()))
    odd = not_meant(fleet.nodes)

    def excuse(node: FleetNode) -> Optional[Result]:
        if node.slurm and node.name in odd:
            why = f"left out, as most of the set is not drained for this: {node.slurm.reason}"
            return Result(node.name, False, f"{why}; to test it, name it apart")
        return None if node.out else Result(node.name, True, "in service already")

    return address(
        config,
        fleet,
        lambda asked: about_drains("validate", (node.slurm for node in asked), level=level),
        "tests itself once it is idle, and returns if it passes; `gpuhealth status` follows it",
        excuse,
        wait,
    )


def _change_nodes(names: Sequence[str], change: Callable[[str], str], as_json: bool) -> None:
    results = []
    status = 0
    for name in names:
        try:
            done, message = True, change(name)
        except SlurmUnreachable:
            raise
        except (Refused, SlurmError) as error:
            done, message = False, str(error)
            status = max(status, 1 if isinstance(error, Refused) else 2)
        results.append(Result(name, done, message)._asdict())
        if not as_json:
            click.echo(printable(message if done else f"gpuhealth: {message}"), err=not done)
    if as_json:
        print_json({"nodes": results})
    click.get_current_context().exit(status)
