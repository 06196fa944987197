"""What the decision and recovery make of a failed network test, on the in-memory Slurm."""

import pytest

from slurm_gpuhealth.checks.external import NETWORK_SLOW
from slurm_gpuhealth.fleet.requests import new_request
from slurm_gpuhealth.network import drain
from slurm_gpuhealth.network.jobs import JobResult
from slurm_gpuhealth.recovery import silences
from slurm_gpuhealth.recovery.manual import run_manually

FAULT = [NETWORK_SLOW.finding("slow with 2 different good partners")]


def decide_on(node):
    with node.context() as context:
        return drain._decide(context, FAULT, manual=False)


@pytest.fixture
def from_login(simulation, monkeypatch):
    """Drain as a login node does whose job on the node does not start."""
    monkeypatch.setattr("slurm_gpuhealth.slurm.client.connect", lambda *_: simulation.slurm)
    monkeypatch.setattr(drain, "run_jobs", lambda *_: [JobResult("not-started", "it is busy")])

    def run(name):
        with simulation.node("n32").context() as context:
            return drain.drain_nodes(context.config, {name: FAULT})[name]

    return run


@pytest.mark.parametrize("on_node", [True, False])
def test_neither_dcgm_nor_a_reboot_returns_the_node(simulation, from_login, on_node):
    node = simulation.node("n1")
    assert (decide_on(node) if on_node else from_login("n1")).startswith("drained: ")
    for _ in range(2):
        node.periodic()
        node.work()
        with node.context() as context:
            run_manually(context, (), lambda line: None)
        assert node.in_slurm.drained and "network-slow" in node.in_slurm.reason
        node.reboot()
    simulation.slurm.undrain("n1")
    node.periodic()
    assert not node.in_slurm.drained
    assert decide_on(node).startswith("drained: ")  # the resume forgave only the earlier test


def test_a_test_that_fails_straight_after_a_resume_drains_again(simulation):
    node = simulation.node("n1")
    decide_on(node)
    simulation.slurm.undrain("n1")
    assert decide_on(node).startswith("drained: ") and node.in_slurm.drained


def test_a_silence_an_admins_reason_and_observe_mode_stand(simulation, from_login):
    silenced, theirs, observing = (simulation.node(name) for name in ("n1", "n2", "n3"))
    with silenced.context() as context:
        silences.add(context, new_request("silence", (), 3600, check="network-slow").silence)
    simulation.slurm.drain("n2", "fan")
    observing.configure(policy={"mode": "observe"})
    assert "silenced" in decide_on(silenced) and "would drain" in decide_on(observing)
    assert "another reason" in decide_on(theirs)
    simulation.node("n32").configure(policy={"mode": "observe"})
    assert "would drain" in from_login("n4")
    assert {n.name: n.reason for n in simulation.slurm.nodes() if n.drained} == {"n2": "fan"}


def test_the_breaker_counts_these_drains(simulation):
    lines = [decide_on(simulation.node(f"n{number}")) for number in range(1, 7)]
    assert [line.partition(":")[0] for line in lines] == ["drained"] * 5 + [
        "kept in service by the breaker"
    ]
