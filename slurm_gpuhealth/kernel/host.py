"""Faults of the host's memory, CPUs and disks, and what only looks like one."""

import re
from collections.abc import Sequence
from typing import Optional

from slurm_gpuhealth.kernel.messages import AT, Match, by_hint, match_among, message
from slurm_gpuhealth.model.kernel import KernelEvent

_DEVICE = r"(?P<device>[a-z][a-z0-9_-]{1,30})"
_PAGE = r"(?:Memory failure:|MCE) 0x[0-9a-f]{1,16}: "
_MCE = r"(?:mce: )?\[Hardware Error\]: "
_EDAC = r"EDAC MC\d{1,3}: [1-9]\d{0,9} "
# "EDAC MC0: 1 UE" fits in a process name, so the rest must be there too.
_ON_A_DIMM = r"(?:\w[\w ,/.-]{0,80} )?on (?:unknown (?:memory|label)|.{1,200} \( ?\w)"
_NVME = r"nvme (?P<device>nvme\d{1,4}): "
_NOT_ASKED_FOR = r"\(0x[0-9a-f]{0,6}[012389ab]\)"  # XFS sets bit 2 where root asked for a shutdown

_MEMORY = message(
    ("host", "memory"),
    ("drain", "host_hardware", "inspect"),
    "uncorrected error in the host's memory",
    "have the DIMM tested or replaced (dmesg or the BMC names it), then reboot",
    "ncorrected|Memory failure|MCE 0x|EDAC MC|accessed poison",
    r"(?:mce: )?Uncorrected hardware memory error in user-access at [0-9a-f]",
    r"(?:mce: )?Kernel accessed poison in user space at [0-9a-f]",
    _PAGE + r"(?:Sending SIGBUS to|Killing|forcibly killing|recovery action for) \S",
    _EDAC + "UE (?!overwrote)" + _ON_A_DIMM,
)
# Without "Exception" the kernel has only found a record in a bank, mostly one from before the boot.
_MACHINE_CHECK = message(
    ("host", "mce"),
    ("drain", "host_hardware", "inspect"),
    "uncorrected machine-check error",
    "have the CPU and memory tested (see the BMC's event log), then reboot",
    "[Hardware Error]|Kernel panic",
    _MCE + r"CPU \d{1,5}: Machine Check Exception: \w{1,16} Bank \d{1,3}: [abef][0-9a-f]{15}\b",
    _MCE + r"Uncorrected, software (?:restartable|containable) error",
    r"Kernel panic - not syncing: (?:Fatal (?:local )?|Local fatal )[Mm]achine check",
)
_FILE_SYSTEM = message(
    ("host", "filesystem"),
    ("drain", "host_hardware", "inspect"),
    "a file system failed and takes no writes",
    "check its disk and run fsck, then reboot",
    "-fs (|XFS (|BTRFS",
    rf"EXT[234]-fs \({_DEVICE}\): (?:error: r|R)emounting filesystem read-only",
    rf"XFS \({_DEVICE}\): [A-Z][\w/ -]{{1,40}}(?:{_NOT_ASKED_FOR} detected at .{{1,200}}"
    r"| [Dd]etected)\. {1,2}Shutting down filesystem",
    rf"XFS \({_DEVICE}\): Filesystem has been shut down due to log error {_NOT_ASKED_FOR}",
    rf"BTRFS info \(device {_DEVICE}(?::? state \w{{1,16}})?\): forced readonly",
)
_CORRECTED = message(
    ("memory", "corrected"),
    ("note", "host_hardware", "wait"),
    "corrected error in the host's memory",
    "nothing, unless memory-rate warns",
    "EDAC MC",
    _EDAC + "CE " + _ON_A_DIMM,
)

HOST_FAULTS = (
    _MEMORY,
    _MACHINE_CHECK,
    # Only the PCIe driver says this, never NVMe over fabrics. -12 and -22 are no fault of the
    # drive's: a lack of memory, and a duplicate name.
    message(
        ("host", "disk"),
        ("drain", "host_hardware", "inspect"),
        "an NVMe drive stopped answering, and the kernel gave it up",
        "replace the drive, then run gpuhealth resume --validate",
        "nvme",
        _NVME + r"(?:Removing after probe failure status|Disabling device after reset failure)"
        r": -(?!12\b|22\b)\d",
        rf"nvme {AT}: probe with driver nvme failed with error -(?:4|5|110)\b",
        rf"nvme: probe of {AT} failed with error -(?:4|5|110)\b",
    ),
    _FILE_SYSTEM,
)
HARDWARE_NOTES = (
    _CORRECTED,
    # A program can have its own page marked so, with userfaultfd. A real error has more lines.
    message(
        ("host", "poison"),
        ("note", "host_hardware", "inspect"),
        "a program touched a page that is marked as corrupt",
        "look for an earlier memory error",
        "MCE: Killing",
        r"MCE: Killing (?s:.{0,60}?):\d{1,10} due to hardware memory corruption",
    ),
    message(
        ("mce", "logged"),
        ("note", "host_hardware", "wait"),
        "a machine check was logged: corrected, or from before the boot",
        "see the BMC's event log if it recurs",
        "Machine Check",
        _MCE + r"CPU \d{1,5}: Machine Check: ",
    ),
    message(
        ("nvme", "reset"),
        ("note", "host_hardware", "wait"),
        "an NVMe drive stopped answering, and was reset",
        "read its SMART log if it recurs",
        "nvme nvme",
        _NVME + r"(?:controller is down; will reset|I/O .{1,80} timeout, reset controller)",
    ),
)
_BY_HINT = by_hint(*HOST_FAULTS, *HARDWARE_NOTES)

