"""Join the verdicts of a job's nodes, and find the node that failed first."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Optional

from slurm_gpuhealth.model.clock import MINUTE
from slurm_gpuhealth.model.finding import NO_CAUSE
from slurm_gpuhealth.model.report import Entry, Fleet, FleetNode, JobEnd

# "fault": the node's own evidence. "silence": it stopped reporting or rebooted under the job.
# "dumps": by PyTorch's dumps, the other ranks waited for it. "output": the job's output names it.
# "unproven": its own evidence, but the job was cancelled or succeeded, or the fault only warns.
Basis = Literal["fault", "silence", "dumps", "unproven", "output"]
Role = Literal["culprit", "faulty", "silent", "followed", "failed", "finished", "running"]

_SLACK_SECONDS = 2 * MINUTE
_DEATH_SECONDS = 20 * MINUTE  # from a node's last report until Slurm gives it and its job up
HARDWARE = (
    "gpu_hardware",
    "host_hardware",
    "interconnect",
    "power_thermal",
    "system_software",
    "network",
)
_JOBS_OWN = ("application", "out_of_memory")


class NodeOutcome(NamedTuple):
    """What happened on one node in one run of the job."""

    node: str
    role: Role
    time: float  # of its fault if that is known, else of the job's end there or of its last report
    category: str
    cause: str
    gpu: Optional[int] = None
    started_at: Optional[float] = None
    ended_at: Optional[float] = None
    fault: str = ""  # one that the node had under the job, whatever ended that


class Run(NamedTuple):
    attempt: int
    outcomes: tuple[NodeOutcome, ...]  # the culprit first, then by time
    node_count: int
    category: str
    cause: str
    advice: str
    basis: Optional[Basis] = None  # None: no node is known to be at fault
    own_fault: bool = False  # the cause is the job's own

    @property
    def missing(self) -> int:
        return self.node_count - len(self.outcomes)

    @property
    def culprit(self) -> Optional[NodeOutcome]:
        return self.outcomes[0] if self.basis else None


def runs_of(
    fleet: Fleet, job_id: int, last_nodes: Collection[str] = (), components: Collection[int] = ()
) -> list[Run]:
    """Return the runs of the job and these other components of it, oldest first.

    last_nodes is where Slurm says it ended.
    """
    ids = {job_id, *components}
    ends: dict[int, dict[str, JobEnd]] = {}
    parts: dict[int, dict[tuple[int, str], int]] = {}  # node counts, by attempt, component and node
    unfinished = {}
    nodes = {node.name: node for node in fleet.nodes}
    for name, node in nodes.items():
        for end in node.report.jobs if node.report else ():
            if end.id in ids:
                here = ends.setdefault(end.attempt, {})  # components can share a node
                here[name] = max(end, here.get(name, end), key=_weight)
                parts.setdefault(end.attempt, {})[end.id, name] = end.node_count
        for job in node.report.open_jobs if node.report else ():
            if job.id in ids:
                unfinished[name] = job
    runs = []
    for attempt in sorted(ends):
        node_ends = ends[attempt]
        ended = max(end.time for end in node_ends.values())
        lost = {name: job for name, job in unfinished.items() if job.started_at < ended}
        unfinished = {name: job for name, job in unfinished.items() if name not in lost}
        others = {name: (job.started_at, job.cut_off) for name, job in lost.items()}
        if attempt == max(ends) and not unfinished and node_ends.keys() <= set(last_nodes):
            began = min(end.started_at or end.time for end in node_ends.values())
            others = {name: (began, False) for name in last_nodes if name in nodes} | others
        outcomes = [_ended(nodes[name], end) for name, end in node_ends.items()]
        for name in others.keys() - node_ends.keys():
            outcomes += _without_verdict(nodes[name], *others[name], ended)
        counts = {part: count for (part, _), count in parts[attempt].items()}
        node_count = sum(counts.values()) - len(parts[attempt]) + len(node_ends)
        runs.append(_run(attempt, outcomes, node_ends, nodes, node_count))
    outcomes = [
        outcome
        for name, job in unfinished.items()
        for outcome in _without_verdict(nodes[name], job.started_at, job.cut_off, None)
    ]
    return [*runs, _run(max(ends, default=0) + 1, outcomes, {}, nodes, 0)] if outcomes else runs


def _ended(node: FleetNode, end: JobEnd) -> NodeOutcome:
    role: Role = "faulty" if end.proven else "finished" if end.category == "none" else "failed"
    time = end.time
    if end.proven:
        # A fault that no kernel line dates may have been seen by a periodic run.
        seen = (fault.time for fault in _faults_under(node, end) if fault.gpu == end.gpu)
        time = end.fault_time or min(seen, default=time)
    messages = [fault.message for fault in _faults_under(node, end)]
    fault = end.cause if _witnessed(node, end) else next(iter(messages), "")
    return NodeOutcome(
        node.name, role, time, end.category, end.cause, end.gpu, end.started_at, end.time, fault
    )


def _faults_under(node: FleetNode, end: JobEnd) -> list[Entry]:
    began = end.started_at or end.time - _SLACK_SECONDS
    faults = node.report.faults if node.report else ()
    return [fault for fault in faults if began <= fault.time <= end.time]


def _witnessed(node: FleetNode, end: JobEnd) -> bool:
    """Return whether the cause is from the node's own evidence, and not only the job's output."""
    if end.witnessed is not None:
        return end.witnessed
    return end.category in HARDWARE and bool(end.fault_time or _faults_under(node, end))


def _weight(end: JobEnd) -> tuple[bool, bool, int]:
    return end.proven, bool(end.witnessed), _specificity(end.category)


def _without_verdict(
    node: FleetNode, began: float, cut_off: bool, ended: Optional[float]
) -> Iterator[NodeOutcome]:
    """Yield the outcome of a node with no verdict, or nothing if that is only late."""
    report = node.report
    last_report = report.time if report else node.since or ended or began
    down = node.slurm is not None and node.slurm.down
    recent = ended is None or (ended - last_report < _DEATH_SECONDS and last_report <= ended)
    faults = [
        fault for fault in (report.faults if report else ()) if began <= fault.time <= (ended or 0)
    ]
    if faults:
        _, name, message, gpu, *_ = faults[0]
        yield NodeOutcome(
            node.name, "faulty", faults[0].time, "unknown", f"{message} ({name})", gpu, began
        )
    elif cut_off:
        time = min(last_report, ended or last_report)
        yield NodeOutcome(
            node.name, "silent", time, "unknown", "it rebooted under the job", None, began
        )
    elif down or (report and node.status == "stale" and recent):
        time = min(last_report, ended or last_report)
        yield NodeOutcome(
            node.name, "silent", time, "unknown", "it went silent under the job", None, began
        )
    elif ended is None:
        yield NodeOutcome(node.name, "running", last_report, "none", "", None, began)


def _run(
    attempt: int,
    outcomes: Sequence[NodeOutcome],
    ends: Mapping[str, JobEnd],
    nodes: Mapping[str, FleetNode],
    node_count: int,
) -> Run:
    outcomes = sorted(outcomes, key=lambda outcome: (outcome.time, outcome.node))
    node_count = max(len(outcomes), node_count)
    first, basis = _first(outcomes, ends, nodes)
    if first:
        rest = (outcome for outcome in outcomes if outcome is not first)
        role: Role = "failed" if basis == "unproven" else "followed"
        followers = (
            outcome._replace(role=role) if outcome.role == "failed" else outcome for outcome in rest
        )
        outcomes = [first._replace(role="culprit"), *followers]
    else:
        counts = Counter(outcome.cause for outcome in outcomes)
        first = max(
            outcomes, key=lambda outcome: (_specificity(outcome.category), counts[outcome.cause])
        )
    report = nodes[first.node].report
    advice = report.advice.get(first.cause, "") if report else ""
    end = None if basis else ends.get(first.node)
    own_fault = bool(end and (end.own_fault or end.category in _JOBS_OWN))
    return Run(
        attempt, tuple(outcomes), node_count, first.category, first.cause, advice, basis, own_fault
    )


def _first(
    outcomes: Sequence[NodeOutcome], ends: Mapping[str, JobEnd], nodes: Mapping[str, FleetNode]
) -> tuple[Optional[NodeOutcome], Optional[Basis]]:
    """Pick the culprit and the evidence for it. A timeout only shows a wait for another node."""
    named = {
        name
        for name, end in ends.items()
        if end.named and end.category in HARDWARE and not end.own_fault
    }
    witnessed = {name for name, end in ends.items() if _witnessed(nodes[name], end)}
    waited_for = {name for name, end in ends.items() if end.waited_for}
    candidates: Mapping[Basis, list[NodeOutcome]] = {
        "fault": [outcome for outcome in outcomes if outcome.role == "faulty"],
        "silence": [outcome for outcome in outcomes if outcome.role == "silent"],
        "dumps": [outcome for outcome in outcomes if outcome.node in waited_for],
        "unproven": [outcome for outcome in outcomes if outcome.node in witnessed],
        "output": [outcome for outcome in outcomes if outcome.node in named],
    }
    return next(((found[0], basis) for basis, found in candidates.items() if found), (None, None))


def _specificity(category: str) -> int:
    return NO_CAUSE.index(category) if category in NO_CAUSE else len(NO_CAUSE)
