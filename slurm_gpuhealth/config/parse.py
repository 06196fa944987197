"""A config file's text, parsed and validated. Anything unknown is refused."""

import os
from collections.abc import Collection, Iterable
from typing import Any, Optional

from slurm_gpuhealth.config.schema import Config, KnownNames, Rate
from slurm_gpuhealth.model.codec import ShapeError, UnknownKey, decode
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import DIAGNOSING
from slurm_gpuhealth.util.textfile import parse_toml

_PROGRAMS = (
    "dcgmi",
    "nvidia_smi",
    "systemctl",
    "bug_report",
    "ipmitool",
    "all_reduce_perf",
    "ib_write_bw",
)
_DURATIONS = ("seconds", "minutes", "days")
_MAX_RATE_HOURS = 168  # samples are kept little longer
_MAX_NUMBER = 1_000_000


SECTIONS = tuple(name for name in Config._fields if name not in ("node", "file", "problem"))


def parse_config(text: str, file: str, node: str, known: KnownNames) -> Config:
    """Return one node's settings. Check other nodes' sections too, so a typo shows at once."""
    try:
        document = parse_toml(text)
    except (ValueError, RecursionError) as error:
        raise GpuHealthError(f"{file}: not valid TOML: {error}") from None
    overrides = document.pop("nodes", {})
    if not isinstance(overrides, dict) or not all(isinstance(t, dict) for t in overrides.values()):
        raise GpuHealthError(f'{file}: nodes: expected sections like [nodes."gpu[01-08]".checks]')
    config = checked_settings(document, f"{file}: ", known)
    effective = document
    for pattern, override in overrides.items():
        from slurm_gpuhealth.config.nodes import matches  # most files have no such section

        place = f'{file}: nodes."{pattern}".'
        try:
            applies = matches(pattern, node)
        except ValueError:
            raise GpuHealthError(f"{place[:-1]}: not a node set like gpu[01-08],a*") from None
        if applies:
            effective = merged(effective, override)
            config = checked_settings(effective, place, known)
        else:
            checked_settings(merged(document, override), place, known)
    return config


def check_values(config: Config) -> None:
    """Raise ShapeError for a value outside the limits that its type cannot express.

    A section with rules of its own has a method error(), which returns "key: what is wrong".
    """
    for name, section in zip(config._fields, config):
        for key, value in zip(getattr(section, "_fields", ()), section or ()):
            if isinstance(value, (int, float)):
                _check_number(f"{name}.{key}", value)
            elif isinstance(value, str) and "\0" in value:
                raise ShapeError(f"{name}.{key}: holds a NUL character")
        named = section.items() if isinstance(section, dict) else [("", section)]
        for key, part in named:
            problem = getattr(part, "error", lambda: None)()
            if problem:
                raise ShapeError(f"{name}.{key}{'.' if key else ''}{problem}")
    for key, path in zip(config.paths._fields, config.paths):
        # Hooks run from slurmd's directory, where a relative path means something else.
        bare_program = key in _PROGRAMS and path and os.sep not in path
        if path is not None and not os.path.isabs(path) and not bare_program:
            raise ShapeError(f"paths.{key}: expected an absolute path, found {path!r}")
    if not (config.notify.webhook or "https://").startswith(("https://", "http://")):
        raise ShapeError("notify.webhook: expected an http:// or https:// address")
    for name, rate in config.rates.items():
        if rate.hours is not None and not 0 < rate.hours <= _MAX_RATE_HOURS:
            raise ShapeError(f"rates.{name}.hours: expected up to {_MAX_RATE_HOURS}, and not 0")
        if any(limit and limit < 0 for limit in rate):
            raise ShapeError(f"rates.{name}: expected limits of 0 or more")
    if config.policy.admin_comment and not config.paths.fleet:
        raise ShapeError("policy.admin_comment: needs paths.fleet, to join a job's verdicts")
    if config.recovery.repeat_faults == 1:
        raise ShapeError("recovery.repeat_faults: expected 2 or more, or 0 for no quarantine")


def unknown_name(name: str, names: Collection[str]) -> Optional[str]:
    """Return an error unless the name is among the names, where xid-N stands for every Xid."""
    family, _, number = name.rpartition("-")
    if name in names or (number.isdecimal() and f"{family}-N" in names):
        return None
    stem = name.rstrip("0123456789")
    digits = name[len(stem) :]
    family = stem.lower().rstrip("-_ ") or "xid"  # as in Xid 95, xid95 or 95
    numbered = digits and f"{family}-N" in names
    meant = f"{family}-{digits}" if numbered else _nearest(name, names)
    return f"unknown check; did you mean {meant}?"


def _check_number(key: str, value: float) -> None:
    highest = 100 if key.endswith("percent") else _MAX_NUMBER
    if key.endswith(_DURATIONS) and value <= 0:
        raise ShapeError(f"{key}: expected more than 0, found {value}")
    if not 0 <= value <= highest:
        raise ShapeError(f"{key}: expected 0 to {highest}, found {value}")


def merged(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in override.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_tables else value
    return result


def checked_settings(document: dict[str, Any], place: str, known: KnownNames) -> Config:
    try:
        for section in document:
            if section not in SECTIONS:
                raise GpuHealthError(place + _unknown_key(section))
        config = decode(Config, document, strict=True)
        check_values(config)
    except UnknownKey as error:
        raise GpuHealthError(place + _unknown_key(".".join(error.path))) from None
    except ShapeError as error:
        raise GpuHealthError(f"{place}{error}") from None
    for name in config.scripts:
        if (
            name in known("checks")
            or name == DIAGNOSING
            or not name.replace("-", "_").isidentifier()
        ):
            raise GpuHealthError(
                f"{place}scripts.{name}: not a free name of letters, digits, dashes"
            )
    for section in ("checks", "rates"):
        for name in getattr(config, section):
            problem = unknown_name(name, [*known(section), *config.scripts])
            if problem:
                raise GpuHealthError(f"{place}{section}.{name}: {problem}")
    for name in config.policy.enforce:
        problem = unknown_name(name, [*known("checks"), *config.scripts])
        if problem:
            raise GpuHealthError(f"{place}policy.enforce: {name[:100]}: {problem}")
    return config


def _unknown_key(key: str) -> str:
    known = [*SECTIONS, "nodes"]
    for section in SECTIONS:
        known += [
            f"{section}.{name}" for name in getattr(getattr(Config(), section), "_fields", ())
        ]
    if key.startswith("rates."):
        known = [f"{key.rpartition('.')[0]}.{name}" for name in Rate._fields]
    misplaced = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    return f"{key}: unknown key; did you mean {_nearest(key, misplaced or known)}?"


def _nearest(word: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    return get_close_matches(word[:100].lower(), list(known), n=1, cutoff=0)[0]
