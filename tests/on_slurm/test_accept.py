"""gpuhealth accept on a real Slurm, with the real hooks, PyTorch and pynvml on stand-in nodes."""

import json
import os
import re
import shlex
import signal
import subprocess

import pytest

from slurm_gpuhealth.collectors.saved import read_snapshot
from slurm_gpuhealth.network.accept.figures import read_figures
from tests.support.all_reduce import FakeAllReduce
from tests.support.cluster import needs_slurm
from tests.support.dcgmi import FakeDcgmi
from tests.support.machine import BIN, Machine
from tests.support.perftest import FakePerftest
from tests.support.pytorch import TorchGpus, needs_torch
from tests.support.site import TASK_PROLOG, Site

pytestmark = needs_slurm

USER = "daemon"  # Slurm 25.11 reserves nothing for nobody

REASON = 'new: rack 7, "PO 4711"\nask Kim'
OURS = "gpuhealth: stress-hot GPU1 slowed for heat; check its cooling"
ONLY_DCGM = ("--skip=burn-in", "--skip=network")


class Batch(Site):
    """Six good nodes, and the machine on which the admin types."""

    def __init__(self, cluster, root):
        super().__init__(cluster, root)
        self.dcgmi = {node.name: FakeDcgmi(node.root, gpus=4) for node in self.machines}
        self.all_reduce = FakeAllReduce(root)
        self.head = Machine(root / "head", "head", gpus=0)
        self.head.more_env |= {"SLURM_CONF": str(cluster.conf), "PATH": cluster.env["PATH"]}
        self.head.configure(
            paths={"all_reduce_perf": self.all_reduce.path},
            network={"srun_options": [f"--task-prolog={cluster.write('task', TASK_PROLOG)}"]},
        )

    def start(self, *arguments):
        self.export()
        return subprocess.Popen(
            [BIN / "gpuhealth", "accept", "--level=1", "--seconds=0.5", *map(str, arguments)],
            env=self.head.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def accept(self, *arguments):
        return finished(self.start(*arguments))

    def nodes(self, *arguments):
        status, out, err = self.accept(*arguments, "--json")
        assert out, err
        return status, {node["name"]: node for node in json.loads(out)["nodes"]}

    def whole_reason(self, name):
        shown = self.cluster.run("sinfo", "-h", "-n", name, "-o", "%T %E").strip()
        return shown.partition(" ")[2] if shown.startswith("drain") else ""

    def leftovers(self):
        reservations = re.findall(
            r"Name=(gpuhealth\S+)", self.cluster.run("scontrol", "show", "res")
        )
        jobs = self.cluster.run("squeue", "-h", "--states=PENDING,RUNNING", "-o", "%j").split()
        return reservations + [name for name in jobs if name.startswith("gpuhealth")]


def finished(process):
    out, err = process.communicate(timeout=600)
    assert "Traceback" not in err, err
    return process.returncode, out, err


@pytest.fixture
def batch(six_nodes, tmp_path):
    running = Batch(six_nodes, tmp_path)
    yield running
    running.close()


@needs_torch
def test_a_good_batch_passes_and_keeps_its_drains(batch):
    for node in batch.machines[:2]:
        TorchGpus(node, tflops={})
        node.nvml("reasons=4")  # the power cap
        node.rdma_port("mlx5_0")
        FakePerftest(node)
    batch.admin("State=DRAIN", f"Reason={REASON}")
    batch.admin("State=DRAIN", f"Reason={OURS}", name="n2")
    batch.head.state.mkdir(exist_ok=True)
    before = {"serial": "16500n21", "uuid": batch.n2.uuid(1), "at_fault": True, "max_c": 88}
    (batch.head.state / "gpu-figures.jsonl").write_text(
        json.dumps({"version": 1, "time": 0, "node": "n2", "gpu": 1, **before})
    )
    baseline = batch.head.root / "baseline.json"
    status, out, _ = batch.accept("-w", "n[1-2]", "--partners=n[3-4]", "--save-baseline", baseline)
    assert (status, [line.split() for line in out.splitlines()[1:3]]) == (
        0,
        [[name, *["pass"] * 6, "600", "31"] for name in ("n1", "n2")],
    ), out
    assert "n2: GPU1: 600 TFLOP/s at 31 C; last time 88 C, when it failed\n" in out
    assert out.endswith("To return them: gpuhealth resume --force 'n[1-2]'\n")
    assert [batch.whole_reason(name) for name in ("n1", "n2", "n3")] == [REASON, OURS, ""]
    assert len(read_figures(str(batch.head.state / "gpu-figures.jsonl"))) == 1 + 8
    assert not batch.leftovers()
    assert [len(dcgmi.calls) for dcgmi in batch.dcgmi.values()] == [1, 1, 0, 0, 0, 0]
    assert read_snapshot(str(baseline)).gpus[0].uuid == batch.n1.uuid(0)
    assert batch.n2.cli("check", "--baseline", baseline).returncode == 0
    resumed = batch.head.cli(*shlex.split(out.rpartition("gpuhealth ")[2]))
    assert [batch.whole_reason(name) for name in ("n1", "n2")] == ["", ""], resumed


@needs_torch
def test_a_slow_gpu_a_hot_one_and_a_bad_link_are_named(batch):
    slow, hot, bad_link = batch.machines[:3]
    TorchGpus(slow, tflops={2: 540})
    TorchGpus(hot, tflops={})
    hot.nvml("1.celsius=87", "1.margin=0", "1.reasons=32")
    TorchGpus(bad_link, tflops={0: 575})  # which is tested again, and passes
    batch.all_reduce.set(n3="slow")
    batch.admin("State=DRAIN", "Reason=fan swapped", name="n2")
    status, nodes = batch.nodes("-w", "n[1-3]", "--partners=n[4-6]", "--drain")
    assert (status, [node["result"] for node in nodes.values()]) == (1, ["fail"] * 3), nodes
    assert (
        nodes["n1"]["why"] == "stress-slow GPU2 matmul at 540 TFLOP/s, 10.0% under the batch's 600"
    )
    assert re.fullmatch(r"stress-hot GPU1 slowed for heat .* at up to 87 C", nodes["n2"]["why"])
    assert re.fullmatch(r"network-slow slow with .* 88 GB/s against 441", nodes["n3"]["why"])
    assert nodes["n3"]["stages"]["burn-in"]["result"] == "pass"
    assert [event["kind"] for event in bad_link.json("history")["events"]].count("stress") == 2
    slow.hook("periodic")  # recovery, whose DCGM run would pass, must not return it
    batch.settle()
    reasons = [" ".join(batch.reason(node.name).split()[:3]) for node in batch.machines]
    assert reasons == [
        "gpuhealth: stress-slow GPU2",
        "fan swapped",
        "gpuhealth: network-slow slow",
        *[""] * 3,
    ]
    assert not batch.leftovers()


def test_what_cannot_be_tested_is_inconclusive_and_a_fault_is_a_failure(batch):
    batch.dcgmi["n1"].path.unlink()
    batch.machines[2].nvml("2.remap_failed=1")
    batch.admin("State=DRAIN", "Reason=repaired", name="n3")
    batch.dcgmi["n4"].behave("fail", gpu=1)
    batch.admin("State=DOWN", "Reason=no power", name="n5")
    batch.cluster.wait_for_job(batch.cluster.sbatch("sleep 600", "-w", "n6"), "RUNNING")
    status, nodes = batch.nodes("-w", "n[1-6]", "--skip=network")
    found = [(node["result"], node["why"]) for node in nodes.values()]
    expected = [
        ("inconclusive", "install DCGM, or give --skip dcgm"),
        ("inconclusive", "is not a CUDA build, or give --skip burn-in"),
        ("fail", "remap-failed GPU2"),
        ("fail", "dcgm GPU1"),
        ("inconclusive", "it is down: no power"),
        ("inconclusive", "it is busy"),
    ]
    assert status == 1
    for (result, why), (due, words) in zip(found, expected):
        assert result == due and words in why, found
    assert nodes["n4"]["stages"]["burn-in"] == {"result": "not-checked", "why": ""}
    assert [batch.reason(f"n{n}") for n in range(1, 6)] == ["", "", "repaired", "", "no power"]


def test_ctrl_c_leaves_all_as_it_was_but_for_a_persons_newer_reason(batch):
    for name, reason in (("n1", "new"), ("n2", OURS), ("n3", "new")):
        batch.admin("State=DRAIN", f"Reason={reason}", name=name)
        batch.dcgmi[name].behave("pass", held=True)
    running = batch.start("-w", "n[1-3]", *ONLY_DCGM)
    for name in ("n1", "n2", "n3"):
        batch.dcgmi[name].wait_for("start", seconds=120)
    assert batch.reason("n1") == "new"
    batch.admin("State=DRAIN", "Reason=smoke", name="n3")
    status, nodes = batch.nodes("-w", "n1")
    assert (status, nodes["n1"]["why"][:21]) == (3, "another test holds it")
    running.send_signal(signal.SIGINT)
    assert finished(running)[0] == 130
    assert [batch.reason(name) for name in ("n1", "n2", "n3")] == ["new", OURS, "smoke"]
    assert not batch.leftovers()


def test_after_a_kill_no_user_gets_the_node_and_a_job_puts_the_drain_back(batch):
    cluster = batch.cluster
    batch.admin("State=DRAIN", f"Reason={OURS}")
    span = ("StartTime=now", "Duration=60", "Flags=IGNORE_JOBS")
    cluster.run("scontrol", "create", "Reservation=theirs", "Nodes=n1", f"Users={USER}", *span)
    batch.dcgmi["n1"].behave("pass", held=True)
    running = batch.start("-w", "n1", *ONLY_DCGM)
    batch.dcgmi["n1"].wait_for("start", seconds=120)
    running.kill()
    finished(running)
    cluster.wait_for(
        lambda: re.fullmatch(r"IDLE\+(MAINT|RES)[\w+]*", cluster.show_node("n1")["State"])
    )
    assert batch.reason() == ""
    in_theirs = ("srun", "--immediate=2", "--reservation=theirs", "echo", "ran")
    assert cluster.run(*in_theirs, user=USER, check=False) == ""
    shown = cluster.run("scontrol", "show", "res", env={"SLURM_TIME_FORMAT": "%s"})
    name, end = re.search(r"Name=(gpuhealth\S+) .* EndTime=(\d+)", shown).groups()
    listed = cluster.run("squeue", "-h", "-n", name, "-o", "%i %S", env={"SLURM_TIME_FORMAT": "%s"})
    start = listed.split()[1]
    assert 600 < int(end) - int(start) < 3600
    cluster.run("scontrol", "update", f"JobName={name}", "StartTime=now")
    batch.wait_for_reason(OURS[:40])


def test_observe_mode_lifts_no_drain_and_bad_input_is_refused(batch):
    batch.admin("State=DRAIN", "Reason=new")
    batch.head.configure(policy={"mode": "observe"})
    status, nodes = batch.nodes("-w", "n1")
    assert (status, nodes["n1"]["why"]) == (3, "it is drained, and observe mode lifts no drain")
    for arguments, words in (
        (("-w", "n[1,9]"), "n9: Slurm knows no such node"),
        (("-w", "n[1"), "n[1"),
        (("-w", "n2", "--save-baseline", os.path.join(os.devnull, "x")), "no such directory"),
    ):
        status, out, err = batch.accept(*arguments)
        assert (status, out, err.count("\n"), words in err) == (2, "", 1, True), err
