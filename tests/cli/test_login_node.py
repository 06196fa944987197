"""A node's commands on a login node: with -w, and without."""

import json
import shutil
import tarfile

import pytest

from tests.node.test_over_time import PENDING, WIDTH, XID_95, starts_a_job
from tests.recovery.test_fleet_requests import OLD_REPORT
from tests.support.machine import Machine
from tests.support.ssh import stand_in_ssh

COMMANDS = [
    *("check", "snapshot", "diag", "stress", "history", "timeline", "metrics", "bundle -o x"),
    *("drain -r x", "resume", "resume --validate", "recover", "rebaseline", "node", "note x"),
    *("silence pcie-width --for 1h --why x", "clock-cap --lift", "blackbox", "thermal"),
    *("check --from x --drain", "classify --exit-code 1 --drain"),
]


def outline(document):
    return sorted((each["time"], each["kind"], each["name"]) for each in document["events"])


def test_without_nodes_each_says_that_this_is_no_node(fleet):
    for line in COMMANDS:
        assert "login1 is not a Slurm node; name the" in fleet.run(*line.split(), status=2), line
    assert not fleet.directory.exists() and not fleet.login.state.exists()
    fleet.run("classify", "--exit-code=1")
    assert "login1 is not a Slurm node, so only its config" in fleet.run("doctor")


def test_a_host_with_gpus_is_read_but_never_joins_the_fleet(fleet, simulation):
    host = simulation.node("viz1")
    host.configure(paths={"fleet": fleet.directory})
    host.more_env = fleet.login.more_env
    assert "viz1 is not a Slurm node; this is about its own GPUs" in fleet.run("diag", on=host)
    fleet.run("check", "--drain", status=2, on=host)
    fleet.check(host)
    assert not fleet.directory.exists()


@pytest.mark.parametrize("answers", [True, False])
def test_a_dynamic_node_is_a_node(fleet, simulation, tmp_path, answers):
    node = simulation.node()
    (tmp_path / "slurm.conf").write_text("SlurmctldHost=head\n")
    node.more_env, fleet.slurm.answers = fleet.login.more_env, answers
    assert "not a Slurm node" not in fleet.run("history", on=node)
    fleet.run("history", status=2)


def test_a_nights_fault_is_understood_from_the_fleet_directory(fleet):
    n1, n2 = fleet.node("n1"), fleet.node("n2")
    assert starts_a_job(n2)
    fleet.clock.sleep(1)
    job = fleet.slurm.start_job("n1")
    n1.prolog(job)
    n1.xid(95, 1, XID_95)
    fleet.slurm.finish_job(job, status=1)
    n1.epilog(job)
    fleet.check(n1, n2)
    screen = fleet.run("node", "n1")
    assert len(screen.splitlines()) <= 40
    for words in ("n1  fail  out since", "xid-95 GPU1", "Plan:\n  1. wait", "16500n11", "Job hit"):
        assert words in screen, screen
    assert [each["job"] for each in fleet.json("node", "n1")["jobs"]] == [job]
    for words in (("history",), ("timeline", "--job", job), ("timeline", "--since=1h")):
        there, here = fleet.json(*words, on=n1), fleet.json(*words, "-w", "n1")
        assert there["events"] and outline(there) == outline(here)
    both = fleet.json("history", "-w", "n[1-3]")
    assert [each["node"] for each in both["events"][:2]] == ["n2", "n1"]
    assert both["notes"] == ["n3: no report"]
    assert "Slurm has no such node" in fleet.run("node", "n99", status=2)


def test_node_reads_one_report_and_asks_about_one_node(fleet):
    fleet.node("n1")
    (fleet.directory / "n2.json").write_text("torn")
    fleet.slurm.calls.clear()
    assert fleet.json("node", "n1")["skipped"] == []
    assert fleet.slurm.calls == [("node", "n1")]


