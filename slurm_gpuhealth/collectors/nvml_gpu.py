"""Everything that NVML says of one GPU: state, memory, NVLinks and fabric."""

from collections.abc import Mapping
from ctypes import byref
from typing import Any, Optional

import pynvml

from slurm_gpuhealth.collectors.nvml_calls import (
    NOT_FOUND,
    UNSUPPORTED,
    Device,
    Field,
    GpuLost,
    error_text,
    text,
)
from slurm_gpuhealth.model.snapshot import (
    Fabric,
    Gpu,
    Link,
    Memory,
    Pcie,
    Process,
    Thermal,
    pci_address,
)

_LINK_COUNT, _SWITCH_LINK_COUNT, _LINK_STATE = 91, 147, 165
_ERROR_TOTALS = (38, 45, 52, 59)  # CRC, replay and recovery over all links, before Hopper
_LINK_ERRORS = ((161, 162, 163), (215, 219))  # for each link: NVLink 4, and NVLink 5
_LINK_RECOVERIES = (162, 215)  # of those
_LINK_FIELDS = (_LINK_COUNT, _SWITCH_LINK_COUNT, *_ERROR_TOTALS)

_REMOTE_KINDS = {1: "cpu", 2: "switch"}
_FABRIC_STATES = {1: "not started", 2: "in progress", 3: "completed"}
_FABRIC_HEALTH = {1: "healthy", 2: "unhealthy", 3: "limited"}
_MASK_TRUE = 1


_ECC_MODE = 1
_ECC_TOTALS = {3: (0, 0), 4: (1, 0), 5: (0, 1), 6: (1, 1)}  # field: (uncorrectable, aggregate)
_RETIRED_SINGLE, _RETIRED_DOUBLE, _RETIRED_PENDING = 29, 30, 31
_REMAPPED = (142, 143, 144, 145)  # correctable, uncorrectable, pending, failed
_MEMORY_FIELDS = (
    _ECC_MODE,
    *_ECC_TOTALS,
    _RETIRED_SINGLE,
    _RETIRED_DOUBLE,
    _RETIRED_PENDING,
    *_REMAPPED,
)


_MEMORY_TEMPERATURE, _PCIE_REPLAYS = 82, 94
_POWER, _DEFAULT_POWER_LIMIT, _POWER_LIMIT = 186, 189, 190
_SLOWDOWN_MARGIN = 194
_RESET_STATUS, _DRAIN_AND_RESET_STATUS, _RECOVERY_ACTION = 226, 227, 230
_THROTTLED_NANOSECONDS = (269, 270, 271)  # software thermal, hardware thermal, power brake
_THERMAL_VIOLATION_NANOSECONDS = 75  # what drivers before 575 have instead
_FIELDS = (
    *(_MEMORY_TEMPERATURE, _PCIE_REPLAYS, _POWER, _DEFAULT_POWER_LIMIT, _POWER_LIMIT),
    *(_SLOWDOWN_MARGIN, _RESET_STATUS, _DRAIN_AND_RESET_STATUS, _RECOVERY_ACTION),
    *(*_THROTTLED_NANOSECONDS, _THERMAL_VIOLATION_NANOSECONDS, *_MEMORY_FIELDS, *_LINK_FIELDS),
)

_RECOVERY_ACTIONS = dict(
    enumerate(
        ("none", "reset", "reboot", "drain-p2p", "drain-and-reset", "recover-imex", "bus-reset")
    )
) | {7: "reboot"}
_VIRTUALISATION = dict(enumerate(("none", "passthrough", "vgpu", "host", "host")))
_SLOWDOWNS = {
    0x04: "sw-power-cap",
    0x08: "hw-slowdown",
    0x20: "sw-thermal",
    0x40: "hw-thermal",
    0x80: "power-brake",
}
_SM_CLOCK = 1
_SLOWDOWN_THRESHOLD, _MEMORY_THRESHOLD = 1, 2
_UNKNOWN_PERFORMANCE_STATE = 32


def read_gpu(index: int, device: Device, with_link_errors: bool) -> Gpu:
    gpu = Gpu(index)
    try:
        pci = device.get("PciInfo")
        gpu = gpu._replace(bus_id=pci and pci_address(text(pci.busId) or ""))
        gpu = gpu._replace(
            name=text(device.get("Name")),
            uuid=text(device.get("UUID")),
            minor=device.get("MinorNumber"),
        )
        if {"PciInfo", "UUID"} <= device.failures.keys():  # it cannot even say who it is
            raise GpuLost(device.failures["UUID"])
        return _read_state(gpu, device, with_link_errors)
    except GpuLost as error:
        return gpu._replace(lost=str(error))


