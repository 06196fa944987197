"""The history, read as verdicts and actions or as one timeline."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.model.clock import MINUTE
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.state import JobRecord
from slurm_gpuhealth.node.context import Context

_DECISIONS = ("job", "fault", "action", "dcgm", "active", "stress", "boot")
_AROUND_A_JOB_SECONDS = MINUTE


class Past(NamedTuple):
    """A node's events, from its own history or from the fleet directory."""

    # By kinds, since, until, job and limit, as History.events() takes them.
    events: Callable[
        [Sequence[str], Optional[float], Optional[float], Optional[int], int], list[Event]
    ]
    running: Sequence[JobRecord]
    counters: Callable[[float], Iterable[Event]]


def own_past(context: Context) -> Past:
    jobs = filter(None, map(context.state.job, context.state.job_ids()))
    running = [job for job in jobs if job.gpus and not job.stopped]
    return Past(context.history.events, running, lambda since: _counters(context, since))


def decisions(past: Past, since: Optional[float], job: Optional[int], limit: int) -> list[Event]:
    return past.events(_DECISIONS, since, None, job, limit or -1)


def timeline(past: Past, since: Optional[float], job: Optional[int], limit: int) -> list[Event]:
    """For a job: its own events, and those of the node and its GPUs while it ran."""
    until = None
    gpus: set[int] = set()
    if job is not None:
        own = list(_with_starts(past, past.events((), None, None, job, -1), job))
        if not own:
            return []
        since = max(since or 0, min(event.time for event in own))
        running = any(record.id == job for record in past.running)
        until = None if running else max(event.time for event in own) + _AROUND_A_JOB_SECONDS
        gpus = {gpu for event in own for gpu in event.detail.get("gpus", ())}
    stored = past.events((), since, until, None, limit if limit and job is None else -1)
    events = [*_with_starts(past, stored, job), *past.counters(since or 0)]
    chosen = [
        event
        for event in events
        if (since or 0) <= event.time <= (until or float("inf"))
        and (job is None or event.job == job or (event.job is None and _on(event, gpus)))
    ]
    return sorted(chosen, key=lambda event: event.time)[-limit:]


def _on(event: Event, gpus: set[int]) -> bool:
    return event.gpu is None or not gpus or event.gpu in gpus


def _with_starts(past: Past, events: list[Event], job: Optional[int]) -> Iterator[Event]:
    """A job's start is stored with its verdict, or in its note while it runs."""
    for event in events:
        if event.kind == "job":
            detail = {"gpus": event.detail.get("gpus", [])}
            mark = Event(
                event.time, "scheduler", "job-end", "", event.job, event.uid, detail=detail
            )
            if event.detail.get("started_at"):
                started = event.detail["started_at"]
                yield mark._replace(
                    time=started, name="job-start", message=_started(detail["gpus"])
                )
            yield mark._replace(message=f"ended with exit code {event.detail.get('exit_code')}")
        yield event
    for note in past.running:
        if job in (None, note.id):
            detail = {"gpus": list(note.gpus)}
            yield Event(
                note.started_at,
                "scheduler",
                "job-start",
                _started(detail["gpus"]),
                note.id,
                detail=detail,
            )


def _started(gpus: list[int]) -> str:
    return f"started on GPU {','.join(map(str, gpus))}" if gpus else "started"


def _counters(context: Context, since: float) -> Iterator[Event]:
    stored = context.state.sample()
    indices = stored.indices if stored else {}
    for step in context.history.growth(min(since, time.time())):
        if step.since == step.time:
            continue  # counted from a kernel event, which is there already
        index = indices.get(step.subject)
        where = f" on {step.subject}" if index is None else ""
        message = f"grew by {step.amount:.0f}{where}"
        yield Event(step.time, "counter", step.counter, message, gpu=index)
