"""Find a job, by any of its ids, in Slurm, the nodes' reports and their histories."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Optional

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.export.report_past import job_end, with_older_events
from slurm_gpuhealth.fleet.load import join_node, load_reports, read_in_time
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.report import Fleet, JobEnd, Report, Skipped
from slurm_gpuhealth.model.slurm import Job, JobId, SlurmError, UnknownJob
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.slurm.job_parts import JobPart, accounted_parts, queued_parts
from slurm_gpuhealth.slurm.scontrol import scontrol
from slurm_gpuhealth.state import fleet_history

_TABLES = ("faults", "actions", "jobs", "open_jobs", "load")


class JobSearch:
    """Gathers what is known of one job. Only if Slurm cannot name its nodes are all searched."""

    def __init__(
        self, config: Config, job: JobId, nodes: Optional[Sequence[str]], live: bool
    ) -> None:
        self._config, self._live = config, live
        self._events: dict[str, dict[tuple[object, ...], Event]] = defaultdict(dict)
        self._searched: set[int] = set()
        self._skipped: list[Skipped] = []
        self._notes: list[str] = []
        self._parts: list[JobPart] = []
        self._located = False  # the parts name every node that it ran on
        self._slurm_answers = True
        self._jobs: dict[int, Optional[Job]] = {}
        self._ask_slurm(job)
        located = {node for part in self._parts for node in part.nodes} if self._located else None
        self._fleet = load_reports(config, nodes or (located if live else None), live, _TABLES)
        self._scope = nodes or (located and located | self.members({job.number}))
        self.read(job.number)

    def in_slurm(self, job_id: int) -> Optional[Job]:
        """Return the job while slurmctld remembers it, which is minutes after its end."""
        if job_id not in self._jobs and self._slurm_answers:
            try:
                self._jobs[job_id] = Context(self._config).slurm.job(job_id)
            except SlurmError as error:
                self._jobs[job_id], self._slurm_answers = None, isinstance(error, UnknownJob)
        return self._jobs.get(job_id)

    def names(self) -> dict[int, JobId]:
        """Return, by raw id, the names of the tasks and components that are known so far."""
        named = [(end.id, _name(end)) for _, end in self._ends() if end.array_id or end.het_leader]
        named += [(part.id, part.name) for part in self._parts]
        return {raw: name for raw, name in named if name != JobId(name.number)}

    def members(self, numbers: Collection[int]) -> set[str]:
        """Return the nodes that know these jobs, arrays or heterogeneous jobs."""
        ended = (node for node, end in self._ends() if _is_of(end, numbers))
        return set(ended) | {
            node.name
            for node in self._fleet.nodes
            if node.report and any(job.id in numbers for job in node.report.open_jobs)
        }

    def read(self, number: int, nodes: Optional[Collection[str]] = None) -> None:
        """Read what the histories have of this job, array or heterogeneous job."""
        if number in self._searched:
            return
        self._searched.add(number)
        # The plain text passes over most files quickly, but a short one is in every line.
        exact = re.compile(rb'"(?:job|array_id|het_leader)":%d[,}]' % number)
        parts, text = fleet_history.PARTS, b":%d" % number
        for node, event in self._read(nodes or self._scope, parts, text, exact.search):
            self._events[node][event[:5]] = event

    def read_faults(self, nodes: Collection[str]) -> None:
        """Read these nodes' faults, and what was done about them."""
        for node, event in self._read(nodes, ("faults",)) if nodes else ():
            if event.kind != "job":
                self._events[node][event[:5]] = event

    def fleet(self) -> Fleet:
        """Return the fleet, with what was read put back into its reports."""
        nodes = {node.name: node for node in self._fleet.nodes}
        for name, events in self._events.items():
            node = nodes.get(name) or join_node(name, None, None, "no report")
            report = node.report or Report(name, max(event.time for event in events.values()))
            nodes[name] = node._replace(report=with_older_events(report, events.values()))
        return self._fleet._replace(
            nodes=tuple(nodes[name] for name in sorted(nodes)),
            skipped=tuple(dict.fromkeys((*self._fleet.skipped, *self._skipped))),
            notes=tuple(dict.fromkeys((*self._fleet.notes, *self._notes))),
        )

    def _ends(self) -> Iterator[tuple[str, JobEnd]]:
        for node in self._fleet.nodes:
            yield from ((node.name, end) for end in (node.report.jobs if node.report else ()))
        for name, events in self._events.items():
            yield from ((name, job_end(each)) for each in events.values() if each.kind == "job")

    def _read(
        self,
        nodes: Optional[Collection[str]],
        parts: Sequence[fleet_history.Part],
        text: bytes = b"",
        keep: Callable[[bytes], object] = bool,
    ) -> Iterator[tuple[str, Event]]:
        directory = self._config.paths.fleet
        if self._live or not directory or self._notes:  # one wait for a dead mount is enough
            return
        found = fleet_history.read_all(directory, nodes or None, parts, text, keep)
        for each in read_in_time(self._config, found, self._notes):
            if isinstance(each, Skipped):
                self._skipped.append(each)
            else:
                yield from ((each.node, event) for event in each.events)

    def _ask_slurm(self, job: JobId) -> None:
        known = self.in_slurm(job.number)
        if known and known.array_id is None and not known.het_leader and not known.restarts:
            self._parts = [JobPart(known.id, JobId(known.id), known.nodes)]
            self._located = bool(known.end_time and known.nodes)
        elif self._slurm_answers and not self._config.fleet.simulated:
            self._ask_for_parts(job._replace(offset=None))
            leaders = {part.name.number for part in self._parts if part.name.offset}
            for leader in leaders - {job.number}:
                self._ask_for_parts(JobId(leader))

    def _ask_for_parts(self, job: JobId) -> None:
        slurm = scontrol(self._config)
        with suppress(SlurmError):
            self._parts += queued_parts(slurm, job)
        with suppress(SlurmError):  # not every site has slurmdbd
            accounted = accounted_parts(slurm, job)
            self._parts += accounted
            self._located = any(part.nodes for part in accounted)


def _name(end: JobEnd) -> JobId:
    if end.het_leader:  # Slurm numbers the components in a row
        return JobId(end.het_leader, None, end.id - end.het_leader)
    return JobId(end.array_id or end.id, end.array_task)


def _is_of(end: JobEnd, numbers: Collection[int]) -> bool:
    return end.id in numbers or end.array_id in numbers or end.het_leader in numbers