# The firmware's report, a field to a record. One from before the boot (BERT) has no {number}.
_FIRMWARE_FIELD = re.compile(
    r"\{(?P<report>\d{1,10})\}\[Hardware Error\]: +(?:event severity: (?P<whole>\w+)"
    r"|Error \d{1,3}, type: (?P<part>\w+)"
    r"|section_type: (?:(?P<memory>memory)|[\w/]{1,16} processor) error)"
)
_UNCORRECTED = ("recoverable", "fatal")

# What the log shows of a device that is no disk of this node.
_OTHER_SCSI_HOST = re.compile(
    r"scsi host(\d{1,5}): (?:usb-storage \d|uas$|iSCSI Initiator|SRP\.T10:|ib_srp: )"
)
_SCSI_DISK = re.compile(r"sd (\d{1,5}):[\d:]{5,24} \[(sd[a-z]{1,4})\] Attached SCSI (removable)?")
_FABRICS = re.compile(r"nvme (nvme\d{1,4}): (?:new ctrl: NQN|(?:NVME-FC\S{1,8} )?Reconnect)")
_FAILED_IO = re.compile(r"(?:\w{1,24}: )?(?:I/O|critical \w{1,16}) error, dev ([a-z]{1,16})")
_DISK = re.compile(r"nvme\d+|(?:sd|vd|xvd)[a-z]+|pmem\d+")
_STACKED = re.compile(r"dm-\d|md\d|md_d\d|bcache\d")
_IMAGES = ("loop", "nbd", "rbd", "ublkb")
_MAX_DEVICES = 4096


class HostErrors:
    """A reader of the host's records, which then tells its own disks from other devices."""

    def __init__(self) -> None:
        self._report = ""
        self._grades: dict[str, str] = {}  # of the firmware's report, and of its latest section
        self._other_hosts: set[str] = set()
        self._other_disks: set[str] = set()
        self._failing: set[bool] = set()  # for I/O that failed, whether the device was an image

    def match(self, text: str) -> Optional[Match]:
        if field := _FIRMWARE_FIELD.match(text):
            event = self._from_firmware(field)
            return (event, None) if event else None
        self._learn(text)
        return match_among(_BY_HINT, text)

    def attribute(self, events: Sequence[KernelEvent]) -> list[KernelEvent]:
        """Return the events, with one name for one fault, and no fault for another's device."""
        of_memory = any(event.check == _MEMORY.event.check for event in events)

        def attributed(event: KernelEvent) -> KernelEvent:
            if of_memory and event.check == _MACHINE_CHECK.event.check:
                return event._replace(effect="note")
            other = is_of_a_file_system(event) and self._is_other(event)
            return not_local(event) if other else event

        return list(map(attributed, events))

    def _is_other(self, event: KernelEvent) -> bool:
        disk = _DISK.match(event.device or "")
        if disk:
            return disk[0] in self._other_disks
        return not _STACKED.match(event.device or "") or self._failing == {True}

    def _from_firmware(self, field: "re.Match[str]") -> Optional[KernelEvent]:
        if field["report"] != self._report:
            self._report, self._grades = field["report"], {}
        for name in ("whole", "part"):
            if field[name]:
                self._grades[name] = field[name]
                return None
        grades = self._grades.values()
        if grades and all(grade in _UNCORRECTED for grade in grades):
            return (_MEMORY if field["memory"] else _MACHINE_CHECK).event
        return _CORRECTED.event if field["memory"] and "corrected" in grades else None

    def _learn(self, text: str) -> None:
        if len(self._other_hosts) + len(self._other_disks) >= _MAX_DEVICES:
            return
        if found := _OTHER_SCSI_HOST.match(text):
            self._other_hosts.add(found[1])
        elif found := _SCSI_DISK.match(text):
            self._other_disks.discard(found[2])
            if found[3] or found[1] in self._other_hosts:
                self._other_disks.add(found[2])
        elif found := _FABRICS.match(text):
            self._other_disks.add(found[1])
        elif (found := _FAILED_IO.match(text)) and found[1] not in ("dm", "md"):
            self._failing.add(found[1] in _IMAGES)


def is_of_a_file_system(event: KernelEvent) -> bool:
    return event.check == _FILE_SYSTEM.event.check


def not_local(event: KernelEvent) -> KernelEvent:
    """Return a file system's failure as it is on an image, a USB stick or a network's disk."""
    return event._replace(
        effect="note",
        category="system_software",
        subject="storage",
        meaning="a file system that is not on a local disk failed",
        action="check that image or device",
    )
