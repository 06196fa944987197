"""A node's fleet report, and the fleet's state built from them.

Times are seconds since the epoch.
Every user can read a report, so none holds a job's name, its output or a kernel line.
Field names are keys of the report's file: they are never renamed or removed.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple, Optional

from slurm_gpuhealth.model.finding import ReportFinding
from slurm_gpuhealth.model.request import Answer
from slurm_gpuhealth.model.state import Silence

if TYPE_CHECKING:
    # a node's periodic run has no use for it
    from slurm_gpuhealth.model.slurm import NodeState

Status = Literal["ok", "warn", "fail", "stale"]
LOAD_SAMPLES = 3  # of each job
FIRST_RELEASE = "0.1.0"  # its reports name no release, and list no findings


class Setup(NamedTuple):
    """The hardware and versions that similar nodes share. Differing values are joined."""

    model: Optional[str] = None
    gpus: int = 0
    product: Optional[str] = None
    driver: Optional[str] = None
    vbios: Optional[str] = None
    bios: Optional[str] = None
    kernel: Optional[str] = None
    nic_firmware: Optional[str] = None
    rdma_ports_up: Optional[int] = None


class GpuRecord(NamedTuple):
    gpu: int
    model: Optional[str] = None
    uuid: Optional[str] = None
    serial: Optional[str] = None
    bus_id: Optional[str] = None
    slot: Optional[str] = None  # the label on the board
    vbios: Optional[str] = None
    pcie_gen: Optional[int] = None  # the most that the link can do; an idle one runs slower
    pcie_width: Optional[int] = None
    links_up: Optional[int] = None
    celsius: Optional[int] = None
    loaded_celsius: Optional[int] = None  # the mean under load, over the last day
    missing: bool = False  # it no longer answers, and these are its last known values


class Entry(NamedTuple):
    """A fault or an action, with a message that gpuhealth wrote."""

    time: float
    name: str  # the check, or "drain", "resume", "reset", "dcgm-pass", "boot-clean", ...
    message: str = ""
    gpu: Optional[int] = None
    uuid: Optional[str] = None
    bus_id: Optional[str] = None
    job: Optional[int] = None


class JobEnd(NamedTuple):
    """One node's verdict on one run of a job."""

    id: int
    time: float
    category: str = "none"
    cause: str = ""
    attempt: int = 1
    started_at: Optional[float] = None
    uid: Optional[int] = None
    node_count: int = 1
    gpu: Optional[int] = None
    proven: bool = False  # the node's own evidence explains the failure
    named: bool = False  # the job's output singles this node out
    fault_time: Optional[float] = None
    waited_for: bool = False  # by the job's dumps, the other ranks waited for one on this node
    # The node's own evidence shows the cause, proven or not. Release 0.1.0 does not say.
    witnessed: Optional[bool] = None
    own_fault: bool = False  # no fault of a node could give the error in its output
    array_id: Optional[int] = None  # known only of a job that failed or met a fault
    array_task: Optional[int] = None
    het_leader: Optional[int] = None

    @property
    def may_be_node_fault(self) -> bool:
        """Return whether this multi-node job failed in a way that a bad node could cause."""
        unrelated = ("none", "application", "out_of_memory", "scheduler")
        return self.node_count > 1 and self.category not in unrelated


class OpenJob(NamedTuple):
    """A job whose epilog has not run on the node."""

    id: int
    started_at: float
    cut_off: bool = False  # the node has booted since
    quiet_seconds: float = 0  # for which it has done no work here
    waits: bool = False  # meanwhile, a GPU waits in a kernel or is lost
    pids: str = ""  # of its processes on the GPUs, by which NCCL's addresses become node names


class Loss(NamedTuple):
    """GPUs that did no useful work: the node was drained, or its fault ended a job."""

    start: float
    end: float
    gpus: int
    job: Optional[int] = None


