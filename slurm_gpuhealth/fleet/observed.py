"""Sum up what the nodes in observe mode would have done, and write the settings that follow."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.checks.catalogue import check_names, draining_checks
from slurm_gpuhealth.checks.overrides import family_of
from slurm_gpuhealth.config.parse import unknown_name
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet.groups import grouped
from slurm_gpuhealth.fleet.load import load_reports, read_in_time
from slurm_gpuhealth.model.clock import MINUTE, within
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.event import HANG, WOULD_DRAIN, WOULD_REQUEUE, WOULD_STOP, Event
from slurm_gpuhealth.model.finding import check_of
from slurm_gpuhealth.model.report import Fleet, Report, Skipped
from slurm_gpuhealth.model.text import shorten
from slurm_gpuhealth.slurm.hostlist import fold, is_name
from slurm_gpuhealth.state import fleet_history
from slurm_gpuhealth.util.textfile import parse_toml, read_text

_WOULD = (WOULD_DRAIN, WOULD_STOP, WOULD_REQUEUE)
_FEW_NODES, _FEW_SHARE = 3, 0.1  # up to the larger, a check is silenced only where it was hit


class CheckSummary(NamedTuple):
    check: str
    nodes: list[str]
    now: list[str]  # the nodes that it would drain now
    drains: int  # a fault that stands counts once a day
    stops: int  # jobs
    requeues: int
    at_least: bool  # a node had more such jobs in a day than it records
    last: float
    example: str  # the latest, after its node's name


class Summary(NamedTuple):
    since: float  # later than was asked, if no node is that old
    observing: list[str]
    enforcing: list[str]
    unknown: list[str]  # with no fresh report, or one that does not name its mode
    checks: list[CheckSummary]  # those of the most nodes first
    quiet: list[str]  # empty if that cannot be told
    silence_config: str  # TOML, for the end of the config file
    enforce_config: str


def summarize(
    config: Config, nodes: Optional[Sequence[str]], since: float
) -> tuple[Fleet, Summary]:
    """Read the fleet directory. Fail if nothing was observed, which would read as no faults."""
    if not config.paths.fleet:
        raise GpuHealthError("this needs the nodes' reports: set paths.fleet")
    if since >= time.time():
        raise GpuHealthError("--since is in the future")
    fleet = load_reports(config, nodes, False, ("actions", "silences"))
    reports = {node.name: node.report for node in fleet.nodes if node.report}
    notes: list[str] = []
    skipped: list[Skipped] = []
    events: dict[str, list[Event]] = {}
    starts = []
    histories = fleet_history.read_all(config.paths.fleet, reports, ("faults", "jobs"), b'"would-')
    for found in read_in_time(config, histories, notes):
        if isinstance(found, Skipped):
            skipped.append(found)
        else:
            events[found.node] = found.events
            starts.append(found.since)
    fleet = fleet._replace(notes=(*fleet.notes, *notes), skipped=(*fleet.skipped, *skipped))
    would = {
        name: [event for event in _would(report, events.get(name, ())) if event.time >= since]
        for name, report in reports.items()
    }

    limit = config.fleet.stale_minutes * MINUTE
    fresh = [report for report in reports.values() if within(report.time, fleet.time, limit)]
    # The first release does not name its mode, but only observe mode records a would-be drain.
    observing = [
        each for each in fresh if each.observing or (each.is_of_first_release and would[each.node])
    ]
    enforcing = [each.node for each in fresh if not each.observing and not each.is_of_first_release]
    known = {*enforcing, *(report.node for report in observing)}
    unknown = [node.name for node in fleet.nodes if node.name not in known]
    checks = _by_check(would, observing)
    if not observing and not checks:
        why = [f"{shorten(fold(enforcing), 100)}: enforce mode"] if enforcing else []
        why += [f"{shorten(fold(unknown), 100)}: no fresh report of a mode"] if unknown else []
        raise GpuHealthError(f"no node is known to observe, so nothing is known ({'; '.join(why)})")

    everywhere = "*" if nodes is None else _node_set(nodes)
    on_trial = _node_set([*unknown, *(each.node for each in observing)])
    on_trial = on_trial if enforcing else everywhere
    quiet = _quiet(config, checks, observing) if observing and not notes else []
    file = config.file or ""
    taken = _node_sets_in(read_text(file) if os.path.isfile(file) else "")
    silence = _silence_config(config, checks, len(observing), everywhere, taken)
    return fleet, Summary(
        max(since, min(starts)) if len(starts) == len(reports) else since,
        [report.node for report in observing],
        enforcing,
        unknown,
        checks,
        quiet,
        silence,
        _enforce_config(config, quiet, observing, on_trial, taken, _node_sets_in(silence)),
    )


def _would(report: Report, history: Iterable[Event]) -> Iterator[Event]:
    """Yield the history's would-be actions, and the drains that only the report has."""
    times = set()
    for event in history:
        if event.name in _WOULD and isinstance(event.detail.get("check"), str):
            times.add(round(event.time, 3))
            yield event
    for entry in report.actions:
        check = check_of(entry.message)
        if entry.name == WOULD_DRAIN and check and entry.time not in times:
            yield Event(entry.time, "action", WOULD_DRAIN, entry.message, detail={"check": check})


