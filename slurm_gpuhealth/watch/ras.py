"""Parse an answer of NCCL's RAS port, and find the ranks that the others wait for.

NCCL answers in text from 2.24, and in JSON from 2.28.7. The answer is a user's: only numbers and
IP addresses are taken from it.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Optional

_ADDRESS = r"[0-9a-fA-F.:]{2,45}"
# NCCL 2.28.7 and 2.28.9 leave out the comma before a missing rank's status.
_MISSING_COMMA = re.compile(r'(?<=\d)\s{1,40}(?="status")')
_GROUP = re.compile(r" *(\d{1,9}) +\d+ +\d+ +[\d-]+ +(\d{1,9}) +(\d{1,9}) +[A-Z]")
_SECTION = re.compile(r"#(\d{1,9})-\d+ \(([0-9a-f]+)\) ([A-Z]+)")
_LAUNCHED = re.compile(r" (?:launched up to operation (\d{1,20})|not launched any)")
_RANK = re.compile(
    r"  Rank (\d{1,9}) .{0,60}-- GPU (\d{1,3})(?: \(NVML (\d{1,3})\))? "
    rf"managed by process (\d{{1,9}}) on node ({_ADDRESS})$"
)
_PROCESS = re.compile(rf"  Process (\d{{1,9}}) on node ({_ADDRESS}) managing ")
_MISSING = re.compile(r"  The missing rank: (\d{1,9})$")
# The one count of 2.24 and 2.25 has the replays of a CUDA graph on some ranks and not on others.
_UNSURE_COUNTS = "  Communicator ranks have different collective operation counts"
_MAX_LINE = 200


class Rank(NamedTuple):
    host: str
    pid: int
    gpu: Optional[int] = None  # NVML's index, as the job sees its GPUs
    rank: Optional[int] = None  # in a communicator of the whole job
    silent: bool = False


class Status(NamedTuple):
    digest: str  # changes when a collective is launched
    stuck: bool  # a rank is behind the others of its communicator, or does not answer
    culprits: tuple[Rank, ...]
    pids: Mapping[str, Sequence[int]]  # by address


class _Member(NamedTuple):
    """A rank of one communicator."""

    process: Rank
    rank: Optional[int] = None  # if that communicator spans the job
    behind: bool = False
    ahead: bool = False
    silent: bool = False


def parse_status(answer: str) -> Optional[Status]:
    """Return what the answer says, or None if it is cut off or is not NCCL's."""
    _, brace, rest = answer.partition("{")
    try:
        if brace:
            return _of_json(json.loads(_MISSING_COMMA.sub(",", brace + rest)))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None
    return _of_text(answer.splitlines()) if "\nWarnings\n" in answer else None


def _of_json(document: Any) -> Status:
    communicators = document["communicators"]
    processes = {
        _process(rank)
        for each in communicators
        for rank in (*each["ranks"], *each["missing_ranks"])
    }
    members, counts = [], []
    for communicator in communicators:
        whole = communicator["size"] >= len(processes)
        launched = [tuple(rank["collective_counts"].values()) for rank in communicator["ranks"]]
        least, most = [min(of) for of in zip(*launched)], [max(of) for of in zip(*launched)]
        for rank, own in zip(communicator["ranks"], launched):
            number = _number(rank["rank"]) if whole else None
            members.append(_Member(_process(rank), number, [*own] != most, [*own] != least))
        for rank in communicator["missing_ranks"]:
            # One that answers has only not joined the communicator yet, or has left it.
            silent = rank["status"]["unresponsive"] or rank["status"]["considered_dead"]
            number = _number(rank["rank"]) if whole else None
            members.append(_Member(_process(rank), number, silent=bool(silent)))
        counts.append(f"{communicator['hash']} {least} {most}")
    return _status(members, sorted(counts), False)


def _process(rank: Any) -> Rank:
    host = rank["host"] if re.fullmatch(_ADDRESS, rank["host"]) else "an unknown node"
    return Rank(host, _number(rank["pid"]) or 0, _number(rank["nvml_dev"]))


