"""Find each command's output in a paste. Each becomes a Snapshot of what it alone shows."""

from collections.abc import Iterator
from typing import NamedTuple, Optional, Union

from slurm_gpuhealth.collectors.saved import parse_snapshot
from slurm_gpuhealth.collectors.smi.dump import dump_snapshot, with_inforom_warnings
from slurm_gpuhealth.collectors.smi.links import matrix_gpus, nvlink_gpus
from slurm_gpuhealth.collectors.smi.paste import Paste, clean
from slurm_gpuhealth.collectors.smi.table import table_driver_version, table_gpus
from slurm_gpuhealth.collectors.ticket.ibstat import read_ibstat
from slurm_gpuhealth.collectors.ticket.lspci import read_lspci
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.snapshot import FORMAT, Driver, Gpu, Host, Memory, Snapshot
from slurm_gpuhealth.model.text import printable, shorten
from slurm_gpuhealth.util.document import refuse_many_values

SNAPSHOT = "gpuhealth snapshot"
TABLE = "nvidia-smi"
DUMP = "nvidia-smi -q"
ERROR = "an error of nvidia-smi"
NVLINK = "nvidia-smi nvlink -s"
MATRIX = "nvidia-smi topo -m"
LSPCI = "lspci"
IBSTAT = "ibstat"

MAX_DEVICES = 256  # GPUs, or RDMA ports


class Part(NamedTuple):
    name: str
    snapshot: Snapshot


class Unread(NamedTuple):
    """Output that is there, but cannot be judged."""

    why: str  # begins with the file's name


def parts_of(text: str, name: str) -> Iterator[Union[Part, Unread]]:
    """Yield the parts of one host's paste. Raise GpuHealthError if it passes a limit."""
    for part in _parts(text, name):
        if isinstance(part, Part):
            shown = part.snapshot
            if (
                max(map(len, (shown.gpus, shown.bus_gpus or (), shown.rdma_ports or ())))
                > MAX_DEVICES
            ):
                raise GpuHealthError(f"{name}: shows more than the limit of {MAX_DEVICES} devices")
        yield part


def why_nothing(text: str, name: str, reads_logs: bool) -> str:
    """Say why a paste has no part."""
    if text.lstrip().startswith("{") and '"DCGM' not in text:
        try:
            parse_snapshot(text, name)
        except GpuHealthError as error:
            return str(error)
    if not text.strip():
        return f"{name}: the file is empty"
    logs = "a kernel log, " if reads_logs else ""
    return (
        f"{name}: not the output of nvidia-smi, lspci (with a GPU) or ibstat, and not {logs}"
        "a bug report or a snapshot"
    )


def _parts(text: str, name: str) -> Iterator[Union[Part, Unread]]:
    if f'"{FORMAT}"' in text:
        yield Part(SNAPSHOT, parse_snapshot(text, name))
        return
    if "nvidia_smi_log" in text:
        refuse_many_values(text, name)
    paste = clean(text)
    if len(paste.hosts) > 1:
        hosts = printable(shorten(", ".join(paste.hosts), 60))
        raise GpuHealthError(f"{name}: holds output of several hosts ({hosts}); give one at a time")
    lines, node = paste.lines, Snapshot("nvidia-smi", host=Host(name=paste.host))
    if gpus := with_inforom_warnings(table_gpus(lines), lines):
        driver = Driver(version=table_driver_version(lines))
        yield Part(TABLE, _listing(node, gpus)._replace(driver=driver))
    elif "| NVIDIA-SMI" in text:
        yield Unread(
            f"{name}: nvidia-smi's table shows no GPU; save the output of `nvidia-smi -q -x`"
        )
    yield from _dump(paste, name)
    for part, gpus in ((NVLINK, nvlink_gpus(lines)), (MATRIX, matrix_gpus(lines))):
        if gpus:
            yield Part(part, _listing(node, gpus))
    bus = read_lspci(lines, MAX_DEVICES)
    if bus.devices:
        # `lspci -s` shows one device, whatever the node has.
        count = len(bus.gpus) if len(bus.devices) > 1 else None
        yield Part(
            LSPCI, node._replace(source=LSPCI, gpus=bus.gpus, bus_gpus=bus.devices, gpu_count=count)
        )
    if ports := read_ibstat(lines):
        yield Part(IBSTAT, node._replace(source=IBSTAT, rdma_ports=ports))
    if '"DCGM' in text or "| Diagnostic " in text:
        yield Unread(f"{name}: give DCGM's result to `gpuhealth diag --from`")


def _dump(paste: Paste, name: str) -> Iterator[Union[Part, Unread]]:
    try:
        snapshot = dump_snapshot(paste)
    except GpuHealthError as error:
        yield Unread(printable(f"{name}: {error}"))
        return
    if snapshot is None:
        return
    has_readings = any(gpu.name or gpu.memory != Memory() for gpu in snapshot.gpus)
    yield Part(DUMP if has_readings or snapshot.driver.version else ERROR, snapshot)
    if snapshot.gpu_count == 0 and snapshot.driver.state == "ok":
        yield Unread(
            f"{name}: nvidia-smi shows no GPU in it; run `gpuhealth check` on the node itself"
        )


def _listing(node: Snapshot, gpus: tuple[Gpu, ...]) -> Snapshot:
    """Return a node with these GPUs. They are all that it has unless -i left some out."""
    indices = sorted(gpu.index for gpu in gpus)
    count: Optional[int] = len(gpus) if indices == list(range(len(gpus))) else None
    return node._replace(gpus=gpus, gpu_count=count)
