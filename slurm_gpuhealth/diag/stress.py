"""Run the stress test in a child that loads the GPUs with PyTorch, and evaluate the run."""

import json
import os
import runpy
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Optional

from slurm_gpuhealth.checks.overrides import Overrides, apply_overrides
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.diag.burn_in import Watch
from slurm_gpuhealth.diag.preempt import jobs_by_gpu, preemptible
from slurm_gpuhealth.diag.result import DiagResult
from slurm_gpuhealth.diag.stress_child import ROUND_SECONDS, hung_result, stress_gpus
from slurm_gpuhealth.diag.stress_model import StressResult, StressRun, parse_run, run_document
from slurm_gpuhealth.diag.stress_rules import baseline_mismatch, stress_findings, summarize_stress
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import Finding
from slurm_gpuhealth.model.gpu_models import vendor_of
from slurm_gpuhealth.model.snapshot import Gpu, Snapshot
from slurm_gpuhealth.node.collect import collect_and_check
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.util import log
from slurm_gpuhealth.util.child import Child, ChildTimeout, Send, Stop, Stopped, never
from slurm_gpuhealth.util.files import write_atomically
from slurm_gpuhealth.util.textfile import read_text

CPU = Gpu(0, name="cpu")
_START_SECONDS = 600  # PyTorch may come from a slow file system, and may compile its kernels

OnGpu = Callable[[Optional[int]], None]  # None: all GPUs at once
StressOutcome = tuple[StressRun, DiagResult]


def stress(
    context: Context,
    gpus: Sequence[Gpu],
    stop: Stop,
    baseline_path: Optional[str] = None,
    on_gpu: OnGpu = lambda gpu: None,
    burn_in: bool = False,
) -> StressOutcome:
    """Run the test and record it. Ignore a configured baseline that is unusable. Raises Stopped."""
    config = context.config
    if burn_in:
        seconds = config.active.burn_in_seconds
        watch = Watch(context, gpus, seconds)
        run = watch.completed(run_stress(gpus, seconds, False, stop, on_gpu, watch), seconds)
    else:
        run = run_stress(gpus, config.active.stress_seconds, False, stop, on_gpu)
    try:
        baseline = _baseline_for(run, baseline_path or config.active.baseline)
    except GpuHealthError as error:
        if baseline_path:
            raise
        log.error(f"stress baseline unavailable, continuing: {error}")
        baseline = None
    findings = apply_overrides(
        stress_findings(run, baseline, config.active),
        context.overrides(),
        Snapshot(gpus=tuple(gpus)),
    )
    verdict = summarize_stress(run, findings)
    gpu = verdict.faults[0].gpu if verdict.faults else None
    context.record(
        context.event(
            "stress",
            verdict.result,
            verdict.summary,
            gpu,
            Snapshot(gpus=tuple(gpus)),
            detail=run_document(run),
        )
    )
    return run, verdict


def stress_manually(
    context: Context,
    indices: Sequence[int],
    baseline_path: Optional[str],
    on_gpu: OnGpu,
    burn_in: bool,
) -> StressOutcome:
    """Run the test for `gpuhealth stress`, unless a job holds one of the GPUs."""
    _check_readable(baseline_path)
    try:
        # Set the flag before asking who holds the GPUs, so that no job starts in between.
        with preemptible(context) as stop:
            snapshot = collect_and_check(context)[0].snapshot
            unknown = set(indices) - {gpu.index for gpu in snapshot.gpus}
            if unknown:
                raise GpuHealthError(f"--gpu {min(unknown)}: this node has no such GPU")
            gpus = [gpu for gpu in snapshot.gpus if not indices or gpu.index in indices]
            for gpu, job in jobs_by_gpu(context, snapshot).items():
                if not indices or gpu in indices:
                    return _inconclusive(f"job {job} holds GPU{gpu}; --gpu names the free ones")
            if why := missing_torch(gpus):
                return _inconclusive(why)
            return stress(context, gpus, stop, baseline_path, on_gpu, burn_in)
    except Stopped as why:
        return _inconclusive(str(why))


def stress_cpu(config: Config, baseline_path: Optional[str], on_gpu: OnGpu) -> StressOutcome:
    """Run the test on the CPU, to check the installation where there is no GPU."""
    if why := missing_torch(()):
        return _inconclusive(why)
    _check_readable(baseline_path)
    run = run_stress([CPU], config.active.stress_seconds, True, never, on_gpu)
    return run, summarize_stress(run, _offline_findings(config, run, baseline_path))


