"""Read and write the copy of each node's history in the fleet directory.

A node appends to three files of JSON lines, .history/NODE.PART.jsonl. Each has its own limit, so
that many jobs push out no fault, and many successes no failed job. Every user can read them.
"""

import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Optional, Union, get_args

from slurm_gpuhealth.model.codec import decode
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.report import Skipped
from slurm_gpuhealth.state import fleet_files
from slurm_gpuhealth.util.files import write_atomically

FORMAT = "gpuhealth-history"
VERSION = 1
FOLDER = ".history"
MAX_BYTES = 4 << 20  # of a file; past that, its older half is dropped

Part = Literal["faults", "jobs", "other"]
PARTS: tuple[Part, ...] = get_args(Part)

_SUFFIX = ".jsonl"
_LATEST_TIME = 10**11  # still a printable date
_COUNTS = ("array_id", "array_task", "attempt", "gpus_lost", "het_leader", "node_count")
_TIMES = ("fault_time", "out_seconds", "started_at")
_OTHERS = (("account", str), ("advice", str), ("witnessed", bool))
# Of an event's detail. The rest may hold a job's output or a kernel line.
_PUBLIC_DETAIL = frozenset(
    """account advice array_id array_task attempt category check effect exit_code failed_gpus
    fault_time gpus gpus_lost het_leader jobs level node_count out_seconds own_fault points_here
    proven severity started_at state suspect transient under_fault waited_for witnessed
    xids at_limit""".split()  # noqa: SIM905
)


class NodeHistory(NamedTuple):
    node: str
    since: float  # when the node was first seen
    events: list[Event]  # oldest first


def part_of(event: Event) -> Part:
    if event.kind == "fault" or any(map(event.detail.get, ("proven", "gpus_lost", "under_fault"))):
        return "faults"
    if event.kind == "job" and event.name == "none":
        return "other"
    if event.kind == "job" or (event.kind == "action" and event.job is not None):
        return "jobs"
    routine = event.kind not in ("action", "dcgm", "boot") or event.name.startswith("thermal-")
    uneventful = (event.kind, event.name) in (("dcgm", "pass"), ("boot", "clean"))
    return "other" if routine or uneventful else "faults"


def append(directory: str, node: str, events: Sequence[Event], now: float) -> None:
    """Add events to the node's files, and create those that it lacks. Raises OSError."""
    folder = fleet_files.make_folder(directory, FOLDER)
    since = min([now, *(event.time for event in events)])
    header = _line({"format": FORMAT, "version": VERSION, "node": node, "since": round(since)})
    for part in PARTS:
        path = os.path.join(folder, f"{node}.{part}{_SUFFIX}")
        lines = b"".join(_line(_public(event)) for event in events if part_of(event) == part)
        if not os.path.lexists(path):
            write_atomically(path, header)
        if lines:
            _append(path, lines)


def read_all(
    directory: str,
    nodes: Optional[Collection[str]] = None,
    parts: Sequence[Part] = PARTS,
    containing: bytes = b"",
    keep: Callable[[bytes], object] = bool,
) -> Iterator[Union[NodeHistory, Skipped]]:
    """Yield the history of each node that has one, and name the files and lines that are skipped.

    Only lines that contain the given bytes, and that keep() accepts, are parsed.
    Raise OSError if the listing fails.
    """
    folder = os.path.join(directory, FOLDER)
    if not os.path.lexists(folder):
        os.stat(directory)
        return
    if nodes is None:
        names = (name for name in os.listdir(folder) if not name.startswith("."))
        nodes = {name.removesuffix(_SUFFIX).rpartition(".")[0] or name for name in names}
    for node in sorted(nodes):
        starts: list[float] = []
        events: list[Event] = []
        for path in (os.path.join(folder, f"{node}.{part}{_SUFFIX}") for part in parts):
            try:
                since, found, torn = _read(path, node, containing, keep)
            except FileNotFoundError:
                continue
            except (OSError, ValueError) as error:
                yield Skipped(path, fleet_files.error_text(error))
                continue
            if torn:
                yield Skipped(path, f"{torn} of its lines, torn or foreign")
            starts.append(since)
            events += found
        if starts:
            yield NodeHistory(node, min(starts), sorted(events, key=lambda event: event.time))


def last_written(directory: str, node: str) -> float:
    """Return when the node last added to its history."""
    paths = (os.path.join(directory, FOLDER, f"{node}.{part}{_SUFFIX}") for part in PARTS)
    return max((os.lstat(path).st_mtime for path in paths if os.path.lexists(path)), default=0)


def _public(event: Event) -> dict[str, Any]:
    detail = {key: value for key, value in event.detail.items() if key in _PUBLIC_DETAIL}
    values, defaults = event._replace(detail=detail)._asdict(), Event._field_defaults
    return {key: value for key, value in values.items() if value != defaults.get(key, ...)}


def _line(document: dict[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def _append(path: str, lines: bytes) -> None:
    with open(os.open(path, os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW), "r+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 1, 0))
        lines = lines if file.read(1) == b"\n" else b"\n" + lines  # a crash tore the last one
        if size + len(lines) <= MAX_BYTES:
            file.write(lines)
            return
        file.seek(0)
        header = file.readline(1000)
        file.seek(max(size - MAX_BYTES, len(header)))
        newer = (file.read() + lines)[-MAX_BYTES // 2 :].partition(b"\n")[2]
    write_atomically(path, header + newer)


def _read(
    path: str, node: str, containing: bytes, keep: Callable[[bytes], object]
) -> tuple[float, list[Event], int]:
    """Return when the node was first seen, its events, and how many lines are none."""
    data = fleet_files.read(path, MAX_BYTES)[0]
    first, _, rest = data.partition(b"\n")
    header = fleet_files.parse(first, FORMAT, VERSION, "history")
    if header.get("node") != node:
        raise ValueError("it is the history of another node")
    # A node that crashes between two writes appends the same lines again.
    lines = dict.fromkeys(rest.splitlines()) if containing in rest else {}
    wanted = [line for line in lines if containing in line and keep(line)]
    events = list(_events(wanted))
    return decode(float, header.get("since")), events, len(wanted) - len(events)


def _events(lines: Iterable[bytes]) -> Iterator[Event]:
    for line in lines:
        try:
            event = decode(Event, json.loads(line.decode()))
        except (ValueError, RecursionError):
            continue
        if _is_usable(event):
            yield event


def _is_usable(event: Event) -> bool:
    """Return whether the numbers are in range, and the details that we read have their types."""
    detail = event.detail
    gpus = detail.get("gpus", [])
    if type(gpus) is not list:
        return False
    counts = (event.job, event.uid, event.gpu, *gpus, *map(detail.get, _COUNTS))
    times = (event.time, *map(detail.get, _TIMES))
    return (
        all(n is None or (type(n) is int and 0 <= n < 1 << 32) for n in counts)
        and all(t is None or (type(t) in (int, float) and 0 <= t < _LATEST_TIME) for t in times)
        and all(detail.get(key) is None or type(detail[key]) is kind for key, kind in _OTHERS)
    )
