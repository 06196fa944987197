"""Read thermal zones, load, free memory and free scratch space, and leave out broken sensors."""

import os
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.thermal.model import (
    GpuReading,
    HostResources,
    Sensor,
    ThermalReading,
    bad_reading_reason,
)
from slurm_gpuhealth.util.files import list_directory, read_first_number, read_number, read_small

_PREFIX = "thermal_zone"
_LOWEST_TRIP_C, _HIGHEST_TRIP_C = 60, 150


class Zone(NamedTuple):
    name: str
    file: str
    critical_c: Optional[float]


def read_sensors(
    zones: Iterable[Zone], gpus: Sequence[GpuReading], ignored: Collection[str]
) -> ThermalReading:
    """Read the zones, and return them with the GPUs as one list of valid sensors."""
    sensors, left_out = [], {}

    def validated(name: str, celsius: Optional[float]) -> Optional[float]:
        if name in ignored or name.rpartition(":")[0] in ignored:
            return None
        reason = bad_reading_reason(celsius)
        if reason:
            left_out[name] = reason
        return None if reason else celsius

    cleaned = []
    for gpu in gpus:
        heat = gpu.heat
        celsius = validated(heat.label, heat.celsius)
        if celsius is None:
            gpu = gpu._replace(heat=heat._replace(celsius=None))
        else:
            sensors.append(Sensor(heat.label, celsius, gpu.slowdown_c, gpu.shutdown_c, heat.index))
        cleaned.append(gpu)
    for zone in zones:
        celsius = validated(zone.name, _celsius(zone.file))
        if celsius is not None:
            sensors.append(Sensor(zone.name, celsius, shutdown_c=zone.critical_c))
    return ThermalReading(tuple(cleaned), tuple(sensors), left_out)


def find_zones(sysfs: str) -> list[Zone]:
    root = f"{sysfs}/class/thermal"
    zones = []
    for entry in list_directory(root):
        if entry.startswith(_PREFIX):
            kind = read_small(f"{root}/{entry}/type", 64) or "zone"
            name = f"{kind}:{entry[len(_PREFIX) :]}"
            zones.append(Zone(name, f"{root}/{entry}/temp", _critical_c(f"{root}/{entry}")))
    return zones


def read_resources(proc: str) -> HostResources:
    lines = (line.split() for line in (read_small(f"{proc}/meminfo") or "").splitlines()[:8])
    mib = {words[0]: int(words[1]) >> 10 for words in lines if words[1:] and words[1].isdecimal()}
    return HostResources(
        read_first_number(f"{proc}/loadavg"), mib.get("MemAvailable:"), mib.get("MemTotal:")
    )


def read_uptime(proc: str) -> Optional[float]:
    return read_first_number(f"{proc}/uptime")


def read_scratch(folders: Iterable[str]) -> dict[str, float]:
    """Return each folder's free percentage for users, of blocks or inodes, whichever is lower."""
    free = {}
    for folder in folders:
        try:
            disk = os.statvfs(folder)
        except OSError:
            continue
        usable = disk.f_blocks - disk.f_bfree + disk.f_bavail
        pairs = ((disk.f_bavail, usable), (disk.f_favail, disk.f_files))
        shares = [100 * left / total for left, total in pairs if total]
        if shares:
            free[folder] = min(shares)
    return free


def _celsius(file: str) -> Optional[float]:
    thousandths = read_number(file)
    return None if thousandths is None or abs(thousandths) >> 64 else thousandths / 1000


def _critical_c(folder: str) -> Optional[float]:
    trips = (
        _celsius(f"{folder}/{name[:-4]}temp")
        for name in list_directory(folder)
        if name.endswith("_type") and read_small(f"{folder}/{name}") == "critical"
    )
    sane = (trip for trip in trips if trip and _LOWEST_TRIP_C <= trip <= _HIGHEST_TRIP_C)
    return min(sane, default=None)