def read_links(device: Device, fields: Mapping[Field, int]) -> Optional[tuple[Link, ...]]:
    count = fields.get(_LINK_COUNT)
    if count == 0:
        return ()
    numbers = range(min(count or pynvml.NVML_NVLINK_MAX_LINKS, 256))
    # Only the field tells a sleeping link from a dead one.
    batch = device.fields([(_LINK_STATE, number) for number in numbers])
    states = {}
    for number in numbers:
        state = batch.get((_LINK_STATE, number))
        if state is None:
            state = device.get("NvLinkState", number)
            if state is None and device.status not in UNSUPPORTED:
                return None  # a link that we failed to read must not count as missing
            if state is None and count is None:
                break
        if state is not None:
            states[number] = state != 0
    all_on_switches = fields.get(_SWITCH_LINK_COUNT, 0) >= sum(states.values())
    links = tuple(
        Link(number, up, None if not up else "switch" if all_on_switches else _peer(device, number))
        for number, up in states.items()
    )
    return links or None


def read_link_errors(
    device: Device, fields: Mapping[Field, int], links: tuple[Link, ...]
) -> tuple[tuple[Link, ...], dict[str, Optional[int]]]:
    """Return the links with their recoveries, and the totals over all of them."""
    totals = [fields[field] for field in _ERROR_TOTALS if field in fields]
    for counters, recovery in zip(_LINK_ERRORS, _LINK_RECOVERIES):
        wanted = [(counter, link.number) for link in links for counter in counters]
        counts = device.fields(wanted) if wanted else {}
        if counts:
            totals = totals or list(counts.values())
            links = tuple(
                link._replace(recoveries=counts.get((recovery, link.number))) for link in links
            )
            break
    recoveries = [link.recoveries for link in links if link.recoveries is not None]
    return links, {
        "link_errors": sum(totals) if totals else None,
        # A total without one link would seem to fall, and then to grow.
        "link_recoveries": sum(recoveries) if links and len(recoveries) == len(links) else None,
    }


def read_fabric(device: Device) -> Optional[Fabric]:
    info = _fabric_info(device)
    state = info and _FABRIC_STATES.get(info.state & 0xFF)  # a byte in C, an int in pynvml
    if not state:
        return None
    if state != "completed":
        return Fabric(state)
    error = error_text(info.status) if info.status else None  # "Not Supported" is a degraded GPU
    return Fabric(state, error, _fabric_health(info))


def read_memory(device: Device, fields: Mapping[Field, int]) -> Memory:
    """Read memory size and errors. What the batch of fields lacks is queried singly."""
    usage = device.get("MemoryInfo", pynvml.nvmlMemory_v2) or device.get("MemoryInfo")
    bar1 = device.get("BAR1MemoryInfo")
    ecc = fields[_ECC_MODE] if _ECC_MODE in fields else (device.get("EccMode") or [None])[0]
    totals = [
        fields[field] if field in fields else device.get("TotalEccErrors", *arguments)
        for field, arguments in _ECC_TOTALS.items()
    ]
    remapped = [fields.get(field) for field in _REMAPPED]
    if None in remapped:
        remapped = device.get("RemappedRows") or remapped
    retired, retirement_pending = _retired_pages(device, fields, has_rows=remapped[2] is not None)
    repairs = device.get("RepairStatus")
    return Memory(
        total_mib=usage and usage.total >> 20,
        used_mib=usage and usage.used >> 20,
        bar1_mib=bar1 and bar1.bar1Total >> 20,
        ecc_enabled=flag(ecc),
        volatile_correctable=totals[0],
        volatile_uncorrectable=totals[1],
        aggregate_correctable=totals[2],
        aggregate_uncorrectable=totals[3],
        remapped_correctable=remapped[0],
        remapped_uncorrectable=remapped[1],
        remap_pending=flag(remapped[2]),
        remap_failed=flag(remapped[3]),
        retired_pages=retired,
        retirement_pending=retirement_pending,
        sram_threshold_exceeded=_sram_threshold_exceeded(device),
        repair_pending=repairs and any(repairs),
        unrepairable=flag(device.get("UnrepairableMemoryFlag_v1")),
    )


def flag(value: Optional[int]) -> Optional[bool]:
    return None if value is None else bool(value)


