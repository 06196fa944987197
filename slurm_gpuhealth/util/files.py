"""Small files, read and written safely."""

import fcntl
import os
import time
from typing import Optional

Stamp = Optional[tuple[int, ...]]


def read_small(path: str, limit: int = 1 << 16) -> Optional[str]:
    """Return the stripped text of a sysfs, proc or state file, or None if it is unreadable."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(descriptor, limit).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError:
        return None


def read_number(path: str, base: int = 10) -> Optional[int]:
    try:
        return int(read_small(path) or "", base)
    except ValueError:
        return None


def read_first_number(path: str) -> Optional[float]:
    """Return the number that begins a file such as /proc/uptime, or None."""
    word = (read_small(path) or "").partition(" ")[0]
    return float(word) if word.replace(".", "", 1).isdecimal() else None


def list_directory(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def link_name(path: str) -> Optional[str]:
    """Return the last part of a symbolic link's target."""
    try:
        return os.path.basename(os.readlink(path))
    except OSError:
        return None


def stamp(path: str) -> Stamp:
    """Return a value that changes when the file does, or None if there is no file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def open_own(path: str, flags: int, mode: int = 0o600) -> int:
    """Open a file that is ours or root's, and refuse one that another user has planted."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode)
    status = os.fstat(descriptor)
    # A second name could be a hard link to any of root's files.
    linked = status.st_nlink > 1 and flags & (os.O_WRONLY | os.O_RDWR)
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o170002 != 0o100000 or linked:
        os.close(descriptor)
        raise PermissionError(1, "others could have written it", path)
    return descriptor


def write_atomically(path: str, data: bytes, mode: int = 0o644, durable: bool = False) -> None:
    """Replace a file in one step. A link planted at the path is replaced, not followed."""
    directory, name = os.path.split(path)
    scratch = os.path.join(directory, f".{name}.{os.urandom(6).hex()}")
    descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(descriptor)
        os.replace(scratch, path)
    except OSError:
        os.unlink(scratch)
        raise


class Lock:
    """An exclusive lock that dies with its process. `with Lock(...) as held:` says if we got it."""

    def __init__(self, path: str, wait_seconds: float = 0) -> None:
        self._path = path
        self._wait_seconds = wait_seconds
        self._descriptor: Optional[int] = None
        self.error: Optional[OSError] = None  # why we did not, unless another process holds it

    def __enter__(self) -> bool:
        deadline = time.monotonic() + self._wait_seconds
        try:
            # 0600: anyone who can open the file can hold the lock against us.
            self._descriptor = open_own(self._path, os.O_RDWR | os.O_CREAT)
            while not self._try(self._descriptor):
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.005)
        except OSError as error:
            self.error = error
            return False
        return True

    def __exit__(self, *exception: object) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    @staticmethod
    def _try(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
