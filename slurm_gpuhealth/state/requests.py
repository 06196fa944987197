"""Read and write admins' requests and notes in the fleet directory, one file each."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple, Union

from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.model.codec import decode, encode
from slurm_gpuhealth.model.report import Skipped
from slurm_gpuhealth.model.request import LONGEST_SECONDS, Request
from slurm_gpuhealth.state import fleet_files
from slurm_gpuhealth.util.files import list_directory, write_atomically

FORMAT = "gpuhealth-request"
VERSION = 1
REQUESTS = ".requests"  # which every node lists at every periodic check
NOTES = ".notes"
ANNOUNCED = ".announced"

_SUFFIX = ".json"
_MAX_BYTES = 4 << 20
_KEPT_SECONDS = 7 * DAY  # after its end


class Owned(NamedTuple):
    request: Request
    uid: int  # of its file


def write(directory: str, request: Request) -> Owned:
    """Add a request, and delete those that expired long ago. Raises OSError."""
    fleet_files.make_folder(directory, _folder_of(request))
    request = request._replace(id=f"{request.time:.6f}-{os.urandom(4).hex()}")
    path = path_of(directory, request)
    document = {"format": FORMAT, "version": VERSION, **encode(request)}
    write_atomically(path, json.dumps(document).encode(), durable=True)
    with suppress(OSError):  # the next writer tries again
        _tidy(directory, _folder_of(request), request.time)
    return Owned(request, os.stat(path).st_uid)


def remove(directory: str, request: Request) -> None:
    os.unlink(path_of(directory, request))


def path_of(directory: str, request: Request) -> str:
    return os.path.join(directory, _folder_of(request), request.id + _SUFFIX)


def ids(directory: str, folder: str) -> list[str]:
    """Return the ids of a folder's files, oldest first. Raises OSError."""
    names = os.listdir(os.path.join(directory, folder))
    return sorted(name.removesuffix(_SUFFIX) for name in names if not name.startswith("."))


def read(directory: str, folder: str, name: str) -> Union[Owned, Skipped]:
    """Return the request with this id, or why the file is none. Raises OSError."""
    path = os.path.join(directory, folder, name + _SUFFIX)
    try:
        if not os.path.lexists(path):
            raise ValueError("not a gpuhealth request")
        data, facts = fleet_files.read(path, _MAX_BYTES)
        if facts.st_mode & 0o022 or facts.st_nlink > 1:
            raise ValueError("others than its owner could have written it")
        request = decode(Request, fleet_files.parse(data, FORMAT, VERSION, "request"))
        if request.id != name or not 0 < request.time <= request.until:
            raise ValueError("it was renamed or edited")
        return Owned(request, facts.st_uid)
    except (ValueError, PermissionError) as error:
        shown = path if os.path.lexists(path) else path.removesuffix(_SUFFIX)
        return Skipped(shown, fleet_files.error_text(error))


def read_all(
    directory: str, folder: str, known: Collection[str] = ()
) -> Iterator[tuple[str, Union[Owned, Skipped]]]:
    """Yield each id that is not known yet, with its request."""
    for name in ids(directory, folder) if os.path.lexists(os.path.join(directory, folder)) else ():
        if name not in known:
            yield name, read(directory, folder, name)


def _folder_of(request: Request) -> str:
    return NOTES if request.kind == "note" else REQUESTS


def _tidy(directory: str, folder: str, now: float) -> None:
    for _, found in read_all(directory, folder):
        if isinstance(found, Owned) and found.request.until + _KEPT_SECONDS < now:
            remove(directory, found.request)
    marks = os.path.join(directory, ANNOUNCED)
    for path in (os.path.join(marks, name) for name in list_directory(marks)):
        if os.lstat(path).st_mtime + LONGEST_SECONDS["silence"] + _KEPT_SECONDS < now:
            os.rmdir(path)