def test_status_shows_a_new_fault_under_an_admins_drain_and_who_is_different(fleet):
    n2, n3, n4 = (fleet.node(name) for name in ("n2", "n3", "n4"))
    n2.nvml(WIDTH)
    fleet.check(n2)
    fleet.run("drain", "n2", "--reason=new riser")
    n2.heal()
    n2.nvml(PENDING)
    n3.configure(policy={"mode": "observe"})
    n4.configure(policy={"reqeue": True})
    fleet.check(n2, n3)
    n4.hook("periodic")
    shutil.copy(OLD_REPORT, fleet.directory)
    lines = [" ".join(line.split()) for line in fleet.run("status", "-w", "n[1-4]").splitlines()]
    assert lines[0].startswith("n2 fail out since 20")
    assert "new riser; also remap-pending GPU2" in lines[0] and "pcie-width" not in lines[0]
    assert {"n3 in observe mode", "n4 bad config; `gpuhealth config` checks it"} <= set(lines)
    assert any(line.startswith("n1 gpuhealth 0.1.0, and this host has") for line in lines)


def test_a_node_of_the_first_release_is_read_from_its_report(fleet):
    fleet.directory.mkdir()
    shutil.copy(OLD_REPORT, fleet.directory)
    fleet.slurm.admin_drain("n1", json.loads(OLD_REPORT.read_text())["reason"])
    assert "xid-95" in fleet.run("node", "n1")
    history = fleet.run("history", "-w", "n1")
    assert "xid-95" in history and "only the report's events" in history
    assert "still faulty (xid-95" in fleet.run("resume", "n1", status=1)
    assert "its report has none" in fleet.run("recover", "-w", "n1")


@pytest.fixture
def over_ssh(machine, tmp_path, monkeypatch):
    """n1 is healthy, n2 faulty and n3 unreachable, behind a stand-in for ssh."""
    other = Machine(tmp_path / "n2", "n2")
    other.nvml(PENDING)
    stand_in_ssh(tmp_path / "bin", monkeypatch, machine, other)
    return machine


def test_what_must_run_on_the_node_goes_over_ssh(over_ssh):
    done = over_ssh.cli("check", "-v", "-w", "n[1-3]")
    assert done.returncode == 1 and "no answer from n3" in done.stderr
    assert "n1: ok: nothing is wrong" in done.stdout and "n2: fail: drain with" in done.stdout
    assert "Welcome" not in done.stdout
    one = over_ssh.json("check", "-w", "n2", "--baseline", "no such; $(file) '")
    assert one["exit"] == 2 and "no such; $(file) '" in one["error"]
    assert over_ssh.cli("check", "-w", "n3").returncode == 2
    assert "-w cannot go with --from" in over_ssh.cli("diag", "-wn1", "--from=x").stderr


def test_bundles_are_fetched_whole(over_ssh, tmp_path):
    folder = tmp_path / "ticket"
    results = over_ssh.json("bundle", "-w", "n[2-3]", "--no-bug-report", "-o", folder)["nodes"]
    assert [each["done"] for each in results] == [True, False]
    with tarfile.open(folder / "n2.tar.gz") as archive:
        assert b"remap-pending" in archive.extractfile(archive.getmembers()[0]).read()


def test_a_configless_login_node_asks_the_controller(fleet, monkeypatch):
    monkeypatch.setattr("slurm_gpuhealth.node.membership.slurm_conf_path", lambda _: None)
    fleet.login.more_env = {}
    assert "not a Slurm node" in fleet.run("silence", "numa", "--for=1h", "--why=x", status=2)


def test_a_drained_node_that_is_off_is_out_since_its_drain(fleet):
    fleet.node()
    fleet.clock.step(-7200)
    fleet.slurm.admin_drain("n1", "new riser")
    fleet.login.configure(fleet={"stale_minutes": 1e-6})
    (node,) = fleet.json("status", "-w", "n1")["nodes"]
    assert (node["status"], node["since"]) == ("stale", fleet.slurm.show_node("n1").reason_time)
