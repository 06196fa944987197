"""The `silence` command."""

from collections.abc import Sequence
from typing import Any, Optional

import click

from slurm_gpuhealth.cli.options import (
    ForgottenFlag,
    Parsed,
    json_option,
    node_context,
    nodes_option,
    parse_duration,
    settings,
)
from slurm_gpuhealth.cli.remote import require_node
from slurm_gpuhealth.cli.render import format_time, print_json, print_table, report_missing
from slurm_gpuhealth.cli.requests import Result, address, finish
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet import requests
from slurm_gpuhealth.fleet.load import load_fleet
from slurm_gpuhealth.fleet.requests import FleetSilence
from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.model.report import Fleet, FleetNode
from slurm_gpuhealth.model.request import LONGEST_SECONDS, Kind, Request
from slurm_gpuhealth.model.text import printable, shorten
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.membership import is_outside_slurm
from slurm_gpuhealth.recovery import silences
from slurm_gpuhealth.slurm.hostlist import fold
from slurm_gpuhealth.state.requests import REQUESTS


@click.command(cls=ForgottenFlag)
@click.argument("check", required=False)
@nodes_option("On these nodes, through paths.fleet.")
@click.option("--gpu", type=click.IntRange(0, 1023), metavar="N", help="Only on this GPU.")
@click.option(
    "--for", "seconds", type=Parsed(parse_duration), metavar="TIME", help="Such as 12h or 7d."
)
@click.option("--why", metavar="TEXT", help="The reason, shown in the list of silences.")
@click.option("--lift", "--clear", "lift", is_flag=True, help="End the silence now.")
@click.option("--all", "of_fleet", is_flag=True, help="List the silences of all nodes.")
@json_option
def silence(
    check: Optional[str],
    nodes: Optional[Sequence[str]],
    gpu: Optional[int],
    seconds: Optional[float],
    why: Optional[str],
    lift: bool,
    of_fleet: bool,
    as_json: bool,
) -> None:
    """Keep a check from draining nodes for a while, or list the silences.

    A silenced fault shows as a warning. Every silence expires; to turn a check off for good,
    use [checks] in the config. Other nodes take a silence at their next check. Exits 1 if a node
    was left as it was.

    \b
    Examples:
      gpuhealth silence pcie-width --gpu 2 --for 7d --why "riser on order"
      gpuhealth silence rdma-down -w 'gpu[001-040]' --for 4h --why "switch work"
      gpuhealth silence --all
      gpuhealth silence rdma-down -w 'gpu[001-040]' --lift
    """
    longest = LONGEST_SECONDS["silence"]
    if check is None and (lift or why or seconds is not None or gpu is not None):
        raise click.UsageError("name the check; `gpuhealth checks` lists them")
    if check and of_fleet:
        raise click.UsageError("--all only lists; name the nodes with -w")
    if check and not lift and (not why or seconds is None):
        raise click.UsageError("a silence needs --for and --why")
    if check and not lift and not 0 < (seconds or 0) <= longest:
        raise click.BadParameter(f"from 1s to {longest / DAY:g}d", param_hint="--for")
    context = node_context()
    if check is None:
        if nodes or of_fleet or is_outside_slurm(context):
            fleet, found = _fleet_silences(context.config, nodes)
            _show(found, as_json, report_missing(fleet))
        else:
            _show_own(context, as_json)
        return
    if not lift:
        silences.require_known(check, settings(nodes[0]) if nodes else context.config)
    text = shorten(printable(why or ""), 200)
    kind: Kind = "unsilence" if lift else "silence"
    request = requests.new_request(kind, (), seconds, check=check, gpu=gpu, text=text)
    if nodes:
        _send(context.config, nodes, request, as_json)
    elif lift:
        silences.lift(require_node(context), check, gpu)
    else:
        silences.add(require_node(context), request.silence)
    context.flush()
    _show_own(context, as_json)


def _send(config: Config, nodes: Sequence[str], request: Request, as_json: bool) -> None:
    fleet, before = _fleet_silences(config, nodes)
    same = [entry for entry in before if entry.silence[:2] == (request.check, request.gpu)]
    silenced = {name for entry in same for name in entry.nodes}
    lifts = request.kind == "unsilence"
    if lifts and not silenced:
        raise silences.NoSuchSilence(request.check)
    if lifts:
        request = request._replace(until=max(entry.silence.until for entry in same))

    def excuse(node: FleetNode) -> Optional[Result]:
        needless = lifts and node.name not in silenced
        return Result(node.name, True, "it has no such silence") if needless else None

    state = "no longer silenced" if lifts else f"silenced until {format_time(request.until)}"
    results = address(
        config,
        fleet,
        lambda asked: request._replace(nodes=fold(node.name for node in asked)),
        f"from its next check, {request.check} is {state}",
        excuse,
    )
    after = _fleet_silences(config, nodes)[1] if as_json else ()
    finish(results, as_json, silences=list(map(_document, after)))


def _fleet_silences(
    config: Config, nodes: Optional[Sequence[str]]
) -> tuple[Fleet, list[FleetSilence]]:
    requests.directory_of(config)
    fleet = load_fleet(config, nodes, tables=("silences", "answers"))
    fleet, addressed = requests.with_requests(config, fleet, REQUESTS)
    return fleet, requests.silences_of(fleet, addressed)


def _show_own(context: Context, as_json: bool) -> None:
    name = context.config.node
    _show([FleetSilence(each, [name], []) for each in context.overrides().silences], as_json, {})


def _show(found: Sequence[FleetSilence], as_json: bool, missing: dict[str, Any]) -> None:
    if as_json:
        print_json({"silences": list(map(_document, found))} | missing)
    elif found:
        print_silences(found)
    else:
        click.echo("No check is silenced.")


def print_silences(found: Sequence[FleetSilence]) -> None:
    rows = (
        (
            silence.check,
            "all" if silence.gpu is None else str(silence.gpu),
            format_time(silence.until),
            silence.by,
            silence.why,
            fold(nodes) + (f" (not yet on {fold(waiting)})" if waiting else ""),
        )
        for silence, nodes, waiting in found
    )
    print_table(("Check", "GPU", "Until", "By", "Why", "Nodes"), rows)


def _document(entry: FleetSilence) -> dict[str, Any]:
    return entry.silence._asdict() | {"nodes": entry.nodes, "waiting": entry.waiting}
