"""Turn one node's events into its faults, its drains and the jobs that they ended. It is pure."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Optional

from slurm_gpuhealth.export.report_past import loss_of
from slurm_gpuhealth.fleet.losses import Run
from slurm_gpuhealth.model.clock import DAY, HOUR, MINUTE
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.finding import DIAGNOSING, check_of, step_of
from slurm_gpuhealth.model.report import FleetNode, Loss, Report
from slurm_gpuhealth.node.limits import WAITING

UNKNOWN = "unknown"

# What an event says of a fault. "held": the node waits for a person, perhaps only after a wait.
_Kind = Literal["strike", "drained", "held", "waiting", "observed"]
_ACTIONS: dict[str, _Kind] = {
    "drain": "drained",
    "rma": "drained",
    "quarantine": "drained",
    "needs-person": "held",
    "transient": "waiting",
    "diagnose": "waiting",
    "would-drain": "observed",
}
_ROUNDING = 1  # second, by which a drain's start may differ from its first event
_TOGETHER = 10 * MINUTE
_OBSERVED_AGAIN = DAY + HOUR  # observe mode records a standing fault once a day


class Drain(NamedTuple):
    start: float
    end: float
    cause: str  # the check
    closed: bool = True


class Fault(NamedTuple):
    time: float
    cause: str
    drains: tuple[Drain, ...] = ()  # several, if the node was resumed with the fault standing
    observed: bool = False  # in observe mode


class NodePast(NamedTuple):
    faults: list[Fault]
    drains: list[Drain]  # waits and diagnostics too
    runs: list[Run]


class _Sign(NamedTuple):
    time: float
    kind: _Kind
    check: str


class _Episode(NamedTuple):
    signs: list[_Sign]
    drain: Optional[Drain] = None


class _Standing(NamedTuple):
    place: int  # of its fault
    until: float  # later, the same check shows a new fault
    struck: bool  # not in observe mode, nor in maintenance


def past_of_history(
    node: FleetNode, events: Sequence[Event], still_open: Optional[Loss], gpus: int
) -> NodePast:
    signs, drains = [], []
    runs: dict[tuple[int, Optional[float]], Run] = {}
    for event in events:
        if event.kind == "fault":
            signs.append(_Sign(event.time, "strike", event.name))
        elif event.kind == "action" and event.name in _ACTIONS:
            if not event.detail.get("transient"):
                signs.append(_sign(event.time, _ACTIONS[event.name], event.message))
        elif event.kind == "job" or event.name in ("resume", "job-fault"):
            detail, loss = event.detail, loss_of(event, gpus)
            if event.job is None:
                drains += [loss] if loss else []
                continue
            key = (event.job, detail.get("started_at"))
            if event.kind == "job":
                runs.pop(key, None)  # the verdict replaces the notice to a running job
            if detail.get("proven") or detail.get("gpus_lost"):
                start, end, held, _ = loss or Loss(event.time, event.time, 0)
                cause = event.name if event.kind == "job" else UNKNOWN
                facts = (detail.get("attempt"), event.uid, detail.get("account"), node.name, cause)
                runs[key] = Run(start, end, held, event.job, *facts)
    return _past(node, signs, drains, still_open, runs.values())


def past_of_report(node: FleetNode, report: Report, still_open: Optional[Loss]) -> NodePast:
    """Take from a report what it has kept, for a node that copies no history."""
    signs = [_Sign(fault.time, "strike", fault.name) for fault in report.faults] + [
        _sign(action.time, _ACTIONS[action.name], action.message)
        for action in report.actions
        if _ACTIONS.get(action.name, "observed") != "observed"  # those are among its faults
    ]
    verdicts = {(job.id, job.started_at): job for job in report.jobs if job.proven}
    runs = [
        Run(job.time, job.time, 0, job.id, job.attempt, job.uid, None, node.name, job.category)
        for job in report.jobs
        if job.proven and not job.started_at
    ]
    for start, end, gpus, job_id in report.losses:
        if job_id is not None:
            run, job = Run(start, end, gpus, job_id, node=node.name), verdicts.get((job_id, start))
            run = run._replace(attempt=job.attempt, uid=job.uid) if job else run
            runs.append(run._replace(cause=job.category if job else UNKNOWN))
    drains = [loss for loss in report.losses if loss.job is None]
    return _past(node, signs, drains, still_open, runs)


def _sign(time: float, kind: _Kind, reason: str) -> _Sign:
    check = check_of(reason) or UNKNOWN
    return _Sign(time, "waiting" if check == DIAGNOSING else kind, check)


def _past(
    node: FleetNode,
    signs: list[_Sign],
    closed: Sequence[Loss],
    still_open: Optional[Loss],
    runs: Iterable[Run],
) -> NodePast:
    drains: list[Drain] = []
    for loss in sorted(closed, key=lambda loss: loss.end):
        start = loss.start
        while drains and drains[-1].end > start + _ROUNDING:  # a killed hook ended it once before
            start = min(start, drains.pop().start)
        drains.append(Drain(start, loss.end, UNKNOWN))
    # The report may have been read just before the resume, and the history after it.
    if still_open and not (drains and drains[-1].end > still_open.start + _ROUNDING):
        drains.append(Drain(still_open.start, still_open.end, UNKNOWN, closed=False))
        if not any(sign.time >= still_open.start - _ROUNDING for sign in signs):
            kind: _Kind = "waiting" if step_of(node.reason) == WAITING else "held"
            reason = node.reason if check_of(node.reason) or not node.report else node.report.reason
            signs.append(_sign(still_open.start, kind, reason))
    episodes = _episodes(sorted(signs, key=lambda sign: sign.time), drains)
    faults = _faults(episodes)
    drains = [episode.drain for episode in episodes if episode.drain]
    return NodePast(faults, drains, [_with_cause(run, faults) for run in runs])


def _episodes(signs: Sequence[_Sign], drains: Sequence[Drain]) -> list[_Episode]:
    """Give each drain its signs and its cause. A sign in no drain is an episode of its own."""
    starts = [drain.start for drain in drains]
    inside: list[list[_Sign]] = [[] for _ in drains]
    episodes = []
    for sign in signs:
        place = bisect_right(starts, sign.time) - 1
        # A drain that follows at once upon another begins just before that one's end is recorded.
        early = starts[place + 1] - sign.time if place + 1 < len(starts) else _ROUNDING
        if early < _ROUNDING and (place < 0 or early < sign.time - starts[place]):
            inside[place + 1].append(sign)
        elif place >= 0 and sign.time <= drains[place].end + _ROUNDING:
            inside[place].append(sign)
        elif sign.kind != "held":
            episodes.append(_Episode([sign]))
    for drain, own in zip(drains, inside):
        cause = next((sign.check for sign in (*_proofs(own), *own)), UNKNOWN)
        episodes.append(_Episode(own, drain._replace(cause=cause)))
    return sorted(episodes, key=lambda each: each.drain.start if each.drain else each.signs[0].time)


def _proofs(signs: Sequence[_Sign]) -> list[_Sign]:
    """Return the signs that prove a fault. The first is the one that the reason named."""
    waited = any(sign.kind == "waiting" for sign in signs)
    proofs = [sign for sign in signs if sign.kind not in ("waiting", "held" if waited else "")]
    return sorted(proofs, key=lambda sign: sign.kind != "drained")


def _faults(episodes: Sequence[_Episode]) -> list[Fault]:
    """Count each fault once, however often it is seen and whatever comes in between."""
    faults: list[Fault] = []
    standing: dict[str, _Standing] = {}  # by check
    undrained_at = -math.inf  # of the last sign, while the last fault has no drain
    for signs, drain in episodes:
        if not (proofs := _proofs(signs)):
            continue
        first = proofs[0]
        # What is found once the node is out does not tell why it went out.
        opening = [sign for sign in proofs if sign.time <= first.time + _ROUNDING]
        place = _standing_fault(opening, standing)
        if place is None:
            if drain or first.time - undrained_at >= _TOGETHER:  # else several GPUs, or Xids
                began = min(sign.time for sign in opening)
                # The reason may still name an old fault, beside which a new one has come.
                new = (sign for sign in opening if _standing_fault([sign], standing) is None)
                faults.append(Fault(began, next(new, first).check, (), first.kind == "observed"))
            place = len(faults) - 1
        if drain:
            faults[place] = faults[place]._replace(drains=(*faults[place].drains, drain))
        if place == len(faults) - 1:
            undrained_at = -math.inf if faults[place].drains else first.time
        for time, kind, check in sorted(proofs):
            # With no drain, the breaker held it back, or the node lost its record.
            until = drain.end + HOUR if drain else math.inf
            until = time + _OBSERVED_AGAIN if kind == "observed" else until
            known = standing.get(check)
            struck = kind == "strike" or bool(known and known.place == place and known.struck)
            standing[check] = _Standing(place, until, struck)
    return faults


def _standing_fault(signs: Sequence[_Sign], standing: Mapping[str, _Standing]) -> Optional[int]:
    """Return the place of the earlier fault that these signs are of, if any."""
    struck = any(sign.kind == "strike" for sign in signs)  # which a fault is only once
    for sign in signs:
        known = standing.get(sign.check)
        if known and sign.time < known.until and not (known.struck and struck):
            return known.place
    return None


def _with_cause(run: Run, faults: Sequence[Fault]) -> Run:
    """Name the node's last fault during the run, in place of the verdict's category."""
    for fault in reversed(faults):
        over = max([fault.time, *(drain.end for drain in fault.drains)])
        if fault.time <= run.end + _ROUNDING and over >= min(run.start, run.end - _TOGETHER):
            return run._replace(cause=fault.cause)
    return run
