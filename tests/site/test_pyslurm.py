"""The installed hooks change Slurm through pyslurm. They would fall back on scontrol unnoticed."""

import pytest

from tests.on_slurm.test_epilog import finish, start
from tests.on_slurm.test_prolog import nodes_that_ran, run_job
from tests.support.dcgmi import FakeDcgmi
from tests.support.nvidia_smi import FakeNvidiaSmi, write_program


@pytest.fixture
def changes(site):
    """Returns the changes to nodes, and the requeues, that n1 has asked of scontrol."""
    folder, log = site.n1.root / "bin", site.n1.root / "scontrol.log"
    folder.mkdir()
    log.touch()
    write_program(folder / "scontrol", f'echo "$*" >> {log}; exec /usr/bin/scontrol "$@"')
    site.n1.configure(slurm={"bin_dir": folder})
    return lambda: [
        line
        for line in log.read_text().lower().splitlines()
        if "state=" in line or "requeue " in line
    ]


@pytest.mark.parametrize(("backend", "asked"), [("auto", False), ("scontrol", True)])
def test_a_prolog_drains(site, changes, backend, asked):
    site.n1.configure(slurm={"backend": backend})
    site.n1.nvml("2.width=8")
    assert nodes_that_ran(site, run_job(site, "--gres=gpu:4")) == ["n2"]
    site.settle()
    assert site.reason().startswith("gpuhealth: pcie-width GPU2 link is x8, not x16")
    assert bool(changes()) == asked


def test_an_epilog_drains_and_requeues(site, changes):
    job = start(site, "exit 1")
    site.n1.xid(79, 3, "GPU has fallen off the bus.")
    assert finish(site, job, "COMPLETED")["Restarts"] == "1"
    site.settle()
    assert site.reason().startswith("gpuhealth: xid-79 GPU3")
    assert changes() == []


def test_a_repaired_node_returns(site, changes):
    site.n1.configure(recovery={"reset": True})
    FakeDcgmi(site.n1.root)
    smi = FakeNvidiaSmi(site.n1, ["2.remap_pending=0"], held=True)
    site.n1.nvml("2.remap_pending=1")
    site.n1.hook("periodic")
    assert "remap-pending GPU2" in site.reason()
    smi.release()
    site.wait_until_in_service()
    site.settle()
    assert changes() == []


def test_a_pyslurm_that_ends_its_process_leaves_the_drain_to_scontrol(site, changes):
    """The real one does so at a line of slurm.conf that its own release does not know."""
    conf = site.cluster.write("newer.conf", site.cluster.conf.read_text() + "NewerKey=1\n")
    write_program(
        site.n1.root / "bin/scontrol",
        f'echo "$*" >> {site.n1.root}/scontrol.log\n'
        f'SLURM_CONF={site.cluster.conf} exec /usr/bin/scontrol "$@"',
    )
    site.n1.nvml("2.width=8")
    site.n1.hook("periodic", SLURM_CONF=conf)
    assert "pcie-width GPU2" in site.reason()
    assert changes()


def test_doctor_reads_the_real_pyslurms_release(site):
    (result,) = (each for each in site.n1.json("doctor")["checks"] if each["check"] == "pyslurm")
    assert result["message"] == "25.11.2 is for another release than this Slurm"
