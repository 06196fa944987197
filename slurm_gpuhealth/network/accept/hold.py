"""Hold a batch in a maintenance reservation, and lift its drains for as long as the tests need.

Slurm starts no job on a drained node. So the reservation comes first, and goes only once every
drain is back. If this process or its machine dies, a job that waits in the reservation does that.
"""

import math
import os
import shlex
import signal
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Optional

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.clock import MINUTE
from slurm_gpuhealth.model.finding import DIAGNOSING, check_of, is_ours, step_of
from slurm_gpuhealth.model.slices import Reservation
from slurm_gpuhealth.model.slurm import TEST_JOB_PREFIX, NodeState, SlurmError
from slurm_gpuhealth.network.accept.model import Request
from slurm_gpuhealth.network.accept.protocol import node_command, node_env
from slurm_gpuhealth.network.claim import release, reserve, why_not_idle
from slurm_gpuhealth.network.jobs import STOP_SIGNALS, obstacle, read_nodes
from slurm_gpuhealth.node.limits import RESETTING, WAITING
from slurm_gpuhealth.node.ownership import PROLOG_FAILED
from slurm_gpuhealth.slurm import reservations
from slurm_gpuhealth.slurm.hostlist import fold
from slurm_gpuhealth.slurm.programs import find_slurm_program
from slurm_gpuhealth.slurm.scontrol import scontrol
from slurm_gpuhealth.util import command

_PREFIX = f"{TEST_JOB_PREFIX}accept-"
_LAST_MINUTES = 30  # of the reservation, which are for the job that puts the drains back
_FOR_EVERY_JOB = ("--account=", "--qos=", "--wckey=")  # of network.srun_options


class Hold:
    def __init__(self, config: Config, batch: Sequence[str], partners: Sequence[str]) -> None:
        self._config = config
        names = dict.fromkeys((*batch, *partners))
        states = read_nodes(config, names)
        reserved = defaultdict(list)
        for each in reservations.read(scontrol(config)):
            for node in each.nodes if each.start_time - 1 <= time.time() < each.end_time else ():
                reserved[node].append(each)
        self.left_out = {
            name: why
            for name in names
            if (why := _why_not(states[name], reserved[name], config.observe_mode))
        }
        self.out_of_service = {name for name in names if states[name].drained or states[name].down}
        for name in self.out_of_service.difference(batch):  # a partner must be known to be good
            self.left_out[name] = obstacle(states[name])
        self.nodes = {name: states[name] for name in names if name not in self.left_out}
        self.drains = {name: node.reason for name, node in self.nodes.items() if node.drained}
        self.reservation: Optional[str] = None
        self._lifted: set[str] = set()

    def persons_drain(self, name: str) -> dict[str, str]:
        """Return the node's drain, unless it is ours. That one can stand again once a job runs."""
        reason = self.drains.get(name)
        return {} if reason is None or is_ours(reason) else {name: reason}

    def lift(self, names: Collection[str]) -> None:
        """Lift the drains that these nodes came with, and none that has come since."""
        states = read_nodes(self._config) if self.drains else {}
        for name in filter(self.drains.__contains__, names):
            # Our own words a second time mean that the node has found the fault again.
            due = name not in self._lifted or self.persons_drain(name)
            if due and name in states and states[name].reason == self.drains[name]:
                self._lifted.add(name)
                scontrol(self._config).set_state(name, "UNDRAIN")

    def taken_out(self, names: Collection[str]) -> dict[str, NodeState]:
        """Wait for the nodes' epilogs, and return those that were drained or went down."""
        deadline = time.monotonic() + self._config.hook_seconds
        while True:
            nodes = [node for node in read_nodes(self._config).values() if node.name in names]
            ending = any(node.only_completing and not node.unreachable for node in nodes)
            if not ending or time.monotonic() > deadline:
                break
            time.sleep(0.5)
        return {
            node.name: node
            for node in nodes
            if node.down
            or (node.drained and node.reason not in self.persons_drain(node.name).values())
        }

    def put_back(self) -> None:
        deadline = time.monotonic() + 4 * self._config.limits.slurm_seconds
        while True:
            try:
                return put_back(self._config, {name: self.drains[name] for name in self._lifted})
            except SlurmError as error:
                if time.monotonic() > deadline:
                    raise SlurmError(
                        f"{error}; {fold(self._lifted)} may not be drained again yet, so the"
                        f" reservation {self.reservation} stays, with a job that will do that"
                    ) from None
                time.sleep(1)


