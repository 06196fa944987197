"""Print what the commands share: tables, JSON and a node's health."""

import csv
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import zip_longest
from typing import Any, NamedTuple, Optional, Protocol, Union

import click

from slurm_gpuhealth.model.codec import encode
from slurm_gpuhealth.model.finding import AnyFinding, Finding, HealthReport
from slurm_gpuhealth.model.report import Skipped
from slurm_gpuhealth.model.results import check_result, finding_result
from slurm_gpuhealth.model.snapshot import Gpu
from slurm_gpuhealth.model.text import pluralize, printable, spans_of

EXIT_STATUSES = {"fail": 1, "inconclusive": 3, "pass": 0}  # of a test; the gravest first

_MOST_NAMED = 20
_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red", "stale": "magenta"}
_GAP = "  "
_LONGEST_WORD = 40  # a longer one, such as a node set, overflows its column


class Styled(NamedTuple):
    """A cell that has the colour of a status on a terminal."""

    text: str
    status: str


Cell = Union[str, Styled]


class _FromFleet(Protocol):
    @property
    def skipped(self) -> Sequence[Skipped]: ...

    @property
    def notes(self) -> Sequence[str]: ...


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Print aligned columns. On a terminal, wrap long cells; in a pipe, a row is one line."""
    table = [[Styled(heading, "heading") for heading in headings]] if headings else []
    table += [list(map(_printable_cell, row)) for row in rows]
    columns = [[text for text, _ in column] for column in zip(*table)]
    widths = [
        max((len(text) for text in column if len(text) <= _LONGEST_WORD or " " in text), default=0)
        for column in columns
    ]
    if sys.stdout.isatty():
        widths = _fit(widths, columns, shutil.get_terminal_size().columns)
        table = [line for row in table for line in _wrap(row, widths)]
    click.echo("\n".join(_line(row, widths) for row in table))


def print_row(row: Sequence[Cell], widths: Sequence[int]) -> None:
    """Print one row of a table whose later rows are not known yet."""
    click.echo(_line(list(map(_printable_cell, row)), widths))


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def print_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_as_text(row[column]) for column in columns] for row in rows)


def print_health(
    health: HealthReport, title: str, verbose: bool = False, read: Sequence[str] = ()
) -> None:
    """Print a node's GPUs and findings, what was read of a ticket, and last the verdict."""
    snapshot, report = health
    driver = f", driver {snapshot.driver.version}" if snapshot.driver.version else ""
    count = pluralize(len(snapshot.gpus), "GPU") if snapshot.gpus or not read else "no GPU is shown"
    click.echo(printable(f"{title}: {count}{driver}"))
    if snapshot.gpus:
        click.echo()
        headings = ("GPU", "Status", "Model", "Address", "PCIe", "Links", "Temp")
        print_table(headings, (_gpu_row(gpu, report.findings) for gpu in snapshot.gpus))
    if report.findings:
        click.echo()
        print_findings(report.findings)
    if report.not_checked and snapshot.gpus:
        names = [
            name if len(gpus) in (0, len(snapshot.gpus)) else f"{name} (GPU {fold_numbers(gpus)})"
            for name, gpus in report.not_checked.items()
        ]
        which = f": {', '.join(names)}" if verbose else " (-v names them)"
        click.echo(f"\n{pluralize(len(names), 'check')} could not be run{which}")
    if read:
        click.echo("\n" + "\n".join(read))
    verdicts = {
        "ok": "nothing is wrong" + (" in what was read" if read else ""),
        "warn": "jobs can run; see the warnings",
        "fail": f'drain with "{report.reason}"',
    }
    click.echo()
    click.echo(f"{_coloured(status_text(report.status))}: {verdicts[report.status]}")


def print_findings(findings: Sequence[AnyFinding]) -> None:
    """Print the findings, with one row for a finding that several GPUs share."""
    alike: dict[AnyFinding, list[int]] = {}
    for finding in findings:
        gpus = alike.setdefault(finding._replace(gpu=None), [])
        gpus += [] if finding.gpu is None else [finding.gpu]
    print_table(
        ("Status", "Check", "GPU", "Finding", "Action"),
        (
            (
                status_text(shared.severity),
                shared.check,
                fold_numbers(gpus),
                shared.message,
                shared.action,
            )
            for shared, gpus in alike.items()
        ),
    )


