"""Drain a node for a diagnostic, within limits that keep users from draining a cluster."""

from typing import Optional

from slurm_gpuhealth.collectors.sysfs import read_boot_id
from slurm_gpuhealth.diag.dcgm import has_dcgm
from slurm_gpuhealth.model.clock import DAY, within
from slurm_gpuhealth.model.finding import Finding
from slurm_gpuhealth.model.slurm import SlurmError
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.node import drain_rules
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.drain_record import set_reason
from slurm_gpuhealth.node.limits import diagnosing_ahead
from slurm_gpuhealth.recovery.turns import report_abandoned


def request_diagnostic_for(
    context: Context, snapshot: Snapshot, finding: Finding, ending_job: Optional[int] = None
) -> str:
    return request_diagnostic(
        context, snapshot, finding.gpu, f"{finding.message} ({finding.check})", ending_job
    )


def request_diagnostic(
    context: Context,
    snapshot: Snapshot,
    gpu: Optional[int],
    what: str,
    ending_job: Optional[int] = None,
    after_boot: bool = False,
) -> str:
    """Drain if the limits allow, and return a line for the log. None holds after a boot."""
    config = context.config
    level = config.dcgm.after_boot if after_boot else config.dcgm.suspected
    with context.state_lock() as locked:
        try:
            skip_reason = (
                (not locked and "the state cannot be written")
                or _skip_reason_on_node(context, snapshot, level, after_boot)
                or _skip_reason_in_slurm_or_drain(context, gpu, what, level, ending_job, after_boot)
            )
        except SlurmError as error:
            skip_reason = str(error)
    return f"no diagnostic: {skip_reason}" if skip_reason else f"drained for DCGM level {level}"


def _skip_reason_on_node(
    context: Context, snapshot: Snapshot, level: int, after_boot: bool
) -> Optional[str]:
    if not level:
        return "the site asks for none"
    if not has_dcgm(context.config, snapshot):
        return "there is no dcgmi"
    if context.state.has_drain_record():
        return "the node is already drained"
    if not after_boot and within(
        context.state.persistent().suspected_at, context.clock.time(), DAY
    ):
        return "diagnostic limit reached (1 per 24 h)"
    return f"observe mode, would run level {level}" if context.config.observe_mode else None


def _skip_reason_in_slurm_or_drain(
    context: Context,
    gpu: Optional[int],
    what: str,
    level: int,
    ending_job: Optional[int],
    after_boot: bool,
) -> Optional[str]:
    config, slurm, now = context.config, context.slurm, context.clock.time()
    if set(slurm.jobs_on(config.node)) - {ending_job}:
        return "other jobs run on the node"
    if not after_boot:
        nodes = slurm.nodes()
        report_abandoned(context, nodes)
        if diagnosing_ahead(nodes, config, now) >= config.dcgm.max_at_once:
            return f"{config.dcgm.max_at_once} nodes are being diagnosed already"
    node = slurm.node(config.node)
    if node.drained or node.down:
        return "the node is already drained"
    if node.in_maintenance or node.rebooting:
        return "an admin is at work on the node"
    record = drain_rules.diagnostic_record(
        gpu, what, level, read_boot_id(config.paths.proc) or "", now
    )
    record = record._replace(within_limit=after_boot)
    # Unless it is stored, nobody would bring the node back.
    rationed = after_boot or context.state.update_persistent(suspected_at=now)
    if not rationed or not context.state.save_drain_record(record):
        return "the state cannot be written"
    set_reason(context, record, node)
    return None
