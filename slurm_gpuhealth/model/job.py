"""What a hook knows of its job and node without asking slurmctld."""

from typing import NamedTuple, Optional


class HookJob(NamedTuple):
    """The job, as the hook's environment describes it."""

    id: int
    uid: Optional[int] = None  # never a guess: files are opened as this user
    gid: Optional[int] = None
    user: str = ""
    gpus: tuple[int, ...] = ()  # positions in the node's list of GPU GRES
    gpu_uuids: tuple[str, ...] = ()  # GPU-... and MIG-... ids, where Slurm gives them
    node_count: Optional[int] = None
    cpus_per_node: str = ""  # as in 64(x2),32
    restarts: int = 0
    exit_status: int = 0
    exit_signal: int = 0
    derived_status: int = 0  # of the worst step
    derived_signal: int = 0
    stdout: Optional[str] = None  # the pattern as the user gave it; Job has the path
    stderr: Optional[str] = None
    work_dir: str = ""
    node_list: str = ""  # all of the job's nodes, folded
    het_leader: Optional[int] = None  # Slurm tells a hook nothing of arrays
    account: str = ""

    @property
    def failed(self) -> bool:
        """Return whether the script or a step failed.

        A cancelled or timed-out job often shows neither.
        """
        return any((self.exit_status, self.exit_signal, self.derived_status, self.derived_signal))


class JobGpus(NamedTuple):
    """A job's GPUs, by each of the names that Slurm and gres.conf give them. The last is best."""

    positions: tuple[int, ...] = ()
    minors: tuple[int, ...] = ()
    uuids: tuple[str, ...] = ()


class NodeConf(NamedTuple):
    """What slurm.conf and gres.conf say of a node."""

    gpus: Optional[int] = None  # of all types, MIG instances too; None if unknown
    cpus: Optional[int] = None  # that jobs can have
    gpu_minors: Optional[tuple[int, ...]] = None  # N of /dev/nvidiaN, for each GRES position
    autodetect: bool = False
    has_tpus: bool = False
    run_in_job: bool = False  # PrologFlags=RunInJob, under which the epilog is told no exit code
    job_file_append: bool = False  # JobFileAppend=1
