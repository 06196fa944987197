"""Summarize the fleet for `gpuhealth status`: groups of nodes, incidents and lost GPU-hours."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet.incidents import Incident, incidents
from slurm_gpuhealth.fleet.load import blocks_of, load_fleet
from slurm_gpuhealth.fleet.losses import Run, distinct_runs, hours_within, open_drain
from slurm_gpuhealth.fleet.repairs import notes_on
from slurm_gpuhealth.fleet.requests import last_asked, with_requests
from slurm_gpuhealth.fleet.stragglers import Straggler, of_running_jobs
from slurm_gpuhealth.model.codec import stored_as
from slurm_gpuhealth.model.finding import PREFIX, is_ours
from slurm_gpuhealth.model.report import Fleet, FleetNode, Status
from slurm_gpuhealth.state.requests import NOTES, REQUESTS

STATUSES: tuple[Status, ...] = ("fail", "stale", "warn", "ok")


@stored_as(drained="out_of_service")
class Lost(NamedTuple):
    """GPU-hours lost, by cause."""

    drained: float  # in gpuhealth's drains
    failed_jobs: float  # run by jobs that a node's fault then ended


class Group(NamedTuple):
    """Nodes in one state, for one cause, at one step of their recovery."""

    status: Status
    cause: str
    step: str
    nodes: list[FleetNode]

    @property
    def example(self) -> Optional[str]:
        """Return the node whose reason represents the group, if their reasons differ."""
        first = self.nodes[0]
        return first.name if any(node.reason != first.reason for node in self.nodes) else None

    @property
    def out_since(self) -> list[float]:
        return sorted(node.since for node in self.nodes if node.out and node.since)

    @property
    def reason(self) -> str:
        return self.nodes[0].reason.removeprefix(PREFIX)

    @property
    def detail(self) -> str:
        """Return the reason without the check's name."""
        return self.reason.removeprefix(f"{self.cause} ")


class Overview(NamedTuple):
    fleet: Fleet
    groups: list[Group]  # the worst first
    incidents: list[Incident]
    lost: Lost
    stragglers: list[Straggler]
    remarks: dict[str, list[str]]  # requests and notes, with the nodes out that they are on


def overview(config: Config, nodes: Optional[Sequence[str]], live: bool, since: float) -> Overview:
    fleet = load_fleet(config, nodes, live, ("faults", "losses", "open_jobs", "load", "answers"))
    fleet, remarks = _with_remarks(config, fleet)
    found = incidents(fleet, blocks_of(config, fleet), since)
    return Overview(
        fleet,
        grouped(fleet.nodes),
        found,
        lost_hours(fleet, since),
        of_running_jobs(fleet),
        remarks,
    )


def lost_hours(fleet: Fleet, since: float) -> Lost:
    drained = 0.0
    runs: list[Run] = []
    for node in fleet.nodes:
        losses = (*(node.report.losses if node.report else ()), open_drain(node, fleet))
        for start, end, gpus, job in filter(None, losses):
            if job is None:
                drained += gpus * hours_within(start, end, since, fleet.time)
            else:
                runs.append(Run(start, end, gpus, job))
    return Lost(drained, sum(run.gpu_hours for run in distinct_runs(runs) if run.end >= since))


def _with_remarks(config: Config, fleet: Fleet) -> tuple[Fleet, dict[str, list[str]]]:
    out = [node for node in fleet.nodes if node.out]
    if not out:
        return fleet, {}
    fleet, addressed = with_requests(config, fleet, REQUESTS)
    fleet, notes = with_requests(config, fleet, NOTES)
    remarks: dict[str, list[str]] = {}
    for node in out:
        asked = last_asked(node, addressed)
        noted = (f"{note.by} noted: {note.text}" for note in notes_on(node.name, notes, node.since))
        for words in (*([asked.words] if asked else []), *list(noted)[-1:]):
            remarks.setdefault(words, []).append(node.name)
    return fleet, remarks


def grouped(nodes: Iterable[FleetNode]) -> list[Group]:
    members: dict[tuple[Status, str, str, str, bool], list[FleetNode]] = {}
    for node in nodes:
        # Other people's drains have nothing in common but their reason.
        reason = node.slurm.reason if node.slurm else ""
        reason = "" if node.status == "fail" and is_ours(reason) else reason
        reason += node.reason if reason and node.status != "fail" else ""
        members.setdefault((node.status, node.cause, node.step, reason, node.out), []).append(node)
    groups = (Group(*key[:3], group_nodes) for key, group_nodes in members.items())
    return sorted(groups, key=lambda group: (STATUSES.index(group.status), -len(group.nodes)))
