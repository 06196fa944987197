import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_gpuhealth.model.job import HookJob
from slurm_gpuhealth.slurm.env import exit_of, hook_job, short_host_name
from slurm_gpuhealth.slurm.node_conf import node_name
from tests.support.cluster import USER, Cluster, needs_slurm

SUFFIXES = "UID GID GPUS NUM_NODES RESTART_COUNT EXIT_CODE EXIT_CODE2 DERIVED_EC CPUS_PER_NODE"


def test_no_job_without_an_id():
    assert hook_job({}) is None
    assert hook_job({"SLURM_JOB_ID": "²"}) is None
    assert hook_job({"SLURM_JOBID": "7"}) == HookJob(7)


def test_an_unknown_user_is_not_root():
    assert hook_job({"SLURM_JOB_ID": "7", "SLURM_JOB_UID": "-1"}).uid is None
    assert hook_job({"SLURM_JOB_ID": "7", "SLURM_JOB_UID": "0"}).uid == 0


def test_the_account():
    assert hook_job({"SLURM_JOB_ID": "7", "SLURM_JOB_ACCOUNT": "vision"}).account == "vision"


def test_mig_instances():
    environ = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "9,2", "CUDA_VISIBLE_DEVICES": "MIG-ab,2"}
    job = hook_job(environ)
    assert (job.gpus, job.gpu_uuids) == ((9, 2), ("MIG-ab",))


@pytest.mark.parametrize(
    ("text", "expected"),
    [("3:0", (3, 0)), ("768", (3, 0)), ("139", (0, 11)), ("253", (0, 125)), ("4294967294", (0, 0))],
)
def test_exit_codes(text, expected):
    assert exit_of(text) == expected


def test_a_failed_step_fails_the_job():
    assert hook_job({"SLURM_JOB_ID": "7", "SLURM_JOB_DERIVED_EC": "256"}).failed
    assert not hook_job({"SLURM_JOB_ID": "7", "SLURM_JOB_EXIT_CODE2": "0:0"}).failed


@given(st.dictionaries(st.sampled_from(SUFFIXES.split()), st.text() | st.text("019,:-")))
def test_junk_leaves_a_usable_job(junk):
    job = hook_job({"SLURM_JOB_ID": "7", **{f"SLURM_JOB_{key}": junk[key] for key in junk}})
    assert job.id == 7
    assert min(0, job.restarts, job.exit_status, job.exit_signal, *job.gpus) == 0


def test_node_name(tmp_path):
    conf = tmp_path / "slurm.conf"
    environ = {"SLURM_CONF": str(conf)}
    assert node_name({**environ, "SLURMD_NODENAME": "n3"}) == "n3"
    assert node_name(environ) == short_host_name()
    conf.write_text(f"NodeName=g[9,1-2] NodeHostname=zz,{short_host_name()},aa\n")
    assert node_name(environ) == "g1"


def test_a_cache_hit_imports_nothing_heavy(tmp_path):
    (tmp_path / "slurm.conf").write_text("NodeName=n[1-2] Gres=gpu:8\n")
    code = (
        "import os, sys; from slurm_gpuhealth.slurm.node_conf import node_conf;"
        "print(node_conf('n1', os.environ, sys.argv[1]).gpus, *sys.modules)"
    )
    argv = [sys.executable, "-c", code, tmp_path / "cache"]
    environ = {**os.environ, "SLURM_CONF": str(tmp_path / "slurm.conf")}
    miss, hit = (subprocess.check_output(argv, env=environ, text=True).split() for _ in range(2))
    heavy = {"ClusterShell", "subprocess", "slurm_gpuhealth.model.slurm"}
    assert miss[0] == hit[0] == "8"
    assert heavy <= set(miss)
    assert not heavy & set(hit)


@needs_slurm
def test_a_real_epilog_finds_its_job_and_slurms_programs():
    epilog = f"""#!{sys.executable}
import os
from slurm_gpuhealth.slurm import client, env as environment, node_conf, programs
job, node = environment.hook_job(os.environ), node_conf.node_name(os.environ)
whole = node_conf.job_holds_whole_node(job, node_conf.node_conf(node, os.environ, "{{dir}}/cache"))
state = client.connect("scontrol").job(job.id).state
with open("{{dir}}/seen", "w") as file:
    print(job.id, job.user, len(job.gpus), job.exit_status, job.stdout, job.node_list, file=file)
    print(node, whole, state, os.path.isdir(programs.daemon_prefix() + "/sbin"), file=file)
"""
    with Cluster(["Epilog={dir}/epilog"], {"epilog": epilog}) as cluster:
        options = ["--gres=gpu:2", "--exclusive", "-w", "n2", "-o", "/dev/null"]
        job_id = cluster.sbatch("exit 3", *options, user=USER)
        cluster.wait_for_job(job_id, "FAILED")
        # An exclusive job is given all of the node's GPUs.
        expected = f"{job_id} {USER} 4 3 /dev/null n2\nn2 True FAILED True\n"
        assert (cluster.dir / "seen").read_text() == expected
