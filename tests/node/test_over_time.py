"""States that pass, admins at work, Slurm's own drains and the breaker, on simulated nodes."""

from unittest import mock

import pytest

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.finding import MAX_LENGTH, Finding
from slurm_gpuhealth.model.slurm import SlurmUnreachable
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.node.drain_rules import reason_of, with_faults
from slurm_gpuhealth.recovery.admin import Refused, resume_node
from slurm_gpuhealth.state.files import RESETTING
from tests.support.local_node import script
from tests.support.nvidia_smi import FakeNvidiaSmi
from tests.support.simulation import Killed
from tests.test_safety_guards import fail_with_a_gpu_error

PENDING, FABRIC_STARTS, WIDTH = "2.remap_pending=1", "fabric_state=2", "2.width=8"
MISMATCH = "init=!18"
ADMIN = "swapping a fan"
XID_95 = "pid=7, name=python, Uncontained: FBHUB. RST: Yes, D-RST: No"


@pytest.fixture
def node(simulation):
    node = simulation.node()
    node.periodic()
    return node


def starts_a_job(node, gpus=None):
    job_id = node.slurm.start_job(node.name)
    started = node.prolog(job_id, gpus)
    if started:
        node.slurm.finish_job(job_id)
    node.epilog(job_id, gpus)
    return started


def check_and_recover(node, seconds=3600):
    node.periodic()
    node.work(seconds)
    return node.in_slurm.reason


def boot(node, uptime=40):
    node.reboot()
    node.write("uptime", f"{uptime}.00 1.00", under=node.proc)


def in_service(node):
    return node.slurm.takes_jobs(node.name) and not (node.state / "case.json").exists()


def resets(smi):
    return [call for call in smi.calls if call.startswith("--gpu-reset")]


def levels(node):
    return [int(call[call.index("-r") + 1]) for call in node.dcgmi.calls]


def mount_check(node):
    mounted = node.root / "mounted"
    node.configure(
        scripts={"mount": {"command": [script(node.root / "m.sh", f"test -e {mounted}")]}}
    )
    return mounted


# A state that passes is not a fault.

PASSING = {
    "fabric": ([FABRIC_STARTS], 5000),
    "links after a boot": (["link=0"], 40),
    "links while the fabric starts": (["link=0", FABRIC_STARTS], 5000),
    "driver after a boot": (["init=!9"], 40),
    "Blackwell's link recovery": (["name=NVIDIA B200", "2.link=0"], 5000),
    "Drain P2P": (["2.recovery=3"], 5000),
}


@pytest.mark.parametrize("state", PASSING)
def test_a_state_that_passes_costs_no_diagnostic_strike_or_notification(node, state):
    lines, uptime = PASSING[state]
    for _ in range(4):
        boot(node, uptime)
        node.nvml(*lines)
        node.periodic()
        assert node.in_slurm.reason.endswith("[waiting for it to clear]")
        began = node.clock.time()
        node.clock.after(47, node.heal)
        node.work()
        assert in_service(node) and node.clock.time() - began < 55
    assert (node.dcgmi.calls, node.events("fault"), node.notifications) == ([], [], [])


@pytest.mark.parametrize(("seconds", "starts"), [(2, True), (60, False)])
def test_the_prolog_waits_briefly_and_else_requeues(node, seconds, starts):
    node.nvml(FABRIC_STARTS)
    node.clock.after(seconds, node.heal)
    assert starts_a_job(node) is starts
    assert (node.in_slurm.drained, node.slurm.runnable_jobs()) == (
        not starts,
        [] if starts else [1],
    )
    node.work()
    assert in_service(node)


def test_a_script_that_fails_once_lets_the_job_start(node):
    node.clock.after(0.5, mount_check(node).touch)
    assert starts_a_job(node) and in_service(node)


def test_a_state_that_outlasts_its_time_is_a_fault(node):
    node.nvml(FABRIC_STARTS)
    node.periodic()
    node.work(590)
    assert node.notifications == []
    assert check_and_recover(node).endswith("check nvidia-fabricmanager and its log")
    assert [note.event for note in node.notifications] == ["drain"]


def test_a_state_that_keeps_returning_is_a_fault_even_if_prologs_wait_it_out(node):
    for _ in range(4):
        node.nvml("2.recovery=3")
        node.clock.after(1.5, node.heal)
        assert starts_a_job(node)
    node.nvml("2.recovery=3")
    assert not starts_a_job(node)
    assert "5 times in 6 h" in node.in_slurm.reason


