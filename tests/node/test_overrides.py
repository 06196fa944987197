"""[checks] and silences hold on every way to a drain, and every drain reason is in the registry."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

import slurm_gpuhealth
from slurm_gpuhealth.checks.catalogue import all_checks
from slurm_gpuhealth.cli.main import gpuhealth
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet.requests import new_request
from slurm_gpuhealth.hooks.failed_job import _drain_for_halts
from slurm_gpuhealth.model.slurm import NodeState
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.model.state import PersistentState, Silence
from slurm_gpuhealth.model.verdict import Verdict
from slurm_gpuhealth.node.decide import Situation, decide
from slurm_gpuhealth.recovery import silences
from tests.test_safety_guards import fail_with_a_gpu_error

XID = "[    9.100000] NVRM: Xid (PCI:0000:3b:00): 79, pid=7, GPU has fallen off the bus.\n"


@pytest.fixture
def node(simulation, monkeypatch):
    """A simulated node, whose commands run in this process on the in-memory Slurm."""
    node = simulation.node()
    monkeypatch.setattr("slurm_gpuhealth.slurm.client.connect", lambda *_: simulation.slurm)
    monkeypatch.setattr("slurm_gpuhealth.node.context.Context.start", lambda *_: None)
    node.command = lambda *words: CliRunner().invoke(gpuhealth, list(map(str, words)), env=node.env)
    return node


def override(node, check, how):
    if how == "silence":
        assert node.command("silence", check, "--for=1h", "--why=test").exit_code == 0
    elif how:
        node.configure(checks={check: how})


HOW = pytest.mark.parametrize("how", [None, "warn", "off", "silence"])


@pytest.mark.parametrize("check", all_checks(Config()), ids=lambda check: check.name)
def test_decide_applies_the_overrides_itself(check):
    def outcome(severities, *silenced):
        fault = check.finding("seen")._replace(severity="fail")
        config, persistent = Config(checks=severities), PersistentState(silences=silenced)
        return decide(Situation(config, 5, [fault], node=NodeState("n1"), persistent=persistent))[0]

    assert outcome({}) == "drained"
    assert outcome({check.name: "warn"}) == outcome({check.name: "off"}) == "in-service"
    assert outcome({}, Silence(check.name, None, 9, "why")) == "in-service"


def test_only_the_registry_makes_findings():
    """kernel/ is registered from its own tables; drain_rules reads a reason back."""
    package = Path(slurm_gpuhealth.__file__).parent
    makers = {
        str(path.relative_to(package))
        for path in package.rglob("*.py")
        if re.search(r"(?<!class )\bFinding\(", path.read_text())
    }
    assert makers == {"checks/registry.py", "kernel/events.py", "node/drain_rules.py"}


@HOW
def test_dcgm_by_hand(node, how):
    override(node, "dcgm", how)
    node.dcgmi.behave("fail", gpu=2)
    assert node.command("diag", "--level=2", "--drain").exit_code == 1
    assert node.in_slurm.drained == (how is None)


@HOW
def test_dcgm_after_a_failed_job(node, how):
    override(node, "dcgm", how)
    node.dcgmi.behave("fail", gpu=2)
    fail_with_a_gpu_error(node)
    node.work()
    assert node.dcgmi.calls and node.in_slurm.drained == (how is None)


def test_the_prolog_still_checks_when_dcgm_only_warns(node):
    node.configure(checks={"dcgm": "warn"})
    node.nvml("2.remap_pending=1")
    assert not node.prolog(node.slurm.start_job("n1"))


@HOW
@pytest.mark.parametrize("name", ["xid-79", "xid-N"])
def test_classify_with_drain(node, how, name):
    override(node, name, how)
    (node.root / "dmesg").write_text(XID)
    done = node.command("classify", "--kernel-log", node.root / "dmesg", "--drain", "--json")
    assert node.in_slurm.drained == ('"drain": true' in done.output) == (how is None)


def test_raising_all_xids_lets_no_user_drain_the_node(node):
    node.configure(checks={"xid-N": "fail"})
    node.periodic()
    node.xid(13, 0, "Graphics Exception: ESR 0x504648=0xc000e")
    node.periodic()
    assert not node.in_slurm.drained


@HOW
def test_check_from_a_file_with_drain(node, how):
    node.nvml("2.remap_pending=1")
    (node.root / "saved").write_text(node.command("snapshot").output)
    override(node, "remap-pending", how)
    done = node.command("check", "--from", node.root / "saved", "--drain")
    assert node.in_slurm.drained == bool(done.exit_code) == (how is None)


@HOW
def test_tpu_halts(simulation, how):
    node = simulation.node()
    node.configure(checks={"tpu-halt": how} if how in ("warn", "off") else {})
    with node.context() as context:
        if how == "silence":
            silences.add(context, new_request("silence", (), 3600, check="tpu-halt").silence)
        _drain_for_halts(context, Verdict("gpu_hardware", cause="a core halted"), Snapshot())
    assert node.in_slurm.drained == (how is None)
