"""A node's history, in SQLite. Each use first imports what the hooks have spooled."""

import json
import os
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Optional, TypeVar

from slurm_gpuhealth.model.clock import DAY, HOUR, MINUTE
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.event import CounterDelta, Event, UtilizationSample
from slurm_gpuhealth.model.report import TemperaturePoint
from slurm_gpuhealth.state import documents, spool
from slurm_gpuhealth.state.files import HISTORY, SPOOL, State
from slurm_gpuhealth.util.files import open_own

# A release only ever appends to this.
MIGRATIONS = (
    (
        """CREATE TABLE events (
            id INTEGER PRIMARY KEY, time REAL NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL,
            message TEXT NOT NULL, job INTEGER, uid INTEGER, gpu INTEGER, gpu_uuid TEXT,
            slot TEXT, repeats INTEGER NOT NULL, detail TEXT NOT NULL, last_time REAL NOT NULL)""",
        "CREATE INDEX events_by_kind ON events (kind, time)",
        "CREATE INDEX events_by_job ON events (job) WHERE job IS NOT NULL",
        """CREATE TABLE growth (
            id INTEGER PRIMARY KEY, subject TEXT NOT NULL, counter TEXT NOT NULL,
            amount REAL NOT NULL, since REAL NOT NULL, time REAL NOT NULL)""",
        "CREATE INDEX growth_by_time ON growth (time)",
        """CREATE TABLE loads (
            id INTEGER PRIMARY KEY, subject TEXT NOT NULL, time REAL NOT NULL, utilisation INTEGER,
            used_mib INTEGER, gpu_c INTEGER, power_w REAL, clock_mhz INTEGER)""",
        "CREATE INDEX loads_by_time ON loads (time)",
        # Spool files that are in the tables, and may not have been removed yet.
        "CREATE TABLE taken (name TEXT PRIMARY KEY)",
    ),
)
VERSION = len(MIGRATIONS)


T = TypeVar("T")

MAX_BYTES = 150 << 20
_WAIT_SECONDS = 2
_STORM_SECONDS = 10 * MINUTE  # a kernel event that recurs within this is the same row
_SAMPLE_SECONDS = 8 * DAY
_EVENT_COLUMNS = ", ".join(Event._fields)


_UNDER_LOAD = 80  # per cent
_FEWEST_LOADED_SAMPLES = 3


class HistoryCursor(NamedTuple):
    """The last row read. Its time tells it from the same row of a history that began anew."""

    row: int = 0
    time: float = 0


class HistoryDelta(NamedTuple):
    events: list[Event]
    cursor: HistoryCursor
    loaded_celsius: dict[str, int]  # by the GPU's key
    temperatures: list[TemperaturePoint]


class HistoryError(GpuHealthError):
    pass


