"""List the whole registry, as the config, `gpuhealth checks` and `gpuhealth silence` see it."""

from collections.abc import Collection
from typing import Optional

from slurm_gpuhealth.checks import (  # noqa: F401  # importing a module registers its checks
    external,
    kernel_log,
    outliers,
)
from slurm_gpuhealth.checks.overrides import family_of
from slurm_gpuhealth.checks.rates import RATE_CHECKS, limits_of
from slurm_gpuhealth.checks.registry import REGISTRY, Check
from slurm_gpuhealth.checks.run import checks_of
from slurm_gpuhealth.checks.scripts import script_check
from slurm_gpuhealth.config.parse import unknown_name
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.errors import GpuHealthError

_XID_CODES = range(1, 256)


def rate_names() -> list[str]:
    return [rate.check.name for rate in RATE_CHECKS]


def check_names(config: Optional[Config] = None) -> list[str]:
    """Return every check's name; with a config, those of the site's scripts too."""
    return [*REGISTRY, *(config.scripts if config else ())]


def all_checks(config: Config) -> list[Check]:
    """Return the checks of a snapshot in order of priority, and then the rest by name."""
    first = checks_of("snapshot")
    rest = {name: check for name, check in REGISTRY.items() if check not in first}
    rest.update((name, script_check(name, script)) for name, script in config.scripts.items())
    for rate in RATE_CHECKS:
        meaning = f"{rate.check.meaning} in {limits_of(rate, config.rates).hours:g} h"
        rest[rate.check.name] = rate.check._replace(meaning=meaning)
    return [*first, *(rest[name] for name in sorted(rest))]


def draining_checks(config: Config, split: Collection[str]) -> list[str]:
    """Return the checks that can drain, of those that run with no test or guard.

    If xid-N is among those to split, its members stand for it. Any other such family is left out.
    """
    checks = [
        check
        for check in all_checks(config)
        if check.source not in ("event", "guard")
        or check.name in (*kernel_log.NAMES, *config.scripts)
        if not (check.name.endswith("-N") and check.name in split)
    ]
    if "xid-N" in split:
        checks += filter(None, map(kernel_log.xid_check, _XID_CODES))
    return [
        check.name
        for check in checks
        if config.checks.get(check.name, check.severity) in ("fail", "staged")
    ]


def check_named(name: str, config: Config) -> Check:
    checks = {check.name: check for check in all_checks(config)}
    family = family_of(name)
    xid = kernel_log.xid_check(int(name.rpartition("-")[2])) if family == "xid-N" != name else None
    found = xid or checks.get(name) or checks.get(family)
    if found is None:
        raise GpuHealthError(f"{name}: {unknown_name(name, checks)}")
    return found
