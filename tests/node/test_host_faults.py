"""Faults of the host and of an adapter's firmware, from the kernel's line to the node's return."""

import shutil

import pytest

from slurm_gpuhealth.fleet.requests import about_drains
from slurm_gpuhealth.recovery.admin import Refused, approve, resume_node
from slurm_gpuhealth.recovery.requested_validation import validate_here
from tests.support.kernel_lines import MLX

MEMORY = "Memory failure: 0x1f0a4: recovery action for dirty LRU page: Recovered"
CORRECTED = "EDAC MC1: 1 CE memory read error on DIMM_A1 (channel:0 slot:0)"
DEAD = "nvme nvme2: Disabling device after reset failure: -19"
READ_ONLY = "EXT4-fs ({}): Remounting filesystem read-only".format
FIRMWARE = f"{MLX}: poll_health:801:(pid 0): device's health compromised - reached miss count"


@pytest.fixture
def node(simulation):
    node = simulation.node()
    node.configure(recovery={"reset": True, "reboot": True})
    node.periodic()
    return node


def settle(node, *lines):
    """Return the reason once the check and recovery have done what they can."""
    node.kernel_says(*lines)
    node.periodic()
    node.work()
    return node.in_slurm.reason


def repairs(node):
    with node.context() as context:
        return context.state.drain_record().attempted_actions


@pytest.mark.parametrize("line", [MEMORY, READ_ONLY("nvme0n1p2")])
def test_it_stands_until_a_reboot_and_no_gpu_is_reset_or_tested(node, line):
    assert settle(node, line).startswith("gpuhealth: host-")
    assert not node.prolog(node.slurm.start_job("n2"))
    assert (repairs(node), len(node.notifications)) == ((), 1)
    node.reboot()
    assert (settle(node), node.events("dcgm")) == ("", [])


def test_a_dead_drive_outlasts_a_reboot_a_repair_and_a_passing_diagnostic(node):
    assert "gave it up (nvme2); replace the drive, then run gpuhealth resume" in settle(node, DEAD)
    node.configure(recovery={"reboot": False})
    node.xid(79, 1)
    settle(node)
    with node.context() as context:
        approve(context, context.state.drain_record(), ["reset"])
    node.reboot()
    assert settle(node).startswith("gpuhealth: host-disk")
    with node.context() as context:
        with pytest.raises(Refused, match=r"still faulty \(host-disk.*--validate"):
            resume_node(context, "n1", force=False)
        request = about_drains("validate", [node.in_slurm])
        assert validate_here(context, request, print, wait=False).result == "done"
    assert settle(node) == ""


def test_a_dead_drive_stands_though_it_held_our_state(node):
    settle(node, DEAD)
    shutil.rmtree(node.state)
    for _ in range(2):
        node.reboot()
        assert settle(node).startswith("gpuhealth: host-disk")


def test_the_same_line_on_every_node_stops_at_the_cap(simulation):
    nodes = [simulation.node(f"n{number}") for number in range(1, 11)]
    for node in nodes:
        node.periodic()
        node.kernel_says(MEMORY)
        node.periodic()
    assert sum(node.in_slurm.drained for node in nodes) == 8  # of 32


@pytest.mark.parametrize(("below", "drains"), [("loop0", False), ("sda", True)])
def test_device_mapper_drains_by_what_lies_below_it(node, below, drains):
    folders = {"dm-0": "virtual", "loop0": "virtual", "sda": "pci0000:00/0000:00:17.0/ata1"}
    (node.sysfs / "class/block").mkdir(parents=True)
    for name, folder in folders.items():
        node.write(f"devices/{folder}/block/{name}/size", 8)
        (node.sysfs / "class/block" / name).symlink_to(f"../../devices/{folder}/block/{name}")
    node.write(f"class/block/dm-0/slaves/{below}", "")
    assert bool(settle(node, READ_ONLY("dm-0"))) == drains


def test_failed_firmware_gets_one_reboot_once_the_jobs_have_ended(node):
    job = node.slurm.start_job("n1")
    assert settle(node, FIRMWARE).startswith("gpuhealth: mlx5-health a network adapter's firmware")
    assert (repairs(node), node.notifications) == ((), [])
    node.slurm.finish_job(job)
    node.slurm.end_epilog(job, "n1")
    node.work(seconds=30)
    assert repairs(node) == ("reboot",)


def test_firmware_that_fails_again_after_a_reboot_asks_for_the_adapter(node):
    node.configure(recovery={"reboot": False})
    assert "reboot the node (scontrol reboot n1)" in settle(node, FIRMWARE)
    node.reboot()
    assert "or replace the adapter [needs a person" in settle(node, FIRMWARE)


@pytest.mark.parametrize(
    ("file", "text", "function"),
    [
        ("bus/pci/devices/0000:0c:00.2/physfn", "", ".2"),
        ("bus/pci/devices/0000:0c:00.0/sriov_numvfs", 0, ".2"),
        ("class/dmi/id/product_name", "Virtual Machine", ".0"),
    ],
    ids=["a virtual function", "one that is removed", "a VM's Ethernet"],
)
def test_a_function_that_comes_and_goes_only_warns(node, file, text, function):
    node.write(file, text)
    assert settle(node, FIRMWARE.replace(".0:", function + ":")) == ""
    assert [event.detail["effect"] for event in node.events("kernel")] == ["warn"]


def count_corrected(node, *totals):
    for total in totals:
        node.clock.sleep(300)
        node.write("devices/system/edac/mc/mc1/ce_count", total)
        settle(node, CORRECTED)
    return [event.message for event in node.events("finding")]


def test_corrected_errors_count_by_their_growth_and_once(node):
    assert count_corrected(node, 900_000, 900_050) == []
    assert count_corrected(node, 50) == ["100 corrected errors in the host's memory in 24 h"]
    count_corrected(node, 60_000)
    assert not node.in_slurm.drained
    count_corrected(node, 120_000)
    assert node.in_slurm.reason.startswith("gpuhealth: memory-rate")


def test_without_edacs_counters_the_lines_are_counted(node):
    assert settle(node, *[CORRECTED] * 100) == ""
    assert [event.name for event in node.events("finding")] == ["memory-rate"]
