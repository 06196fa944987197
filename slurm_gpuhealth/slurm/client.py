"""The Slurm client: node and job requests, over pyslurm or scontrol."""

import importlib.util
import time
from collections.abc import Callable
from typing import Optional, Protocol, TypeVar, Union

from slurm_gpuhealth.model.slurm import Job, NodeState, SlurmError, SlurmUnreachable, UnknownJob
from slurm_gpuhealth.model.text import printable, shorten
from slurm_gpuhealth.slurm import hostlist
from slurm_gpuhealth.slurm.pyslurm import Pyslurm
from slurm_gpuhealth.slurm.scontrol import Scontrol, parse_open_mode

T = TypeVar("T")
Backend = Union[Pyslurm, Scontrol]

BACKENDS = ("auto", "pyslurm", "scontrol")
REBOOT_SUFFIX = " : reboot issued"

# Slurm would run a cancelled or a successful job again, if asked.
_NOT_TO_REQUEUE = ("PENDING", "CANCELLED", "TIMEOUT", "COMPLETED", "COMPLETING")


class Slurm(Protocol):
    """Each call ends in time, and raises SlurmError or its SlurmUnreachable if it fails."""

    def node(self, name: str) -> NodeState: ...

    def nodes(self) -> list[NodeState]: ...

    def drain(self, name: str, reason: str) -> None:
        """Drain the node, replacing any reason that it has."""

    def undrain(self, name: str) -> None:
        """Clear DRAIN, and leave DOWN alone."""

    def resume(self, name: str) -> None:
        """Clear DRAIN and DOWN. Do nothing to a node in service."""

    def reboot(self, name: str, reason: str) -> None:
        """Drain the node, and reboot it once its jobs have ended.

        It comes back still drained, with REBOOT_SUFFIX after the reason.
        """

    def job(self, job_id: int) -> Job:
        """Return the job. Raise UnknownJob for one that Slurm has forgotten."""

    def requeue(self, job_id: int) -> bool:
        """Requeue this job, array task or whole heterogeneous job, not held.

        Return False if it is requeued already, may not be, was cancelled, timed out or succeeded.
        """

    def mark_requeued(self, job_id: int, attempt: int) -> None:
        """Add to a waiting job's requeued_attempts, unless the site uses its AdminComment."""

    def open_mode(self, job_id: int) -> Optional[str]:
        """Return "append" or "truncate" as the batch script asks. Slurm hides sbatch's options."""

    def batch_script(self, job_id: int) -> str: ...

    def asks_for_gpus(self, job_id: int) -> bool: ...

    def release_after_prolog(self, job_id: int) -> bool:
        """Lift the hold that Slurm puts on a job whose prolog failed, and no other hold."""

    def jobs_on(self, node: str) -> list[int]:
        """Return the node's running, suspended and completing jobs."""

    def operators(self) -> set[int]:
        """Return the user ids of SlurmUser, and of all whose AdminLevel is Operator or more."""


def connect(backend: str = "auto", seconds: float = 20, bin_dir: Optional[str] = None) -> Slurm:
    """Return a client, without contacting Slurm. "auto" is pyslurm until that fails."""
    if backend not in BACKENDS:
        raise SlurmError(f"no Slurm back end {backend!r}: use one of {', '.join(BACKENDS)}")
    use_pyslurm = backend == "pyslurm" or (
        backend == "auto" and importlib.util.find_spec("pyslurm")
    )
    return _Client(Pyslurm if use_pyslurm else Scontrol, backend == "auto", seconds, bin_dir)


