"""Publish metrics, notifications and the fleet report. This can be slow, so no job waits for it."""

from collections.abc import Callable
from typing import Optional

from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import HealthReport
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.util import log


def publish(context: Context, health: Optional[HealthReport] = None) -> None:
    """Publish this health report, or else the stored one. No sink's error stops the others."""
    config = context.config
    context.take_dirty()
    tasks: list[Callable[[Context], None]] = [lambda context: context.history.import_spool()]
    if config.paths.textfile:
        from slurm_gpuhealth.export.metrics import write_textfile

        tasks.append(lambda context: write_textfile(context, health))
    if config.notify.sinks:
        from slurm_gpuhealth.export.notify import deliver_notifications

        tasks.append(deliver_notifications)
    if config.paths.fleet:  # last, since a shared mount may hang
        from slurm_gpuhealth.export.report import write_report

        tasks.append(lambda context: write_report(context, health))
    for task in tasks:
        try:
            task(context)
        except (GpuHealthError, OSError) as error:
            log.error(str(error))
