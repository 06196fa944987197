"""The figures of what the real hooks record, on the in-memory Slurm. A node has four GPUs."""

import os
import shutil
import time

import pytest

from slurm_gpuhealth.fleet.stats import fleet_stats
from slurm_gpuhealth.fleet.status import overview
from slurm_gpuhealth.model.clock import DAY, HOUR, MINUTE
from slurm_gpuhealth.node.context import load_settings
from slurm_gpuhealth.recovery.request import request_diagnostic
from tests.support.running_job import RunningJob


def near(value):
    return pytest.approx(value, abs=0.02)  # the worker's own waits take seconds


class Site:
    def __init__(self, simulation, folder):
        self.simulation, self.folder, self.nodes = simulation, folder, []
        self.slurm, self.start = simulation.slurm, simulation.clock.time()

    def node(self, name="n1", **settings):
        node = self.simulation.node(name)
        node.configure(paths={"fleet": self.folder}, **settings)
        node.periodic()
        self.nodes.append(node)
        return node

    def wait(self, hours):
        self.simulation.clock.sleep(hours * HOUR)

    def check(self, node):
        node.periodic()
        node.work(10)

    def repair(self, node):
        node.heal()
        self.slurm.admin_resume(node.name)
        node.periodic()
        assert not node.in_slurm.drained

    def stats(self):
        """Return the figures, once `status` is seen to agree."""
        for node in self.nodes:
            node.periodic()
        self.simulation.clock.sleep(1)
        config, names = load_settings(str(self.nodes[0].config_file)), [n.name for n in self.nodes]
        found = fleet_stats(config, names, self.start)
        lost = (found.total.gpu_hours_drained, found.total.gpu_hours_in_jobs)
        assert overview(config, names, False, self.start).lost == near(lost)
        assert not found.skipped and not found.notes
        return found


@pytest.fixture
def site(simulation, tmp_path, monkeypatch):
    simulation.clock.step(-30 * DAY)  # so that no report is newer than its file
    monkeypatch.setattr(time, "time", simulation.clock.time)
    monkeypatch.setattr("slurm_gpuhealth.slurm.client.connect", lambda *_: simulation.slurm)
    return Site(simulation, tmp_path / "fleet")


def faults_by_cause(found):
    return {cause: figures.faults for cause, figures in found.by_cause.items()}


def test_a_day_on_two_nodes(site):
    one, two = site.node("n1"), site.node("n2")
    job = RunningJob(one, two, account="vision")
    site.wait(3)
    one.xid(79, 1)
    one.xid(79, 2)
    two.xid(79, 0)
    site.slurm.finish_job(job.id, status=1)
    for node in (one, two):
        node.epilog(job.id)
    site.wait(0.5)
    site.slurm.admin_resume("n1")  # which forgives GPU1 alone
    site.check(one)
    assert "GPU2" in one.in_slurm.reason
    site.wait(0.5)
    site.repair(one)
    site.wait(2)
    site.repair(two)
    site.wait(13)
    one.nvml("0.remap_pending=1")
    site.check(one)
    site.wait(5)

    found = site.stats()
    assert found.total._asdict() == {
        "faults": 3,
        "node_days": near(2),
        "faults_per_1000_node_days": pytest.approx(1500, 0.01),
        "mtbf_hours": near(16),
        "repairs": 2,
        "mttr_hours": near(2),
        "unrepaired": 1,
        "availability": pytest.approx(1 - 9 / 48, 0.001),
        "jobs_interrupted": 1,
        "gpu_hours_lost": near(60),
        "gpu_hours_drained": near(4 * 9),
        "gpu_hours_in_jobs": near(8 * 3),
    }
    assert faults_by_cause(found) == {"xid-79": 2, "remap-pending": 1}
    assert found.by_cause["xid-79"].gpu_hours_lost == near(4 * 4 + 8 * 3)
    assert found.by_account == {"vision": (1, near(24))}

    shutil.rmtree(site.folder / ".history")  # as a node of release 0.1.0 has none
    config = load_settings(str(one.config_file))
    from_reports = fleet_stats(config, ["n1", "n2"], site.start)
    assert from_reports.total == pytest.approx(found.total, 0.001)
    assert from_reports.by_user == {os.getuid(): (1, near(24))}
    assert list(from_reports.by_account) == [None]
    assert from_reports.caveats[0].startswith("n[1-2]: no history")


