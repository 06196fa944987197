"""Apply a stage to the node: GPU clocks, CPU limits and paused work."""

from typing import Optional

from slurm_gpuhealth.model.clock import MINUTE
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.thermal import controls
from slurm_gpuhealth.thermal.background import EventBatch
from slurm_gpuhealth.thermal.controls import ClockChange, Limits, Outcome
from slurm_gpuhealth.thermal.files import active_cap
from slurm_gpuhealth.thermal.model import NORMAL, PAUSE, ThermalReading
from slurm_gpuhealth.thermal.pause import Pauses
from slurm_gpuhealth.thermal.stages import ThrottleCommand, clock_at
from slurm_gpuhealth.thermal.undo import UndoLog
from slurm_gpuhealth.util import log

_CLOCK_SECONDS = 30  # for a change to take effect, and before a failed one is tried again


class Throttler:
    def __init__(self, context: Context, undo_log: UndoLog, batch: EventBatch) -> None:
        self.clocks = Clocks(context, undo_log)
        self._cpus = Cpus(context, undo_log)
        self._pauses = Pauses(context, undo_log, batch)

    def apply(self, command: ThrottleCommand, reading: ThermalReading, now: float) -> None:
        self._pauses.apply(command.pause, reading, command.hot_gpu, now)
        self._cpus.apply(command.slow, now)
        if reading.resetting:
            self.clocks.close_for_reset()
        else:
            self.clocks.apply(command.slow, reading, now)


class Clocks:
    def __init__(self, context: Context, undo_log: UndoLog) -> None:
        self._context, self._undo_log = context, undo_log
        self._set: Limits = {}
        self._change: Optional[ClockChange] = None
        self._began = self._retry_at = 0.0
        self._cap_lost = False

    def close_for_reset(self) -> None:
        """Close NVML for a GPU reset, which also lifts every limit, the cap included."""
        self.close()
        self._set, self._cap_lost = {}, not self._context.config.observe_mode

    def close(self) -> None:
        if self._change:
            self._change.close()
            self._change = None

    def apply(self, stage: int, reading: ThermalReading, now: float) -> None:
        record = self._undo_log.record
        if self._change:
            self._poll(self._change, now)
        elif (stage or record.gpus or self._cap_lost) and now >= self._retry_at:
            cap = active_cap(self._context.state, record.boot_id)
            wanted: dict[int, Optional[int]] = dict.fromkeys(record.gpus, cap)
            for gpu in reading.gpus:
                limit = clock_at(stage, gpu, cap, self._context.config.guard)
                if limit or (self._cap_lost and cap):
                    wanted[gpu.heat.index] = limit or cap
            self._cap_lost = False
            if wanted and wanted != self._set:
                self._undo_log.update(record._replace(gpus=tuple(wanted)))
                self._change, self._began = ClockChange(wanted), now
            elif not stage:
                self._set = {}
                self._undo_log.update(record._replace(gpus=()))

    def _poll(self, change: ClockChange, now: float) -> None:
        outcome = change.outcome()
        if outcome is None and now - self._began < _CLOCK_SECONDS:
            return
        self.close()
        outcome = outcome or Outcome("NVML gives no answer", final=False)
        if outcome.failure:
            log.error(f"guard: cannot set the GPU clocks: {outcome.failure}")
        self._set = change.limits if outcome.final else {}
        self._retry_at = now if outcome.final else now + _CLOCK_SECONDS


class Cpus:
    def __init__(self, context: Context, undo_log: UndoLog) -> None:
        self._config, self._undo_log = context.config, undo_log
        self._when_cool: dict[str, int] = {}
        self._read_at = -float(MINUTE)
        self._slowed = False

    def apply(self, stage: int, now: float) -> None:
        record, sysfs = self._undo_log.record, self._config.paths.sysfs
        if stage >= PAUSE and not self._slowed:
            # The file shows the kernel's own throttling too, which must not be written back.
            limits = controls.read_limits(sysfs)
            before = {file: max(khz, self._when_cool.get(file, 0)) for file, khz in limits.items()}
            self._undo_log.update(record._replace(cpu_limits=before))
            controls.write_limits(controls.lowered(limits, self._config.guard.cpu_percent))
        elif stage < PAUSE and self._slowed:
            controls.write_limits(record.cpu_limits)
            self._undo_log.update(record._replace(cpu_limits={}))
        elif stage == NORMAL and now - self._read_at >= MINUTE:
            self._when_cool, self._read_at = controls.read_limits(sysfs), now
        self._slowed = stage >= PAUSE
