"""What an admin asks of nodes through the fleet directory. A request holds no command."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Optional

from slurm_gpuhealth.model.clock import DAY, HOUR
from slurm_gpuhealth.model.state import Silence

Kind = Literal["silence", "unsilence", "validate", "recover", "note"]
Repair = Literal["power-cap", "reset", "reboot"]

LONGEST_SECONDS: Mapping[Kind, float] = {
    "silence": 366 * DAY,
    "unsilence": 366 * DAY,  # for a node that is off as long as the silence lasts
    "validate": 7 * DAY,  # its jobs must end first
    "recover": DAY,
    "note": 400 * DAY,
}
CUT_SHORT = "a crash or a boot cut its test short"


class Request(NamedTuple):
    kind: Kind
    nodes: str  # a node set
    time: float
    until: float
    by: str = ""
    text: str = ""  # why, or the note
    check: str = ""
    gpu: Optional[int] = None
    reasons: Mapping[str, str] = {}  # of the drain that the admin saw, for each node
    reason_times: Mapping[str, float] = {}  # by Slurm's clock
    allow: tuple[Repair, ...] = ()
    level: Literal[0, 1, 2, 3, 4] = 0  # of DCGM; 0 leaves it to the node
    id: str = ""  # the file's name, which sorts by time

    @property
    def silence(self) -> Silence:
        return Silence(
            self.check, self.gpu, self.until, self.text, self.by, self.time, self.id, self.nodes
        )

    def is_in_force(self, now: float) -> bool:
        """Return whether it has not expired, and will in time. The writer's clock may differ."""
        return now < self.until <= now + LONGEST_SECONDS[self.kind] + HOUR


class Answer(NamedTuple):
    """What a node made of a request."""

    request: str  # its id
    result: str = ""  # "waiting", "testing", "done" or "refused"; "" if it was not for this node
    message: str = ""

    @property
    def is_final(self) -> bool:
        return self.result in ("done", "refused")


class Taken(NamedTuple):
    """The requests that a node has seen. It acts on each once."""

    answers: tuple[Answer, ...] = ()
    validation: Optional[Request] = None  # that has not ended
