"""What slurm.conf and gres.conf say of a node. A child reads them: their mount may hang."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Optional, TypeVar

from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.job import NodeConf
from slurm_gpuhealth.slurm import hostlist
from slurm_gpuhealth.slurm.conf_syntax import Line, read_lines
from slurm_gpuhealth.slurm.env import number
from slurm_gpuhealth.slurm.gres import count_gpus, gpu_counts
from slurm_gpuhealth.slurm.programs import USUAL_PREFIXES, daemon_prefix
from slurm_gpuhealth.util import child
from slurm_gpuhealth.util.files import Stamp, stamp
from slurm_gpuhealth.util.textfile import read_text

_ITEM = re.compile(r"(?:[^,\s\[]|\[[^\[\]]*\])+")
_DEVICE = re.compile(r"nvidia(\d+)")


T = TypeVar("T")

READ_SECONDS = 5.0
USUAL_DIRECTORIES = (
    "/etc/slurm",
    "/etc/slurm-llnl",
    "/usr/local/etc",
    "/run/slurm/conf",  # where a configless slurmd keeps its copy
    "/var/spool/slurmd/conf-cache",
    "/var/spool/slurm/d/conf-cache",
    "/var/lib/slurm/slurmd/conf-cache",
    *(f"{prefix}/etc" for prefix in USUAL_PREFIXES),
)
MOUNTS = "/proc/self/mounts"

_LOCAL_TYPES = "btrfs devtmpfs erofs ext2 ext3 ext4 f2fs overlay ramfs rootfs tmpfs xfs zfs"
_MAX_LINKS = 40


class ParsedConf(NamedTuple):
    conf: NodeConf
    stamps: dict[str, Stamp]  # of the files on local file systems
    all_local: bool


def read_node(node: str, environ: Mapping[str, str]) -> Optional[ParsedConf]:
    """Parse the files for one node. Return None if they cannot be read."""

    def read() -> ParsedConf:
        files = _Files(environ)
        conf = describe(node, files.slurm_conf(), files.gres_conf())
        mounts = _mounts()
        local = {path: mark for path, mark in files.stamps.items() if _is_local(path, mounts)}
        return ParsedConf(conf, local, len(local) == len(files.stamps))

    return _in_child(read)


def node_of_host(host: str, environ: Mapping[str, str]) -> Optional[str]:
    return _in_child(lambda: _node_of_host(host, _Files(environ).slurm_conf()))


def omits_node(node: str, environ: Mapping[str, str]) -> bool:
    """Tell whether slurm.conf is that of a cluster, and has no line for this node."""

    def read() -> bool:
        lines = _Files(environ).slurm_conf()
        is_whole = any(line.keys() & {"slurmctldhost", "controlmachine"} for line in lines)
        return is_whole and not any(_names(line, node) for line in _node_lines(lines))

    return bool(_in_child(read))


def describe(node: str, slurm_conf: list[Line], gres_conf: list[Line]) -> NodeConf:
    own = [line for line in gres_conf if "nodename" not in line or _names(line, node)]
    settings = {key: value for line in slurm_conf for key, value in line.items()}
    conf = NodeConf(
        autodetect=_autodetects(own),
        run_in_job="runinjob" in settings.get("prologflags", "").lower().split(","),
        job_file_append=bool(number(settings.get("jobfileappend", ""))),
    )
    line = next((line for line in _node_lines(slurm_conf) if _names(line, node)), None)
    if line is None:  # a dynamic node, or no node at all
        return conf
    gres = line.get("gres", "")
    minors = None if conf.autodetect else _minors(gres, own)
    has_tpus = any(entry.partition(":")[0].lower() == "tpu" for entry in gres.split(","))
    return conf._replace(
        gpus=count_gpus(gres), cpus=_cpus(line), gpu_minors=minors, has_tpus=has_tpus
    )


def _node_of_host(host: str, slurm_conf: list[Line]) -> Optional[str]:
    ours = (host, host.partition(".")[0])
    by_name = None
    for line in _node_lines(slurm_conf):
        names = _in_order(line["nodename"])
        for name, its_host in zip(names, _in_order(line.get("nodehostname", "")) or names):
            if its_host in ours:
                return name
            if name in ours:
                by_name = name
    return by_name


def _node_lines(slurm_conf: list[Line]) -> Iterator[Line]:
    defaults: Line = {}
    for line in slurm_conf:
        if "procs" in line:
            line = {**line, "cpus": line["procs"]}
        if line.get("nodename", "").upper() == "DEFAULT":
            defaults.update(line)
        elif "nodename" in line:
            yield {**defaults, **line}


def _names(line: Line, node: str) -> bool:
    # Most lines of a large cluster are ruled out by their first letters.
    items = _ITEM.findall(line["nodename"])
    likely = (item for item in items if node.startswith(item.partition("[")[0]))
    return any(node in _in_order(item) for item in likely)


def _in_order(host_list: str) -> list[str]:
    """Expand a host list in the order written, skipping malformed items."""
    names: list[str] = []
    for item in _ITEM.findall(host_list):
        head, bracket, rest = item.partition("[")
        ranges, _, tail = rest.partition("]")
        parts = [f"{head}[{span}]{tail}" for span in ranges.split(",")] if bracket else [item]
        try:
            names += [name for part in parts for name in hostlist.expand(part)]
        except GpuHealthError:
            continue
    return names


def _cpus(line: Line) -> Optional[int]:
    def count(key: str) -> int:
        return number(line.get(key, "")) or 1

    if not line.keys() & {"cpus", "sockets", "socketsperboard", "corespersocket"}:
        return None
    per_board = "socketsperboard" in line
    sockets = count("boards") * count("socketsperboard") if per_board else count("sockets")
    cores = sockets * count("corespersocket")
    cpus = number(line.get("cpus", "")) or cores * count("threadspercore")
    # Those kept for the system are given to no job.
    per_core = count("threadspercore") if cpus > cores else 1
    if "cpuspeclist" in line:
        kept = len(_in_order(f"cpu[{line['cpuspeclist']}]"))
    else:
        kept = (number(line.get("corespeccount", "")) or 0) * per_core
    return cpus - kept if cpus > kept else None


def _autodetects(gres_conf: list[Line]) -> bool:
    """Tell whether AutoDetect is on. The node's own setting overrides the global one."""
    lines = [line for line in gres_conf if "autodetect" in line]
    lines.sort(key=lambda line: "nodename" in line)
    return bool(lines) and lines[-1]["autodetect"].lower() != "off"


