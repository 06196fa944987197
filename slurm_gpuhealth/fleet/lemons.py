"""Find the nodes, slots and GPUs that fail significantly often, given how much they ran."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Optional

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet.incidents import Blocks, Hit, bursts
from slurm_gpuhealth.fleet.load import blocks_of, load_reports
from slurm_gpuhealth.fleet.significance import binomial_tail, discovery_limit
from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.model.codec import stored_as
from slurm_gpuhealth.model.report import Entry, Fleet, JobEnd, Report

Kind = Literal["gpu", "slot", "gpu-or-slot", "node", "jobs"]

ACTIONS: Mapping[Kind, str] = {
    "gpu": "the fault followed the GPU: send it back (RMA)",
    "slot": "the fault stayed in the slot when the GPU changed: repair the host",
    "gpu-or-slot": "move the GPU to another slot or host, and see whether the fault follows",
    "node": "no one GPU explains it: inspect the host",
    "jobs": "jobs of several users failed with it: check its network, and run gpuhealth diag",
}
_FEWEST_FAULTS = 3
_FEWEST_USERS = 3
_FEWEST_PEERS = 8


_Subject = tuple[str, ...]  # ("gpu", uuid), ("slot", node, address) or ("node", node)


@stored_as(p_value="chance")
class Lemon(NamedTuple):
    kind: Kind
    nodes: tuple[str, ...]  # for a GPU, the hosts on which it failed, in order
    failures: int  # faults, or for "jobs" failed jobs
    expected: float
    p_value: float
    gpu_hours: float
    last_time: float
    causes: tuple[str, ...]  # the commonest first
    gpu: Optional[int] = None
    bus_id: Optional[str] = None
    uuid: Optional[str] = None
    serial: Optional[str] = None
    now_in: Optional[str] = None  # the node that holds the GPU today

    @property
    def action(self) -> str:
        return ACTIONS[self.kind]


def lemons(config: Config, nodes: Optional[Sequence[str]], live: bool) -> tuple[Fleet, list[Lemon]]:
    """Return the lemons among the given nodes, compared with all nodes that have a report."""
    fleet = load_reports(config, nodes if live else None, live, ("gpus", "faults", "jobs", "use"))
    found = find_lemons(fleet, blocks_of(config, fleet))
    if nodes is not None:
        wanted = set(nodes)
        found = [lemon for lemon in found if not wanted.isdisjoint((*lemon.nodes, lemon.now_in))]
    return fleet, found


def find_lemons(fleet: Fleet, blocks: Blocks) -> list[Lemon]:
    """Return the lemons, the most significant first. About 1% are false alarms."""
    reports = {node.name: node.report for node in fleet.nodes if node.report}
    faults = _own_faults(fleet, reports.values(), blocks)
    by_subject: dict[_Subject, list[_Fault]] = defaultdict(list)
    for fault in faults:
        for subject in fault.subjects:
            by_subject[subject].append(fault)
    peers = _peers(reports)
    suspects = list(_fault_suspects(reports, peers, by_subject))
    failed_jobs, job_suspects = _job_suspects(reports, peers)

    def p_value(suspect: _Suspect, failures: int) -> float:
        return binomial_tail(failures, suspect.trials, suspect.share)

    ranked = sorted(
        (p_value(suspect, len(by_subject[suspect.subject])), suspect) for suspect in suspects
    )
    ranked_by_jobs = sorted(
        (p_value(suspect, _independent_failures(failed_jobs[suspect.subject[1]])), suspect)
        for suspect in job_suspects
    )
    tests = sum(2 + 2 * max(len(report.use), report.setup.gpus) for report in reports.values())
    limit = discovery_limit((value for value, _ in (*ranked, *ranked_by_jobs)), tests)

    # Each failure is blamed once: a bad GPU makes a lemon of neither its slot nor its host,
    # and a bad node of none that merely shared its jobs.
    lemons: list[Lemon] = []
    blamed: set[Hashable] = set()
    for _, suspect in ranked:
        own = [fault for fault in by_subject[suspect.subject] if fault not in blamed]
        if _has_enough_faults(suspect.subject, own) and p_value(suspect, len(own)) <= limit:
            blamed.update(own)
            lemons.append(_lemon(suspect, own, p_value(suspect, len(own))))
    same_jobs = defaultdict(list)
    for node, jobs in failed_jobs.items():
        same_jobs[frozenset(map(_run, jobs))].append(node)
    for _, suspect in ranked_by_jobs:
        every = failed_jobs[suspect.subject[1]]
        jobs = [job for job in every if _run(job) not in blamed]
        if _independent_failures(jobs) and p_value(suspect, _independent_failures(jobs)) <= limit:
            blamed.update(map(_run, jobs))
            lemons.append(
                Lemon(
                    "jobs",
                    tuple(same_jobs[frozenset(map(_run, every))]),
                    len(jobs),
                    suspect.trials * suspect.share,
                    p_value(suspect, _independent_failures(jobs)),
                    suspect.hours,
                    max(job.time for job in jobs),
                    _commonest(job.category for job in jobs),
                )
            )
    return sorted(_located(lemons, reports.values()), key=lambda lemon: lemon.p_value)


class _Fault(NamedTuple):
    node: str
    entry: Entry

    @property
    def subjects(self) -> list["_Subject"]:
        return _subjects(self.node, self.entry.uuid, self.entry.bus_id)


class _Suspect(NamedTuple):
    """A candidate lemon. Each of `trials` failures falls on it with probability `share`."""

    subject: _Subject
    trials: int
    share: float
    hours: float


def _own_faults(fleet: Fleet, reports: Iterable[Report], blocks: Blocks) -> list[_Fault]:
    """Return the faults, oldest first, without those that hit many nodes at once."""
    # A node that was renamed or cloned repeats its history. Credit the oldest report.
    once: dict[tuple[str, Entry], _Fault] = {}
    for report in sorted(reports, key=lambda report: report.time):
        for entry in report.faults:
            once.setdefault((entry.uuid or report.node, entry), _Fault(report.node, entry))
    faults = sorted(once.values(), key=lambda fault: (fault.entry.time, fault.node))
    hits = [Hit(entry.time, node, entry.name, entry.gpu) for node, entry in faults]
    shared: set[Hit] = set()
    for incident in bursts(hits, hits, fleet, blocks):
        # One event does not strike the same GPU again and again.
        if max(Counter((hit.node, hit.gpu) for hit in incident.hits).values()) < _FEWEST_FAULTS:
            shared.update(incident.hits)
    return [fault for fault, hit in zip(faults, hits) if hit not in shared]


def _subjects(node: str, uuid: Optional[str], bus_id: Optional[str]) -> list[_Subject]:
    gpu: list[_Subject] = [("gpu", uuid)] if uuid else []
    return [*gpu, *([("slot", node, bus_id)] if bus_id else []), ("node", node)]


def _peers(reports: Mapping[str, Report]) -> dict[str, Hashable]:
    """Return each node's comparison group: its model and driver, if enough nodes have them."""
    levels = {
        name: [(report.setup.model, report.setup.driver), (report.setup.model,)]
        for name, report in reports.items()
    }
    sizes = Counter(key for keys in levels.values() for key in keys)
    return {
        name: next((key for key in keys if sizes[key] >= _FEWEST_PEERS), ())
        for name, keys in levels.items()
    }