def test_a_fault_behind_a_passing_state_is_not_released_with_it(node):
    node.nvml(FABRIC_STARTS)
    node.periodic()
    node.clock.after(5, lambda: node.xid(95, 1, XID_95))
    node.clock.after(9, node.heal)
    node.work()
    assert node.in_slurm.reason.startswith("gpuhealth: xid-95 GPU1")


def test_a_fabric_that_starts_after_our_reboot_is_no_failed_repair(node):
    node.configure(recovery={"reboot": True})
    node.xid(79, 2, "GPU has fallen off the bus.")
    check_and_recover(node, 30)
    boot(node)
    node.slurm.boot("n1")
    node.nvml(FABRIC_STARTS)
    node.clock.after(47, node.heal)
    assert (check_and_recover(node), levels(node)) == ("", [3])


# Whose node it is.


def test_in_maintenance_there_is_no_repair_diagnostic_or_strike(node):
    node.configure(recovery={"reset": True, "reboot": True})
    smi = FakeNvidiaSmi(node)
    node.slurm.set_flag("n1", "MAINTENANCE")
    for lines in ([MISMATCH], ["init=0", "2.link=0"]):
        node.nvml(*lines)
        assert check_and_recover(node)
    assert not (smi.calls or node.dcgmi.calls or node.events("fault") or node.notifications)
    assert not node.in_slurm.rebooting
    node.heal()
    node.slurm.set_flag("n1", "MAINTENANCE", False)
    assert check_and_recover(node) == ""


def test_the_reason_of_an_admins_reboot_stays(node):
    job_id = node.slurm.start_job("n1")
    node.slurm.admin_reboot("n1", "new kernel", drain=False)
    node.nvml("2.remap_failed=1")
    assert (check_and_recover(node, 60), node.in_slurm.drained) == ("new kernel", True)
    node.slurm.finish_job(job_id)
    node.epilog(job_id)
    boot(node)
    node.slurm.boot("n1")
    assert check_and_recover(node).startswith("gpuhealth: remap-failed")


def test_a_fault_under_an_admins_drain_is_told_counted_and_kept(node):
    node.slurm.admin_drain("n1", ADMIN)
    node.xid(95, 2, XID_95)
    assert check_and_recover(node) == check_and_recover(node) == ADMIN
    (told,) = node.notifications
    assert "xid-95 GPU2" in told.text and ADMIN in told.text
    node.slurm.admin_resume("n1")
    assert not starts_a_job(node)
    assert node.in_slurm.reason.startswith("gpuhealth: xid-95 GPU2")
    assert len(node.events("fault")) == 1
    node.slurm.admin_resume("n1")
    assert starts_a_job(node)


@pytest.mark.parametrize("first", ["periodic", "work"])
def test_a_fault_that_an_admin_repaired_under_their_drain_is_over(node, first):
    node.slurm.admin_drain("n1", ADMIN)
    node.nvml(PENDING)
    check_and_recover(node)
    node.heal()
    node.slurm.admin_resume("n1")
    getattr(node, first)()
    assert in_service(node) and not [call for call in node.slurm.calls if call[0] == "drain"]


@pytest.mark.parametrize("first", ["periodic", "work"])
def test_a_resume_forgives_only_what_the_reason_showed(node, first):
    node.xid(95, 2, XID_95)
    node.xid(154, 2, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)")
    node.xid(95, 3, XID_95)
    assert check_and_recover(node).startswith("gpuhealth: xid-95 GPU2")
    node.slurm.admin_resume("n1")
    getattr(node, first)()
    assert node.in_slurm.reason.startswith("gpuhealth: xid-95 GPU3")
    assert "more" not in node.in_slurm.reason and len(node.events("fault")) == 2
    assert not any("in service" in note.text for note in node.notifications)


def test_a_kill_after_a_resume_loses_no_fault_that_the_reason_hid(node):
    node.xid(95, 2, XID_95)
    node.xid(95, 3, XID_95)
    node.periodic()
    node.slurm.admin_resume("n1")
    with mock.patch("slurm_gpuhealth.state.files.State.save_drain_record", side_effect=Killed):
        node.periodic()
    assert not starts_a_job(node, [3])


def test_a_resume_does_not_forgive_a_line_that_came_after_the_repair(node):
    node.xid(79, 2, "GPU has fallen off the bus.")
    node.periodic()
    boot(node)
    node.periodic()
    node.slurm.admin_resume("n1")
    node.xid(79, 2, "GPU has fallen off the bus.")
    assert not starts_a_job(node)


