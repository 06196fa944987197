"""Read nodes' events from the fleet directory, for `history -w` and `timeline -w`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Optional

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet.load import load_reports, read_in_time
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.report import Fleet, Report, Skipped
from slurm_gpuhealth.model.state import JobRecord
from slurm_gpuhealth.node.timeline import Past
from slurm_gpuhealth.slurm.hostlist import fold
from slurm_gpuhealth.state import fleet_history


def events_of(
    config: Config, nodes: Sequence[str], choose: Callable[[Past], list[Event]], limit: int
) -> tuple[Fleet, list[tuple[str, Event]]]:
    """Return the newest of the events that `choose` takes from each node, in one order."""
    fleet = load_reports(config, nodes, False, ("faults", "actions", "jobs", "open_jobs"))
    reports = {node.name: node.report for node in fleet.nodes if node.report}
    notes, skipped, unread = [*fleet.notes], [*fleet.skipped], set(reports)
    found: list[tuple[str, Event]] = []

    def add(node: str, events: Sequence[Event]) -> None:
        found.extend((node, event) for event in choose(_past(events, reports.get(node))))
        found.sort(key=lambda pair: pair[1].time)
        del found[:-limit]

    histories = fleet_history.read_all(config.paths.fleet or "", nodes)
    for each in read_in_time(config, histories, notes, 4):
        if isinstance(each, Skipped):
            skipped.append(each)
        else:
            unread.discard(each.node)
            add(each.node, each.events)
    for name in unread:
        add(name, report_events(reports[name]))
    if unread:
        notes.append(f"{fold(unread)}: only the report's events; --live asks for all")
    if silent := set(nodes) - reports.keys():
        notes.append(f"{fold(silent)}: no report")
    return fleet._replace(notes=tuple(notes), skipped=tuple(skipped)), found


def report_events(report: Report) -> list[Event]:
    """Return the faults, actions and verdicts that a report keeps, oldest first."""

    def events() -> Iterator[Event]:
        for kind, entries in (("fault", report.faults), ("action", report.actions)):
            for time, name, message, gpu, uuid, bus_id, job in entries:
                yield Event(time, kind, name, message, job, None, gpu, uuid, bus_id)
        for end in report.jobs:
            detail = {"started_at": end.started_at, "proven": end.proven}
            yield Event(
                end.time, "job", end.category, end.cause, end.id, end.uid, end.gpu, detail=detail
            )

    return sorted(events(), key=lambda event: event.time)


def _past(events: Sequence[Event], report: Optional[Report]) -> Past:
    def select(
        kinds: Sequence[str],
        since: Optional[float],
        until: Optional[float],
        job: Optional[int],
        limit: int,
    ) -> list[Event]:
        return [
            event
            for event in events
            if (not kinds or event.kind in kinds)
            and (since or 0) <= event.time <= (until or event.time)
            and job in (None, event.job)
        ][-max(limit, 0) :]

    running = (job for job in (report.open_jobs if report else ()) if not job.cut_off)
    return Past(select, [JobRecord(job.id, job.started_at) for job in running], lambda since: ())
