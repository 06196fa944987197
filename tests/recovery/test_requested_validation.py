"""resume and resume --validate, from a login node, on simulated nodes."""

from unittest import mock

import pytest

from slurm_gpuhealth.checks.external import NETWORK_SLOW
from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.node.drain import drain_manually
from slurm_gpuhealth.recovery import requested_validation
from tests.node.test_over_time import MISMATCH, PENDING, XID_95, in_service, levels
from tests.support.simulation import Killed

UPGRADE = "driver upgrade"
RUN_TEST = "slurm_gpuhealth.recovery.requested_validation.run_test"


@pytest.fixture
def node(fleet):
    return fleet.node()


@pytest.fixture
def asked(fleet, node):
    """A node under an admin's drain, whose validation has been asked for."""
    fleet.run("drain", "-w", "n1", "--reason", UPGRADE)
    assert "n1: tests itself once it is idle" in fleet.run("resume", "--validate", "n1")
    assert node.in_slurm.reason == UPGRADE
    return node


def during_the_test(action):
    from slurm_gpuhealth.recovery.validate import run_test

    return mock.patch(RUN_TEST, lambda *arguments: action() or run_test(*arguments))


def test_an_upgrade_is_drained_validated_and_returned_without_a_word(fleet, node):
    fleet.run("drain", "n1", "--reason", UPGRADE)
    node.nvml(MISMATCH)
    fleet.check(node)
    (during,) = fleet.json("status", "-w", "n1")["nodes"]
    assert during["status"] == "fail" and during["reason"].startswith(f"{UPGRADE}; also driver ")
    node.heal()
    fleet.check(node)
    (after,) = fleet.json("status", "-w", "n1")["nodes"]
    assert (after["status"], after["reason"]) == ("warn", UPGRADE)
    assert "--validate tests and returns it" in fleet.run("resume", "n1", status=1)
    fleet.run("resume", "--validate", "-w", "n1")
    assert "ann asked for a validation: it waits for the node's next check" in fleet.run("status")
    fleet.check(node, node)
    assert in_service(node) and levels(node) == [3] and node.notifications == []
    assert "DCGM level 3 pass, as ann asked" in fleet.run("history", "-w", "n1")
    assert "asked for" not in fleet.run("status")


def test_it_waits_for_jobs_a_reboot_and_a_state_that_passes(fleet, node):
    job = fleet.slurm.start_job("n1")
    fleet.run("drain", "n1", "--reason", UPGRADE)
    fleet.run("resume", "--validate", "--level=1", "n1")
    fleet.check(node)
    assert "it waits, since jobs run on it" in fleet.run("node", "n1")
    fleet.slurm.finish_job(job)
    fleet.slurm.end_epilog(job)
    fleet.slurm.admin_reboot("n1", UPGRADE)
    fleet.check(node)
    assert "it is to reboot" in fleet.run("node", "n1")
    fleet.boot(node)
    node.nvml("fabric_state=2")
    fleet.check(node)
    assert "fabric may still clear" in fleet.run("node", "n1") and levels(node) == []
    node.heal()
    fleet.check(node)
    assert in_service(node) and levels(node) == [1]


def test_a_node_that_its_power_cycle_left_down_returns(fleet, asked):
    fleet.boot(asked)
    assert asked.in_slurm.down
    fleet.check(asked)
    assert in_service(asked)


FAILURES = {
    "remap-pending GPU2": lambda node: node.nvml(PENDING),
    "xid-95 GPU1": lambda node: node.xid(95, 1, XID_95),
    "dcgm GPU3": lambda node: node.dcgmi.behave("fail", gpu=3),
    "its test was inconclusive": lambda node: node.dcgmi.behave("crash"),
    "the checks pass, but there is no DCGM": lambda node: node.dcgmi.path.unlink(),
    "slurmd must register again": lambda node: node.slurm.set_flag("n1", "INVALID_REG"),
}


@pytest.mark.parametrize("why", FAILURES)
def test_a_node_that_fails_keeps_the_admins_reason_and_people_hear_why(fleet, asked, why):
    FAILURES[why](asked)
    with mock.patch("slurm_gpuhealth.recovery.validate._has_own_test", return_value=False):
        fleet.check(asked, asked)
    assert (asked.in_slurm.drained, asked.in_slurm.reason) == (True, UPGRADE)
    assert f"it stays drained: {why}" in fleet.run("status")
    assert why in asked.notifications[-1].text and len(asked.dcgmi.calls) <= 1


