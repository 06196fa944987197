"""A diskless node gets its past back from the fleet directory."""

import os
import shutil
from unittest import mock

import pytest

from tests.node.test_over_time import WIDTH, in_service, starts_a_job
from tests.recovery.test_fleet_requests import OLD_REPORT, SILENCE, as_root

OFF_THE_BUS = "pid=5, name=SECRET, GPU has fallen off the bus."


@pytest.fixture
def node(fleet):
    node = fleet.node()
    assert starts_a_job(node)
    node.xid(79, 1, OFF_THE_BUS)
    fleet.check(node)
    return node


def names(document):
    return [event["name"] for event in document["events"]]


def reboot(fleet, node):
    fleet.slurm.admin_reboot("n1", node.in_slurm.reason)
    fleet.boot(node, diskless=True)


def test_the_reboot_that_we_advise_returns_it_with_its_past(fleet, node):
    fleet.run(*SILENCE, on=node)
    fleet.check(node)
    past, before = fleet.json("history", on=node), fleet.json("node", "n1")
    hours = (fleet.directory / "n1.json").read_text().partition('"use"')[2][:200]
    reboot(fleet, node)
    fleet.check(node)
    assert in_service(node)
    fleet.boot(node, diskless=True)  # nothing is doubled by a second loss
    fleet.check(node, node)
    now = names(fleet.json("history", on=node))
    assert now[: len(names(past))] == names(past) and now.count("resume") == 1
    assert names(fleet.json("history", "-w", "n1")) == now
    after = fleet.json("node", "n1")
    assert after["events"][: len(before["events"])] == before["events"]
    assert [event["name"] for event in after["events"]].count("xid-79") == 1
    assert after["silences"] == before["silences"] != []
    assert hours and hours in (fleet.directory / "n1.json").read_text()
    assert not any(b"SECRET" in path.read_bytes() for path in fleet.directory.glob("**/*.json*"))


@pytest.mark.parametrize("fault", ["logged", "seen"])
def test_its_third_fault_quarantines_it(fleet, fault):
    node = fleet.node()
    for number in range(3):
        if number:
            node.heal()
            reboot(fleet, node)
            fleet.check(node)
            assert in_service(node)
        fleet.clock.sleep(3600)
        node.xid(79, 1, OFF_THE_BUS) if fault == "logged" else node.nvml("2.remap_pending=1")
        fleet.check(node)
    assert "[quarantined: 3 faults" in node.in_slurm.reason


def test_it_remembers_its_best_state(fleet):
    node = fleet.node()
    fleet.slurm.admin_reboot("n1", "patches", resume=True)
    fleet.boot(node, diskless=True)
    node.unplug_last_gpu()
    fleet.check(node)
    assert "gpu-missing" in node.in_slurm.reason


def test_our_own_reboot_is_in_the_copy_before_slurm_hears_of_it(fleet):
    node = fleet.node()
    node.configure(recovery={"reboot": True})
    node.nvml("2.remap_pending=1")
    node.periodic()
    node.work(60)  # and nothing that it detached gets to run
    node.detached.clear()
    fleet.boot(node, diskless=True)
    fleet.check(node)
    assert "a reboot did not fix it" in node.in_slurm.reason and not node.in_slurm.rebooting


def test_a_copy_that_missed_the_reboot_starts_no_loop(fleet, node):
    older = shutil.copytree(fleet.directory, fleet.directory.with_name("older"))
    node.configure(recovery={"reboot": True})
    node.nvml("2.remap_pending=1")
    node.periodic()
    node.work(30)
    assert node.in_slurm.rebooting
    shutil.copytree(older, fleet.directory, dirs_exist_ok=True)
    fleet.boot(node, diskless=True)
    fleet.check(node)
    assert "the node lost its state" in node.in_slurm.reason and not node.in_slurm.rebooting


def test_a_directory_that_is_mounted_late_is_not_overwritten(fleet, node):
    reboot(fleet, node)
    mounted = fleet.directory.rename(fleet.directory.with_name("server"))
    fleet.check(node)
    assert "needs a person" in node.in_slurm.reason
    shutil.rmtree(fleet.directory)
    mounted.rename(fleet.directory)
    fleet.check(node, node)
    assert in_service(node)
    assert "xid-79" in names(fleet.json("node", "n1"))


def test_a_prolog_neither_reads_the_directory_nor_lets_the_past_be_overwritten(fleet, node):
    fleet.slurm.admin_resume("n1")
    fleet.check(node)
    fleet.slurm.admin_reboot("n1", "patches", resume=True)
    fleet.boot(node, diskless=True)
    node.nvml(WIDTH)
    with mock.patch("slurm_gpuhealth.state.fleet_files.in_time", side_effect=AssertionError):
        assert not starts_a_job(node)
    with mock.patch("slurm_gpuhealth.hooks.periodic._follow_fleet"):
        fleet.check(node)
    assert "pcie-width" in node.in_slurm.reason
    assert {"xid-79", "pcie-width"} <= set(names(fleet.json("node", "n1")))


@as_root
@pytest.mark.parametrize("harm", ["owner", "mode", "torn", "link"])
def test_a_copy_that_is_not_roots_own_is_not_restored(fleet, node, harm):
    path = fleet.directory / ".state/n1.json"
    {
        "owner": lambda: os.chown(path, 1234, -1),
        "mode": lambda: path.chmod(0o666),
        "torn": lambda: path.write_text("{"),
        "link": lambda: path.symlink_to(path.rename(path.with_name("elsewhere"))),
    }[harm]()
    reboot(fleet, node)
    fleet.check(node)
    assert "the node lost its state" in node.in_slurm.reason
    assert "xid-79" in names(fleet.json("node", "n1"))


def test_an_upgrade_by_a_new_image_keeps_what_the_first_releases_report_held(fleet):
    fleet.directory.mkdir()
    shutil.copy(OLD_REPORT, fleet.directory)
    before = fleet.json("node", "n1")["events"]
    with mock.patch("slurm_gpuhealth.export.report_past.window_start", return_value=0):
        fleet.node()
    assert before and fleet.json("node", "n1")["events"][: len(before)] == before
