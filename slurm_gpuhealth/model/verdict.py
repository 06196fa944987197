"""Why a job failed, and the lines of its output that say so."""

from typing import Literal, NamedTuple, Optional

from slurm_gpuhealth.model.finding import Category, Finding
from slurm_gpuhealth.model.kernel import KernelEvent

# How near to the root of a failure a message is, from farthest to nearest.
# "aftermath": says only that something died. "hint": healthy runs can print it too.
# "symptom": follows another process's death. "vague": a real error with many possible causes.
# "cause": enough to end a job. "decisive": explains the errors before it as well.
Confidence = Literal["aftermath", "hint", "symptom", "vague", "cause", "decisive"]


class Signature(NamedTuple):
    """A known message. Its keys in a signature file are these fields."""

    id: str
    category: Category
    weight: Confidence
    cause: str
    advice: str
    match: tuple[str, ...] = ()  # phrases, of which the line holds one
    unless: tuple[str, ...] = ()  # phrases, of which the line holds none
    about: tuple[str, ...] = ()  # phrases, of which the line holds one too: an errno's subject
    explains: tuple[str, ...] = ()  # ids of the signatures whose errors follow from this one
    narrow: bool = False  # a harmless phrase that excuses its own message, not its whole line
    fallback: bool = False  # any other signature that fits the line comes first
    in_warnings: bool = False  # keeps its weight in a line marked as a warning
    fatal: bool = False  # a process died, whatever the job's script returned
    ends_job: bool = False  # the errors after it are the job being torn down
    cuda_test: bool = False  # the node's driver or fabric could cause it, so our own test looks
    own_fault: bool = False  # no fault of the node could cause it
    tpu_halt: bool = False


class Match(NamedTuple):
    """A line of job output that fits a signature. Matches keep the order of their lines."""

    signature: Signature
    weight: Confidence
    line: str  # shortened and printable
    work_after: int = 0  # roughly how many steps of progress the job reported after this line
    rank: Optional[int] = None
    host: Optional[str] = None
    gpu: Optional[int] = None
    lines_after: int = 0  # roughly how many lines of ordinary output came after this line
    raised: bool = False  # the line is an exception, and not just a message
    handled: bool = False  # a Python exception, during whose handling another was raised
    chained: bool = False  # a Python exception that was raised during the handling of another


class Verdict(NamedTuple):
    category: Category
    drain: bool = False  # only ever on the node's own evidence
    xids: tuple[int, ...] = ()  # of kernel records; distinct and sorted
    evidence: tuple[str, ...] = ()  # shortened and printable, but may be a user's text
    advice: str = ""
    cause: str = ""  # a few words of our own; never a user's text
    signature: Optional[str] = None  # the id of the output's root cause, if that decided
    proven: bool = False  # a fault of the node, by its own evidence, explains the failure
    suspect: bool = False  # the output alone points at a node's hardware
    tpu_halt: bool = False  # a TPU halted for its hardware, network or power
    rank: Optional[int] = None  # rank, host and gpu are as the output names them
    host: Optional[str] = None
    gpu: Optional[int] = None  # the job's own numbering, not nvidia-smi's
    event: Optional[KernelEvent] = None  # what asks for the drain, or else what decided
    finding: Optional[Finding] = None  # what asks for the drain, where no event does
    culprit_ranks: tuple[int, ...] = ()  # by PyTorch's dumps; sorted

    @property
    def check(self) -> str:
        """Return the check whose evidence decided, or "" if none did."""
        source = self.finding or self.event
        return source.check if source else ""
