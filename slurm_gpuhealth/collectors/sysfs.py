"""What sysfs says of a node: GPUs on the PCI bus and their bridges, RDMA ports, the host."""

import os
from collections.abc import Sequence
from typing import Optional

from slurm_gpuhealth.model.snapshot import BusGpu, Host, Pcie, RdmaPort, pci_address
from slurm_gpuhealth.util.files import (
    link_name,
    list_directory,
    read_first_number,
    read_number,
    read_small,
)

_VENDORS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel", 0x1DA3: "habana", 0x1AE0: "google"}
_VGA, _3D, _OTHER_DISPLAY, _ACCELERATOR = 0x0300, 0x0302, 0x0380, 0x1200
_GPU_KINDS = (_VGA, _3D, _OTHER_DISPLAY, _ACCELERATOR)
_GENERATIONS = {"2.5": 1, "5": 2, "8": 3, "16": 4, "32": 5, "64": 6, "128": 7}
_EXTENDED_CAPABILITIES, _ACS_CAPABILITY, _ACS_CONTROL = 0x100, 0x000D, 6
_ACS_REDIRECTS = 0b1100  # of peer requests and of their completions


_COUNTERS = ("link_downed", "symbol_error", "port_rcv_errors", "port_xmit_discards")
_RARE_COUNTERS = ("local_link_integrity_errors", "excessive_buffer_overrun_errors")


_HYPERVISORS = (
    "qemu",
    "kvm",
    "vmware",
    "xen",
    "amazon ec2",
    "google compute",
    "openstack",
    "virtual",
    "cloud hypervisor",
    "alibaba cloud",
    "nutanix ahv",
    "bochs",
)
_CPUS_SAMPLED = 8


def find_bus_gpus(sysfs: str) -> Optional[tuple[BusGpu, ...]]:
    """List the GPUs on the bus. The kernel has this cached, so no device is asked."""
    devices = f"{sysfs}/bus/pci/devices"
    named = (_identify(f"{devices}/{name}", name) for name in list_directory(devices))
    found = tuple(filter(None, named))
    if all(device.display for device in found):  # a sysfs that is shown in part may lack the bus
        found += tuple(amd_cards(sysfs).values())
    return found if found or os.path.isdir(devices) else None


def amd_cards(sysfs: str) -> dict[str, BusGpu]:
    """Return the Instincts under class/drm, by path. One not found on the bus is named cardN."""
    numbers = (name.removeprefix("card") for name in list_directory(f"{sysfs}/class/drm"))
    cards = {}
    for number in sorted(filter(str.isdecimal, numbers), key=int):
        path = f"{sysfs}/class/drm/card{number}/device"
        address = os.path.basename(os.path.realpath(path))
        placed = os.path.isdir(f"{sysfs}/bus/pci/devices/{address}")
        maker = "amd" if os.path.isdir(f"{path}/ras") else None
        card = _identify(path, address if placed else f"card{number}", maker)
        if card and card.vendor == "amd" and not card.display:
            cards[path] = card
    return cards


def without_driver(sysfs: str, devices: Sequence[BusGpu]) -> list[BusGpu]:
    """Return the devices that have no driver; none if sysfs shows no drivers at all."""
    bare = [
        device for device in devices if not os.path.lexists(f"{device_path(sysfs, device)}/driver")
    ]
    return bare if len(bare) < len(devices) or os.path.isdir(f"{sysfs}/bus/pci/drivers") else []


def describe_bus_gpus(sysfs: str, found: Sequence[BusGpu]) -> tuple[BusGpu, ...]:
    slots = _slots(sysfs)
    return tuple(_describe(device, device_path(sysfs, device), slots) for device in found)


def device_path(sysfs: str, device: BusGpu) -> str:
    if device.bus_id.startswith("card"):
        return f"{sysfs}/class/drm/{device.bus_id}/device"
    return f"{sysfs}/bus/pci/devices/{device.bus_id}"


def read_link(path: str, port: Optional[str]) -> Pcie:
    """Read the PCIe link between a device and the port above it."""
    return Pcie(
        gen=link_generation(f"{path}/current_link_speed"),
        device_max_gen=link_generation(f"{path}/max_link_speed"),
        width=_width(f"{path}/current_link_width"),
        max_width=_width(f"{path}/max_link_width"),
        slot_width=_width(f"{port}/max_link_width") if port else None,
    )


def bridges_above(path: str) -> dict[str, str]:
    """Return the path of each bridge above a device by its address, the nearest first."""
    above = os.path.dirname(os.path.realpath(path))
    bridges = {}
    while pci_address(os.path.basename(above)):
        bridges[os.path.basename(above)] = above
        above = os.path.dirname(above)
    return bridges


def link_generation(path: str) -> Optional[int]:
    return _GENERATIONS.get((read_small(path) or "").partition(" ")[0].removesuffix(".0"))