def test_what_dcgm_found_is_cleared_only_by_as_deep_a_test(fleet, asked):
    asked.dcgmi.behave("fail", gpu=3)
    fleet.check(asked)
    assert len(asked.notifications) == 1
    asked.dcgmi.behave("pass")
    for level, returns in (("--level=1", False), ("--level=3", True)):
        fleet.run("resume", "--validate", level, "n1")
        fleet.check(asked)
        assert in_service(asked) is returns


MEANWHILE = {
    "xid-95 GPU1": lambda node: node.xid(95, 1, XID_95),
    "it was drained anew": lambda node: node.slurm.admin_drain("n1", "swapping a fan"),
    "it was set DOWN": lambda node: node.slurm.admin_down("n1", f"{UPGRADE} : Not responding"),
    "does not answer": lambda node: setattr(node.slurm, "answers", False),
}


@pytest.mark.parametrize("why", MEANWHILE)
def test_what_happens_during_the_test_counts(fleet, asked, why):
    with during_the_test(lambda: MEANWHILE[why](asked)):
        fleet.check(asked)
    fleet.slurm.answers = True
    fleet.check(asked)
    assert asked.in_slurm.drained and why in asked.events("action")[-1].message
    assert len(asked.dcgmi.calls) == 1


def test_a_fault_that_another_hook_reads_at_the_last_moment_is_not_erased(fleet, asked):
    real = requested_validation._return

    def late(*arguments):
        asked.xid(95, 1, XID_95)
        asked.periodic()
        real(*arguments)

    with mock.patch.object(requested_validation, "_return", late):
        fleet.check(asked)
    assert asked.in_slurm.drained and "it stays drained: xid-95" in fleet.run("status")


def test_a_range_leaves_out_a_colleagues_drain_and_a_hold(fleet):
    nodes = [fleet.node(f"n{number}") for number in (1, 2, 3, 4)]
    fleet.slurm.admin_drain("n1", "coolant leak")
    nodes[1].nvml("2.remap_failed=1")
    fleet.check(nodes[1])
    nodes[1].heal()
    fleet.run("drain", "n[3-4]", "--reason", UPGRADE)
    for _ in range(2):  # the second time, the others are back
        said = fleet.run("resume", "--validate", "--level=1", "n[1-4]", status=1)
        assert "n1: left out, as most of the set is not drained for this: coolant leak" in said
        fleet.check(*nodes)
        assert [node.in_slurm.drained for node in nodes] == [True, True, False, False]
    fleet.run("resume", "--validate", "--level=1", "n2")
    fleet.check(nodes[1])
    assert in_service(nodes[1]) and levels(nodes[1])[-1] == 3


def test_in_observe_mode_a_latched_fault_shows_and_a_test_that_passes_clears_dcgms(fleet, asked):
    asked.configure(policy={"mode": "observe"})
    for outcome in ("fail", "pass"):
        asked.dcgmi.behave(outcome, gpu=3)
        fleet.run("resume", "--validate", "n1")
        fleet.check(asked)
        assert in_service(asked) is (outcome == "pass")
    asked.xid(95, 1, XID_95)
    fleet.check(asked, asked)
    (node,) = fleet.json("status", "-w", "n1")["nodes"]
    assert (node["status"], node["cause"]) == ("fail", "xid-95")


@pytest.mark.parametrize("reason", [UPGRADE, "swapping a fan"])
def test_a_later_drain_is_not_tested_or_lifted(fleet, asked, reason):
    fleet.run("resume", "n1", "--force")
    fleet.clock.sleep(DAY)
    fleet.run("drain", "n1", "--reason", reason)
    fleet.check(asked, asked)
    assert (asked.in_slurm.reason, levels(asked)) == (reason, [])


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_test_that_takes_the_node_down_is_not_run_again(fleet, asked, mode):
    with mock.patch(RUN_TEST, side_effect=Killed):
        fleet.check(asked)
    (fleet.directory / ".state/n1.json").chmod(mode)
    fleet.boot(asked, diskless=True)
    fleet.check(asked, asked)
    assert levels(asked) == [] and "cut its test short" in fleet.run("node", "n1")


