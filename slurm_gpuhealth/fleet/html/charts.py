"""Lay out the charts of faults over time and by cause. Lengths are percentages of a chart."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from slurm_gpuhealth.model.clock import DAY, MINUTE
from slurm_gpuhealth.model.report import FleetNode

_COLOURS = 5  # the rarer causes share one more
_MAX_CAUSES = 8
_MAX_LABELS = 7
_LONGEST_BY_HOUR = 3 * DAY


class Cause(NamedTuple):
    name: str
    faults: int
    nodes: int
    colour: int
    is_check: bool  # or else the rest of them


class Piece(NamedTuple):
    colour: int
    y: float
    height: float


class Bar(NamedTuple):
    x: float
    label: str  # under the axis; most have none
    title: str
    pieces: list[Piece]


class Charts(NamedTuple):
    total: int
    causes: list[Cause]
    unit: str
    top: int  # of the axis
    bar_width: float
    bars: list[Bar]


class _Fault(NamedTuple):
    node: str
    cause: str
    minute: int


def charts(nodes: Sequence[FleetNode], since: float, now: float) -> Charts:
    # A fault that strikes all of a node's GPUs at once is one fault.
    faults = {
        _Fault(node.name, fault.name, int(fault.time // MINUTE))
        for node in nodes
        for fault in (node.report.faults if node.report else ())
        if since <= fault.time <= now
    }
    causes = _causes(faults)
    by_hour = now - since <= _LONGEST_BY_HOUR
    unit, form = ("hour", "%a %H:00") if by_hour else ("day", "%b %d")
    step = timedelta(hours=1) if by_hour else timedelta(days=1)
    first = datetime.fromtimestamp(since).replace(minute=0, second=0, microsecond=0)
    first = first if by_hour else first.replace(hour=0)

    def slot(moment: float) -> int:
        return (datetime.fromtimestamp(moment) - first) // step

    counts: dict[int, Counter[str]] = defaultdict(Counter)
    for fault in faults:
        counts[slot(fault.minute * MINUTE)][fault.cause] += 1
    slots = max([slot(now), *counts]) + 1
    top = _round_up(
        max((sum(causes_in_slot.values()) for causes_in_slot in counts.values()), default=0)
    )
    colours = {cause.name: cause.colour for cause in causes}
    bars = []
    for index in range(slots):
        name = f"{first + index * step:{form}}"
        labelled = (slots - 1 - index) % math.ceil(slots / _MAX_LABELS) == 0
        commonest = ", ".join(f"{n} {cause}" for cause, n in counts[index].most_common(_COLOURS))
        title = f"{name}: {sum(counts[index].values())} in all; {commonest}"
        pieces = _stack(counts[index], colours, top)
        bars.append(Bar(100 * (index + 0.5) / slots, name if labelled else "", title, pieces))
    return Charts(len(faults), causes, unit, top, 75 / slots, bars)


def _causes(faults: set[_Fault]) -> list[Cause]:
    nodes = defaultdict(list)
    for fault in faults:
        nodes[fault.cause].append(fault.node)
    ranked = sorted(nodes.items(), key=lambda item: (-len(item[1]), item[0]))
    if len(ranked) > _MAX_CAUSES:
        rest = ranked[_MAX_CAUSES - 1 :]
        others = [node for _, affected in rest for node in affected]
        ranked[_MAX_CAUSES - 1 :] = [(f"{len(rest)} others", others)]
    return [
        Cause(name, len(affected), len(set(affected)), min(rank, _COLOURS), name in nodes)
        for rank, (name, affected) in enumerate(ranked)
    ]


def _stack(counts: Counter[str], colours: dict[str, int], top: int) -> list[Piece]:
    heights: dict[int, float] = defaultdict(float)
    for cause, count in counts.items():
        heights[colours.get(cause, _COLOURS)] += 100 * count / top
    pieces, y = [], 100.0
    for colour, height in sorted(heights.items()):
        y -= height
        pieces.append(Piece(colour, y, height))
    return pieces


def _round_up(count: int) -> int:
    """Round up to a round number whose half is whole."""
    step: int = 2 * 10 ** max(len(str(count // 2)) - 1, 0)
    step = step // 2 if step > 2 else step
    return max(math.ceil(count / step), 1) * step
