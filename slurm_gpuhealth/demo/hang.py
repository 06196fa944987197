"""Run the real watch over running jobs, and the reader of PyTorch's dumps, on a simulated hang."""

import json
from typing import NamedTuple, Optional

from slurm_gpuhealth.classify.flight_recorder.parse import parse_dump
from slurm_gpuhealth.classify.flight_recorder.read import DumpFile
from slurm_gpuhealth.classify.flight_recorder.run import newest_run
from slurm_gpuhealth.classify.flight_recorder.verdict import with_hang
from slurm_gpuhealth.classify.flight_recorder.waits import find_hang
from slurm_gpuhealth.config.schema import Watch
from slurm_gpuhealth.demo.jobs import NODE
from slurm_gpuhealth.demo.node import simulated_node
from slurm_gpuhealth.model.clock import MINUTE
from slurm_gpuhealth.model.verdict import Verdict
from slurm_gpuhealth.model.watch import Activity, Quiet
from slurm_gpuhealth.watch.hang import Hang, gpu_state, judge, with_sample
from slurm_gpuhealth.watch.ras import parse_status

_RANKS = range(8)
_COLLECTIVES = 8812


class Sample(NamedTuple):
    minute: int
    watts: int
    hang: Optional[Hang]


class HungJob(NamedTuple):
    samples: list[Sample]
    verdict: Verdict  # from the dumps that the job writes once it times out


def hung_job(late_rank: int = 5, watts: tuple[int, ...] = (640, 118, 121, 119)) -> HungJob:
    """Judge a job whose GPUs are fully utilised at these watts, five minutes apart."""
    launched = [_COLLECTIVES - (rank == late_rank) for rank in _RANKS]
    ras = parse_status(_ras_answer(launched))
    idle, period = simulated_node(NODE).gpus, Watch().hang_minutes * MINUTE
    quiet: Optional[Quiet] = None
    samples = []
    for number, power in enumerate(watts):
        gpus = [
            g._replace(utilisation=100, thermal=g.thermal._replace(power_w=power)) for g in idle
        ]
        activity = Activity(5 * number * MINUTE, {gpu.key: power for gpu in gpus}, waits=True)
        waiting = all(gpu_state(gpu) == "waiting" for gpu in gpus)
        quiet = with_sample(quiet, activity) if waiting else None
        hang = judge(quiet, NODE, {}, ras, period, len(gpus)) if quiet else None
        samples.append(Sample(5 * number, power, hang))
    run = newest_run(
        {DumpFile(f"trace_{r}", r, "trace_"): parse_dump(_dump(launched[r])) for r in _RANKS}
    )
    verdict = with_hang(Verdict("collective_timeout"), run, find_hang(run, timed_out=True))
    return HungJob(samples, verdict)


def _ras_answer(launched: list[int]) -> str:
    """Return what NCCL's RAS port says of ranks that have launched so many collectives."""
    ranks = [
        {
            "rank": rank,
            "host": "192.0.2.1",
            "pid": 7700 + rank,
            "nvml_dev": rank,
            "collective_counts": {"AllReduce": count},
        }
        for rank, count in enumerate(launched)
    ]
    communicator = {"hash": "0x1", "size": len(ranks), "ranks": ranks, "missing_ranks": []}
    return json.dumps({"communicators": [communicator]})


def _dump(launched: int) -> bytes:
    """Return one rank's flight-recorder dump. The last collective has finished on no rank."""
    entries = [
        {
            "process_group": ["0", "default_pg"],
            "collective_seq_id": number,
            "profiling_name": "nccl:all_reduce",
            "state": "completed" if number < _COLLECTIVES else "scheduled",
            "retired": number < _COLLECTIVES,
        }
        for number in range(_COLLECTIVES - 2, launched + 1)
    ]
    groups = {"0": {"ranks": str(list(_RANKS))}}
    return json.dumps({"version": "2.10", "pg_config": groups, "entries": entries}).encode()
