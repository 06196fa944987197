"""What needs slurmdbd: the verdict in sacct, the record of drains, and Slurm's operators."""

import subprocess

import pytest

from tests.on_slurm.test_epilog import finish, start
from tests.on_slurm.test_prolog import run_job
from tests.support.cluster import USER, Cluster
from tests.support.machine import BIN
from tests.support.site import HOOK_FILES, HOOK_LINES, Site

FELL_OFF = "failed first: fell off the bus (Xid 79)"


@pytest.fixture(scope="module")
def cluster():
    with Cluster(HOOK_LINES, HOOK_FILES) as running:
        yield running


@pytest.fixture
def site(cluster, tmp_path):
    running = Site(cluster, tmp_path)
    running.fleet = cluster.dir / tmp_path.name  # which other users can reach
    running.fleet.mkdir()
    for machine in running.machines:
        machine.configure(paths={"fleet": running.fleet}, policy={"admin_comment": True})
    yield running
    cluster.start_accounting()
    running.close()


def sacct(site, job, field, last="FAILED"):
    """Return a field of each attempt, once slurmdbd knows how the last one ended."""

    def ended():
        text = site.cluster.run("sacct", "-XDnP", "-j", job, "-o", f"State,{field}", user=USER)
        rows = [line.split("|") for line in text.splitlines()]
        return rows and rows[-1][0] == last and [value for _, value in rows]

    return site.cluster.wait_for(ended, "sacct")


def comments(site, job, last="FAILED"):
    site.settle()
    return sacct(site, job, "AdminComment", last)


def test_a_job_on_two_nodes_gets_their_joint_verdict(site):
    job = start(site, "exit 1", "-N2", "--no-requeue")
    site.n2.xid(79, 3, "GPU has fallen off the bus.")
    finish(site, job, "FAILED")
    verdict = f"gpuhealth: attempt 1: n2 GPU3 {FELL_OFF}; see gpuhealth job {job}"
    assert comments(site, job) == [verdict]


def test_a_requeued_jobs_verdict_stands_on_its_next_attempt(site):
    job = start(site, "exit 1")
    site.n1.xid(79, 3, "GPU has fallen off the bus.")
    finish(site, job, "COMPLETED")
    verdict = f"gpuhealth: attempt 1: n1 GPU3 {FELL_OFF}; see gpuhealth job {job}"
    assert comments(site, job, "COMPLETED")[-1] == f"gpuhealth:requeued=1; {verdict}"
    assert sacct(site, job, "NodeList", "COMPLETED") == ["n1", "n2"]


def test_only_the_task_that_failed_gets_one_though_it_has_the_arrays_id(site):
    array = site.cluster.sbatch(
        "exit $SLURM_ARRAY_TASK_ID", "--array=0-1", "--gres=gpu:4", user=USER
    )
    assert sacct(site, f"{array}_1", "JobIDRaw") == [str(array)]
    assert comments(site, f"{array}_1")[0].endswith(f"; see gpuhealth job {array}_1")
    assert comments(site, f"{array}_0", "COMPLETED") == [""]


def test_a_heterogeneous_jobs_verdict_is_on_its_leader_alone(site):
    job = start(site, "exit 1", "--no-requeue", "-wn1", ":", "--gres=gpu:4", "-wn2")
    site.cluster.run("scontrol", "update", f"JobId={job}+1", "AdminComment=ticket 5")
    site.n2.xid(79, 0, "GPU has fallen off the bus.")
    (site.cluster.work / f"go.{job}").touch()
    site.wait_for_reason("xid-79", "n2")
    assert f"n2 GPU0 {FELL_OFF}" in comments(site, f"{job}+0")[0]
    assert site.cluster.run("sacct", "-XnP", f"-j{job}+1", "-oAdminComment") == "ticket 5\n"


def test_a_sites_own_comment_stays(site):
    job = start(site, "exit 1")
    site.cluster.run("scontrol", "update", f"JobId={job}", "AdminComment=ticket 5")
    finish(site, job, "FAILED")
    assert comments(site, job) == ["ticket 5"]


def test_a_jobs_own_words_stay_text(site):
    job = start(site, 'echo "KeyError: \'a|b\' \\"c\\" where user=root, set x=%_\\\\"; exit 1')
    finish(site, job, "FAILED")
    (comment,) = comments(site, job)
    assert comment.startswith("gpuhealth: attempt 1: ")
    assert comment.endswith(f"; see gpuhealth job {job}")


def test_while_slurmdbd_is_down_the_node_drains_and_the_job_ends_with_a_verdict(site):
    job = start(site, "exit 1", "--no-requeue")
    site.cluster.stop_accounting()
    site.n1.xid(79, 3, "GPU has fallen off the bus.")
    finish(site, job, "FAILED")
    assert "xid-79 GPU3" in site.reason()
    site.cluster.wait_for(lambda: f"n1 GPU3 {FELL_OFF}" in site.n2.cli("job", job).stdout)


def test_sacctmgr_has_the_drain_and_its_reason(site):
    site.n1.nvml("2.width=8")
    run_job(site, "--gres=gpu:4")
    argv = ("sacctmgr", "-nP", "show", "event", "nodes=n1", "format=Reason")
    site.cluster.wait_for(lambda: site.reason() in site.cluster.run(*argv).splitlines())


def test_a_silence_counts_only_from_an_operator(site):
    cluster = site.cluster
    subprocess.run(["useradd", "ann"], check=True)  # Slurm makes no operator of nobody
    config = cluster.write("login.toml", f'[paths]\nfleet = "{site.fleet}"\n')
    (site.fleet / ".requests").mkdir()
    (site.fleet / ".requests").chmod(0o1777)

    def silence():
        command = f"{BIN}/gpuhealth silence pcie-width -w n1 --for 1h --why riser 2>&1"
        env = {"GPUHEALTH_CONFIG": str(config)}
        return cluster.run("sh", "-c", command, user="ann", env=env, check=False)

    cluster.run("sacctmgr", "-i", "add", "user", "ann", "account=root")
    assert "only root or a Slurm operator" in silence()
    cluster.run("sacctmgr", "-i", "modify", "user", "ann", "set", "AdminLevel=Operator")
    cluster.wait_for(lambda: "only root" not in silence(), "slurmctld to hear of it")
    for machine in site.machines:
        machine.hook("periodic")
        machine.nvml("2.width=8")
        machine.hook("periodic")
    assert not site.reason("n1") and "pcie-width" in site.reason("n2")
