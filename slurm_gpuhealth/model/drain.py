"""What a node stores of a drain, from its first cause to its end."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Optional

from slurm_gpuhealth.model.codec import stored_as
from slurm_gpuhealth.model.finding import Finding, FindingKey, RepairAction
from slurm_gpuhealth.model.report import PlanStep

Phase = Literal[
    "waiting",  # for a transient state to clear
    "diagnosing",  # nothing is proven; the node is out only for a diagnostic
    "drained",  # for a fault; the recovery plan chooses the next step
    "resetting",
    "rebooting",
    # The holds: the node stays drained, however well it does, until an admin acts.
    "person",
    "down",  # repaired and validated, but DOWN in Slurm
    "rma",
    "quarantine",
]
OPERATOR: Phase = "person"
_HOLDS = (OPERATOR, "down", "rma", "quarantine")


def _upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Derive the phase, and the fields that came with it, for a record of release 0.1.0."""
    findings = [each for each in stored.get("findings") or () if isinstance(each, dict)]
    reset = "reset" in (stored.get("tried") or ())
    signs = {
        "diagnosing": stored.get("suspicion"),
        "rebooting": stored.get("reboot_asked_at") is not None,
        "resetting": stored.get("step") == "resetting",
    }
    phase = stored.get("hold") or next((name for name, sign in signs.items() if sign), "drained")
    named = findings[0].get("gpu") if findings else None
    shown = [each for each in findings if stored.get("reasons") and each.get("gpu") == named]
    return {
        "phase": phase,
        "shown": [f"{each.get('check')} {each.get('gpu')}" for each in shown],
        "reset_for": [each.get("gpu") for each in findings if reset],
        **stored,
    }


@stored_as(
    _upgraded,
    diag_only="suspicion",
    hold="hold",
    reason_set="told",
    last_event="announced",
    alert_sent="notified",
    limit_checked="queued",
    within_limit="admitted",
    latched_faults="owed",
    approved_actions="granted",
    attempted_actions="tried",
)
class DrainRecord(NamedTuple):
    findings: tuple[Finding, ...]  # the first one is named in the reason
    opened_at: float
    boot_id: str = ""
    level: int = 0  # of the DCGM diagnostic that must pass
    phase: Phase = "drained"
    gpu_keys: Mapping[str, str] = {}  # the key of each GPU at fault, by its index
    escalated: bool = False  # the fault came on probation, or again and again
    rebuilt_from: str = ""  # Slurm's reason, if the record was lost and made anew from it

    # Slurm's side.
    step: str = ""  # words for the reason's brackets; nothing decides by them
    reasons: tuple[str, ...] = ()  # what we wrote or set out to write; the newest last
    advice: str = ""  # in place of the first finding's action, once that has failed
    command: str = ""  # what an admin types for that advice
    reason_set: bool = False  # Slurm has had our drain since the record was opened
    shown: tuple[FindingKey, ...] = ()  # that a reason stood for; a resume forgives these
    last_event: Optional[str] = None  # in the history: "drain", "diagnose" or the hold
    alert_sent: bool = False  # people were told that the node is out
    alert_due: bool = False  # a step has failed since, which they should hear of too
    needs_person: bool = False  # recovery cannot go on by itself
    failed_prolog: bool = False  # before Slurm had our reason, so "Prolog error" is our doing
    limit_checked: bool = False  # its place among the cluster's drains has been looked up
    within_limit: bool = True  # False while a limit on such drains may still return the node

    # Recovery's side. Each is stored before its step is taken, so a crash starts no loop.
    latched_faults: tuple[Finding, ...] = ()  # no check sees them again; a repair must end them
    evidence: Optional[str] = None  # the bundle's path; "" if none could be written
    approved_actions: tuple[RepairAction, ...] = ()  # by an admin, for this drain alone
    attempted_actions: tuple[RepairAction, ...] = ()
    reset_for: tuple[Optional[int], ...] = ()  # GPUs whose faults have had a reset or a reboot
    reset_failed: bool = False  # nvidia-smi refused the last one
    reset_together: bool = False  # the GPUs at fault cannot be reset alone
    boots: int = 0  # since the fault was found
    slow_boot: bool = False  # Slurm set the node DOWN, because a reboot outlasted ResumeTimeout
    completing_since: Optional[float] = None  # only completing jobs have been left since
    reset_by_hand: tuple[int, ...] = ()  # GPUs on which a check has shown a manual reset
    reboot_asked_at: Optional[float] = None
    reboot_unconfirmed: bool = False  # Slurm has not answered that request
    diagnoses: int = 0  # begun since the node last changed
    diagnosed: Optional[str] = None  # "pass", "fail" or "inconclusive"
    proof: str = ""  # words for what passed, if that was not DCGM
    diagnosed_while_faulty: bool = False  # then it is evidence only, and proves nothing

    @property
    def diag_only(self) -> bool:
        return self.phase == "diagnosing"

    @property
    def proven(self) -> bool:
        """The node is drained for a fault, not just for a while."""
        return self.phase not in ("waiting", "diagnosing")

    @property
    def hold(self) -> Optional[Phase]:
        return self.phase if self.phase in _HOLDS else None


class StoredPlan(NamedTuple):
    """The steps to come of the drain that was opened at this time."""

    opened_at: float
    steps: tuple[PlanStep, ...]
