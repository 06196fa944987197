"""The fleet's views over 10,000 nodes, and what a node pays to write its report."""

import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.hooks import FLOOR, add_a_year, healthy_node, timed
from slurm_gpuhealth.demo.simulation import BIG_JOB
from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.model.event import Event, UtilizationSample
from slurm_gpuhealth.state import fleet_history, spool
from slurm_gpuhealth.state.files import State
from tests.support.machine import BIN

GPUHEALTH = BIN / "gpuhealth"
SIMULATE = """
import sys
from slurm_gpuhealth.demo.fleet import simulate_fleet
simulate_fleet(sys.argv[1], int(sys.argv[2]))
"""
# Nothing is kept, which is the quickest way.
READ_AND_PARSE = """
import json, os, sys
for entry in os.scandir(sys.argv[1]):
    if entry.name != ".history":
        with open(entry.path, "rb") as file:
            json.loads(file.read())
"""
SLURM_NODE = """\
NodeName=gpu{0:05} Arch=x86_64 CoresPerSocket=56
   CPUAlloc=112 CPUEfctv=112 CPUTot=112 CPULoad=98.00
   AvailableFeatures=h100
   ActiveFeatures=h100
   Gres=gpu:h100:8(S:0-1)
   NodeAddr=gpu{0:05} NodeHostName=gpu{0:05} Version=24.11.7
   OS=Linux 6.8.0
   RealMemory=2000000 AllocMem=2000000 FreeMem=1500000 Sockets=2 Boards=1
   State=ALLOCATED ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A
   Partitions=gpu
   BootTime=1700000000 SlurmdStartTime=1700000000
   CfgTRES=cpu=112,mem=2000000M,billing=112,gres/gpu=8

"""


