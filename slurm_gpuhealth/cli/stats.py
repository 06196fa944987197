"""The `stats` command."""

import functools
import pwd
import re
import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, Optional

import click

from slurm_gpuhealth.cli.options import (
    Parsed,
    json_option,
    nodes_option,
    parse_duration,
    parse_moment,
    settings,
    since_option,
)
from slurm_gpuhealth.cli.render import (
    format_time,
    print_csv,
    print_json,
    print_table,
    report_missing,
)
from slurm_gpuhealth.fleet.run_length import (
    RESTART_SECONDS,
    SAVE_SECONDS,
    RunLength,
    run_length,
    usual_sizes,
)
from slurm_gpuhealth.fleet.stats import Figures, JobsLost, Stats, fleet_stats
from slurm_gpuhealth.fleet.stats_text import (
    RUN_LENGTH_HEADINGS,
    format_figure,
    format_hours,
    run_length_basis,
    run_length_row,
    total_rows,
)
from slurm_gpuhealth.model.clock import DAY, MINUTE
from slurm_gpuhealth.model.text import pluralize, printable

Row = dict[str, Any]

_DEFAULT_DAYS = 30
_MOST_LISTED = 10
_COLUMNS = {
    "cause": ("cause", *Figures._fields),
    "user": ("user", "uid", *JobsLost._fields),
    "account": ("account", *JobsLost._fields),
    "job": ("job", "user", "account", "node", "cause", "start", "end", "gpus", "gpu_hours_lost"),
}
_HEADINGS = {
    "faults": "Faults",
    "faults_per_1000_node_days": "Per 1,000 node-days",
    "mttr_hours": "MTTR",
    "gpus": "GPUs",
    "jobs_interrupted": "Jobs",
    "gpu_hours_lost": "GPU-hours lost",
} | {name: name.title() for name in ("job", "user", "account", "node", "cause", "end")}


def _parse_end(text: str) -> float:
    """Parse a moment. A bare date means that day's end."""
    moment = parse_moment(text)
    if not re.fullmatch(r"\d{4}-?\d\d-?\d\d", text) or moment > time.time():
        return moment
    return (datetime.fromisoformat(text) + timedelta(days=1)).timestamp()


