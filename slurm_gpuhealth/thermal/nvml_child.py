"""The child of the guard's NVML feed. It reads only the few values that the guard needs."""

import ctypes
import itertools
import signal
import time
from typing import Optional

import pynvml

from slurm_gpuhealth.collectors.nvml_calls import Device, GpuLost, text
from slurm_gpuhealth.collectors.nvml_gpu import (
    plausible_limit,
    read_clock,
    read_max_clock,
    read_power,
    read_processes,
    read_slowdowns,
    read_temperature,
)
from slurm_gpuhealth.thermal.model import GpuHeat, GpuReading, GpuUser, GpuUsers
from slurm_gpuhealth.util.child import Send

_SHUTDOWN_THRESHOLD, _SLOWDOWN_THRESHOLD = 0, 1
_SHUTDOWN_MARGIN, _SLOWDOWN_MARGIN = 193, 194
_FULL_EVERY = 5  # readings; in between, only what the stages depend on is read
_SET_PARENT_DEATH_SIGNAL = 1


def feed(send: Send, interval: float) -> None:
    """Send (readings, None) once the GPUs are identified, then (readings, users) for ever."""
    # Even inside a call that never returns, it must not outlive the guard.
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
    pynvml.nvmlInit()
    gpus = [_GpuReader(index) for index in range(pynvml.nvmlDeviceGetCount())]
    for gpu in gpus:
        gpu.identify()
    send((tuple(gpu.reading for gpu in gpus), None))
    for cycle in itertools.count():
        began = time.monotonic()
        lists = [gpu.read(cycle % _FULL_EVERY == 0) for gpu in gpus]
        users = GpuUsers(
            tuple(user for listed in lists for user in listed or ()),
            time.clock_gettime(time.CLOCK_BOOTTIME),
            complete=None not in lists,
        )
        send((tuple(gpu.reading for gpu in gpus), users))
        time.sleep(max(began + interval - time.monotonic(), 0))


class _GpuReader:
    def __init__(self, index: int) -> None:
        self.reading = GpuReading(GpuHeat(index))
        self._busy: dict[int, int] = {}
        self._margins: list[Optional[int]] = []
        self._device: Optional[Device] = None

    def identify(self) -> None:
        index = self.reading.heat.index
        try:
            device = Device(pynvml.nvmlDeviceGetHandleByIndex(index), lambda: None)
            heat = GpuHeat(index, text(device.get("Name")), text(device.get("UUID")))
            self.reading = GpuReading(heat, read_max_clock(device))
            self._find_limits(device)
            self._device = device
        except (pynvml.NVMLError, GpuLost):
            pass

    def read(self, full: bool) -> Optional[list[GpuUser]]:
        """Update the reading, and return the GPU's processes if they can be listed."""
        if self._device is None and full:
            self.identify()
        try:
            if self._device:
                self._read_heat(self._device, full)
                return self._read_users(self._device, full)
        except GpuLost:
            self._device = None
            self.reading = GpuReading(self.reading.heat.blank())
        return None

    def _find_limits(self, device: Device) -> None:
        fields = device.fields((_SLOWDOWN_MARGIN, _SHUTDOWN_MARGIN))
        if _SLOWDOWN_MARGIN in fields:  # from Ada on, limits are margins
            self._margins = [fields[_SLOWDOWN_MARGIN], fields.get(_SHUTDOWN_MARGIN)]
        else:
            kinds = (_SLOWDOWN_THRESHOLD, _SHUTDOWN_THRESHOLD)
            self._set_limits(*(device.get("TemperatureThreshold", kind) for kind in kinds))

    def _set_limits(self, *limits: Optional[int]) -> None:
        slowdown, shutdown = map(plausible_limit, limits)
        self.reading = self.reading._replace(slowdown_c=slowdown, shutdown_c=shutdown)

    def _read_heat(self, device: Device, full: bool) -> None:
        celsius = read_temperature(device)
        heat = self.reading.heat._replace(celsius=celsius)
        if full:
            watts, rates = read_power(device, {}), device.get("UtilizationRates")
            heat = heat._replace(
                power_w=watts and round(watts, 1),
                clock_mhz=read_clock(device),
                utilisation=rates and rates.gpu,
                slowdowns=read_slowdowns(device),
            )
        self.reading = self.reading._replace(heat=heat)
        if self._margins:
            # The margin follows the memory too, so the limits move against the core's reading.
            left = device.get("MarginTemperature")
            self._set_limits(
                *(
                    None if celsius is None or left is None or at is None else celsius + left - at
                    for at in self._margins
                )
            )

    def _read_users(self, device: Device, full: bool) -> Optional[list[GpuUser]]:
        running = read_processes(device)
        if running is None:
            return None
        if full and running:
            self._busy = {
                process.pid: process.smUtil for process in device.get("ProcessUtilization", 0) or ()
            }
        index = self.reading.heat.index
        return [
            GpuUser(process.pid, index, process.used_mib or 0, self._busy.get(process.pid, 0))
            for process in running
        ]