def read_rdma_ports(sysfs: str, all_counters: bool = True) -> tuple[RdmaPort, ...]:
    """Read the ports. Each counter is a request to the adapter's firmware."""
    folder = f"{sysfs}/class/infiniband"
    counters = (*_COUNTERS, *_RARE_COUNTERS) if all_counters else _COUNTERS
    return tuple(
        _read_port(f"{folder}/{device}", device, number, counters)
        for device in list_directory(folder)
        # Virtual and scalable functions come and go.
        if not link_name(f"{folder}/{device}/device/physfn")
        and ".sf." not in (link_name(f"{folder}/{device}/device") or "")
        for number in list_directory(f"{folder}/{device}/ports")
    )


def find_lent_adapters(sysfs: str, ports: Sequence[RdmaPort]) -> tuple[str, ...]:
    """Return the addresses of the devices that a VM has, and of adapters that a container has.

    An RDMA device in another network namespace leaves an empty folder; a failed one leaves none.
    """
    drivers, seen = f"{sysfs}/bus/pci/drivers", {port.bus_id for port in ports}
    in_containers = (
        name
        for name in list_directory(f"{drivers}/mlx5_core")
        if name not in seen
        and os.path.isdir(folder := f"{drivers}/mlx5_core/{name}/infiniband")
        and not list_directory(folder)
    )
    return tuple(filter(pci_address, (*list_directory(f"{drivers}/vfio-pci"), *in_containers)))


def is_virtual_function(sysfs: str, address: str) -> bool:
    """Tell an SR-IOV function by its link, or, once it is removed, by the card that stays."""
    devices = f"{sysfs}/bus/pci/devices"
    if os.path.isdir(f"{devices}/{address}"):
        return os.path.lexists(f"{devices}/{address}/physfn")
    return os.path.exists(f"{devices}/{address.rpartition(':')[0]}:00.0/sriov_numvfs")


def read_boot_id(proc: str) -> Optional[str]:
    return read_small(f"{proc}/sys/kernel/random/boot_id")


def read_device_access(sysfs: str) -> dict[int, bool]:
    """Return whether we may open each /dev/nvidiaN, by N. /dev is taken to lie beside sysfs."""
    dev = os.path.normpath(f"{sysfs}/../dev")
    # access() asks the device cgroup, and unlike open() it does not wake the GPU.
    return {
        int(name[6:]): os.access(f"{dev}/{name}", os.R_OK | os.W_OK)
        for name in list_directory(dev)
        if name.startswith("nvidia") and name[6:].isdecimal()
    }


def read_host(sysfs: str, proc: str) -> Host:
    dmi = f"{sysfs}/class/dmi/id"
    product = read_small(f"{dmi}/product_name")
    cpu_max_mhz, cpu_limit_mhz = _most_limited_cpu(f"{sysfs}/devices/system/cpu")
    return Host(
        name=os.uname().nodename,
        kernel=os.uname().release,
        bios=read_small(f"{dmi}/bios_version"),
        product=product,
        serial=read_small(f"{dmi}/product_serial"),
        boot_id=read_boot_id(proc),
        uptime_seconds=read_first_number(f"{proc}/uptime"),
        virtual=_is_virtual(f"{read_small(f'{dmi}/sys_vendor') or ''} {product or ''}".lower()),
        confined=not all(read_device_access(sysfs).values()),
        cpu_max_mhz=cpu_max_mhz,
        cpu_limit_mhz=cpu_limit_mhz,
        corrected_errors=_corrected_errors(f"{sysfs}/devices/system/edac/mc"),
    )


def _corrected_errors(folder: str) -> Optional[int]:
    """Add up the memory controllers' counts, which the kernel keeps; no device is asked."""
    names = (name for name in list_directory(folder) if name.startswith("mc"))
    counts = [read_number(f"{folder}/{name}/ce_count") for name in names]
    return sum(filter(None, counts)) if counts else None


def _identify(path: str, name: str, default_vendor: Optional[str] = None) -> Optional[BusGpu]:
    number = read_number(f"{path}/vendor", 16)
    vendor = default_vendor if number is None else _VENDORS.get(number)
    if not vendor:
        return None
    kind = (read_number(f"{path}/class", 16) or 0) >> 8
    classless_amd = vendor == "amd" and not kind
    if vendor != "google" and kind not in _GPU_KINDS and not classless_amd:
        return None
    device_id, display = read_small(f"{path}/device"), kind == _VGA
    if vendor in ("amd", "google"):
        from slurm_gpuhealth.collectors.pci_ids import INSTINCTS, TPUS

        if vendor == "amd":
            computes = kind == _ACCELERATOR or (not kind and os.path.isdir(f"{path}/ras"))
            display = device_id not in INSTINCTS and not computes
        elif device_id not in TPUS:  # Google's virtual NICs and disks have the same vendor
            return None
    if os.path.lexists(f"{path}/physfn"):  # a virtual function
        return None
    return BusGpu(name, vendor, device_id, link_name(f"{path}/driver"), display)


