"""Read and write the fleet directory, which has one report NODE.json for each node.

Tables are stored by column. That keeps a file small, and lets ten thousand of them be checked
about as fast as they are parsed.
"""

import functools
import json
import os
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Optional, Union

from slurm_gpuhealth.model.clock import MINUTE
from slurm_gpuhealth.model.codec import ShapeError, decode
from slurm_gpuhealth.model.report import TABLES, Report, Setup, Skipped
from slurm_gpuhealth.state import fleet_files
from slurm_gpuhealth.util.files import write_atomically

FORMAT = "gpuhealth-report"
VERSION = 1
MAX_BYTES = 1 << 20

_SUFFIX = ".json"
_FEW = 100  # reports, which are opened without listing the directory
_CLOCK_SLACK = 2 * MINUTE  # between a node and the file server
_LARGEST = 10**11  # as a time, still a printable date
_PLAIN_FIELDS = frozenset(Report._fields) - {"status", "setup", "advice", *TABLES}
_SAMPLES = (None, False, 0, 0.0, "")  # one of each scalar type in JSON


def encode_report(report: Report) -> bytes:
    """Return the report as one line of JSON, without the fields that have their default."""
    document: dict[str, Any] = {"format": FORMAT, "version": VERSION}
    for name, value in report._asdict().items():
        if name == "status" or value != report._field_defaults.get(name, ...):
            document[name] = _columns(value) if name in TABLES else value
    document["setup"] = report.setup._asdict()
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def decode_report(data: bytes, tables: Collection[str] = TABLES) -> Report:
    """Parse a report, with only the given tables. Raise ValueError with a readable cause."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"larger than the limit of {MAX_BYTES >> 20} MB")
    document = fleet_files.parse(data, FORMAT, VERSION, "report")
    values = {}
    for name, value in document.items():
        if name in _PLAIN_FIELDS:
            _check(name, (value,), _types(Report)[name])
            values[name] = value
        elif name in tables:
            values[name] = _rows(name, value)
    if "node" not in values or "time" not in values:
        raise ShapeError("its node or time is missing")
    values["status"] = _field("status", document.get("status"))
    if "jobs" in tables:
        values["advice"] = _field("advice", document.get("advice", {}))
    try:
        setup = document.get("setup", {})
        return Report(setup=_setup(*map(setup.get, Setup._fields, Setup())), **values)
    except (TypeError, AttributeError):
        raise ShapeError("setup: expected a table of plain values") from None


def write(directory: str, node: str, data: bytes) -> None:
    write_atomically(os.path.join(fleet_files.make_folder(directory), node + _SUFFIX), data)


def read_all(
    directory: str, nodes: Optional[Collection[str]] = None, tables: Collection[str] = TABLES
) -> Iterator[Union[Report, Skipped]]:
    """Yield each report, or why it was skipped. Raise OSError if the listing fails."""
    folder = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        few = nodes is not None and len(nodes) <= _FEW
        for name in [f"{node}{_SUFFIX}" for node in nodes or ()] if few else os.listdir(folder):
            node = name.removesuffix(_SUFFIX)
            if name.startswith(".") or (nodes is not None and node not in nodes):
                continue  # a hidden file is one that is being written, or a folder of ours
            if name.endswith(".jsonl"):
                continue  # the burn-in figures of `accept`
            try:
                if node == name:
                    raise ValueError(f"a report's name ends in {_SUFFIX}")
                data, facts = fleet_files.read(name, MAX_BYTES, folder)
                report = decode_report(data, tables)
                if report.node != node:
                    raise ValueError(f"it is the report of another node, {report.node[:60]}")
                # A node whose clock ran ahead must not seem fresh once that time has come.
                if facts.st_mtime + _CLOCK_SLACK < report.time <= time.time():
                    report = report._replace(time=facts.st_mtime)
                yield report
            except FileNotFoundError:
                continue
            except (ValueError, OSError) as error:
                yield Skipped(os.path.join(directory, name), fleet_files.error_text(error))
    finally:
        os.close(folder)


def node_of(path: str) -> str:
    return os.path.basename(path).removesuffix(_SUFFIX)


def _columns(rows: Sequence[Any]) -> dict[str, Sequence[Any]]:
    defaults = rows[0]._field_defaults
    return {
        name: column
        for name, column in zip(rows[0]._fields, zip(*rows))
        if name not in defaults or column.count(defaults[name]) < len(column)
    }


def _rows(table: str, columns: Any) -> tuple[Any, ...]:
    kind = Report.__annotations__[table].__args__[0]
    first = columns.get(kind._fields[0]) if isinstance(columns, dict) else None
    if not isinstance(first, list):
        raise ShapeError(f"{table}: expected a table of columns")
    ordered = []
    for name, types in _types(kind).items():
        column = columns.get(name)
        if column is None and name in kind._field_defaults:
            column = [kind._field_defaults[name]] * len(first)
        elif isinstance(column, list) and len(column) == len(first):
            _check(f"{table}.{name}", column, types)
        else:
            raise ShapeError(f"{table}.{name}: expected a list of {len(first)}")
        ordered.append(column)
    return tuple(map(kind._make, zip(*ordered)))


def _check(name: str, values: Sequence[Any], types: frozenset[type]) -> None:
    if not types.issuperset(map(type, values)):
        raise ShapeError(f"{name}: a value of the wrong type")
    if int in types:
        for value in values:
            if value and not 0 < value < _LARGEST:
                raise ShapeError(f"{name}: a number is out of range")


@functools.cache
def _types(kind: Any) -> dict[str, frozenset[type]]:
    """Return the scalar types that the codec accepts for each field.

    Checking a whole column against this set is much faster than decoding each value.
    """
    return {
        name: frozenset(type(sample) for sample in _SAMPLES if _decodes(hint, sample))
        for name, hint in kind.__annotations__.items()
    }


def _decodes(hint: Any, value: object) -> bool:
    try:
        decode(hint, value)
    except ShapeError:
        return False
    return True


@functools.lru_cache(maxsize=1024, typed=True)
def _setup(*values: Any) -> Setup:
    """Check and build a Setup. A fleet has few different ones, so they are cached."""
    for (name, types), value in zip(_types(Setup).items(), values):
        _check(f"setup.{name}", (value,), types)
    return Setup._make(values)


def _field(name: str, data: Any) -> Any:
    try:
        return decode(Report.__annotations__[name], data)
    except ShapeError as error:
        error.path.insert(0, name)
        raise