@pytest.mark.parametrize("taken", [False, True])
def test_a_request_expires(fleet, node, taken):
    job = fleet.slurm.start_job("n1")
    fleet.run("drain", "n1", "--reason", UPGRADE)
    fleet.run("resume", "--validate", "n1")
    fleet.check(*[node] * taken)
    fleet.clock.sleep(8 * DAY)
    fleet.slurm.finish_job(job)
    fleet.slurm.end_epilog(job)
    fleet.check(node)
    assert (node.in_slurm.reason, levels(node)) == (UPGRADE, [])


def test_on_the_node_it_runs_at_once_and_needs_no_fleet_directory(fleet, simulation):
    node = simulation.node()
    fleet.run("drain", "--reason", UPGRADE, on=node)
    node.dcgmi.behave("fail", gpu=3)
    assert "dcgm GPU3" in fleet.run("resume", "--validate", status=1, on=node)
    node.dcgmi.behave("pass")
    assert "n1: back in service" in fleet.run("resume", "--validate", on=node)
    assert in_service(node)
    assert "paths.fleet" in fleet.run("resume", "--validate", "n2", status=2, on=node)


def test_wait_gives_each_nodes_result(fleet, node):
    other = fleet.node("n2")
    other.nvml(PENDING)
    fleet.run("drain", "n[1-2]", "--reason", UPGRADE)
    with mock.patch("slurm_gpuhealth.fleet.requests.sleep", lambda _: fleet.check(node, other)):
        results = fleet.json("resume", "--validate", "--wait", "n[1-3],typo", status=1)["nodes"]
    assert [(each["name"], each["done"], each["message"][:16]) for each in results] == [
        ("n1", True, "back in service:"),
        ("n2", False, "it stays drained"),
        ("n3", True, "in service alrea"),
        ("typo", False, "Slurm has no suc"),
    ]


@pytest.mark.parametrize("where", ["login", "node"])
def test_resume_refuses_an_unreset_xid_95_and_a_forced_one_is_not_called_fine(fleet, node, where):
    node.xid(95, 1, XID_95)
    fleet.check(node)
    on = node if where == "node" else None
    assert "n1 is still faulty (xid-95 GPU1" in fleet.run("resume", "n1", status=1, on=on)
    fleet.run("resume", "--validate", "n1", status=int(on is node), on=on)
    fleet.check(node)
    assert node.in_slurm.drained
    fleet.run("resume", "n1", "--force", on=on)
    fleet.check(node)
    assert in_service(node)
    assert node.notifications[-1].text.endswith("Unless you made one, reset the GPU.")


def test_resume_trusts_no_report_that_is_torn_or_older_than_the_drain(fleet, node):
    node.nvml(PENDING)
    job = fleet.slurm.start_job("n1")
    assert not node.prolog(job)
    assert "older than its drain" in fleet.run("resume", "n1", status=1)
    path = fleet.directory / "n1.json"
    path.write_text('{"format":')
    assert "may still be faulty (no usable report: torn" in fleet.run("resume", "n1", status=1)
    path.unlink()
    assert "may still be faulty (no report)" in fleet.run("resume", "n1", status=1)
    fleet.check(node)
    node.heal()
    with mock.patch("slurm_gpuhealth.node.context.Context.wake_worker"):
        fleet.check(node)
    fleet.slurm.admin_drain("n1", "gpuhealth: xid-95 GPU1 uncontained memory error; reset the GPU")
    assert "older than its drain" in fleet.run("resume", "n1", status=1)
    fleet.login.config_file.write_text("")
    assert "unchecked, since paths.fleet is not set" in fleet.run("resume", "n1")


def test_resume_ends_a_hold_once_no_fault_shows(fleet, node):
    node.nvml("2.remap_failed=1")
    fleet.check(node)
    fleet.run("resume", "n1", status=1)
    node.heal()
    fleet.check(node)
    assert node.in_slurm.reason.endswith("[RMA]")
    fleet.run("resume", "n1")
    fleet.check(node)
    assert in_service(node)


def test_dcgm_does_not_clear_what_a_network_test_found(fleet, node):
    with node.context() as context:
        drain_manually(context, [NETWORK_SLOW.finding("120 GB/s, beside 360")])
    fleet.run("resume", "--validate", "n1")
    fleet.check(node)
    assert node.in_slurm.drained and "network-test --resume" in fleet.run("status")
