"""Read the node for each cycle of the guard. Whatever the driver does, no call waits long."""

import os
import time
from typing import Optional

from slurm_gpuhealth.node.busy import guard_must_wait
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.thermal.model import GpuReading, GpuUsers, ThermalReading
from slurm_gpuhealth.thermal.sensors import (
    Zone,
    find_zones,
    read_resources,
    read_scratch,
    read_sensors,
)
from slurm_gpuhealth.util.child import Child, ChildError, ChildTimeout, Send, call

_STALE_SECONDS = 3  # beyond the interval
_FIRST_RETRY, _LAST_RETRY = 2, 120  # in intervals
_RESCAN_CYCLES = 15  # between scans for new zones and free scratch space
_SCRATCH_SECONDS = 0.3
_LATE = 1.1  # intervals, after which a cycle goes ahead without the GPUs
_FIRST_SECONDS = 0.5  # the black box begins in the first second, whatever the driver does


class SensorReader:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._interval = context.config.guard.interval_seconds
        limits = context.config.limits
        self.feed = GpuFeed(self._interval, limits.probe_seconds, limits.nvml_init_seconds)
        self._zones: dict[str, Zone] = {}
        self._scratch: dict[str, float] = {}
        self._cycle = 0

    def next_reading(self) -> ThermalReading:
        config, feed = self._context.config, self.feed
        if self._cycle % _RESCAN_CYCLES == 0:
            self._rescan()
        timeout = self._interval * _LATE if self._cycle else _FIRST_SECONDS
        self._cycle += 1
        resetting = guard_must_wait(self._context)
        if resetting:
            feed.close()
            time.sleep(self._interval)
            fresh = False
        else:
            fresh = feed.wait(timeout)
        ignored = config.guard.ignore_sensors
        reading = read_sensors(self._zones.values(), feed.gpus, ignored)
        left_out = dict(reading.left_out)
        if not fresh:  # then no one GPU's sensor is to blame
            for gpu in feed.gpus:
                left_out.pop(gpu.heat.label, None)
        if feed.error and "NVML" not in ignored:
            left_out["NVML"] = feed.error
        resources = read_resources(config.paths.proc)._replace(scratch_free_percent=self._scratch)
        return reading._replace(
            left_out=left_out, resources=resources, users=feed.users, resetting=resetting
        )

    def _rescan(self) -> None:
        """Find new zones, and read the scratch space. A vanished zone stays, and is reported."""
        config = self._context.config
        self._zones.update((zone.file, zone) for zone in find_zones(config.paths.sysfs))
        try:
            self._scratch = call(lambda: read_scratch(config.guard.scratch), _SCRATCH_SECONDS)
        except (ChildError, OSError):
            pass  # a file system that hangs keeps its last figures


class GpuFeed:
    """The GPUs' readings, from a child that is restarted when it fails or hangs."""

    def __init__(self, interval: float, timeout: float, init_timeout: float = 0) -> None:
        self.gpus: tuple[GpuReading, ...] = ()  # with no values while the driver gives none
        self.users = GpuUsers()
        self.error: Optional[str] = None
        self.failed = False  # since the last reading, NVML gave an error; a hang is not one
        self._interval, self._timeout = interval, timeout
        self._init_timeout = init_timeout or timeout
        self._allowed = self._init_timeout  # for the child's next reading
        self._child: Optional[Child] = None
        self._unreaped: Optional[int] = None
        self._received_at = self._retry_at = 0.0
        self._retry = _FIRST_RETRY

    def wait(self, seconds: float) -> bool:
        """Wait up to the seconds for the next reading, and return whether one came."""
        deadline = time.monotonic() + seconds
        fresh = False
        try:
            if self._child is None and time.monotonic() >= self._retry_at and self._is_reaped():
                self._received_at, self._allowed = time.monotonic(), self._init_timeout
                self._child = Child(self._serve)
            while self._child:
                left = 0 if fresh else deadline - time.monotonic()
                self.gpus, users = self._child.receive(left)
                if users is not None:
                    self.users, self.error, fresh = users, None, True
                    self.failed, self._allowed = False, self._timeout
                    self._received_at, self._retry = time.monotonic(), _FIRST_RETRY
        except ChildTimeout:
            silence = time.monotonic() - self._received_at - self._interval
            if silence > self._allowed:
                self._fail("gives no answer")
            elif silence > _STALE_SECONDS:
                self._clear_readings("gives no answer")
        except Exception as error:  # NVML's own, a crash, or no fork
            self.failed = True
            self._fail(f"fails: {error}")
        if not fresh:
            time.sleep(max(deadline - time.monotonic(), 0))
        return fresh

    def close(self) -> None:
        """Close NVML until the next wait()."""
        if self._child:
            self._child.close()
            self._unreaped, self._child = self._child.pid, None
        self._clear_readings(None)

    def _serve(self, send: Send) -> None:
        # Only a child may load pynvml.
        from slurm_gpuhealth.thermal.nvml_child import feed

        feed(send, self._interval)

    def _fail(self, why: str) -> None:
        self.close()
        self.error = why
        self._retry_at = time.monotonic() + self._retry * self._interval
        self._retry = min(2 * self._retry, _LAST_RETRY)

    def _clear_readings(self, why: Optional[str]) -> None:
        self.error = why
        self.gpus = tuple(gpu._replace(heat=gpu.heat.blank()) for gpu in self.gpus)
        self.users = self.users._replace(complete=False)

    def _is_reaped(self) -> bool:
        """Return whether the last child is gone. While one hangs in the driver, start no other."""
        try:
            if self._unreaped and not os.waitpid(self._unreaped, os.WNOHANG)[0]:
                return False
        except ChildProcessError:
            pass
        self._unreaped = None
        return True
