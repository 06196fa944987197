"""The state directory. A write that fails is logged and returns False; it never raises."""

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Optional

from slurm_gpuhealth.model.best_state import BestState
from slurm_gpuhealth.model.clock import HOUR, within
from slurm_gpuhealth.model.finding import HealthReport
from slurm_gpuhealth.model.state import ActiveAlerts, CounterSample, JobRecord, PersistentState
from slurm_gpuhealth.state import documents
from slurm_gpuhealth.util import log
from slurm_gpuhealth.util.files import Lock, list_directory, open_own

if TYPE_CHECKING:
    from slurm_gpuhealth.model.drain import DrainRecord
    from slurm_gpuhealth.model.request import Taken
    from slurm_gpuhealth.model.watch import Watched

# Everything in the state directory. Beside these there are only locks, NAME.lock, and agent.sock.
DRAIN_RECORD = "case.json"
PERSISTENT = "memo.json"  # silences, power caps and the like
COUNTERS = "sample.json"  # the error counters' last totals
BEST_STATE = "best.json"  # the GPUs, links, lanes and ports that the node has shown
LAST_HEALTH = "look.json"
KERNEL_CURSOR = "cursor.json"
SLURM_CONF_CACHE = "slurm-conf.json"
LAST_GOOD_CONFIG = "last-good-config.json"  # for root alone: it may hold secrets
CONFIG_ERROR = "config-error.json"  # the one that people were told of, while it lasts
HISTORY = "history.db"
FLEET_REPORT = "report.jsonl"  # the node's own copy
FLEET_COPY = "fleet-copy.json"  # which copy of this directory, in the fleet's, is its own
REQUESTS = "requests.json"  # those of the fleet directory that the node has seen
PLAN = "plan.json"  # the recovery's steps, for the fleet report
BLACKBOX, OLDER_BLACKBOX = "blackbox", "blackbox.1"
GUARD_ALERTS = "guard-findings.json"
GUARD_UNDO = "guard-undo.json"  # limits and pauses that must be taken back
CLOCK_CAP = "clock-cap.json"
LAST_BOOT = "last-boot.json"
KERNEL_TALLY = "kernel-tally.json"
# Folders.
JOBS = "jobs"  # a record of each job, from its prolog to its epilog
WATCH = "watch"  # of a running job that is quiet, hangs or has met a fault
REQUEUES = "requeues"  # those that wait for Slurm to answer
SPANK = "spank"  # what the plugin has done for each job
SPOOL = "spool"  # events on their way into the history
NOTIFICATIONS = "outbox"
DCGM_RESULTS = "dcgm"
NETWORK_RESULTS = "network"  # of the tests that this machine ran
BUNDLES = "bundles"
EVIDENCE = "evidence"  # the part of each bundle that later ones repeat
# Flags: empty files through which processes tell each other things.
DIAGNOSING = "diagnosing"  # a diagnostic runs as long as this is there
GPU_JOB_ENDED = "gpu-job-ended"  # its time is that of the latest
IDLE_TESTED = "idle-tested"  # its time is that of the last idle test that was not stopped
RESETTING = "resetting"  # whoever holds NVML open should let go
WAKE = "wake"  # the recovery worker should check again now

LockName = Literal[
    "state",  # the drain record, the persistent state, the cursor and the job records
    "worker",
    "requeue",
    "periodic",
    "watch",
    "dcgm",  # any diagnostic
    "history",
    "bundles",
    "textfile",
    "report",
    "report-copy",
    "requests",
    "validation",
    "notify-webhook",
    "notify-command",
    "guard",  # held by the guard, or by whoever acts in its absence
    "blackbox",
    "boot",
    "config",
    "agent",
    "check-next",  # held by the agent's fork that will read other jobs' GPUs in a moment
    "check-rest",  # and while it reads them
]

_MAX_JOB_RECORDS = 512
_CURSOR_BYTES = 20_000


