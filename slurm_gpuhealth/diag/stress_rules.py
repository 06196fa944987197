"""Evaluate a stress run: each GPU against the host's result, its siblings and a baseline."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Optional

from slurm_gpuhealth.checks.external import STRESS_ERROR, STRESS_SLOW, WRONG_RESULT
from slurm_gpuhealth.config.schema import Active
from slurm_gpuhealth.diag.result import DiagResult
from slurm_gpuhealth.diag.stress_model import StressResult, StressRun
from slurm_gpuhealth.model.finding import Finding, faults_first
from slurm_gpuhealth.model.gpu_models import model_of
from slurm_gpuhealth.model.text import pluralize

_SPEEDS = (
    ("matmul_tflops", "matmul", "TFLOP/s"),
    ("host_gb_per_s", "copy from the host", "GB/s"),
    ("peer_gb_per_s", "copy to a peer", "GB/s"),
)


def stress_findings(
    run: StressRun, baseline: Optional[StressRun], limits: Active
) -> tuple[Finding, ...]:
    """Return a run's findings. An anomaly that may be by design, or no GPU's fault, only warns."""
    done = [result for result in run.gpus if result.outcome == "done"]
    findings = [*run.watched]
    findings += [
        STRESS_ERROR.finding(result.detail, result.gpu)
        for result in run.gpus
        if result.outcome == "failed"
    ]
    findings += _proven_wrong(done)
    findings += _wrong_between_peers(done)
    blamed = {finding.gpu for finding in findings[len(run.watched) :]}
    correct = [result for result in done if result.gpu not in blamed]
    for name in dict.fromkeys(result.name for result in correct):
        findings += _unlike_siblings([result for result in correct if result.name == name])
    for result in done:
        findings += _slow(result, done, run, baseline, limits)
    return tuple(findings)


def summarize_stress(run: StressRun, findings: Sequence[Finding]) -> DiagResult:
    """Return the result of a run, given its findings after overrides."""
    findings = faults_first(findings)
    if findings and findings[0].severity == "fail":
        return DiagResult("fail", _describe(findings[0]), findings)
    for result in run.gpus:
        if result.outcome == "skipped":
            why = f"GPU{result.gpu} was not tested: {result.detail}"
            return DiagResult("inconclusive", why, findings)
    for finding in findings:
        if finding.check in (STRESS_ERROR.name, WRONG_RESULT.name):
            return DiagResult("inconclusive", _describe(finding), findings)
    if run.unwatched:
        return DiagResult("inconclusive", f"could not watch {run.unwatched[0]}", findings)
    if not run.gpus:
        return DiagResult("inconclusive", "there is no GPU to test")
    return DiagResult("pass", f"{pluralize(len(run.gpus), 'device')} tested", findings)


def baseline_mismatch(run: StressRun, baseline: StressRun) -> Optional[str]:
    """Return why the baseline does not fit this run, or None if it does."""
    here, there = (
        {str(result.name) for result in one.gpus if result.outcome == "done"}
        for one in (run, baseline)
    )
    if not here <= there:
        return f"it has no {min(here - there)}"
    if here and baseline.workload != run.workload:
        return f"it ran {baseline.workload}, not {run.workload}"
    return None


def _describe(finding: Finding) -> str:
    return ("" if finding.gpu is None else f"GPU{finding.gpu} ") + finding.message


def _as_warning(finding: Finding) -> Finding:
    return finding._replace(severity="warn", unconfirmed=True)


def _proven_wrong(done: Sequence[StressResult]) -> Iterator[Finding]:
    wrong = [result for result in done if result.wrong_products or result.wrong_copies]
    if len(wrong) == len(done) > 1:
        fault = WRONG_RESULT.finding("every GPU gave wrong results")
        yield _as_warning(fault._replace(action="test the host's memory, and try another PyTorch"))
        return
    for result in wrong:
        if result.wrong_products:
            yield WRONG_RESULT.finding(
                f"got {pluralize(result.wrong_products, 'product')} wrong", result.gpu
            )
        else:
            yield WRONG_RESULT.finding("changed data on a copy from the host and back", result.gpu)


def _wrong_between_peers(done: Sequence[StressResult]) -> Iterator[Finding]:
    pairs = [{result.gpu, peer} for result in done for peer in result.wrong_peers]
    if not pairs:
        return
    in_all = set.intersection(*pairs)
    if len(in_all) == 1:
        yield WRONG_RESULT.finding("changed data on copies to or from its peers", in_all.pop())
    else:
        names = ", ".join(f"GPU{gpu}" for gpu in sorted(set.union(*pairs)))
        fault = WRONG_RESULT.finding(f"data changed on copies between {names}")
        yield fault._replace(action="check the links, ACS and the IOMMU", category="interconnect")


def _unlike_siblings(siblings: Sequence[StressResult]) -> Iterator[Finding]:
    """Compare GPUs of one model, unless most cannot even repeat their own result."""
    steady = [result for result in siblings if result.repeatable]
    if 2 * len(steady) < len(siblings):
        return
    for result in siblings:
        if not result.repeatable:
            yield WRONG_RESULT.finding("gave different results for the same product", result.gpu)
    digests = [result.digest for result in steady if result.digest]
    usual = max(digests, key=digests.count, default="")
    odd = [result for result in steady if result.digest and result.digest != usual]
    if 2 * len(odd) < len(digests):
        for result in odd:
            yield WRONG_RESULT.finding(
                f"disagrees with {len(digests) - len(odd)} siblings", result.gpu
            )
    elif odd:
        fault = WRONG_RESULT.finding("the GPUs' results differ, and none has a majority")
        yield _as_warning(fault._replace(action="run it again for longer"))


def _slow(
    result: StressResult,
    done: Sequence[StressResult],
    run: StressRun,
    baseline: Optional[StressRun],
    limits: Active,
) -> Iterator[Finding]:
    siblings = [other for other in done if other.name == result.name and other is not result]
    good = [other for other in (baseline.gpus if baseline else ()) if other.name == result.name]
    baseline_gpu = next((other for other in good if other.gpu == result.gpu), None)
    for field, what, unit in _SPEEDS:
        own, computes = getattr(result, field), field == "matmul_tflops"
        if own is None:
            continue
        share = (limits.matmul_percent if computes else limits.bandwidth_percent) / 100
        sibling_speed = _typical(siblings, field)
        baseline_speed = _typical([baseline_gpu] if baseline_gpu else good, field)
        # Cards can rightly differ in their slots and bridges. A board's GPUs cannot.
        comparable = computes or model_of(result.name).form == "board"
        seen = f"{what} at {own:.4g} {unit}"
        if own < sibling_speed * share and (
            comparable or not baseline_speed or own < baseline_speed * share
        ):
            fault = STRESS_SLOW.finding(
                f"{seen}, its siblings have {sibling_speed:.4g}", result.gpu
            )
            yield fault if comparable or baseline_speed else _as_warning(fault)
        elif baseline and own < baseline_speed * share:
            fault = STRESS_SLOW.finding(
                f"{seen}, the baseline has {baseline_speed:.4g}", result.gpu
            )
            # Another PyTorch can be slower everywhere, and its best peer may not have taken part.
            fewer = field == "peer_gb_per_s" and len(done) < len(baseline.gpus)
            yield _as_warning(fault) if fewer or baseline.torch != run.torch else fault


def _typical(results: Sequence[StressResult], field: str) -> float:
    values = [getattr(result, field) for result in results if getattr(result, field)]
    return float(median(values)) if values else 0
