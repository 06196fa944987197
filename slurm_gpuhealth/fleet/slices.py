"""Create, list, repair and delete slices: Slurm reservations of fully healthy blocks."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Optional, TypeVar

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet.blocks import block_health
from slurm_gpuhealth.fleet.load import load_fleet
from slurm_gpuhealth.fleet.slice_plan import (
    choose,
    eligible,
    free_blocks,
    nodes_after,
    plan_repair,
    reservations_by_block,
    slice_of,
)
from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.report import Fleet
from slurm_gpuhealth.model.slices import Block, Reservation, Slice, Swap
from slurm_gpuhealth.model.slurm import SlurmError, SlurmUnreachable
from slurm_gpuhealth.model.text import pluralize, shorten
from slurm_gpuhealth.slurm import reservations
from slurm_gpuhealth.slurm.scontrol import scontrol
from slurm_gpuhealth.slurm.topology import ask_blocks
from slurm_gpuhealth.util import log

T = TypeVar("T")

LONGEST_SECONDS = 365 * DAY  # what Slurm makes of UNLIMITED
_ATTEMPTS = 20  # each one that we lose, another admin has won


class Survey(NamedTuple):
    blocks: list[Block]
    fleet: Fleet


class Repair(NamedTuple):
    slice: Slice  # as it was
    swaps: list[Swap]
    error: str = ""  # why Slurm did not make them


def survey(config: Config, live: bool = False, needs_slurm: bool = True) -> Survey:
    """Load the blocks with their health."""
    members = ask_blocks(config)
    if not members:
        raise GpuHealthError(
            "no blocks are known: give Slurm a block or tree topology, or name them under"
            " [fleet.blocks] in the config"
        )
    names = [name for nodes in members.values() for name in nodes]
    fleet = load_fleet(config, names, live, tables=())
    if needs_slurm and not fleet.has_slurm:
        raise SlurmError(f"cannot query Slurm, which slices need ({fleet.slurm_error})")
    return Survey(block_health(members, fleet), fleet)


def holders(config: Config, state: Survey) -> Mapping[str, list[str]]:
    """Return the reservations that hold each block now."""
    if not state.fleet.has_slurm:
        return {}
    found, now = _reservations(config)
    return reservations_by_block(state.blocks, found, now, now)


def read_slices(config: Config, state: Survey, name: Optional[str] = None) -> list[Slice]:
    found, now = _reservations(config)
    return [slice_of(reservation, state.blocks) for reservation in _slices(found, now, name)]


def create_slice(
    config: Config,
    state: Survey,
    name: str,
    count: int,
    users: Sequence[str],
    partition: Optional[str] = None,
    seconds: Optional[float] = None,
    dry_run: bool = False,
) -> Slice:
    reservations.check_names(name, users)
    candidates = eligible(state.blocks, partition)
    if not candidates:
        raise GpuHealthError(f"no block lies wholly in the partition {partition}")

    def attempt() -> Slice:
        found, now = _reservations(config)
        if any(reservation.name == name for reservation in found):
            raise GpuHealthError(f"a reservation named {name} exists already")
        until = now + (seconds or LONGEST_SECONDS)
        free = free_blocks(candidates, found, now, until)
        if len(free) < count:
            raise GpuHealthError(_too_few(count, free, candidates))
        chosen = choose(free, count)
        nodes = tuple(node for block in chosen for node in block.nodes)
        if not dry_run:
            reservations.create(scontrol(config), name, nodes, users, seconds)
            log.info(f"slice {name} created of {', '.join(block.name for block in chosen)}")
        return Slice(Reservation(name, nodes, tuple(users), now, until, True), tuple(chosen))

    return _until_not_taken(attempt)


def repair_slices(
    config: Config, state: Survey, name: Optional[str] = None, dry_run: bool = False
) -> list[Repair]:
    """Swap faulty blocks for spares, the oldest slice first. An error stops only its slice."""
    found, now = _reservations(config)

    def attempt(name: str) -> Repair:
        current = slice_of(_slices(found, now, name)[0], state.blocks)
        free = free_blocks(state.blocks, found, now, current.reservation.end_time)
        swaps = plan_repair(current, free, state.blocks)
        if any(swap.spare for swap in swaps):
            moved = current.reservation._replace(nodes=nodes_after(current.reservation, swaps))
            try:
                if not dry_run:
                    _move(config, moved, swaps)
            except reservations.Taken:
                found[:] = _reservations(config)[0]
                raise
            except SlurmUnreachable:
                raise
            except SlurmError as error:
                return Repair(current, swaps, str(error))
            found[found.index(current.reservation)] = moved
        return Repair(current, swaps)

    names = [reservation.name for reservation in _slices(found, now, name)]
    return [_until_not_taken(partial(attempt, slice_name)) for slice_name in names]


def delete_slice(config: Config, name: str) -> Reservation:
    (reservation,) = _slices(*_reservations(config), name)
    reservations.delete(scontrol(config), name)
    log.info(f"slice {name} deleted")
    return reservation


def _move(config: Config, moved: Reservation, swaps: Sequence[Swap]) -> None:
    reservations.move(scontrol(config), moved.name, moved.nodes)
    for faulty, spare in swaps:
        if spare:
            log.info(f"slice {moved.name} moved from {faulty.name} to {spare.name}")


def _reservations(config: Config) -> tuple[list[Reservation], float]:
    found = reservations.read(scontrol(config))
    return found, time.time()


def _slices(found: Sequence[Reservation], now: float, name: Optional[str]) -> list[Reservation]:
    """Return the named slice, or else all that have not ended."""
    if name is None:
        active = (
            reservation
            for reservation in found
            if reservation.is_slice and reservation.end_time > now
        )
        return sorted(active, key=lambda reservation: (reservation.start_time, reservation.name))
    named = [reservation for reservation in found if reservation.name == name]
    if not named:
        raise GpuHealthError(f"no slice is named {shorten(name, 100)}; see `gpuhealth slice list`")
    if not named[0].is_slice:
        raise GpuHealthError(f"the reservation {name} is not a slice, so it is left alone")
    return named


def _until_not_taken(attempt: Callable[[], T]) -> T:
    for _ in range(_ATTEMPTS - 1):
        try:
            return attempt()
        except reservations.Taken:
            pass
    return attempt()


def _too_few(count: int, free: Sequence[Block], blocks: Sequence[Block]) -> str:
    faulty = sum(bool(block.faults) for block in blocks)
    unverified = sum(block.state != "healthy" for block in blocks) - faulty
    others = {
        "reserved": len(blocks) - len(free) - faulty - unverified,
        "with a faulty, drained or down node": faulty,
        "with a node that is stale or under test": unverified,
    }
    why = ", ".join(f"{number} {words}" for words, number in others.items() if number)
    return (
        f"{pluralize(count, 'block')} asked for, but {len(free)} of {len(blocks)} healthy and free"
        f"{why and f' ({why})'}; see `gpuhealth blocks`"
    )