def _by_check(
    would: Mapping[str, Sequence[Event]], observing: Sequence[Report]
) -> list[CheckSummary]:
    hits: dict[str, list[tuple[str, Event]]] = defaultdict(list)
    for node, events in would.items():
        for event in events:
            hits[event.detail["check"]].append((node, event))
    # A fault may have stood, or been latched, since before the time that was asked for.
    standing: dict[str, list[Report]] = defaultdict(list)
    for report in observing:
        failing = report.is_of_first_release and report.status == "fail"
        for check in [report.cause] if failing else report.would_drain.split():
            standing[check].append(report)
    checks = (_summary_of(check, hits[check], standing[check]) for check in {*hits, *standing})
    return sorted(checks, key=lambda summary: (-len(summary.nodes), summary.check))


def _summary_of(
    check: str, hits: Sequence[tuple[str, Event]], standing: Sequence[Report]
) -> CheckSummary:
    def jobs(name: str) -> int:
        return len({event.job for _, event in hits if event.name == name})

    now = sorted(report.node for report in standing)
    if hits:
        node, event = max(hits, key=lambda hit: (hit[1].name == WOULD_DRAIN, hit[1].time))
        example = f"{node}: {event.message}"
    else:
        example = f"{now[0]}: a fault from before this time still stands"
    return CheckSummary(
        check,
        sorted({*now, *(node for node, _ in hits)}),
        now,
        sum(event.name == WOULD_DRAIN for _, event in hits),
        jobs(WOULD_STOP),
        jobs(WOULD_REQUEUE),
        any(event.detail.get("at_limit") for _, event in hits),
        max([event.time for _, event in hits] or [report.time for report in standing]),
        example,
    )


def _quiet(
    config: Config, checks: Sequence[CheckSummary], observing: Sequence[Report]
) -> list[str]:
    """Return the checks that could have drained and did not. A silenced one may have failed."""
    loud = {summary.check for summary in checks}
    loud.update(silence.check for report in observing for silence in report.silences)
    loud.update(check for check, severity in config.checks.items() if severity != "fail")
    split = {family_of(check) for check in loud}
    return [
        check for check in draining_checks(config, split) if not {check, family_of(check)} & loud
    ]


def _silence_config(
    config: Config,
    checks: Sequence[CheckSummary],
    node_count: int,
    everywhere: str,
    taken: Collection[str],
) -> str:
    sections: dict[tuple[str, str], list[str]] = defaultdict(list)
    unknown = []
    for summary in checks:
        few = len(summary.nodes) <= max(_FEW_NODES, _FEW_SHARE * node_count)
        where = _node_set(summary.nodes) if few else everywhere
        if summary.check == HANG:
            sections[where, "watch"].append('on_hang = "report"')
        elif _is_known(config, summary.check):
            # An event that only ends a job requeues it even as a warning.
            choice = "warn" if summary.drains or summary.now or summary.stops else "off"
            sections[where, "checks"].append(f'{summary.check} = "{choice}"')
        else:  # a script of some nodes alone: here its name would make the file invalid
            unknown.append(f"# Set {json.dumps(summary.check)} in the section that defines it.\n")
    return "".join([*(_section(*key, lines, taken) for key, lines in sections.items()), *unknown])


def _enforce_config(
    config: Config,
    quiet: Sequence[str],
    observing: Sequence[Report],
    everywhere: str,
    taken: Collection[str],
    silenced: Collection[str],
) -> str:
    """A list replaces the present one, so it repeats what its nodes enforce already."""
    if not quiet:
        return ""

    def lines(already: Iterable[str]) -> tuple[str, ...]:
        names = {*quiet, *(check for check in already if _is_known(config, check))}
        listed = [f'"{name}",' for name in sorted(names) if family_of(name) not in names - {name}]
        rows = ("  " + " ".join(listed[at : at + 5]) for at in range(0, len(listed), 5))
        return ("enforce = [", *rows, "]")

    alike = grouped(observing, lambda report: frozenset(report.enforced.split()))
    common = lines(frozenset.intersection(*alike))
    first = _section(everywhere, "policy", common, taken)
    taken = {*taken, *silenced}  # the rest must apply after it
    return first + "".join(
        _section(_node_set([report.node for report in own]), "policy", lines(already), taken)
        for already, own in alike.items()
        if lines(already) != common
    )


def _is_known(config: Config, check: str) -> bool:
    return check.isascii() and not unknown_name(check, check_names(config))


def _node_set(names: Collection[str]) -> str:
    return fold(filter(is_name, names))


def _node_sets_in(text: str) -> set[str]:
    """Return the node sets that have a section in these settings."""
    return set(parse_toml(text).get("nodes", ()))


def _section(nodes: str, table: str, lines: Iterable[str], taken: Collection[str]) -> str:
    """Return a section for nodes even if it is for all: the file has a [policy] of its own."""
    if not nodes:
        return ""
    key = nodes
    while key in taken:  # TOML allows a table only once, and sections apply in their first order
        key += ","
    remark = "" if key == nodes else "  # a comma at the end only makes the name new"
    return "".join(f"{line}\n" for line in (f'[nodes."{key}".{table}]{remark}', *lines))