def _groups_of(report: Report) -> list[Hashable]:
    """Return every comparison group that the node counts in."""
    return [(report.setup.model, report.setup.driver), (report.setup.model,), ()]


def _fault_suspects(
    reports: Mapping[str, Report],
    peers: Mapping[str, Hashable],
    by_subject: Mapping[_Subject, Sequence[_Fault]],
) -> Iterator[_Suspect]:
    hours: dict[Hashable, float] = defaultdict(float)  # by subject or group
    gpus: Counter[Hashable] = Counter()
    faults: Counter[Hashable] = Counter()
    for node, report in reports.items():
        for use in report.use:
            for subject in _subjects(node, use.uuid, use.bus_id):
                hours[subject] += use.hours
        for group in _groups_of(report):
            hours[group] += hours["node", node]
            gpus[group] += report.setup.gpus or 1
            faults[group] += len(by_subject.get(("node", node), ()))
    for subject, own in by_subject.items():
        if _has_enough_faults(subject, own):
            node = own[-1].node
            # A GPU that has failed on unlike hosts is held against all.
            group = peers[node] if all(peers[fault.node] == peers[node] for fault in own) else ()
            even = ((reports[node].setup.gpus or 1) if subject[0] == "node" else 1) / gpus[group]
            # Idle GPUs fail too, so one that hardly ran still gets half of an even share.
            share = max(hours[subject] / hours[group], even / 2) if hours[group] else even
            yield _Suspect(subject, faults[group], min(share, 1), hours[subject])


