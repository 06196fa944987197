"""Load and faults on a real Slurm, as root: python -m benchmarks.soak [JOBS] [SEED]

Short jobs run several to a node while faults come and go, the controller restarts and workers
are killed; the fabric restarts, and nodes go into maintenance or are drained by an admin or by
Slurm. Then 64 hooks run at once, and a hook meets a million-line Xid storm.
With AGENT=checks, each node of that Slurm runs the agent. Exits 1 if any promise was broken.
"""

import itertools
import math
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests.support.agent import agents_on
from tests.support.cluster import Cluster
from tests.support.dcgmi import FakeDcgmi
from tests.support.machine import Machine
from tests.support.nvidia_smi import write_program
from tests.support.site import HOOK_FILES, HOOK_LINES, Site, end_workers, workers_of

MAX_SECONDS = 900
TURNS_TO_A_RESTART = 40
TURNS_TO_A_SITUATION = 7
STRANDED_SECONDS = 35
ADMINS_REASON = "swapping a fan"
FAULTS = {"remap_pending=1": "remap_pending=0", "dbe=1": "dbe=0", "recovery=1": "recovery=0"}
# A controller that has just started names no GPUs to the hooks.
NAMED = "{dir}/work/named.$SLURM_JOB_ID"  # {dir} is the test cluster's folder
# The prolog's start is the moment that counts: a fault that comes later is the epilog's.
NOTE_START = "/bin/date +%s.%N > {dir}/work/checked.$SLURM_JOB_ID\n"
HOOKS = {
    "prolog": HOOK_FILES["prolog"].replace(
        "exec ", f"{NOTE_START}echo $SLURM_JOB_GPUS > {NAMED}\nexec "
    ),
    "epilog": HOOK_FILES["epilog"].replace("exec ", f"echo $SLURM_JOB_GPUS >> {NAMED}\nexec "),
}
JOB = (
    "echo $SLURM_JOB_ID $SLURMD_NODENAME $SLURM_JOB_GPUS $(cat checked.$SLURM_JOB_ID)"
    " $(date +%s.%N) >> starts"
)


