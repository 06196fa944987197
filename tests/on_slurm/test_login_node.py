"""An admin's month on the real Slurm, from a host that is no node and has no ssh."""

import json
import time
from contextlib import contextmanager

import pytest

from tests.support.cluster import needs_slurm
from tests.support.dcgmi import FakeDcgmi
from tests.support.machine import Machine
from tests.support.nvidia_smi import FakeNvidiaSmi
from tests.support.webhook import Webhook

pytestmark = needs_slurm

XID_95 = "pid=7, name=python, Uncontained: FBHUB. RST: Yes, D-RST: No"
JOB = "touch $SLURM_JOB_ID.on; until [ -e $SLURM_JOB_ID.go ]; do sleep 0.1; done; exit 1"


class Admin:
    def __init__(self, site, root, webhook):
        self.site = site
        self.host = Machine(root / "login", "login", gpus=0)
        self.host.more_env = {"SLURM_CONF": site.cluster.conf, "SLURMD_NODENAME": ""}
        self.host.configure(slurm=site.n1._settings["slurm"], paths={"fleet": root / "fleet"})
        for node in site.machines:
            node.configure(paths={"fleet": root / "fleet"}, notify={"webhook": webhook.address})
            node.dcgmi = FakeDcgmi(node.root, node.gpus)

    def run(self, *words, status=0):
        done = self.host.cli(*words, PATH=self.host.root)  # which has no ssh
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def json(self, *words):
        return json.loads(self.host.cli(*words, "--json", PATH=self.host.root).stdout)

    def waits_for_the_next_check(self, *nodes):
        for node in nodes or self.site.machines:
            node.hook("periodic")
        self.site.settle()


class Span:
    """A stretch of time, each of whose ends the test knows to lie inside one of its steps."""

    @contextmanager
    def begins(self):
        self.earliest = time.time()
        yield
        self.latest = time.time()

    @contextmanager
    def ends(self):
        self.least = time.time() - self.latest
        yield
        self.most = time.time() - self.earliest


def took(hours, *spans):
    rounding = 1.5  # seconds
    least, most = sum(span.least for span in spans), sum(span.most for span in spans)
    return least - rounding <= hours * 3600 <= most + rounding


def power_cycle(site, node):
    cluster = site.cluster
    node.reboot()
    before = cluster.show_node(node.name)["BootTime"]
    cluster.boot_node(node.name)
    # Slurm 22.05 then sets a drained node DOWN, and 26.05 does not.
    cluster.wait_for(lambda: cluster.show_node(node.name)["BootTime"] != before, "the boot to show")


@pytest.fixture
def webhook():
    with Webhook() as running:
        yield running


def test_a_months_work(site, tmp_path, webhook):
    admin, cluster, n1, n2 = Admin(site, tmp_path, webhook), site.cluster, site.n1, site.n2
    in_fleet, run, first_drain, second_drain = (Span() for _ in range(4))
    with in_fleet.begins():
        admin.waits_for_the_next_check()
    assert "is not a Slurm node" in admin.run("diag", status=2)

    # A night's fault is understood, and repaired.
    with run.begins():
        job = cluster.sbatch(JOB, "-N2", "--gres=gpu:4", "--no-requeue")
        cluster.wait_for((cluster.work / f"{job}.on").exists, "the job to start")
    n1.xid(95, 1, XID_95)
    with run.ends(), first_drain.begins():
        (cluster.work / f"{job}.go").touch()
        site.wait_for_reason("xid-95")
        site.settle()
    assert "out since" in next(
        line for line in admin.run("status").splitlines() if "xid-95" in line
    )
    screen = admin.json("node", "n1")
    assert [(each["check"], each["serial"]) for each in screen["findings"]] == [
        ("xid-95", "16500n11")
    ]
    assert [each["job"] for each in screen["jobs"]] == [job] and screen["plan"]
    assert "xid-95" in admin.run("timeline", "-w", "n1", "--job", job)
    assert "still faulty (xid-95 GPU1" in admin.run("resume", "n1", status=1)
    FakeNvidiaSmi(n1)
    admin.run("recover", "--run", "--allow=reset", "-w", "n1")
    with first_drain.ends():
        admin.waits_for_the_next_check(n1)
    assert site.reason() == ""

    # A check is silenced on several nodes.
    admin.run("silence", "pcie-width", "-w", "n[1-2]", "--for=1h", "--why=risers on order")
    for node in site.machines:
        node.nvml("0.width=8")
    admin.waits_for_the_next_check()
    assert (site.reason("n1"), site.reason("n2")) == ("", "")
    assert [each["nodes"] for each in admin.json("silence")["silences"]] == [["n1", "n2"]]
    assert sum("silenced" in text for text in webhook.texts) == 1

    # A driver upgrade is drained, validated and returned, but not where it went wrong.
    admin.run("drain", "-w", "n[1-2]", "--reason=driver upgrade")
    n2.nvml("init=!18")
    admin.run("resume", "--validate", "-w", "n[1-2]")
    admin.waits_for_the_next_check()
    assert (site.reason("n1"), site.reason("n2")) == ("", "driver upgrade")
    assert "driver upgrade; also driver " in admin.run("status")
    n2.heal()
    admin.run("resume", "--validate", "n2")
    power_cycle(site, n2)
    admin.waits_for_the_next_check(n2)
    assert site.reason("n2") == "" and len(n2.dcgmi.calls) == 1

    # An RMA is noted, and its new GPU validated. The node is diskless, and was switched off.
    n2.nvml("2.remap_failed=1")
    with second_drain.begins():
        admin.waits_for_the_next_check(n2)
    admin.run("note", "-w", "n2", "RMA 48211")
    (rma,) = admin.json("rma")["rmas"]
    assert (rma["node"], rma["serial"], rma["notes"]) == ("n2", "16500n22", ["RMA 48211"])
    n2.state.rename(n2.root / "lost")
    n2.heal()
    n2.nvml("2.uuid=GPU-00000000-0000-0000-0000-00000000beef", "2.serial=777")
    power_cycle(site, n2)
    admin.run("resume", "--validate", "n2")
    with second_drain.ends():
        admin.waits_for_the_next_check(n2)
    assert site.reason("n2") == "" and len(n2.dcgmi.calls) == 3
    assert "serial 777, in place of serial 16500n22" in admin.run("history", "-w", "n2")
    assert admin.json("rma")["rmas"] == []

    # The figures: two faults of GPUs, one job of 8 GPUs, and two drains of a node of 4.
    with in_fleet.ends():
        stats = admin.json("stats", "--since=30d")
    assert (stats["faults"], stats["repairs"], stats["jobs_interrupted"]) == (2, 2, 1)
    assert {each["cause"] for each in stats["by_cause"]} == {"xid-95", "remap-failed"}
    assert took(stats["node_days"] * 24 / 2, in_fleet) and took(stats["mtbf_hours"], in_fleet)
    assert took(stats["gpu_hours_in_jobs"] / 8, run)
    assert took(stats["gpu_hours_drained"] / 4, first_drain, second_drain)
    assert took(stats["mttr_hours"] * 2, first_drain, second_drain)
    out = (1 - stats["availability"]) * stats["node_days"] * 24
    assert took(out, first_drain, second_drain)