def _has_enough_faults(subject: _Subject, faults: Sequence[_Fault]) -> bool:
    """Require three faults, or two on different hosts: one bad day can give two.

    On a node, faults of the same minute count once, since a host's fault hits many GPUs.
    """
    if subject[0] == "node":
        return len({(fault.node, fault.entry.time // 60) for fault in faults}) >= _FEWEST_FAULTS
    return len(faults) >= _FEWEST_FAULTS or len({fault.node for fault in faults}) > 1


def _job_suspects(
    reports: Mapping[str, Report], peers: Mapping[str, Hashable]
) -> tuple[dict[str, list[JobEnd]], list[_Suspect]]:
    """Return each node's failed multi-node jobs that no fault explains, and the suspects."""
    explained = {_run(job) for report in reports.values() for job in report.jobs if job.proven}
    # Where the dumps name a node, the job's other nodes only waited.
    traced = {_run(job) for report in reports.values() for job in report.jobs if job.waited_for}
    failed: dict[str, list[JobEnd]] = {}
    runs: Counter[Hashable] = Counter()
    failures: Counter[Hashable] = Counter()
    for node, report in reports.items():
        jobs = [job for job in report.jobs if job.may_be_node_fault]
        unexplained = [
            job
            for job in jobs
            if _run(job) not in explained and (job.waited_for or _run(job) not in traced)
        ]
        if _independent_failures(unexplained):
            failed[node] = unexplained
        for group in _groups_of(report):
            runs[group] += max(report.shared_jobs, len(jobs))
            failures[group] += max(report.failed_shared_jobs - len(jobs), 0) + len(unexplained)
    return failed, [
        _Suspect(
            ("node", node),
            max(reports[node].shared_jobs, len(jobs)),
            failures[peers[node]] / runs[peers[node]],
            sum(use.hours for use in reports[node].use),
        )
        for node, jobs in failed.items()
    ]


def _run(job: JobEnd) -> tuple[int, int]:
    return job.id, job.attempt


def _independent_failures(jobs: Sequence[JobEnd]) -> int:
    """Count each user once a day, and none more than the next: people resubmit broken jobs."""
    days = Counter(uid for uid, _ in {(job.uid, job.time // DAY) for job in jobs})
    counts = sorted(days.values())
    return sum(counts[:-1]) + counts[-2] if len(counts) >= _FEWEST_USERS else 0


def _lemon(suspect: _Suspect, faults: Sequence[_Fault], p_value: float) -> Lemon:
    places = {(fault.node, fault.entry.bus_id) for fault in faults}
    uuids = {fault.entry.uuid for fault in faults} - {None}
    kind: Kind = "gpu-or-slot"
    if suspect.subject[0] == "gpu" and len(places) > 1:
        kind = "gpu"
    elif suspect.subject[0] == "slot" and len(uuids) > 1:
        kind = "slot"
    elif suspect.subject[0] == "node" and (len(places) > 1 or faults[0].entry.bus_id is None):
        kind = "node"
    last = faults[-1].entry
    lemon = Lemon(
        kind,
        tuple(dict.fromkeys(fault.node for fault in faults)),
        len(faults),
        suspect.trials * suspect.share,
        p_value,
        suspect.hours,
        last.time,
        _commonest(fault.entry.name for fault in faults),
    )
    if kind == "node":
        return lemon
    uuid = None if kind == "slot" else next(iter(uuids), None)
    return lemon._replace(gpu=last.gpu, bus_id=last.bus_id, uuid=uuid)


def _located(lemons: Sequence[Lemon], reports: Iterable[Report]) -> Iterator[Lemon]:
    wanted = {lemon.uuid for lemon in lemons} - {None}
    locations = {
        gpu.uuid: (gpu.serial, report.node)
        for report in sorted(reports, key=lambda report: report.time)
        for gpu in report.gpus
        if gpu.uuid in wanted
    }
    for lemon in lemons:
        serial, node = locations.get(lemon.uuid, (None, None))
        yield lemon._replace(serial=serial, now_in=node)


def _commonest(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name, _ in Counter(names).most_common())
