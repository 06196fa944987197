"""Fans and power supplies, as the node's BMC tells them to ipmitool."""

import time
from typing import NamedTuple, Optional

from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.text import printable, shorten
from slurm_gpuhealth.util.command import find_program, run

FAN, POWER_SUPPLY = "Fan", "Power Supply"  # ipmitool's names of the sensor types

_PAST_A_LIMIT = ("cr", "lcr", "ucr", "nr", "lnr", "unr")  # critical, or non-recoverable
# A discrete sensor is "ok" whenever it can be read, and only its states tell.
_BAD_STATES = (
    "failure",
    "ac lost",
    "out-of-range",
    "config error",
    "redundancy lost",
    "redundancy degraded",
    "non-redundant",
    "transition to critical",
    "transition to non-recoverable",
)
_MAX_BYTES = 1 << 18


class BadSensor(NamedTuple):
    name: str
    reading: str


def read_bad_sensors(ipmitool: str, seconds: float) -> Optional[dict[str, list[BadSensor]]]:
    """Return the bad sensors of each type; None without ipmitool or a BMC.

    Raise GpuHealthError if the BMC does not answer in time.
    """
    program, deadline = find_program(ipmitool), time.monotonic() + seconds
    if program is None:
        return None
    found = {}
    for kind in (FAN, POWER_SUPPLY):
        left = deadline - time.monotonic()
        done = run([program, "sdr", "type", kind], left, max_bytes=_MAX_BYTES)
        if done.status is None:
            raise GpuHealthError(f"ipmitool gave no answer in {seconds:g} s")
        if done.status and "|" not in done.stdout:  # one unreadable sensor also fails it
            return None
        found[kind] = bad_sensors(done.stdout)
    return found


def bad_sensors(text: str) -> list[BadSensor]:
    """Parse rows of name, number, status, entity and reading."""
    found = []
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.split("|")]
        if len(cells) != 5:
            continue
        name, _, status, _, reading = cells
        states = [each for each in reading.split(", ") if _is_bad(each.lower())]
        if status in _PAST_A_LIMIT or (status == "ok" and states):
            what = ", ".join(states) or reading
            found.append(BadSensor(shorten(printable(name), 32), shorten(printable(what), 60)))
    return found


def _is_bad(state: str) -> bool:
    return any(words in state for words in _BAD_STATES) and "deasserted" not in state
