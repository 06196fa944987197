"""Read and write files in the fleet directory, whose mount may hang and where anything may lie."""

import errno
import json
import os
import stat
from collections.abc import Callable
from typing import Any, NoReturn, Optional, TypeVar

from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.state.files import LockName, State
from slurm_gpuhealth.util import child

T = TypeVar("T")


def in_time(work: Callable[[], T], seconds: float, failure: str) -> T:
    """Return work(), run in a child. Raise GpuHealthError, which begins with `failure`."""
    try:
        return child.call(work, seconds)
    except (child.ChildError, OSError) as error:
        raise GpuHealthError(f"{failure}: {getattr(error, 'strerror', error)}") from None


def alone(state: State, name: LockName, work: Callable[[], T]) -> T:
    """Return work(), unless an earlier child is stuck with this lock. For use inside in_time()."""
    lock = state.lock(name)
    with lock as locked:
        if not locked and not lock.error:
            raise TimeoutError(0, "an earlier use still hangs")
        return work()


def make_folder(directory: str, *names: str) -> str:
    """Create the directory and a folder in it, but not its parent, which may be a mount."""
    for depth in range(len(names) + 1):
        path = os.path.join(directory, *names[:depth])
        try:
            os.mkdir(path, 0o755)
            os.chmod(path, 0o755)  # users read it, whatever the hook's umask
        except OSError:
            pass  # it is there, or the write says what is wrong
    return path


def claim(directory: str, folder: str, mark: str) -> bool:
    """Return True to the one node that asks first with this mark. Raises OSError."""
    try:
        os.mkdir(os.path.join(make_folder(directory, folder), mark))
    except FileExistsError:
        return False
    return True


def read(path: str, limit: int, folder: Optional[int] = None) -> tuple[bytes, os.stat_result]:
    """Return a regular file's content and status. Raise OSError or ValueError."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    except OSError as error:
        raise ValueError("a symbolic link") if error.errno == errno.ELOOP else error from None
    try:
        facts = os.fstat(descriptor)
        if not stat.S_ISREG(facts.st_mode):
            raise ValueError("not a regular file")
        if facts.st_size > limit:
            raise ValueError(f"larger than the limit of {limit >> 20} MB")
        return os.read(descriptor, facts.st_size), facts
    finally:
        os.close(descriptor)


def parse(data: bytes, name: str, version: int, what: str) -> dict[str, Any]:
    """Parse JSON of the named format. Raise ValueError with a readable cause."""
    try:
        text = data.decode() if data[:2] == b'{"' else data.decode(json.detect_encoding(data))
        document = _DECODER.decode(text)
    except (ValueError, RecursionError):
        raise ValueError("torn, or not JSON") from None
    if not isinstance(document, dict) or document.get("format") != name:
        raise ValueError(f"not a gpuhealth {what}")
    found = document.get("version")
    if found != version:
        newer = isinstance(found, int) and found > version
        raise ValueError(
            "from a newer slurm-gpuhealth; upgrade this one" if newer else "no version"
        )
    return document


def error_text(error: Exception) -> str:
    return str(error.strerror if isinstance(error, OSError) else error)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


_DECODER = json.JSONDecoder(parse_constant=_refuse)
