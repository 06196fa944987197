"""The installed prolog, run by the real slurmd."""

import shutil

import pytest

from tests.support.cluster import needs_slurm
from tests.support.site import end_workers, workers_of

pytestmark = needs_slurm

WHERE = "echo $SLURMD_NODENAME >> ran.$SLURM_JOB_ID"


def nodes_that_ran(site, job):
    path = site.cluster.work / f"ran.{job}"
    return path.read_text().split() if path.exists() else []


def run_job(site, *options):
    job = site.cluster.sbatch(WHERE, *options)
    site.cluster.wait_for_job(job, "COMPLETED")
    return job


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda node: node.nvml("2.width=8"), "pcie-width GPU2 link is x8, not x16; reboot"),
        (
            lambda node: node.nvml("1.link.7=0"),
            "nvlink-down GPU1 1 of 18 links down (link 7); reset",
        ),
        (lambda node: node.nvml("3.remap_pending=1"), "remap-pending GPU3 a memory row waits"),
        (lambda node: node.unplug_last_gpu(), "gpu-missing 3 GPUs found, Slurm's GRES has 4; "),
    ],
    ids=["pcie", "nvlink", "remap", "missing"],
)
def test_a_job_moves_off_a_faulty_node(site, fault, reason):
    fault(site.n1)
    job = run_job(site, "--gres=gpu:4")
    assert nodes_that_ran(site, job) == ["n2"]
    assert site.reason().startswith("gpuhealth: " + reason)
    assert not site.reason("n2")


def block_state(node):
    shutil.rmtree(node.state, ignore_errors=True)  # an agent has made it
    node.state.write_text("a file where the directory should be")


@pytest.mark.parametrize("situation", ["none", "config", "observe", "state"])
def test_the_job_runs_and_nothing_drains(site, situation):
    if situation == "observe":
        site.n1.nvml("2.remap_pending=1")
    if situation == "config":
        site.n1.configure(policy={"mood": "enforce"})
    elif situation == "observe":
        site.n1.configure(policy={"mode": "observe"})
    elif situation == "state":
        block_state(site.n1)
    job = run_job(site, "--gres=gpu:4", "-w", "n1")
    site.settle()
    assert nodes_that_ran(site, job) == ["n1"]
    assert not site.reason()


def test_in_observe_mode_only_a_listed_check_moves_a_job(site):
    site.n1.configure(policy={"mode": "observe", "enforce": ["remap-pending"]})
    site.n1.nvml("1.width=8")
    assert nodes_that_ran(site, run_job(site, "--gres=gpu:4", "-w", "n1")) == ["n1"]
    site.settle()
    assert not site.reason()
    site.n1.nvml("2.remap_pending=1")
    assert nodes_that_ran(site, run_job(site, "--gres=gpu:4")) == ["n2"]
    assert site.reason().startswith("gpuhealth: remap-pending GPU2")
    assert "more)" not in site.reason()


def test_a_fault_drains_though_no_state_can_be_written(site):
    block_state(site.n1)
    site.n1.nvml("2.remap_pending=1")
    assert nodes_that_ran(site, run_job(site, "--gres=gpu:4")) == ["n2"]
    assert "remap-pending GPU2" in site.reason()


def test_a_hung_driver_drains_by_the_deadline(site):
    site.n1.configure(limits={"probe_seconds": 2})
    site.n1.nvml("2.width=!hang")
    assert nodes_that_ran(site, run_job(site, "--gres=gpu:1")) == ["n2"]
    assert site.reason().startswith("gpuhealth: driver hung at GPU2 (no answer in 2 s); reboot")


def test_a_fault_on_another_gpu_drains_and_lets_the_job_start(site):
    site.n1.nvml("3.remap_pending=1")
    assert nodes_that_ran(site, run_job(site, "--gres=gpu:1", "-w", "n1")) == ["n1"]
    assert "remap-pending GPU3" in site.reason()


def test_a_job_without_gpus_is_checked_only_if_it_has_the_node_alone(site):
    site.n1.nvml("3.remap_pending=1")
    assert nodes_that_ran(site, run_job(site, "-w", "n1")) == ["n1"]
    assert not site.reason()
    assert nodes_that_ran(site, run_job(site, "-c", "4")) == ["n2"]
    assert "remap-pending GPU3" in site.reason()


@pytest.mark.parametrize("state", ["DRAIN", "DOWN"])
def test_an_admins_reason_is_kept(site, state):
    site.n1.nvml("0.remap_pending=1")
    site.admin(f"State={state}", "Reason=new fans")
    assert site.n1.hook("prolog", job=999).returncode == 1
    site.settle()
    assert site.reason() == "new fans"


def test_one_task_of_an_array_is_requeued_alone(site):
    site.admin("State=DRAIN", "Reason=not yet", name="n2")
    site.n1.nvml("3.remap_pending=1")
    # The last task to start has the array's own id, and here it gets the faulty GPU.
    script = "echo $SLURM_ARRAY_TASK_ID >> array.$SLURM_ARRAY_JOB_ID; sleep 8"
    job = site.cluster.sbatch(script, "--array=0-3", "--gres=gpu:1")
    site.wait_for_reason("remap-pending")
    site.admin("State=RESUME", name="n2")
    site.cluster.wait_for(lambda: not site.cluster.run("squeue", "-h"), "the array")
    assert sorted((site.cluster.work / f"array.{job}").read_text().split()) == list("0123")
    assert site.cluster.run("scontrol", "show", "job", job).count("Restarts=1") == 1


