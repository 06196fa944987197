"""An RMA from its note to its new GPU, and GPUs that change in other ways."""

import pytest

from slurm_gpuhealth.model.clock import HOUR
from tests.node.test_over_time import XID_95, in_service, levels
from tests.recovery.test_fleet_requests import as_root

NEW = ("2.uuid=GPU-00000000-0000-0000-0000-00000000beef", "2.serial=777")


@pytest.fixture
def held(fleet):
    node = fleet.node()
    node.nvml("2.remap_failed=1")
    fleet.check(node)
    assert node.in_slurm.reason.endswith("[RMA]")
    return node


def power_cycle(fleet, node, *lines, diskless=False):
    node.heal()
    node.nvml(*lines)
    fleet.slurm.return_to_service = 2
    fleet.boot(node, diskless)
    fleet.check(node)


def news(node):
    return [event.message for event in node.events("action") if event.name == "new-gpu"]


@as_root
@pytest.mark.parametrize("diskless", [False, True])
def test_an_rma_is_noted_listed_and_closed_by_its_new_gpu(fleet, held, diskless):
    reason = held.in_slurm.reason
    fleet.run("note", "-w", "n1", "=RMA", "48211")
    assert held.in_slurm.reason == reason
    assert "ann noted: =RMA 48211" in fleet.run("status") and "48211" in fleet.run("node", "n1")
    held.unplug_last_gpu()  # pulled, so that another GPU has its index
    held.nvml("2.remap_failed=0", f"2.uuid={held.uuid(3)}", "2.serial=16500n13")
    held.nvml(f"2.bus=0000{held.address(3).upper()}")
    fleet.check(held)
    rma = fleet.json("rma")["rmas"][0]
    assert (rma["node"], rma["gpu"], rma["serial"]) == ("n1", 2, "16500n12")
    assert (rma["check"], rma["notes"]) == ("remap-failed", ["=RMA 48211"])

    (held.sysfs / "bus/pci/devices" / held.address(3)).symlink_to(
        next(held.sysfs.glob(f"devices/*/*/{held.address(3)}"))
    )
    before = len(levels(held))
    power_cycle(fleet, held, *NEW, diskless=diskless)
    assert news(held) == ["GPU2 is new: serial 777, in place of serial 16500n12"]
    fleet.clock.sleep(2 * HOUR)
    fleet.check(held)
    assert in_service(held) and levels(held)[before:] == [3]
    assert fleet.run("rma") == "No RMA is open.\n"
    fleet.run("note", "-w", "n1", "--clear")
    assert fleet.json("note")["notes"] == []


def test_a_new_gpu_that_fails_its_test_stays_out(fleet, held):
    held.dcgmi.behave("fail", gpu=2)
    power_cycle(fleet, held, *NEW)
    assert held.in_slurm.drained and levels(held) == [3, 3]


@pytest.mark.parametrize("change", ["none", "another GPU", "moved", "moved, and a new one"])
def test_the_hold_stays_while_the_gpu_at_fault_is_in_the_node(fleet, held, change):
    moved = [f"0.uuid={held.uuid(2)}", "0.serial=16500n12"]
    lines = {
        "none": [],
        "another GPU": [line.replace("2.", "1.") for line in NEW],
        "moved": [*moved, f"2.uuid={held.uuid(0)}", "2.serial=16500n10"],
        "moved, and a new one": [*moved, *NEW],
    }
    power_cycle(fleet, held, *lines[change])
    assert held.in_slurm.reason.endswith("[RMA]")
    assert len(news(held)) == (change not in ("none", "moved"))


def test_a_gpu_that_was_changed_under_an_admins_drain_is_tested_once_the_node_is_back(fleet):
    node = fleet.node()
    fleet.slurm.admin_drain("n1", "swapping a GPU")
    power_cycle(fleet, node, *NEW)
    assert (node.in_slurm.reason, levels(node)) == ("swapping a GPU", [])
    fleet.slurm.admin_resume("n1")
    for _ in range(2):
        fleet.clock.sleep(25 * HOUR)
        fleet.check(node)
    assert in_service(node) and levels(node) == [2]


def test_a_vm_on_other_hardware_is_not_drained(fleet):
    node = fleet.node()
    node.write("cpuinfo", "flags\t: fpu hypervisor", under=node.proc)
    node.write("class/dmi/id/sys_vendor", "QEMU")
    power_cycle(fleet, node, *NEW)
    assert len(news(node)) == 1 and levels(node) == []


@pytest.mark.parametrize(("serial", "events"), [("0000", 0), ("777", 1)])
def test_another_serial_without_a_boot_ends_no_latched_fault(fleet, serial, events):
    node = fleet.node()
    node.xid(95, 2, XID_95)
    fleet.check(node)
    node.nvml(f"2.serial={serial}")
    fleet.check(node)
    assert "xid-95" in node.in_slurm.reason and len(news(node)) == events