def test_a_passing_state_does_not_revive_a_fault_that_an_admin_repaired(node):
    node.slurm.admin_drain("n1", ADMIN)
    node.xid(95, 2, XID_95)
    node.periodic()
    boot(node)
    node.nvml(FABRIC_STARTS)
    node.slurm.admin_resume("n1")
    node.clock.after(47, node.heal)
    assert (check_and_recover(node), node.dcgmi.calls) == ("", [])


@pytest.mark.parametrize("rebooted", [False, True])
def test_a_fault_from_observe_mode_drains_once_it_ends(node, rebooted):
    node.configure(policy={"mode": "observe"})
    node.xid(95, 2, XID_95)
    assert starts_a_job(node) and in_service(node)
    if rebooted:
        node.reboot()
    node.configure(policy={"mode": "enforce"})
    assert starts_a_job(node) is rebooted
    node.slurm.admin_resume("n1")
    assert starts_a_job(node)


@pytest.mark.parametrize("faulty", [True, False])
@pytest.mark.parametrize(
    ("reason", "slurms"),
    [
        ("Kill task failed", True),
        ("Kill task failed (JobId=1 StepId=batch)", True),
        ("gres/gpu count reported lower than configured (3 < 4)", True),
        ("Kill task failed, Dana is on it", False),
    ],
)
def test_slurms_own_drain_is_adopted_with_evidence_of_a_gpu(node, reason, slurms, faulty):
    node.configure(recovery={"reboot": True})
    node.slurm.admin_drain("n1", reason)
    if faulty:
        node.xid(79, 2, "GPU has fallen off the bus.")
    assert (check_and_recover(node, 30) != reason) is node.in_slurm.rebooting is (slurms and faulty)


def test_a_script_is_no_evidence_of_a_gpu(node):
    mount_check(node)
    node.slurm.admin_drain("n1", "Kill task failed")
    check_and_recover(node)
    node.clock.sleep(3600)
    assert check_and_recover(node) == "Kill task failed"


def test_the_wait_for_a_job_that_cannot_be_killed_ends_in_a_notification(node):
    node.configure(recovery={"reboot": True})
    job_id = node.slurm.start_job("n1")
    node.xid(79, 2, "GPU has fallen off the bus.")
    node.slurm.cancel_job(job_id)
    assert check_and_recover(node).endswith("power-cycle the node")
    assert "power-cycle" in node.notifications[-1].text and node.recovery_state == "needs-person"
    assert not node.in_slurm.rebooting


def test_a_long_wait_for_a_running_job_is_told(node):
    node.configure(recovery={"reset": True})
    node.slurm.start_job("n1")
    node.nvml(PENDING)
    check_and_recover(node, 5 * 3600)
    assert node.notifications == []
    node.work(2 * 3600)
    assert [note.event for note in node.notifications] == ["stuck"]


@pytest.mark.parametrize("return_to_service", [0, 2])
@pytest.mark.parametrize("by", ["us", "an admin"])
def test_a_slow_boot_ends_in_a_validated_node_in_service(node, return_to_service, by):
    node.slurm.return_to_service = return_to_service
    (node.root / "slurm.conf").write_text(f"ReturnToService={return_to_service}\n")
    node.more_env["SLURM_CONF"] = str(node.root / "slurm.conf")
    node.configure(recovery={"reboot": by == "us"})
    node.xid(79, 2, "GPU has fallen off the bus.")
    reason = check_and_recover(node, 20)
    if by == "an admin":
        node.slurm.admin_reboot("n1", reason)
    node.clock.sleep(400)
    node.reboot()
    node.slurm.boot("n1")
    if return_to_service:
        assert not starts_a_job(node)
    check_and_recover(node)
    assert in_service(node) and levels(node) == [3]


def test_after_a_power_cycle_people_hear_that_the_node_is_still_down(node):
    node.xid(79, 2, "GPU has fallen off the bus.")
    check_and_recover(node)
    node.reboot()
    node.slurm.boot("n1")
    assert "(scontrol update nodename=n1 state=resume)" in check_and_recover(node)
    check_and_recover(node)
    assert (node.in_slurm.down, node.in_slurm.drained, node.recovery_state) == (
        True,
        False,
        "needs-person",
    )
    assert [note.event for note in node.notifications] == ["drain", "needs-person"]
    node.slurm.admin_resume("n1")
    assert starts_a_job(node) and in_service(node)