class Chaos:
    """Runs the periodic hook, as slurmd would, and injects faults between its runs."""

    def __init__(self, site, seed):
        self.site, self.random = site, random.Random(seed)
        self.done = Counter()
        self.faults = []  # node, GPU, when it began
        self.passing_states, self.hands_off = [], []  # node, when it began, when it ended
        self.replaced_reasons = []
        self.stop = threading.Event()

    def run(self):
        situations = [self.pass_a_state, self.maintain, self.drain_by_hand, self.drain_as_slurm]
        owed = 0
        for turn in itertools.count(1):
            if self.stop.wait(1):
                return
            machine = self.random.choice(self.site.machines)
            self.requeue_stranded()
            owed += turn % TURNS_TO_A_SITUATION == 1
            if owed and self.is_healthy(machine):
                situations[0](machine)
                situations.append(situations.pop(0))
                owed -= 1
            elif turn % TURNS_TO_A_RESTART == 0:
                self.break_a_gpu(machine)  # so that a hook may meet it with no controller
                self.site.cluster.stop_controller()
                time.sleep(self.random.uniform(0, 12))
                self.site.cluster.start_controller()
                self.done["controller restarts"] += 1
            elif self.random.random() < 0.3:
                self.break_a_gpu(machine)
                continue  # a prolog or an epilog is to find it
            elif self.random.random() < 0.5 and workers_of(machine, "worker"):
                end_workers(machine, "worker")
                self.done["workers killed"] += 1
            machine.hook("periodic")

    def requeue_stranded(self):
        """Slurm forgets to launch a job if the controller stops just then, whatever its prolog."""
        cluster = self.site.cluster
        running = cluster.run("squeue", "-h", "-tR", "-o", "%A %S", env={"SLURM_TIME_FORMAT": "%s"})
        for job, since in map(str.split, running.splitlines()):
            if time.time() - int(since) > STRANDED_SECONDS:
                cluster.run("scontrol", "requeue", job, check=False)
                self.done["stranded by a restart and requeued"] += 1

    def is_healthy(self, machine):
        """Return whether all its faults are repaired, so that no resume of ours forgives one."""
        resets = (next_reset(*fault) for fault in self.faults if fault[0] is machine)
        return math.inf not in resets and not self.site.reason(machine.name)

    def pass_a_state(self, machine):
        machine.nvml("fabric_state=2")
        began = time.time()
        self.keep_checking(machine)
        self.passing_states.append((machine, began, time.time()))
        machine.nvml("fabric_state=3")
        self.done["passing states"] += 1

    def maintain(self, machine):
        cluster, name = self.site.cluster, "ReservationName=upkeep"
        settings = ["StartTime=now", "Duration=10", "Users=root", "Flags=MAINT,IGNORE_JOBS"]
        cluster.run("scontrol", "create", name, f"Nodes={machine.name}", *settings)
        cluster.wait_for(lambda: "MAINT" in cluster.show_node(machine.name)["State"], "maintenance")
        self.break_in_others_hands(machine)
        cluster.run("scontrol", "delete", name)
        self.done["maintenance reservations"] += 1

    def drain_by_hand(self, machine):
        self.site.admin("State=DRAIN", f"Reason={ADMINS_REASON}", name=machine.name)
        self.break_in_others_hands(machine)
        if (reason := self.site.reason(machine.name)) != ADMINS_REASON:
            self.replaced_reasons.append(reason)
        self.site.admin("State=RESUME", name=machine.name)
        self.done["admins' drains and resumes"] += 1

    def drain_as_slurm(self, machine):
        """Nobody resumes this drain: gpuhealth must adopt it, and repair the node."""
        self.site.admin("State=DRAIN", "Reason=Kill task failed", name=machine.name)
        self.inject(machine)
        self.done["Slurm's own drains"] += 1

    def break_in_others_hands(self, machine):
        began = time.time()
        self.inject(machine)
        self.keep_checking(machine)
        self.hands_off.append((machine, began, time.time()))

    def keep_checking(self, machine):
        for _ in range(self.random.randint(2, 5)):
            time.sleep(1.5)
            machine.hook("periodic")

    def break_a_gpu(self, machine):
        if not self.site.reason(machine.name):
            self.inject(machine)

    def inject(self, machine):
        gpu = self.random.randrange(4)
        if self.random.random() < 0.3:
            machine.xid(95, gpu)
        else:
            machine.nvml(f"{gpu}.{self.random.choice(list(FAULTS))}")
        self.faults.append((machine, gpu, time.time()))
        self.done["faults"] += 1


def write_resetter(machine):
    """Install an nvidia-smi whose reset repairs the GPUs that it names, and notes when."""
    (machine.root / "resets").touch()
    fixes = " ".join(f"$gpu.{repair}" for repair in FAULTS.values())
    write_program(
        machine.root / "nvidia_smi",
        f"""[ "$1" = --gpu-reset ] || exit 0
        echo $(date +%s.%N) $3 >> {machine.root}/resets
        for gpu in $(echo $3 | tr , ' '); do printf '%s\\n' {fixes} >> {machine.nvml_file}; done""",
    )


def jobs_under_faults(count, seed, root):
    with Cluster([*HOOK_LINES, "MinJobAge=7200"], HOOKS) as cluster, ExitStack() as agents:
        site = Site(cluster, root)
        for machine in site.machines:
            FakeDcgmi(machine.root)
            write_resetter(machine)
            # Every fault must be repaired, however often it comes, for the run to end.
            machine.configure(
                recovery={"reset": True, "repeat_faults": 0}, transient={"repeats": 0}
            )
            machine.hook("periodic")
        agents.enter_context(agents_on(site, os.environ.get("AGENT")))
        jobs = {cluster.sbatch(f"{JOB}; sleep 0.5", "--gres=gpu:1") for _ in range(count)}
        chaos, began = Chaos(site, seed), time.monotonic()
        starts = cluster.work / "starts"
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(chaos.run)
            while not running.done() and time.monotonic() - began < MAX_SECONDS:
                time.sleep(3)
                if (
                    starts.exists()
                    and len({line.split()[0] for line in starts.read_text().splitlines()}) >= count
                ):
                    break
            chaos.stop.set()
            running.result()
        seconds = time.monotonic() - began
        for _ in range(3):
            for machine in site.machines:
                machine.hook("periodic")
            site.settle()
        broken = promises(
            site, jobs, chaos, [line.split() for line in starts.read_text().splitlines()]
        )
        agents.close()
        site.close()
    print(f"{count} jobs in {seconds:.0f} s;", ", ".join(f"{n} {k}" for k, n in chaos.done.items()))
    return broken


