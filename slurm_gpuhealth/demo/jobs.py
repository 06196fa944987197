"""Run the real checks, classifier and drain rules on simulated jobs. This does no I/O."""

from collections.abc import Iterator
from typing import NamedTuple

from slurm_gpuhealth.checks.overrides import Overrides
from slurm_gpuhealth.checks.registry import CheckInput
from slurm_gpuhealth.checks.run import run_checks
from slurm_gpuhealth.classify.run import ExitInfo, classify_job, load_signatures
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.demo.node import simulated_node, with_gpu
from slurm_gpuhealth.hooks.job_rules import user_message, why_not_requeue
from slurm_gpuhealth.kernel.events import gpu_of, kernel_events
from slurm_gpuhealth.model.finding import CheckReport, HealthReport
from slurm_gpuhealth.model.job import HookJob
from slurm_gpuhealth.model.kernel import KernelRecord
from slurm_gpuhealth.model.slurm import Job
from slurm_gpuhealth.model.snapshot import (
    Link,
    Snapshot,
)
from slurm_gpuhealth.model.verdict import Verdict
from slurm_gpuhealth.node import drain_rules
from slurm_gpuhealth.node.jobs import faults_affecting, gpus_of, job_gpus
from slurm_gpuhealth.node.kernel_events import findings_in

NODE = "sim1"
_CONFIG = Config(node=NODE)
_JOB = HookJob(4242, gpus=tuple(range(8)), node_count=1)

_TIMEOUT = (
    "[rank0]:[E ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=8812, OpType=ALLREDUCE) ran for 600041 milliseconds before timing out."
)
_OUT_OF_MEMORY = "[rank5]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 12.00 GiB."
_XID = "NVRM: Xid (PCI:0000:48:00): 95, pid=7731, name=python, Uncontained: LTC TAG. RST: Yes"


class JobStart(NamedTuple):
    title: str
    health: HealthReport
    commands: list[str]  # that would be sent to Slurm
    starts: bool


class JobEnd(NamedTuple):
    title: str
    output: list[str]
    kernel_log: list[str]
    verdict: Verdict
    commands: list[str]
    message: list[str]


def job_starts() -> Iterator[JobStart]:
    healthy = simulated_node(NODE)
    links = tuple(
        Link(7, up=False) if link.number == 7 else link for link in healthy.gpus[5].links or ()
    )
    nodes = {
        "A healthy node": healthy,
        "A PCIe link trains at half its width": with_gpu(healthy, 2, pcie={"width": 8}),
        "An NVLink is down": with_gpu(healthy, 5, links=links),
        "A row remap is pending": with_gpu(healthy, 1, memory={"remap_pending": True}),
        "Topology mismatch: a GPU is missing": healthy._replace(gpus=healthy.gpus[:-1]),
    }
    for title, snapshot in nodes.items():
        report = run_checks(CheckInput(snapshot, gres_gpus=8, held_gpus=()), Overrides())
        stopped = bool(faults_affecting(report.faults, gpus_of(job_gpus(_JOB, None), snapshot)))
        yield JobStart(
            title,
            HealthReport(snapshot, report),
            slurm_commands(snapshot, report, stopped),
            not stopped,
        )


def job_ends() -> Iterator[JobEnd]:
    snapshot, job = simulated_node(NODE), _JOB._replace(exit_status=1)
    logs = {
        "A job dies with an NCCL timeout": ([_TIMEOUT], [_XID]),
        "Another dies with the same timeout": ([_OUT_OF_MEMORY, _TIMEOUT], []),
    }
    for title, (output, kernel_log) in logs.items():
        events = tuple(kernel_events(map(KernelRecord, kernel_log)))
        text = "\n".join(output).encode()
        verdict = classify_job([[text]], events, (), ExitInfo(job.exit_status), load_signatures())
        skip_reason = why_not_requeue(job, Job(job.id, state="FAILED"), _CONFIG.policy)
        report = CheckReport(tuple(findings_in(events, Overrides(), snapshot)))
        commands = slurm_commands(snapshot, report, requeue=verdict.proven and not skip_reason)
        gpu = gpu_of(verdict.event, snapshot) if verdict.event else None
        message = (
            user_message(verdict, NODE, gpu, skip_reason, verdict.drain) if verdict.proven else []
        )
        yield JobEnd(title, output, kernel_log, verdict, commands, message)


def slurm_commands(snapshot: Snapshot, report: CheckReport, requeue: bool = False) -> list[str]:
    commands = []
    if report.faults:
        reason = drain_rules.reason_of(
            drain_rules.with_faults(None, report.faults, snapshot, _CONFIG, 0), _CONFIG
        )
        node = snapshot.host.name
        commands.append(f'scontrol update NodeName={node} State=DRAIN Reason="{reason}"')
    return [*commands, f"scontrol requeue {_JOB.id}"] if requeue else commands
