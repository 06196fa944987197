"""Findings, the report that holds them, and the drain reason that is made of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Optional, Union

from slurm_gpuhealth.model.codec import stored_as
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.model.text import printable, shorten

# Why a job failed.
Category = Literal[
    "gpu_hardware",
    "interconnect",
    "network",
    "host_hardware",
    "power_thermal",
    "system_software",
    "out_of_memory",
    "application",
    "scheduler",
    "collective_timeout",
    "unknown",
    "none",
]
NO_CAUSE = ("none", "unknown", "collective_timeout")  # the categories that name none

Severity = Literal["warn", "fail"]

# The least drastic thing that can end a fault. "wait": it may pass by itself or by an admin's
# small fix; "inspect": a technician is needed; "replace": the GPU goes back to its vendor.
RepairAction = Literal["wait", "power-cap", "reset", "reboot", "inspect", "replace"]


REPAIR_ADVICE = {
    "reset": "reset the GPU",
    "reboot": "reboot the node",
    "replace": "replace the GPU (RMA)",
    "inspect": "inspect the node",
}
# It comes first in an action, since a long reason loses its end.
IF_INTENDED = "run gpuhealth rebaseline if intended, else "


class FindingKey(NamedTuple):
    """The same for the same fault at every check. It is stored as "remap-pending 2 fail"."""

    check: str
    gpu: Optional[int] = None
    severity: str = ""  # where a change of severity matters

    def __str__(self) -> str:
        return f"{self.check} {self.gpu} {self.severity}".rstrip()

    @classmethod
    def from_text(cls, text: str) -> "FindingKey":
        check, gpu, severity = (*text.split(" "), "", "")[:3]
        return cls(check, int(gpu) if gpu.isdecimal() else None, severity)


@stored_as(repair_action="cure", node_wide="whole_node", observable="lasting")
class Finding(NamedTuple):
    """One thing that is wrong with a node."""

    check: str
    severity: Severity
    gpu: Optional[int]  # None: the whole node
    message: str  # what was seen
    action: str  # what to do
    repair_action: RepairAction = "inspect"
    degraded: bool = False  # jobs would still run, only slower
    category: Category = "gpu_hardware"  # of a job that fails through it
    node_wide: bool = False  # it names one GPU, but no job is safe
    observable: bool = True  # a state that the next check sees again, unlike a line in a log
    unconfirmed: bool = False  # it may be no fault, so [checks] cannot raise it to "fail"
    unresponsive: bool = False  # the driver hung or crashed, which a GPU may have caused
    transient: bool = False  # a state that clears by itself: jobs stay away, and no more
    critical: bool = False  # a GPU is lost or gives errors; it drains past the breaker's cap
    maybe_intended: bool = False  # an admin may have changed the node so; advice names the command

    @property
    def key(self) -> FindingKey:
        return FindingKey(self.check, self.gpu)


class ReportFinding(NamedTuple):
    """A finding, as a fleet report shows it."""

    check: str
    severity: str = "fail"
    gpu: Optional[int] = None
    message: str = ""
    action: str = ""
    serial: Optional[str] = None  # of that GPU, even if it has been taken out since
    cleared: bool = False  # the node was drained for it, and no check sees it now


AnyFinding = Union[Finding, ReportFinding]


def faults_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: finding.severity != "fail"))


PREFIX = "gpuhealth: "
DIAGNOSING = "diagnosing"  # stands in a check's place while a node is only under suspicion
MAX_LENGTH = 200
_MAX_ACTION = 90
_MAX_STEP = 70


def reason_for(findings: Sequence[AnyFinding], step: str = "", command: str = "") -> str:
    """Name the first finding and count the rest. The recovery step follows in brackets.

    The command is never cut, so that it works when pasted.
    """
    first = findings[0]
    head = PREFIX + first.check + ("" if first.gpu is None else f" GPU{first.gpu}")
    more = f" (+{len(findings) - 1} more)" if len(findings) > 1 else ""
    tail = (f" ({command})" if command else "") + _bracket(step)
    room = max(MAX_LENGTH - len(f"{head} {more}; {tail}"), 8)
    message = printable(first.message).replace(";", ",")
    action = shorten(printable(first.action), min(_MAX_ACTION, max(room - len(message), room // 2)))
    return f"{head} {shorten(message, room - len(action))}{more}; {action}{tail}"[:MAX_LENGTH]


def words_for(findings: Sequence[AnyFinding]) -> str:
    """Return the same words as a drain reason, for use inside a sentence."""
    return reason_for(findings).removeprefix(PREFIX)


def is_ours(reason: str) -> bool:
    return reason.startswith(PREFIX)


def check_of(reason: str) -> Optional[str]:
    """Return the name of the check in a drain reason of ours."""
    return reason[len(PREFIX) :].partition(" ")[0] if is_ours(reason) else None


def step_of(reason: str) -> str:
    """Return the text in the brackets of a drain reason of ours."""
    _, bracket, rest = reason.rpartition(" [")
    return rest.partition("]")[0] if bracket and is_ours(reason) else ""


def _bracket(step: str) -> str:
    text = printable(step).replace("[", "(").replace("]", ")")
    return f" [{shorten(text, _MAX_STEP)}]" if step else ""


class CheckReport(NamedTuple):
    """What the checks found in a snapshot."""

    findings: tuple[Finding, ...] = ()  # the gravest first
    # The GPUs on which a check lacked what it needs; none listed means the node as a whole.
    not_checked: Mapping[str, tuple[int, ...]] = {}

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "fail")

    @property
    def status(self) -> str:
        return "fail" if self.faults else "warn" if self.findings else "ok"

    @property
    def reason(self) -> Optional[str]:
        return reason_for(self.faults) if self.faults else None

    def joined(self, other: "CheckReport") -> "CheckReport":
        findings = faults_first((*self.findings, *other.findings))
        return CheckReport(findings, {**self.not_checked, **other.not_checked})


class HealthReport(NamedTuple):
    """A node at one moment, and what is wrong with it."""

    snapshot: Snapshot
    report: CheckReport
