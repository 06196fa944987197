"""Find the flight-recorder dumps that a job wrote. Their names hold no job id, so time decides.

All of this runs as the job's user.
"""

import os
import pwd
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from string import Template

from slurm_gpuhealth.classify.flight_recorder.read import MAX_RANKS, DumpFile, dump_files
from slurm_gpuhealth.model.job import HookJob
from slurm_gpuhealth.util.as_user import open_regular

FEW = 64  # dumps: so few that every node may read them all
OLD_DEFAULT = "/tmp"
_MAX_FOLDERS = 48
_MAX_NAMED = 8
_MAX_ENTRIES = 20_000  # of a directory that only might hold dumps
_MAX_SERIES = 16
_DEPTH = 3
_LIKELY = re.compile(r"trace|dump|flight|\bfr\b|nccl|debug|out|log", re.IGNORECASE)
_NAMED = re.compile(
    r"(?:TORCH_(?:FR_DUMP|NCCL_DEBUG_INFO)_TEMP_FILE['\"]?(?:=|: )|(?:debug info|nccl trace) to )"
    r"['\"]?([^\s'\";,]{1,1024})"
)
_ASSIGNMENT = re.compile(r"^[ \t]*(?:export )?(\w{1,80})=['\"]?([^\s'\";]{1,1024})", re.MULTILINE)
_HEAD = re.compile(rb"[\x80{].*(?:version|entries|pg_config)", re.DOTALL)


def find_dumps(
    job: HookJob, since: float, script: str, outputs: Iterable[bytes], beside: Iterable[str]
) -> Sequence[DumpFile]:
    """Return the series of files that the job wrote last. A few of them may be older."""
    home = _home(job)
    texts = (script, *(output.decode(errors="replace") for output in outputs))
    named, default = _named_folders(job, home, script, texts)
    # Older releases of PyTorch ignore XDG_CACHE_HOME.
    usual = [default, os.path.join(home, ".cache/torch"), OLD_DEFAULT]
    # What the job names is its own, while another job may write to the usual places too.
    for folders in (named, [*usual, *_folders_below([job.work_dir, *beside], job, since)]):
        limit = MAX_RANKS if folders is named else _MAX_ENTRIES
        series = [files for folder in dict.fromkeys(folders) for files in _series(folder, limit)]
        written, files = max(((_written(one, job, since), one) for one in series), default=(0, []))
        if written:
            return files
    return []


def sample_of(files: Sequence[DumpFile]) -> list[DumpFile]:
    """Return a few of the files, spread over the ranks whatever the job's size."""
    if len(files) <= FEW:
        return list(files)
    return [file for at, file in enumerate(files) if not at & (at - 1)]


def _home(job: HookJob) -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return job.work_dir


def _named_folders(
    job: HookJob, home: str, script: str, texts: Iterable[str]
) -> tuple[list[str], str]:
    """Return the directories that the script sets or the output mentions, and PyTorch's default."""
    values = {"HOME": home, "USER": job.user, "XDG_CACHE_HOME": os.path.join(home, ".cache")}
    values |= dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), str(job.id))
    values |= dict.fromkeys(("PWD", "SLURM_SUBMIT_DIR"), job.work_dir)

    def expanded(text: str) -> str:
        return Template(re.sub("^~(?=/)", "$HOME", text)).safe_substitute(values)[:4096]

    for name, value in _ASSIGNMENT.findall(script):
        values[name] = expanded(value)
    prefixes = dict.fromkeys(found for text in texts for found in _NAMED.findall(text))
    folders = (os.path.dirname(os.path.join(job.work_dir, expanded(one))) for one in prefixes)
    named = [folder for folder in dict.fromkeys(folders) if os.path.isabs(folder)][:_MAX_NAMED]
    return named, os.path.join(job.work_dir, values["XDG_CACHE_HOME"], "torch")


def _folders_below(tops: Iterable[str], job: HookJob, since: float) -> list[str]:
    """Return the directories, and those below that have a likely name or changed in the job."""
    found = [(top, 0) for top in dict.fromkeys(tops) if os.path.isabs(top)]
    for folder, depth in found:
        if depth == _DEPTH or len(found) >= _MAX_FOLDERS:
            break
        try:
            entries = islice(os.scandir(folder), _MAX_ENTRIES)
            below = [one for one in entries if one.is_dir() and not one.name.startswith(".")]
            below.sort(key=lambda one: (str(job.id) not in one.name, not _LIKELY.search(one.name)))
            found += [
                (one.path, depth + 1)
                for one in below[:_MAX_FOLDERS]
                if one.stat().st_mtime >= since or _LIKELY.search(one.name)
            ]
        except OSError:
            pass
    return [folder for folder, _ in found[:_MAX_FOLDERS]]


def _series(folder: str, limit: int) -> Iterator[list[DumpFile]]:
    try:
        names = [one.name for one in islice(os.scandir(folder), limit) if not one.is_dir()]
    except (OSError, ValueError):
        return
    by_name = defaultdict(list)
    for file in dump_files(folder, names):
        by_name[file.series].append(file)
    likeliest = sorted(by_name, key=lambda name: (not _LIKELY.search(name), -len(by_name[name])))
    yield from map(by_name.__getitem__, likeliest[:_MAX_SERIES])


def _written(files: Sequence[DumpFile], job: HookJob, since: float) -> float:
    """Return when the job wrote a dump of this series, or 0 if it wrote none."""
    for file in sample_of(files):
        try:
            status = os.stat(file.path)
            # Anybody can write to /tmp.
            if status.st_mtime >= since and status.st_uid in (job.uid, 0):
                with open(open_regular(file.path, os.O_RDONLY), "rb", buffering=0) as dump:
                    if _HEAD.match(dump.read(256)):
                        return status.st_mtime
        except OSError:
            pass
    return 0
