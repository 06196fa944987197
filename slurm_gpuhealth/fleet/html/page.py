"""Build the fleet's HTML page, for `gpuhealth report`."""

import base64
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib.resources import files
from typing import Any, NamedTuple, Optional, TypeVar
from urllib.parse import quote

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup, escape

from slurm_gpuhealth import __version__
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.export import report_past
from slurm_gpuhealth.fleet import stats_text
from slurm_gpuhealth.fleet.blocks import block_health
from slurm_gpuhealth.fleet.html.charts import charts
from slurm_gpuhealth.fleet.html.details import lemon_nodes, out_since, pack
from slurm_gpuhealth.fleet.incidents import incidents
from slurm_gpuhealth.fleet.lemons import find_lemons
from slurm_gpuhealth.fleet.load import SILENT, blocks_of, load_fleet
from slurm_gpuhealth.fleet.run_length import run_length, usual_sizes
from slurm_gpuhealth.fleet.stats import Stats, fleet_stats
from slurm_gpuhealth.fleet.status import grouped
from slurm_gpuhealth.model.clock import DAY, HOUR
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.report import Fleet, FleetNode
from slurm_gpuhealth.model.text import pluralize, printable, shorten
from slurm_gpuhealth.slurm.hostlist import fold
from slurm_gpuhealth.slurm.topology import Blocks
from slurm_gpuhealth.state.reports import node_of
from slurm_gpuhealth.util.files import write_atomically
from slurm_gpuhealth.util.textfile import check_output

MAX_BYTES = 9_500_000

_MAX_TEXT = 240
_MAX_ROWS = 300  # of a table
_MAX_NAMES = 20_000  # of nodes, in all of a table's rows
_DETAILS_PLACE = b"<!--details-->"  # no text of anybody's can spell it, as < is escaped

T = TypeVar("T")


class _Area(NamedTuple):
    """A part of the map."""

    name: str
    state: str  # empty for the nodes that are in no block
    nodes: list[FleetNode]  # those on the page
    size: int = 0  # of the whole block
    out: int = 0  # of those


class _Table(NamedTuple):
    rows: Sequence[tuple[Any, list[FleetNode]]]
    left_out: int


def make_page(
    config: Config, output: Optional[str], since: float, nodes: Optional[Sequence[str]], live: bool
) -> tuple[Fleet, bytes]:
    """Write the page of the given nodes. Return their part of the fleet, and the page."""
    if since >= time.time():
        raise GpuHealthError("--since is in the future")
    if output is not None:
        check_output(output)
    # Blocks, incidents and lemons depend on the other nodes too.
    fleet = load_fleet(config, nodes if live else None, live)
    part, stats = _part_of(fleet, nodes), None
    since = max(since, report_past.window_start(fleet.time))
    if any(node.report for node in part.nodes):
        stats = fleet_stats(config, nodes, since, fleet=part)
        part = part._replace(skipped=stats.skipped, notes=stats.notes)  # those of histories too
    page = render(fleet, blocks_of(config, fleet), since, nodes, stats)
    try:
        if output is not None:
            write_atomically(output, page)
    except OSError as error:
        raise GpuHealthError(f"{output}: {error.strerror}") from None
    return part, page


