"""Apply what a site has said of single checks: `[checks]`, `policy.enforce` and silences."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.config.schema import Policy
from slurm_gpuhealth.model.finding import IF_INTENDED, REPAIR_ADVICE, Finding, faults_first
from slurm_gpuhealth.model.gpu_models import vendor_of
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.model.state import Silence


class Overrides(NamedTuple):
    severities: Mapping[str, str] = {}
    silences: Sequence[Silence] = ()

    def choice(self, check: str) -> Optional[str]:
        """Return "fail", "warn" or "off", or None if the config leaves the check alone."""
        family = self.severities.get(family_of(check))
        # Any user can cause an Xid 13, so xid-N cannot raise them all.
        return self.severities.get(check, None if family == "fail" else family)

    def silenced(self, check: str, gpu: Optional[int]) -> bool:
        names = (check, family_of(check))
        return any(
            silence.check in names and silence.gpu in (None, gpu) for silence in self.silences
        )

    def allow_diagnostic(self, check: str, gpu: Optional[int]) -> bool:
        """Return whether a warning may take the node out of service for a diagnostic."""
        return self.choice(check) is None and not self.silenced(check, gpu)


def family_of(check: str) -> str:
    """Return xid-N for xid-79, and any name without a number as it is."""
    stem, _, number = check.rpartition("-")
    return f"{stem}-N" if number.isdecimal() else check


def enforces(policy: Policy, check: str) -> bool:
    """Return whether a fault of this check is acted on, and not only recorded."""
    if policy.mode == "enforce" or check in policy.enforce or family_of(check) in policy.enforce:
        return True
    return check == "gpu-busy" and bool(policy.enforce)  # no job may start into our own reset


def enforced(policy: Policy, faults: Iterable[Finding]) -> list[Finding]:
    return [fault for fault in faults if enforces(policy, fault.check)]


def active_silences(silences: Iterable[Silence], now: float) -> list[Silence]:
    # A clock set back by more than a silence's own length ends it.
    return [
        silence for silence in silences if 2 * silence.since - silence.until <= now < silence.until
    ]


def apply_overrides(
    findings: Iterable[Finding], overrides: Overrides, snapshot: Snapshot
) -> tuple[Finding, ...]:
    """Return the findings at the site's severities, with repairs that their GPUs allow.

    A silenced fault stays in sight as a warning, and a silenced warning goes.
    """
    kept = []
    for finding in findings:
        choice = overrides.choice(finding.check) or finding.severity
        fails = choice == "fail" and not finding.unconfirmed
        silenced = overrides.silenced(finding.check, finding.gpu)
        if choice == "off" or (silenced and not fails):
            continue
        finding = finding._replace(
            severity="fail" if fails and not silenced else "warn",
            message=finding.message + (" (silenced)" if silenced else ""),
        )
        kept.append(_with_possible_repair(finding, snapshot))
    return faults_first(kept)


def _with_possible_repair(finding: Finding, snapshot: Snapshot) -> Finding:
    """Where nvidia-smi can neither reset nor cap a GPU, a reboot or the admin must do."""
    gpus = [gpu for gpu in snapshot.gpus if finding.gpu in (None, gpu.index)]
    if all(vendor_of(gpu.vendor).nvidia_smi for gpu in gpus):
        return finding
    if finding.repair_action == "reset":
        action = (IF_INTENDED if finding.maybe_intended else "") + REPAIR_ADVICE["reboot"]
        return finding._replace(repair_action="reboot", action=action)
    if finding.repair_action == "power-cap":
        return finding._replace(repair_action="wait")
    return finding
