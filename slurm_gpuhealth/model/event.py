"""What a node's history holds: events, counter growth and utilization samples."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Optional

from slurm_gpuhealth.model.snapshot import Snapshot

NODE = "node"  # the subject of a counter that belongs to no GPU or port
RESTORED = "restored"  # in the detail of an event that came back from the fleet directory

# Actions that observe mode only records. Their detail names the check, or else HANG.
WOULD_DRAIN, WOULD_STOP, WOULD_REQUEUE = "would-drain", "would-stop", "would-requeue"
HANG = "job-hang"

# Every kind of event that this release writes, and what its name then is.
EventKind = Literal[
    "job",  # the verdict's category; one for each GPU job that ended here
    "fault",  # the check that drained the node; one for each GPU at fault
    "action",  # "drain", "resume", "requeue", "reset", "reboot", "quarantine", ...
    "dcgm",  # the result
    "active",  # the result
    "stress",  # the result
    "kernel",  # the event's check, as "xid-79"
    "finding",  # a check that began to warn or fail
    "cleared",  # a check that stopped doing so
    "guard",  # a warning of the thermal guard
    "counter",  # a counter that grew
    "scheduler",  # "job-start" or "job-end"
    "boot",  # "clean", "power-cut", ...
]


class Event(NamedTuple):
    time: float
    kind: str  # an EventKind, or any other that another release stored
    name: str
    message: str  # in our own words
    job: Optional[int] = None
    uid: Optional[int] = None
    gpu: Optional[int] = None
    gpu_uuid: Optional[str] = None
    slot: Optional[str] = None  # the PCI address
    repeats: int = 1
    detail: Mapping[str, Any] = {}  # may hold lines of a user's output


class CounterDelta(NamedTuple):
    """A counter grew by `amount` between two samples."""

    subject: str  # a GPU's key or an RDMA port's name
    counter: str
    amount: float
    since: float
    time: float


class UtilizationSample(NamedTuple):
    """One GPU at one periodic health check."""

    subject: str
    time: float
    utilisation: Optional[int] = None
    used_mib: Optional[int] = None
    gpu_c: Optional[int] = None
    power_w: Optional[float] = None
    clock_mhz: Optional[int] = None


class CounterHistory(NamedTuple):
    now: float
    growth: tuple[CounterDelta, ...] = ()
    loads: tuple[UtilizationSample, ...] = ()  # oldest first


def with_gpu_identity(event: Event, snapshot: Snapshot) -> Event:
    """Add the UUID and the slot of the event's GPU, by which its history is kept."""
    for gpu in snapshot.gpus:
        if gpu.index == event.gpu:
            return event._replace(gpu_uuid=gpu.uuid, slot=event.slot or gpu.bus_id)
    slots = dict(enumerate(snapshot.nvidia_addresses)) if snapshot.partial else {}
    return event._replace(slot=event.slot or slots.get(-1 if event.gpu is None else event.gpu))