def _describe(device: BusGpu, path: str, slots: dict[str, str]) -> BusGpu:
    bridges = bridges_above(path)
    numa_node = read_number(f"{path}/numa_node")
    redirects = {bridge: _redirects_peers(place) for bridge, place in bridges.items()}
    holders = [address.partition(".")[0] for address in (device.bus_id, *bridges)]
    return device._replace(
        slot=next((slots[holder] for holder in holders if holder in slots), None),
        numa_node=None if numa_node == -1 else numa_node,
        pcie=read_link(path, next(iter(bridges.values()), None)),
        bridges=tuple(reversed(bridges)),
        iommu=read_small(f"{path}/iommu_group/type"),
        acs_bridges=None
        if all(state is None for state in redirects.values())
        else tuple(bridge for bridge, state in redirects.items() if state),
        counters=_aer_totals(path),
    )


def _slots(sysfs: str) -> dict[str, str]:
    folder = f"{sysfs}/bus/pci/slots"
    return {read_small(f"{folder}/{name}/address") or "": name for name in list_directory(folder)}


def _width(path: str) -> Optional[int]:
    width = read_number(path)
    return width if width in (1, 2, 4, 8, 12, 16, 32) else None  # 0, 63 and 255 mean unknown


def _aer_totals(path: str) -> dict[str, int]:
    totals = {}
    for kind in ("correctable", "nonfatal", "fatal"):
        rows = [line.split() for line in (read_small(f"{path}/aer_dev_{kind}") or "").splitlines()]
        counts = {row[0]: int(row[-1]) for row in rows if row and row[-1].isdecimal()}
        if counts:
            total = [count for name, count in counts.items() if name.startswith("TOTAL_ERR")]
            totals[f"aer_{kind}"] = total[0] if total else sum(counts.values())
    return totals


def _redirects_peers(bridge: str) -> Optional[bool]:
    """Tell whether ACS sends peer traffic up to the CPU. Only root may read that far."""
    try:
        with open(f"{bridge}/config", "rb", buffering=0) as config:
            offset = _EXTENDED_CAPABILITIES
            for _ in range(64):  # the list can loop
                entry = os.pread(config.fileno(), 8, offset)
                header = int.from_bytes(entry[:4], "little")
                if len(entry) < 8 or header == 0xFFFFFFFF:
                    return None
                if header & 0xFFFF == _ACS_CAPABILITY:
                    return bool(entry[_ACS_CONTROL] & _ACS_REDIRECTS)
                offset = header >> 20 & 0xFFC
                if offset < _EXTENDED_CAPABILITIES:
                    return False
    except OSError:
        pass
    return None


def _read_port(path: str, device: str, number: str, names: Sequence[str]) -> RdmaPort:
    port = f"{path}/ports/{number}"
    state = (read_small(f"{port}/state") or "").rpartition(" ")[2].lower() or None
    counters = {name: read_number(f"{port}/counters/{name}") for name in names}
    return RdmaPort(
        name=f"{device}/{number}",
        active=state.startswith("active") if state else None,
        state=state,
        link_layer=read_small(f"{port}/link_layer"),
        rate_gbps=read_first_number(f"{port}/rate"),
        mtu=_mtu(f"{path}/device/net", int(number) if number.isdecimal() else 1),
        firmware=read_small(f"{path}/fw_ver"),
        board=read_small(f"{path}/board_id"),
        bus_id=pci_address(link_name(f"{path}/device") or ""),
        counters={name: value for name, value in counters.items() if value is not None},
    )


def _mtu(interfaces: str, port: int) -> Optional[int]:
    for name in list_directory(interfaces):
        if (read_number(f"{interfaces}/{name}/dev_port") or 0) == port - 1:
            return read_number(f"{interfaces}/{name}/mtu")
    return None


def _is_virtual(maker: str) -> Optional[bool]:
    if not maker.strip():
        return None
    return ".metal" not in maker and any(name in maker for name in _HYPERVISORS)


def _most_limited_cpu(folder: str) -> tuple[Optional[int], Optional[int]]:
    cpus = [name for name in list_directory(folder) if name[3:].isdecimal()]
    pairs = []
    for cpu in cpus[:: max(len(cpus) // _CPUS_SAMPLED, 1)]:
        policy = f"{folder}/{cpu}/cpufreq"
        limit = read_number(f"{policy}/scaling_max_freq")
        if limit:
            # With acpi-cpufreq the maximum includes a boost that the limit can never be set to.
            steps = (read_small(f"{policy}/scaling_available_frequencies") or "").split()
            top = max((int(step) for step in steps if step.isdecimal()), default=None)
            top = top or read_number(f"{policy}/cpuinfo_max_freq")
            if top:
                pairs.append((top // 1000, limit // 1000))
    return min(pairs, key=lambda pair: pair[1] / (pair[0] or 1), default=(None, None))