def test_a_fault_that_returns_while_the_node_is_down_is_not_called_healthy(node):
    node.nvml(PENDING)
    check_and_recover(node)
    node.heal()
    node.reboot()
    node.slurm.boot("n1")
    assert "healthy again" in check_and_recover(node)
    node.nvml(PENDING)
    assert "healthy again" not in check_and_recover(node) and node.in_slurm.drained


def test_a_node_with_an_invalid_registration_asks_for_a_restart_of_slurmd(node):
    node.nvml(PENDING)
    check_and_recover(node)
    node.heal()
    node.slurm.set_flag("n1", "INVALID_REG")
    assert "(systemctl restart slurmd)" in check_and_recover(node)
    node.slurm.set_flag("n1", "INVALID_REG", False)
    assert check_and_recover(node) == ""


def test_a_dead_node_gives_back_its_turn_to_reboot(node):
    node.configure(recovery={"reboot": True, "max_reboots_at_once": 1})
    node.slurm.admin_reboot("n2", "gpuhealth: xid-79 GPU0 fell off; reboot the node [rebooting]")
    node.xid(79, 2, "GPU has fallen off the bus.")
    assert check_and_recover(node, 30).endswith("[waits its turn to reboot]")
    node.clock.sleep(3700)
    assert "[rebooting]" in check_and_recover(node, 30)
    assert sum("n2 has not come back" in note.text for note in node.notifications) == 1


@pytest.mark.parametrize("work", ["reset", "diagnostic"])
@pytest.mark.parametrize(("seconds", "starts"), [(1, True), (60, False)])
def test_no_job_starts_during_a_reset_or_while_dcgm_stops(node, work, seconds, starts):
    with node.context() as context:
        lock = context.state.lock("worker" if work == "reset" else "dcgm")
        assert lock.__enter__() and (work != "reset" or context.state.set_flag(RESETTING))
    node.clock.after(seconds, lock.__exit__)
    assert starts_a_job(node) is starts
    assert node.in_slurm.reason.startswith("gpuhealth: gpu-busy") is not starts
    if work == "reset":
        node.clock.sleep(60)
    node.work(30)
    assert in_service(node) is (starts or work == "reset")
    node.work()
    assert in_service(node) and not node.notifications


@pytest.mark.parametrize("force", [False, True])
def test_resume_is_refused_in_the_middle_of_a_reset(node, force):
    node.xid(95, 2, XID_95)
    node.periodic()
    with node.context() as context, context.state.lock("worker"):
        context.state.set_flag(RESETTING)
        with pytest.raises(Refused, match="middle of a GPU reset"):
            resume_node(context, "n1", force)
    assert node.in_slurm.drained


def test_a_reset_that_could_not_run_is_not_said_to_have_run(node):
    node.configure(recovery={"reset": True})
    FakeNvidiaSmi(node, status=255)
    node.nvml(PENDING)
    assert check_and_recover(node).endswith("[the reset failed: scontrol reboot n1]")


def test_a_second_gpus_fault_gets_its_own_reset(node):
    node.configure(recovery={"reset": True})
    smi = FakeNvidiaSmi(node)
    node.nvml(PENDING)
    assert "a reset did not fix it" in check_and_recover(node)
    node.heal()
    node.xid(95, 1, XID_95)
    assert check_and_recover(node) == ""
    assert resets(smi) == ["--gpu-reset -i 2", "--gpu-reset -i 1"]


def test_a_reset_of_all_gpus_restarts_fabric_manager(node):
    node.configure(recovery={"reset": True})
    smi = FakeNvidiaSmi(node)
    node.nvml("name=Tesla V100-SXM3-32GB", "links=6", PENDING)
    check_and_recover(node)
    verbs = ("stop --job-mode=ignore-requirements", "start")  # slurmd may require it
    stop, start = (f"systemctl {verb} -- nvidia-fabricmanager" for verb in verbs)
    assert [call for call in smi.calls if "is-active" not in call] == [stop, "--gpu-reset", start]


# The proof fits the fault.


@pytest.mark.parametrize(("fault", "expected"), [(PENDING, [3]), (MISMATCH, [1]), ("mount", [])])
def test_dcgm_runs_once_at_the_level_that_fits(node, fault, expected):
    repair = mount_check(node).touch if fault == "mount" else node.heal
    if fault != "mount":
        node.nvml(fault)
    for _ in range(3):
        assert check_and_recover(node)
    assert node.recovery_state == "needs-person" and len(node.notifications) == 1
    repair()
    assert (check_and_recover(node), levels(node)) == ("", expected)


