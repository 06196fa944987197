"""Tell a Slurm node from a login node or another host of the cluster."""

import os

from slurm_gpuhealth.collectors.live import take_snapshot
from slurm_gpuhealth.model.slurm import SlurmError
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.slurm.conf import omits_node
from slurm_gpuhealth.slurm.site_conf import slurm_conf_path


def is_outside_slurm(context: Context, expects_slurm: bool = False) -> bool:
    """Return whether there is a cluster, and this host is none of its nodes."""
    config = context.config
    omitted = omits_node(config.node, os.environ)
    # A configless login node has no slurm.conf. Nor has a lone machine, where asking is slow.
    in_cluster = expects_slurm or config.paths.fleet
    if not omitted and (not in_cluster or slurm_conf_path(config.slurm.bin_dir)):
        return False
    try:  # only the controller knows a dynamic node
        return all(node.name != config.node for node in context.slurm.nodes())
    except SlurmError:
        return omitted and not has_gpus(take_snapshot(config))


def has_gpus(snapshot: Snapshot) -> bool:
    return bool(snapshot.gpus) or any(not device.display for device in snapshot.bus_gpus or ())
