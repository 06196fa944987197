"""Find which nodes can be tested now, and keep other jobs off them until the test ends."""

import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Optional

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.clock import HOUR, MINUTE
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.slurm import TEST_JOB_PREFIX, NodeState, SlurmError
from slurm_gpuhealth.model.text import printable, shorten
from slurm_gpuhealth.network.jobs import obstacle, read_nodes
from slurm_gpuhealth.slurm import reservations
from slurm_gpuhealth.slurm.hostlist import fold
from slurm_gpuhealth.slurm.scontrol import scontrol
from slurm_gpuhealth.util import log


class Claim(NamedTuple):
    nodes: Mapping[str, NodeState]  # those that can be tested, in the order given
    left_out: Mapping[str, str]  # why each of the others cannot
    reservation: Optional[str] = None  # to run the jobs in
    note: str = ""  # why there is no reservation


@contextmanager
def claim_nodes(
    config: Config,
    names: Sequence[str],
    reservation: Optional[str] = None,
    seconds: float = 2 * HOUR,
    may_undrain: Callable[[NodeState], bool] = lambda node: False,
) -> Iterator[Claim]:
    """Yield the idle nodes, in the given reservation or in one of ours that ends with the block.

    A drained node is among them if `may_undrain` says so; the caller then has to undrain it.
    Observe mode reserves nothing. Neither can a user who is not Slurm's operator.
    """
    states = read_nodes(config, names)
    reserved = _reserved_nodes(config, reservation)
    taken = {
        name: states[name]._replace(drained=False) for name in names if may_undrain(states[name])
    }
    whys = {
        name: _why_not(taken.get(name, states[name]), reserved.get(name), reservation)
        for name in names
    }
    left_out = {name: why for name, why in whys.items() if why}
    nodes = {name: states[name] for name in names if name not in left_out}
    claim = Claim(nodes, left_out, reservation)
    if reservation or not nodes:
        yield claim
    elif config.observe_mode:
        yield claim._replace(note="observe mode reserves no nodes")
    else:
        name = f"{TEST_JOB_PREFIX}test-{int(time.time())}-{os.getpid()}"
        try:
            try:
                reserve(config, name, nodes, seconds)
                claim = claim._replace(reservation=name)
            except SlurmError as error:
                claim = claim._replace(note=f"the nodes are not reserved ({error})")
            yield claim
        finally:
            if not claim.note:
                release(config, name)


def reserve(
    config: Config, name: str, nodes: Collection[str], seconds: float, maintenance: bool = False
) -> None:
    """Reserve the nodes for this user. If we are killed, Slurm ends it once it has stood idle."""
    idle_minutes = math.ceil(config.network.wait_seconds / MINUTE) + 1
    scontrol(config).run(
        "scontrol",
        "create",
        f"ReservationName={name}",
        f"Nodes={fold(nodes)}",
        f"Users={os.getuid()}",
        "StartTime=now",
        f"Duration={math.ceil(seconds / MINUTE)}",
        f"Flags=IGNORE_JOBS,PURGE_COMP={idle_minutes}" + (",MAINT" if maintenance else ""),
    )


def release(config: Config, name: str) -> None:
    """Delete our reservation. Slurm refuses while it still counts a cancelled job."""
    deadline = time.monotonic() + config.limits.slurm_seconds
    while True:
        try:
            return reservations.delete(scontrol(config), name)
        except SlurmError as error:
            if time.monotonic() > deadline:
                return log.warning(f"{name} is left for Slurm to end: {error}")
            time.sleep(0.5)


def why_not_idle(node: NodeState) -> str:
    """Return why a test would have to wait for the node, or ""."""
    if node.unreachable or node.rebooting:
        return "it is unreachable, powered down or about to reboot"
    return "it is busy" if node.busy and not node.only_completing else ""


def _reserved_nodes(config: Config, only: Optional[str]) -> dict[str, str]:
    """Return the reservation that each node is in now. A node's own state shows that late."""
    now = time.time()
    found = reservations.read(scontrol(config))
    active = [each for each in found if each.start_time <= now + 1 and only in (None, each.name)]
    if only and not active:
        raise GpuHealthError(f"{shorten(printable(only), 100)}: no such reservation is active")
    return {node: each.name for each in active if each.end_time > now for node in each.nodes}


def _why_not(node: NodeState, reserved_in: Optional[str], reservation: Optional[str]) -> str:
    if why := obstacle(node) or why_not_idle(node):
        return why
    if reserved_in == reservation:
        return ""
    if reserved_in:
        return f"it is reserved; give --reservation {printable(reserved_in)}"
    return "it is not in the reservation"
