"""Load the fleet's state: the nodes' reports, joined with one query to Slurm."""

import gc
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Optional, TypeVar, Union

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.clock import DAY, HOUR, MINUTE, within
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import DIAGNOSING, PREFIX, check_of, step_of, words_for
from slurm_gpuhealth.model.report import (
    TABLES,
    Fleet,
    FleetNode,
    Report,
    Skipped,
    Status,
)
from slurm_gpuhealth.model.slurm import NodeState, SlurmError, SlurmUnreachable
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.slurm import hostlist
from slurm_gpuhealth.slurm.topology import Blocks, read_blocks
from slurm_gpuhealth.state import reports

OTHER_DRAIN = "other-drain"
SILENT = "silent"


Found = Union[Report, Skipped]
T = TypeVar("T")


def load_fleet(
    config: Config,
    nodes: Optional[Iterable[str]] = None,
    live: bool = False,
    tables: Collection[str] = TABLES,
    with_slurm: bool = True,
) -> Fleet:
    """Load the given nodes (names or a node set), or all. Read only the given tables.

    A source that is unavailable gives a note, not an error.
    """
    if isinstance(nodes, str):
        nodes = hostlist.expand(nodes)
    wanted = None if nodes is None else set(nodes)
    tables = {*tables, "findings"}  # a node's status depends on them
    notes: list[str] = []
    with _without_garbage_collection():
        states, slurm_error = _ask_slurm(config, wanted) if with_slurm else (None, None)
        if slurm_error is not None:
            notes.append(f"cannot query Slurm, continuing without it ({slurm_error})")
        if live:
            found = _gather(config, wanted, states, tables)
        elif config.paths.fleet:
            directory = config.paths.fleet
            found = list(read_in_time(config, reports.read_all(directory, wanted, tables), notes))
        else:
            found = []
            notes.append(
                "paths.fleet is not set, so only Slurm's state is shown; --live asks the nodes"
            )
        uses_reports = live or bool(config.paths.fleet)
        now, limit = time.time(), config.fleet.stale_minutes * MINUTE
        by_node = {report.node: report for report in found if isinstance(report, Report)}
        skipped = sorted(result for result in found if isinstance(result, Skipped))
        errors = {reports.node_of(result.source): result.why for result in skipped}

        def stale_reason(name: str) -> str:
            report = by_node.get(name)
            if report:
                return "" if within(report.time, now, limit) else _age(now - report.time)
            if name in errors:
                return f"no usable report: {errors[name]}"
            if uses_reports:
                return "no report"
            return "" if name in (states or ()) else "no node state from Slurm"

        known = states or {}
        names = sorted(known.keys() | by_node.keys() if wanted is None else wanted)
        members = (
            join_node(result, by_node.get(result), known.get(result), stale_reason(result))
            for result in names
        )
        return Fleet(
            tuple(members),
            now,
            tuple(skipped),
            tuple(notes),
            states is not None,
            uses_reports,
            slurm_error,
        )


def load_reports(
    config: Config, nodes: Optional[Iterable[str]], live: bool, tables: Collection[str]
) -> Fleet:
    """Load the fleet, and fail if no node has a report: that would read as no faults."""
    if not live and not config.paths.fleet:
        raise GpuHealthError("this needs the nodes' reports: set paths.fleet, or give --live")
    fleet = load_fleet(config, nodes, live, tables)
    if not any(node.report for node in fleet.nodes):
        errors = [f"{skipped.source}: {skipped.why}" for skipped in fleet.skipped[:1]]
        where = "the nodes" if live else config.paths.fleet
        whose = "" if nodes is None else f" of {hostlist.fold(node.name for node in fleet.nodes)}"
        why = "".join(f"; {line}" for line in errors or fleet.notes[-1:])
        if not (why or whose or live):
            why = " yet; each node writes one at its periodic check"
        raise GpuHealthError(f"{where}: no report{whose}{why}")
    return fleet


