"""Ask each node for its report, for --live."""

from collections.abc import Collection, Iterable
from typing import Union

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.export.report import own_report
from slurm_gpuhealth.fleet.ssh import Outcome, run_on
from slurm_gpuhealth.model.report import Report, Skipped
from slurm_gpuhealth.node.check import check_node
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.state import reports
from slurm_gpuhealth.state.files import RESETTING


def current_report(context: Context) -> bytes:
    """Check this node now and return its encoded report. This is the node's side."""

    # During a reset, a health check would hold the GPU open.
    last = context.state.last_health() if context.state.has(RESETTING) else None
    return reports.encode_report(own_report(context, last or check_node(context, None)))


def gather_reports(
    config: Config, nodes: Iterable[str], tables: Collection[str]
) -> list[Union[Report, Skipped]]:
    """Return each node's report, or the reason why it gave none."""
    outcomes = run_on(config, nodes, ("status", "--own-report"), config.limits.probe_seconds)
    return [_report_of(node, outcome, tables) for node, outcome in outcomes.items()]


def _report_of(node: str, outcome: Outcome, tables: Collection[str]) -> Union[Report, Skipped]:
    if not outcome.output:
        return Skipped(node, outcome.error)
    try:  # the node may not know Slurm's name for it
        return reports.decode_report(outcome.output, tables)._replace(node=node)
    except ValueError as error:
        return Skipped(node, str(error))
