"""Store the node's own copy of its report, with how far it has read the history."""

import json
from typing import NamedTuple, Optional

from slurm_gpuhealth.export.report_past import Week
from slurm_gpuhealth.model.codec import decode, encode, stored_as
from slurm_gpuhealth.model.report import Report
from slurm_gpuhealth.state import reports
from slurm_gpuhealth.state.files import FLEET_REPORT, State
from slurm_gpuhealth.state.history import HistoryCursor
from slurm_gpuhealth.util import log
from slurm_gpuhealth.util.files import read_small, write_atomically


@stored_as(cursor="bookmark")
class Progress(NamedTuple):
    """How far the history has been read, and the weekly totals so far."""

    cursor: HistoryCursor = HistoryCursor()
    weeks: tuple[Week, ...] = ()


def store(state: State, report: Report, progress: Progress) -> bytes:
    """Write two lines to one file, so that they change together. Return the report's line."""
    data = reports.encode_report(report)
    try:
        write_atomically(state.path(FLEET_REPORT), data + json.dumps(encode(progress)).encode())
    except OSError as error:
        log.error(f"cannot write {state.path(FLEET_REPORT)}: {error.strerror}")
    return data


def load_stored(state: State) -> Optional[tuple[Report, Progress]]:
    """Load the stored report. Return None if it is damaged: the history rebuilds it."""
    text = read_small(state.path(FLEET_REPORT), reports.MAX_BYTES) or ""
    first, _, second = text.partition("\n")
    try:
        return reports.decode_report(first.encode()), decode(Progress, json.loads(second))
    except (ValueError, RecursionError):
        return None
