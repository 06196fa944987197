"""Add the history's new events to a report: its faults, actions, jobs and GPU hours."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.checks.overrides import enforces
from slurm_gpuhealth.config.schema import Policy
from slurm_gpuhealth.model.clock import DAY, HOUR, MINUTE
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.report import Entry, JobEnd, Loss, Report, Use
from slurm_gpuhealth.model.text import shorten

_WEEK = 7 * DAY
_WEEKS = 13
_MAX_FAULTS, _MAX_ACTIONS, _MAX_LOSSES = 100, 30, 100
# Jobs are kept by kind, so that a stream of small ones pushes out none that matters.
_MAX_JOBS = {"proven": 30, "shared": 60, "failed": 30, "fine": 10}
_MAX_MESSAGE = 200
_SAME_FAULT_SECONDS = 10 * MINUTE


class Week(NamedTuple):
    number: int  # since the epoch
    hours: Mapping[str, float] = {}  # by "UUID BUS_ID"
    shared_jobs: int = 0
    failed_shared_jobs: int = 0


def window_start(now: float) -> float:
    """Return the start of the time that a report covers. It is the same on every node."""
    return (now // _WEEK - _WEEKS + 1) * _WEEK


def with_events(
    report: Report, weeks: Iterable[Week], events: Iterable[Event], policy: Policy, now: float
) -> tuple[Report, tuple[Week, ...]]:
    """Return the report and its weekly totals, with these events added."""
    accumulator = _ReportAccumulator(report, weeks)
    accumulator.add(events, policy)
    return accumulator.result(window_start(now))


def with_older_events(report: Report, events: Iterable[Event]) -> Report:
    """Return the report with these faults, actions and jobs too, however many or old."""
    accumulator = _ReportAccumulator(report, ())
    accumulator.add(events, Policy())
    return accumulator.in_full()


def loss_of(event: Event, node_gpus: int) -> Optional[Loss]:
    """Return the loss that ends with this event: a drain, or the run of a job that a fault hit."""
    detail = event.detail
    if detail.get("out_seconds"):
        return Loss(max(event.time - detail["out_seconds"], 0), event.time, node_gpus)
    gpus = detail.get("gpus_lost")  # of a running job, until its end gives the whole loss
    if event.kind == "job" and detail.get("proven"):
        gpus = (len(detail.get("gpus") or ()) or node_gpus) * (detail.get("node_count") or 1)
    started_at = _rounded(detail.get("started_at"))
    return Loss(started_at, event.time, gpus, event.job) if gpus and started_at else None


class _ReportAccumulator:
    def __init__(self, report: Report, weeks: Iterable[Week]) -> None:
        self.faults = list(report.faults)
        self._report = report
        self._actions = list(report.actions)
        self._jobs = list(report.jobs)
        self._losses = list(report.losses)
        self._advice = dict(report.advice)
        self._weeks = {week.number: week for week in weeks}
        self._gpus = {gpu.gpu: gpu for gpu in report.gpus}

    def add(self, events: Iterable[Event], policy: Policy) -> None:
        for event in events:
            if event.kind == "job" and event.job is not None:
                self.add_job(event)
            elif event.kind == "fault" or self.would_be_fault(event, policy):
                self.faults.append(self.entry(event, event.name))
            elif event.kind in ("action", "dcgm", "boot"):
                self.add_action(event)

    def in_full(self) -> Report:
        def once(entries: list[Entry]) -> tuple[Entry, ...]:
            by_key = {entry[:3]: entry for entry in reversed(entries)}
            return tuple(by_key[key] for key in sorted(by_key))

        return self._report._replace(
            faults=once(self.faults),
            actions=once(self._actions),
            jobs=tuple({job[:2]: job for job in self._jobs}.values()),
            advice=self._advice,
        )

    def would_be_fault(self, event: Event, policy: Policy) -> bool:
        """Return whether enforce mode would record a fault; observe mode records none."""
        severe = event.detail.get("severity") == "fail" or event.detail.get("effect") == "drain"
        return (
            severe
            and not enforces(policy, event.name)
            and not any(
                fault.gpu == event.gpu and abs(event.time - fault.time) < _SAME_FAULT_SECONDS
                for fault in self.faults[-_MAX_FAULTS:]
            )
        )

    def entry(self, event: Event, name: str) -> Entry:
        gpu, uuid, bus_id = event.gpu, event.gpu_uuid, event.slot
        for known in () if uuid else self._report.gpus:  # a lost GPU gives no UUID
            if known.bus_id == bus_id if bus_id else known.gpu == gpu:
                gpu, uuid, bus_id = known.gpu, known.uuid, known.bus_id
        message = shorten(event.message, _MAX_MESSAGE)
        return Entry(round(event.time, 3), name, message, gpu, uuid, bus_id, event.job)

    def add_action(self, event: Event) -> None:
        name = event.name if event.kind == "action" else f"{event.kind}-{event.name}"
        self._actions.append(self.entry(event, name)._replace(uuid=None, bus_id=None))
        self._add_loss(event)

    def _add_loss(self, event: Event) -> None:
        if loss := loss_of(event, self._report.setup.gpus):
            digits = None if loss.job is None else 3
            start, end = round(loss.start, digits), round(loss.end, digits)
            self._forget_loss(loss.job, start)  # a killed hook may have ended this drain before
            self._losses.append(loss._replace(start=start, end=end))

    def _forget_loss(self, job: Optional[int], start: Optional[float]) -> None:
        self._losses = [loss for loss in self._losses if (loss.job, loss.start) != (job, start)]

    def add_job(self, event: Event) -> None:
        job, held = job_end(event), event.detail.get("gpus") or ()
        self._jobs.append(job)
        if event.detail.get("advice"):
            self._advice[job.cause] = event.detail["advice"]
        self._forget_loss(job.id, job.started_at)
        self._add_loss(event)
        number = int(event.time // _WEEK)
        week = self._weeks.get(number) or Week(number)
        hours = dict(week.hours)
        ran = max(job.time - (job.started_at or job.time), 0) / HOUR
        for gpu in filter(None, map(self._gpus.get, held or self._gpus)):
            key = f"{gpu.uuid or ''} {gpu.bus_id or ''}"
            hours[key] = hours.get(key, 0) + ran
        shared = week.shared_jobs + (job.node_count > 1)
        self._weeks[number] = Week(
            number, hours, shared, week.failed_shared_jobs + job.may_be_node_fault
        )

    def result(self, since: float) -> tuple[Report, tuple[Week, ...]]:
        weeks = tuple(week for week in self._weeks.values() if week.number * _WEEK >= since)
        jobs = _newest_jobs([job for job in self._jobs if job.time >= since])
        report = self._report._replace(
            shared_jobs=sum(week.shared_jobs for week in weeks),
            failed_shared_jobs=sum(week.failed_shared_jobs for week in weeks),
            advice={
                job.cause: self._advice[job.cause] for job in jobs if job.cause in self._advice
            },
            faults=tuple(fault for fault in self.faults[-_MAX_FAULTS:] if fault.time >= since),
            actions=tuple(
                action for action in self._actions[-_MAX_ACTIONS:] if action.time >= since
            ),
            jobs=jobs,
            losses=tuple(loss for loss in self._losses[-_MAX_LOSSES:] if loss.end >= since),
            use=_use(weeks),
        )
        return report, weeks


def job_end(event: Event) -> JobEnd:
    detail = event.detail
    return JobEnd(
        id=event.job or 0,
        time=round(event.time, 3),
        category=event.name,
        cause="" if event.name == "none" else shorten(event.message, _MAX_MESSAGE),
        attempt=detail.get("attempt") or 1,
        started_at=_rounded(detail.get("started_at")),
        uid=event.uid,
        node_count=detail.get("node_count") or 1,
        gpu=event.gpu,
        proven=bool(detail.get("proven")),
        named=bool(detail.get("points_here")),
        fault_time=_rounded(detail.get("fault_time")),
        waited_for=bool(detail.get("waited_for")),
        witnessed=detail.get("witnessed"),
        own_fault=bool(detail.get("own_fault")),
        array_id=detail.get("array_id"),
        array_task=detail.get("array_task"),
        het_leader=detail.get("het_leader"),
    )


def _rounded(moment: Optional[float]) -> Optional[float]:
    return round(moment, 3) if moment and moment > 0 else None


def _newest_jobs(jobs: Sequence[JobEnd]) -> tuple[JobEnd, ...]:
    remaining, kept = dict(_MAX_JOBS), []
    for job in reversed(jobs):
        plain = "fine" if job.category == "none" else "failed"
        kind = "proven" if job.proven else "shared" if job.may_be_node_fault else plain
        if remaining[kind]:
            remaining[kind] -= 1
            kept.append(job)
    return tuple(reversed(kept))


def _use(weeks: Iterable[Week]) -> tuple[Use, ...]:
    totals: dict[str, float] = {}
    for week in weeks:
        for key, hours in week.hours.items():
            totals[key] = totals.get(key, 0) + hours
    places = ((key.rpartition(" "), hours) for key, hours in totals.items())
    return tuple(
        Use(uuid or None, bus_id or None, round(hours, 2)) for (uuid, _, bus_id), hours in places
    )
