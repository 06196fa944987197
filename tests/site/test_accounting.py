"""What slurmdbd keeps of the jobs that gpuhealth stops and requeues, and our advice on sacct."""

from tests.on_slurm.test_epilog import finish, start
from tests.on_slurm.test_prolog import run_job


def attempts(site, job, fields, last="COMPLETED"):
    """Return sacct's fields for each attempt, once slurmdbd knows how the last one ended."""

    def ended():
        text = site.cluster.run("sacct", "-XDnP", "-j", job, "-o", f"State,{fields}")
        rows = [tuple(line.split("|")) for line in text.splitlines()]
        return rows and rows[-1][0] == last and rows

    return site.cluster.wait_for(ended, "sacct")


def test_each_attempt_of_a_requeued_job_is_kept_with_its_node(site):
    job = start(site, "exit 1")
    site.n1.xid(79, 3, "GPU has fallen off the bus.")
    finish(site, job, "COMPLETED")
    assert [row[1] for row in attempts(site, job, "NodeList")] == ["n1", "n2"]


def test_sacctmgr_has_the_drain_and_its_reason(site):
    site.n1.nvml("2.width=8")
    run_job(site, "--gres=gpu:4")
    argv = ("sacctmgr", "-nP", "show", "event", "nodes=n1", "format=Reason")
    site.cluster.wait_for(lambda: site.reason() in site.cluster.run(*argv).splitlines())


def test_classify_takes_sacct_s_exit_code(site):
    job = site.cluster.sbatch("kill -SEGV $$")
    ((_, code),) = attempts(site, job, "ExitCode", "FAILED")
    assert code == "0:11"
    assert site.n1.json("classify", "--exit-code", code)["category"] == "application"