def read_slowdowns(device: Device) -> Optional[tuple[str, ...]]:
    reasons = device.get("CurrentClocksEventReasons")
    if reasons is None:
        reasons = device.get("CurrentClocksThrottleReasons")  # its name before driver 535
    if reasons is None:
        return None
    return tuple(name for bit, name in _SLOWDOWNS.items() if reasons & bit)


def read_performance_state(device: Device) -> Optional[int]:
    state: Optional[int] = device.get("PerformanceState")
    return None if state == _UNKNOWN_PERFORMANCE_STATE else state


def _peer(device: Device, link: int) -> Optional[str]:
    kind = _REMOTE_KINDS.get(device.get("NvLinkRemoteDeviceType", link))
    if kind:
        return kind
    remote = device.get("NvLinkRemotePciInfo", link)
    return remote and pci_address(text(remote.busId) or "")


def _fabric_info(device: Device) -> Any:
    """Query the fabric with the newest struct version that the driver accepts."""
    for version in ("v3", "v2"):
        struct = getattr(pynvml, f"c_nvmlGpuFabricInfo_{version}_t", None)
        if struct:
            info = struct()
            info.version = getattr(pynvml, f"nvmlGpuFabricInfo_{version}")
            if device.get("GpuFabricInfoV", byref(info)) is not None:
                return info
    info = pynvml.c_nvmlGpuFabricInfo_t()
    return None if device.get("GpuFabricInfo", byref(info)) is None else info


def _fabric_health(info: Any) -> Optional[str]:
    summary = _FABRIC_HEALTH.get(getattr(info, "healthSummary", 0))
    mask = getattr(info, "healthMask", 0)
    if summary or not mask:
        return summary
    degraded_bandwidth, route_unhealthy = mask & 3, mask >> 4 & 3
    if route_unhealthy == _MASK_TRUE:
        return "unhealthy"
    return "limited" if degraded_bandwidth == _MASK_TRUE else "healthy"


def _retired_pages(
    device: Device, fields: Mapping[Field, int], has_rows: bool
) -> tuple[Optional[int], Optional[bool]]:
    pending = fields.get(_RETIRED_PENDING)
    if pending is None:
        pending = device.get("RetiredPagesPendingStatus")
    if _RETIRED_SINGLE in fields and _RETIRED_DOUBLE in fields:
        return fields[_RETIRED_SINGLE] + fields[_RETIRED_DOUBLE], flag(pending)
    if pending is None or has_rows:
        return None, flag(pending)
    pages = [device.get("RetiredPages", cause) for cause in (0, 1)]
    return None if None in pages else sum(map(len, pages)), flag(pending)


def _sram_threshold_exceeded(device: Device) -> Optional[bool]:
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    status.version = pynvml.nvmlEccSramErrorStatus_v1
    if device.get("SramEccErrorStatus", byref(status)) is None:
        return None
    return bool(status.bThresholdExceeded)


def _read_state(gpu: Gpu, device: Device, with_link_errors: bool) -> Gpu:
    fields = device.fields(_FIELDS)
    gpu_links = read_links(device, fields)
    mig_mode = device.get("MigMode")
    utilisation = device.get("UtilizationRates")
    c2c = device.get("C2cModeInfoV")
    counters = _counters(device, fields)
    if with_link_errors:
        counted, totals = read_link_errors(device, fields, gpu_links or ())
        gpu_links = gpu_links and counted
        counters.update(totals)
    gpu = gpu._replace(
        serial=text(device.get("Serial")),
        vbios=text(device.get("VbiosVersion")),
        performance_state=read_performance_state(device),
        pcie=Pcie(
            gen=device.get("CurrPcieLinkGeneration") or None,
            max_gen=device.get("MaxPcieLinkGeneration") or None,
            device_max_gen=device.get("GpuMaxPcieLinkGeneration") or None,
            width=device.get("CurrPcieLinkWidth") or None,
            max_width=device.get("MaxPcieLinkWidth") or None,
        ),
        utilisation=utilisation and utilisation.gpu,
        persistence=flag(device.get("PersistenceMode")),
        c2c=c2c and bool(c2c.isC2cEnabled),
        virtualisation=_VIRTUALISATION.get(device.get("VirtualizationMode")),
        mig_enabled=mig_mode and bool(mig_mode[0]),
        mig_instances=_count_mig_instances(device) if mig_mode and mig_mode[0] else None,
        slowdowns=read_slowdowns(device),
        links=gpu_links,
        fabric=read_fabric(device),
        memory=read_memory(device, fields),
        thermal=_read_thermal(device, fields),
        processes=read_processes(device),
        counters={name: value for name, value in counters.items() if value is not None},
    )
    return gpu._replace(
        inforom_corrupt=device.inforom_corrupt,
        recovery_action=_recovery_action(device, fields),
        failed_queries=tuple(f"{name}: {error}" for name, error in device.failures.items()),
    )