class History:
    def __init__(self, state: State, keep_days: float) -> None:
        self._state = state
        self._path = state.path(HISTORY)
        self._keep_seconds = keep_days * DAY

    def import_spool(self) -> None:
        self._use(lambda database: None)

    def events(
        self,
        kinds: Sequence[str] = (),
        since: Optional[float] = None,
        until: Optional[float] = None,
        job: Optional[int] = None,
        limit: int = -1,
    ) -> list[Event]:
        """Return the newest `limit` events that match, oldest first."""
        terms = {"time >= ?": since, "time <= ?": until, "job = ?": job}
        tests = [term for term, value in terms.items() if value is not None]
        values: list[Any] = [value for value in terms.values() if value is not None]
        if kinds:
            tests.append(f"kind IN ({', '.join('?' * len(kinds))})")
        rows = self._select(
            f"SELECT {_EVENT_COLUMNS} FROM events WHERE {' AND '.join(tests) or 1}"
            " ORDER BY time DESC, id DESC LIMIT ?",
            (*values, *kinds, limit),
        )
        return list(map(_event, reversed(rows)))

    def growth(self, since: float) -> list[CounterDelta]:
        query = f"SELECT {', '.join(CounterDelta._fields)} FROM growth WHERE time > ? ORDER BY id"
        return list(map(CounterDelta._make, self._select(query, (since,))))

    def loads(self, since: float) -> list[UtilizationSample]:
        query = (
            f"SELECT {', '.join(UtilizationSample._fields)} FROM loads WHERE time > ? ORDER BY id"
        )
        return list(map(UtilizationSample._make, self._select(query, (since,))))

    def since(
        self, after: HistoryCursor, events_since: float, samples_since: float
    ) -> Optional[HistoryDelta]:
        """Return what is new since the cursor, or None if there is no history. Raises HistoryError.

        A long history costs no more than a short one.
        """

        def read(database: sqlite3.Connection) -> HistoryDelta:
            database.execute("BEGIN")  # one state of the file for all that follows
            same = database.execute("SELECT 1 FROM events WHERE id = ? AND time = ?", after)
            rows = database.execute(
                f"SELECT {_EVENT_COLUMNS} FROM events WHERE id > ? AND +time >= ? ORDER BY id",
                (after.row if same.fetchone() else 0, events_since),
            )
            events = list(map(_event, rows))
            last = database.execute("SELECT id, time FROM events ORDER BY id DESC LIMIT 1")
            loaded = database.execute(
                "SELECT subject, round(avg(gpu_c)) FROM loads WHERE time > ? AND utilisation >= ?"
                " AND gpu_c > 0 GROUP BY +subject HAVING count(*) >= ?",
                (samples_since, _UNDER_LOAD, _FEWEST_LOADED_SAMPLES),
            )
            hottest = database.execute(
                f"SELECT CAST(time / {HOUR} AS INTEGER) * {HOUR} AS hour, max(gpu_c) FROM loads"
                " WHERE time > ? AND gpu_c > 0 GROUP BY hour ORDER BY hour LIMIT 48",
                (samples_since,),
            )
            return HistoryDelta(
                events,
                HistoryCursor(*last.fetchone() or ()),
                {subject: int(mean) for subject, mean in loaded},
                list(map(TemperaturePoint._make, hottest)),
            )

        return self._use(read)

    def after(self, cursor: HistoryCursor, limit: int) -> tuple[list[Event], HistoryCursor]:
        """Return the first `limit` events that were stored after the cursor, and its new place."""
        same = self._select("SELECT 1 FROM events WHERE id = ? AND time = ?", cursor)
        rows = self._select(
            f"SELECT id, {_EVENT_COLUMNS} FROM events WHERE id > ? ORDER BY id LIMIT ?",
            (cursor.row if same else 0, limit),
        )
        return [_event(row[1:]) for row in rows], HistoryCursor(*rows[-1][:2]) if rows else cursor

    def _select(self, query: str, values: Sequence[Any]) -> list[Any]:
        return self._use(lambda database: database.execute(query, values).fetchall()) or []

    def _use(self, work: Callable[[sqlite3.Connection], T]) -> Optional[T]:
        if os.path.isdir(self._state.directory) and not os.access(self._state.directory, os.W_OK):
            if os.path.exists(self._path) and os.access(self._path, os.R_OK):
                return self._read_only(work)
            raise HistoryError(f"{self._path}: only root may read a node's history")
        if not os.path.exists(self._path) and not spool.names(self._state):
            return None
        try:
            with self._state.lock("history", _WAIT_SECONDS) as held:
                if not held:
                    return self._read_only(work)
                try:
                    return self._write_then(work)
                except sqlite3.DatabaseError as error:
                    # Its subclasses mean a lock or a full disk, not damage.
                    if type(error) is not sqlite3.DatabaseError:
                        raise
                    self._set_aside(error)
                    return self._write_then(work)
        except (sqlite3.Error, OSError) as error:
            raise HistoryError(f"{self._path}: {error}") from None

    def _read_only(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            os.close(open_own(self._path, os.O_RDONLY))
            database = sqlite3.connect(self._path, timeout=_WAIT_SECONDS)
            try:
                return work(database)
            finally:
                database.close()
        except (sqlite3.Error, OSError) as error:
            raise HistoryError(f"{self._path}: {error}") from None

    def _write_then(self, work: Callable[[sqlite3.Connection], T]) -> T:
        # 0600: it holds lines of users' output.
        os.close(open_own(self._path, os.O_RDWR | os.O_CREAT))
        database = sqlite3.connect(self._path, timeout=_WAIT_SECONDS, isolation_level=None)
        try:
            self._migrate(database)
            try:
                self._import_spool(database)
            except sqlite3.OperationalError as error:
                if "full" not in str(error):
                    raise
                database.rollback()  # the spool keeps it, and what is stored can still be read
            return work(database)
        finally:
            database.close()

    def _set_aside(self, why: object) -> None:
        aside = documents.set_aside(self._path, why)
        if aside and os.path.exists(f"{self._path}-journal"):
            os.rename(f"{self._path}-journal", f"{aside}-journal")

    def _migrate(self, database: sqlite3.Connection) -> None:
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise HistoryError(
                f"{self._path}: written by a newer slurm-gpuhealth; upgrade this one"
            )
        for number, statements in enumerate(MIGRATIONS[version:], version + 1):
            database.execute("BEGIN IMMEDIATE")
            for statement in statements:
                database.execute(statement)
            database.execute(f"PRAGMA user_version = {number}")
            database.commit()

    def _import_spool(self, database: sqlite3.Connection) -> None:
        names = spool.names(self._state)
        if not names:
            return
        database.execute("BEGIN IMMEDIATE")
        taken = {name for (name,) in database.execute("SELECT name FROM taken")}
        for name in names:
            batch = documents.load(self._state.path(SPOOL, name), spool.Batch)
            if batch and name not in taken:
                _insert(database, batch)
        database.execute("DELETE FROM taken")
        database.executemany("INSERT INTO taken VALUES (?)", [(name,) for name in names])
        self._prune(database)
        database.commit()
        for name in names:
            documents.remove(self._state.path(SPOOL, name))

    def _prune(self, database: sqlite3.Connection) -> None:
        """Delete old rows.

        Age counts from the 100th newest row, so one wrong clock erases nothing.
        """
        spans = {"events": self._keep_seconds, "growth": _SAMPLE_SECONDS, "loads": _SAMPLE_SECONDS}
        for table, seconds in spans.items():
            database.execute(
                f"DELETE FROM {table} WHERE id IN (SELECT id FROM {table} ORDER BY id LIMIT 5000)"
                f" AND time < (SELECT min(time) FROM"
                f" (SELECT time FROM {table} ORDER BY id DESC LIMIT 100)) - ?",
                (seconds,),
            )
        # Faults are few, and repeat offenders are counted from them, so they go last.
        while _bytes_used(database) > MAX_BYTES:
            removed = sum(
                database.execute(
                    f"DELETE FROM {table} WHERE id IN"
                    f" (SELECT id FROM {table} WHERE {test} ORDER BY id LIMIT 2000)"
                ).rowcount
                for table, test in (("events", "kind != 'fault'"), ("growth", 1), ("loads", 1))
            )
            if not removed:
                return


def _event(row: Sequence[Any]) -> Event:
    return Event._make((*row[:-1], json.loads(row[-1])))


def _bytes_used(database: sqlite3.Connection) -> int:
    pages, free, size = (
        int(database.execute(f"PRAGMA {name}").fetchone()[0])
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size


def _insert(database: sqlite3.Connection, batch: spool.Batch) -> None:
    for event in batch.events:
        if event.kind != "kernel" or not _fold_into_storm(database, event):
            row = (*map(_storable, event[:-1]), json.dumps(event.detail), event.time)
            placeholders = ", ".join("?" * len(row))
            database.execute(
                f"INSERT INTO events ({_EVENT_COLUMNS}, last_time) VALUES ({placeholders})", row
            )
    for table, kind, rows in (
        ("growth", CounterDelta, batch.growth),
        ("loads", UtilizationSample, batch.loads),
    ):
        columns, placeholders = ", ".join(kind._fields), ", ".join("?" * len(kind._fields))
        values = [tuple(map(_storable, row)) for row in rows]
        database.executemany(f"INSERT INTO {table} ({columns}) VALUES ({placeholders})", values)


def _storable(value: Any) -> Any:
    """Convert what SQLite refuses: lone surrogates and unsigned 64-bit numbers."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return float(value) if isinstance(value, int) and abs(value) >= 1 << 63 else value


def _fold_into_storm(database: sqlite3.Connection, event: Event) -> bool:
    return bool(
        database.execute(
            "UPDATE events SET repeats = repeats + :repeats, last_time = max(last_time, :time)"
            " WHERE id = (SELECT max(id) FROM events WHERE kind = 'kernel' AND time > :time - :week"
            " AND name = :name AND message = :message AND slot IS :slot AND job IS :job"
            " AND abs(:time - last_time) < :storm)",
            {**event._asdict(), "detail": "", "week": 7 * DAY, "storm": _STORM_SECONDS},
        ).rowcount
    )
