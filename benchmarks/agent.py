"""The hooks through the agent, what it costs when idle, and how soon a kernel fault drains."""

import compileall
import ctypes
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import slurm_gpuhealth
from benchmarks.hooks import FLOOR, JOB, ROUNDS, healthy_node, timed
from slurm_gpuhealth.agent import service
from slurm_gpuhealth.agent.package import Package
from slurm_gpuhealth.model.clock import DAY, MINUTE
from slurm_gpuhealth.node.settings import working_settings
from slurm_gpuhealth.util import agent_client
from slurm_gpuhealth.util.child import call
from tests.support.agent import Agent
from tests.support.machine import wait_for
from tests.support.site import end_workers

AT_ONCE = 64
IDLE_SECONDS = 300  # about three periodic checks
PR_SET_CHILD_SUBREAPER = 36


def medians(runs, rounds=ROUNDS):
    times = {name: [] for name in runs}
    for _ in range(rounds):
        for name, (argv, env) in runs.items():
            times[name].append(timed(argv, env)[0])
    return {name: statistics.median(samples) for name, samples in times.items()}


def against_the_floor(machine, prolog, epilog):
    env = {**machine.env, **JOB}
    no_perl = [sys.executable, "-IS", f"{machine.root.parent}/lib/gpuhealth-hook", "prolog"]
    runs = {"floor": FLOOR, "prolog": prolog, "epilog": epilog, "prolog, without Perl": no_perl}
    wall = medians({name: (argv, env) for name, argv in runs.items()})
    return [
        (
            f"agent: healthy {hook}",
            f"{wall[hook] / wall['floor']:.2f} x floor ({wall[hook] * 1000:.0f} ms)",
            "0.6 x" if hook in ("prolog", "epilog") else "",
        )
        for hook in list(runs)[1:]
    ]


def one_gpu_against_eight(machine, prolog):
    machine.nvml("delay_ms=2")
    env = {**machine.env, **JOB}
    runs = {1: (prolog, {**env, "SLURM_JOB_GPUS": "5"}), 8: (prolog, env)}
    wall = medians(runs, rounds=10)
    machine.heal()
    figure = f"{wall[1] / wall[8]:.2f} x ({wall[1] * 1000:.0f} and {wall[8] * 1000:.0f} ms)"
    return "agent: a prolog of 1 GPU against 8, at 2 ms a call", figure, "0.35 x"


def all_at_once(machine, prolog):
    def once():
        envs = [{**machine.env, **JOB, "SLURM_JOB_ID": str(100 + job)} for job in range(AT_ONCE)]
        start = time.perf_counter()
        hooks = [subprocess.Popen(prolog, env=env) for env in envs]
        assert not any(hook.wait() for hook in hooks)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(3))


def stopped_agent(machine, agent, prolog):
    env = {**machine.env, **JOB}
    agent.process.send_signal(signal.SIGSTOP)
    runs = {"stopped": (prolog, env), "none": (prolog, {**env, "GPUHEALTH_NO_AGENT": "1"})}
    wall = medians(runs, rounds=10)
    agent.process.send_signal(signal.SIGCONT)
    cost = wall["stopped"] - wall["none"]
    return "agent: what a stopped one costs a hook", f"{cost * 1000:.0f} ms", "200 ms"


def share_of_a_core(agent):
    """Its periodic checks count too. They are detached, so we adopt them to learn their time."""

    def used():
        for pid in set(children()) - {agent.process.pid}:
            os.waitpid(pid, 0)
        own = Path(f"/proc/{agent.process.pid}/stat").read_text().rpartition(")")[2].split()
        return sum(map(int, own[11:15])) / os.sysconf("SC_CLK_TCK") + sum(os.times()[2:4])

    def children():
        return map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())

    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    agent.settle()
    before, began = used(), time.monotonic()
    time.sleep(IDLE_SECONDS)
    agent.settle()
    time.sleep(1)  # until it has reaped them
    return f"{(used() - before) / (time.monotonic() - began):.2%}"


def resident_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def drain_time(root, *nvml):
    """Time a fault from its kernel record to our request to Slurm."""
    machine = healthy_node(root)
    scontrol, drained = machine.root / "scontrol", machine.root / "drained"
    scontrol.write_text(f'{scontrol.read_text()}case "$*" in *xid-79*) touch {drained};; esac\n')
    with Agent(machine) as agent:
        agent.settle()
        machine.nvml(*nvml)
        time.sleep(1 + random.random())
        began = time.monotonic()
        machine.xid(79, 3)
        wait_for(drained.exists)
        seconds = time.monotonic() - began
    end_workers(machine)
    return seconds


def week(machine):
    """Run the agent's loop on a fast clock. It really forks, and the forks end at once."""
    os.environ.update(machine.env)
    now, sizes, package = 0, [], Package()
    service.time = types.SimpleNamespace(monotonic=lambda: now, sleep=time.sleep)
    service._TICK_SECONDS = service._BUSY_TICK_SECONDS = 0
    service._check = service._read_kernel_log = lambda: None
    service.serve = lambda connection: None
    package.preload()
    agent = service.Agent(working_settings(), package)
    agent._listen()
    for now in range(0, 7 * DAY + 1, MINUTE):
        client = now % (10 * MINUTE) == 0 and agent_client.connect(bytes(machine.state))
        if client:
            machine.kernel_says("eth0: link up")
        assert agent._step()
        while agent._checker or agent._reader:
            time.sleep(0.001)
            agent._reap()
        if now % DAY == 0:
            sizes.append(resident_mb(os.getpid()))
    growth = f"{sizes[-1] - sizes[1]:.1f} MB"
    return "agent: memory growth, day 1 to 7 of a simulated week", growth, "1 MB"


def measure():
    compileall.compile_dir(Path(slurm_gpuhealth.__file__).parent, quiet=2)  # as pip leaves it
    with tempfile.TemporaryDirectory() as root:
        machine = healthy_node(Path(root, "n1"))
        machine.cli("install", "--prefix", root)
        prolog, epilog = ([f"{root}/{name}/gpuhealth"] for name in ("prolog", "epilog"))
        with Agent(machine) as agent:
            idle = share_of_a_core(agent)  # before any prolog, whose job it would watch
            rows = against_the_floor(machine, prolog, epilog)
            rows.append(one_gpu_against_eight(machine, prolog))
            rows.append(stopped_agent(machine, agent, prolog))
            agent.settle()
            through = all_at_once(machine, prolog)
            rows += [
                ("agent: share of a core when idle, with its checks", idle, "0.5%"),
                (f"agent: the same, watching {AT_ONCE} jobs", share_of_a_core(agent), "-"),
                ("agent: resident memory", f"{resident_mb(agent.process.pid):.1f} MB", "40 MB"),
            ]
        direct = all_at_once(machine, prolog)
        figure = f"{through / direct:.2f} x direct ({through:.1f} and {direct:.1f} s)"
        rows.append((f"agent: {AT_ONCE} prologs at once", figure, "0.5 x"))
        for name, nvml in (("", ()), (", with a hung driver", ("celsius=!hang",))):
            worst = max(drain_time(Path(root, f"x{len(name)}{run}"), *nvml) for run in range(3))
            rows.append((f"agent: from Xid 79 to the drain{name}", f"{worst:.1f} s", "5 s"))
        return [*rows, call(lambda: week(machine), 900)]
