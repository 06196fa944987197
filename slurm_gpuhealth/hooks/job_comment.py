"""Join the verdicts of a failed job's nodes, and put the result in its AdminComment.

Each node where it failed starts this, detached. The first to claim the job in the fleet directory
does the work, so a job has one writer even if its batch host has died.
"""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Optional

from slurm_gpuhealth.fleet.culprit import Run, runs_of
from slurm_gpuhealth.fleet.job_text import headline
from slurm_gpuhealth.fleet.load import join_node, read_in_time
from slurm_gpuhealth.model.clock import MINUTE
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.job import HookJob
from slurm_gpuhealth.model.report import Fleet, Report
from slurm_gpuhealth.model.slurm import JobId, SlurmError
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.slurm import hostlist
from slurm_gpuhealth.slurm.admin_comment import put_verdict
from slurm_gpuhealth.slurm.env import hook_job
from slurm_gpuhealth.slurm.job_parts import JobPart, accounted_parts, queued_parts
from slurm_gpuhealth.slurm.scontrol import scontrol
from slurm_gpuhealth.state import fleet_files, reports
from slurm_gpuhealth.util.files import list_directory

CLAIMS = ".comments"
PAUSES = (1, 1, 2, 4, 8, 16)  # seconds; for the nodes' verdicts, and again for slurmdbd
_CLAIM_SECONDS = 10 * MINUTE  # after which a second writer may start
_MAX_ASKED = 8  # nodes without a verdict, whose state Slurm is asked for


def comment_on_job(context: Context) -> None:
    """Comment on the job that the environment names, unless another node does."""
    job, directory = hook_job(os.environ), context.config.paths.fleet
    if job is None or directory is None:
        return
    leader, seconds = job.het_leader or job.id, context.config.limits.file_seconds
    mark = f"{leader}.{job.restarts}"
    claim = os.path.join(directory, CLAIMS, mark)
    failure = f"job {job.id} gets no AdminComment: {directory}"
    if not fleet_files.in_time(lambda: _claim(directory, mark), seconds, failure):
        return
    try:
        run = _joint_verdict(context, job, directory)
        if run is None:
            raise GpuHealthError(f"{failure}: no report has its verdict")
        _write(context, leader, f"attempt {run.attempt}: {headline(run)}")
    finally:  # a node whose epilog comes later may know better
        with suppress(GpuHealthError):  # then it expires
            fleet_files.in_time(lambda: os.rmdir(claim), seconds, claim)


def _claim(directory: str, mark: str) -> bool:
    """Claim the job. First remove the claims of writers that were killed, for any job."""
    folder = os.path.join(directory, CLAIMS)
    for name in list_directory(folder):
        with suppress(OSError):  # another node was quicker
            if time.time() - os.lstat(os.path.join(folder, name)).st_mtime > _CLAIM_SECONDS:
                os.rmdir(os.path.join(folder, name))
    return fleet_files.claim(directory, CLAIMS, mark)


def _joint_verdict(context: Context, job: HookJob, directory: str) -> Optional[Run]:
    """Wait for a verdict from each of the job's nodes, and return its last failed run."""
    for pause in PAUSES:
        context.clock.sleep(pause)
        ids, nodes = _ids_and_nodes(context, job)
        found = _reports(context, directory, nodes)
        ends = {
            (name, end.id): end.node_count
            for name, report in found.items()
            for end in report.jobs
            if end.id in ids and end.attempt > job.restarts
        }
        counts = {job_id: count for (_, job_id), count in ends.items()}
        if counts.keys() == ids and len(ends) >= sum(counts.values()):
            break
    reported = {name for name, _ in ends}
    states = {}
    for name in sorted(nodes - reported)[:_MAX_ASKED]:
        with suppress(SlurmError):
            states[name] = context.slurm.node(name)
    members = (join_node(name, found.get(name), states.get(name)) for name in nodes | reported)
    runs = runs_of(Fleet(tuple(members), context.clock.time()), job.id, nodes, ids)
    return next((run for run in reversed(runs) if run.category != "none"), None)


def _ids_and_nodes(context: Context, job: HookJob) -> tuple[set[int], set[str]]:
    """Return the ids of the job's components, and their nodes, or none if they are not known."""
    if not job.het_leader:
        return {job.id}, {context.config.node, *hostlist.expand(job.node_list)}
    queued: list[JobPart] = []
    accounted: list[JobPart] = []
    with suppress(SlurmError):  # slurmctld names no node that has finished its epilog
        queued = queued_parts(scontrol(context.config), JobId(job.het_leader))
    with suppress(SlurmError):
        accounted = accounted_parts(scontrol(context.config), JobId(job.het_leader))
    ids = {job.id, *(part.id for part in queued + accounted)}
    return ids, {node for part in accounted for node in part.nodes}


def _reports(context: Context, directory: str, nodes: Collection[str]) -> dict[str, Report]:
    """Return these nodes' reports, or all if there are none."""
    notes: list[str] = []
    found = reports.read_all(directory, nodes or None, ("faults", "jobs", "open_jobs"))
    read = [each for each in read_in_time(context.config, found, notes) if isinstance(each, Report)]
    if notes:
        raise GpuHealthError(f"a job gets no AdminComment: {notes[0]}")
    return {report.node: report for report in read}


def _write(context: Context, job_id: int, verdict: str) -> None:
    """Write until the comment is seen to stand: slurmctld's own update may still be on its way."""
    why = "the accounting database does not show that it ended"
    for pause in PAUSES:
        try:
            if put_verdict(scontrol(context.config), job_id, verdict):
                return
        except SlurmError as error:
            why = str(error)
        context.clock.sleep(pause)
    raise GpuHealthError(f"job {job_id} gets no AdminComment: {why}")