def stress_file(config: Config, path: str, baseline_path: Optional[str]) -> StressOutcome:
    """Evaluate a saved run."""
    run = _read(path)
    return run, summarize_stress(run, _offline_findings(config, run, baseline_path))


def missing_torch(gpus: Sequence[Gpu]) -> Optional[str]:
    """Return why this Python cannot load these GPUs, without importing PyTorch."""
    spec = find_spec("torch")
    if spec is None or not spec.origin:
        return "PyTorch is not installed: pip install torch, into the Python that runs gpuhealth"
    try:
        build = runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))
    except OSError:
        return None  # the run itself will show it
    for gpu in gpus:
        vendor = vendor_of(gpu.vendor)
        if not vendor.torch:
            return f"PyTorch cannot load a {gpu.name}"
        if not build.get("cuda" if vendor.cuda else "hip"):
            wanted = "CUDA" if vendor.cuda else "ROCm"
            return f"PyTorch {build.get('__version__')} is not a {wanted} build"
    return None


def run_stress(
    gpus: Sequence[Gpu],
    seconds: float,
    on_cpu: bool,
    stop: Stop,
    on_gpu: OnGpu,
    watch: Optional[Watch] = None,
) -> StressRun:
    """Load the GPUs, calling on_gpu() at every round. Raises Stopped.

    They are loaded one by one, or with a watch all at once, for as long as that allows.
    """
    results = {gpu.index: _skipped(gpu, why) for gpu in gpus if (why := _skip_reason(gpu))}
    free = [gpu for gpu in gpus if gpu.index not in results]
    setup, at, why = (None, None), None, "the run ended at another GPU's fault"

    def timeout() -> float:
        return _START_SECONDS if at is None else ROUND_SECONDS

    def work(send: Send) -> None:
        stress_gpus(send, free, seconds, on_cpu, watch is not None) if free else send(None)

    def ends() -> bool:
        return stop() or (watch is not None and watch.must_stop())

    child = Child(work)
    try:
        for kind, value in child.stream(timeout, ends):
            at = value if kind == "working" else None
            if kind == "setup":
                setup = value
            elif kind == "result":
                results[value.gpu] = value
            elif at is not None or kind == "loading":
                on_gpu(at)
    except Stopped:
        child.close()  # first, since a reading may take a while
        # A hook that finds the same fault stops us too, and what we saw must not be lost then.
        if not (watch and watch.must_stop()):
            raise
        why = "the burn-in was stopped early"
    except Exception as error:
        if at is not None and isinstance(error, ChildTimeout):
            results[at] = hung_result(at)
        else:  # a broken PyTorch can do this, so it proves nothing, and neither does half a run
            why = f"PyTorch ended: {error}"
            results = {gpu: result for gpu, result in results.items() if gpu != at}
    finally:
        child.close()
    named = (results.get(gpu.index, _skipped(gpu, why))._replace(name=gpu.name) for gpu in gpus)
    return StressRun(tuple(named), *setup)


def save_baseline(run: StressRun, path: str) -> None:
    try:
        write_atomically(path, json.dumps(run_document(run), indent=2).encode() + b"\n")
    except OSError as error:
        raise GpuHealthError(f"{path}: {error.strerror}") from None


def _skipped(gpu: Gpu, why: str) -> StressResult:
    return StressResult(gpu.index, outcome="skipped", detail=why)


def _skip_reason(gpu: Gpu) -> Optional[str]:
    if gpu.lost:
        return "the driver cannot reach it"
    if gpu.mig_enabled or gpu.mig_instances:
        return "it is split into partitions"
    return "the GPU is busy" if gpu.processes else None


def _offline_findings(config: Config, run: StressRun, path: Optional[str]) -> list[Finding]:
    findings = stress_findings(run, _baseline_for(run, path), config.active)
    return list(apply_overrides(findings, Overrides(config.checks), Snapshot()))


def _inconclusive(why: str) -> StressOutcome:
    return StressRun(), DiagResult("inconclusive", why)


def _read(path: str) -> StressRun:
    return parse_run(read_text(path), path)


def _check_readable(baseline_path: Optional[str]) -> None:
    """Refuse a bad baseline now, so that a mistyped name does not cost a whole run."""
    if baseline_path and baseline_path != "-":
        _read(baseline_path)


def _baseline_for(run: StressRun, path: Optional[str]) -> Optional[StressRun]:
    baseline = _read(path) if path else None
    if baseline and (why := baseline_mismatch(run, baseline)):
        raise GpuHealthError(f"{path}: a baseline of another kind of node: {why}")
    return baseline