def promises(site, jobs, chaos, starts):
    def in_passing_state(node, checked, started):
        return any(
            machine.name == node and began < float(checked) and float(started) < ended
            for machine, began, ended in chaos.passing_states
        )

    def on_faulty_gpu(node, gpu, checked):
        return any(
            (machine.name, index) == (node, int(gpu))
            and began < float(checked) < next_reset(machine, index, began)
            for machine, index, began in chaos.faults
        )

    states = site.cluster.run("squeue", "-h", "--states=all", "-o", "%T").split()
    histories = [machine.json("history", "--limit", 0)["events"] for machine in site.machines]
    events = [event for history in histories for event in history]
    print("jobs stopped by the prolog:", sum(event["name"] == "stop-job" for event in events))
    hidden = {job for job in jobs if not (site.cluster.work / f"named.{job}").read_text().split()}
    print("jobs whose GPUs Slurm named to neither hook, and so need no history:", len(hidden))
    return {
        "jobs started on a faulty GPU": [start for start in starts if on_faulty_gpu(*start[1:4])],
        "jobs started in a passing state": [s for s in starts if in_passing_state(s[1], *s[3:])],
        "resets in maintenance or under an admin's drain": [
            (machine.name, began)
            for machine, began, ended in chaos.hands_off
            if any(next_reset(machine, gpu, began) < ended for gpu in range(machine.gpus))
        ],
        "admins' reasons replaced": chaos.replaced_reasons,
        "healthy nodes left drained": list(filter(None, map(site.reason, ("n1", "n2")))),
        "jobs lost or held": [state for state in states if state != "COMPLETED"],
        "jobs that never ran": sorted(jobs - {int(start[0]) for start in starts}),
        "processes left": [pid for machine in site.machines for pid in workers_of(machine)],
        "jobs missing from the history": sorted(
            jobs - hidden - {e["job"] for e in events if e["kind"] == "job"}
        ),
    }


def next_reset(machine, gpu, after):
    resets = (line.split() for line in (machine.root / "resets").read_text().splitlines())
    times = [float(when) for when, gpus in resets if str(gpu) in gpus.split(",")]
    return min((when for when in times if when > after), default=math.inf)


def hooks_at_once(root):
    machine = Machine(root, gpus=8)
    machine.hook("periodic")
    machine.xid(13, 0)

    def job(number):
        return [machine.hook(hook, job=number).returncode for hook in ("prolog", "epilog")]

    began = time.monotonic()
    with ThreadPoolExecutor(64) as pool:
        statuses = list(pool.map(job, range(1, 65)))
    print(f"64 prologs and epilogs at once: {time.monotonic() - began:.1f} s")
    kinds = Counter(event["kind"] for event in machine.json("timeline")["events"])
    return {
        "hooks that failed": [status for status in statuses if status != [0, 0]],
        "events lost or doubled": [] if (kinds["job"], kinds["kernel"]) == (64, 1) else [kinds],
    }


def xid_storm(root):
    machine = Machine(root, gpus=8)
    machine.hook("periodic")
    line = "NVRM: Xid (PCI:0000:18:00): 13, pid={0}, name=python, Graphics Exception: ESR 0x{0:x}"
    machine.kernel_says(*(line.format(number) for number in range(1_000_000)))
    machine.xid(79, 1)
    began, statuses = time.monotonic(), []
    while 1 not in statuses and len(statuses) < 20:
        statuses.append(machine.hook("prolog", job=1).returncode)
    print(f"million-line storm: {time.monotonic() - began:.1f} s, {len(statuses)} prolog(s)")
    rows = [e["repeats"] for e in machine.json("timeline")["events"] if e["name"] == "xid-13"]
    end_workers(machine)
    return {
        "jobs started past the fault behind the storm": [
            status for status in statuses if status != 1
        ],
        "the storm is not one row": [] if rows == [1_000_000] else rows or [0],
    }


def main(count=500, seed=1):
    with tempfile.TemporaryDirectory() as root:
        broken = jobs_under_faults(count, seed, Path(root, "site")) if count else {}
        broken |= hooks_at_once(Path(root, "many")) | xid_storm(Path(root, "storm"))
    for promise, violations in broken.items():
        print(f"{promise}: {len(violations)}", *violations[:5])
    return int(any(broken.values()))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3])))
