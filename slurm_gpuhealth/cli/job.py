"""The `job` command."""

from collections.abc import Sequence
from typing import Any, Optional

import click

from slurm_gpuhealth.cli.options import Parsed, fleet_options, settings
from slurm_gpuhealth.cli.render import format_time, print_json, print_table, report_missing
from slurm_gpuhealth.fleet.culprit import Run
from slurm_gpuhealth.fleet.job import Task, TimelineEntry, job_summary
from slurm_gpuhealth.fleet.job_text import headline, particulars
from slurm_gpuhealth.model.finding import PREFIX
from slurm_gpuhealth.model.report import Fleet
from slurm_gpuhealth.model.slurm import JobId
from slurm_gpuhealth.model.text import pluralize, printable
from slurm_gpuhealth.slurm.hostlist import fold


@click.command()
@click.argument("job_id", metavar="ID", type=Parsed(JobId.parse))
@fleet_options
def job(job_id: JobId, nodes: Optional[Sequence[str]], live: bool, as_json: bool) -> None:
    """Name the node that failed a job first, from the verdicts of all its nodes.

    ID is 8, an array's task 8_1, or a heterogeneous job's component 8+1. An array's own id lists
    its tasks. Any user can run it, for any job. It shows no job's name, user or output.

    \b
    Examples:
      gpuhealth job 4242
      gpuhealth job 4300_17
      gpuhealth job 4242 --live -w gpu[001-064] --json
    """
    summary = job_summary(settings(), job_id, nodes, live)
    missing = report_missing(summary.fleet)
    if as_json:
        document = {
            "job": summary.id,
            "id": str(summary.name),
            "state": summary.state,
            **_document(summary.decisive),
            "hang": next(
                (each.message for each in summary.timeline if each.what == "job-hang"), None
            ),
            "stragglers": [straggler._asdict() for straggler in summary.stragglers],
            "attempts": [_document(run) for run in summary.runs],
            "tasks": [
                {"job": task.id, "id": str(task.name), **_document(task.run)}
                for task in summary.tasks
            ],
            "timeline": [entry._asdict() for entry in summary.timeline],
        }
        print_json(document | missing)
        return
    if summary.tasks:
        click.echo("\n  ".join(map(printable, _array_lines(job_id, summary.tasks))) + "\n")
    for run in summary.runs:
        attempt = f", attempt {run.attempt}" if len(summary.runs) > 1 or run.attempt > 1 else ""
        rest = list(particulars(run))
        if any(outcome.role == "running" for outcome in run.outcomes):
            rest += _troubles(run, summary.timeline)
        if run.culprit and run.basis == "dumps":
            rest.insert(0, _state_of(run.culprit.node, summary.fleet))
        if run is summary.runs[-1]:
            rest += [f"{node} is a straggler: {how}." for _, node, how in summary.stragglers]
        title = f"Job {summary.name}{attempt}, on {pluralize(run.node_count, 'node')}"
        lines = [f"{title}: {headline(run)}", *rest]
        click.echo("\n  ".join(map(printable, lines)) + "\n")
    rows = ([format_time(at), fold(names), *words] for at, names, *words in summary.timeline)
    print_table(("Time", "Nodes", "What", "Message"), rows)


def _document(run: Run) -> dict[str, Any]:
    return {
        "attempt": run.attempt,
        "culprit": run.culprit and run.culprit.node,
        "gpu": run.culprit and run.culprit.gpu,
        **{
            key: getattr(run, key) for key in ("basis", "category", "cause", "advice", "node_count")
        },
        "nodes": [outcome._asdict() for outcome in run.outcomes],
    }


def _state_of(name: str, fleet: Fleet) -> str:
    node = next(node for node in fleet.nodes if node.name == name)
    if node.status == "ok":
        return f"{name} shows no fault of its own."
    return f"{name} is now {node.status}: {node.reason.removeprefix(PREFIX)}."


def _troubles(run: Run, timeline: Sequence[TimelineEntry]) -> list[str]:
    """Return the faults and hangs of a run that goes on."""
    began = min(outcome.started_at or outcome.time for outcome in run.outcomes)
    return [
        f"{fold(entry.nodes)}: {entry.message}."
        for entry in timeline
        if entry.what in ("job-fault", "job-hang") and entry.time >= began
    ]


def _array_lines(array: JobId, tasks: Sequence[Task]) -> list[str]:
    """Return a line for each verdict on the array's tasks, those that blame a node first."""
    alike: dict[str, list[str]] = {}
    for task in sorted(tasks, key=lambda task: (not task.run.basis, task.run.category == "none")):
        alike.setdefault(headline(task.run), []).append(str(task.name))
    return [
        f"Array {array}: its nodes know of {pluralize(len(tasks), 'task')}.",
        *(f"{fold(names)}: {words}" for words, names in alike.items()),
    ]
