"""The part of the acceptance test that runs on a node, as a Slurm job.

    python -m slurm_gpuhealth.network.accept.node REQUEST [NODE=REASON ...]

It puts those drains back, then prints its NodeRun after each stage, so that a job which is cut
short still tells how far it got.
"""

import sys
from collections.abc import Callable, Iterator, Sequence

from slurm_gpuhealth.checks.overrides import apply_overrides
from slurm_gpuhealth.diag.dcgm import diagnose
from slurm_gpuhealth.diag.preempt import preemptible
from slurm_gpuhealth.diag.result import DiagResult
from slurm_gpuhealth.diag.stress import missing_torch, stress, stress_cpu
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import HealthReport
from slurm_gpuhealth.model.gpu_models import vendor_of
from slurm_gpuhealth.network.accept import loopback
from slurm_gpuhealth.network.accept.hold import put_back
from slurm_gpuhealth.network.accept.model import (
    BURN_IN,
    CHECKS,
    DCGM,
    LOOPBACK,
    NodeRun,
    Request,
    StageResult,
    describe,
)
from slurm_gpuhealth.network.accept.protocol import output_line, parse_arguments
from slurm_gpuhealth.node.check import check_node
from slurm_gpuhealth.node.context import Context, load_settings
from slurm_gpuhealth.util.child import Stopped
from slurm_gpuhealth.util.command import find_program


def run_stages(context: Context, request: Request) -> Iterator[NodeRun]:
    """Yield the run after each stage. No load follows a fault."""
    health, overrides = check_node(context, None), context.overrides()
    run = NodeRun({CHECKS: _checked(health, request)}, health.snapshot)
    run = run._replace(severities=overrides.severities, silences=tuple(overrides.silences))
    yield run
    for name, stage in _STAGES.items():
        if name in request.stages and not run.failed:
            try:
                run = stage(context, request, run)
            except (GpuHealthError, Stopped, OSError) as error:
                run = run.with_stage(name, StageResult("not-checked", str(error)))
            yield run
    if not run.failed:  # load can leave a row to remap, or a rate past its limit
        after = _checked(check_node(context, None), request)
        yield run.with_stage(CHECKS, after.with_findings(*run.stages[CHECKS].findings))


def _checked(health: HealthReport, request: Request) -> StageResult:
    snapshot, report = health
    transient = [fault for fault in report.faults if fault.transient]
    stage = StageResult("pass").with_findings(*(f for f in report.findings if f not in transient))
    if transient:
        return stage.in_doubt(f"{describe(transient[0])}, which may clear; try again")
    if not snapshot.shows_gpus:
        optional = request.on_cpu and not snapshot.gpus
        why = "not all GPUs could be read" if snapshot.gpus else "no GPU was found"
        return stage.in_doubt(why)._replace(optional=optional)
    return stage


def _dcgm(context: Context, request: Request, run: NodeRun) -> NodeRun:
    snapshot, program = run.snapshot, context.config.paths.dcgmi
    if not any(vendor_of(gpu.vendor).dcgm for gpu in snapshot.gpus):
        return run.with_stage(DCGM, _does_not_apply("it has no GPU that DCGM tests"))
    if find_program(program) is None:
        raise GpuHealthError(f"{program} is not found: install DCGM, or give --skip dcgm")
    result = diagnose(context, request.dcgm_level, snapshot)
    findings = apply_overrides(result.findings, context.overrides(), snapshot)
    return run.with_stage(DCGM, _stage_of(result._replace(findings=findings)))


def _burn_in(context: Context, request: Request, run: NodeRun) -> NodeRun:
    gpus, seconds = run.snapshot.gpus, request.burn_in_seconds
    active = context.config.active._replace(stress_seconds=seconds, burn_in_seconds=seconds)
    context.config = context.config._replace(active=active)
    if request.on_cpu:  # whose speed says nothing of the node, so its figures are dropped
        verdict = stress_cpu(context.config, None, lambda gpu: None)[1]
        return run.with_stage(BURN_IN, _stage_of(verdict))
    if why := missing_torch(gpus):
        raise GpuHealthError(f"{why}, or give --skip burn-in")
    with preemptible(context) as stop:
        figures, verdict = stress(context, gpus, stop, burn_in=True)
    return run._replace(burn_in=figures).with_stage(BURN_IN, _stage_of(verdict))


def _loopback(context: Context, request: Request, run: NodeRun) -> NodeRun:
    paths = context.config.paths
    ports = [port.name for port in run.snapshot.rdma_ports or () if port.active]
    program = find_program(paths.ib_write_bw)
    if not ports or not program:
        why = f"{paths.ib_write_bw} is not installed" if ports else "it has no active RDMA port"
        return run.with_stage(LOOPBACK, _does_not_apply(why))
    stage, measured = StageResult("pass"), {}
    for port in ports:  # one at a time, since two adapters may share a PCIe switch
        try:
            measured[port] = loopback.measure(program, paths.sysfs, port)
        except GpuHealthError as error:
            stage = stage.in_doubt(str(error))
    return run._replace(loopback_gbps=measured).with_stage(LOOPBACK, stage)


_STAGES: dict[str, Callable[[Context, Request, NodeRun], NodeRun]] = {
    DCGM: _dcgm,
    BURN_IN: _burn_in,
    LOOPBACK: _loopback,
}


def _stage_of(result: DiagResult) -> StageResult:
    stage = StageResult("pass").with_findings(*result.findings)
    return stage.in_doubt(result.summary) if result.result == "inconclusive" else stage


def _does_not_apply(why: str) -> StageResult:
    return StageResult("not-checked", why, optional=True)


def main(arguments: Sequence[str]) -> None:
    request, drains = parse_arguments(*arguments)
    context = Context(load_settings())
    put_back(context.config, drains)
    for run in run_stages(context, request) if request.stages else ():
        print(output_line(run), flush=True)
    context.flush()


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except GpuHealthError as error:
        sys.exit(str(error))
