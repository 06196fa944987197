"""Run a network test: the planner's rounds, each as Slurm jobs side by side."""

import random
import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.network.claim import Claim
from slurm_gpuhealth.network.evidence import Layout
from slurm_gpuhealth.network.jobs import JobResult, JobSpec, run_jobs
from slurm_gpuhealth.network.model import Device, Measurement, NetworkReport
from slurm_gpuhealth.network.nccl_output import parse_table
from slurm_gpuhealth.network.plan import Round, run_rounds
from slurm_gpuhealth.network.verdict import conclude
from slurm_gpuhealth.slurm.scontrol import fields_of, scontrol
from slurm_gpuhealth.slurm.topology import ask_blocks

Progress = Callable[[str, int, int], None]  # what runs, its jobs that have ended, and all

_PORTS = (10000, 20000)  # below those that the kernel hands out
# Each node looks for the program itself: it may be only there, or only in the container.
_CHOOSE = """\
if command -v "$ALL_REDUCE_PERF" >/dev/null; then exec "$ALL_REDUCE_PERF" {arguments}; fi
exec "$@"
"""


def run_network_test(
    config: Config,
    claim: Claim,
    device: Device = "gpu",
    progress: Progress = lambda what, done, total: None,
) -> NetworkReport:
    """Test the claimed nodes, and return the verdicts. It drains and stores nothing."""
    layout = _layout(config, claim, device)
    addresses = _addresses(config)

    def measure(planned: Round, number: int) -> list[Measurement]:
        specs = [_job(config, claim, device, nodes, addresses[nodes[0]]) for nodes in planned]
        results = _run_round(config, claim, specs, number, progress)
        return list(map(measurement, specs, results))

    tests = run_rounds(layout, measure)
    return conclude(layout, tests, claim.left_out)._replace(time=time.time())


def measurement(spec: JobSpec, result: JobResult) -> Measurement:
    """Return what a job showed. Whatever may be our trouble or the site's is an error."""
    table = parse_table(result.stdout)
    test = Measurement(spec.nodes, "error", None, result.why, table.model, job_id=result.job_id)
    if result.ended == "not-started":
        return test
    if table.separate:
        return test._replace(why=table.problem)
    if table.wrong:
        return test._replace(outcome="wrong", why="the results are wrong")
    if table.timed_out:
        return test._replace(outcome="hung", why=table.failure)
    if result.ended == "timeout":
        # One that still prints, or has its results and does not exit, is only past its time.
        silent = result.silent_seconds >= spec.seconds / 2 and not table.complete
        return test._replace(outcome="hung" if silent else "error")
    if why := table.failure or result.why or table.problem:
        return test._replace(why=why)
    sends = len(spec.nodes) > 1 or (table.ranks != 1 and table.busbw_gbps)
    return test._replace(outcome="ran", busbw_gbps=table.busbw_gbps if sends else None)


def _run_round(
    config: Config, claim: Claim, specs: Sequence[JobSpec], number: int, progress: Progress
) -> list[JobResult]:
    sizes = {min(len(spec.nodes), 3) for spec in specs}
    kinds = [("each node alone", "pairs", "groups")[size - 1] for size in sorted(sizes)]
    what = f"round {number}: {' and '.join(kinds)}"
    done = iter(range(1, len(specs) + 1))
    progress(what, 0, len(specs))
    return run_jobs(
        config, specs, claim.reservation, lambda *_: progress(what, next(done), len(specs))
    )


def _layout(config: Config, claim: Claim, device: Device) -> Layout:
    network = config.network
    # A job needs one partition that holds all of its nodes.
    sizes = Counter(partition for node in claim.nodes.values() for partition in node.partitions)
    kinds = {
        name: f"{node.gpus} {max(sorted(node.partitions), key=sizes.__getitem__)}"
        for name, node in claim.nodes.items()
    }
    blocks = {node: block for block, nodes in ask_blocks(config).items() for node in nodes}
    # TCP through the CPU varies far more than RDMA does.
    scale = 100 if device == "gpu" else 200
    shares = (network.slow_percent / scale, network.across_percent / scale)
    return Layout(kinds, blocks, *shares, network.min_gbps)


def _addresses(config: Config) -> Mapping[str, str]:
    """Return where each node is reached. Its name in Slurm need not be a host's."""
    shown = scontrol(config).run("scontrol", "--all", "--oneliner", "show", "nodes")
    nodes = (fields_of(line.partition(" NodeHostName=")[0]) for line in shown.splitlines())
    return {node["NodeName"]: node.get("NodeAddr", "") for node in nodes if "NodeName" in node}


def _job(
    config: Config, claim: Claim, device: Device, nodes: tuple[str, ...], address: str
) -> JobSpec:
    network, gpus = config.network, claim.nodes[nodes[0]].gpus
    source = Path(__file__).with_name("torch_all_reduce.py").read_text()
    command = [network.python or sys.executable, "-c", source, device, str(gpus), *nodes]
    if device == "gpu":
        arguments = shlex.join(["-g", str(gpus or 1), *network.arguments])
        command = ["/bin/sh", "-c", _CHOOSE.format(arguments=arguments), "sh", *command]
    env = {
        "ALL_REDUCE_PERF": config.paths.all_reduce_perf,
        "MASTER_ADDR": address or nodes[0],
        "MASTER_PORT": str(random.randrange(*_PORTS)),
    }
    spec = JobSpec("network-test", nodes, command, network.test_seconds, env=env)
    if network.container[:1] and network.container[0].startswith("-"):
        return spec._replace(options=network.container)
    return spec._replace(command=[*network.container, *command])
