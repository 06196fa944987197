"""Say how long a job runs at a rate of faults, and how often it should checkpoint.

The interval is Young's, and the useful share is that of arXiv 2410.21680. Both are of first order.
"""

import math
from typing import NamedTuple

from slurm_gpuhealth.model.clock import DAY, HOUR, MINUTE

SAVE_SECONDS, RESTART_SECONDS = 5 * MINUTE, 10 * MINUTE
_FAULTS_IF_NONE = 3  # a higher rate would have shown a fault 95% of the time


class RunLength(NamedTuple):
    nodes: int
    mtbf_hours: float
    checkpoint_hours: float
    useful_share: float


def run_length(
    nodes: int,
    faults: int,
    node_days: float,
    save: float = SAVE_SECONDS,
    restart: float = RESTART_SECONDS,
) -> RunLength:
    """With no faults, return lower bounds. save and restart are in seconds."""
    between = node_days * DAY / (faults or _FAULTS_IF_NONE) / nodes
    interval = math.sqrt(2 * save * between)
    useful = (1 - (restart + interval / 2) / between) / (1 + save / interval)
    return RunLength(nodes, between / HOUR, interval / HOUR, max(useful, 0))


def usual_sizes(node_count: int) -> list[int]:
    """Return 1, 8, 64 and so on, and the whole fleet."""
    return [*(8**power for power in range(6) if 8**power < node_count), node_count]