def test_no_line_runs_when_a_jobs_second_node_is_faulty(site):
    site.n2.nvml("0.remap_pending=1")
    job = site.cluster.sbatch(WHERE, "-N2", "--gres=gpu:4")
    site.wait_for_reason("remap-pending", "n2")
    assert site.cluster.wait_for_job(job, "PENDING")["Priority"] != "0"
    assert nodes_that_ran(site, job) == []


@pytest.mark.parametrize("admin_first", [False, True])
def test_without_the_controller_the_start_fails_and_the_reason_follows(site, admin_first):
    site.n1.configure(limits={"slurm_seconds": 1})
    calls = site.n1.root / "calls"
    site.n1.nvml("0.remap_pending=1", "delay_ms=20", f"calls={calls}")
    job = site.cluster.sbatch(WHERE, "--gres=gpu:4")
    site.cluster.wait_for(calls.exists, "the prolog")
    site.cluster.stop_controller()
    persistent = site.n1.state / "memo.json"
    site.cluster.wait_for(
        lambda: persistent.exists() and f'"stopped_jobs": [{job}]' in persistent.read_text()
    )
    site.n1.nvml("delay_ms=0")
    if admin_first:
        site.cluster.wait_for(lambda: workers_of(site.n1, "worker"))
        end_workers(site.n1, "worker")
    site.cluster.start_controller()
    if admin_first:
        site.admin("State=DRAIN", "Reason=mine")
        site.n1.hook("periodic")
    site.wait_for_reason("mine" if admin_first else "gpuhealth: remap-pending GPU0")
    site.cluster.wait_for_job(job, "COMPLETED")
    assert nodes_that_ran(site, job) == ["n2"]


def test_check_drain_and_resume_by_hand(site):
    site.n1.nvml("2.remap_pending=1")
    assert site.n1.cli("check").returncode == 1
    assert not site.reason()
    assert site.n1.cli("check", "--drain").returncode == 1
    assert "remap-pending GPU2" in site.reason()
    site.settle()
    refusal = site.n1.cli("resume")
    assert refusal.returncode == 1
    assert "still faulty" in refusal.stderr
    site.n1.heal()
    assert site.n1.cli("resume").returncode == 0
    assert not site.reason()


def test_a_manual_drain_is_the_admins(site):
    assert site.n1.cli("drain", "n[1-2]", "--reason", "fans\nagain").returncode == 0
    assert site.reason() == site.reason("n2") == "fans again"
    assert site.n1.cli("drain", "--reason", "other").returncode == 1
    assert site.n1.cli("resume").returncode == 1
    assert site.n1.cli("resume", "n1", "n2", "--force").returncode == 0
    assert not site.reason() + site.reason("n2")


def test_a_faulty_node_asks_slurm_about_a_job_whose_gpus_it_was_not_told(site):
    options = (["--gres=gpu:1"], ["--gpus=1"], [])
    jobs = [site.cluster.sbatch("true", "--hold", *each) for each in options]
    site.n1.nvml("0.remap_pending=1")
    site.n1.hook("periodic")
    assert [site.n1.hook("prolog", job=job, gpus="").returncode for job in jobs] == [1, 1, 0]


@pytest.mark.parametrize(
    ("hooks", "fault"),
    [
        (["prolog"], lambda machine: machine.nvml("0.remap_pending=1")),
        (["prolog", "epilog"], lambda machine: machine.xid(95, 0)),
    ],
    ids=["beside a GPU job", "after a GPU job"],
)
def test_a_new_fault_stops_a_job_whose_gpus_a_restarted_controller_hid(site, hooks, fault):
    plain = site.cluster.sbatch("true", "--hold")
    hidden = site.cluster.sbatch("true", "--hold", "--gres=gpu:1")
    for hook in hooks:
        site.n1.hook(hook, job=999, gpus="3")
    fault(site.n1)
    assert (site.n1.hook("prolog", job=plain, gpus="").returncode, site.reason()) == (0, "")
    assert site.n1.hook("prolog", job=hidden, gpus="").returncode == 1
    assert "GPU0" in site.reason()


def test_a_lost_port_drains_until_the_change_is_accepted(site):
    site.n1.rdma_port("mlx5_0")
    run_job(site, "--gres=gpu:4", "--nodelist=n1")
    site.settle()
    site.n1.rdma_port("mlx5_0", state="1: DOWN")
    assert nodes_that_ran(site, run_job(site, "--gres=gpu:4")) == ["n2"]
    assert "mlx5_0/1 is down, and was active; run gpuhealth rebaseline if" in site.reason()
    assert site.n1.json("rebaseline")["outcome"] == "n1: back in service"
    assert nodes_that_ran(site, run_job(site, "--gres=gpu:4", "--nodelist=n1")) == ["n1"]
