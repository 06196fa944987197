"""Tell people once of what happens on many nodes for one request."""

from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.state import fleet_files, requests
from slurm_gpuhealth.util import log


def announce_once(context: Context, event: Event, request: str) -> None:
    """Record the event. Of the nodes that have it for this request, the first also notifies."""
    config = context.config
    directory, first = config.paths.fleet, True
    can_notify = not config.observing and config.notify.sinks
    if request and directory and can_notify:
        try:
            first = fleet_files.in_time(
                lambda: fleet_files.claim(directory, requests.ANNOUNCED, f"{request}-{event.name}"),
                config.limits.file_seconds,
                directory,
            )
        except GpuHealthError as error:  # twice is better than never
            log.error(str(error))
    (context.record_and_notify if first else context.record)(event)