def test_the_advice_moves_on_as_steps_fail(node):
    node.nvml(WIDTH)
    advice = [check_and_recover(node)]
    for _ in range(2):
        node.reboot()
        advice.append(check_and_recover(node))
    assert "(scontrol reboot n1)" in advice[0]
    assert "; reseat the GPU [" in advice[1] and "; replace the GPU (RMA) [" in advice[2]
    assert len(node.notifications) == 3
    node.reboot()
    node.heal()
    assert check_and_recover(node) == ""


def test_a_failed_diagnostic_needs_a_person_and_says_so(node):
    node.nvml(PENDING)
    check_and_recover(node)
    node.heal()
    node.dcgmi.behave("fail", gpu=2)
    assert check_and_recover(node) == check_and_recover(node) != ""
    assert [note.event for note in node.notifications] == ["drain", "needs-person"]
    assert "DCGM" in node.notifications[1].text and node.recovery_state == "needs-person"


@pytest.mark.parametrize("fault", [WIDTH, PENDING])
def test_a_fault_takes_checks_pass_out_of_the_reason(node, fault):
    node.dcgmi.path.unlink()
    node.nvml(PENDING)
    check_and_recover(node)
    node.heal()
    assert "checks pass" in check_and_recover(node)
    node.nvml(fault)
    reason = check_and_recover(node)
    assert "checks pass" not in reason and "gpuhealth resume" not in reason


@pytest.mark.parametrize("event", ["drain", "stuck"])
def test_a_kill_just_before_a_notification_does_not_lose_it(node, event):
    node.configure(recovery={"reset": event == "stuck"})
    FakeNvidiaSmi(node)
    node.nvml(PENDING)
    with mock.patch("slurm_gpuhealth.state.queue.queue_notification", side_effect=Killed):
        check_and_recover(node)
    check_and_recover(node)
    assert [note.event for note in node.notifications] == [event]


def test_a_command_in_a_reason_is_never_cut():
    config = Config(node="a-long-name-for-a-node-" * 2)
    for repair, command in (("reset", "--allow reset)"), ("reboot", f"reboot {config.node})")):
        fault = Finding("xid-95", "fail", 7, "m" * 300, "a" * 300, repair, observable=False)
        record = with_faults(None, [fault], Snapshot(), config, 0)._replace(step="s" * 70)
        reason = reason_of(record, config)
        assert command in reason and reason.endswith("]") and len(reason) <= MAX_LENGTH


def test_linked_v100s_are_not_told_to_reset_one_gpu(node):
    node.nvml("name=Tesla V100-SXM2-32GB", "links=6", PENDING)
    assert "(gpuhealth recover --run --allow reset)" in check_and_recover(node)


# The cluster survives our mistakes.


@pytest.fixture
def cluster(simulation):
    """Eight of 32 nodes are the cap. Seven are drained for hours, so the breaker has forgotten."""
    for number in range(20, 27):
        simulation.slurm.admin_drain(f"n{number}", "gpuhealth: pcie-width GPU0 x8; reseat it")
    simulation.clock.sleep(7200)
    return [simulation.node(name) for name in ("n1", "n2", "n3")]


@pytest.mark.parametrize("fault", [WIDTH, MISMATCH, "init=!999"])
@pytest.mark.parametrize("together", [False, True])
def test_standing_drains_stop_at_the_cap(cluster, fault, together):
    view = cluster[0].slurm.nodes()
    for node in cluster:
        node.nvml(fault)
        if together:  # each sees the cluster as it was before any of them drained
            node.slurm.nodes = lambda: view
        node.periodic()
        vars(node.slurm).pop("nodes", None)
    assert sum(node.in_slurm.drained for node in cluster) == (3 if together else 1)
    for node in reversed(cluster):
        node.work()
    assert [node.in_slurm.drained for node in cluster] == [True, False, False]
    assert starts_a_job(cluster[1]) and in_service(cluster[1])
    assert "the breaker is on" in cluster[0].notifications[-1].text
    told = [] if fault == WIDTH else ["breaker-cap"]
    assert [note.event for note in cluster[1].notifications] == told


