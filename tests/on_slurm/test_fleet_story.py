"""From a job that fails to a slice that moves, as root and as a user who owns none of it."""

import json
import os
import pwd
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.cluster import USER, needs_slurm
from tests.support.machine import BIN
from tests.support.site import Site
from tests.support.topology import cluster_with_blocks

pytestmark = needs_slurm

OWNER = "daemon"
ROOT = Path(__file__).resolve().parents[2]
FAILING_JOB = """
touch $SLURM_JOB_ID.on; until [ -e $SLURM_JOB_ID.go ]; do sleep 0.1; done
echo 'Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9) SECRET'; exit 1
"""


@pytest.fixture
def site(tmp_path):
    with cluster_with_blocks() as cluster:
        running = Site(cluster, tmp_path)
        for machine in running.machines:
            machine.configure(paths={"fleet": cluster.dir / "fleet"})
        yield running
        running.close()


@pytest.fixture
def user(site):
    """Run gpuhealth as nobody, with the system's Python if ours is out of that user's reach."""
    cluster, account = site.cluster, pwd.getpwnam(USER)
    cluster.write("webhook", "http://127.0.0.1:1/SECRET").chmod(0o600)
    settings = 'paths.fleet = "{dir}/fleet"\nnotify.webhook_file = "{dir}/webhook"\n'
    config = cluster.write("gpuhealth.toml", settings)
    path = os.pathsep.join([str(ROOT), sysconfig.get_path("purelib")])

    def start(*argv):
        return subprocess.run(
            list(map(str, argv)),
            env={**cluster.env, "GPUHEALTH_CONFIG": str(config), "PYTHONPATH": path},
            cwd=cluster.work,
            user=account.pw_uid,
            group=account.pw_gid,
            extra_groups=[],
            capture_output=True,
            text=True,
        )

    def run(*words, status=0):
        done = start(python, BIN / "gpuhealth", *words)
        assert (done.returncode, bool(done.stderr)) == (status, bool(status)), done.stderr
        return done.stdout + done.stderr

    for python in (sys.executable, "/usr/bin/python3"):
        if start("env", python, BIN / "gpuhealth", "status", "--help").returncode == 0:
            return run
    pytest.skip(f"{USER} can run this checkout with no Python")


def admin(site, *words):
    done = site.n1.cli(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


def periodic(site):
    for machine in site.machines:
        machine.hook("periodic")


def ran_on(site):
    job = site.cluster.sbatch("true", "--gres=gpu:4", "--reservation=train", user=OWNER)
    nodes = site.cluster.wait_for_job(job, "COMPLETED")["NodeList"]
    site.settle()
    return nodes


def test_the_whole_story(site, user):
    cluster = site.cluster
    periodic(site)
    assert user("status").startswith("n[1-2]  ok\n")

    options = ("-N2", "--gres=gpu:4", "--no-requeue", "--job-name=SECRET")
    job = cluster.sbatch(FAILING_JOB, *options, user=OWNER)
    cluster.wait_for((cluster.work / f"{job}.on").exists, "the job to start")
    assert "after its nodes' next periodic run" in user("job", job, status=2)
    site.n2.xid(79, 1, "pid=5, name=SECRET, GPU has fallen off the bus.")
    (cluster.work / f"{job}.go").touch()
    site.wait_for_reason("xid-79", "n2")
    cluster.wait_for(lambda: "n1 only followed" in site.n1.cli("job", job).stdout, "both verdicts")
    assert "n2 GPU1 failed first" in user("job", job)
    assert "n1 only followed, with no fault of its own" in user("job", job)
    nodes = json.loads(user("status", "--json"))["nodes"]
    assert [(node["status"], node["out"]) for node in nodes] == [("ok", False), ("fail", True)]
    views = (("job", job, "--json"), ("report", "-o-"), ("lemons",), ("compare", "n2", "n1"))
    seen = [user(*words) for words in (*views, ("inventory", "--csv"), ("status",))]
    seen += [path.read_text() for path in (cluster.dir / "fleet").glob("n?.json")]
    assert not any("SECRET" in text or OWNER in text for text in seen)

    site.admin("State=RESUME", name="n2")
    periodic(site)
    create = ("slice", "create", "train", "--blocks", 1, "--user", OWNER)
    user(*create, status=2)
    assert "Reserved b1 (n1) as train for daemon" in admin(site, *create)
    assert ran_on(site) == "n1"
    assert user("slice", "repair") == "train: healthy\n"

    site.n1.nvml("2.remap_failed=1")
    periodic(site)
    site.wait_for_reason("GPU2")
    blocks = json.loads(user("blocks", "--json"))["blocks"]
    assert [(each["name"], each["state"], each["reservations"]) for each in blocks] == [
        ("b1", "out", ["train"]),
        ("b2", "healthy", []),
    ]
    assert "GPU2" in user("slice", "show", "train")
    for verb in ("repair", "delete"):
        refusal = user("slice", verb, "train", status=2)
        assert "only root or a Slurm operator" in refusal or "permission denied" in refusal
    assert "swapped b1 for b2 (n2); n1: gpuhealth: " in admin(site, "slice", "repair", "train")
    assert ran_on(site) == "n2"

    assert "Deleted train" in admin(site, "slice", "delete", "train")
    assert "No reservations" in cluster.run("scontrol", "show", "reservations")

    assert "no known error" in user("classify", "--exit-code", 1)
    (cluster.dir / "gpuhealth.toml").chmod(0o600)
    assert "put its secret in notify.webhook_file" in user("job", job, status=2)
