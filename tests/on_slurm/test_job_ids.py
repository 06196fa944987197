"""A user's ticket, by the ids that squeue showed, on a Slurm that has no accounting database."""

import pytest

from slurm_gpuhealth.slurm.client import connect
from tests.support.cluster import needs_slurm

pytestmark = needs_slurm

HELD = "touch $SLURM_JOB_ID.on; until [ -e $SLURM_JOB_ID.go ]; do sleep 0.1; done; exit 1"


@pytest.fixture
def site(site, tmp_path):
    for machine in site.machines:
        machine.configure(paths={"fleet": tmp_path / "fleet"})
    return site


def fail_with_a_fault_on_n2(site, job):
    site.cluster.wait_for((site.cluster.work / f"{job}.on").exists, "the job to start")
    site.n2.xid(79, 0, "GPU has fallen off the bus.")
    (site.cluster.work / f"{job}.go").touch()
    site.wait_for_reason("xid-79", "n2")
    site.settle()


def headline(site, job, with_slurm=True):
    env = {} if with_slurm else {"SLURM_CONF": "/dev/null"}
    said = site.n1.cli("job", job, **env)
    assert said.returncode == 0, said.stderr
    return said.stdout.partition("\n")[0]


def test_an_arrays_task(site):
    options = ("--array=0-1", "--gres=gpu:4", "-wn2", "--no-requeue")
    array = site.cluster.sbatch(f"[ $SLURM_ARRAY_TASK_ID = 1 ] || exit 0; {HELD}", *options)
    fail_with_a_fault_on_n2(site, array)
    assert headline(site, f"{array}_0") == f"Job {array}_0, on 1 node: no node saw it fail"
    said = headline(site, f"{array}_1", with_slurm=False)
    assert said.startswith(f"Job {array}_1, on 1 node: n2 GPU0 failed first")


def test_a_heterogeneous_job_and_the_comment_of_its_requeue(site, monkeypatch):
    for machine in site.machines:
        machine.configure(policy={"admin_comment": True})
    job = site.cluster.sbatch(HELD, "--gres=gpu:4", "-wn1", ":", "--gres=gpu:4", "-wn2")
    site.cluster.run("scontrol", "update", f"JobId={job}+1", "AdminComment=ticket 5")
    fail_with_a_fault_on_n2(site, job)
    verdict = "n2 GPU0 failed first: fell off the bus (Xid 79)"
    assert headline(site, job) == f"Job {job}, on 2 nodes: {verdict}"
    assert headline(site, job, with_slurm=False) == f"Job {job}, on 2 nodes: {verdict}"
    assert headline(site, f"{job}+1", with_slurm=False) == f"Job {job}+1, on 1 node: {verdict}"
    comments = site.cluster.run("squeue", "-h", "-j", job, "--sort=i", "-O", "admin_comment:200")
    assert list(map(str.strip, comments.splitlines())) == [
        f"gpuhealth:requeued=1; gpuhealth: attempt 1: {verdict}; see gpuhealth job {job}",
        "ticket 5",
    ]
    monkeypatch.setenv("SLURM_CONF", str(site.cluster.conf))
    assert connect("scontrol").job(job).requeued_attempts == (1,)
