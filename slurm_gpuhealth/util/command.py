"""Other programs, run under a deadline or detached, from hooks that have no PATH."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Literal, NamedTuple, Optional

from slurm_gpuhealth.util import log
from slurm_gpuhealth.util.child import Stop, never

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MAX_OUTPUT_BYTES = 64 << 20

_POLL_SECONDS = 0.02
_PR_SET_PDEATHSIG = 1

Ending = Literal["finished", "timeout", "stopped", "not-started"]


class Outcome(NamedTuple):
    status: Optional[int]  # negative: killed by that signal; None: timed out or stopped
    stdout: str
    stderr: str
    ended: Ending = "finished"

    def error(self) -> str:
        """Return why the program failed, in one line."""
        if self.status is None:
            return "no answer in time"
        lines = (self.stderr.strip() or self.stdout.strip()).splitlines()
        return lines[-1].strip() if lines else f"exit status {self.status}"


def find_program(name: str) -> Optional[str]:
    """Find a program in PATH or the system's directories; never in relative ones."""
    if os.sep in name:
        candidates = [name]
    else:
        directories = [*os.environ.get("PATH", "").split(":"), *SYSTEM_PATH.split(":")]
        candidates = [
            os.path.join(directory, name) for directory in directories if os.path.isabs(directory)
        ]
    for candidate in candidates:
        if os.path.isfile(candidate) and os.access(candidate, os.X_OK):
            return candidate
    return None


def run(
    argv: Sequence[str],
    seconds: float,
    env: Optional[Mapping[str, Optional[str]]] = None,
    stdin: str = "",
    *,
    stop: Stop = never,
    grace: float = 0,
    max_bytes: int = MAX_OUTPUT_BYTES,
) -> Outcome:
    """Run argv until it ends, the time is up or stop() is true. Raise only what stop() raises.

    env is laid over our own, and None there removes a variable. A program with a grace period
    gets SIGTERM that long before SIGKILL, and SIGTERM if we die; none of its children survive it.
    """
    merged = {"PATH": SYSTEM_PATH, **os.environ, **(env or {})}
    try:
        # Files, not pipes: a grandchild that keeps a pipe open would outlast the deadline, and
        # if we die, a broken pipe must not kill the program while it cleans up.
        with memory_file() as given, memory_file() as out, memory_file() as err:
            given.write(stdin.encode())
            given.seek(0)
            process = subprocess.Popen(
                [find_program(argv[0]) or argv[0], *argv[1:]],
                stdin=given,
                stdout=out,
                stderr=err,
                env={key: value for key, value in merged.items() if value is not None},
                start_new_session=True,
                preexec_fn=terminate_with_parent() if grace else None,
            )

            def wait(seconds: float, stop: Stop = never) -> Ending:
                deadline = time.monotonic() + seconds
                while not _has_ended(process, _POLL_SECONDS):
                    for file in (out, err):
                        if os.fstat(file.fileno()).st_size > max_bytes:
                            os.ftruncate(file.fileno(), max_bytes)
                    if stop():
                        return "stopped"
                    if time.monotonic() >= deadline:
                        return "timeout"
                return "finished"

            try:
                ended = wait(seconds, stop)
            finally:
                try:
                    if grace and process.poll() is None:
                        _signal_group(process, signal.SIGTERM)
                        wait(grace)
                finally:
                    if grace or process.returncode is None:
                        _signal_group(process, signal.SIGKILL)
                        _has_ended(process, 0.5)  # if it is stuck in the kernel, init reaps it
            status = process.returncode if ended == "finished" else None
            return Outcome(status, read_back(out, max_bytes), read_back(err, max_bytes), ended)
    except (OSError, subprocess.SubprocessError) as error:
        cause = getattr(error, "strerror", None) or error
        return Outcome(127, "", f"cannot run {argv[0]}: {cause}", "not-started")


def start_detached(module: str, arguments: Sequence[str], env: dict[str, str]) -> bool:
    """Start a module of ours that outlives the hook. Log and return False if that fails."""
    try:
        spawn_detached(module_command(module, *arguments), env)
    except OSError as error:
        log.error(f"cannot start {' '.join(arguments)}: {error}")
        return False
    return True


def module_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs a module as we were run ourselves."""
    return [sys.executable, *["-I"] * sys.flags.isolated, "-m", module, *arguments]


def spawn_detached(
    argv: Sequence[str],
    env: Mapping[str, str],
    stdin: int = subprocess.DEVNULL,
    keep: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """Start argv in its own session, with none of our descriptors but `keep`.

    slurmd kills a hook's process group when the hook ends, and waits for its output to close.
    """
    return subprocess.Popen(
        argv,
        stdin=stdin,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        cwd="/",
        env=env,
        pass_fds=keep,
        start_new_session=True,
    )


def memory_file() -> IO[bytes]:
    """Return a nameless file to append to, in memory so that a full disk cannot stop a drain."""
    try:
        file = open(os.memfd_create("gpuhealth", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "w+b")  # noqa: SIM115
    except (AttributeError, OSError):  # a Python that was built for an old glibc, as conda's is
        import tempfile

        return tempfile.TemporaryFile("a+b")
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return file


def read_back(file: IO[bytes], max_bytes: int) -> str:
    try:
        # A daemon that the program left behind must not fill the memory through this file.
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
    except (AttributeError, OSError):
        pass
    size = min(os.fstat(file.fileno()).st_size, max_bytes)
    return os.pread(file.fileno(), size, 0).decode(errors="replace")


def terminate_with_parent() -> Callable[[], None]:
    """Return what the child runs before the program, so that it gets SIGTERM when we die."""
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    parent = os.getpid()

    def prepare() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
        if os.getppid() != parent:  # it died before the request took hold
            os._exit(1)

    return prepare


def _has_ended(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def _signal_group(process: "subprocess.Popen[bytes]", number: int) -> None:
    try:
        os.killpg(process.pid, number)
    except (ProcessLookupError, PermissionError):
        pass
