"""Group faults into incidents, and find each one's scope: a GPU, a node, a block or the cluster."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Optional

from slurm_gpuhealth.fleet.groups import grouped
from slurm_gpuhealth.fleet.load import SILENT
from slurm_gpuhealth.fleet.significance import SIGNIFICANCE, binomial_tail
from slurm_gpuhealth.model.clock import DAY, MINUTE
from slurm_gpuhealth.model.codec import stored_as
from slurm_gpuhealth.model.finding import PREFIX
from slurm_gpuhealth.model.report import Fleet, FleetNode, Setup

Scope = Literal["cluster", "block", "node", "gpu"]
Blocks = Mapping[str, Sequence[str]]

CLOSE_SECONDS = 15 * MINUTE  # an idle node is checked every five minutes
_SCOPES: tuple[Scope, ...] = ("cluster", "block", "node", "gpu")
_TRAITS = ("driver", "vbios", "kernel", "bios", "nic_firmware", "model", "product")
_FEWEST_NODES = 3
_MOST = 0.8
_GPU_IN_REASON = re.compile(PREFIX + r"\S+ GPU(\d{1,4})\b")  # a fixed part of a drain reason


class Hit(NamedTuple):
    """One fault on one node."""

    time: float
    node: str
    cause: str
    gpu: Optional[int] = None


@stored_as(affected="hit", others="spared", others_total="spared_total")
class Trait(NamedTuple):
    """A version or a block that an incident's nodes have in common."""

    name: str  # a field of Setup, or "block"
    value: str
    affected: int  # how many of the incident's nodes have it
    others: int  # how many of the other nodes have it
    others_total: int


class Incident(NamedTuple):
    scope: Scope
    hits: tuple[Hit, ...]  # oldest first
    block: Optional[str] = None
    shared: tuple[Trait, ...] = ()

    @property
    def nodes(self) -> set[str]:
        return {hit.node for hit in self.hits}

    @property
    def causes(self) -> list[str]:
        """Return the causes, the most common first."""
        return [cause for cause, _ in Counter(hit.cause for hit in self.hits).most_common()]


def incidents(fleet: Fleet, blocks: Blocks, since: float) -> list[Incident]:
    """Return the incidents since the given time, the widest first, then the newest."""
    all_hits = sorted((hit for node in fleet.nodes for hit in _hits(node)), key=_time)
    recent = [hit for hit in all_hits if hit.time >= since]
    if not recent:
        return []
    traits = _Traits(fleet, blocks)
    found = bursts(recent, all_hits, fleet, blocks)
    for hits in grouped(_outside(recent, found), lambda hit: hit.cause).values():
        found += traits.pattern_in(hits)
    found = [incident._replace(shared=traits.shared_by(incident)) for incident in found]
    for hits in grouped(_outside(recent, found), lambda hit: hit.node).values():
        for run in _runs(hits):
            gpus = {hit.gpu for hit in run}
            if any(hit.cause != SILENT for hit in run):
                found.append(Incident("node" if len(gpus) > 1 or None in gpus else "gpu", run))
    return sorted(
        found, key=lambda incident: (_SCOPES.index(incident.scope), -incident.hits[-1].time)
    )


def bursts(
    hits: Sequence[Hit], all_hits: Sequence[Hit], fleet: Fleet, blocks: Blocks
) -> list[Incident]:
    """Find faults on several nodes that are significantly close in time. Give both oldest first."""
    in_blocks = sorted(_block_bursts(hits, len(fleet.nodes), blocks), key=lambda e: e.hits[0].time)
    found: list[Incident] = []
    latest: dict[str, int] = {}  # the place in found, by the main cause
    for burst in in_blocks:  # the same cause in several blocks at once is one incident
        cause = burst.causes[0]
        before = found[latest[cause]] if cause in latest else None
        if before and burst.hits[0].time - before.hits[-1].time <= CLOSE_SECONDS:
            together = tuple(sorted(before.hits + burst.hits, key=_time))
            found[latest[cause]] = Incident("cluster", together)
        else:
            latest[cause] = len(found)
            found.append(burst)
    counts = Counter(hit.cause for hit in all_hits)
    observed_seconds = max(fleet.time - all_hits[0].time, DAY) if all_hits else DAY
    for cause, same_cause in grouped(_outside(hits, found), lambda hit: hit.cause).items():
        for run in _runs(same_cause):
            nodes = len({hit.node for hit in run})
            share = (run[-1].time - run[0].time + CLOSE_SECONDS) / observed_seconds
            p_value = binomial_tail(nodes - 1, counts[cause] - 1, share)
            if nodes >= _FEWEST_NODES and p_value * len(all_hits) < SIGNIFICANCE:
                found.append(Incident("cluster", run))
    return found