@pytest.mark.parametrize("fault", [PENDING, "2.dbe=1", "2.lost=1", "xid"])
def test_a_broken_gpu_drains_past_the_cap(cluster, fault):
    for node in cluster:
        node.periodic()
        node.xid(95, 2, XID_95) if fault == "xid" else node.nvml(fault)
        assert not starts_a_job(node)
        node.work()
    assert all(node.in_slurm.drained for node in cluster)


def test_bad_memory_that_dcgm_finds_drains_past_the_cap(cluster):
    last, suspected = cluster[:2]
    last.nvml(WIDTH)
    check_and_recover(last)
    suspected.periodic()
    suspected.dcgmi.behave("fail", gpu=2)
    suspected.xid(109, 2, "pid=7, name=python, Ch 00000008, errorString CTX SWITCH TIMEOUT")
    assert check_and_recover(suspected).startswith("gpuhealth: dcgm GPU2")


def test_the_cap_does_not_lift_a_drain_that_slurm_began(cluster):
    cluster[0].slurm.admin_drain("n2", "Kill task failed")
    for node in cluster[:2]:
        node.nvml(MISMATCH)
        assert check_and_recover(node).startswith("gpuhealth: driver")


def test_an_xid_that_the_site_raised_stops_at_the_cap(cluster):
    for node in cluster:
        node.configure(checks={"xid-13": "fail"})
        node.periodic()
        node.xid(13, 0, "Graphics Exception: ESR 0x504648=0xc000e")
        node.periodic()
    assert [node.in_slurm.drained for node in cluster] == [True, False, False]


def test_a_rebooted_cluster_does_not_drain_whole_and_starts_no_job_too_soon(cluster):
    for node in cluster:
        node.nvml(FABRIC_STARTS)
        node.periodic()
    assert [node.in_slurm.drained for node in cluster] == [True, False, False]
    assert not starts_a_job(cluster[1])
    for node in cluster:  # our check turns out to be wrong: the state never clears
        node.work(3600)
    assert [node.in_slurm.drained for node in cluster] == [True, False, False]
    assert starts_a_job(cluster[1])


def test_a_node_that_waits_is_not_said_to_be_kept_in_service(cluster):
    waiting, other = cluster[:2]
    waiting.nvml(FABRIC_STARTS)
    waiting.periodic()
    other.nvml(PENDING)
    other.periodic()
    waiting.clock.sleep(700)
    waiting.periodic()
    assert waiting.in_slurm.drained and not waiting.notifications
    check_and_recover(waiting)
    waiting.periodic()
    assert in_service(waiting) and [note.event for note in waiting.notifications] == ["breaker-cap"]


def test_a_node_that_was_resumed_and_booted_does_not_drain_past_the_cap(cluster):
    resumed, other = cluster[:2]
    (resumed.root / "slurm.conf").write_text("ReturnToService=2\n")
    resumed.more_env["SLURM_CONF"] = str(resumed.root / "slurm.conf")
    for node in (resumed, other):
        node.nvml(WIDTH)
    assert check_and_recover(resumed)
    resumed.slurm.admin_resume("n1")
    resumed.reboot()
    assert check_and_recover(other)
    assert not check_and_recover(resumed)


def test_an_xid_drains_though_the_state_could_never_be_written(simulation):
    node = simulation.node()
    node.state.write_text("a file, so that even root can write nothing in it")
    assert starts_a_job(node)
    node.xid(95, 2, XID_95)
    node.slurm.answers = False
    node.periodic()
    node.slurm.answers = True
    assert not starts_a_job(node)
    assert node.in_slurm.reason.startswith("gpuhealth: xid-95 GPU2")
    node.slurm.admin_resume("n1")
    assert starts_a_job(node)


# One thing after another.


def test_xid_after_a_reboot_is_not_taken_for_reset_by_hand(node):
    node.nvml(PENDING)
    check_and_recover(node)
    node.reboot()
    node.heal()
    node.xid(95, 2, XID_95)
    node.periodic()
    with node.context() as context:
        assert context.state.drain_record().latched_faults
    node.work()
    assert node.in_slurm.reason.startswith("gpuhealth: xid-95 GPU2")


def test_an_xid_that_outlasts_a_reset_by_hand_stays_latched(node):
    node.nvml(PENDING)
    node.xid(95, 2, XID_95)
    check_and_recover(node)
    node.heal()
    node.xid(95, 2, XID_95)
    assert check_and_recover(node).startswith("gpuhealth: xid-95 GPU2")
    with node.context() as context, pytest.raises(Refused, match="xid-95"):
        resume_node(context, "n1", force=False)


