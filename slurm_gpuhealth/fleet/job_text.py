"""Put the verdict on one run of a job into words. None of them are from the job's output."""

from collections.abc import Iterator

from slurm_gpuhealth.fleet.culprit import HARDWARE, Run
from slurm_gpuhealth.model.text import pluralize
from slurm_gpuhealth.slurm.hostlist import fold

_BASES = {
    "fault": "failed first",
    "silence": "is the likely cause",
    "dumps": "held up the other ranks, by PyTorch's dumps",
    "unproven": "had a fault while it ran, not proven to have ended it",
    "output": "is named by the job's output, which no check of the node confirms",
}


def headline(run: Run) -> str:
    """Say who is to blame, and why. Only a job's own error clears its nodes."""
    culprit = run.culprit
    if culprit and run.basis:
        gpu = "" if culprit.gpu is None else f" GPU{culprit.gpu}"
        return f"{culprit.node}{gpu} {_BASES[run.basis]}: {run.cause}"
    if run.category == "none":
        running = any(outcome.role == "running" for outcome in run.outcomes)
        return "it was running at the nodes' last reports" if running else "no node saw it fail"
    if run.own_fault:
        who = "no node is to blame"
    elif run.category in HARDWARE:
        who = "its output reports an error, but names no node"
    else:
        who = "it ended early" if run.category == "scheduler" else "the cause is not known"
    return f"{who}: {run.category}, {run.cause}"


def particulars(run: Run) -> Iterator[str]:
    """Yield a sentence on each kind of node besides the culprit, and the advice."""
    others = [outcome for outcome in run.outcomes if outcome.role != "culprit"]
    faulty: dict[str, list[str]] = {}
    for outcome in others:
        if outcome.role in ("faulty", "silent"):
            faulty.setdefault(f"failed too: {outcome.cause}", []).append(outcome.node)
        elif outcome.fault:
            words = f"also had a fault, not known to have ended it: {outcome.fault}"
            faulty.setdefault(words, []).append(outcome.node)
    yield from (f"{fold(nodes)} {words}." for words, nodes in faulty.items())
    followers = [each.node for each in others if each.role == "followed" and not each.fault]
    if followers:
        whose = "its" if len(followers) == 1 else "their"
        yield f"{fold(followers)} only followed, with no fault of {whose} own."
    if run.missing:
        yield f"No report covers the other {pluralize(run.missing, 'node')}."
    if run.advice:
        yield run.advice