def _block_bursts(hits: Sequence[Hit], fleet_size: int, blocks: Blocks) -> Iterator[Incident]:
    block_of = _block_of(blocks)
    times = [hit.time for hit in hits]
    inside = (hit for hit in hits if hit.node in block_of)
    for block, own in grouped(inside, lambda hit: block_of[hit.node]).items():
        size = len(blocks[block])
        for run in _runs(own):
            nodes = len({hit.node for hit in run})
            if nodes < _FEWEST_NODES and (nodes < 2 or 2 * nodes < size):
                continue
            first = bisect_left(times, run[0].time - CLOSE_SECONDS)
            last = bisect_right(times, run[-1].time + CLOSE_SECONDS)
            elsewhere = min((last - first - len(run)) / max(fleet_size - size, 1), 1)
            if binomial_tail(nodes, size, elsewhere) * len(blocks) < SIGNIFICANCE:
                yield Incident("block", run, block)


class _Traits:
    def __init__(self, fleet: Fleet, blocks: Blocks) -> None:
        self._block_of = _block_of(blocks)
        self._setups = {node.name: node.report.setup for node in fleet.nodes if node.report}
        self._counts: dict[str, Counter[Optional[str]]] = {name: Counter() for name in _TRAITS}
        for setup, count in Counter(self._setups.values()).items():
            for name in _TRAITS:
                self._counts[name][getattr(setup, name)] += count
        self._counts["block"] = Counter(self._block_of.get(node.name) for node in fleet.nodes)
        for counts in self._counts.values():
            del counts[None]

    def shared_by(self, incident: Incident) -> tuple[Trait, ...]:
        """Return the traits that most of the incident's nodes have, and few others."""
        nodes = incident.nodes
        return tuple(
            trait
            for trait, p_value in self._common(nodes)
            if trait.affected >= _MOST * len(nodes)
            and not (incident.block and trait.name == "block")
            if p_value < SIGNIFICANCE or trait.others < (1 - _MOST) * trait.others_total
        )

    def pattern_in(self, hits: Sequence[Hit]) -> list[Incident]:
        """Find one cause on nodes that share a rare trait, however far apart in time."""
        nodes = {hit.node for hit in hits}
        significant = [
            (p_value, trait)
            for trait, p_value in (self._common(nodes) if len(nodes) >= _FEWEST_NODES else ())
            # Each model is expected to have its own faults.
            if trait.affected >= _FEWEST_NODES and trait.name not in ("model", "product")
            if p_value * len(self._counts) < SIGNIFICANCE
        ]
        if not significant:
            return []
        trait = min(significant)[1]
        own = tuple(hit for hit in hits if self._value(hit.node, trait.name) == trait.value)
        return [
            Incident("block", own, trait.value)
            if trait.name == "block"
            else Incident("cluster", own)
        ]

    def _common(self, nodes: set[str]) -> Iterator[tuple[Trait, float]]:
        """Yield each trait's most common value among the nodes, with its p-value."""
        for name, counts in self._counts.items():
            values = Counter(filter(None, (self._value(node, name) for node in nodes)))
            for value, hit in values.most_common(1):
                known, total = sum(values.values()), sum(counts.values())
                p_value = binomial_tail(hit, known, counts[value] / total) * len(counts)
                yield Trait(name, value, hit, counts[value] - hit, total - known), p_value

    def _value(self, node: str, name: str) -> Optional[str]:
        if name == "block":
            return self._block_of.get(node)
        value: Optional[str] = getattr(self._setups.get(node, Setup()), name)
        return value


def _hits(node: FleetNode) -> Iterator[Hit]:
    faults = node.report.faults if node.report else ()
    for fault in faults:
        yield Hit(fault.time, node.name, fault.name, fault.gpu)
    since = node.report.time if node.report and node.status == "stale" else node.since
    if since is None or node.status not in ("fail", "stale"):
        return
    # A rack that loses power reports nothing, and without reports there is only Slurm's state.
    if node.status == "stale":
        yield Hit(since, node.name, node.cause)
    elif not any(fault.time > since - MINUTE for fault in faults):
        named = _GPU_IN_REASON.match(node.reason)
        yield Hit(since, node.name, node.cause, int(named[1]) if named else None)


def _time(hit: Hit) -> float:
    return hit.time


def _block_of(blocks: Blocks) -> dict[str, str]:
    return {node: block for block, nodes in blocks.items() for node in nodes}


def _outside(hits: Iterable[Hit], found: Iterable[Incident]) -> list[Hit]:
    taken = {hit for incident in found for hit in incident.hits}
    return [hit for hit in hits if hit not in taken]


def _runs(hits: Sequence[Hit]) -> Iterator[tuple[Hit, ...]]:
    """Split the hits wherever they are more than CLOSE_SECONDS apart."""
    start = 0
    for end in range(1, len(hits) + 1):
        if end == len(hits) or hits[end].time - hits[end - 1].time > CLOSE_SECONDS:
            yield tuple(hits[start:end])
            start = end
