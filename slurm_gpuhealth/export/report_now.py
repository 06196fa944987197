"""Add to a report what an admin would ask the node: findings, plan, silences and answers."""

from collections.abc import Sequence
from typing import Optional

from slurm_gpuhealth import __version__
from slurm_gpuhealth.checks.overrides import apply_overrides, enforces
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.drain import DrainRecord, StoredPlan
from slurm_gpuhealth.model.finding import (
    DIAGNOSING,
    Finding,
    HealthReport,
    ReportFinding,
    faults_first,
)
from slurm_gpuhealth.model.report import Report
from slurm_gpuhealth.model.text import shorten
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.state import documents
from slurm_gpuhealth.state.files import PLAN

_MAX_FINDINGS = 64
_MAX_ANSWERS = 1000
_MAX_TEXT = 200


def with_findings(
    report: Report, health: HealthReport, drain: Optional[DrainRecord], config: Config
) -> Report:
    return report._replace(
        release=__version__,
        observing=config.observe_mode,
        enforced=" ".join(config.policy.enforce),
        would_drain=" ".join(_would_drain(health, config)),
        hold=(drain and drain.hold) or "",
        tried=" ".join(drain.attempted_actions) if drain else "",
        bundle=(drain and drain.evidence) or "",
        findings=_findings(report, health.report.findings, drain),
    )


def with_state(report: Report, drain: Optional[DrainRecord], context: Context) -> Report:
    state = context.state
    plan = drain and documents.load(state.path(PLAN), StoredPlan)
    answers = [answer for answer in state.requests().answers if answer.result]
    return report._replace(
        plan=plan.steps if drain and plan and plan.opened_at == drain.opened_at else (),
        silences=tuple(context.overrides().silences),
        answers=tuple(answers[-_MAX_ANSWERS:]),
    )


def with_observed(health: HealthReport, context: Context) -> HealthReport:
    """Add the faults that observe mode has latched, which no check sees again."""
    snapshot = health.snapshot
    latched = context.state.persistent().observed_in(snapshot.host.boot_id)
    findings = (*apply_overrides(latched, context.overrides(), snapshot), *health.report.findings)
    distinct = {finding.key: finding for finding in findings}.values()
    return (
        health._replace(report=health.report._replace(findings=faults_first(distinct)))
        if latched
        else health
    )


def _would_drain(health: HealthReport, config: Config) -> list[str]:
    checks = {fault.check for fault in health.report.faults} if config.observe_mode else ()
    return sorted(check for check in checks if not enforces(config.policy, check))


def _findings(
    report: Report, seen: Sequence[Finding], drain: Optional[DrainRecord]
) -> tuple[ReportFinding, ...]:
    """Return what stands today, and then what else the node was drained for."""
    standing = faults_first((*(drain.latched_faults if drain else ()), *seen))
    earlier = [each for each in (drain.findings if drain else ()) if each.check != DIAGNOSING]
    today = {finding.key for finding in standing}
    # Once a GPU is out, another has its index.
    serials = {gpu.gpu: gpu.serial for gpu in report.gpus}
    of_drain = {finding.key for finding in earlier}
    before = {(row.check, row.gpu): row.serial for row in report.findings}
    rows: dict[tuple[str, Optional[int]], ReportFinding] = {}
    for finding in (*standing, *earlier):
        key = finding.key[:2]
        serial = before.get(key) if finding.key in of_drain else None
        row = ReportFinding(
            finding.check,
            finding.severity,
            finding.gpu,
            shorten(finding.message, _MAX_TEXT),
            shorten(finding.action, _MAX_TEXT),
            None if finding.gpu is None else serial or serials.get(finding.gpu),
            cleared=finding.key not in today,
        )
        rows.setdefault(key, row)
    return tuple(rows.values())[:_MAX_FINDINGS]