def _minors(gres: str, gres_conf: list[Line]) -> Optional[tuple[int, ...]]:
    """Return the device minors in Slurm's order: as listed, type by type as in the node's Gres."""
    files = []
    for line in gres_conf:
        if line.get("name", "").lower() == "gpu":
            items = _ITEM.findall(line.get("file", ""))
            names = [name for item in items for name in _in_order(item.rpartition("/")[2])]
            devices = [_DEVICE.fullmatch(name) for name in names]
            if not devices or not all(devices):
                return None
            files += [(line.get("type", "").lower(), int(match[1])) for match in devices if match]
    minors: list[int] = []
    for wanted, count in gpu_counts(gres):
        free = [minor for kind, minor in files if wanted in ("", kind) and minor not in minors]
        minors += free[:count]
    return tuple(minors) if minors and len(minors) == count_gpus(gres) else None


def _in_child(work: Callable[[], T]) -> Optional[T]:
    try:
        return child.call(work, READ_SECONDS)
    except Exception:  # whatever is wrong with these files, Slurm itself will say
        return None


class _Files:
    """The config files, each stamped before it is read or searched for."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.stamps: dict[str, Stamp] = {}
        given = environ.get("SLURM_CONF")
        self._path = os.path.abspath(given) if given else self._search()

    def slurm_conf(self) -> list[Line]:
        return read_lines(self._path, self._read) if self._path else []

    def gres_conf(self) -> list[Line]:
        path = self._path and os.path.join(os.path.dirname(self._path), "gres.conf")
        return read_lines(path, self._read) if path and self._exists(path) else []

    def _search(self) -> Optional[str]:
        prefix = daemon_prefix()
        directories = [*([prefix + "/etc"] if prefix else []), *USUAL_DIRECTORIES]
        return next(
            filter(self._exists, (f"{directory}/slurm.conf" for directory in directories)), None
        )

    def _exists(self, path: str) -> bool:
        return self.stamps.setdefault(path, stamp(path)) is not None

    def _read(self, path: str) -> str:
        self._exists(path)
        return read_text(path)


def _mounts() -> dict[str, str]:
    """Return the file system type of each mount point."""
    rows = (line.split(" ") for line in read_text(MOUNTS).split("\n"))
    return {row[1].replace("\\040", " "): row[2] for row in rows if len(row) > 2}


def _is_local(path: str, mounts: dict[str, str], links: int = 0) -> bool:
    """Tell whether resolving the path stays on local file systems, through every link."""
    local = _LOCAL_TYPES.split()
    if links > _MAX_LINKS or mounts.get("/") not in local:
        return False
    reached, names = "/", path.split("/")
    for index, name in enumerate(names):
        parent, reached = reached, os.path.normpath(os.path.join(reached, name))
        if mounts.get(reached, local[0]) not in local:
            return False
        if os.path.islink(reached):
            target = os.path.join(parent, os.readlink(reached), *names[index + 1 :])
            return _is_local(target, mounts, links + 1)
    return True
