"""Leave requests and notes in the fleet directory, and read them back with the nodes' answers."""

import functools
import getpass
import os
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from time import sleep
from typing import Any, NamedTuple, Optional, Union

from slurm_gpuhealth.checks.overrides import active_silences
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet.load import load_fleet, read_in_time
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import PREFIX, check_of, is_ours, step_of
from slurm_gpuhealth.model.report import FIRST_RELEASE, Fleet, FleetNode, Skipped
from slurm_gpuhealth.model.request import LONGEST_SECONDS, Answer, Kind, Request
from slurm_gpuhealth.model.slurm import NodeState, SlurmError
from slurm_gpuhealth.model.state import Silence
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.drain_rules import hold_of
from slurm_gpuhealth.node.ownership import bare_reason
from slurm_gpuhealth.recovery.fleet_requests import trusted
from slurm_gpuhealth.slurm.hostlist import expand, fold
from slurm_gpuhealth.state import fleet_files, requests

_POLL_SECONDS = 2


class Addressed(NamedTuple):
    request: Request
    nodes: Collection[str]


class FleetSilence(NamedTuple):
    silence: Silence
    nodes: list[str]
    waiting: list[str]  # those that have not taken it yet


class Asked(NamedTuple):
    request: Request
    answer: Answer

    @property
    def words(self) -> str:
        what = "a validation" if self.request.kind == "validate" else "its recovery"
        return f"{self.request.by} asked for {what}: {self.answer.message}"


def directory_of(config: Config) -> str:
    if config.paths.fleet is None:
        raise GpuHealthError("this reaches other nodes through paths.fleet, which is not set")
    return config.paths.fleet


def new_request(
    kind: Kind, nodes: Iterable[str], seconds: Optional[float] = None, **fields: Any
) -> Request:
    now = time.time()
    by = os.environ.get("SUDO_USER") or getpass.getuser()
    return Request(kind, fold(nodes), now, now + (seconds or LONGEST_SECONDS[kind]), by, **fields)


def about_drains(kind: Kind, nodes: Iterable[Optional[NodeState]], **fields: Any) -> Request:
    """Make a request that holds only for the drains that the nodes have now."""
    known = [node for node in nodes if node]
    reasons = {node.name: bare_reason(node) for node in known}
    times = {node.name: node.reason_time or 0 for node in known}
    return new_request(kind, reasons, reasons=reasons, reason_times=times, **fields)


def not_meant(nodes: Sequence[FleetNode]) -> set[str]:
    """Return the nodes of a set whose drain the admin may not know of.

    A range can hold a colleague's drain or a quarantine. Those count only where they are the
    set's common case: at least half of its nodes, and more than any other.
    """
    alike: dict[str, list[str]] = {}
    for node in (node for node in nodes if node.slurm and node.out):
        reason = bare_reason(node.slurm) if node.slurm else ""
        if not is_ours(reason) or hold_of(step_of(reason)) in ("rma", "quarantine"):
            alike.setdefault(PREFIX if is_ours(reason) else reason, []).append(node.name)
    groups = sorted(alike.values(), key=len, reverse=True)
    first, second = (*map(len, groups), 0, 0)[:2]
    common = 2 * first >= len(nodes) and first > second
    return {name for group in groups[common:] for name in group}


def send(config: Config, request: Request) -> Request:
    """Write the request, and return it with its id. Refuse one that no node would trust."""
    directory = directory_of(config)
    if config.fleet.simulated:
        raise GpuHealthError("this fleet is simulated, so no node would take a request")
    operators = functools.cache(Context(config).slurm.operators)
    if os.geteuid() != 0 and os.geteuid() not in operators():
        raise GpuHealthError("only root or a Slurm operator may do this")
    failure = f"cannot write to {directory}"
    seconds = config.limits.file_seconds
    written = fleet_files.in_time(lambda: requests.write(directory, request), seconds, failure)
    if isinstance(trusted(written, directory, operators), Skipped):
        withdraw(config, written.request)
        raise GpuHealthError(
            f"{directory} gives this user's files to uid {written.uid}, as root_squash does, so no"
            " node would trust them; use a Slurm operator's account"
        )
    return written.request