@pytest.mark.parametrize("hiding", [MISMATCH, "2.lost=1"])
def test_a_fault_has_not_cleared_while_its_gpu_cannot_be_read(node, hiding):
    for answers in ([WIDTH], [WIDTH, hiding], [WIDTH]):
        node.heal()
        node.nvml(*answers)
        node.periodic()
        node.slurm.admin_resume("n1")
    with node.context() as context:
        events = context.past_events(("finding", "cleared", "fault"), 0)
    assert sorted(each.kind for each in events if each.name == "pcie-width") == ["fault", "finding"]


def test_cap_does_not_lift_kill_task_failed(cluster):
    node = cluster[0]
    node.slurm.admin_drain("n27", "gpuhealth: pcie-width GPU0 x8; reseat it")
    node.clock.sleep(5)
    node.slurm.admin_drain("n1", "Kill task failed")
    node.nvml(WIDTH)
    assert check_and_recover(node).startswith("gpuhealth: pcie-width")


def test_busy_node_returns_when_its_mount_does(node):
    node.slurm.start_job("n1")
    mounted = mount_check(node)
    node.periodic()
    node.clock.sleep(700)
    node.periodic()
    mounted.touch()
    assert check_and_recover(node, 7 * 3600) == "", node.notifications


def test_long_maintenance_does_not_notify(node):
    node.slurm.set_flag("n1", "MAINTENANCE")
    node.nvml(MISMATCH)
    check_and_recover(node)
    node.clock.sleep(7 * 3600)
    check_and_recover(node)
    assert node.notifications == []


def test_no_stuck_notification_for_a_node_that_an_admin_took(node):
    node.configure(recovery={"reset": True})
    node.nvml(PENDING)
    node.periodic()
    node.slurm.admin_drain("n1", ADMIN)
    node.heal()
    node.clock.sleep(7 * 3600)
    check_and_recover(node)
    assert node.notifications == []


def test_new_fault_on_the_same_gpu_after_a_reboot(node):
    node.configure(recovery={"reboot": True, "reset": True})
    FakeNvidiaSmi(node)
    node.xid(79, 2, "GPU has fallen off the bus.")
    check_and_recover(node, 30)
    node.reboot()
    node.slurm.boot("n1")
    node.nvml(PENDING)
    reason = check_and_recover(node)
    assert "a reboot did not fix it" not in reason, reason


def test_silent_controller_at_the_reboot_request(node):
    node.configure(recovery={"reboot": True})
    node.xid(79, 2, "GPU has fallen off the bus.")

    def once(*a):
        del node.slurm.reboot
        raise SlurmUnreachable("timeout")

    node.slurm.reboot = once
    reason = check_and_recover(node, 50)
    assert node.in_slurm.rebooting, reason


def test_observe_mode_after_a_reset_that_was_killed(node):
    with node.context() as context:
        context.state.set_flag(RESETTING)
    node.reboot()
    node.configure(policy={"mode": "observe"})
    node.nvml(PENDING)
    for _ in range(3):
        check_and_recover(node)
    assert node.events("finding")


def test_one_dead_node_is_one_notification(simulation):
    simulation.slurm.admin_reboot(
        "n9", "gpuhealth: xid-79 GPU0 fell off; reboot the node [rebooting]"
    )
    simulation.clock.sleep(3700)
    nodes = [simulation.node(f"n{i}") for i in (1, 2, 3, 4)]
    for each in nodes:
        each.configure(recovery={"reboot": True})
        each.periodic()
        each.xid(79, 2, "GPU has fallen off the bus.")
        check_and_recover(each, 20)
    all_ = [n for each in nodes for n in each.notifications]
    assert [note.event for note in all_].count("abandoned") == 1


def test_bracket_does_not_say_checks_pass_while_they_fail(node):
    node.configure(paths={"dcgmi": "/nonexistent"})
    node.nvml(WIDTH)
    check_and_recover(node)
    node.heal()
    first = check_and_recover(node)
    assert "checks pass" in first, first
    node.nvml(WIDTH)
    reason = check_and_recover(node)
    assert "checks pass" not in reason, reason


def test_driver_that_never_loads_respects_the_cap(cluster):
    for each in cluster:
        boot(each)
        each.nvml("init=!9")
        assert not starts_a_job(each)
    cluster[0].clock.sleep(7200)
    for each in cluster:
        each.write("uptime", "7300.00 1.00", under=each.proc)
        check_and_recover(each)
    assert sum(e.in_slurm.drained for e in cluster) == 1, [e.in_slurm.reason for e in cluster]


