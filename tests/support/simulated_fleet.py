"""Simulated nodes that share a fleet directory, and a login node whose commands run in-process.

def test_something(fleet):       # the fixture is in tests/conftest.py
    n1 = fleet.node("n1")
    fleet.run("drain", "n1", "--reason=upgrade")
    fleet.check(n1)
"""

import json
import shutil
import time
from unittest import mock

from slurm_gpuhealth.export.publish import publish
from slurm_gpuhealth.recovery.requested_validation import run_validation
from tests.support.cli import invoke
from tests.support.machine import Machine


class SimulatedFleet:
    def __init__(self, simulation, root, monkeypatch):
        self.slurm, self.clock, self.directory = simulation.slurm, simulation.clock, root / "fleet"
        self._simulation = simulation
        self.login = Machine(root / "login1", "login1", gpus=0)
        self.login.configure(paths={"fleet": self.directory})
        (root / "slurm.conf").write_text("SlurmctldHost=head\nNodeName=n[1-32]\n")
        self.login.more_env = {"SLURM_CONF": str(root / "slurm.conf"), "SUDO_USER": "ann"}
        monkeypatch.setattr("slurm_gpuhealth.slurm.client.connect", lambda *_: self.slurm)
        monkeypatch.setattr("slurm_gpuhealth.node.context.Context.start", lambda *_: None)

    def node(self, name="n1"):
        """Return a node that has reported once."""
        node = self._simulation.node(name)
        node.configure(paths={"fleet": self.directory})
        self.check(node)
        return node

    def check(self, *nodes):
        """Run each node's periodic check, and then what that detaches."""
        for node in nodes:
            self.clock.sleep(max(time.time() - self.clock.time(), 0))
            node.periodic()
            while node.detached:
                task = node.detached.pop(0)
                if task == "worker":
                    node.work(120)
                    continue
                with (
                    node.context() as context,
                    mock.patch("slurm_gpuhealth.export.notify.deliver_notifications"),
                ):
                    {"validate": run_validation, "publish": publish}[task](context)

    def boot(self, node, diskless=False):
        node.reboot()
        if diskless:
            shutil.rmtree(node.state)
        self.slurm.boot(node.name)

    def run(self, *words, status=0, on=None):
        """Return all that the command prints."""
        return self._invoke(words, status, on).output

    def json(self, *words, status=0, on=None):
        return json.loads(self._invoke((*words, "--json"), status, on).stdout)

    def _invoke(self, words, status, on):
        result = invoke(words, (on or self.login).env)
        assert result.exit_code == status, result.output
        return result