def withdraw(config: Config, request: Request) -> None:
    directory = directory_of(config)
    fleet_files.in_time(
        lambda: requests.remove(directory, request),
        config.limits.file_seconds,
        f"cannot write to {directory}",
    )


def obstacle(node: FleetNode, fleet: Fleet) -> str:
    """Return why the node would never take a request, or ""."""
    if node.report is None and node.slurm is None and fleet.has_slurm:
        return "Slurm has no such node"
    if node.report and node.report.is_of_first_release:
        return f"it runs gpuhealth {FIRST_RELEASE}, which takes no requests; run this on the node"
    return ""


def with_requests(config: Config, fleet: Fleet, folder: str) -> tuple[Fleet, list[Addressed]]:
    """Return the folder's requests that count, oldest first. The fleet then names the others."""
    directory, notes, skipped, found = config.paths.fleet, [*fleet.notes], [*fleet.skipped], []
    operators = functools.cache(lambda: Context(config).slurm.operators())
    files = read_in_time(config, requests.read_all(directory, folder), notes) if directory else ()
    for _, owned in files:
        try:
            each: Union[Request, Skipped] = trusted(owned, directory or "", operators)
            if isinstance(each, Skipped):
                skipped.append(each)
            elif each.is_in_force(fleet.time):
                found.append(Addressed(each, frozenset(expand(each.nodes))))
        except SlurmError as error:
            notes.append(f"cannot tell who is a Slurm operator ({error})")
        except GpuHealthError as error:
            notes.append(f"{directory}/{folder}: {error}")
    return fleet._replace(notes=tuple(dict.fromkeys(notes)), skipped=tuple(skipped)), found


def answer_of(node: FleetNode, request: Request) -> Answer:
    answers = node.report.answers if node.report else ()
    untaken = Answer(request.id, "", "it waits for the node's next check")
    return next((answer for answer in answers if answer.request == request.id), untaken)


def last_asked(node: FleetNode, addressed: Sequence[Addressed]) -> Optional[Asked]:
    """Return the latest request about the drain that the node has now, unless it is done."""
    reason = bare_reason(node.slurm) if node.slurm and node.out else None
    for request, _ in reversed(addressed):
        if node.name in request.reasons and reason is not None:
            answer = answer_of(node, request)
            seen = request.reasons[node.name]
            same = seen == reason or (check_of(seen) or "") == check_of(reason)
            earlier = answer.is_final and request.time < (node.since or 0)
            return (
                Asked(request, answer) if same and not earlier and answer.result != "done" else None
            )
    return None


def silences_of(fleet: Fleet, addressed: Sequence[Addressed]) -> list[FleetSilence]:
    """Return the silences that the nodes have, or will have once they take their requests."""
    found: dict[Silence, FleetSilence] = {}
    for node in fleet.nodes:
        taken = active_silences(node.report.silences if node.report else (), fleet.time)
        own = {silence[:2]: silence for silence in taken}
        for request, nodes in addressed:
            if node.name in nodes and not answer_of(node, request).result:
                if request.kind == "silence":
                    own[request.check, request.gpu] = request.silence
                elif request.kind == "unsilence":
                    own.pop((request.check, request.gpu), None)
        for silence in own.values():
            entry = found.setdefault(silence, FleetSilence(silence, [], []))
            entry.nodes.append(node.name)
            entry.waiting.extend(() if silence in taken else [node.name])
    return sorted(found.values(), key=lambda entry: entry.silence.until)


def await_answers(config: Config, request: Request) -> Iterator[tuple[str, Answer]]:
    """Yield each node's answer whenever it changes, until all are final or the request expires."""
    last = dict.fromkeys(expand(request.nodes), Answer(request.id))
    while last:
        for node in load_fleet(config, list(last), tables=("answers",), with_slurm=False).nodes:
            answer = answer_of(node, request)
            if not answer.is_final and not request.is_in_force(time.time()):
                answer = Answer(request.id, "refused", "the request has expired")
            if answer.result and answer != last[node.name]:
                yield node.name, answer
            last[node.name] = answer
        last = {name: answer for name, answer in last.items() if not answer.is_final}
        if last:
            sleep(_POLL_SECONDS)
