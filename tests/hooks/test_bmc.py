"""Fans and power supplies, from a stand-in ipmitool."""

import pytest

from slurm_gpuhealth.collectors.bmc import bad_sensors

GOOD = """\
FAN1             | 41h | ok  | 29.1 | 7200 RPM
FAN2             | 42h | ns  | 29.2 | No Reading
FAN3             | 43h | lnc | 29.3 | 700 RPM
Fan Redundancy   | 75h | ok  |  7.1 | Fully Redundant
Fan Fault        | 76h | ok  |  7.1 | Predictive Failure Deasserted
PS1 Status       | C8h | ok  | 10.1 | Presence detected
PS3 Status       | CAh | ok  | 10.3 |
PS4 Status       | CBh | ok  | 10.4 | Presence detected, Power Supply Inactive
Power Supply 1   | 3Eh | ok  | 10.1 | 410 Watts, Presence detected
"""
FAN = "FAN4             | 44h | lnr | 29.4 | 0 RPM\n"
SUPPLY = "PS2 Status       | C9h | ok  | 10.2 | Presence detected, Power Supply AC lost\n"


@pytest.fixture
def node(simulation):
    node = simulation.node()
    program = node.root / "ipmitool"
    program.write_text('#!/bin/sh\necho "$*" >> "$0.calls"\n. "$0.$3"\n')
    program.chmod(0o755)
    answer(node, GOOD, GOOD)
    return node


def answer(node, fans, supplies):
    for kind, text in (("Fan", fans), ("Power Supply", supplies)):
        (node.root / f"ipmitool.{kind}").write_text(f"cat <<'END'\n{text}END\n")


def calls(node):
    path = node.root / "ipmitool.calls"
    return path.read_text().splitlines() if path.exists() else []


def warnings(node, after=601):
    node.clock.sleep(after)
    node.periodic()
    assert node.slurm.takes_jobs("n1")
    with node.context() as context:
        return {each.check: each.message for each in context.state.last_health().report.findings}


@pytest.mark.parametrize(
    "state",
    [
        "Failure detected",
        "Predictive failure",
        "Redundancy Lost",
        "Transition to Non-recoverable",
        "Non-Redundant: Sufficient from Redundant",
        "Non-Redundant: Sufficient from Insufficient",
        "Non-Redundant: Insufficient Resources",
    ],
)
def test_a_discrete_sensor_is_judged_by_its_states(state):
    assert bad_sensors(GOOD + f"S | 01h | ok | 1.1 | {state}\n") == [("S", state)]


def test_they_warn_until_they_are_repaired(node):
    assert warnings(node) == {}
    answer(node, GOOD + FAN + FAN, GOOD + SUPPLY)
    found = {"fan": "FAN4: 0 RPM, and 1 more", "power-supply": "PS2 Status: Power Supply AC lost"}
    assert warnings(node) == warnings(node, after=60) == found
    answer(node, GOOD, GOOD)
    assert warnings(node) == {}


def test_only_the_periodic_check_asks_and_not_at_every_run(node):
    job = node.slurm.start_job("n1")
    node.prolog(job)
    node.slurm.finish_job(job)
    node.epilog(job)
    assert calls(node) == []
    for _ in range(3):
        warnings(node, after=60)
    assert calls(node) == ["sdr type Fan", "sdr type Power Supply"]
    node.configure(checks={"fan": "off", "power-supply": "off"})
    warnings(node)
    assert len(calls(node)) == 2


def test_a_silent_bmc_warns_and_clears_nothing(node):
    answer(node, FAN, GOOD)
    warnings(node)
    (node.root / "ipmitool.Fan").write_text("exec sleep 600\n")
    node.configure(limits={"probe_seconds": 3})
    assert {"fan", "bmc-silent"} <= set(warnings(node))


def test_a_node_without_a_bmc_says_nothing(node):
    (node.root / "ipmitool.Fan").write_text("echo Could not open device >&2; exit 1\n")
    assert warnings(node) == {}