class _Client:
    def __init__(
        self, backend: type[Backend], auto: bool, seconds: float, bin_dir: Optional[str]
    ) -> None:
        self._backend = backend
        self._auto = auto
        self._seconds = seconds
        self._bin_dir = bin_dir

    def node(self, name: str) -> NodeState:
        return self._request(lambda slurm: slurm.node(_one_node(name)))

    def nodes(self) -> list[NodeState]:
        return self._request(lambda slurm: slurm.nodes())

    def drain(self, name: str, reason: str) -> None:
        self._request(lambda slurm: _drain(slurm, name, reason))

    def undrain(self, name: str) -> None:
        self._request(lambda slurm: slurm.set_state(_one_node(name), "UNDRAIN"))

    def resume(self, name: str) -> None:
        def resume(slurm: Backend) -> None:
            try:
                slurm.set_state(_one_node(name), "RESUME")
            except SlurmUnreachable:
                raise
            except SlurmError:  # Slurm refuses to resume a node that is in service
                node = slurm.node(name)
                if node.drained or node.down:
                    raise

        self._request(resume)

    def reboot(self, name: str, reason: str) -> None:
        def reboot(slurm: Backend) -> None:
            # Our own drain does the work of ASAP, which on 22.05 also resumes the node.
            # Slurm throws away a reason that already ends in the words that it would add.
            _drain(slurm, name, reason.replace(REBOOT_SUFFIX, ""))
            slurm.reboot(name)

        self._request(reboot)

    def job(self, job_id: int) -> Job:
        return self._request(lambda slurm: slurm.job(_one_job(job_id)))

    def requeue(self, job_id: int) -> bool:
        def requeue(slurm: Backend) -> bool:
            job = slurm.job(_one_job(job_id))
            if not _can_requeue(job):
                return False
            try:
                slurm.requeue(job)
            except SlurmUnreachable:
                raise
            except SlurmError:  # it may have ended, or been requeued, since we asked
                now = slurm.job(job_id)
                if _can_requeue(now) and now.restarts == job.restarts:
                    raise
                return False
            return True

        try:
            return self._request(requeue)
        except UnknownJob:
            return False

    def mark_requeued(self, job_id: int, attempt: int) -> None:
        self._commands().mark_requeued(_one_job(job_id), attempt)

    def open_mode(self, job_id: int) -> Optional[str]:
        return parse_open_mode(self.batch_script(job_id))

    def batch_script(self, job_id: int) -> str:
        return self._commands().batch_script(_one_job(job_id))

    def asks_for_gpus(self, job_id: int) -> bool:
        return self._commands().asks_for_gpus(_one_job(job_id))

    def release_after_prolog(self, job_id: int) -> bool:
        # Rare, and pyslurm's releases differ in how they name the hold.
        try:
            return self._commands().release_after_prolog(_one_job(job_id))
        except UnknownJob:
            return False

    def jobs_on(self, node: str) -> list[int]:
        return sorted(self._request(lambda slurm: slurm.jobs_on(_one_node(node))))

    def operators(self) -> set[int]:
        return self._commands().operators()

    def _commands(self) -> Scontrol:
        return Scontrol(time.monotonic() + self._seconds, self._bin_dir)

    def _request(self, request: Callable[[Backend], T]) -> T:
        deadline = time.monotonic() + self._seconds
        try:
            return request(self._backend(deadline, self._bin_dir))
        except (SlurmUnreachable, UnknownJob):
            raise
        except SlurmError:
            if not self._auto or self._backend is Scontrol:
                raise
        self._backend = Scontrol  # for good: a pyslurm built for another Slurm fails in any way
        return request(Scontrol(deadline, self._bin_dir))


def _can_requeue(job: Job) -> bool:
    return job.requeue_allowed and job.state not in _NOT_TO_REQUEUE


def _drain(slurm: Backend, name: str, reason: str) -> None:
    if not reason.strip():
        raise SlurmError("a drain needs a reason")
    slurm.set_state(_one_node(name), "DRAIN", printable(reason))


def _one_node(name: str) -> str:
    """Refuse a host list or ALL, on every node of which Slurm would act."""
    if not hostlist.is_name(name) or name.upper() == "ALL":
        raise SlurmError(f"'{shorten(printable(name), 60)}' is not the name of one node")
    return name


def _one_job(job_id: int) -> int:
    if not 0 < job_id < 1 << 31:
        raise UnknownJob(f"Slurm: Invalid job id {job_id}")
    return job_id
