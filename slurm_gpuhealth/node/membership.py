"""Tell a Slurm node from a login node or another host of the cluster."""

import os

from slurm_gpuhealth.collectors.live import take_snapshot
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.slurm import SlurmError
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.slurm.conf import omits_node


def is_outside_slurm(context: Context) -> bool:
    """Return whether there is a cluster, and this host is none of its nodes."""
    name = context.config.node
    if not omits_node(name, os.environ):
        return False
    try:  # only the controller knows a dynamic node
        return all(node.name != name for node in context.slurm.nodes())
    except SlurmError:
        return not has_gpus(context.config)


def has_gpus(config: Config) -> bool:
    snapshot = take_snapshot(config)
    return bool(snapshot.gpus) or any(not device.display for device in snapshot.bus_gpus or ())
