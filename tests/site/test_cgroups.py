"""Hooks and commands behind a job's real device cgroup, which hides the GPUs of other jobs."""

import json
import sys

import pytest

from slurm_gpuhealth.watch.processes import job_processes
from tests.on_slurm.test_epilog import finish, start, verdict
from tests.on_slurm.test_prolog import nodes_that_ran, run_job
from tests.support.agent import agents_on
from tests.support.cluster import Cluster
from tests.support.guarded import state_of
from tests.support.machine import BIN
from tests.support.site import HOOK_FILES, HOOK_LINES, Site

# Notes the GPUs that it may open, and goes on as usual.
PROLOG = HOOK_FILES["prolog"].replace(
    "\n",
    "\nfor n in 0 1 2 3; do [ ! -r {dir}/dev/nvidia$n ] || printf $n; done"
    " > {dir}/work/seen.$SLURM_JOB_ID.$SLURMD_NODENAME\n",
    1,
)


@pytest.fixture(scope="module")
def cluster():
    lines = [*HOOK_LINES, "PrologFlags=RunInJob,DeferBatch"]
    with Cluster(lines, {**HOOK_FILES, "prolog": PROLOG}) as running:
        yield running


@pytest.fixture(params=["", "hooks"], ids=["alone", "agent"])
def site(cluster, tmp_path, request):
    running = Site(cluster, tmp_path)
    with agents_on(running, request.param):
        yield running
    running.close()


def seen_by_prolog(site, job):
    return (site.cluster.work / f"seen.{job}.n1").read_text()


def test_hidden_gpus_are_not_missing(site):
    site.n1.hook("periodic")
    job = run_job(site, "--gres=gpu:1", "-w", "n1")
    site.settle()
    assert (seen_by_prolog(site, job), nodes_that_ran(site, job)) == ("0", ["n1"])
    assert not site.reason()


def test_a_node_first_seen_from_inside_a_job_learns_nothing_wrong(site):
    for count in (1, 4, 2):
        job = run_job(site, f"--gres=gpu:{count}", "-w", "n1")
        assert seen_by_prolog(site, job) == "0123"[:count]
    site.n1.hook("periodic")
    site.settle()
    assert not site.reason()
    assert site.n1.json("check")["findings"] == []


@pytest.mark.parametrize(
    ("fault", "reason"), [("3.remap_pending=1", "remap-pending GPU3"), ("3.lost=1", "GPU3")]
)
def test_the_reason_numbers_the_gpu_as_outside_the_job(site, fault, reason):
    start(site, "true", "--gres=gpu:2", "-w", "n1")
    site.n1.nvml(fault)
    job = run_job(site, "--gres=gpu:2")
    assert (seen_by_prolog(site, job), nodes_that_ran(site, job)) == ("23", ["n2"])
    assert reason in site.reason()


def test_an_xid_belongs_to_the_job_that_holds_its_gpu(site):
    first = start(site, "exit 1", "--gres=gpu:2", "-w", "n1")
    second = start(site, "exit 1", "--gres=gpu:2")
    site.n1.xid(95, 2)
    assert finish(site, first, "FAILED", "COMPLETED")["Restarts"] == "0"
    assert finish(site, second, "FAILED", "COMPLETED")["Restarts"] == "1"
    assert verdict(site.n1, first)["name"] != "gpu_hardware"
    assert (verdict(site.n1, second)["name"], verdict(site.n1, second)["gpu"]) == (
        "gpu_hardware",
        2,
    )
    assert "xid-95 GPU2" in site.reason()


def test_check_in_a_job_sees_its_gpus_and_finds_none_missing(site):
    site.n1.hook("periodic")
    start(site, "true", "--gres=gpu:1", "-w", "n1")

    def in_job(*words):
        script = f". {site.cluster.dir}/n1.env; {BIN}/gpuhealth {' '.join(words)}"
        return json.loads(site.cluster.run("srun", "-wn1", "--gres=gpu:2", "sh", "-c", script))

    gpus = in_job("snapshot")["gpus"]
    assert [gpu["uuid"] for gpu in gpus] == [site.n1.uuid(1), site.n1.uuid(2)]
    assert in_job("check", "--json")["findings"] == []


def test_a_process_that_left_its_parents_is_found_by_its_cgroup(cluster, tmp_path):
    file = tmp_path / "pid"
    for name in cluster.nodes:
        cluster.write(f"{name}.env", "false\n")
    daemon = "import os, time; os.fork() and exit(); print(os.getpid(), flush=True); time.sleep(99)"
    job, other = (
        cluster.sbatch(script, "-w", "n1")
        for script in (f"setsid {sys.executable} -c '{daemon}' > {file}; sleep 99", "sleep 99")
    )
    pid = int(cluster.wait_for(lambda: file.exists() and file.read_text()))
    cluster.wait_for_job(other, "RUNNING")
    assert pid in [each.pid for each in job_processes("/proc", job)]
    assert pid not in [each.pid for each in job_processes("/proc", other)]
    cluster.cancel_jobs()
    assert state_of(pid) in "XZ"
