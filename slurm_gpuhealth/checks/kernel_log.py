"""Register the kernel log's checks. kernel/ says what each line means, and so its severity."""

from typing import Any, Literal, Optional

from slurm_gpuhealth.checks.registry import Check, register
from slurm_gpuhealth.kernel.host import HOST_FAULTS
from slurm_gpuhealth.kernel.messages import FABRIC_MANAGER_MESSAGES, MESSAGES
from slurm_gpuhealth.model.kernel import KernelEvent, KernelRecord

_XIDS_BY_THEIR_TEXT = (74, *range(144, 151), 154)
NAMES: list[str] = []


def xid_check(code: int) -> Optional[Check]:
    """Describe one member of the xid-N family."""
    from slurm_gpuhealth.kernel.events import kernel_events  # not for loading a config

    for event in kernel_events([KernelRecord(f"NVRM: Xid (PCI:0000:00:00): {code}, ")]):
        severity: Any = "staged" if code in _XIDS_BY_THEIR_TEXT else _severity(event)
        meaning = f"Kernel log: {event.meaning}"
        return Check(event.check, meaning, event.action, severity, source="event")
    return None


def _severity(event: KernelEvent) -> Literal["warn", "fail"]:
    return "fail" if event.effect == "drain" else "warn"


def _register(name: str, meaning: str, action: str, severity: str) -> None:
    NAMES.append(name)
    register(name, f"Kernel log: {meaning}", action, severity=severity, source="event")


_register("xid-N", "an Xid", "see gpuhealth checks xid-79, and so on", "staged")
_register("sxid-N", "an NVSwitch error", "if fatal, reset all GPUs", "staged")
_register("aer-fatal", "a fatal PCIe error above a GPU", "reboot the node", "fail")
_register("aer-nonfatal", "a lesser PCIe error", "reseat the device if it recurs", "warn")
_register("aer-corrected", "a lesser PCIe error", "reseat the device if it recurs", "warn")
_MESSAGES = (*MESSAGES, *HOST_FAULTS, *FABRIC_MANAGER_MESSAGES)
_EVENTS = {one.event.check: one.event for one in reversed(_MESSAGES)}
for _name, _event in sorted(_EVENTS.items()):
    _register(_name, _event.meaning, _event.action, _severity(_event))
