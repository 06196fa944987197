"""Write a simulated cluster to disk: its config, reports and histories, and a stand-in scontrol."""

import json
import os
import shutil
import time
from typing import NamedTuple

from slurm_gpuhealth.demo.simulation import BIG_JOB, FEWEST_NODES, STALE_MINUTES, Simulation
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.report import Report
from slurm_gpuhealth.slurm.hostlist import fold
from slurm_gpuhealth.state import fleet_history, reports
from slurm_gpuhealth.util.files import list_directory, read_small, write_atomically

MAX_NODES = 10_000
_CONFIG = "gpuhealth.toml"
_MARK = "# A simulated fleet."
_NODES = "nodes.txt"
_SLURM = f"""#!/bin/sh
case "$*" in
*"show nodes") exec cat "${{0%/*}}/{_NODES}" ;;
*"show reservations" | --version) ;;
*) echo 'this fleet is simulated, so nothing can be changed; try --dry-run' >&2; exit 1 ;;
esac
"""


class Suggestion(NamedTuple):
    arguments: str  # of gpuhealth
    shows: str


def simulate_fleet(directory: str, nodes: int = 256, seed: int = 1, planted: bool = True) -> str:
    """Write the cluster and return its config file's path. Unless planted, faults are random."""
    if not FEWEST_NODES <= nodes <= MAX_NODES:
        raise GpuHealthError(f"a simulated fleet has {FEWEST_NODES} to {MAX_NODES:,} nodes")
    root = os.path.abspath(directory)
    config, folder, programs = (os.path.join(root, name) for name in (_CONFIG, "reports", "bin"))
    _prepare_directory(root, config, folder)
    os.makedirs(programs, exist_ok=True)
    for name in ("scontrol", "squeue", "sinfo"):  # found before any real ones
        program = os.path.join(programs, name)
        write_atomically(program, _SLURM.encode(), 0o755)
        if not os.access(program, os.X_OK):
            raise GpuHealthError(f"{root}: programs cannot be run from here; choose another place")
    simulation = Simulation(nodes, seed, time.time())
    if planted:
        simulation.inject_faults()
    lines = [
        _MARK,
        f"[paths]\nfleet = {_quoted(folder)}\nstate = {_quoted(os.path.join(root, 'state'))}",
        f'[slurm]\nbackend = "scontrol"\nbin_dir = {_quoted(programs)}',
        f"[fleet]\nstale_minutes = {STALE_MINUTES}  # nothing renews these reports",
        "simulated = true",
        "[fleet.blocks]",
        *(f'{name} = "{fold(members)}"' for name, members in simulation.racks.items()),
    ]
    write_atomically(config, "\n".join([*lines, ""]).encode())
    records = []
    for report in simulation.reports():
        reports.write(folder, report.node, reports.encode_report(report))
        fleet_history.append(folder, report.node, simulation.events(report), simulation.start)
        records.append(_scontrol_record(report))
    write_atomically(os.path.join(programs, _NODES), "\n\n".join(records).encode())
    return config


def suggestions(nodes: int = 256) -> list[Suggestion]:
    """Return commands to try on a fleet of this size."""
    canaries, good = Simulation.canaries_and_good(nodes)
    return [
        Suggestion("status", "a rack that overheated, and a driver version that fails"),
        Suggestion(f"job {BIG_JOB}", "the one node that ended a many-node job"),
        Suggestion("lemons", "a GPU that took its fault to another host, and a bad slot"),
        Suggestion("stats", "the month's availability, fault rate and lost GPU-hours"),
        Suggestion("inventory", "versions, and the outliers"),
        Suggestion(f"compare '{fold(canaries)}' '{fold(good)}'", "canaries against good nodes"),
        Suggestion("blocks", "which racks are healthy"),
        Suggestion("slice create big --blocks 2 --user root --dry-run", "two of those, for a job"),
        Suggestion("report --output fleet.html", "all of it on one page"),
    ]


def _scontrol_record(report: Report) -> str:
    lines = [
        f"NodeName={report.node} Arch=x86_64",
        f"Gres=gpu:{report.setup.gpus}",
        "State=IDLE+DRAIN" if report.out_since else "State=IDLE",
        "Partitions=gpu",
        "BootTime=None",
    ]
    if report.out_since:
        lines.append(f"Reason={report.reason} [root@{report.out_since:.0f}]")
    return "\n   ".join(lines)


def _prepare_directory(root: str, config: str, folder: str) -> None:
    """Clear an earlier simulation, and refuse a directory that has files in the way."""
    if (read_small(config) or "").startswith(_MARK):
        if os.path.exists(folder):
            shutil.rmtree(folder)
    elif {_CONFIG, "reports", "bin"}.intersection(list_directory(root)):
        raise GpuHealthError(f"{root}: holds files of its own; choose an empty directory")


def _quoted(path: str) -> str:
    return json.dumps(path, ensure_ascii=False)
