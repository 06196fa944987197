"""Run the real planner and verdicts of the network test on a simulated cluster."""

import random
from typing import NamedTuple

from slurm_gpuhealth.demo.jobs import slurm_commands
from slurm_gpuhealth.demo.node import simulated_node
from slurm_gpuhealth.model.finding import CheckReport
from slurm_gpuhealth.network.command import finding_of
from slurm_gpuhealth.network.evidence import Layout
from slurm_gpuhealth.network.model import Measurement, NetworkReport
from slurm_gpuhealth.network.plan import run_rounds
from slurm_gpuhealth.network.verdict import conclude

NODES = [f"sim{number}" for number in range(1, 33)]


class SlowLink(NamedTuple):
    report: NetworkReport
    commands: list[str]  # that would be sent to Slurm


def slow_link(slow_node: str = "sim17") -> SlowLink:
    noise = random.Random(0)

    def all_reduce(nodes: tuple[str, ...]) -> Measurement:
        # A bad cable does not show inside its node.
        gbps = 480 if len(nodes) == 1 else 88 if slow_node in nodes else 441
        return Measurement(nodes, "ran", gbps * noise.gauss(1, 0.015))

    layout = Layout(dict.fromkeys(NODES, "h100"))
    report = conclude(layout, run_rounds(layout, lambda planned, _: map(all_reduce, planned)))
    commands = []
    for node in report.nodes:
        if node.result == "fail":
            commands += slurm_commands(simulated_node(node.name), CheckReport((finding_of(node),)))
    return SlowLink(report, commands)