def render(
    whole: Fleet,
    blocks: Blocks,
    since: float,
    chosen: Optional[Sequence[str]] = None,
    stats: Optional[Stats] = None,
) -> bytes:
    """Render the page of the chosen nodes, or of all.

    The map, the tables and the charts are plain HTML, for viewers that run no script.
    """
    fleet = _part_of(whole, chosen)
    areas = _areas(fleet, whole, blocks, chosen is not None)
    in_order = [node for area in areas for node in area.nodes]
    places = {node.name: place for place, node in enumerate(in_order)}
    known = {node.name: node for node in (*whole.nodes, *fleet.nodes)}

    def table(items: Iterable[T], names_of: Callable[[T], Collection[str]]) -> _Table:
        rows: list[tuple[T, list[FleetNode]]] = []
        left_out, room = 0, _MAX_NAMES
        for item in items:
            if places.keys().isdisjoint(names := names_of(item)):
                continue
            if room > 0 and len(rows) < _MAX_ROWS:
                rows.append((item, [known[name] for name in sorted(names)]))
                room -= len(names)
            else:
                left_out += 1
        return _Table(rows, left_out)

    groups = (group for group in grouped(fleet.nodes) if group.status != "ok")
    wide = (each for each in incidents(whole, blocks, since) if each.scope in ("cluster", "block"))
    lemons = find_lemons(whole, blocks)
    style, script = _file("page.css"), _file("panel.js") + _file("search.js") + _file("page.js")
    page = (
        _environment()
        .from_string(_file("page.html.j2"))
        .render(
            fleet=fleet,
            partial=chosen is not None,
            others=len(known) - len(places),
            period=_period(fleet.time - since),
            counts=Counter(node.status for node in fleet.nodes),
            areas=areas,
            places=places,
            block_states=Counter(area.state for area in areas if area.state),
            groups=table(groups, lambda group: [node.name for node in group.nodes]),
            incidents=table(wide, lambda incident: incident.nodes),
            sources=stats or fleet,
            stats=stats,
            charts=charts(fleet.nodes, since, fleet.time),
            lemons=table(lemons, lemon_nodes),
            style=Markup(style),
            script=Markup(script),
            digests=(_digest(style), _digest(script)),
            version=__version__,
        )
        .encode()
    )
    packed = pack(in_order, lemons, since, fleet.time, MAX_BYTES - len(page))
    return page.replace(_DETAILS_PLACE, packed.encode(), 1)


def _part_of(fleet: Fleet, chosen: Optional[Sequence[str]]) -> Fleet:
    if chosen is None:
        return fleet
    wanted, known = set(chosen), {node.name: node for node in fleet.nodes}
    nodes = (
        known.get(name) or FleetNode(name, "stale", "no report or Slurm state", cause=SILENT)
        for name in sorted(wanted)
    )
    skipped = (skipped for skipped in fleet.skipped if node_of(skipped.source) in wanted)
    return fleet._replace(nodes=tuple(nodes), skipped=tuple(skipped))


def _areas(fleet: Fleet, whole: Fleet, blocks: Blocks, partial: bool) -> list[_Area]:
    left = {node.name: node for node in fleet.nodes}
    out = {node.name: node.out for node in whole.nodes}
    areas = []
    for block in block_health(blocks, whole):
        if members := [left.pop(name) for name in block.nodes if name in left]:
            state: str = block.state
            # With --live, the others were not asked: they are neither healthy nor silent.
            if (
                partial
                and state != "healthy"
                and out.keys().isdisjoint({**block.faults, **block.unverified})
            ):
                state = "unknown"
            drained = sum(out.get(name, False) for name in block.nodes)
            areas.append(_Area(block.name, state, members, len(block.nodes), drained))
    if left:
        name = "In no block" if areas else "Chosen nodes" if partial else "All nodes"
        areas.append(_Area(name, "", list(left.values())))
    return areas


def _environment() -> Environment:
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_sanitized,
    )
    environment.filters.update(
        pluralize=pluralize,
        node_set=lambda nodes: escape(fold(node.name for node in nodes)),  # never shortened
        full=lambda text: escape(printable(text)),
        out_since=out_since,
        quoted=lambda name: Markup(quote(printable(name), safe="")),
        time=lambda moment, form="%b %d, %H:%M": time.strftime(form, time.localtime(moment)),
        whole=lambda number: f"{number:,.0f}",
        percent=lambda number: f"{number:.2f}%",
    )
    environment.globals.update(words=stats_text, run_length=run_length, usual_sizes=usual_sizes)
    return environment


def _sanitized(value: Any) -> Any:
    """Limit a text's length, and escape invisible and direction-changing characters."""
    return shorten(printable(value[: _MAX_TEXT + 1]), _MAX_TEXT) if type(value) is str else value


def _period(seconds: float) -> str:
    size, unit = (DAY, "day") if seconds >= 2 * DAY else (HOUR, "hour")
    return pluralize(max(round(seconds / size), 1), unit)


def _file(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