def test_a_wait_and_a_diagnostic_cost_time_and_are_no_faults(site):
    node = site.node()
    node.nvml("1.fabric_state=2")
    site.check(node)
    assert node.in_slurm.drained
    site.wait(0.1)
    node.heal()
    node.periodic()
    node.work()
    with node.context() as context:
        request_diagnostic(context, context.state.last_health().snapshot, 0, "a job blamed it")
    node.work(10)
    assert not node.in_slurm.drained
    found = site.stats()
    assert faults_by_cause(found) == {"fabric": 0, "diagnosing": 0}
    assert (found.total.repairs, found.total.gpu_hours_drained > 0.4) == (0, True)


def test_a_wait_that_lasts_is_one_fault_though_it_is_no_strike(site):
    node = site.node()
    node.nvml("1.fabric_state=2")
    site.check(node)
    site.wait(2)
    site.check(node)
    site.repair(node)
    total = site.stats().total
    assert not node.events("fault")
    assert (total.faults, total.mttr_hours) == (1, near(2))


def test_a_fault_that_stands_through_a_resume_is_one_and_its_return_is_another(site):
    node = site.node()
    node.nvml("0.remap_pending=1")
    site.check(node)
    site.wait(1)
    site.slurm.admin_resume("n1")
    site.check(node)
    assert node.in_slurm.drained
    site.wait(2)
    site.repair(node)
    site.wait(0.1)
    node.nvml("0.remap_pending=1")
    site.check(node)
    total = site.stats().total
    assert (total.faults, total.repairs, total.mttr_hours, total.unrepaired) == (2, 1, near(3), 1)


def test_a_new_fault_that_is_found_with_the_resume_is_another(site):
    node = site.node()
    node.xid(79, 0)
    site.check(node)
    site.wait(1)
    site.slurm.admin_resume("n1")
    node.nvml("2.remap_pending=1")
    site.check(node)
    assert faults_by_cause(site.stats()) == {"xid-79": 1, "remap-pending": 1}


def test_a_fault_under_an_admins_drain_costs_time_only_if_it_outlasts_it(site):
    node = site.node()
    site.slurm.admin_drain("n1", "new cables")
    site.wait(5)
    node.nvml("0.remap_pending=1")
    site.check(node)
    site.wait(2)
    total = site.stats().total
    assert (total.faults, total.gpu_hours_lost) == (1, 0)
    site.slurm.admin_resume("n1")
    site.check(node)
    site.wait(1)
    site.repair(node)
    total = site.stats().total
    assert (total.faults, total.mttr_hours) == (1, near(3))


def test_observe_mode_counts_a_standing_fault_once_and_no_wait(site):
    node = site.node(policy={"mode": "observe"})
    node.nvml("1.fabric_state=2")
    node.periodic()
    node.heal()
    site.wait(1)
    node.nvml("0.remap_pending=1")
    for _ in range(3):
        node.periodic()
        site.wait(24 + 5 * MINUTE / HOUR)
    found = site.stats()
    assert faults_by_cause(found) == {"remap-pending": 1}
    assert (found.total.availability, found.total.mttr_hours) == (1, None)
    assert "observe mode" in found.caveats[0]
    node.configure(policy={"mode": "enforce"})
    site.check(node)
    total = site.stats().total
    assert (total.faults, total.unrepaired) == (1, 1)


@pytest.mark.parametrize(("status", "jobs", "hours"), [(None, 1, 4), (1, 1, 12), (0, 0, 0)])
def test_a_running_jobs_loss_gives_way_to_its_verdict(site, status, jobs, hours):
    node = site.node()
    job = RunningJob(node, account="vision")
    site.wait(1)
    node.xid(79, 2)
    node.periodic()
    site.wait(2)
    if status is not None:
        site.slurm.finish_job(job.id, status=status)
        node.epilog(job.id)
    found = site.stats()
    assert found.by_account == ({"vision": (jobs, near(hours))} if jobs else {})
    assert found.by_cause["xid-79"].jobs_interrupted == jobs


def test_only_a_job_that_a_fault_ended_has_its_account_published(site):
    node = site.node()
    for account, faulty in (("secret", False), ("x" * 500, True)):
        job = RunningJob(node)
        if faulty:
            node.xid(79, 2)
        site.slurm.finish_job(job.id, status=1)
        node.epilog(job.id, account=account)
    assert list(site.stats().by_account) == ["x" * 61 + "..."]
    assert not any(b"secret" in path.read_bytes() for path in site.folder.rglob("*.json*"))
