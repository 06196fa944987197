"""Answer `gpuhealth check`, for this node or a saved one. Change nothing."""

from collections.abc import Sequence
from typing import Optional

from slurm_gpuhealth.checks.overrides import apply_overrides, enforced
from slurm_gpuhealth.checks.registry import CheckInput
from slurm_gpuhealth.model.drain import DrainRecord
from slurm_gpuhealth.model.finding import Finding, HealthReport, faults_first
from slurm_gpuhealth.model.slurm import SlurmError
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.model.state import CounterSample
from slurm_gpuhealth.node.collect import baseline_for, collect, run_node_checks
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.counters import counters_of, growth_since
from slurm_gpuhealth.node.drain_rules import still_latched
from slurm_gpuhealth.node.kernel_events import findings_in
from slurm_gpuhealth.node.kernel_log import read_kernel_log
from slurm_gpuhealth.node.ownership import owner_of, predates_resume
from slurm_gpuhealth.node.trends import check_trends
from slurm_gpuhealth.state.history import HistoryError


def check_node(context: Context, baseline_path: Optional[str]) -> HealthReport:
    """Return all that the hooks would see: checks, unread kernel lines, rates, latched faults."""
    snapshot, of_scripts = collect(context)
    path = baseline_path or context.config.paths.baseline
    baseline = baseline_for(snapshot, path) if path else None
    health, node = run_node_checks(context, snapshot, baseline, of_scripts)
    found = (
        *logged_findings(context, snapshot),
        *health.report.findings,
        *_trend_findings(context, node),
    )
    findings = faults_first(dict.fromkeys(found))
    return health._replace(report=health.report._replace(findings=findings))


def logged_findings(context: Context, snapshot: Snapshot) -> Sequence[Finding]:
    """Return what the kernel log's unread lines show, and the faults that are latched."""
    overrides = context.overrides()
    unread = findings_in(read_kernel_log(context, snapshot).events, overrides, snapshot)
    record, persistent = context.state.drain_record(), context.state.persistent()
    if persistent.observed_boot_id == snapshot.host.boot_id:
        due = enforced(context.config.policy, persistent.observed_faults)
        unread += apply_overrides(due, overrides, snapshot)
    if record is None or record.boot_id != (snapshot.host.boot_id or ""):
        return unread
    latched = still_latched(record, overrides, snapshot)
    if (latched or unread) and _was_resumed(context, record):
        return [
            *(fault for fault in latched if fault.key not in record.shown),
            *(finding for finding in unread if not predates_resume(finding, record)),
        ]
    return [*latched, *unread]


def _was_resumed(context: Context, record: DrainRecord) -> bool:
    try:
        return owner_of(context.slurm.node(context.config.node), record) == "resumed"
    except SlurmError:
        return False


def _trend_findings(context: Context, node: CheckInput) -> tuple[Finding, ...]:
    now = context.clock.time()
    before = context.state.sample() or CounterSample(now)
    try:
        unstored = growth_since(before, counters_of(node.snapshot), now)
        return check_trends(context, node, unstored).findings
    except HistoryError:
        return ()  # as for anyone but root
