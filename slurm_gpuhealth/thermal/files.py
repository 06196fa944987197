"""The guard's small files in the state directory."""

from typing import Any, NamedTuple, Optional

from slurm_gpuhealth.state import documents
from slurm_gpuhealth.state.files import CLOCK_CAP, KERNEL_TALLY, LAST_BOOT, State
from slurm_gpuhealth.util import log

_PRIVATE = (LAST_BOOT, KERNEL_TALLY)  # they hold kernel lines, and must outlast a power cut


class ClockCap(NamedTuple):
    boot_id: str
    mhz: int


def save(state: State, name: str, value: Any) -> bool:
    """Store a value, or remove the file for None. Log a failure and return False."""
    if value is None:
        state.clear_flag(name)
        return True
    private = name in _PRIVATE
    try:
        state.folder()
        documents.save(state.path(name), value, private, 0o600 if private else 0o644)
    except OSError as error:
        log.error(f"cannot write {state.path(name)}: {error.strerror}")
        return False
    return True


def active_cap(state: State, boot_id: str) -> Optional[int]:
    cap = documents.load(state.path(CLOCK_CAP), ClockCap)
    return cap.mhz if cap and cap.boot_id == boot_id else None
