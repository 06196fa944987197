"""What `check` and `classify` answer. Field names are JSON keys and API attributes: only add."""

from collections.abc import Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.model.finding import AnyFinding, HealthReport
from slurm_gpuhealth.model.verdict import Verdict


class FindingResult(NamedTuple):
    check: str
    severity: str
    gpu: Optional[int]
    message: str
    action: str


class NotCheckedResult(NamedTuple):
    check: str
    gpus: list[int]


class CheckResult(NamedTuple):
    status: str
    drain: bool
    reason: Optional[str]
    findings: list[FindingResult]
    not_checked: list[NotCheckedResult]
    gpu_count: int
    judged: Sequence[str] = ()  # the parts that the files of --from held
    not_found: Sequence[str] = ()


class ClassifyResult(NamedTuple):
    category: str
    drain: bool
    xids: list[int]
    evidence: list[str]
    advice: str
    cause: str
    signature: Optional[str]
    proven: bool
    suspect: bool
    rank: Optional[int]
    host: Optional[str]
    gpu: Optional[int]
    culprit_ranks: Sequence[int] = ()


def finding_result(finding: AnyFinding) -> FindingResult:
    return FindingResult._make(getattr(finding, key) for key in FindingResult._fields)


def check_result(health: HealthReport) -> CheckResult:
    report = health.report
    return CheckResult(
        report.status,
        bool(report.faults),
        report.reason,
        [finding_result(finding) for finding in report.findings],
        [NotCheckedResult(name, list(gpus)) for name, gpus in report.not_checked.items()],
        len(health.snapshot.gpus),
    )


def classify_result(verdict: Verdict) -> ClassifyResult:
    result = ClassifyResult._make(getattr(verdict, key) for key in ClassifyResult._fields)
    return result._replace(
        xids=list(verdict.xids),
        evidence=list(verdict.evidence),
        culprit_ranks=list(verdict.culprit_ranks),
    )
