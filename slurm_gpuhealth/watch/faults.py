"""Decide whether a node's fault lies under a running job, and whether the job can survive it."""

from collections.abc import Sequence
from typing import Optional

from slurm_gpuhealth.checks.overrides import enforces
from slurm_gpuhealth.classify.verdict import classify
from slurm_gpuhealth.config.schema import Policy
from slurm_gpuhealth.kernel.events import finding_of, gpu_of
from slurm_gpuhealth.model.finding import Finding
from slurm_gpuhealth.model.kernel import KernelEvent
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.model.state import JobRecord
from slurm_gpuhealth.model.watch import Notice
from slurm_gpuhealth.node.jobs import faults_affecting

# The GPU is gone, or runs nothing until a reset. Xid 48 and a dead link are not among them: they
# end only the processes that meet them.
_FATAL = {
    *(f"xid-{code}" for code in (46, 62, 79, 95, 119, 120, 140, 158)),
    *("off-bus", "gpu-lost", "amdgpu-reset-failed"),
}
_ENFORCE = Policy()


def fault_under(
    job: JobRecord, faults: Sequence[Finding], snapshot: Snapshot, policy: Policy = _ENFORCE
) -> Optional[Notice]:
    """Return the gravest fault under the job, or None.

    The job's record has the kernel's events since its start. Of the node's faults, only those
    that the checks still see count: a latched line may be older than the job.
    """
    found = []
    for event in job.events:
        gpu = _gpu_of(event, snapshot)
        own = gpu in job.gpus or (gpu is None and _has_lost_a_gpu(job, snapshot))
        if event.effect == "drain" and (
            own or gpu is None or finding_of(event, snapshot).node_wide
        ):
            fatal = own and event.check in _FATAL
            found.append(Notice(classify((), [event], None, None), gpu, fatal))
    for fault in faults_affecting(faults, job.gpus):
        if fault.observable and not fault.degraded and not fault.transient:
            fatal = fault.check in _FATAL and fault.gpu in job.gpus
            found.append(Notice(classify((), (), None, None, [fault]), fault.gpu, fatal))
    return max(found, key=lambda notice: gravity(notice, policy), default=None)


def gravity(notice: Notice, policy: Policy) -> tuple[bool, bool]:
    """Rank a fault. One that is only observed must not hide one that is acted on."""
    return enforces(policy, notice.verdict.check), notice.fatal


def _gpu_of(event: KernelEvent, snapshot: Snapshot) -> Optional[int]:
    """Return the event's GPU. One that NVML no longer lists still has its place on the bus."""
    index, addresses = gpu_of(event, snapshot), snapshot.nvidia_addresses
    if index is None and event.bus_id in addresses:
        return addresses.index(event.bus_id)
    return index


def _has_lost_a_gpu(job: JobRecord, snapshot: Snapshot) -> bool:
    present = {gpu.key for gpu in snapshot.gpus}
    return snapshot.shows_gpus and not present.issuperset(job.counters)
