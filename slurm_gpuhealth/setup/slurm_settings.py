"""Check the settings in slurm.conf on which the hooks depend."""

import math
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, Optional

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.clock import MINUTE
from slurm_gpuhealth.slurm.env import number
from slurm_gpuhealth.slurm.site_conf import PARTITION_RESUME_TIMEOUT

Settings = Mapping[str, list[str]]

_IMPLY_ALLOC = {"alloc", "contain", "runinjob", "x11", "forcerequeueonfail"}
_NO_TIMEOUT = 65534
_ENDLESS = ("INFINITE", "UNLIMITED")
_DEFAULT_BATCH_START_SECONDS = 10
_DEFAULT_RESUME_SECONDS = 60
_BOOT_SECONDS = 600  # a GPU server's firmware alone takes minutes
_TIMER_SECONDS = 360  # gpuhealth-periodic.timer, with its random delay


class DoctorResult(NamedTuple):
    check: str
    status: Literal["ok", "warn", "fail"]
    message: str
    fix: str = ""


def check_settings(settings: Settings, config: Config, with_plugin: bool) -> Iterator[DoctorResult]:
    yield _prolog_flags(settings)
    deep = config.spank.deep_seconds if with_plugin and config.spank.allow_deep else 0
    yield from _timeouts(settings, config.hook_seconds, deep)
    yield _reboot(settings, config)
    yield from _returning_nodes(settings)
    if last_value(settings, "JobRequeue") == "0":
        message = "with JobRequeue=0, a job that meets a broken GPU ends unless it has --requeue"
        yield DoctorResult("requeue", "warn", message, "set JobRequeue=1")


def check_schedule(settings: Settings) -> Optional[DoctorResult]:
    """Return what is wrong with when Slurm runs a HealthCheckProgram that is ours."""
    states = _flags(settings, "HealthCheckNodeState") - {"cycle"} or {"any"}
    if not _seconds(settings, "HealthCheckInterval"):
        message = "HealthCheckInterval is 0, so HealthCheckProgram never runs"
        return DoctorResult("periodic", "fail", message, "set HealthCheckInterval=300")
    if "any" not in states and not states >= {"idle", "alloc", "mixed"}:
        message = "HealthCheckNodeState leaves out busy or drained nodes"
        return DoctorResult("periodic", "warn", message, "set HealthCheckNodeState=ANY,CYCLE")
    return None


def check_staleness(settings: Settings, config: Config, by_timer: bool) -> Iterator[DoctorResult]:
    """Warn if a healthy node's report grows stale between two periodic checks."""
    seconds = _TIMER_SECONDS if by_timer else _seconds(settings, "HealthCheckInterval")
    minutes = config.fleet.stale_minutes
    if seconds >= minutes * MINUTE:
        source = "the timer" if by_timer else f"HealthCheckInterval={seconds}"
        message = f"with {source}, a healthy node shows as stale after {minutes:g} minutes"
        fix = f"set fleet.stale_minutes = {math.ceil(3 * seconds / MINUTE)}, or check more often"
        yield DoctorResult("periodic", "warn", message, fix)


def last_value(settings: Settings, key: str) -> str:
    return settings.get(key.lower(), [""])[-1]


def _prolog_flags(settings: Settings) -> DoctorResult:
    flags = _flags(settings, "PrologFlags")
    if not flags & _IMPLY_ALLOC:
        message = "without Alloc, a job's other nodes go unchecked until its first step there"
        return DoctorResult("prolog-flags", "fail", message, "add Alloc,DeferBatch to PrologFlags")
    if "deferbatch" not in flags:
        message = "without DeferBatch, a batch script starts before its other nodes are checked"
        return DoctorResult("prolog-flags", "warn", message, "add DeferBatch to PrologFlags")
    return DoctorResult("prolog-flags", "ok", f"PrologFlags={last_value(settings, 'PrologFlags')}")


def _reboot(settings: Settings, config: Config) -> DoctorResult:
    program, fix = last_value(settings, "RebootProgram"), "set RebootProgram=/sbin/reboot"
    if not program and config.recovery.reboot:
        message = "recovery.reboot is on, but Slurm has no RebootProgram"
        return DoctorResult("reboot", "fail", message, fix)
    if not program:
        message = "Slurm has no RebootProgram, so the scontrol reboot that we advise is refused"
        return DoctorResult("reboot", "warn", message, fix)
    given = [last_value(settings, "ResumeTimeout"), *settings.get(PARTITION_RESUME_TIMEOUT, ())]
    limits = [_NO_TIMEOUT if text.upper() in _ENDLESS else number(text) or 0 for text in given]
    seconds = max(limits) or _DEFAULT_RESUME_SECONDS
    if seconds < _BOOT_SECONDS:
        message = f"ResumeTimeout={seconds} sets a node DOWN whose reboot takes longer"
        return DoctorResult("reboot", "warn", message, f"set ResumeTimeout={3 * _BOOT_SECONDS}")
    return DoctorResult("reboot", "ok", f"RebootProgram is {program}")


def _returning_nodes(settings: Settings) -> Iterator[DoctorResult]:
    if last_value(settings, "ReturnToService") == "2":
        message = "with ReturnToService=2, a node that boots too slowly loses its drain, untested"
        yield DoctorResult("return", "warn", message, "set ReturnToService=1")
    spared = _flags(settings, "SuspendExcStates")
    if last_value(settings, "SuspendProgram") and "drain" not in spared:
        message = "power saving turns off a drained node, which halts its recovery"
        fix = "add DRAIN to SuspendExcStates (Slurm 23.02 and later)"
        yield DoctorResult("power-saving", "warn", message, fix)


def _timeouts(settings: Settings, hook_seconds: float, deep_seconds: float) -> list[DoctorResult]:
    prolog, epilog = math.ceil(hook_seconds + deep_seconds), math.ceil(hook_seconds)
    needs = {}
    for key, seconds in (("EpilogTimeout", epilog), ("PrologTimeout", prolog)):
        needs[key if last_value(settings, key) else "PrologEpilogTimeout"] = seconds
    results = [
        DoctorResult(
            "timeouts",
            "fail",
            f"{key}={given} can kill a hook that may take {seconds} s, which drains the node",
            f"set {key}={seconds + 10} or more, or lower the deadlines under [limits]",
        )
        for key, seconds in needs.items()
        if 0 < (given := _seconds(settings, key)) < min(seconds + 1, _NO_TIMEOUT)
    ]
    batch_start = _seconds(settings, "BatchStartTimeout") or _DEFAULT_BATCH_START_SECONDS
    if batch_start < prolog:
        message = f"BatchStartTimeout={batch_start} can end a job whose prolog is slow"
        results.append(
            DoctorResult("timeouts", "warn", message, f"set BatchStartTimeout={prolog + 15}")
        )
    return results or [
        DoctorResult("timeouts", "ok", f"Slurm waits out our longest hook, {prolog} s")
    ]


def _flags(settings: Settings, key: str) -> set[str]:
    return set(filter(None, last_value(settings, key).lower().split(",")))


def _seconds(settings: Settings, key: str) -> int:
    """Return a setting in seconds: 0 if it is unset or UNLIMITED."""
    text = last_value(settings, key)
    return int(text) if text.isdecimal() and len(text) < 10 else 0