class State:
    def __init__(self, directory: str, runtime: Optional[str] = None) -> None:
        self.directory = directory
        # Without a stored cursor every kernel line is taken for an old one, which only warns.
        self._spare = State(runtime + directory) if runtime else None

    def path(self, *names: str) -> str:
        return os.path.join(self.directory, *names)

    def folder(self, *names: str, mode: int = 0o700) -> str:
        """Return the folder's path, creating it if needed.

        If another user owns it, return a path under which no file can be written.
        """
        path = self.path(*names)
        try:
            if not os.path.lexists(path):
                os.makedirs(self.directory, 0o755, exist_ok=True)
                os.makedirs(path, mode, exist_ok=True)
            if os.lstat(path.rstrip("/")).st_uid not in (0, os.geteuid()):
                log.error(f"{path} belongs to another user, and is not used")
                return os.devnull
        except OSError:
            pass  # the write that follows says why
        return path

    def lock(self, name: LockName = "state", wait_seconds: float = 0) -> Lock:
        return Lock(self._file(f"{name}.lock"), wait_seconds)

    def has_drain_record(self) -> bool:
        return self.has(DRAIN_RECORD)

    def drain_record(self) -> "Optional[DrainRecord]":
        if not self.has(DRAIN_RECORD):
            return None
        from slurm_gpuhealth.model.drain import DrainRecord

        record = documents.load(self.path(DRAIN_RECORD), DrainRecord)
        return record if record and record.findings else None

    def save_drain_record(self, record: "DrainRecord") -> bool:
        return self._save(self._file(DRAIN_RECORD), record, durable=True)

    def remove_drain_record(self) -> None:
        documents.remove(self.path(DRAIN_RECORD))

    def persistent(self) -> PersistentState:
        return documents.load(self.path(PERSISTENT), PersistentState) or PersistentState()

    def update_persistent(self, **changes: Any) -> bool:
        return self._save(
            self._file(PERSISTENT), self.persistent()._replace(**changes), durable=True
        )

    def requests(self) -> "Taken":
        from slurm_gpuhealth.model.request import Taken

        return documents.load(self.path(REQUESTS), Taken) or Taken()

    def save_requests(self, taken: "Taken") -> bool:
        return self._save(self._file(REQUESTS), taken, durable=True)

    def sample(self) -> Optional[CounterSample]:
        return documents.load(self.path(COUNTERS), CounterSample)

    def save_sample(self, sample: CounterSample) -> bool:
        return self._save(self._file(COUNTERS), sample)

    def best_state(self) -> Optional[BestState]:
        return documents.load(self.path(BEST_STATE), BestState)

    def save_best_state(self, best: BestState) -> bool:
        return self._save(self._file(BEST_STATE), best, durable=True)

    def last_health(self) -> Optional[HealthReport]:
        """Return the health report of the last periodic run or drain decision."""
        return documents.load(self.path(LAST_HEALTH), HealthReport)

    def save_health(self, health: HealthReport) -> bool:
        """Store it, unless it shows one job's GPUs alone."""
        one_job = health.snapshot.host.confined or health.snapshot.driver.state == "partial"
        return not one_job and self._save(self._file(LAST_HEALTH), health)

    def guard_alerts(self, now: float) -> ActiveAlerts:
        """Return the guard's findings, unless neither it nor the periodic hook keeps them up."""
        alerts = documents.load(self.path(GUARD_ALERTS), ActiveAlerts)
        return alerts if alerts and within(alerts.updated_at, now, HOUR) else ActiveAlerts()

    def job_ids(self) -> list[int]:
        return sorted(int(name) for name in list_directory(self.path(JOBS)) if name.isdecimal())

    def job(self, job_id: int) -> Optional[JobRecord]:
        spare = self._spare and self._spare.job(job_id)
        return spare or documents.load(self.path(JOBS, str(job_id)), JobRecord)

    def jobs(self, boot_id: str) -> list[JobRecord]:
        records = map(self.job, self.job_ids())
        return [record for record in records if record and record.boot_id == boot_id]

    def save_job(self, record: JobRecord) -> bool:
        """Store it; else under paths.runtime, since the disk may be the very fault of the job."""
        for job_id in self.job_ids()[:-_MAX_JOB_RECORDS]:  # no epilog is clearing them
            self.forget_job(job_id)
        if not self._save(os.path.join(self.folder(JOBS), str(record.id)), record):
            return bool(self._spare and self._spare.save_job(record))
        if self._spare:
            self._spare.forget_job(record.id)
        return True

    def forget_job(self, job_id: int) -> None:
        documents.remove(self.path(JOBS, str(job_id)))
        if self._spare:
            self._spare.forget_job(job_id)

    def watched(self, job: JobRecord) -> "Optional[Watched]":
        """Return what the periodic hook remembers of this run of the job."""
        if not self.has(f"{WATCH}/{job.id}"):
            return None
        from slurm_gpuhealth.model.watch import Watched

        watched = documents.load(self.path(WATCH, str(job.id)), Watched)
        return watched if watched and watched.started_at == job.started_at else None

    def save_watched(self, job_id: int, watched: "Watched") -> bool:
        return self._save(os.path.join(self.folder(WATCH), str(job_id)), watched)

    def forget_watched_but(self, job_ids: Sequence[int]) -> None:
        for name in set(list_directory(self.path(WATCH))).difference(map(str, job_ids)):
            documents.remove(os.path.join(self.folder(WATCH), name))

    def pending_requeues(self) -> list[str]:
        return [name for name in list_directory(self.path(REQUEUES)) if name.isdecimal()]

    def cursor(self) -> Optional[list[Any]]:
        spare = self._spare and self._spare.cursor()
        if spare:
            return spare
        try:
            with open(open_own(self.path(KERNEL_CURSOR), os.O_RDONLY), "rb") as file:
                document = json.loads(file.read())
            return list(document["at"]) if document["version"] == documents.VERSION else None
        except (OSError, ValueError, TypeError, KeyError):
            return None

    def save_cursor(self, cursor: Sequence[Any]) -> None:
        """Write in place and at one size, which a full disk allows; else under paths.runtime."""
        text = json.dumps({"version": documents.VERSION, "at": cursor}).ljust(_CURSOR_BYTES)
        try:
            with open(open_own(self._file(KERNEL_CURSOR), os.O_WRONLY | os.O_CREAT), "wb") as file:
                file.write(text.encode())
        except OSError as error:
            log.error(f"cannot store the kernel log's cursor in {self.directory}: {error.strerror}")
            if self._spare:
                self._spare.save_cursor(cursor)
        else:
            if self._spare:
                documents.remove(self._spare.path(KERNEL_CURSOR))

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path(name))

    def set_flag(self, name: str) -> bool:
        try:
            with open(open_own(self._file(name), os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
                os.utime(file.fileno())
        except OSError:
            return False
        return True

    def flag_time(self, name: str) -> float:
        try:
            return os.lstat(self.path(name)).st_mtime
        except OSError:
            return 0

    def clear_flag(self, name: str) -> None:
        documents.remove(self.path(name))

    def _file(self, name: str) -> str:
        return os.path.join(self.folder(), name)

    def _save(self, path: str, value: Any, durable: bool = False) -> bool:
        try:
            documents.save(path, value, durable)
        except OSError as error:
            log.error(f"cannot write {path}: {error.strerror}")
            return False
        return True