def _parse_positive(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("give a time of more than 0, such as 30s")
    return seconds


@click.command()
@since_option()
@click.option(
    "--until",
    metavar="TIME",
    type=Parsed(_parse_end),
    help="Up to this time; a date includes its whole day.",
)
@click.option("--by", type=click.Choice(list(_COLUMNS)), help="Show this table alone, in full.")
@click.option(
    "--job-nodes",
    "sizes",
    metavar="N",
    multiple=True,
    type=click.IntRange(1, 10**6),
    help="Estimate for a job of this many nodes; may be repeated.",
)
@click.option(
    "--save",
    metavar="TIME",
    type=Parsed(_parse_positive),
    default=f"{SAVE_SECONDS // MINUTE}m",
    show_default=True,
    help="How long a checkpoint blocks a job.",
)
@click.option(
    "--restart",
    metavar="TIME",
    type=Parsed(parse_duration),
    default=f"{RESTART_SECONDS // MINUTE}m",
    show_default=True,
    help="How long a job takes to resume after a fault.",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV: the totals, or the table of --by.")
@nodes_option()
@json_option
def stats(
    since: Optional[float],
    until: Optional[float],
    by: Optional[str],
    sizes: Sequence[int],
    save: float,
    restart: float,
    as_csv: bool,
    nodes: Optional[Sequence[str]],
    as_json: bool,
) -> None:
    """Give availability, fault rates, repair times and GPU-hours lost for a period.

    The period is 30 days, and ends now, unless you say otherwise. From the period's own rate of
    faults, it estimates how long a job runs and how often it should checkpoint.

    \b
    Examples:
      gpuhealth stats
      gpuhealth stats --since 2026-03-01 --until 2026-03-31 --by account --csv
      gpuhealth stats --since 52w --job-nodes 128 --save 90s
    """
    if as_csv and as_json:
        raise click.UsageError("give one of --csv and --json")
    end = time.time() if until is None else min(until, time.time())
    since = end - _DEFAULT_DAYS * DAY if since is None else since
    if not 0 <= since < end:
        raise click.UsageError("--since must be after 1970, and before both --until and now")
    found = fleet_stats(settings(), nodes, since, until)
    missing, total = report_missing(found), found.total
    lengths = [
        run_length(size, total.faults, total.node_days, save, restart)
        for size in sizes or usual_sizes(found.node_count)
        if total.node_days
    ]
    totals = {"since": since, "until": found.until, "node_count": found.node_count}
    totals |= total._asdict()
    if as_json:
        tables = {f"by_{name}": list(map(_rounded, _rows(found, name))) for name in _COLUMNS}
        estimates = [_rounded(each._asdict()) | {"at_least": not total.faults} for each in lengths]
        missing["notes"] += found.caveats
        print_json(_rounded(totals) | tables | {"run_lengths": estimates} | missing)
        return
    if as_csv:
        rows = _rows(found, by) if by else [totals]
        print_csv(_COLUMNS[by] if by else list(totals), (_rounded(row, True) for row in rows))
    else:
        _show(found, by, lengths, save, restart)
    if found.caveats:
        lines = [f"Note: {printable(caveat)}." for caveat in found.caveats]
        click.echo("\n" + "\n".join(lines), err=as_csv)


def _rows(found: Stats, by: str) -> list[Row]:
    if by == "cause":
        return [{by: name, **each._asdict()} for name, each in found.by_cause.items()]
    if by == "account":
        return [{by: name, **each._asdict()} for name, each in found.by_account.items()]
    if by == "user":
        users = found.by_user.items()
        return [{by: _user(uid), "uid": uid, **each._asdict()} for uid, each in users]
    rows = (
        run._asdict() | {"user": _user(run.uid), "gpu_hours_lost": run.gpu_hours}
        for run in found.runs
    )
    return [{name: row[name] for name in _COLUMNS[by]} for row in rows]


@functools.cache
def _user(uid: Optional[int]) -> Optional[str]:
    try:
        return None if uid is None else pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return str(uid)


def _rounded(row: Row, times_as_text: bool = False) -> Row:
    def shown(name: str, value: Any) -> Any:
        if name in ("since", "until", "start", "end"):
            return format_time(value) if times_as_text else round(value, 3)
        return float(f"{value:.9g}") if isinstance(value, float) else value

    return {name: shown(name, value) for name, value in row.items()}


def _show(
    found: Stats, by: Optional[str], lengths: Sequence[RunLength], save: float, restart: float
) -> None:
    total = found.total
    click.echo(
        f"{format_time(found.since)} to {format_time(found.until)}:"
        f" {pluralize(found.node_count, 'node')}, {format_figure(total.node_days)} node-days"
    )
    if not total.node_days:
        click.echo("No node was reporting then.")
        return
    if by:
        _show_table(found, by)
        return
    click.echo()
    print_table((), total_rows(found))
    for name in ("cause", "account", "user"):
        _show_table(found, name, _MOST_LISTED)
    if found.has_rates:
        click.echo(f"\n{run_length_basis(total.faults, save, restart)}:")
        print_table(RUN_LENGTH_HEADINGS, map(run_length_row, lengths))


def _show_table(found: Stats, by: str, most: Optional[int] = None) -> None:
    rows = _rows(found, by)
    if most and not any(row[by] for row in rows):
        return
    click.echo()
    hidden = None if found.has_rates else "faults_per_1000_node_days"
    columns = [name for name in _COLUMNS[by] if name in _HEADINGS and name != hidden]
    forms = {"mttr_hours": format_hours, "end": format_time, "job": str}
    print_table(
        [_HEADINGS[name] for name in columns],
        ([forms.get(name, format_figure)(row[name]) for name in columns] for row in rows[:most]),
    )
    if most and len(rows) > most:
        click.echo(f"{len(rows) - most} more; --by {by} lists all.")
