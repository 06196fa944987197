"""What Slurm says of nodes and jobs. Times are seconds since the epoch."""

from typing import NamedTuple, Optional

from slurm_gpuhealth.model.errors import GpuHealthError

TEST_JOB_PREFIX = "gpuhealth-"  # of the names of our own jobs and reservations


class SlurmError(GpuHealthError):
    """Slurm refused, or its programs cannot be run."""


class SlurmUnreachable(SlurmError):
    """The controller did not answer in time. A change that we asked for may still have landed."""


class UnknownJob(SlurmError):
    """There is no such job, or Slurm has forgotten it."""


class NodeState(NamedTuple):
    name: str
    state: str = "IDLE"  # the base state and its flags, as in MIXED+DRAIN
    drained: bool = False  # DRAIN or FAIL, whether or not jobs still run
    down: bool = False  # also from a reboot's start until the node is back
    rebooting: bool = False  # asked for or under way
    busy: bool = False  # allocated, mixed or completing; a suspended job does not show here
    reason: str = ""  # only if drained, down or rebooting; anybody's text, of any number of lines
    reason_time: Optional[float] = None
    partitions: tuple[str, ...] = ()
    gpus: int = 0
    boot_time: Optional[float] = None

    @property
    def in_maintenance(self) -> bool:
        """In a reservation with the MAINT flag."""
        return self._has("MAINTENANCE", "MAINT")

    @property
    def only_completing(self) -> bool:
        return self._has("COMPLETING") and not self._has("ALLOCATED", "MIXED")

    @property
    def invalid(self) -> bool:
        """Registered with less than slurm.conf gives it. Slurm then refuses to resume it."""
        return self._has("INVALID_REG")

    @property
    def failing(self) -> bool:
        """In the state FAIL, which UNDRAIN does not clear."""
        return self._has("FAIL")

    @property
    def unreachable(self) -> bool:
        return self._has("NOT_RESPONDING", "POWERED_DOWN", "POWERING_DOWN")

    def _has(self, *flags: str) -> bool:
        return not set(flags).isdisjoint(self.state.split("+"))


class JobId(NamedTuple):
    """A job as people name it: 8, an array's task 8_1, or a heterogeneous job's component 8+1."""

    number: int
    task: Optional[int] = None
    offset: Optional[int] = None

    @staticmethod
    def parse(text: str) -> "JobId":
        """Parse an id, of which a step's will do. Raise ValueError."""
        import re

        found = re.fullmatch(r"(\d{1,10})(?:_(\d{1,10})|\+(\d{1,10}))?(?:\..*)?", text, re.ASCII)
        if not found or not int(found[1]):
            raise ValueError("give one job as squeue or sacct shows it, like 8, 8_1 or 8+1")
        task, offset = (int(part) if part else None for part in found.groups()[1:])
        return JobId(int(found[1]), task, offset)

    def __str__(self) -> str:
        task = "" if self.task is None else f"_{self.task}"
        return f"{self.number}{task}" + ("" if self.offset is None else f"+{self.offset}")


class Job(NamedTuple):
    id: int
    array_id: Optional[int] = None
    array_task: Optional[int] = None
    name: str = ""
    user: str = ""
    uid: int = 0
    # During the epilog too, the state beneath COMPLETING. It stays COMPLETING for exit 0:0,
    # where a success and a cancellation look alike.
    state: str = "RUNNING"
    exit_status: int = 0
    exit_signal: int = 0
    batch: bool = True
    requeue_allowed: bool = True
    restarts: int = 0
    nodes: tuple[str, ...] = ()  # during the epilog, only those that have not finished theirs
    batch_host: str = ""
    stdout: Optional[str] = None  # absolute; None unless it is a batch job
    stderr: Optional[str] = None
    work_dir: str = ""
    start_time: Optional[float] = None  # None while pending
    end_time: Optional[float] = None  # None until it has ended
    derived_status: int = 0  # of the worst step
    derived_signal: int = 0
    het_leader: Optional[int] = None  # of a heterogeneous job; its files are every component's
    fixed_paths: tuple[str, ...] = ()  # of stdout and stderr, those named for no one job or task
    # The attempts after which we requeued it. None if the site's own AdminComment leaves no room.
    requeued_attempts: Optional[tuple[int, ...]] = ()
    account: str = ""

    @property
    def is_our_test(self) -> bool:
        """A user who names a job so only loses its verdict."""
        return not self.batch and self.name.startswith(TEST_JOB_PREFIX)

    @property
    def requeue_obstacle(self) -> Optional[str]:
        """Return why Slurm never requeues this job, or None."""
        if not self.batch:
            return "it is not a batch job"
        return None if self.requeue_allowed else "it does not allow requeueing"
