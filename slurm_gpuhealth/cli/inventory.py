"""The `inventory` and `compare` commands."""

from collections.abc import Iterable, Sequence
from typing import Any, Optional

import click

from slurm_gpuhealth.cli.options import (
    Parsed,
    fleet_options,
    json_option,
    live_option,
    node_set,
    settings,
)
from slurm_gpuhealth.cli.render import cell, print_csv, print_json, print_table, report_missing
from slurm_gpuhealth.fleet import inventory as fleet_inventory
from slurm_gpuhealth.fleet.inventory import COLUMNS, Filter, Side
from slurm_gpuhealth.fleet.outliers import Outlier
from slurm_gpuhealth.slurm.hostlist import fold

_VERSIONS = ("model", "driver", "vbios", "bios", "kernel")
_LISTED = ("node", "gpu", *_VERSIONS, "slot", "bus_id", "serial")
_MOST_LISTED = 64  # GPUs, past which the plain view folds them


def _filter(text: str) -> Filter:
    name, equals, pattern = text.partition("=")
    if not equals:
        raise ValueError("give COLUMN=VALUE or COLUMN!=VALUE, as in driver=570.*")
    return Filter(_column(name.removesuffix("!")), pattern.strip(), name.endswith("!"))


@click.command()
@click.option(
    "--filter",
    "filters",
    metavar="COLUMN=VALUE",
    type=Parsed(_filter),
    multiple=True,
    help="Only GPUs that match, or with != that do not; * and ? are wildcards. Repeatable.",
)
@click.option(
    "--group-by",
    metavar="COLUMNS",
    type=Parsed(lambda text: tuple(map(_column, text.split(",")))),
    help="One row for each combination of these columns.",
)
@click.option("--list", "listed", is_flag=True, help="One row for each GPU, however many.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@fleet_options
def inventory(
    filters: Sequence[Filter],
    group_by: Optional[Sequence[str]],
    listed: bool,
    as_csv: bool,
    nodes: Optional[Sequence[str]],
    live: bool,
    as_json: bool,
) -> None:
    """List versions, slots and serial numbers, and point out outliers among similar nodes.

    \b
    Examples:
      gpuhealth inventory
      gpuhealth inventory --group-by driver,kernel
      gpuhealth inventory --filter serial=1650* --list
      gpuhealth inventory --csv > gpus.csv
    """
    if (as_csv and as_json) or (listed and group_by):
        raise click.UsageError("give one of --csv and --json, and one of --list and --group-by")
    fleet, rows, outliers = fleet_inventory.inventory(settings(), nodes, live, filters)
    missing = report_missing(fleet)
    columns: Sequence[str] = COLUMNS if as_csv or as_json else _LISTED
    if not (as_csv or as_json or listed or group_by) and len(rows) > _MOST_LISTED:
        group_by = _VERSIONS
    if group_by:
        columns = (*group_by, "node_count", "gpu_count", "nodes")
        rows = [
            dict(zip(columns, (*group.values, len(group.nodes), group.gpus, fold(group.nodes))))
            for group in fleet_inventory.grouped(rows, group_by)
        ]
    if as_json:
        print_json(
            {"groups" if group_by else "gpus": rows, "odd": _outliers_json(outliers)} | missing
        )
    elif as_csv:
        print_csv(columns, rows)
    elif rows:
        print_table(columns, ([cell(row[column]) for column in columns] for row in rows))
        click.echo()
        _print_outliers(
            outliers, "Outlier", "Similar nodes have", "No outliers among similar nodes."
        )
    else:
        click.echo("No GPU matches.")


@click.command()
@click.argument("tried", metavar="NODESET", callback=node_set)
@click.argument("good", metavar="GOOD_NODESET", callback=node_set)
@live_option
@json_option
def compare(tried: Sequence[str], good: Sequence[str], live: bool, as_json: bool) -> None:
    """Compare nodes with known-good ones: versions, links, behaviour under load, and faults.

    \b
    Examples:
      gpuhealth compare gpu017 gpu001
      gpuhealth compare gpu[001-008] gpu[009-480]    # canaries against the rest
    """
    result = fleet_inventory.compare(settings(), tried, good, live)
    missing = report_missing(result.fleet)
    stale = [node.name for node in result.fleet.nodes if node.report and node.status == "stale"]
    if as_json:
        document = {
            "differences": _outliers_json(result.differences),
            "tried": result.tried._asdict(),
            "good": result.good._asdict(),
            "unreported": result.unreported,
            "stale": stale,
        }
        print_json(document | missing)
        return
    same = "No difference in versions, links, or clocks and temperature under load."
    _print_outliers(result.differences, "Differs", "Good nodes have", same)
    click.echo()
    headings = ("", "Nodes", "Failing", "Faults", "GPU-hours", "Per 10,000", "C under load")
    print_table(headings, [_side("Tried", result.tried), _side("Good", result.good)])
    if result.unreported:
        click.echo(f"Left out, with no report: {fold(result.unreported)}")
    if stale:
        click.echo(f"Compared by a stale report: {fold(stale)}")


def _column(name: str) -> str:
    column = name.strip().lower().replace("-", "_")
    if column not in COLUMNS:
        raise ValueError(f"no column {name!r}; there are {', '.join(COLUMNS)}")
    return column


def _side(name: str, side: Side) -> list[str]:
    rate = f"{side.faults / side.gpu_hours * 10_000:.2f}" if side.gpu_hours >= 1 else "-"
    counts = (str(side.failing), str(side.faults), f"{side.gpu_hours:,.0f}")
    return [
        name,
        fold(side.nodes),
        *counts,
        rate,
        cell(side.loaded_celsius and round(side.loaded_celsius)),
    ]


def _outliers_json(outliers: Iterable[Outlier]) -> list[dict[str, Any]]:
    return [outlier._asdict() for outlier in outliers]


def _print_outliers(outliers: Sequence[Outlier], what: str, usual: str, if_none: str) -> None:
    alike: dict[Outlier, list[str]] = {}
    for outlier in outliers:
        alike.setdefault(outlier._replace(node=""), []).append(outlier.node)
    rows = [
        [key.what, fold(names), ",".join(map(str, key.gpus)), str(key.value), str(key.usual)]
        for key, names in alike.items()
    ]
    if rows:
        print_table((what, "Nodes", "GPUs", "Has", usual), sorted(rows))
    else:
        click.echo(if_none)
