"""Summarize one job from what all its nodes have recorded, for `gpuhealth job`."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet.culprit import Run, runs_of
from slurm_gpuhealth.fleet.job_search import JobSearch
from slurm_gpuhealth.fleet.stragglers import Straggler, of_job
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.report import Fleet, FleetNode, JobEnd, Report
from slurm_gpuhealth.model.slurm import Job, JobId

_AFTER_END_SECONDS = 60
_NOT_FAILED = ("PENDING", "RUNNING", "SUSPENDED", "COMPLETED")


class TimelineEntry(NamedTuple):
    time: float
    nodes: tuple[str, ...]
    what: str  # "start", a Role, or an action's name
    message: str


class Task(NamedTuple):
    id: int
    name: JobId
    run: Run  # the decisive one


class JobSummary(NamedTuple):
    fleet: Fleet
    runs: Sequence[Run]
    timeline: Sequence[TimelineEntry]
    state: Optional[str]  # while Slurm remembers the job
    stragglers: Sequence[Straggler]
    id: int  # the raw one
    name: JobId
    tasks: Sequence[Task]  # if an array was asked for

    @property
    def decisive(self) -> Run:
        """Return the last failed run, even if a requeue then succeeded; else the last run."""
        return _decisive(self.runs)


def job_summary(
    config: Config, job: JobId, nodes: Optional[Sequence[str]], live: bool
) -> JobSummary:
    """Summarize a job, a task, or a heterogeneous job or its component.

    An array's id gives each task's verdict, and the whole summary of one of them.
    """
    search = JobSearch(config, job, nodes, live)
    names = search.names()
    tasks = _tasks(search.fleet(), job, names) if job == JobId(job.number) else []
    job_id = _raw_id(job, names, tasks)
    if job_id is None:
        raise GpuHealthError(_not_found_message(job, None, search.fleet()))
    name = names.get(job_id, JobId(job_id))
    search.read(job_id if name.offset is None else name.number)
    names = search.names()
    components = [
        raw for raw, each in names.items() if each.offset is not None and each.number == name.number
    ]
    members = search.members({job_id, *components})
    for component in components if members else ():
        search.read(component, members)
    search.read_faults(members)
    fleet, in_slurm = search.fleet(), search.in_slurm(job_id)

    def runs_with(ids: Collection[int]) -> list[Run]:
        ended = [each for each in map(search.in_slurm, ids) if each and each.end_time]
        return runs_of(fleet, job_id, {node for each in ended for node in each.nodes}, ids)

    ids = {job_id, *components}
    runs = runs_with(ids)
    if name.offset is not None:
        own = runs_with({job_id}) if name.offset or job.offset is not None else []
        if own and not _blames_another_component(runs, own):
            runs, ids = own, {job_id}
        else:
            name = JobId(name.number)
    if not runs:
        raise GpuHealthError(_not_found_message(job, in_slurm, fleet))
    entries = [entry for run in runs for entry in _timeline(run, fleet, ids)]
    timeline = sorted(dict.fromkeys(entries), key=lambda entry: entry.time)
    state = in_slurm.state if in_slurm else None
    return JobSummary(fleet, runs, timeline, state, of_job(fleet, job_id), job_id, name, tasks)


def _decisive(runs: Sequence[Run]) -> Run:
    return max(runs, key=lambda run: (run.category != "none", run.attempt))


def _tasks(fleet: Fleet, array: JobId, names: Mapping[int, JobId]) -> list[Task]:
    """Return the verdict on each of the array's tasks that a node has seen end."""
    ours = {
        raw for raw, name in names.items() if name.task is not None and name.number == array.number
    }
    members: dict[int, list[FleetNode]] = defaultdict(list)
    for node in fleet.nodes if ours else ():
        report = node.report or Report(node.name, 0)
        ends: dict[int, list[JobEnd]] = defaultdict(list)
        for end in (end for end in report.jobs if end.id in ours):
            ends[end.id].append(end)
        for raw, own in ends.items():
            members[raw].append(node._replace(report=report._replace(jobs=tuple(own))))
    return [
        Task(raw, names[raw], _decisive(runs_of(fleet._replace(nodes=tuple(members[raw])), raw)))
        for raw in sorted(members, key=names.__getitem__)
    ]


def _raw_id(job: JobId, names: Mapping[int, JobId], tasks: Sequence[Task]) -> Optional[int]:
    if job != JobId(job.number):
        return next((raw for raw, name in names.items() if name == job), None)
    if not tasks or any(task.id == job.number for task in tasks):  # one task has the array's id
        return job.number
    return max(tasks, key=lambda task: (bool(task.run.basis), task.run.category != "none")).id


def _blames_another_component(whole: Sequence[Run], own: Sequence[Run]) -> bool:
    culprits = {(run.attempt, run.culprit.node) for run in own if run.culprit}
    return any(run.culprit and (run.attempt, run.culprit.node) not in culprits for run in whole)


def _not_found_message(job: JobId, in_slurm: Optional[Job], fleet: Fleet) -> str:
    state = f"it is {in_slurm.state}, and " if in_slurm else ""
    skipped = f" ({len(fleet.skipped)} could not be read)" if fleet.skipped else ""
    if in_slurm and in_slurm.state in _NOT_FAILED:
        why = "a GPU job that has not failed appears after its nodes' next periodic run"
    elif job.task is not None and not in_slurm:
        why = "nodes know a task that did not fail only by its JobIDRaw, its $SLURM_JOB_ID"
    elif job != JobId(job.number):
        why = "nodes record only GPU jobs, and those of release 0.1.0 only by JobIDRaw"
    else:
        why = f"`gpuhealth history --job {job}` on a node has the GPU jobs that reports drop"
    notes = "".join(f"; {note}" for note in fleet.notes[-1:] if fleet.has_slurm)
    return f"job {job}: {state}no node's report{skipped} lists it; {why}{notes}"


def _timeline(run: Run, fleet: Fleet, ids: Collection[int]) -> list[TimelineEntry]:
    """Build a run's timeline. Nodes with the same outcome share one entry, at the first time."""
    began = min(outcome.started_at or outcome.time for outcome in run.outcomes)
    ended = max(outcome.ended_at or outcome.time for outcome in run.outcomes) + _AFTER_END_SECONDS
    everyone = tuple(outcome.node for outcome in run.outcomes)
    entries = [TimelineEntry(began, everyone, "start", f"attempt {run.attempt}")]
    alike: dict[tuple[str, str], list[str]] = {}
    first: dict[tuple[str, str], float] = {}
    for outcome in run.outcomes:
        gpu = "" if outcome.gpu is None else f"GPU{outcome.gpu} "
        key = (outcome.role, gpu + outcome.cause)
        alike.setdefault(key, []).append(outcome.node)
        first.setdefault(key, outcome.time)
    entries += [TimelineEntry(first[key], tuple(names), *key) for key, names in alike.items()]

    members = set(everyone)
    return entries + [
        TimelineEntry(action.time, (node.name,), action.name, action.message)
        for node in fleet.nodes
        for action in (node.report.actions if node.report else ())
        if action.job in ids
        or (action.job is None and node.name in members and began <= action.time <= ended)
    ]
