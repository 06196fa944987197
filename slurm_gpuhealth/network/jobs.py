"""Run Slurm jobs side by side. Each is an srun of ours, so it needs no shared file system."""

import math
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, Optional

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.clock import MINUTE
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.slurm import TEST_JOB_PREFIX, NodeState
from slurm_gpuhealth.model.text import printable, shorten
from slurm_gpuhealth.slurm.client import connect
from slurm_gpuhealth.slurm.hostlist import fold
from slurm_gpuhealth.slurm.programs import find_slurm_program
from slurm_gpuhealth.util.command import (
    SYSTEM_PATH,
    memory_file,
    read_back,
    terminate_with_parent,
)

_MAX_OUTPUT_BYTES = 4 << 20
_POLL_SECONDS = 0.05
_CANCEL_SECONDS = 15
# Each task says that it runs, which tells a launch error from a program that fails or hangs.
_ANNOUNCE = 'echo "gpuhealth-started $SLURM_JOB_ID $SLURMD_NODENAME" >&2; exec "$@"'
_ANNOUNCED = re.compile(r"^(?: *\d+: )?gpuhealth-started (\d+) (\S+)\n", re.M)
# Inside a job or a hook, these would make srun's job a step, or change what it asks for.
_INHERITED = ("SLURM", "SRUN_", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class JobSpec(NamedTuple):
    name: str  # squeue shows gpuhealth-NAME
    nodes: tuple[str, ...]
    command: Sequence[str]
    seconds: float  # from the start of its first task
    options: Sequence[str] = ()  # for srun. They override ours, and the site's override them
    env: Mapping[str, str] = {}
    exclusive: bool = True  # whole nodes with all of their GPUs; else a CPU on each


class JobResult(NamedTuple):
    ended: Literal["finished", "timeout", "not-started"]
    why: str = ""  # one line, unless it finished with status 0
    status: Optional[int] = None  # the highest of its tasks
    stdout: str = ""
    stderr: str = ""
    job_id: Optional[int] = None
    silent_seconds: float = 0  # at its end, since it last printed


def read_nodes(config: Config, required: Iterable[str] = ()) -> dict[str, NodeState]:
    """Return every node that Slurm knows. Raise GpuHealthError if a required one is missing."""
    slurm = connect(config.slurm.backend, config.limits.slurm_seconds, config.slurm.bin_dir)
    states = {node.name: node for node in slurm.nodes()}
    if unknown := [name for name in required if name not in states]:
        raise GpuHealthError(f"{shorten(fold(unknown), 100)}: Slurm knows no such node")
    return states


def obstacle(node: Optional[NodeState]) -> str:
    """Return why no job can start on the node however long it waits, or ""."""
    if node is None:
        return "Slurm does not know it"
    if node.drained or node.down:
        reason = shorten(printable(node.reason), 200)
        return f"it is {'down' if node.down else 'drained'}: {reason}"
    return "" if node.partitions else "it is in no partition"


def run_jobs(
    config: Config,
    specs: Sequence[JobSpec],
    reservation: Optional[str] = None,
    on_end: Callable[[JobSpec, JobResult], None] = lambda spec, result: None,
) -> list[JobResult]:
    """Run the jobs, and return their results in order. Whatever ends this call cancels them."""
    states = read_nodes(config) if specs else {}
    srun = find_slurm_program("srun", config.slurm.bin_dir)
    waiting = list(enumerate(specs))[::-1]
    running: dict[int, _Srun] = {}
    results: dict[int, JobResult] = {}

    def end(index: int, result: JobResult) -> None:
        results[index] = result
        on_end(specs[index], result)

    try:
        while waiting or running:
            while waiting and len(running) < config.network.max_at_once:
                index, spec = waiting.pop()
                blocked = [
                    (name, why) for name in spec.nodes if (why := obstacle(states.get(name)))
                ]
                if blocked:
                    end(index, JobResult("not-started", ": ".join(blocked[0])))
                else:
                    options = _options(config, spec, states, reservation)
                    running[index] = _Srun(config, spec, [srun, *options])
            time.sleep(_POLL_SECONDS)
            for index, job in list(running.items()):
                if result := job.poll():
                    del running[index]
                    end(index, result)
    finally:
        for job in running.values():
            job.cancel()
        for job in running.values():
            while not job.poll():
                time.sleep(_POLL_SECONDS)
    return [results[index] for index in range(len(specs))]


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise KeyboardInterrupt on Ctrl-C, SIGTERM or a hang-up, once: cleaning up must finish."""

    def interrupt(*_: object) -> None:
        for number in before:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    caught = [number for number in STOP_SIGNALS if number != signal.SIGHUP or not under_nohup]
    before = {number: signal.getsignal(number) for number in caught}
    for number in before:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _start_seconds(config: Config) -> float:
    """Return how long a job may take to get its nodes, pass the prolog and load its image."""
    return config.network.wait_seconds + config.hook_seconds


def _options(
    config: Config, spec: JobSpec, states: Mapping[str, NodeState], reservation: Optional[str]
) -> list[str]:
    nodes = [states[name] for name in spec.nodes]
    partitions = [each for each in nodes[0].partitions if all(each in n.partitions for n in nodes)]
    gpus = min(node.gpus for node in nodes)
    return [
        f"--job-name={TEST_JOB_PREFIX}{spec.name}",
        f"--nodelist={fold(spec.nodes)}",
        f"--nodes={len(nodes)}",
        "--ntasks-per-node=1",
        f"--immediate={max(math.ceil(config.network.wait_seconds), 2)}",
        # Slurm's own limit ends the job if this machine dies.
        f"--time={math.ceil((config.hook_seconds + spec.seconds) / MINUTE) + 1}",
        "--kill-on-bad-exit=1",
        "--chdir=/",
        "--export=ALL",
        *([f"--partition={','.join(partitions)}"] if partitions else []),
        *([f"--reservation={reservation}"] if reservation else []),
        *(["--exclusive", "--mem=0", "--cpu-bind=none"] if spec.exclusive else []),
        *([f"--gres=gpu:{gpus}"] if spec.exclusive and gpus else []),
        *spec.options,
        *config.network.srun_options,
    ]


class _Srun:
    """One job. If we are killed, srun gets SIGTERM and cancels it."""

    def __init__(self, config: Config, spec: JobSpec, srun: Sequence[str]) -> None:
        self._spec = spec
        self._out, self._err = memory_file(), memory_file()
        own = {k: v for k, v in os.environ.items() if k in _KEPT or not k.startswith(_INHERITED)}
        self._process = subprocess.Popen(
            [*srun, "/bin/sh", "-c", _ANNOUNCE, "gpuhealth", *spec.command],
            stdin=subprocess.DEVNULL,
            stdout=self._out,
            stderr=self._err,
            env={"PATH": SYSTEM_PATH, **own, **spec.env, **config.network.env},
            start_new_session=True,  # srun answers a terminal's Ctrl-C with a status report
            preexec_fn=terminate_with_parent(),
        )
        self._printed_at = time.monotonic()
        self._deadline = self._printed_at + _start_seconds(config)
        self._sizes = [0, 0]
        self._started = False
        self._silent_seconds: Optional[float] = None  # set when it is cancelled

    def cancel(self) -> None:
        if self._silent_seconds is None:
            self._silent_seconds = time.monotonic() - self._printed_at
            self._deadline = time.monotonic() + _CANCEL_SECONDS
            self._process.terminate()

    def poll(self) -> Optional[JobResult]:
        if self._process.poll() is not None:
            return self._result()
        now = time.monotonic()
        sizes = [os.fstat(file.fileno()).st_size for file in (self._out, self._err)]
        if sizes != self._sizes and self._silent_seconds is None:
            self._sizes, self._printed_at = sizes, now
            if not self._started and b"gpuhealth-started" in os.pread(
                self._err.fileno(), 1 << 20, 0
            ):
                self._started, self._deadline = True, now + self._spec.seconds
        if now > self._deadline and self._silent_seconds is not None:
            self._process.kill()
        elif now > self._deadline or max(sizes) > _MAX_OUTPUT_BYTES:
            self.cancel()
        return None

    def _result(self) -> JobResult:
        with self._out, self._err:
            stdout, stderr = (read_back(file, _MAX_OUTPUT_BYTES) for file in (self._out, self._err))
        announced = _ANNOUNCED.findall(stderr)
        stderr = _ANNOUNCED.sub("", stderr)
        job_id = int(announced[0][0]) if announced else None
        status, silence = self._process.returncode, self._silent_seconds
        result = JobResult("finished", "", status, stdout, stderr, job_id, silence or 0)
        if len({node for _, node in announced}) < len(self._spec.nodes):
            why = "no answer in time" if silence is not None else _cause(stderr, status)
            return result._replace(ended="not-started", why=f"the job did not start: {why}")
        if max(self._sizes) > _MAX_OUTPUT_BYTES:
            return result._replace(why=f"it printed more than {_MAX_OUTPUT_BYTES >> 20} MiB")
        if silence is not None:
            why = f"it ran past its {self._spec.seconds:g} s"
            return result._replace(ended="timeout", status=None, why=why)
        return result._replace(why=_cause(stderr, status) if status else "")


def _cause(stderr: str, status: int) -> str:
    """Return the program's last words, or else srun's first error."""
    lines = [re.sub(r"^ *\d+: ", "", line).strip() for line in stderr.splitlines()]
    own = [line for line in lines if line and not line.startswith(("srun:", "slurmstepd"))]
    errors = [line.partition("error: ")[2] for line in lines if "error: " in line]
    return shorten(printable((own[-1:] or errors or [f"exit status {status}"])[0]), 200)
