"""Silences and repairs that an admin asks for through the fleet directory."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from slurm_gpuhealth.model.clock import DAY, HOUR
from tests.node.test_over_time import WIDTH, XID_95, in_service, resets, starts_a_job
from tests.support.nvidia_smi import FakeNvidiaSmi

SILENCE = ("silence", "pcie-width", "--for=2h", "--why=risers on order")
OLD_REPORT = Path(__file__).parents[1] / "formats/v1/fleet/n1.json"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root may write requests")
pytestmark = as_root


def request_file(fleet):
    (path,) = (fleet.directory / ".requests").iterdir()
    return path


def told(nodes):
    return [each.text for node in nodes for each in node.notifications]


def test_a_silence_for_many_nodes_is_one_entry_and_one_message_at_each_end(fleet):
    nodes = [fleet.node(f"n{number}") for number in (1, 2, 3)]
    assert "n[1-2]: from its next check, pcie-width is" in fleet.run(*SILENCE, "-w", "n[1-2]")
    assert "risers on order  n[1-2] (not yet on n[1-2])" in fleet.run("silence")
    for node in nodes:
        node.nvml(WIDTH)
    fleet.check(*nodes, *nodes)
    assert [node.in_slurm.drained for node in nodes] == [False, False, True]
    assert told(nodes[:2]) == ["n[1-2]: pcie-width silenced by ann for 2 h: risers on order"]
    (entry,) = fleet.json("silence", "--all", on=nodes[2])["silences"]
    assert (entry["nodes"], entry["waiting"], entry["by"]) == (["n1", "n2"], [], "ann")

    shutil.rmtree(fleet.directory)  # no job needs it
    assert starts_a_job(nodes[0])
    fleet.clock.sleep(2 * HOUR + 60)
    fleet.check(*nodes[:2])
    assert all(node.in_slurm.drained for node in nodes[:2])
    ends = [text for text in told(nodes[:2]) if "expired" in text]
    assert ends == ["n[1-2]: the silence of pcie-width has expired"]


def test_a_silence_returns_a_drained_node_and_is_lifted_on_some(fleet):
    n1, n2 = fleet.node("n1"), fleet.node("n2")
    n1.nvml(WIDTH)
    fleet.check(n1)
    fleet.run(*SILENCE, "-w", "n[1-2]")
    fleet.check(n1, n2)
    assert in_service(n1)
    fleet.run("silence", "pcie-width", "--lift", "-w", "n1")
    assert [entry["nodes"] for entry in fleet.json("silence")["silences"]] == [["n2"]]
    fleet.check(n1, n1)
    assert n1.in_slurm.drained
    assert "no such silence" in fleet.run("silence", "pcie-width", "--lift", "-wn1", status=2)


def test_a_nodes_own_silence_is_listed_and_lifted_from_the_login_node(fleet):
    node = fleet.node()
    fleet.run(*SILENCE, on=node)
    fleet.check(node)
    assert [entry["nodes"] for entry in fleet.json("silence")["silences"]] == [["n1"]]
    fleet.run("silence", "pcie-width", "--lift", "-w", "n1")
    fleet.check(node)
    assert fleet.json("silence", on=node)["silences"] == []


def test_nodes_that_cannot_take_it_are_named_and_the_others_go_on(fleet):
    node = fleet.node("n2")
    shutil.copy(OLD_REPORT, fleet.directory)
    said = fleet.run(*SILENCE, "-w", "n[1-3],n99", status=1)
    assert "n1: it runs gpuhealth 0.1.0" in said and "n99: Slurm has no such node" in said
    assert "n3: from its next check" in said and "it does not report now" in said
    fleet.check(node)
    assert "n[2-3] (not yet on n3)" in fleet.run("silence")


def edit(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def link(path):
    path.rename(path.parent.with_name("elsewhere"))
    path.symlink_to(path.parent.with_name("elsewhere"))


UNTRUSTED = {
    "is neither root nor a Slurm operator": lambda path: os.chown(path, 1234, -1),
    "others than its owner": lambda path: path.chmod(0o664),
    "could have written it": lambda path: os.link(path, path.parent.with_name("second")),
    "torn": lambda path: path.write_text(path.read_text()[:-9]),
    "a symbolic link": link,
    "kind: expected one of": edit(kind="run"),
    "allow.0: expected one of": edit(allow=["rm -rf /"]),
    "from a newer": edit(version=2),
    "renamed": lambda path: path.rename(path.with_name("0.json")),
    "not a list of nodes": edit(nodes="n1;reboot"),
    "No check is silenced": edit(until=10**10),
}


@pytest.mark.parametrize("why", UNTRUSTED)
def test_a_request_that_does_not_count_is_named_and_changes_nothing(fleet, why):
    node = fleet.node()
    fleet.run(*SILENCE, "-w", "n1")
    UNTRUSTED[why](request_file(fleet))
    fleet.run("silence", "hw-slowdown", "--for=1h", "--why=the next one counts", "-w", "n1")
    node.nvml(WIDTH)
    fleet.check(node)
    assert node.in_slurm.drained
    assert [each["check"] for each in fleet.json("silence", on=node)["silences"]] == ["hw-slowdown"]
    assert why in fleet.run("silence", "-w", "n2")
    calls = fleet.slurm.calls.count(("operators",))
    fleet.check(node)
    assert fleet.slurm.calls.count(("operators",)) == calls


def test_an_operators_request_counts_once_slurm_says_so(fleet):
    node = fleet.node()
    fleet.slurm.operator_uids = {1234}
    fleet.run(*SILENCE, "-w", "n1")
    os.chown(request_file(fleet), 1234, -1)
    for answers, count in ((False, 0), (True, 1)):
        fleet.slurm.answers = answers
        fleet.check(node)
        assert len(fleet.json("silence", on=node)["silences"]) == count


def test_nobody_is_told_that_a_request_was_sent_which_no_node_would_trust(fleet):
    fleet.node()
    with mock.patch("os.geteuid", return_value=1234):
        assert "only root or a Slurm operator" in fleet.run(*SILENCE, "-w", "n1", status=2)
    real = os.replace
    with mock.patch("os.replace", lambda old, new: (os.chown(old, 65534, -1), real(old, new))):
        assert "root_squash" in fleet.run(*SILENCE, "-w", "n1", status=2)
    assert list((fleet.directory / ".requests").iterdir()) == []


def test_expired_requests_are_deleted_and_then_forgotten(fleet):
    node = fleet.node()
    fleet.run(*SILENCE, "-w", "n1")
    fleet.check(node)
    edit(time=fleet.clock.time() - 9 * DAY, until=fleet.clock.time() - 8 * DAY)(request_file(fleet))
    fleet.run(*SILENCE, "-w", "n2")
    fleet.check(node)
    answers = json.loads((node.state / "requests.json").read_text())["answers"]
    assert [answer["request"] for answer in answers] == [request_file(fleet).stem]


def test_a_repair_is_planned_and_run_from_the_login_node(fleet):
    node = fleet.node()
    smi = FakeNvidiaSmi(node)
    node.xid(95, 1, XID_95)
    fleet.check(node)
    reported, own = fleet.json("recover", "-w", "n1"), fleet.json("recover", on=node)
    assert reported.pop("since") == pytest.approx(own.pop("since"))
    assert own.items() <= reported.items() and own["plan"]
    fleet.slurm.admin_drain("n2", "a fan")
    said = fleet.run("recover", "--run", "--allow=reset", "-w", "n[1-2]", status=1)
    assert "n2: it was not drained by gpuhealth" in said
    fleet.check(node)
    assert in_service(node) and len(resets(smi)) == 1


@pytest.mark.parametrize("change", ["another fault", "state lost"])
def test_a_repair_is_allowed_only_for_the_drain_that_the_admin_saw(fleet, change):
    node = fleet.node()
    node.nvml("2.remap_pending=1")
    fleet.check(node)
    fleet.run("recover", "--run", "--allow=reboot", "-w", "n1")
    if change == "another fault":
        node.xid(79, 1, "GPU has fallen off the bus.")
        node.heal()
        fleet.slurm.admin_resume("n1")
    else:
        shutil.rmtree(fleet.directory / ".state")
        fleet.boot(node, diskless=True)
    with mock.patch("slurm_gpuhealth.recovery.fleet_requests.take_requests"):
        fleet.check(node)
    fleet.check(node)
    assert node.in_slurm.drained and not node.in_slurm.rebooting
    assert fleet.json("recover", on=node)["tried"] == []
