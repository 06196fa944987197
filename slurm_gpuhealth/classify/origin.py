"""The rank, host and GPU that job output names."""

import re
from typing import Optional

HOST = rb"([A-Za-z0-9][A-Za-z0-9.-]{0,252})"
_HOST_NAME = re.compile(r"(?!\d+$)(?:[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?(?:\.|$))+")


def _patterns(*sources: bytes) -> list[re.Pattern[bytes]]:
    return [re.compile(source.replace(b"HOST", HOST)) for source in sources]


# In each list the first that fits counts. A peer's rank or address is never taken.
_RANKS = _patterns(
    rb"\[rank(\d{1,7})\]",
    rb"(?:\[|\b[Ii]D \d{1,7} |\b[Gg]lobal[ _])[Rr]ank[ :=]{1,3}(\d{1,7})\b",
    rb"\[\d{1,7},(\d{1,7})\]<std",
    rb"(?:\bprocess |\(\w{1,40} |^)[Rr]ank[ =](\d{1,7})\b",
    rb"^ {0,6}(\d{1,7}): ",
    rb": task (\d{1,7}): ",
)
_HOSTS = _patterns(
    rb"(?<![\w.-])HOST:\d+:\d+ \[\d+\] ",  # NCCL
    rb"\[HOST:\d+ {0,7}(?::\d+){1,2}\]",  # UCX
    # Open MPI
    rb"^(?: {0,6}\d{1,7}: )?\[(?![\w.-]{1,60}\.(?:py|cc|cpp|c|h):)(?=[A-Za-z])HOST:\d+\] ",
    rb"srun: error: HOST: tasks? \d",
    rb"Node failure on HOST\s*$",
    rb"\bon (?:node|host) HOST exited",
    rb"\bpid=\d+, ip=HOST[,)]",  # Ray
    rb"(?:^|[\[( ])(?:host|hostname)=HOST(?![^\s,\])])",
    rb"^slurmstepd-HOST: (?!.*CANCELLED)",
    rb"exceeded memory allocation on node HOST",  # PBS
    # pdsh and nccl-tests. Programs, files and exceptions put their names in the same place.
    rb"^(?: {0,6}\d{1,7}: )?(?=(?:[a-z][a-z\d-]{0,60}\d[a-z]?(?:\.[a-z][a-z\d-]{0,60}){0,8}"
    rb"|\d{1,3}(?:\.\d{1,3}){3}): )(?![\w.-]{0,80}\.(?:so|py|sh|c|cc|cu|cpp|f90|x|exe|out): )"
    rb"(?!python|mlx|rank|slurmstepd|cuda|step|epoch|sqlite|bzip|cp2k|hdf5|urllib|boto)HOST: ",
)
_GPUS = _patterns(
    rb":\d+:\d+ \[(\d{1,2})\] ",
    rb"\bGPU ?(\d{1,2})(?![\w]|\.\d|:\w)",
    rb"\b(?:cuda:|on device |local_rank: )(\d{1,2})\b",
)
_TORCHRUN_FAILURE = re.compile(
    rb"host {2,8}: " + HOST + rb" *\n[^\n]{0,80}?rank {2,8}: (\d{1,7}) \(local_rank"
)
_SRUN_LABEL = re.compile(rb" {0,6}(\d{1,7}): ")
_SRUN_TASKS = re.compile(rb"srun: error: " + HOST + rb": tasks? ([\d,-]{1,400}): (\w+)")
_TASK_RANGE = re.compile(rb"(\d{1,7})(?:-(\d{1,7}))?")
_LAUNCHERS = (b"local_rank", b"launch.py:")  # torchrun's and DeepSpeed's reports of a death
_MAX_PLACES = 100_000


class Placement:
    """Where ranks and tasks ran, from torchrun's and srun's reports of their deaths."""

    def __init__(self) -> None:
        self._ranks: dict[int, Optional[str]] = {}
        self._tasks: list[tuple[range, Optional[str]]] = []
        self._failed: set[Optional[str]] = set()
        self._has_launcher = False

    def read(self, text: bytes) -> None:
        if len(self._ranks) + len(self._tasks) + len(self._failed) > _MAX_PLACES:
            return
        self._has_launcher = self._has_launcher or any(word in text for word in _LAUNCHERS)
        if self._has_launcher and b"(local_rank" in text:
            for name, rank in _TORCHRUN_FAILURE.findall(text):
                self._ranks[int(rank)] = _host_name(name)
        for name, tasks, ending in _SRUN_TASKS.findall(text):
            host = _host_name(name)
            for first, last in _TASK_RANGE.findall(tasks):
                self._tasks.append((range(int(first), int(last or first) + 1), host))
            if ending not in (b"Terminated", b"Killed"):
                self._failed.add(host)

    def host_of(self, rank: Optional[int], task: Optional[int]) -> Optional[str]:
        """Return the host of a line's rank or srun label, or else the only one that failed."""
        if task is None and not self._has_launcher:
            task = rank  # under a launcher, one task holds all the ranks of a node
        if task is not None:
            hosts = {host for tasks, host in self._tasks if task in tasks}
            if len(hosts) == 1:  # each step numbers its tasks anew
                return hosts.pop()
        if rank is not None:
            return self._ranks.get(rank) if rank != task else None
        hosts = self._failed or set(self._ranks.values())
        return next(iter(hosts)) if len(hosts) == 1 else None


def task_in(line: bytes) -> Optional[int]:
    found = _SRUN_LABEL.match(line)
    return int(found[1]) if found else None


def rank_in(line: bytes) -> Optional[int]:
    found = _first(_RANKS, line)
    return None if found is None else int(found)


def gpu_in(line: bytes) -> Optional[int]:
    found = _first(_GPUS, line)
    return None if found is None else int(found)


def host_in(line: bytes) -> Optional[str]:
    return _host_name(_first(_HOSTS, line) or b"")


def _first(patterns: list[re.Pattern[bytes]], line: bytes) -> Optional[bytes]:
    for pattern in patterns:
        found = pattern.search(line)
        if found:
            return found[1]
    return None


def _host_name(text: bytes) -> Optional[str]:
    name = text.decode().rstrip(".")
    return name if _HOST_NAME.fullmatch(name) else None