def run(*argv, cpu=False):
    """Run a command, and return its seconds, or those of CPU, and its peak memory in MB."""
    began = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(argv, env={**os.environ, "SLURM_CONF": os.devnull}, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{argv}: exit status {process.returncode}")
    seconds = usage.ru_utime + usage.ru_stime if cpu else time.perf_counter() - began
    return seconds, usage.ru_maxrss / 1024


def views(folder):
    def command(nodes, *words):
        return GPUHEALTH, "--config", f"{folder}/{nodes}/gpuhealth.toml", *words

    for nodes in (1000, 10_000):
        run(sys.executable, "-c", SIMULATE, f"{folder}/{nodes}", str(nodes))
        Path(folder, f"{nodes}/bin/scontrol").write_text("#!/bin/sh\nexit 1\n")  # reports alone
    parse = (sys.executable, "-c", READ_AND_PARSE, f"{folder}/10000/reports")
    commands = (command(10_000, "status"), parse, command(1000, "status"))
    rounds = [[run(*argv) for argv in commands] for _ in range(3)]
    (large, memory), (parsing, _), (small, _) = (min(column) for column in zip(*rounds))
    rows = [
        (
            "status, 10,000 nodes of 8 GPUs",
            f"{large:.2f} s, {large / parsing:.1f} x reading and parsing ({parsing:.2f} s)",
            "3 x",
        ),
        ("status, 10,000 nodes: memory", f"{memory:.0f} MB", "500 MB"),
        ("status, 10,000 against 1,000 nodes", f"{large / small:.1f} x ({small:.2f} s)", "10 x"),
    ]
    answer = Path(folder, "nodes.txt")
    answer.write_text("".join(SLURM_NODE.format(number + 1) for number in range(10_000)))
    Path(folder, "10000/bin/scontrol").write_text(f"#!/bin/sh\nexec cat {answer}\n")
    rounds = [[run(*argv) for argv in commands[:2]] for _ in range(3)]
    (large, memory), (parsing, _) = (min(column) for column in zip(*rounds))
    figure = f"{large:.2f} s, {large / parsing:.1f} x, {memory:.0f} MB"
    rows.append(("status, with a stand-in scontrol that lists them", figure, "3 x"))
    for words in (("job", str(BIG_JOB)), ("lemons",), ("inventory",)):
        seconds, memory = run(*command(10_000, *words))
        rows.append((f"{words[0]}, 10,000 nodes", f"{seconds:.1f} s, {memory:.0f} MB", "-"))
    return rows + a_year_of_stats(f"{folder}/10000")


def a_year_of_stats(root):
    """Add a year to the simulated fleet's histories, and then take them away."""
    now, rng, folder = time.time(), random.Random(1), f"{root}/reports"
    histories = Path(folder, fleet_history.FOLDER)
    shutil.rmtree(histories)
    for first in range(1, 10_001, 100):  # copies are quicker to make; each has jobs of its own
        name = f"gpu{first:05}"
        fleet_history.append(folder, name, list(a_year(rng, now)), now - 365 * DAY)
        text = (histories / f"{name}.faults.jsonl").read_text()
        for number in range(first, first + 100):
            copy = text.replace(name, f"gpu{number:05}").replace('"job":', f'"job":{number}')
            (histories / f"gpu{number:05}.faults.jsonl").write_text(copy)
    command = (GPUHEALTH, "--config", f"{root}/gpuhealth.toml", "stats", "--since=365d", "--json")
    figures = {"a year of 10,000 nodes": run(*command, cpu=True)}
    shutil.rmtree(histories)
    figures["their reports alone"] = run(*command, cpu=True)
    return [
        (f"stats: CPU time for {what}", f"{seconds:.1f} s, {memory:.0f} MB", "30 s, 500 MB")
        for what, (seconds, memory) in figures.items()
    ]


def a_year(rng, now):
    """Yield 122 events: 52 diagnostics, 15 boots, and 5 faults that each end a job."""

    def moments(count):
        return (now - rng.uniform(1, 365) * DAY for _ in range(count))

    yield from (Event(at, "dcgm", "pass", "passed", detail={"level": 2}) for at in moments(52))
    yield from (Event(at, "boot", "clean", "a clean shutdown") for at in moments(15))
    reason = "gpuhealth: xid-79 GPU3 fell off the bus; reboot the node"
    gpu = {"gpu": 3, "gpu_uuid": f"GPU-{rng.getrandbits(128):x}", "slot": "0000:48:00.0"}
    for at in moments(5):
        yield Event(at, "fault", "xid-79", "fell off the bus", **gpu)
        for step, name in enumerate(("drain", "evidence", "reset", "reboot", "needs-person"), 1):
            yield Event(at + step, "action", name, reason, **gpu)
        job = {"job": rng.randrange(10**4, 10**5), "uid": rng.randrange(1000, 1500)}
        facts = {"started_at": at - 9000, "attempt": 1, "account": f"a{rng.randrange(100)}"}
        yield Event(at + 6, "action", "job-fault", reason, **job, detail=facts | {"gpus_lost": 64})
        facts |= {"proven": True, "node_count": 8, "gpus": list(range(8)), "advice": reason}
        yield Event(at + 7, "job", "gpu_hardware", "fell off the bus", **job, detail=facts)
        yield Event(at + 900, "boot", "clean", "a clean shutdown")
        yield Event(at + 1800, "dcgm", "pass", "passed", detail={"level": 2})
        yield Event(at + 1801, "action", "resume", "back", detail={"out_seconds": 1801})


def writing(folder):
    """Time the periodic run with and without a report, on nodes with a year of history."""
    plain, reporting = machines = [healthy_node(Path(folder, name)) for name in ("a", "b")]
    reporting.configure(paths={"fleet": f"{folder}/fleet"})
    for machine in machines:
        loads = (
            UtilizationSample(machine.uuid(gpu), time.time() - ago, 99, 70_000, 65, 650, 1980)
            for ago in range(7 * DAY, 0, -300)
            for gpu in range(8)
        )
        spool.add(State(str(machine.state)), spool.Batch(loads=tuple(loads)), durable=False)
        add_a_year(machine)
    periodic = [sys.executable, "-I", "-m", "slurm_gpuhealth.hook", "periodic"]
    runs = ((FLOOR, plain.env), (periodic, plain.env), (periodic, reporting.env))
    # The first runs copy that year to the fleet directory, 5,000 events each.
    copying = statistics.median(timed(*runs[2])[0] for _ in range(21))
    rounds = [[timed(*job)[0] for job in runs] for _ in range(21)]
    floor, without, with_report = map(statistics.median, zip(*rounds))
    size = os.path.getsize(f"{folder}/fleet/n1.json") / 1000
    figure = f"{with_report / floor:.2f} x floor; without it {without / floor:.2f} x; {size:.0f} kB"
    return [
        ("periodic run with a report, 100,000 events stored", figure, "3 x"),
        ("the same, in the 20 runs that first copy them", f"{copying / floor:.2f} x floor", "-"),
    ]


def measure():
    """Return rows of what, figure and bound."""
    with tempfile.TemporaryDirectory() as folder:
        return [*views(folder), *writing(folder)]
