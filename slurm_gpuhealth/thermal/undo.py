"""Undo a guard's limits and pauses: for the guard itself, its watchdog or any later process."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Optional

from slurm_gpuhealth.collectors.sysfs import read_boot_id
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.node.busy import guard_must_wait
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.state import documents
from slurm_gpuhealth.state.files import GUARD_UNDO
from slurm_gpuhealth.thermal import controls, files
from slurm_gpuhealth.thermal.controls import set_clocks
from slurm_gpuhealth.thermal.model import AppliedLimits, ProcessGroup
from slurm_gpuhealth.util import log

_LOCK_SECONDS = 10  # longer than any undoing takes
_CLOCK_SECONDS = 7


@contextmanager
def guard_lock(context: Context) -> Iterator[bool]:
    """Take the guard's lock, and yield whether no other guard runs."""
    lock = context.state.lock("guard", _LOCK_SECONDS)
    with lock as held:
        if isinstance(lock.error, PermissionError):
            raise GpuHealthError(f"{context.state.directory}: not writable; run this as root")
        if lock.error:  # a full or read-only disk is no reason to let the node overheat
            log.error(f"guard: lock unavailable, continuing: {lock.error}")
        yield held or bool(lock.error)


def load_applied_limits(context: Context, record: Optional[AppliedLimits] = None) -> AppliedLimits:
    """Return the limits applied in this boot. A reboot has undone older ones."""
    boot_id = read_boot_id(context.config.paths.proc) or ""
    record = record or documents.load(context.state.path(GUARD_UNDO), AppliedLimits)
    return record if record and record.boot_id == boot_id else AppliedLimits(boot_id)


def release(context: Context, record: AppliedLimits) -> list[Event]:
    """Continue paused work and restore the CPU limits. Leave the GPU clocks, which are slow."""
    for job in record.jobs:
        controls.send(job.pids, signal.SIGCONT)
    controls.write_limits(record.cpu_limits)
    now = time.monotonic()
    what = "continues, as the guard has ended,"
    return [pause_end_event(context, "job-continue", job, what, now) for job in record.jobs]


def undo(context: Context, record: AppliedLimits) -> bool:
    """Undo a record, under the guard's lock. What fails stays stored; return whether none did."""
    state = context.state
    events = release(context, record)
    rest = AppliedLimits(record.boot_id, gpus=record.gpus)
    files.save(state, GUARD_UNDO, None if rest.empty else rest)
    if rest.gpus and not guard_must_wait(context):
        cap = files.active_cap(state, record.boot_id)
        outcome = set_clocks(dict.fromkeys(rest.gpus, cap), _CLOCK_SECONDS)
        if outcome.failure:
            log.error(f"guard: cannot restore the GPU clocks: {outcome.failure}")
        else:
            message = "the GPU clocks are restored, as the guard has ended"
            events.append(context.event("action", "thermal-normal", message))
        if outcome.final:
            state.clear_flag(GUARD_UNDO)
    for event in events:
        log.info(f"guard: {event.message}")
        context.record_and_notify(event)
    return not state.has(GUARD_UNDO)


def undo_if_unguarded(context: Context, record: Optional[AppliedLimits] = None) -> Optional[bool]:
    """Return whether all is undone, or None if a guard runs, which has then undone it.

    record: one that the dead guard could not store.
    """
    with guard_lock(context) as alone:
        if not alone:
            return None
        done = undo(context, load_applied_limits(context, record))
    context.flush()
    return done


def pause_end_event(context: Context, name: str, job: ProcessGroup, what: str, now: float) -> Event:
    seconds = round(max(now - job.paused_at, 0), 1)
    return context.event(
        "action",
        name,
        f"{job.name} {what} after a pause of {seconds:g} s",
        job=job.id,
        uid=job.uid,
        detail={"paused_seconds": seconds, "pids": [pid.number for pid in job.pids[:64]]},
    )


class UndoLog:
    """The applied limits. Each is stored before it is applied, and removed once undone."""

    def __init__(self, record: AppliedLimits, save: Callable[[AppliedLimits], None]) -> None:
        self.record, self._save = record, save
        save(record)

    def update(self, record: AppliedLimits) -> None:
        if record != self.record:
            self.record = record
            self._save(record)
