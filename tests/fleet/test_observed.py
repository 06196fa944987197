"""`gpuhealth observed`, on what simulated nodes have copied to the fleet directory."""

import json
import os
import time

import pytest

from slurm_gpuhealth.model.report import Entry, Report
from slurm_gpuhealth.model.state import Silence
from slurm_gpuhealth.state import fleet_history, reports
from tests.node.test_over_time import PENDING, WIDTH, XID_95, starts_a_job
from tests.node.test_policy_enforce import fails_with
from tests.support.cli import invoke
from tests.support.running_job import RunningJob


class Site:
    def __init__(self, simulation, root):
        self.simulation, self.directory, self.config = simulation, root / "fleet", root / "c.toml"
        self.directory.mkdir()
        self.config.write_text(
            f'paths.fleet = "{self.directory}"\nslurm.bin_dir = "/nonexistent"\n'
        )

    def node(self, name, **policy):
        node = self.simulation.node(name)
        node.configure(paths={"fleet": str(self.directory)}, policy={"mode": "observe", **policy})
        node.periodic()
        return node

    def report(self, name, age=0, **fields):
        report = Report(name, time.time() - age, **fields)
        reports.write(str(self.directory), name, reports.encode_report(report))

    def run(self, *arguments):
        for path in self.directory.glob("*.json"):  # the file server's clock is simulated too
            os.utime(path, (time.time(),) * 2)
        return invoke(["observed", "--config", str(self.config), *arguments])

    def summary(self, *arguments):
        document = json.loads(self.run("--json", *arguments).stdout)
        return document | {"checks": {each["check"]: each for each in document["checks"]}}