def read_recovery_action(device: Device) -> Optional[str]:
    return _recovery_action(device, device.fields([_RECOVERY_ACTION]))


def _recovery_action(device: Device, fields: Mapping[Field, int]) -> Optional[str]:
    action = _RECOVERY_ACTIONS.get(fields.get(_RECOVERY_ACTION, -1))
    if device.reset_required and action in (None, "none"):
        return "reset"
    if _RECOVERY_ACTION in fields or _RESET_STATUS not in fields:
        return action
    if fields[_RESET_STATUS]:
        return "reset"
    return "drain-and-reset" if fields.get(_DRAIN_AND_RESET_STATUS) else "none"


def _counters(device: Device, fields: Mapping[Field, int]) -> dict[str, Optional[int]]:
    throttled = [fields[field] for field in _THROTTLED_NANOSECONDS if field in fields]
    nanoseconds = max(throttled) if throttled else fields.get(_THERMAL_VIOLATION_NANOSECONDS)
    return {
        "pcie_replays": _field_or_call(device, fields, _PCIE_REPLAYS, "PcieReplayCounter"),
        "throttled_seconds": nanoseconds and nanoseconds // 10**9,
    }


def read_temperature(device: Device) -> Optional[int]:
    celsius: Optional[int] = device.get("Temperature", 0)
    return device.get("TemperatureV", 0) if celsius is None else celsius


def read_power(device: Device, fields: Mapping[Field, int]) -> Optional[float]:
    """Return the power draw in watts, from fields already read or else by a call of its own."""
    return _watts(device, fields, _POWER, "PowerUsage")


def read_clock(device: Device) -> Optional[int]:
    mhz: Optional[int] = device.get("ClockInfo", _SM_CLOCK)
    return mhz


def read_max_clock(device: Device) -> Optional[int]:
    mhz: Optional[int] = device.get("MaxClockInfo", _SM_CLOCK)
    return mhz


def plausible_limit(celsius: Optional[int]) -> Optional[int]:
    return celsius if celsius and 50 <= celsius <= 150 else None


def _watts(device: Device, fields: Mapping[Field, int], field: int, call: str) -> Optional[float]:
    milliwatts = _field_or_call(device, fields, field, call)
    return None if milliwatts is None else milliwatts / 1000


def _read_thermal(device: Device, fields: Mapping[Field, int]) -> Thermal:
    def threshold(kind: int) -> Optional[int]:
        # From Ada on, limits are margins, and what this call returns is not to be trusted.
        celsius = None if _SLOWDOWN_MARGIN in fields else device.get("TemperatureThreshold", kind)
        return plausible_limit(celsius)

    return Thermal(
        gpu_c=read_temperature(device),
        slowdown_c=threshold(_SLOWDOWN_THRESHOLD),
        margin_c=device.get("MarginTemperature"),
        memory_c=fields.get(_MEMORY_TEMPERATURE) or None,  # 0 where there is no sensor
        memory_max_c=threshold(_MEMORY_THRESHOLD),
        power_w=read_power(device, fields),
        power_limit_w=_watts(device, fields, _POWER_LIMIT, "PowerManagementLimit"),
        default_power_limit_w=_watts(
            device, fields, _DEFAULT_POWER_LIMIT, "PowerManagementDefaultLimit"
        ),
        clock_mhz=read_clock(device),
        max_clock_mhz=read_max_clock(device),
    )


def _field_or_call(
    device: Device, fields: Mapping[Field, int], field: int, call: str
) -> Optional[int]:
    return fields[field] if field in fields else device.get(call)


def _count_mig_instances(device: Device) -> Optional[int]:
    places = device.get("MaxMigDeviceCount")
    count = 0
    for place in range(places or 0):
        if device.get("MigDeviceHandleByIndex", place) is not None:
            count += 1
        elif device.status != NOT_FOUND:
            return None
    return None if places is None else count


def read_processes(device: Device) -> Optional[tuple[Process, ...]]:
    running = device.get("ComputeRunningProcesses_v3")
    if running is None:
        running = device.get("ComputeRunningProcesses_v2")
    if running is None:
        return None
    return tuple(
        Process(process.pid, process.usedGpuMemory and process.usedGpuMemory >> 20)
        for process in running
    )