def _number(value: Any) -> Optional[int]:
    """Return the number, or None for the -1 that stands for one that RAS does not know."""
    return value if type(value) is int and 0 <= value < 1 << 31 else None


def _of_text(lines: Sequence[str]) -> Status:
    """The text gives counts only where they differ, and names only the ranks of a minority."""
    lines = [line for line in lines if len(line) <= _MAX_LINE]
    groups = [tuple(map(int, found.groups())) for found in map(_GROUP.match, lines) if found]
    world = max((ranks for _, _, ranks in groups), default=0)
    whole = {group for group, size, _ in groups if size >= world}
    members: list[_Member] = []
    counts, missing, incomplete = [], set(), False
    for head, body in _sections(lines):
        section = _SECTION.match(head)
        if not section:  # INCOMPLETE or DEAD, of the job as a whole
            processes = filter(None, map(_PROCESS.match, body))
            members += (_Member(Rank(found[2], int(found[1])), silent=True) for found in processes)
            continue
        spans_job = int(section[1]) in whole
        if section[3] == "INCOMPLETE":
            counts.append(f"{section[2]} incomplete")
            incomplete = True
            members += (_Member(*at, silent=True) for at, _ in _listed(body, spans_job) if at)
            missing |= {int(one[1]) for one in map(_MISSING.match, body) if one and spans_job}
        # "Communicator ranks have different ..." begins each comparison.
        for comparison in "\n".join(body).split("  Communicator ranks ")[1:]:
            listed = [each for each in _listed(comparison.split("\n"), spans_job) if each[1] >= 0]
            numbers = sorted({count for _, count in listed})
            counts += [f"{section[2]} {numbers}"] if numbers else []
            members += (
                _Member(*at, behind=count < numbers[-1], ahead=count > numbers[0])
                for at, count in listed
                if at
            )
    if len(missing) == len({each.process for each in members if each.silent}) == 1:
        # Before 2.26, the process and its rank stand in two sections.
        members = [each._replace(rank=min(missing)) if each.silent else each for each in members]
    status = _status(members, sorted(counts), bool(counts))
    if _UNSURE_COUNTS in lines:
        return status._replace(stuck=incomplete or any(each.silent for each in members))
    return status


def _sections(lines: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each line at the margin, with the indented lines under it."""
    starts = [place for place, line in enumerate(lines) if not line.startswith(" ")]
    for start, end in zip(starts, [*starts[1:], len(lines)]):
        yield lines[start], list(lines[start + 1 : end])


def _listed(
    lines: Sequence[str], spans_job: bool
) -> Iterator[tuple[Optional[tuple[Rank, Optional[int]]], int]]:
    """Yield for each line the process and rank that it names, and the count that applies, or -1."""
    count = -1
    for line in lines:
        if launched := _LAUNCHED.search(line):
            count = int(launched[1] or 0)
        named = _RANK.match(line)
        if named:
            process = Rank(named[5], int(named[4]), int(named[3] or named[2]))
            yield (process, int(named[1]) if spans_job else None), count
        else:
            yield None, count


def _status(members: Sequence[_Member], counts: Sequence[str], stuck: bool) -> Status:
    """Name the ranks that do not answer; else those that are waited for, and wait for nobody."""
    silent = {each.process for each in members if each.silent}
    with_gpu = {process[:2] for process in silent if process.gpu is not None}
    silent = {each for each in silent if each.gpu is not None or each[:2] not in with_gpu}
    behind = {each.process for each in members if each.behind}
    waiting = {each.process for each in members if each.ahead}
    ranks = {each.process: each.rank for each in members if each.rank is not None}
    culprits = [
        process._replace(rank=ranks.get(process), silent=bool(silent))
        for process in silent or behind - waiting
    ]
    culprits.sort(key=lambda each: (each.rank is None, each.rank or 0, each.host, each.pid))
    pids = defaultdict(set)
    for each in members:
        pids[each.process.host].add(each.process.pid)
    return Status(
        hashlib.sha256("\n".join(counts).encode(errors="replace")).hexdigest()[:16],
        stuck or bool(silent or behind),
        tuple(culprits),
        {host: sorted(own) for host, own in pids.items()},
    )