@pytest.fixture
def site(simulation, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", simulation.clock.time)
    return Site(simulation, tmp_path)


def paste(node, text):
    node.config_file.write_text(node.config_file.read_text() + text)


def observing(**fields):
    return {"release": "0.2.0", "observing": True, **fields}


def test_the_summary_and_its_settings_take_effect_when_pasted(site):
    narrow, broken, other = (site.node(name) for name in ("n1", "n2", "n3"))
    narrow.nvml(WIDTH)
    assert starts_a_job(narrow) and starts_a_job(narrow)
    fails_with(broken, 95)
    for node in (narrow, broken):
        node.periodic()

    checks = site.summary()["checks"]
    keys = ("nodes", "now", "drains", "stops", "requeues")
    assert {name: [each[key] for key in keys] for name, each in checks.items()} == {
        "pcie-width": [["n1"], ["n1"], 1, 2, 0],
        "xid-95": [["n2"], ["n2"], 1, 0, 1],
    }
    assert checks["pcie-width"]["example"].startswith("n1: gpuhealth: pcie-width GPU2 link is x8")
    text = site.run().stdout
    assert "3 nodes now in observe mode" in text
    for node in (narrow, broken, other):
        paste(node, text[text.index("\n#") :])

    other.xid(95, 1, XID_95)
    other.nvml(WIDTH)
    assert starts_a_job(other)  # neither silenced here, nor enforced
    for node in (narrow, broken, other):
        node.periodic()
    checks = site.summary()["checks"]
    assert [each["now"] for each in checks.values()] == [["n3"], ["n3"]]
    narrow.nvml(PENDING)
    broken.xid(79, 0)
    assert not starts_a_job(narrow) and not starts_a_job(broken)


def test_the_settings_also_end_requeues_for_a_hang_and_for_a_contained_error(site):
    node = site.node("n1")
    node.configure(watch={"on_hang": "requeue"})

    def trouble():
        failed, hung = fails_with(node, 94), RunningJob(node)
        hung.wait_in_nccl()
        hung.run(20)
        return failed.in_slurm.restarts, hung.in_slurm.restarts

    assert trouble() == (0, 0)
    summary = site.summary()
    assert {name: each["requeues"] for name, each in summary["checks"].items()} == {
        "job-hang": 1,
        "xid-94": 1,
    }
    node.configure(policy={"mode": "enforce"})
    paste(node, summary["silence_config"])
    assert trouble() == (0, 0)


def test_a_fault_from_before_the_time_asked_for_is_not_quiet(site):
    node = site.node("n1")
    node.xid(95, 2, XID_95)
    node.periodic()
    node.clock.sleep(7200)
    node.periodic()
    summary = site.summary("--since", "1h")
    assert (summary["checks"]["xid-95"]["now"], summary["checks"]["xid-95"]["drains"]) == (
        ["n1"],
        0,
    )
    assert "xid-79" in summary["quiet"] and not {"xid-95", "xid-N", "xid-13"} & {*summary["quiet"]}


def test_a_count_that_met_the_limit_says_so(site, monkeypatch):
    monkeypatch.setattr("slurm_gpuhealth.node.observed._JOBS_A_DAY", 1)
    node = site.node("n1")
    node.nvml(WIDTH)
    assert starts_a_job(node)
    node.periodic()
    assert " 1+ " in site.run().stdout


def test_a_check_that_is_hit_on_many_nodes_is_silenced_on_all_that_were_asked_for(site):
    for number in range(1, 9):
        site.report(f"n{number}", **observing(would_drain="numa" if number < 6 else ""))
    assert site.summary()["silence_config"] == '[nodes."*".checks]\nnuma = "warn"\n'
    summary = site.summary("-w", "n[2-7]")
    assert summary["silence_config"].startswith('[nodes."n[2-7]".checks]')
    assert summary["enforce_config"].startswith('[nodes."n[2-7]".policy]')
    site.report("n9", release="0.2.0")
    assert site.summary()["enforce_config"].startswith('[nodes."n[1-8]".policy]')


def test_only_a_check_that_ran_unsilenced_is_quiet_and_an_enforced_one_stays(site):
    node = site.node("n1", enforce=["network-slow"])
    with node.context() as context:
        silence = Silence("numa", None, time.time() + 3600, "known", "root", time.time())
        context.state.update_persistent(silences=(silence,))
    node.periodic()
    site.config.write_text(
        site.config.read_text() + 'checks.fabric = "warn"\nchecks.acs = "fail"\n'
    )
    summary = site.summary()
    assert {"xid-N", "acs", "ecc-rate", "off-bus"} <= {*summary["quiet"]}
    assert not {"numa", "fabric", "dcgm", "thermal-hold", "persistence"} & {*summary["quiet"]}
    assert '"network-slow"' in summary["enforce_config"]


def test_a_node_of_the_first_release_counts_by_its_report(site):
    drain = Entry(time.time() - 60, "would-drain", "gpuhealth: xid-79 GPU2 fell off; reboot")
    site.report("n1", actions=(drain,))
    site.report("n2")
    summary = site.summary()
    assert (summary["observing"], summary["unknown"]) == (["n1"], ["n2"])
    assert summary["checks"]["xid-79"]["drains"] == 1


def test_a_name_from_a_foreign_file_cannot_add_a_setting(site):
    node = site.node("n1")
    site.report("n2", **observing(would_drain='x="off" xid-٣', enforced='"]'))
    site.report('n3".x', **observing(would_drain="numa"))
    summary = site.summary()
    paste(node, summary["silence_config"] + summary["enforce_config"])
    with node.context() as context:
        assert not context.config.checks and "remap-pending" in context.config.policy.enforce


@pytest.mark.parametrize(
    ("report", "cause"),
    [
        (None, "no report"),
        ({"release": "0.2.0"}, "n1: enforce mode"),
        ({}, "n1: no fresh report of a mode"),
        (observing(age=7200), "n1: no fresh report of a mode"),
    ],
)
def test_no_observing_node_is_an_error_and_not_good_news(site, report, cause):
    if report is not None:
        site.report("n1", **report)
    result = site.run()
    assert (result.exit_code, result.stdout) == (2, "") and cause in result.stderr


def test_nothing_is_quiet_if_the_histories_cannot_be_read(site, monkeypatch):
    def unreadable(*arguments):
        raise OSError(5, "Input/output error")
        yield

    site.node("n1")
    assert "would have drained no node" in site.run().stdout
    monkeypatch.setattr(fleet_history, "read_all", unreadable)
    result = site.run()
    assert "Input/output error" in result.stderr
    assert "would have" not in result.stdout and "enforce =" not in result.stdout


def test_the_settings_can_be_pasted_week_after_week(site):
    node = site.node("n1")
    node.config_file.write_text(node.config_file.read_text() + '[nodes."n1"]\nchecks.acs = "off"\n')
    site.config = node.config_file
    for check in ("numa", "pcie-width", "fabric"):
        site.report("n1", **observing(would_drain=check))
        summary = site.summary()
        paste(node, summary["silence_config"] + summary["enforce_config"])
    with node.context() as context:
        assert context.config.checks.keys() == {"acs", "numa", "pcie-width", "fabric"}
        assert "fabric" not in context.config.policy.enforce


def test_the_settings_take_away_no_check_that_only_some_nodes_enforce(site):
    canary, other = site.node("n1", enforce=["pcie-width"]), site.node("n2")
    other.nvml(WIDTH)
    canary.nvml(PENDING)  # so that it has a section before the one for all nodes
    for node in (canary, other):
        node.periodic()
    summary = site.summary()
    settings = summary["silence_config"] + summary["enforce_config"]
    for node in (canary, other):
        paste(node, settings)
        with node.context() as context:
            assert "remap-failed" in context.config.policy.enforce
            assert ("pcie-width" in context.config.policy.enforce) == (node is canary)


def test_no_check_was_quiet_in_the_future(site):
    site.node("n1")
    result = site.run("--since", "2999-01-01")
    assert (result.exit_code, result.stdout) == (2, "") and "future" in result.stderr
