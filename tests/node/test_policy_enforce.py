"""policy.enforce: the listed checks act and all else observes, on the in-memory Slurm."""

import pytest

from slurm_gpuhealth.hooks.prolog import dry_run_config
from slurm_gpuhealth.node.busy import gpu_busy
from slurm_gpuhealth.node.check import check_node
from slurm_gpuhealth.node.settings import open_context, working_settings
from slurm_gpuhealth.state import reports
from tests.node.test_over_time import (
    FABRIC_STARTS,
    PENDING,
    WIDTH,
    XID_95,
    check_and_recover,
    in_service,
    resets,
    starts_a_job,
)
from tests.support.nvidia_smi import FakeNvidiaSmi
from tests.support.running_job import RunningJob
from tests.test_safety_guards import fail_with_a_gpu_error

CURED = "2.remap_pending=0"


@pytest.fixture
def node(simulation):
    node = simulation.node()
    enforce(node, "remap-pending", "xid-79")
    node.periodic()
    return node


def enforce(node, *checks):
    node.configure(policy={"mode": "observe", "enforce": list(checks)})


def would(node, what):
    return [each.detail["check"] for each in node.events("action") if each.name == f"would-{what}"]


def fails_with(node, *xids):
    """Run a job that ends through these Xids, and return it."""
    job = RunningJob(node)
    for code in xids:
        node.xid(code, 2, XID_95)
    node.slurm.finish_job(job.id, status=1)
    node.epilog(job.id)
    return job


def test_an_unlisted_check_is_only_recorded_and_asks_nothing_of_slurm(node):
    node.nvml(WIDTH, "1.link.7=0", FABRIC_STARTS)
    node.slurm.calls.clear()
    began = node.clock.time()
    assert starts_a_job(node) and node.clock.time() == began
    assert not [call for call in node.slurm.calls if call[0] != "job"]
    assert not check_and_recover(node) and not node.notifications
    assert sorted(would(node, "drain")) == ["fabric", "nvlink-down", "pcie-width"]
    assert sorted(would(node, "stop")) == ["fabric", "nvlink-down", "pcie-width"]


def test_a_listed_check_drains_stops_and_recovers_beside_an_unlisted_one(node):
    smi = FakeNvidiaSmi(node, [CURED])
    node.configure(recovery={"reset": True, "reboot": True}, paths={"fleet": str(node.root / "f")})
    node.nvml(PENDING, "1.width=8")
    assert not starts_a_job(node)
    assert "remap-pending GPU2" in node.in_slurm.reason and "more" not in node.in_slurm.reason
    assert not check_and_recover(node) and len(resets(smi)) == 1 and starts_a_job(node)
    assert would(node, "drain") == ["pcie-width"] and node.notifications
    node.periodic()
    (report,) = reports.read_all(str(node.root / "f"))
    assert (report.observing, report.would_drain) == (True, "pcie-width")
    assert [fault.name for fault in report.faults].count("remap-pending") == 1


def test_a_drain_for_another_gpu_does_not_let_an_unlisted_check_stop_a_job(node):
    node.nvml(PENDING, "1.retire_pending=1", "1.width=8")
    assert starts_a_job(node, gpus=[1]) and node.in_slurm.drained


def test_a_latched_fault_drains_once_its_own_check_is_listed(node):
    node.xid(95, 2, XID_95)
    node.xid(119, 1)
    assert starts_a_job(node)
    node.clock.sleep(3 * 86400)
    enforce(node, "pcie-width")
    assert not check_and_recover(node)
    enforce(node, "xid-95")
    with node.context() as context:
        assert [fault.check for fault in check_node(context, None).report.faults] == ["xid-95"]
    assert not starts_a_job(node) and "xid-95 GPU2" in node.in_slurm.reason
    node.slurm.admin_resume("n1")
    assert starts_a_job(node)
    enforce(node, "xid-N")
    assert "xid-119 GPU1" in check_and_recover(node)


def test_a_reset_for_a_listed_check_ends_that_gpus_latched_fault_too(node):
    FakeNvidiaSmi(node, [CURED])
    node.configure(recovery={"reset": True})
    node.xid(95, 2, XID_95)
    node.nvml(PENDING)
    assert not check_and_recover(node)
    node.configure(policy={"mode": "enforce"})
    assert starts_a_job(node) and in_service(node)


