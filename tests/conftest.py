import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.agent import agents_on
from tests.support.cluster import Cluster
from tests.support.machine import Machine
from tests.support.simulated_fleet import SimulatedFleet
from tests.support.simulation import Simulation
from tests.support.site import HOOK_FILES, HOOK_LINES, Site, end_workers

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def no_real_site(monkeypatch):
    """No test may reach a site's own Slurm or settings."""
    for name in list(os.environ):
        if name.startswith(("SLURM", "SBATCH_", "GPUHEALTH_", "CUDA_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", os.devnull)
    monkeypatch.setenv("GPUHEALTH_CONFIG", os.devnull)


@pytest.fixture
def machine(tmp_path):
    """A healthy stand-in node with four GPUs, and no Slurm."""
    node = Machine(tmp_path / "n1")
    with agents_on(node, os.environ.get("AGENT")):
        yield node
    end_workers(node)


@pytest.fixture
def simulation(tmp_path):
    """Stand-in nodes in this process, on the in-memory Slurm and clock."""
    with Simulation(tmp_path) as running:
        yield running


@pytest.fixture
def fleet(simulation, tmp_path, monkeypatch):
    """The simulation's nodes with a fleet directory, and a login node."""
    return SimulatedFleet(simulation, tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def hooked_cluster():
    with Cluster(HOOK_LINES, HOOK_FILES) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def six_nodes():
    """A cluster whose hooks do nothing until a Site is set up on it."""
    with Cluster(HOOK_LINES, HOOK_FILES, nodes=6) as cluster:
        for name in cluster.nodes:
            cluster.write(f"{name}.env", "false\n")
        yield cluster


@pytest.fixture
def site(hooked_cluster, tmp_path):
    running = Site(hooked_cluster, tmp_path)
    with agents_on(running, os.environ.get("AGENT")):
        yield running
    running.close()
