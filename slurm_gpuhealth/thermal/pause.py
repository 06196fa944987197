"""Pause, continue and stop GPU work."""

import os
import signal
from typing import Optional

from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.thermal import controls
from slurm_gpuhealth.thermal.background import EventBatch
from slurm_gpuhealth.thermal.gpu_work import ProcessTable, Work, find_work, heaviest, read_tasks
from slurm_gpuhealth.thermal.model import PAUSE, STOP, Pid, ProcessGroup, ThermalReading
from slurm_gpuhealth.thermal.undo import UndoLog, pause_end_event

_GRACE_SECONDS = 5  # from SIGTERM to SIGKILL; the work heats the node again meanwhile


class Pauses:
    """The jobs that are paused for heat. Observe mode tracks them too, and sends no signal."""

    def __init__(self, context: Context, undo_log: UndoLog, batch: EventBatch) -> None:
        self._context, self._undo_log, self._batch = context, undo_log, batch
        self._observing = context.config.observe_mode
        self._paused: dict[str, ProcessGroup] = {}  # the first is the one that was heaviest
        self._ending: dict[Pid, float] = {}

    def apply(
        self, stage: int, reading: ThermalReading, hot_gpu: Optional[int], now: float
    ) -> None:
        self._kill_overdue(now)
        if stage < PAUSE and not self._paused:
            return
        for name, job in list(self._paused.items()):
            if not any(map(controls.is_alive, job.pids)):
                self._end_pause(name, "job-continue", "has ended", now)
        work = self._find_work(reading) if stage >= PAUSE else []
        wanted = list(self._paused)[: None if stage > PAUSE else int(stage == PAUSE)]
        if stage >= PAUSE and not wanted and (first := heaviest(work, hot_gpu)):
            wanted = [first.job.name]
        if stage > PAUSE:
            wanted += [group.job.name for group in work if group.job.name not in wanted]
        for name in [name for name in self._paused if name not in wanted]:
            self._signal(self._paused[name], signal.SIGCONT)
            self._end_pause(name, "job-continue", "continues", now)
        by_name = {group.job.name: group for group in work}
        for name in filter(by_name.__contains__, wanted):
            self._pause(by_name[name], now)
        if stage == STOP:
            self._stop(now)

    def _find_work(self, reading: ThermalReading) -> list[Work]:
        config = self._context.config
        users, listed_at, complete = reading.users
        tasks = read_tasks(config.paths.proc, {user.pid for user in users}, config.paths.state)
        ticks = listed_at * os.sysconf("SC_CLK_TCK")
        return find_work(
            ProcessTable(tasks, users, ticks, complete, os.getpid(), config.guard.spare)
        )

    def _pause(self, work: Work, now: float) -> None:
        """Pause a job's running processes. One that someone else stopped gets no SIGCONT later."""
        job = work.job
        running = [
            pid for pid in job.pids if pid.number in work.running and pid not in self._ending
        ]
        if not running:
            return
        known = self._paused.get(job.name)
        pids = tuple(dict.fromkeys((*(known.pids if known else ()), *running)))
        self._paused[job.name] = (known or job._replace(paused_at=now))._replace(pids=pids)
        self._store()
        self._signal(job._replace(pids=tuple(running)), signal.SIGSTOP)
        if not known:
            message = f"{self._named(job).name} is paused for heat"
            self._batch.add(
                self._context.event("action", "job-pause", message, job=job.id, uid=job.uid)
            )

    def _stop(self, now: float) -> None:
        for name, job in list(self._paused.items()):
            self._signal(job, signal.SIGTERM)
            self._signal(job, signal.SIGCONT)
            self._ending.update(dict.fromkeys(job.pids, now + _GRACE_SECONDS))
            self._end_pause(name, "job-stop", "is stopped for heat", now)

    def _kill_overdue(self, now: float) -> None:
        overdue = tuple(pid for pid, deadline in self._ending.items() if now >= deadline)
        self._signal(ProcessGroup("", overdue), signal.SIGKILL)
        for pid in overdue:
            del self._ending[pid]

    def _end_pause(self, name: str, event: str, what: str, now: float) -> None:
        job = self._named(self._paused.pop(name))
        self._batch.add(pause_end_event(self._context, event, job, what, now))
        self._store()

    def _named(self, job: ProcessGroup) -> ProcessGroup:
        return job._replace(name=f"observe mode, as if: {job.name}") if self._observing else job

    def _signal(self, job: ProcessGroup, number: int) -> None:
        if not self._observing:
            controls.send(job.pids, number)

    def _store(self) -> None:
        if not self._observing:
            self._undo_log.update(self._undo_log.record._replace(jobs=tuple(self._paused.values())))
