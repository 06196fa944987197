"""Put what the dumps show into a job's verdict."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

from slurm_gpuhealth.classify.flight_recorder.parse import Call
from slurm_gpuhealth.classify.flight_recorder.run import Run
from slurm_gpuhealth.classify.flight_recorder.waits import Hang, Kind
from slurm_gpuhealth.model.finding import NO_CAUSE, Category
from slurm_gpuhealth.model.text import name_ranks, printable, shorten
from slurm_gpuhealth.model.verdict import Verdict

_MAX_WAITS = 3
_MAX_FILES = 8
_SAME_CALLS = "Make every rank run the same collectives, in one order and with the same shapes."
_MEANINGS: dict[Kind, tuple[Category, str, str]] = {
    "stall": (
        "collective_timeout",
        "the other ranks waited for {}",
        "Read the output of {} and the kernel log there; the other ranks only waited.",
    ),
    "mismatch": ("application", "{} made another collective call than the others", _SAME_CALLS),
    "deadlock": (
        "application",
        "the ranks made their collectives in different orders",
        _SAME_CALLS,
    ),
    "cycle": (
        "collective_timeout",
        "the ranks waited for each other in a circle",
        "Check the order of these ranks' calls, and then the network between them.",
    ),
    "stuck": (
        "collective_timeout",
        "no rank was late, yet a collective did not finish",
        "Run the job again, and ask an admin to check the network if it recurs.",
    ),
    "unseen": (
        "collective_timeout",
        "a collective did not finish, and most ranks left no dump",
        "Gather every node's dumps, or set TORCH_FR_DUMP_TEMP_FILE to a shared directory.",
    ),
}


def with_hang(verdict: Verdict, run: Run, hang: Hang) -> Verdict:
    """Add the dumps' findings. They never change `drain`, nor a cause that the logs show."""
    culprits = tuple(sorted(hang.culprits))
    lines = [*_findings(hang), *_unusable(run)]
    evidence = (*verdict.evidence, *(shorten(printable(line), 300) for line in lines))
    verdict = verdict._replace(culprit_ranks=culprits, evidence=evidence)
    if hang.kind == "none" or verdict.category not in NO_CAUSE or verdict.drain or verdict.suspect:
        return verdict
    category, cause, advice = _MEANINGS[hang.kind]
    return verdict._replace(
        category=category,
        cause=cause.format(name_ranks(culprits)),
        advice=advice.format(name_ranks(culprits)),
        signature=None,
        rank=culprits[0] if culprits else None,
        host=None,
        gpu=None,
    )


def _findings(hang: Hang) -> Iterator[str]:
    for call, ranks in list(hang.unlike.items())[:_MAX_WAITS]:
        tensor = f", on {call.tensor}" if call.tensor else ""
        yield f"{name_ranks(ranks)} called {_name_call(call)}{tensor}"
    waits = [wait for wait in hang.waits if wait.lacks & hang.culprits or not hang.culprits]
    waits.sort(key=lambda wait: (not wait.behind & hang.culprits, -len(hang.waits[wait])))
    for wait in waits[:_MAX_WAITS]:
        lacks = wait.lacks & hang.culprits or wait.lacks
        whom = f" for {name_ranks(lacks)}" if lacks else ""
        yield f"{name_ranks(hang.waits[wait])} waited{whom} in {_name_call(wait.call)}"
    in_calls = {rank for wait, ranks in hang.waits.items() if wait.passed for rank in ranks}
    if hang.kind == "stall" and in_calls:
        yield f"{name_ranks(in_calls)} did not finish a collective that other ranks finished"


def _name_call(call: Call) -> str:
    number = f" #{call.number}" if call.number else ""
    return f"{call.name}{number} of process group {shorten(call.group, 20)}"


def _unusable(run: Run) -> Iterator[str]:
    by_cause = defaultdict(list)
    for file, why in sorted(run.skipped.items(), key=lambda item: item[0].rank):
        by_cause[why].append(os.path.basename(file.path))
    for why, names in by_cause.items():
        yield f"{why}: {_some(names)}"
    if missing := run.absent.difference(file.rank for file in run.skipped):
        yield f"missing: the dump of {name_ranks(missing)}"


def _some(names: Iterable[str]) -> str:
    shown = [shorten(name, 60) for name in names]
    more = f" and {len(shown) - _MAX_FILES} more" if len(shown) > _MAX_FILES else ""
    return ", ".join(shown[:_MAX_FILES]) + more