def test_a_node_whose_gpu_is_gone_after_the_reboot_stays_out(node):
    node.xid(79, 3)
    assert "xid-79" in check_and_recover(node)
    node.reboot()
    node.nvml("3.lost=1")
    assert "xid-79" in check_and_recover(node)


def test_an_unlisted_critical_fault_does_not_take_a_node_past_the_breaker(node):
    enforce(node, "pcie-width")
    for number in range(2, 14):
        node.slurm.drain(f"n{number}", "gpuhealth: pcie-width GPU0 link is x8; reboot the node")
    node.nvml(WIDTH, PENDING)
    assert starts_a_job(node) and not node.in_slurm.drained


def test_no_job_starts_into_our_own_diagnostic(node):
    with node.context() as context, context.state.lock("dcgm"):
        assert gpu_busy(context) and not starts_a_job(node)
    assert "gpu-busy" in node.in_slurm.reason


@pytest.mark.parametrize(
    ("xids", "listed", "requeued"),
    [([79], "xid-79", True), ([95], "xid-79", False), ([79, 95], "xid-95", True)],
)
def test_only_a_listed_check_requeues_and_tells_the_owner(node, xids, listed, requeued):
    enforce(node, listed)
    job = fails_with(node, *xids)
    told = any("gpuhealth" in path.read_text() for path in node.root.glob(f"{job.output.name}*"))
    assert (job.in_slurm.restarts, told) == (requeued, requeued)
    assert would(node, "requeue") == ([] if requeued else ["xid-95"])


def test_a_running_job_is_requeued_only_for_a_listed_check(node):
    node.configure(watch={"on_fault": "requeue"})
    job = RunningJob(node)
    node.xid(119, 0)
    job.run(10)
    assert (job.in_slurm.state, job.told, node.notifications) == ("RUNNING", [], [])
    assert would(node, "requeue") == ["xid-119"]
    node.xid(79, 1)
    job.run(5)
    assert job.in_slurm.restarts == 1 and job.told


def test_a_hang_is_only_recorded(node):
    node.configure(watch={"on_hang": "requeue"})
    job = RunningJob(node)
    job.wait_in_nccl()
    job.run(20)
    assert would(node, "requeue") == ["job-hang"]
    assert (job.in_slurm.state, job.told, node.notifications) == ("RUNNING", [], [])


def test_a_suspicion_starts_no_diagnostic(node):
    fail_with_a_gpu_error(node)
    assert in_service(node)
    node.configure(policy={"mode": "enforce"})
    fail_with_a_gpu_error(node)
    assert "diagnosing" in node.in_slurm.reason


def test_the_jobs_of_a_day_are_recorded_up_to_a_limit(node, monkeypatch):
    monkeypatch.setattr("slurm_gpuhealth.node.observed._JOBS_A_DAY", 2)
    node.nvml(WIDTH)
    assert all(starts_a_job(node) for _ in range(3))
    assert (len(would(node, "stop")), len(would(node, "drain"))) == (2, 1)
    node.clock.sleep(86401)
    assert starts_a_job(node)
    assert (len(would(node, "stop")), len(would(node, "drain"))) == (3, 2)


@pytest.mark.parametrize("ran_before", [True, False])
@pytest.mark.parametrize(
    "slip", [('"xid-79"', '"xid79"'), ("[limits]", "[limts]"), ("mode", "mod")]
)
def test_a_bad_config_enforces_no_check(machine, monkeypatch, slip, ran_before):
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    machine.configure(limits={"file_seconds": 4})
    enforce(machine, "remap-pending", "xid-79")
    file = str(machine.config_file)
    assert not (open_context(file).config if ran_before else working_settings(file)).observing
    machine.config_file.write_text(machine.config_file.read_text().replace(*slip))
    assert working_settings(file).problem and working_settings(file).observing


def test_a_dry_run_enforces_no_check(node, tmp_path):
    with node.context() as context:
        assert dry_run_config(context.config, str(tmp_path)).observing