def fold_numbers(numbers: Sequence[int]) -> str:
    """Fold numbers into ranges, as 0-3,6."""
    return ",".join(text for text, _ in spans_of(set(numbers))) or "-"


def cell(value: object) -> str:
    return "-" if value is None else str(value)


def format_time(seconds: Optional[float]) -> str:
    """Format a time in the local zone, as Slurm does."""
    if seconds is None:
        return "-"
    return datetime.fromtimestamp(seconds).isoformat(timespec="seconds")


def report_missing(fleet: _FromFleet) -> dict[str, Any]:
    """Print the skipped reports and unavailable sources on stderr. Return them for --json."""
    lines = [f"skipped {skipped.source}: {skipped.why}" for skipped in fleet.skipped[:_MOST_NAMED]]
    if len(fleet.skipped) > _MOST_NAMED:
        lines.append(f"skipped {len(fleet.skipped) - _MOST_NAMED} more; --json names all")
    for line in (*fleet.notes, *lines):
        click.echo(f"gpuhealth: {printable(line)}", err=True)
    return {"skipped": [skipped._asdict() for skipped in fleet.skipped], "notes": fleet.notes}


def health_document(health: HealthReport) -> dict[str, Any]:
    return dict(encode(check_result(health)))


def finding_documents(findings: Sequence[AnyFinding]) -> list[dict[str, Any]]:
    return [finding_result(finding)._asdict() for finding in findings]


def status_text(status: str) -> Styled:
    return Styled(status, status)


def _as_text(value: object) -> object:
    """Quote a cell that starts like a formula, which a spreadsheet would run."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _gpu_row(gpu: Gpu, findings: Sequence[Finding]) -> list[Cell]:
    severities = {finding.severity for finding in findings if finding.gpu == gpu.index}
    status = "fail" if "fail" in severities else "warn" if severities else "ok"
    link = gpu.pcie
    return [
        str(gpu.index),
        status_text(status),
        gpu.name or "-",
        gpu.bus_id or "-",
        " ".join(filter(None, (_shown("Gen{}", link.gen), _shown("x{}", link.width)))) or "-",
        f"{sum(nvlink.up for nvlink in gpu.links)}/{len(gpu.links)}" if gpu.links else "-",
        _shown("{} C", gpu.thermal.gpu_c) or "-",
    ]


def _shown(form: str, value: Optional[int]) -> str:
    return "" if value is None else form.format(value)


def _printable_cell(value: Cell) -> Styled:
    text, status = (value, "") if isinstance(value, str) else value
    return Styled(printable(text), status)


def _fit(widths: Sequence[int], columns: Sequence[Sequence[str]], limit: int) -> list[int]:
    """Narrow the widest columns until the table fits, but none below its longest word."""
    longest = (max(map(len, " ".join(column).split()), default=0) for column in columns)
    least = [min(size, _LONGEST_WORD) for size in longest]
    limit -= len(_GAP) * (len(widths) - 1)
    for cap in range(limit, 0, -1):
        fitted = [min(width, max(cap, word)) for width, word in zip(widths, least)]
        if sum(fitted) <= limit:
            return fitted
    return list(widths)


def _wrap(row: Sequence[Styled], widths: Sequence[int]) -> Iterator[list[Styled]]:
    wrapped = (
        [text]
        if len(text) <= width
        else textwrap.wrap(text, width or 1, break_long_words=False, break_on_hyphens=False)
        for (text, _), width in zip(row, widths)
    )
    for line in zip_longest(*wrapped, fillvalue=""):
        yield [Styled(text, status) for text, (_, status) in zip(line, row)]


def _line(row: Sequence[Styled], widths: Sequence[int]) -> str:
    padded = (
        _coloured(value) + " " * (width - len(value.text)) for value, width in zip(row, widths)
    )
    return _GAP.join(padded).rstrip()


def _coloured(value: Styled) -> str:
    text, status = value
    if not (text and status) or os.environ.get("NO_COLOR"):
        return text
    return click.style(text, _COLOURS.get(status), bold=status in ("fail", "heading"))
