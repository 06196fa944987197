"""What a node keeps in its state files between runs."""

from collections.abc import Mapping
from typing import NamedTuple, Optional

from slurm_gpuhealth.model.finding import Finding, FindingKey
from slurm_gpuhealth.model.kernel import KernelEvent

Counters = Mapping[str, Mapping[str, int]]  # by subject, then by counter


class JobRecord(NamedTuple):
    """A job between its prolog and its epilog."""

    id: int
    started_at: float
    boot_id: str = ""
    gpus: tuple[int, ...] = ()  # as nvidia-smi numbers them
    counters: Counters = {}  # of its GPUs, at its start
    events: tuple[KernelEvent, ...] = ()  # collected by whichever hook read them
    stopped: bool = False  # by our prolog
    restarts: Optional[int] = None  # as its prolog was told


class Silence(NamedTuple):
    check: str
    gpu: Optional[int]  # None: all
    until: float
    why: str
    by: str = ""
    since: float = 0
    request: str = ""  # its id, if it came through the fleet directory
    nodes: str = ""  # and all that it is for


class KnownGpu(NamedTuple):
    key: str
    bus_id: Optional[str] = None
    serial: Optional[str] = None


class PowerCap(NamedTuple):
    gpu_key: str
    previous_watts: float
    since: float
    seconds: float


class TransientState(NamedTuple):
    """The recent past of one check whose faults may clear by themselves."""

    check: str
    boot_id: str
    since: Optional[float]  # None while it is clear
    starts: tuple[float, ...] = ()  # of its recent episodes, but for those of a boot


class DaemonSighting(NamedTuple):
    boot_id: Optional[str]
    pid: Optional[int]  # None: it did not run on this node
    time: float


class PersistentState(NamedTuple):
    seen: tuple[FindingKey, ...] = ()  # findings at the last check, with their severity
    seen_rates: tuple[FindingKey, ...] = ()
    counted: tuple[FindingKey, ...] = ()  # faults that made a strike, and have not cleared since
    # whose start we failed without a requeue; Slurm may hold them
    stopped_jobs: tuple[int, ...] = ()
    start_failed_at: Optional[float] = None  # of the last job that we stopped and did not requeue
    silences: tuple[Silence, ...] = ()
    power_caps: tuple[PowerCap, ...] = ()
    stopped_services: tuple[str, ...] = ()  # for a reset
    returned_at: Optional[float] = None  # counter growth from before it is ignored
    probation_since: Optional[float] = None
    suspected_at: Optional[float] = None
    breaker_held_at: Optional[float] = None  # for a degraded node
    cap_held_at: Optional[float] = None  # for any node without a critical fault
    transients: tuple[TransientState, ...] = ()
    fabric_faults: tuple[Finding, ...] = ()  # of the quick CUDA test, until it passes again
    cuda_tests: tuple[float, ...] = ()  # when the output of jobs has lately started it
    cuda_test_due: str = ""  # who is to run it: "any-hook" or "periodic"
    cuda_test_result: str = ""
    fabric_manager: Optional[DaemonSighting] = None
    observed_faults: tuple[Finding, ...] = ()  # latched in observe mode, to drain once it ends
    observed_boot_id: str = ""
    boot_id: Optional[str] = None  # at the last periodic run
    tidied_at: Optional[float] = None
    bmc_read_at: Optional[float] = None
    bmc_findings: tuple[Finding, ...] = ()
    gpus: tuple[KnownGpu, ...] = ()  # the last in each slot
    new_gpu: str = ""  # words for one that was put in, until it is tested

    def observed_in(self, boot_id: Optional[str]) -> tuple[Finding, ...]:
        return self.observed_faults if self.observed_boot_id == boot_id else ()


class ActiveAlerts(NamedTuple):
    """The thermal guard's findings."""

    findings: tuple[Finding, ...] = ()
    stopped_at: Optional[float] = None  # the last stop, while its hold lasts
    updated_at: float = 0


class CounterSample(NamedTuple):
    time: float
    counters: Counters = {}
    indices: Mapping[str, int] = {}  # of the subjects that are GPUs
