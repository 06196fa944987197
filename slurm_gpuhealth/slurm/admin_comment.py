"""Put a verdict in a job's AdminComment, beside our count of requeues and never over a site's."""

import re

from slurm_gpuhealth.model.slurm import JobId, UnknownJob
from slurm_gpuhealth.model.text import shorten
from slurm_gpuhealth.slurm.job_parts import accounted_parts
from slurm_gpuhealth.slurm.scontrol import OUR_COMMENT, Scontrol

_MAX_VERDICT = 250
_SPECIAL = re.compile(r"[^\w .,:;()/+%`-]", re.ASCII)  # to sacctmgr, to SQL or in sacct's columns


def put_verdict(slurm: Scontrol, job_id: int, verdict: str) -> bool:
    """Write the verdict if it is not there. Return whether a later call has nothing left to do.

    slurmctld refuses to change a job that has ended, and sacctmgr changes only a job's newest
    record, which slurmctld overwrites when the job ends. Raises SlurmError.
    """
    try:
        job = slurm.job(job_id)
    except UnknownJob:
        job = None
    if job and job.end_time is None:  # it is requeued
        name = JobId(job.array_id or job.id, job.array_task, 0 if job.het_leader else None)
        rows = slurm.squeue(["JobID", "admin_comment"], f"--jobs={job_id}", "--states=all")
        old = "".join(row["admin_comment"] for row in rows if row["JobID"] == str(job_id))
        old = "" if old == "(null)" else old
        command = ["scontrol", "update", f"JobId={name}"]
    else:
        records = [part for part in accounted_parts(slurm, JobId(job_id)) if part.id == job_id]
        if not records or not records[-1].ended:
            return False  # the database is behind
        # A raw id may also be that of a whole array.
        name, old = records[-1].name, records[-1].admin_comment
        command = ["sacctmgr", "--immediate", "modify", "job", "where", f"JobID={name}", "set"]
    new = comment_with(old, verdict, name)
    if new.lower() == old.lower():  # sacctmgr 22.05 stores it in lower case
        return True
    slurm.run(*command, f"AdminComment={new}")
    return False


def comment_with(old: str, verdict: str, job: JobId) -> str:
    """Return the comment with this verdict in place of an earlier one, or a site's as it is."""
    ours = OUR_COMMENT.fullmatch(old)
    if not ours:
        return old
    words = _SPECIAL.sub(" ", shorten(verdict, _MAX_VERDICT).replace("'", "`"))
    shown = job._replace(offset=None)
    return "; ".join(filter(None, (ours["mark"], f"gpuhealth: {words}; see gpuhealth job {shown}")))
