"""Faults of the host in the kernel log, and the healthy nodes that look like them."""

import pytest

from tests.support.kernel_lines import SAMPLES, events_of
from tests.support.saved_logs import events_in_file
from tests.support.shared_data import DATA, needs_data

READ_ONLY = "EXT4-fs ({}): Remounting filesystem read-only".format
SHUT_DOWN = (
    "XFS (sda1): {} detected at xfs_fs_goingdown+0x5/0xa (f.c:4).  Shutting down filesystem."
)


def firmware(whole, part, section, prefix="{7}"):
    fields = (f"event severity: {whole}", f" Error 0, type: {part}", " fru_text: A1")
    return [f"{prefix}[Hardware Error]: {each}" for each in (*fields, f"  section_type: {section}")]


@pytest.fixture
def drains(tmp_path):
    def drains(*texts):
        (tmp_path / "dmesg").write_text("".join(f"[  901.000001] {text}\n" for text in texts))
        events = events_in_file(str(tmp_path / "dmesg"))
        return [event.check for event in events if event.effect == "drain"]

    return drains


FAULTS = {
    "the firmware's memory error": ("host-memory", firmware("fatal", "fatal", "memory error")),
    "on arm64": ("host-mce", firmware("recoverable", "recoverable", "ARM processor error")),
    "a machine check for memory": (
        "host-memory",
        [
            "mce: [Hardware Error]: CPU 4: Machine Check Exception: 7 Bank 1: bd80000000100134",
            "mce: Uncorrected hardware memory error in user-access at 1f0a4000",
        ],
    ),
    "LVM, while an image fails too": (
        "host-filesystem",
        ["I/O error, dev loop3, sector 8", "critical medium error, dev sda,", READ_ONLY("dm-1")],
    ),
    "a disk with a USB stick's old name": (
        "host-filesystem",
        [
            "sd 6:0:0:0: [sdb] Attached SCSI removable disk",
            "sd 0:0:1:0: [sdb] Attached SCSI disk",
            READ_ONLY("sdb1"),
        ],
    ),
}
HEALTHY = {
    **{
        name: [READ_ONLY(name)] for name in ("loop0", "loop12p1", "nbd0", "rbd3", "ublkb0", "zram0")
    },
    "device-mapper over an image": ["I/O error, dev loop3, sector 8", READ_ONLY("dm-4")],
    "a USB stick": ["sd 6:0:0:0: [sdb] Attached SCSI removable disk", READ_ONLY("sdb1")],
    "a USB disk": ["scsi host6: uas", "sd 6:0:0:0: [sdc] Attached SCSI disk", READ_ONLY("sdc")],
    "NVMe over fabrics": [
        "nvme nvme3: Reconnecting in 10 seconds...",
        "nvme nvme3: Removing ctrl: NQN",
        READ_ONLY("nvme3n1"),
    ],
    "squashfs, overlay and FUSE": [
        "SQUASHFS error: Unable to read data cache entry [1f]",
        "overlayfs: failed to create directory /w/work (errno: 30); mounting read-only",
        "Buffer I/O error on dev loop1, logical block 0, async page read",
    ],
    "read-only by design, or at shutdown": [
        "EXT4-fs (sda1): re-mounted. Opts: errors=remount-ro",
        "EXT4-fs (sda1): re-mounted 0f3a ro. Quota mode: none.",
        "EXT4-fs (sda1): INFO: recovery required on readonly filesystem",
        "systemd-shutdown[1]: Remounting '/' read-only in with options 'errors=remount-ro'.",
    ],
    "a shutdown that root asked for": [
        SHUT_DOWN.format("Log I/O Error (0x6)"),
        SHUT_DOWN.format("Metadata I/O Error (0x4)"),
    ],
    "an NVMe reset that works": [
        "nvme nvme0: controller is down; will reset: CSTS=0xffffffff, PCI_STATUS=0x10",
        "nvme nvme0: 64/0/0 default/read/poll queues",
    ],
    "two drives of one name": ["nvme nvme1: Removing after probe failure status: -22"],
    "a page taken out of use": [
        "RAS: Soft-offlining pfn: 0x1f0a4",
        "soft offline: 0x1f0a4: invalidated",
        "Memory failure: 0x1f0a4: unhandlable page.",
    ],
    "corrected errors": [
        *firmware("corrected", "corrected", "memory error"),
        *firmware("corrected", "recoverable", "memory error", "{8}"),
        *firmware("recoverable", "corrected", "general processor error", "{9}"),
        "[Hardware Error]: Corrected error, no action required.",
        "mce: [Hardware Error]: CPU 4: Machine Check Exception: 5 Bank 9: 9c00004001010091",
    ],
    "the boot before": [
        "BERT: Error records from previous boot:",
        *firmware("fatal", "fatal", "memory error", prefix=""),
        "mce: [Hardware Error]: CPU 3: Machine Check: 0 Bank 5: bea0000000000108",
        "[Hardware Error]: System Fatal error.",
    ],
    "another device's error": firmware("recoverable", "recoverable", "PCIe error"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_drains_under_one_name(name, drains):
    check, lines = FAULTS[name]
    assert drains(*lines) == [check]


@pytest.mark.parametrize("name", HEALTHY)
def test_what_only_looks_like_one_does_not(name, drains):
    assert drains(*HEALTHY[name]) == []


@needs_data
def test_the_ticket_that_blamed_the_job(machine):
    case = DATA / "tickets/host-memory-blamed-on-job"
    logs = ("--kernel-log", case / "kernel.log", "--job-log", case / "job.log")
    verdict = machine.json("classify", *logs, "--exit-code", 135)
    assert (verdict["category"], verdict["drain"]) == ("host_hardware", True)


@pytest.mark.parametrize(
    "form",
    [
        "{}[88]: segfault at 0 ip 00007f01 sp 00007ffc error 4 in {}[7f00+1000]",
        "{}: page allocation failure: order:4, cpuset={}",
        "{} invoked oom-killer: gfp_mask=0xcc0, {}",
    ],
)
def test_no_name_of_a_process_or_a_file_drains(form):
    for text, check, effect in SAMPLES:
        for cut in range(16) if check.startswith("host-") and effect == "drain" else ():
            for file in (text, text[cut:], "\n" + text):
                events = events_of(form.format(text[:cut], file))
                assert "drain" not in [event.effect for event in events], (text, cut)