@contextmanager
def hold_nodes(
    config: Config, names: Sequence[str], partners: Sequence[str], seconds: float
) -> Iterator[Hold]:
    """Reserve the nodes that can be tested. Observe mode reserves and lifts nothing."""
    hold = Hold(config, names, partners)
    if config.observe_mode or not hold.nodes:
        yield hold
        return
    name = f"{_PREFIX}{int(time.time())}-{os.getpid()}"
    try:
        # MAINT also keeps out the users of other reservations, and our own repairs and idle tests.
        reserve(config, name, hold.nodes, seconds + _LAST_MINUTES * MINUTE, maintenance=True)
    except SlurmError as error:
        raise SlurmError(f"cannot reserve the nodes: {error}; run this as root") from None
    try:
        hold.reservation = name
        if hold.drains:
            _submit_put_back(config, hold, seconds)
        yield hold
    finally:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # Ctrl-C waits for this
        try:
            hold.put_back()
            if hold.drains:
                scontrol(config).run("scancel", f"--name={name}")
            release(config, name)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def put_back(config: Config, drains: Mapping[str, str]) -> None:
    """Drain the nodes again, word for word. A person's newer reason stands, and ours yields."""
    for name, reason in drains.items():
        node = scontrol(config).node(name)
        yields = not is_ours(reason) and (is_ours(node.reason) or node.reason == PROLOG_FAILED)
        if not node.drained or yields:
            scontrol(config).set_state(name, "DRAIN", reason)


def is_temporary(reason: str) -> bool:
    """Return whether a reason of ours is of work under way or a passing state, and no verdict."""
    return check_of(reason) == DIAGNOSING or step_of(reason) in (RESETTING, WAITING)


def _why_not(node: NodeState, reserved: Sequence[Reservation], observing: bool) -> str:
    for each in reserved:
        if each.name.startswith(TEST_JOB_PREFIX):
            return f"another test holds it, in the reservation {each.name}"
        if not each.overlaps and not node.drained:
            return f"it is in the reservation {each.name}; drain it to test it all the same"
    if node.down or node.invalid or not node.partitions:
        return obstacle(node)
    if why := why_not_idle(node):
        return why
    if node.drained and observing:
        return "it is drained, and observe mode lifts no drain"
    return f"recovery is at work: {node.reason}" if is_temporary(node.reason) else ""


def _submit_put_back(config: Config, hold: Hold, seconds: float) -> None:
    partitions = sorted({hold.nodes[name].partitions[0] for name in hold.drains})
    minutes = math.ceil(seconds / MINUTE)
    outcome = command.run(
        [
            find_slurm_program("sbatch", config.slurm.bin_dir),
            f"--job-name={hold.reservation}",
            f"--reservation={hold.reservation}",
            f"--partition={','.join(partitions)}",
            f"--begin=now+{minutes}minutes",
            f"--deadline=now+{minutes + _LAST_MINUTES}minutes",
            *("--time=5", "--chdir=/", f"--output={os.devnull}", "--export=ALL"),
            *(each for each in config.network.srun_options if each.startswith(_FOR_EVERY_JOB)),
        ],
        config.limits.slurm_seconds,
        {**{name: None for name in os.environ if name.startswith("SBATCH_")}, **node_env(config)},
        stdin=f"#!/bin/sh\n{shlex.join(node_command(Request(), hold.drains))}\n",
    )
    if outcome.status != 0:
        raise SlurmError(f"cannot submit the job that guards the drains: {outcome.error()}")
