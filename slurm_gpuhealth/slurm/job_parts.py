"""Look up a job by any of its ids, in slurmctld and in the accounting database."""

from typing import NamedTuple

from slurm_gpuhealth.model.slurm import JobId
from slurm_gpuhealth.slurm import hostlist
from slurm_gpuhealth.slurm.env import number
from slurm_gpuhealth.slurm.scontrol import Scontrol

_DELIMITER = "\x1f"


class JobPart(NamedTuple):
    """A job, an array's task or a heterogeneous job's component."""

    id: int  # sacct's JobIDRaw
    name: JobId
    nodes: tuple[str, ...]
    ended: bool = False  # these two are known only to the database
    admin_comment: str = ""


def queued_parts(slurm: Scontrol, job: JobId) -> list[JobPart]:
    """Return the parts that slurmctld remembers. An array's unstarted tasks have no ids yet."""
    names = ["JobID", "ArrayJobID", "ArrayTaskID", "HetJobID", "HetJobOffset", "NodeList"]
    parts = []
    for fields in slurm.squeue(names, f"--jobs={job}", "--states=all"):
        raw, array, task, leader, offset = (number(fields[name]) for name in names[:-1])
        name = JobId(leader, None, offset) if leader else JobId(array or 0, task)
        nodes = hostlist.expand(fields["NodeList"]) if fields["NodeList"] != "n/a" else ()
        parts += [JobPart(raw, name, nodes)] if raw else []
    return parts


def accounted_parts(slurm: Scontrol, job: JobId) -> list[JobPart]:
    """Return the database's record of each attempt of each part, oldest first."""
    names = ("JobIDRaw", "JobID", "NodeList", "State", "End", "AdminComment")
    options = ("--allocations", "--duplicates", "--local", "--noheader", "--parsable")
    layout = (f"--delimiter={_DELIMITER}", f"--format={','.join(names)}")
    values = slurm.run("sacct", *options, *layout, f"--jobs={job}").split(_DELIMITER)
    parts = []
    for raw, name, nodes, state, end, comment in zip(*[iter(values)] * len(names)):
        try:
            names_there = () if " " in nodes else hostlist.expand(nodes)  # "None assigned"
            ended = end.isdecimal() and state not in ("REQUEUED", "RESIZING")
            parts.append(JobPart(int(raw), JobId.parse(name), names_there, ended, comment))
        except ValueError:
            continue  # unstarted tasks, as 8_[3-9]
    return parts