def test_resume_does_not_forgive_a_new_xid_under_an_admins_reason(node):
    node.xid(95, 2, XID_95)
    check_and_recover(node)
    node.slurm.admin_drain("n1", ADMIN)
    node.reboot()
    check_and_recover(node)
    node.xid(48, 2, "An uncorrectable double bit error (DBE) has been detected on GPU")
    assert check_and_recover(node) == ADMIN
    node.slurm.admin_resume("n1")
    assert not starts_a_job(node), node.notifications


def test_no_back_in_service_notification_while_the_fault_stands(node):
    node.nvml(PENDING)
    check_and_recover(node)
    node.slurm.admin_resume("n1")
    node.work()
    assert node.in_slurm.drained, node.notifications


@pytest.mark.parametrize("fault", [WIDTH, MISMATCH])
def test_a_node_that_the_cap_holds_still_drains_for_a_broken_gpu(cluster, fault):
    for node in cluster:
        node.nvml(fault)
        node.periodic()
    node.heal()
    node.nvml("1.remap_pending=1")
    assert not node.in_slurm.drained and not starts_a_job(node)
    assert node.in_slurm.reason.startswith("gpuhealth: remap-pending GPU1")


def test_a_diagnostic_that_fails_on_every_node_stops_at_the_cap(cluster):
    for node in cluster:
        node.dcgmi.behave("replays", gpu=2)
        fail_with_a_gpu_error(node)
        node.work()
    assert all(node.dcgmi.calls for node in cluster)
    assert [node.in_slurm.drained for node in cluster] == [True, False, False]


@pytest.mark.parametrize(("flag", "seconds"), [("POWERED_DOWN", 700), ("RESERVED", 13 * 3600)])
def test_a_dead_node_gives_back_its_turn_to_diagnose(node, flag, seconds):
    node.configure(dcgm={"max_at_once": 1})
    node.slurm.admin_drain("n2", "gpuhealth: diagnosing job 7 failed; wait for DCGM level 2")
    node.slurm.set_flag("n2", flag)
    fail_with_a_gpu_error(node)
    assert in_service(node)
    node.clock.sleep(seconds)
    fail_with_a_gpu_error(node)
    assert node.in_slurm.drained and [note.event for note in node.notifications] == ["abandoned"]


def test_a_bug_after_the_checks_does_not_let_a_job_start_on_a_fault(node):
    def bug(*call):
        raise Killed

    node.nvml(MISMATCH)
    node.slurm.before_call = bug
    assert not node.prolog(node.slurm.start_job("n1"))


def test_a_passing_state_is_not_over_while_the_gpus_are_unreadable(node):
    node.nvml(FABRIC_STARTS)
    node.periodic()
    node.nvml("init=!4")
    node.work()
    assert node.in_slurm.drained and [note.event for note in node.notifications] == ["stuck"]


def test_a_wait_outlasts_the_job_that_it_stopped(node):
    node.nvml(FABRIC_STARTS)
    job_id = node.slurm.start_job("n1")
    assert not node.prolog(job_id)
    node.heal()
    node.work(30)
    assert node.in_slurm.drained  # else Slurm's "Prolog error" could come after our UNDRAIN
    node.epilog(job_id)
    node.work(30)
    assert in_service(node)


@pytest.mark.parametrize(("seconds", "lifted"), [(15, True), (1800, False)])
def test_a_prolog_error_that_slurmd_repeats_does_not_strand_the_node(node, seconds, lifted):
    node.nvml(FABRIC_STARTS)
    job_id = node.slurm.start_job("n1", batch=False)
    assert not node.prolog(job_id)
    node.epilog(job_id)
    node.heal()
    node.work()
    node.clock.sleep(seconds)
    node.slurm.admin_drain("n1", "Prolog error")
    node.periodic()
    assert in_service(node) is lifted


def test_a_node_that_is_left_down_after_its_diagnostic_is_not_abandoned(simulation):
    down, other = simulation.node("n1"), simulation.node("n2")
    fail_with_a_gpu_error(down)
    down.slurm.admin_down("n1", down.in_slurm.reason)
    down.work()
    down.clock.sleep(13 * 3600)
    fail_with_a_gpu_error(other)
    assert down.in_slurm.reason.endswith("but DOWN]") and not other.notifications
    down.nvml(PENDING)
    assert check_and_recover(down).startswith("gpuhealth: remap-pending GPU2")
