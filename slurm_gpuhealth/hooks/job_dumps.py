"""After a collective timeout, read the job's dumps, and find the nodes that the others waited for.

Every node of the job does this at once. The first reads all dumps. Each other reads those of its
own ranks and a sample, and goes on only if one of its own looks like a culprit.
"""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.classify.flight_recorder.parse import Dump
from slurm_gpuhealth.classify.flight_recorder.places import Place, Places
from slurm_gpuhealth.classify.flight_recorder.read import DumpFile, Parsed, read_dumps
from slurm_gpuhealth.classify.flight_recorder.run import STALE, Run, newest_run
from slurm_gpuhealth.classify.flight_recorder.verdict import with_hang
from slurm_gpuhealth.classify.flight_recorder.waits import find_hang
from slurm_gpuhealth.hooks.dump_search import FEW, find_dumps, sample_of
from slurm_gpuhealth.hooks.requeue import output_paths, tell_owner
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.job import HookJob
from slurm_gpuhealth.model.slurm import Job, SlurmError
from slurm_gpuhealth.model.state import JobRecord
from slurm_gpuhealth.model.verdict import Verdict
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.slurm.hostlist import expand, fold
from slurm_gpuhealth.util import log
from slurm_gpuhealth.util.as_user import as_user

_CLOCK_SLACK = 2  # seconds between the node and the file server
_MAX_CULPRITS = 64  # more than a few nodes' ranks point at no node


class Culprits(NamedTuple):
    verdict: Verdict
    nodes: tuple[str, ...] = ()  # that the other ranks waited for
    gpus: tuple[int, ...] = ()  # theirs on this node, as nvidia-smi numbers them


def find_culprits(
    context: Context,
    hook_job: HookJob,
    job: Optional[Job],
    record: JobRecord,
    outputs: Sequence[bytes],
    verdict: Verdict,
) -> Culprits:
    """Return the verdict with what the dumps show, and tell the job's owner."""
    node, seconds = context.config.node, context.config.limits.probe_seconds
    started_at = record.started_at or (job and job.start_time)
    if not started_at:
        return Culprits(verdict)
    since = started_at - _CLOCK_SLACK
    paths = output_paths(hook_job, job)
    try:
        nodes = expand(hook_job.node_list) or ((node,) if hook_job.node_count == 1 else ())
        is_first = node == (nodes[0] if nodes else job.batch_host if job else node)
        script = _batch_script(context, job) if is_first or len(nodes) <= FEW else ""

        def read() -> tuple[Verdict, list[Place]]:
            files = find_dumps(hook_job, since, script, outputs, map(os.path.dirname, paths))
            reader = _Reader(files, since, outputs, seconds)
            if not is_first and len(files) > FEW and not reader.suspects(node, nodes):
                return verdict, []
            run = reader.read(files)
            found = with_hang(verdict, run, find_hang(run, timed_out=True))
            return found, reader.places(run).of(found.culprit_ranks[: _MAX_CULPRITS + 1], nodes)

        found, places = as_user(hook_job.uid, hook_job.gid, read, seconds)
    except (OSError, GpuHealthError) as error:
        log.warning(f"job {hook_job.id}: going on without PyTorch's dumps: {error}")
        return Culprits(verdict)
    places = [place for place in places if place.host in nodes and len(places) <= _MAX_CULPRITS]
    hosts = tuple(dict.fromkeys(place.host or "" for place in places))
    if hosts:
        found = found._replace(cause=f"{found.cause}, on {fold(hosts)}", host=hosts[0])
    if is_first and found.cause != verdict.cause:
        _tell_of_hang(context, hook_job, paths, found)
    if found.category != "collective_timeout":
        return Culprits(found)
    own = (place.gpu for place in places if place.host == node and place.gpu is not None)
    return Culprits(found, hosts, tuple(record.gpus[at] for at in own if at < len(record.gpus)))


class _Reader:
    """Reads each dump once."""

    def __init__(
        self, files: Sequence[DumpFile], since: float, outputs: Sequence[bytes], seconds: float
    ) -> None:
        self._files, self._since, self._outputs, self._seconds = files, since, outputs, seconds
        self._parsed: dict[DumpFile, Parsed] = {}

    def read(self, files: Sequence[DumpFile]) -> Run:
        new = [file for file in files if file not in self._parsed]
        parsed: Mapping[DumpFile, Parsed] = read_dumps(new, self._seconds)
        for file, dump in parsed.items():
            is_stale = isinstance(dump, Dump) and dump.written < self._since
            self._parsed[file] = STALE if is_stale else dump
        unread = [file.rank for file in self._files if file not in self._parsed]
        return newest_run(self._parsed, unread)

    def places(self, run: Run) -> Places:
        places = Places(run.world_size)
        for output in self._outputs:
            places.read(output)
        return places

    def suspects(self, node: str, nodes: Sequence[str]) -> bool:
        """Tell whether a rank of this node may be a culprit, by a small part of the dumps."""
        run = self.read(sample_of(self._files))
        places = self.places(run).of(range(run.world_size), nodes)
        own = {rank for rank, place in enumerate(places) if place.host == node}
        run = self.read([file for file in self._files if file.rank in own])
        # Where many ranks left no dump, each of their nodes would read all the others.
        few_absent = len(run.absent) <= min(FEW, len(run.dumps))
        idle = {rank for rank, dump in run.dumps.items() if not dump.waiting}
        suspects = set(find_hang(run, timed_out=True).culprits) - run.absent
        suspects |= run.absent if few_absent else set()
        suspects |= idle if 2 * len(idle) <= len(run.dumps) else set()
        return not own.isdisjoint(suspects)


def _batch_script(context: Context, job: Optional[Job]) -> str:
    try:
        return context.slurm.batch_script(job.het_leader or job.id) if job and job.batch else ""
    except SlurmError:
        return ""


def _tell_of_hang(context: Context, job: HookJob, paths: Sequence[str], verdict: Verdict) -> None:
    if not context.config.observe_mode:
        lines = [f"gpuhealth: This job hung: {verdict.cause}.", f"gpuhealth: {verdict.advice}"]
        tell_owner(context, job, paths, lines)
