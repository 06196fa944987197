"""A node whose slurmd fetches slurm.conf and gres.conf from the controller."""

from pathlib import Path

import pytest

from slurm_gpuhealth.slurm.site_conf import usual_slurm_conf
from tests.on_slurm.test_prolog import nodes_that_ran, run_job
from tests.support.cluster import Cluster
from tests.support.site import HOOK_FILES, HOOK_LINES, Site

MUNGE_SOCKET = Path("/run/munge/munge.socket.2")


@pytest.fixture
def site(tmp_path):
    with Cluster([*HOOK_LINES, "SlurmctldParameters=enable_configless"], HOOK_FILES) as cluster:
        running = Site(cluster, tmp_path)
        # Until it has slurm.conf, slurmd knows only munge's usual socket.
        MUNGE_SOCKET.parent.mkdir(exist_ok=True)
        MUNGE_SOCKET.symlink_to(cluster.dir / "munge.socket")
        cluster.stop_node("n1")
        cluster.start_node("n1", configless=True)
        cluster.wait_for((cluster.dir / "spool/n1/conf-cache/gres.conf").exists, "slurmd's copy")
        # So that the hooks have only what slurmd gives them.
        exports = (cluster.dir / "n1.env").read_text().splitlines(keepends=True)
        cluster.write("n1.env", "".join(line for line in exports if "SLURM_CONF=" not in line))
        yield running
        running.close()
        MUNGE_SOCKET.unlink()


def test_the_hooks_read_slurmds_copy_and_drain(site):
    copy = site.cluster.dir / "spool/n1/conf-cache/slurm.conf"
    assert nodes_that_ran(site, run_job(site, "--gres=gpu:4", "-w", "n1")) == ["n1"]
    assert str(copy) in (site.n1.state / "slurm-conf.json").read_text()
    assert Path(usual_slurm_conf(None)).resolve() == copy
    site.settle()
    site.n1.unplug_last_gpu()
    assert nodes_that_ran(site, run_job(site, "--gres=gpu:4")) == ["n2"]
    assert "gpu-missing 3 GPUs found, Slurm's GRES has 4" in site.reason()