def join_node(
    name: str, report: Optional[Report], slurm: Optional[NodeState], stale_reason: str = ""
) -> FleetNode:
    """Combine a node's report and its Slurm state into one status.

    stale_reason says why the report cannot be trusted. It is empty if the report is fresh, or if
    none is expected.
    """
    fresh = None if stale_reason else report
    slurm_reason = slurm.reason if slurm else ""
    if slurm:
        out = slurm.drained or slurm.down
        since = (report and report.out_since) or slurm.reason_time if out else None
    else:
        since = report.out_since if report else None
        out = since is not None

    def node(status: Status, cause: str, reason: str, step: str = "") -> FleetNode:
        return FleetNode(name, status, reason, step, cause, out, since, report, slurm)

    check = check_of(slurm_reason)
    if check is not None and check != DIAGNOSING:
        return node("fail", check, slurm_reason, step_of(slurm_reason))
    if fresh and slurm_reason and out and check is None and (today := _today(fresh)):
        severity, cause, words = today
        cause = cause if severity == "fail" else OTHER_DRAIN
        return node(severity, cause, f"{slurm_reason}; also {words}")
    if fresh and fresh.status == "fail" and not (slurm_reason and out and check is None):
        return node("fail", fresh.cause, fresh.reason, fresh.step)
    if (
        slurm
        and not stale_reason
        and ("NOT_RESPONDING" in slurm.state or slurm_reason == "Not responding")
    ):
        stale_reason = "it does not answer Slurm"
    if stale_reason:
        since = since if out or not report else report.time
        last = f"last report: {report.reason}" if report and report.reason else ""
        more = f"Slurm says: {slurm_reason}" if slurm_reason else last
        return node("stale", SILENT, f"{stale_reason}; {more}" if more else stale_reason)
    if slurm and out:
        return node(
            "warn", check or OTHER_DRAIN, slurm_reason or slurm.state, step_of(slurm_reason)
        )
    if fresh:
        return node(fresh.status, fresh.cause, fresh.reason, fresh.step)
    return node("ok", "", "")


def read_in_time(
    config: Config, results: Iterator[T], notes: list[str], ahead: int = 250
) -> Iterator[T]:
    """Yield what is read from the fleet directory, until an error or a silence, which is noted.

    A thread reads, and is abandoned if the file system stops answering. It keeps no more than
    `ahead` results in memory.
    """
    directory, seconds = config.paths.fleet, config.limits.file_seconds
    ready: deque[T] = deque()

    def read() -> None:
        try:
            ready.extend(islice(results, ahead))
        except OSError as error:
            notes.append(f"{directory}: {error.strerror}")

    while True:
        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        while reader.is_alive():
            before = len(ready)
            reader.join(seconds)
            if reader.is_alive() and len(ready) == before:
                notes.append(f"{directory}: no answer in {seconds:g} s")
                yield from list(ready)
                return
        yield from ready
        if len(ready) < ahead:
            return
        ready.clear()


def blocks_of(config: Config, fleet: Fleet) -> Blocks:
    """Return the fleet's blocks, without waiting again for a Slurm that just failed."""
    return read_blocks(config) if fleet.has_slurm or config.fleet.blocks else {}


def _ask_slurm(
    config: Config, wanted: Optional[set[str]]
) -> tuple[Optional[dict[str, NodeState]], Optional[str]]:
    """Return the nodes' states by name, or else the error."""
    try:
        slurm = Context(config).slurm
        if wanted and len(wanted) == 1:
            try:
                return {name: slurm.node(name) for name in wanted}, None
            except SlurmUnreachable:
                raise
            except SlurmError:
                pass  # the list tells whether there is such a node
        return {node.name: node for node in slurm.nodes()}, None
    except SlurmError as error:
        return None, str(error)


def _gather(
    config: Config,
    wanted: Optional[set[str]],
    states: Optional[dict[str, NodeState]],
    tables: Collection[str],
) -> list[Found]:
    if wanted is None and states is None:
        raise GpuHealthError("Slurm does not list its nodes, so --live needs -w NODESET")
    from slurm_gpuhealth.fleet.live import gather_reports  # slow to import, and only for --live

    return gather_reports(config, (states or ()) if wanted is None else wanted, tables)


def _today(report: Report) -> Optional[tuple[Status, str, str]]:
    """Return the status, the check and words for what the node's last check found."""
    if report.is_of_first_release:
        words = report.reason.removeprefix(PREFIX)
        return None if report.status == "ok" else (report.status, report.cause, words)
    standing = report.standing
    gravest = [row for row in standing if row.severity == standing[0].severity]
    if not gravest:
        return None
    return "fail" if gravest[0].severity == "fail" else "warn", gravest[0].check, words_for(gravest)


def _age(seconds: float) -> str:
    if seconds < 0:
        return "its report is dated in the future; check the clocks"
    size, unit = next(
        pair
        for pair in ((DAY, "days"), (HOUR, "hours"), (MINUTE, "min"), (1, "s"))
        if seconds >= 2 * pair[0] or pair[0] == 1
    )
    return f"no report for {seconds // size:.0f} {unit}"


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the collector: reports hold no cycles, and scanning them is not linear."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