class Use(NamedTuple):
    """How long jobs have held one GPU in one slot."""

    uuid: Optional[str]
    bus_id: Optional[str]
    hours: float


class TemperaturePoint(NamedTuple):
    time: float
    celsius: int  # of the node's hottest GPU, in the hour from this time


class LoadSample(NamedTuple):
    """The busy GPUs of one job at one health check."""

    time: float
    job: Optional[int] = None
    clock_mhz: Optional[int] = None  # of the slowest
    gpu: Optional[int] = None  # that one, if no other is near it
    power_w: Optional[int] = None  # the mean
    throttling: str = ""


class PlanStep(NamedTuple):
    step: str
    what: str


class Report(NamedTuple):
    node: str
    time: float  # of the health check behind it
    status: Literal["ok", "warn", "fail"] = "ok"
    cause: str = ""  # the check
    reason: str = ""
    step: str = ""  # of the recovery
    out_since: Optional[float] = None
    serial: Optional[str] = None
    setup: Setup = Setup()
    release: str = FIRST_RELEASE  # of gpuhealth
    observing: bool = False  # even if it enforces some checks
    enforced: str = ""  # those, with spaces between
    would_drain: str = ""  # the checks that would drain it now if they were enforced, likewise
    hold: str = ""  # the drain's phase, if only an admin can end it
    tried: str = ""  # the repairs, with spaces between
    bundle: str = ""  # its path on the node
    # These two and the tables of the past cover the same 13 weeks.
    shared_jobs: int = 0  # jobs of several nodes
    failed_shared_jobs: int = 0  # those that may be the node's
    advice: Mapping[str, str] = {}  # by the cause of a job's end
    # Tables, oldest first. A reader may ask for only some; the others are then empty.
    gpus: tuple[GpuRecord, ...] = ()
    faults: tuple[Entry, ...] = ()
    actions: tuple[Entry, ...] = ()
    jobs: tuple[JobEnd, ...] = ()
    open_jobs: tuple[OpenJob, ...] = ()
    losses: tuple[Loss, ...] = ()
    use: tuple[Use, ...] = ()
    temperatures: tuple[TemperaturePoint, ...] = ()
    load: tuple[LoadSample, ...] = ()
    findings: tuple[ReportFinding, ...] = ()  # the gravest first
    plan: tuple[PlanStep, ...] = ()
    silences: tuple[Silence, ...] = ()
    answers: tuple[Answer, ...] = ()

    @property
    def is_of_first_release(self) -> bool:
        return self.release == FIRST_RELEASE

    @property
    def has_bad_config(self) -> bool:
        return any(row.check == "bad-config" for row in self.findings)

    @property
    def standing(self) -> list[ReportFinding]:
        """Return today's findings."""
        return [row for row in self.findings if not row.cleared]


TABLES = Report._fields[Report._fields.index("gpus") :]


class FleetNode(NamedTuple):
    """A node's report, joined with its state in Slurm."""

    name: str
    status: Status
    reason: str = ""  # may be anybody's text, of several lines
    step: str = ""
    cause: str = ""  # the check; "other-drain" if not drained by us; "silent"; "" if ok
    out: bool = False  # drained or down
    since: Optional[float] = None  # when it was drained, or else last reported
    report: Optional[Report] = None  # however old
    slurm: "Optional[NodeState]" = None

    @property
    def gpu_count(self) -> int:
        reported = self.report.setup.gpus if self.report else 0
        return reported or (self.slurm.gpus if self.slurm else 0)


class Skipped(NamedTuple):
    source: str  # a file, or a node that gave no report
    why: str


class Fleet(NamedTuple):
    nodes: tuple[FleetNode, ...]  # by name
    time: float
    skipped: tuple[Skipped, ...] = ()
    notes: tuple[str, ...] = ()  # about sources that are unavailable
    has_slurm: bool = False
    uses_reports: bool = False
    slurm_error: Optional[str] = None  # why Slurm could not be queried
