"""The `note` and `rma` commands."""

from collections.abc import Sequence
from typing import Any, Optional

import click

from slurm_gpuhealth.cli.options import fleet_options, json_option, nodes_option, settings
from slurm_gpuhealth.cli.remote import require_node
from slurm_gpuhealth.cli.render import cell, format_time, print_json, print_table, report_missing
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet import requests
from slurm_gpuhealth.fleet.load import load_fleet
from slurm_gpuhealth.fleet.repairs import open_rmas
from slurm_gpuhealth.fleet.requests import Addressed
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.request import Request
from slurm_gpuhealth.model.text import printable
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.slurm.hostlist import fold
from slurm_gpuhealth.state.requests import NOTES

_LONGEST_NOTE = 500


@click.command()
@click.argument("words", nargs=-1, metavar="[TEXT]")
@nodes_option("On these nodes, and not this one.")
@click.option("--clear", "--lift", "clear", is_flag=True, help="Remove the nodes' notes.")
@json_option
def note(words: Sequence[str], nodes: Optional[Sequence[str]], clear: bool, as_json: bool) -> None:
    """Put a note or a ticket number on nodes, or list the notes.

    A note changes nothing in Slurm, so recovery goes on, and the node may be off. It shows in
    `node`, `status` and `rma` for 400 days. Every user can read it.

    \b
    Examples:
      gpuhealth note -w gpu017 "RMA 48211 opened, part due Friday"
      gpuhealth note
      gpuhealth note -w gpu017 --clear
    """
    config, text = settings(), printable(" ".join(" ".join(words).split()))
    if len(text) > _LONGEST_NOTE or (words and not text):
        raise click.UsageError(f"a note has 1 to {_LONGEST_NOTE} characters")
    requests.directory_of(config)
    if nodes is None and (text or clear):
        nodes = [require_node(Context(config)).config.node]
    fleet = load_fleet(config, nodes, tables=())
    unknown = [node.name for node in fleet.nodes if not node.slurm and not node.report]
    if text and unknown and fleet.has_slurm:
        raise GpuHealthError(f"{fold(unknown)}: Slurm has no such node")
    if clear:
        _clear(config, requests.with_requests(config, fleet, NOTES)[1], nodes or ())
    if text:
        requests.send(config, requests.new_request("note", nodes or (), text=text))
    fleet, found = requests.with_requests(config, fleet, NOTES)
    missing = report_missing(fleet)
    notes = [each for each, names in found if nodes is None or not set(nodes).isdisjoint(names)]
    if as_json:
        print_json({"notes": list(map(note_document, notes)), "skipped": missing["skipped"]})
    elif notes:
        print_notes(notes)
    else:
        click.echo("No notes.")


@click.command()
@fleet_options
def rma(nodes: Optional[Sequence[str]], live: bool, as_json: bool) -> None:
    """List the open RMAs and quarantines, with their serial numbers and notes.

    An RMA closes by itself when the node has booted with a new GPU.

    \b
    Examples:
      gpuhealth rma
      gpuhealth rma --json
    """
    fleet, found = open_rmas(settings(), nodes, live)
    missing = report_missing(fleet)
    if as_json:
        print_json({"rmas": [each._asdict() for each in found]} | missing)
    elif found:
        headings = ("Node", "Hold", "Since", "GPU", "Model", "Serial", "Node serial", "Check")
        rows = (
            [*each[:2], format_time(each.since), *map(cell, each[3:-1]), "; ".join(each.notes)]
            for each in found
        )
        print_table((*headings, "Notes"), rows)
    else:
        click.echo("No RMA is open.")


def print_notes(notes: Sequence[Request]) -> None:
    rows = ((format_time(each.time), each.by, each.nodes, each.text) for each in notes)
    print_table(("Noted", "By", "On", "Note"), rows)


def note_document(note: Request) -> dict[str, Any]:
    return {"time": note.time, "by": note.by, "nodes": note.nodes, "text": note.text}


def _clear(config: Config, notes: Sequence[Addressed], nodes: Sequence[str]) -> None:
    """Take the nodes off their notes, which stay on any others."""
    for each, names in notes:
        rest = set(names).difference(nodes)
        if len(rest) < len(names):
            if rest:
                requests.send(config, each._replace(nodes=fold(rest)))
            requests.withdraw(config, each)
