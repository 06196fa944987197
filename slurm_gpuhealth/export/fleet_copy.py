"""Keep a copy of this node's state and history in the fleet directory, and get them back.

A diskless node loses its state directory at each boot. The copy has an id, which the state
directory holds too; where the two differ, the copy is the node's past.
"""

import json
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, Optional, TypeVar

from slurm_gpuhealth.export.report_past import Week
from slurm_gpuhealth.export.report_store import Progress, load_stored, store
from slurm_gpuhealth.model.best_state import BestState
from slurm_gpuhealth.model.codec import decode, encode
from slurm_gpuhealth.model.drain import DrainRecord
from slurm_gpuhealth.model.event import RESTORED, Event
from slurm_gpuhealth.model.finding import is_ours
from slurm_gpuhealth.model.report import Report, Skipped
from slurm_gpuhealth.model.request import CUT_SHORT, Answer, Taken
from slurm_gpuhealth.model.state import PersistentState
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.state import documents, fleet_files, fleet_history, reports
from slurm_gpuhealth.state.files import FLEET_COPY, FLEET_REPORT
from slurm_gpuhealth.state.history import HistoryCursor, HistoryError
from slurm_gpuhealth.util import log
from slurm_gpuhealth.util.files import write_atomically

FORMAT = "gpuhealth-state"
VERSION = 1
FOLDER = ".state"

T = TypeVar("T")

_MAX_BYTES = 1 << 20
_EVENTS_AT_ONCE = 5000  # a longer history takes several runs
# What a boot does not end. Power caps and stopped services end with it.
_KEPT = (
    "silences",
    "seen",
    "counted",
    "returned_at",
    "probation_since",
    "suspected_at",
    "gpus",
    "new_gpu",
)


class Copy(NamedTuple):
    id: str
    cursor: HistoryCursor = HistoryCursor()  # how far the history is copied
    weeks: tuple[Week, ...] = ()
    record: Optional[DrainRecord] = None
    persistent: PersistentState = PersistentState()
    best: Optional[BestState] = None
    requests: Taken = Taken()


class _CopyId(NamedTuple):
    id: str


def in_fleet(context: Context, work: Callable[[str], T]) -> T:
    """Return work(directory), within the limit. The caller holds the report's lock."""
    directory = context.config.paths.fleet or ""
    return fleet_files.in_time(
        lambda: fleet_files.alone(context.state, "report-copy", lambda: work(directory)),
        context.config.limits.file_seconds,
        f"cannot write the report to {directory}",
    )


def restore(context: Context) -> Optional[Copy]:
    """Get the node's past back if it has lost it, and return the copy. Raises GpuHealthError."""
    state, node = context.state, context.config.node
    copy, trusted = in_fleet(context, lambda directory: _read(directory, node))
    known = documents.load(state.path(FLEET_COPY), _CopyId)
    if (copy and known and copy.id == known.id) or (not copy and state.has(FLEET_REPORT)):
        return copy
    report = in_fleet(context, lambda directory: _read_report(directory, node))
    if copy and trusted:
        _restore_state(context, copy)
        _restore_history(context)
    elif copy:  # enough to keep a test that crashes the node from running at every boot
        begun = (each.request for each in copy.requests.answers if each.result == "testing")
        state.save_requests(Taken(tuple(Answer(name, "refused", CUT_SHORT) for name in begun)))
    if report:
        store(state, report, Progress(weeks=copy.weeks if copy else ()))
    if copy:
        _remember(context, copy)
    return copy


def updated(context: Context, before: Optional[Copy]) -> tuple[Copy, Sequence[Event]]:
    """Return the copy as it should be now, and the events to add to it."""
    state = context.state
    copy = before or _remember(context, Copy(os.urandom(8).hex()))
    try:
        events, cursor = context.history.after(copy.cursor, _EVENTS_AT_ONCE)
    except HistoryError:  # which the report has logged
        events, cursor = [], copy.cursor
    stored, persistent = load_stored(state), state.persistent()
    return Copy(
        copy.id,
        cursor,
        stored[1].weeks if stored else copy.weeks,
        state.drain_record(),
        PersistentState()._replace(**{name: getattr(persistent, name) for name in _KEPT}),
        state.best_state(),
        state.requests(),
    ), [event for event in events if RESTORED not in event.detail]


def write(directory: str, node: str, copy: Copy, events: Sequence[Event], now: float) -> None:
    fleet_history.append(directory, node, events, now)
    path = os.path.join(fleet_files.make_folder(directory, FOLDER), f"{node}.json")
    document = {"format": FORMAT, "version": VERSION, **encode(copy)}
    write_atomically(path, json.dumps(document).encode(), 0o600, durable=True)


def _read(directory: str, node: str) -> tuple[Optional[Copy], bool]:
    """Return the copy, and whether root alone can have written it."""
    path = os.path.join(directory, FOLDER, f"{node}.json")
    try:
        data, facts = fleet_files.read(path, _MAX_BYTES)
        copy = decode(Copy, fleet_files.parse(data, FORMAT, VERSION, "state"))
    except (FileNotFoundError, NotADirectoryError):
        return None, False
    except (ValueError, PermissionError) as error:
        log.error(f"skipped {path}: {fleet_files.error_text(error)}")
        return None, False
    return copy, facts.st_uid in (0, os.geteuid()) and not facts.st_mode & 0o022


def _read_report(directory: str, node: str) -> Optional[Report]:
    found = reports.read_all(directory, [node]) if os.path.isdir(directory) else ()
    return next((each for each in found if isinstance(each, Report)), None)


def _remember(context: Context, copy: Copy) -> Copy:
    try:
        documents.save(os.path.join(context.state.folder(), FLEET_COPY), _CopyId(copy.id))
    except OSError:
        pass  # the report's own write says why
    return copy


def _restore_state(context: Context, copy: Copy) -> None:
    state = context.state
    with context.state_lock():
        if copy.record and copy.record.findings:
            _restore_record(context, copy.record)
        now, then = state.persistent(), copy.persistent
        kept = {name: getattr(then, name) or getattr(now, name) for name in _KEPT}
        silences = tuple(dict.fromkeys((*then.silences, *now.silences)))
        state.update_persistent(**kept | {"silences": silences})
        if copy.best:
            state.save_best_state(copy.best)
        state.save_requests(copy.requests)


def _restore_record(context: Context, copied: DrainRecord) -> None:
    """Take the copy's drain, unless Slurm's reason shows that recovery had gone further."""
    from slurm_gpuhealth.node.ownership import bare_reason

    own = context.state.drain_record()
    if own and (not own.rebuilt_from or len(own.findings) > 1 or own.attempted_actions):
        return
    reason = own.rebuilt_from if own else bare_reason(context.slurm.node(context.config.node))
    if is_ours(reason) and reason not in copied.reasons:
        return  # else a reboot that the copy missed would be asked for again and again
    context.state.save_drain_record(copied._replace(reasons=own.reasons) if own else copied)


def _restore_history(context: Context) -> None:
    node = context.config.node
    found = in_fleet(context, lambda directory: list(fleet_history.read_all(directory, [node])))
    for each in found:
        if isinstance(each, Skipped):
            log.error(f"skipped {each.source}: {each.why}")
            continue
        known = {event[:4] for event in context.past_events((), 0)}
        lost = (event for event in each.events if event[:4] not in known)
        marked = (event._replace(detail={**event.detail, RESTORED: True}) for event in lost)
        context.record(*marked, routine=True)
